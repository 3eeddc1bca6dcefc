"""Runs against time, with a facet for each. The spec is written out, since importing Altair would slow every run."""

from collections.abc import Iterator, Mapping
from typing import Any

from replayer.analysis.results import Summary
from replayer.report.charts.style import BLUE, CONFIG, GREY, INK, ORANGE, RED, latency_axis
from replayer.report.document import Spec
from replayer.report.wording import first_name, labelled

# For each panel, its lines: the timeline's column, a colour and a dash.
PANELS: dict[str, dict[str, tuple[str, str, list[int]]]] = {
    "p99 latency": {"E2E": ("e2e_p99_ms", ORANGE, [1, 0]), "TTFT": ("ttft_p99_ms", BLUE, [1, 0])},
    "Requests/s": {
        "Offered": ("offered_rps", GREY, [3, 2]),
        "Completed": ("throughput_rps", BLUE, [1, 0]),
        "Failed": ("failed_rps", RED, [1, 0]),
    },
    "Requests": {
        "In flight": ("in_flight", GREY, [3, 2]),
        "Running": ("running", BLUE, [1, 0]),
        "Waiting": ("waiting", RED, [1, 0]),
    },
}


def _rows(name: str, summary: Summary, panel: str) -> Iterator[dict[str, Any]]:
    starts_s = summary.timeline.start_s
    slice_s = starts_s[1] if len(starts_s) > 1 else 0
    if summary.measured_s:
        from_s, to_s = summary.measured_s
        if slice_s:  # a step that was stopped never reached the end of its window
            to_s = min(to_s, starts_s[-1] + slice_s)
        if from_s < to_s:
            yield {"run": name, "s": from_s, "to": to_s}
    for series, (column, _, _) in PANELS[panel].items():
        values = getattr(summary.timeline, column)
        if column in ("failed_rps", "ttft_p99_ms") and not any(values):
            continue
        if column == "e2e_p99_ms" and "e2e" not in summary.latencies:
            continue
        name_of = first_name([summary]).replace("first", "First") if column == "ttft_p99_ms" else series
        padded = [None, *values, None]
        for i, start_s in enumerate(starts_s):
            # A value with no neighbour makes no line, so it gets a dot.
            alone = values[i] is not None and padded[i] is None and padded[i + 2] is None
            yield {"run": name, "s": start_s + slice_s / 2, "series": name_of, "value": values[i], "alone": alone}


def timeline_chart(runs: Mapping[str, Summary], panel: str, *, simulated: bool) -> Spec:
    """One of the `PANELS`, for each of the named runs."""
    rows = [row for name, summary in runs.items() for row in _rows(name, summary, panel)]
    height_px = 170 if len(runs) == 1 else 76
    x = {"field": "s", "type": "quantitative", "axis": {"labelExpr": "datum.label + ' s'"}}
    y: Spec = {"field": "value", "type": "quantitative"}
    if panel == "p99 latency":
        y |= latency_axis([row["value"] for row in rows if row.get("value") is not None], height_px, None)
    drawn_lines = {row.get("series") for row in rows}
    lines = {
        "First text" if name == "TTFT" and "First text" in drawn_lines else name: line
        for name, line in PANELS[panel].items()
    }
    colour, dash = (
        {
            "field": "series",
            "type": "nominal",
            "scale": {"domain": list(lines), "range": [v[i] for v in lines.values()]},
        }
        for i in (1, 2)
    )
    layers = {
        "to": ({"type": "rect", "color": INK, "opacity": 0.07}, {"x2": {"field": "to"}}),
        "series": ({"type": "line", "strokeWidth": 1.5}, {"y": y, "color": colour, "strokeDash": dash}),
        "alone": ({"type": "circle", "size": 16}, {"y": y, "color": colour}),
    }
    drawn = [
        {"mark": mark, "encoding": {"x": x, **channels}, "transform": [{"filter": f"datum.{key}"}]}
        for key, (mark, channels) in layers.items()
    ]
    return {
        "data": {"values": rows},
        "facet": {"field": "run", "type": "nominal", "sort": list(runs)},
        "spec": {"layer": drawn, "width": 320, "height": height_px},
        "title": labelled(panel, simulated=simulated),
        "config": CONFIG,
    }
