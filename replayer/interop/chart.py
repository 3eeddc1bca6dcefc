"""Latency against load, from another tool's summaries."""

import altair as alt

from replayer.interop.summaries import SummaryResult
from replayer.report.charts.drawing import chart, drawn, latency_y, layered, lines
from replayer.report.charts.style import BLUE, ORANGE, RED, SKY
from replayer.report.wording import METRICS

_COLOURS = {"ttft": BLUE, "tpot": ORANGE, "itl": SKY, "e2e": RED}
_HEIGHT_PX = 300
_AXES = {
    "rate_rps": "Offered load (requests/s)",
    "concurrency": "Concurrency",
    "throughput_rps": "Throughput (requests/s)",
}


@drawn
def summary_chart(result: SummaryResult, width_px: int) -> alt.VConcatChart:
    rows, colours = [], {}
    for metric, colour in _COLOURS.items():
        stated = [(point, figures) for point in result.curve if (figures := getattr(point, f"{metric}_ms"))]
        shared = (name for name in ("p99", "p95", "p90", "p50", "mean") if all(name in each for _, each in stated))
        if stated and (name := next(shared, None)):
            colours[line := f"{name} {METRICS[metric]}"] = colour
            rows += [
                {"x": getattr(point, result.along), "ms": figures[name], "line": line} for point, figures in stated
            ]
    ticks = alt.Axis(title=_AXES[result.along], grid=False, tickCount=max(4, width_px // 90), format=",~r")
    encoded = chart(rows).encode(
        x=alt.X("x:Q", axis=ticks),
        y=latency_y("ms", [row["ms"] for row in rows], _HEIGHT_PX, None),
        color=alt.Color("line:N", scale=alt.Scale(domain=list(colours), range=list(colours.values()))),
    )
    marks = [encoded.mark_point(filled=True, size=60, opacity=1)]
    if result.one_curve:
        marks.append(encoded.mark_line())
    title = alt.TitleParams("Latency against load", subtitle=lines(result.answer, width_px, 12))
    return alt.VConcatChart(vconcat=[layered(marks, width_px, _HEIGHT_PX)], title=title)
