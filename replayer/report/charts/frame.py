"""What the charts against load share: the load axis, the zones on it, and the title."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import altair as alt

from replayer.analysis.results import CapacityResult, CurvePoint, Point
from replayer.core.units import format_number
from replayer.report.charts.drawing import chart, layered, lines
from replayer.report.charts.style import INK, RED, SKY
from replayer.report.document import NARROW_PX as NARROW_PX, WIDE_PX as WIDE_PX
from replayer.report.wording import span
from replayer.report.zones import zone_ranges
from replayer.results.manifest import Axis

_ZONES = {"stable": SKY, "risk": "#f0c020", "unstable": RED}


@dataclass(frozen=True)
class Frame:
    """The stretch of load that a chart shows."""

    axis: Axis
    width_px: int
    right: float
    points: list[Point]
    line: list[CurvePoint]
    marks: dict[str, float]
    beyond: str  # what lies further right, in words

    def x(self, *, axis: bool = False) -> alt.X:
        ticks = alt.Axis(
            title=f"{self.axis.title} ({self.axis.unit})",
            grid=False,
            tickCount=max(4, self.width_px // 90),
            format=",~r",
        )
        return alt.X("level:Q", scale=alt.Scale(domain=[0, self.right], nice=False), axis=ticks if axis else None)

    def legend(self, **style: Any) -> alt.Legend:
        return alt.Legend(columns=1 if self.width_px < WIDE_PX else 0, **style)

    def px(self, level: float) -> float:
        return level / self.right * self.width_px


def load_frame(result: CapacityResult, width_px: int, reach: float) -> Frame:
    """Ends at `reach` times the last load that matters, so that far overload cannot squash the bend."""
    marks = {name: rate for name, rate in result.levels.items() if rate}
    limit, last = float("inf"), 0.0
    if result.search_interval:
        last = max(*result.search_interval, result.zones.unstable[0] if result.zones.unstable else 0)
        last = max([last, *(rate for rate in marks.values() if rate <= reach * last)])
        limit = reach * last
    points = [point for point in result.curve if point.level <= limit]
    shown = {name: rate for name, rate in marks.items() if rate <= limit}
    hidden = [f"{name} at {format_number(rate)}" for name, rate in marks.items() if name not in shown]
    if far := [format_number(point.level) for point in result.curve if point.level > limit]:
        hidden.append(f"{'steps' if len(far) > 1 else 'a step'} at {', '.join(far)}")
    right = max([1.1 * last, *(point.level for point in points), *shown.values()]) or 1.0
    line = [point for point in result.estimated_curve if point.level <= max(right, min(limit, 1.3 * last)) or not last]
    right = max([right, *(point.level for point in line)])
    beyond = f"Off the chart: {'; '.join(hidden)} {result.axis.unit}." if hidden else ""
    return Frame(result.axis, width_px, 1.04 * right, points, line, shown, beyond)


def _zone_rows(result: CapacityResult, frame: Frame) -> list[dict[str, Any]]:
    return [
        {
            "name": name.capitalize(),
            "key": f"{name.capitalize()}: {span(*edges)}",
            "colour": _ZONES[name],
            "level": edges[0],
            "to": edges[1] or frame.right,
        }
        for name, edges in zone_ranges(result.zones).items()
        if edges
    ]


def zone_bands(result: CapacityResult, frame: Frame) -> alt.Chart:
    bands = chart(_zone_rows(result, frame)).mark_rect(opacity=0.13, color=alt.ExprRef("datum.colour"))
    placed: alt.Chart = bands.encode(x=frame.x(), x2=alt.X2("to:Q"))
    return placed


def zone_strip(result: CapacityResult, frame: Frame) -> alt.LayerSpec:
    """Carries the load axis. A zone too thin for its name still has it in the legend."""
    rows = _zone_rows(result, frame)
    names = [
        {"name": row["name"], "level": (row["level"] + row["to"]) / 2}
        for row in rows
        if frame.px(row["to"] - row["level"]) > 7 * len(row["name"])
    ]
    scale = alt.Scale(domain=[row["key"] for row in rows], range=[row["colour"] for row in rows])
    legend = frame.legend(symbolOpacity=0.5) if rows else None
    x = frame.x(axis=True)
    return layered(
        [
            chart(rows)
            .mark_rect(opacity=0.5)
            .encode(x=x, x2=alt.X2("to:Q"), color=alt.Color("key:N", scale=scale, legend=legend)),
            chart(names).mark_text(fontSize=11, fontWeight="bold", color=INK).encode(x=x, text=alt.Text("name:N")),
        ],
        frame.width_px,
        18 if rows else 1,
    )


def framed_title(title: str, notes: Sequence[str], frame: Frame, font_px: int = 14) -> alt.TitleParams:
    width_px = frame.width_px + 40
    subtitle = [line for note in notes for line in lines(note, width_px, 12)]
    return alt.TitleParams(
        lines(title, width_px, font_px),
        subtitle=subtitle or alt.Undefined,
        fontSize=font_px,
        offset=14,
        subtitlePadding=7,
    )
