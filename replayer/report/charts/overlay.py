"""Several servers on one chart."""

from collections.abc import Collection, Mapping, Sequence
from itertools import cycle, islice
from typing import Any

import altair as alt

from replayer.core.text import printable
from replayer.report.charts.drawing import chart, drawn, latency_y, layered, lines
from replayer.report.charts.frame import WIDE_PX
from replayer.report.charts.style import BLUE, GREY, INK, ORANGE, RED, SKY
from replayer.report.wording import latency

Points = Sequence[tuple[float, float]]  # x, and milliseconds

_COLOURS = (BLUE, ORANGE, "#009e73", "#cc79a7", RED, SKY, GREY)
_SHAPES = ("circle", "square", "triangle-up", "diamond", "cross")


@drawn
def overlay_chart(
    curves: Mapping[str, Points],
    title: str,
    x_title: str,
    width_px: int = WIDE_PX,
    *,
    bound_ms: float | None = None,
    frontier: Points = (),
    dashed: Collection[str] = (),
    log_x: bool = False,
) -> alt.VConcatChart:
    names = [printable(name, 40) + "\u200b" * i for i, name in enumerate(curves)]  # cut short, two may look alike
    rows = [
        {"name": name, "x": x, "ms": ms, "dashed": key in dashed}
        for name, (key, points) in zip(names, curves.items(), strict=True)
        for x, ms in points
    ]
    y = latency_y("ms", [*(ms for points in curves.values() for _, ms in points), *filter(None, [bound_ms])], 260, None)
    scale = alt.Scale(type="log", nice=False, padding=12) if log_x else alt.Scale(zero=True)
    x = alt.X("x:Q", scale=scale, axis=alt.Axis(title=x_title, grid=False, format=",~r", tickCount=width_px // 90))
    legend = alt.Legend(columns=4 if width_px == WIDE_PX else 1)

    def keyed(values: Sequence[str]) -> dict[str, Any]:
        scale = alt.Scale(domain=names, range=list(islice(cycle(values), len(names))))
        return {"shorthand": "name:N", "scale": scale, "legend": legend}

    base = chart(rows).encode(x=x, y=y, color=alt.Color(**keyed(_COLOURS)))
    edge = chart({"x": cost, "ms": ms} for cost, ms in frontier).encode(x=x, y=y)
    layers = [
        edge.mark_line(
            color=INK, opacity=0.15, strokeWidth=12, interpolate="step-after" if log_x else "linear", strokeJoin="round"
        ),
        base.transform_filter("!datum.dashed").mark_line(strokeWidth=2),
        base.transform_filter("datum.dashed").mark_line(strokeWidth=1.2, strokeDash=[4, 3]),
        base.mark_point(filled=True, size=45, opacity=1).encode(shape=alt.Shape(**keyed(_SHAPES))),
    ]
    if bound_ms:
        rule = chart([{"ms": bound_ms}]).encode(y=y)
        label = rule.mark_text(text=f"SLO: {latency(bound_ms)}", align="left", x=8, dy=-8, fontSize=11.5, color=INK)
        layers += [rule.mark_rule(color=INK, strokeDash=[7, 4]), label]
    heading = alt.TitleParams(lines(title, width_px, 14), offset=12)
    return alt.VConcatChart(vconcat=[layered(layers, width_px, 260)], title=heading)
