"""Runs against time: a facet for each, so that many share one render."""

from collections.abc import Iterator, Mapping
from typing import Any

import altair as alt

from replayer.analysis.results import Summary
from replayer.report.charts.drawing import BLUE, GREY, INK, ORANGE, RED, drawn, latency_y, layered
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


@drawn
def timeline_chart(runs: Mapping[str, Summary], panel: str, *, simulated: bool) -> alt.FacetChart:
    """One of the `PANELS`, for each of the named runs."""
    rows = [row for name, summary in runs.items() for row in _rows(name, summary, panel)]
    height_px = 170 if len(runs) == 1 else 76
    is_latency = panel == "p99 latency"
    if is_latency:
        y = latency_y("value", [row["value"] for row in rows if row.get("value") is not None], height_px, None)
    else:
        y = alt.Y(
            "value:Q", axis=alt.Axis(title=None, tickCount=height_px // 35, grid=False, minExtent=44, format=",~r")
        )
    x = alt.X("s:Q", scale=alt.Scale(zero=True, nice=False))
    x = x.axis(title=None, grid=False, tickCount=4, labelExpr="datum.label + ' s'", labelFlush=True)
    drawn_lines = {row.get("series") for row in rows}
    lines = {
        "First text" if name == "TTFT" and "First text" in drawn_lines else name: line
        for name, line in PANELS[panel].items()
    }
    lines = {name: line for name, line in lines.items() if name not in ("TTFT", "E2E") or name in drawn_lines}
    names, (_, colours, dashes) = list(lines), zip(*lines.values(), strict=True)
    colour = alt.Color(
        "series:N",
        scale=alt.Scale(domain=names, range=colours),
        legend=alt.Legend(orient="top", offset=6, symbolType="stroke"),
    )
    dash = alt.StrokeDash("series:N", scale=alt.Scale(domain=names, range=dashes))
    base = alt.Chart().encode(x=x)
    layers = {
        "to": base.mark_rect(color=INK, opacity=0.07).encode(x2=alt.X2("to:Q")),
        "series": base.mark_line(strokeWidth=1.5).encode(y=y, color=colour, strokeDash=dash),
        "alone": base.mark_circle(size=16, opacity=1).encode(y=y, color=colour),
    }
    # Even an empty layer takes time to compile.
    needed = [layer.transform_filter(f"datum.{key}") for key, layer in layers.items() if any(r.get(key) for r in rows)]
    header = alt.Header(
        title=None, labelOrient="top", labelAnchor="start", labelFontSize=11, labelPadding=3, labelLimit=0
    )
    return alt.FacetChart(
        data={"values": rows},
        spec=layered(needed, 350, height_px),
        facet=alt.Facet("run:N", sort=list(runs), header=header),
        columns=1,
        # Fixed margins keep the rows of panels that stand side by side level with each other.
        bounds="flush",
        spacing=46,
        title=labelled(panel, simulated=simulated),
        resolve={"scale": {"x": "independent", "y": "shared" if is_latency else "independent"}},
    )
