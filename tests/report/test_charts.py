import json
from itertools import pairwise

import altair as alt
import pytest
from msgspec.structs import replace

from replayer.capacity.charts import latency_chart, spread, throughput_chart
from replayer.report.charts.frame import WIDE_PX, load_frame
from replayer.report.charts.render import svg
from replayer.report.charts.timeline import PANELS, timeline_chart


def test_the_specs_are_valid_vega_lite(searched):
    result = searched[0]
    timelines = [timeline_chart({"a": result.steps[0]}, panel, simulated=True) for panel in PANELS]
    for spec in latency_chart(result), throughput_chart(result), *timelines:
        (alt.VConcatChart if "vconcat" in spec else alt.FacetChart).validate(spec)


def test_the_curve_names_what_it_shows(searched):
    result = searched[0]
    result = replace(result, curve=[replace(result.curve[0], at_least=True), *result.curve[1:]])
    picture = svg(latency_chart(result, standalone=True))
    for text in (
        "Simulated: one replica takes",
        "SLO: p99 ≤ 800 ms<",
        "SLO: p90 ≤ 50 ms (the curve is p99)",
        "Lower bound",
    ):
        assert text in picture
    assert all(
        name in picture for name in ("Knee", "Capacity", "Saturation", "Watermark", "Stable", "Risk", "Unstable")
    )
    assert "simulated" not in json.dumps(latency_chart(replace(result, simulated=False)))


def test_the_chart_says_if_lengths_were_scaled(searched):
    result = searched[0]
    scaled = replace(result.manifest, scenario=result.manifest.scenario | {"output_scale": 0.25})
    assert "Answers were scaled to 0.25 times" in json.dumps(latency_chart(replace(result, manifest=scaled)))
    assert "scaled to" not in json.dumps(latency_chart(result))


def test_far_overload_is_named_and_left_off(searched):
    result = searched[0]
    frame = load_frame(replace(result, curve=[*result.curve, replace(result.curve[-1], level=5000)]), WIDE_PX, 1.5)
    assert frame.right < 5 * result.capacity_rps and "5,000" in frame.beyond


@pytest.mark.parametrize("wanted", [[], [0, 0, 0, 0], [290] * 4, [10, 150, 151, 289], [100, 101]])
def test_labels_never_collide_or_leave_the_chart(wanted):
    places = spread(wanted, 70, 35, 255)
    assert len(places) == len(wanted) and all(35 <= place <= 255 for place in places)
    assert all(right - left > 69.999 for left, right in pairwise(places))
