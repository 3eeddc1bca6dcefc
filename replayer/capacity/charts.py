"""Latency, throughput and goodput against load."""

from collections.abc import Sequence
from math import log
from typing import Any

import altair as alt

from replayer.analysis.results import CapacityResult, Point
from replayer.capacity.tables import curve_metrics, metric_name
from replayer.capacity.thrash import thrash_level
from replayer.core.slo import Slo, parse_slos
from replayer.core.units import format_number
from replayer.report.charts.drawing import chart, drawn, latency_y, layered
from replayer.report.charts.frame import WIDE_PX, Frame, framed_title, load_frame, zone_bands, zone_strip
from replayer.report.charts.style import BLUE, GREY, INK, ORANGE
from replayer.report.wording import labelled, latency, subject

_SHAPES = {"Load passed": "circle", "Load failed": "square", "Inconclusive": "diamond", "Lower bound": "triangle-up"}
_LONG_NAMES = {
    "ttft": "time to first token",
    "e2e": "end to end",
    "itl": "gap between tokens",
    "tpot": "time per output token",
    "queue": "wait in the server's queue",
    "final": "from the last audio",
    "lag": "behind the speaker",
    "task": "from its first call to its last answer",
}
_LABEL_PX = 70
_SOURCES = (
    "The line and its band are the twin's prediction for the whole workload, corrected by the measured points.",
    "The line is the whole workload in virtual time, and the points are the saved steps.",
)


def _scaled_lengths(result: CapacityResult) -> str:
    scenario, shown = result.manifest.scenario, []
    for key, name in ("input_scale", "Prompts"), ("output_scale", "Answers"):
        scales = {client.get(key) or scenario.get(key) or 1 for client in scenario.get("clients", ())}
        if scales - {1}:
            shown.append(f"{name} were scaled to {' or '.join(map(format_number, sorted(scales)))} times their length.")
    return " ".join(shown)


def spread(wanted_px: Sequence[float], gap_px: float, low_px: float, high_px: float) -> list[float]:
    """Places for ascending labels that are at least `gap_px` apart, and as near as can be to where they are wanted."""
    groups: list[list[float]] = []  # labels that touch; each value is where its label would have the first one be
    for i, place in enumerate(wanted_px):
        groups.append([place - i * gap_px])
        while len(groups) > 1 and sum(groups[-2]) / len(groups[-2]) > sum(groups[-1]) / len(groups[-1]):
            last = groups.pop()
            groups[-1] += last
    top_px = high_px - (len(wanted_px) - 1) * gap_px
    starts = [min(max(sum(group) / len(group), low_px), top_px) for group in groups for _ in group]
    return [start + i * gap_px for i, start in enumerate(starts)]


def _mark_labels(frame: Frame) -> alt.LayerSpec:
    marks = sorted(frame.marks.items(), key=lambda mark: mark[1])
    places = spread([frame.px(rate) for _, rate in marks], _LABEL_PX, _LABEL_PX / 2, frame.width_px - _LABEL_PX / 2)
    base = chart(
        {"name": name.capitalize(), "value": format_number(rate), "label": place, "line": frame.px(rate)}
        for (name, rate), place in zip(marks, places, strict=True)
    ).encode(x=alt.X("label:Q", scale=None))
    return layered(
        [
            base.mark_text(fontSize=12, color=GREY).encode(text=alt.Text("name:N"), y=alt.YValue(6)),
            base.mark_text(fontSize=15, fontWeight="bold", color=INK).encode(
                text=alt.Text("value:N"), y=alt.YValue(22)
            ),
            base.mark_rule(color=GREY).encode(x2=alt.X2("line:Q"), y=alt.YValue(32), y2=alt.Y2Value(46)),
        ],
        frame.width_px,
        46,
    )


def _shape(point: Point) -> str:
    if point.at_least:
        return "Lower bound"
    return {"pass": "Load passed", "fail": "Load failed"}.get(point.verdict, "Inconclusive")


def _symbols(frame: Frame) -> dict[str, Any]:
    """The channels that tell how each load went. They share a field, so they share a legend."""
    used = [name for name in _SHAPES if any(_shape(point) == name for point in frame.points)]
    legend = frame.legend(symbolOpacity=1, symbolStrokeWidth=1.6) if used else None

    def showing(values: list[str]) -> dict[str, Any]:
        return {"shorthand": "shape:N", "scale": alt.Scale(domain=used, range=values), "legend": legend}

    return {
        "shape": alt.Shape(**showing([_SHAPES[name] for name in used])),
        "fill": alt.Fill(**showing([BLUE if name == "Load passed" else "white" for name in used])),
        "stroke": alt.Stroke(**showing([BLUE for _ in used])),
    }


def _slo_lines(slos: Sequence[Slo], y: alt.Y, height_px: int) -> list[alt.Chart]:
    low_ms, high_ms = y["scale"]["domain"]
    slos = sorted(slos, key=lambda slo: -slo.bound_s)
    # The labels sit just above their lines, unless another label is there.
    wanted = [height_px * log(high_ms / (1000 * slo.bound_s)) / log(high_ms / low_ms) - 8 for slo in slos]
    layers = []
    for slo, place in zip(slos, spread(wanted, 14, 24, height_px - 8), strict=True):
        same = slo.percentile == 99 and not slo.scope
        label = f"SLO: p{slo.percentile:g} ≤ {latency(1000 * slo.bound_s)}"
        label += f" for {slo.scope} (the curve is of all)" if slo.scope else "" if same else " (the curve is p99)"
        base = chart([{"ms": 1000 * slo.bound_s, "label": label}])
        layers += [
            base.mark_rule(color=INK, strokeWidth=1.3, strokeDash=[7, 4] if same else [1.5, 3]).encode(y=y),
            base.mark_text(align="left", x=8, y=place, fontSize=11.5, color=INK).encode(text=alt.Text("label:N")),
        ]
    return layers


def _panel(result: CapacityResult, frame: Frame, metric: str, height_px: int) -> alt.LayerSpec:
    slos = [slo for slo in parse_slos(result.slo) if slo.metric == metric]
    rows = [
        {"level": point.level, "ms": value_ms, "shape": _shape(point)}
        for point in frame.points
        if (value_ms := getattr(point, f"{metric}_p99_ms")) is not None
    ]
    bounds_ms = [1000 * slo.bound_s for slo in slos]
    # The top holds the panel's name, and an SLO's label needs room under it.
    fitted = [
        {"level": point.level, "ms": point.p99_ms[metric], "low": band[0], "high": band[1]}
        for point in frame.line
        if (band := point.p99_band_ms.get(metric))
    ]
    values_ms = [*(row["ms"] for row in (*rows, *fitted)), *bounds_ms]
    if bounds_ms:
        values_ms.append(max(bounds_ms) * (max(bounds_ms) / max(min(values_ms), 0.1)) ** 0.3)
    y = latency_y("ms", values_ms, height_px, None)
    low_ms, high_ms = y["scale"]["domain"]
    ends = [row | {"ms": max(row["low"], low_ms), "high": min(row["high"], high_ms)} for row in fitted]
    band = chart(ends).mark_area(color=BLUE, opacity=0.18, interpolate="monotone")
    line, points = (chart(each).encode(x=frame.x(), y=y) for each in (fitted or rows, rows))
    long_name = "from the session's start" if metric_name(result, metric) == "first text" else _LONG_NAMES[metric]
    name = f"p99 {metric_name(result, metric)}: {long_name if rows or fitted else 'not measured'}"
    layers = [
        zone_bands(result, frame),
        chart({"level": rate} for rate in frame.marks.values()).mark_rule(color=GREY, opacity=0.7).encode(x=frame.x()),
        *_slo_lines(slos, y, height_px),
        band.encode(x=frame.x(), y=y, y2=alt.Y2("high:Q")),
        line.mark_line(color=BLUE, strokeWidth=2.2, interpolate="monotone" if fitted else "linear"),
        points.mark_point(size=55, opacity=1, strokeWidth=1.6).encode(**_symbols(frame)),
        chart([{"name": name}])
        .mark_text(align="left", x=8, y=11, fontSize=13, fontWeight="bold", color=BLUE)
        .encode(text=alt.Text("name:N")),
    ]
    return layered(layers, frame.width_px, height_px)


@drawn
def latency_chart(result: CapacityResult, width_px: int = WIDE_PX, *, standalone: bool = False) -> alt.VConcatChart:
    """A panel for each metric. A `standalone` picture has no page around it, so it gives the answer too."""
    frame = load_frame(result, width_px, reach=1.5)
    metrics = curve_metrics(result)
    height_px = {1: 260, 2: 170}.get(len(metrics), 140)
    parts = [_mark_labels(frame)] if frame.marks else []
    for metric in metrics:
        parts.append(_panel(result, frame, metric, height_px))
        if metric != metrics[-1]:  # a gap between panels only: the labels and the strip must touch theirs
            parts.append(layered([chart([]).mark_rule().encode(x=frame.x())], width_px, 16))
    parts.append(zone_strip(result, frame))
    notes = [_SOURCES[result.evidence is None] if frame.line else "", _scaled_lengths(result), frame.beyond]
    if any(point.at_least for point in frame.points):
        notes.append("A triangle is a lower bound: its step was stopped early.")
    if any(point.failed_share for point in frame.points):
        notes.append("Some requests failed. They count against the SLO, but are not in these p99s.")
    heading = "p99 latency against load"
    if standalone:
        title = framed_title(result.answer, [f"{heading}. Workload {subject(result.manifest)}.", *notes], frame, 16)
    else:
        title = framed_title(labelled(heading, simulated=result.simulated), notes, frame)
    return alt.VConcatChart(vconcat=parts, spacing=0, bounds="flush", title=title)


@drawn
def throughput_chart(result: CapacityResult, width_px: int = WIDE_PX) -> alt.VConcatChart:
    frame = load_frame(result, width_px, reach=2.5)
    series = {"Throughput": "throughput_rps", "Goodput": "goodput_rps"}
    rows, fitted = (
        [
            {"level": p.level, "done": getattr(p, field), "series": name}
            for name, field in series.items()
            for p in points
        ]
        for points in (frame.points, frame.line)
    )
    top_rps = 1.2 * max([result.saturation_rps or 0, *(row["done"] or 0 for row in rows + fitted)]) or frame.right
    y = alt.Y("done:Q", scale=alt.Scale(domain=[0, top_rps], nice=False))
    y = y.axis(title="Requests/s", tickCount=5, format=",~r")
    offered = [(rate, rate) for rate in (0, min(top_rps, frame.right))]
    if not result.axis.is_rate:
        offered = [(point.level, point.rate_rps) for point in frame.line or frame.points if point.rate_rps <= top_rps]
    diagonal = [{"level": level, "done": rate, "series": "Offered"} for level, rate in offered]
    names = [*series, "Offered"]
    key = frame.legend(symbolType="stroke", symbolSize=400, symbolStrokeWidth=2)
    stroke = alt.Stroke("series:N", scale=alt.Scale(domain=names, range=[BLUE, ORANGE, GREY]), legend=key)
    dash = alt.StrokeDash("series:N", scale=alt.Scale(domain=names, range=[[1, 0], [6, 4], [2, 3]]), legend=key)
    measured = chart(rows).encode(x=frame.x(), y=y, stroke=stroke)
    layers = [
        zone_bands(result, frame),
        chart(diagonal).mark_line(strokeWidth=1.3).encode(x=frame.x(), y=y, stroke=stroke, strokeDash=dash),
        chart(fitted or rows).mark_line(strokeWidth=2.2).encode(x=frame.x(), y=y, stroke=stroke, strokeDash=dash),
        measured.mark_point(size=30, opacity=1, fill="white"),
    ]
    if saturation_rps := result.saturation_rps:
        level = chart([{"done": saturation_rps}]).encode(y=y)
        label = f"Saturation: {format_number(saturation_rps)}"
        layers[1:1] = [
            level.mark_rule(color=GREY),
            level.mark_text(text=label, align="left", x=8, dy=-8, fontSize=11.5, color=INK),
        ]
    panel = layered(layers, width_px, 230)
    title = framed_title(
        labelled("Throughput and goodput against load", simulated=result.simulated), [frame.beyond], frame
    )
    return alt.VConcatChart(vconcat=[panel, zone_strip(result, frame)], spacing=0, bounds="flush", title=title)


@drawn
def cache_chart(result: CapacityResult, width_px: int = WIDE_PX) -> alt.VConcatChart:
    frame = load_frame(result, width_px, reach=2.5)
    y = alt.Y("share:Q", scale=alt.Scale(domain=[0, 1])).axis(title="Prompt tokens cached", tickCount=5, format="%")
    line = [{"level": point.level, "share": point.cached_share} for point in frame.line]
    seen = [
        {"level": step.level, "share": step.prefix_hits.observed}
        for step in result.steps
        if step.prefix_hits and 0 < step.level <= frame.right and step.verdict != "invalid"
    ]
    layers = [
        zone_bands(result, frame),
        chart(line).mark_line(color=BLUE, strokeWidth=2.2).encode(x=frame.x(), y=y),
        chart(seen).mark_point(size=45, opacity=1, color=BLUE, fill="white").encode(x=frame.x(), y=y),
    ]
    if (level := thrash_level(result.estimated_curve)) and level <= frame.right:
        mark, label = chart([{"level": level}]).encode(x=frame.x()), f"Starts to thrash: {format_number(level)}"
        layers += [
            mark.mark_rule(color=ORANGE, strokeWidth=1.5),
            mark.mark_text(text=label, align="right", dx=-6, y=186, fontSize=11.5, color=INK),
        ]
    note = "The line is the twin's prediction. The points are measured periods, which start with an empty cache."
    notes = [note if result.evidence else _SOURCES[1]]
    title = framed_title(labelled("Prefix cache hits against load", simulated=result.simulated), notes, frame)
    panels = [layered(layers, width_px, 200), zone_strip(result, frame)]
    return alt.VConcatChart(vconcat=panels, spacing=0, bounds="flush", title=title)
