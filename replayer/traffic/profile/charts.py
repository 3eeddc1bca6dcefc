"""A profile's charts: rates against time, lengths, and dispersion."""

import json
import math
from typing import Any

import altair as alt
import numpy as np

from replayer.core.text import printable
from replayer.core.units import DAY_S, HOUR_S, format_duration
from replayer.report.charts.drawing import chart, drawn, layered, lines
from replayer.report.charts.style import BLUE, GREY, INK, ORANGE, RED, SKY
from replayer.traffic.profile.levels import ROUND_STEPS_S
from replayer.traffic.profile.result import ProfileResult, RateSeries, Values
from replayer.traffic.profile.tables import clock_of

_MOST_POINTS = 720
_SMALL_PX, _TICK_PX = 460, 86
_TICKS_S = (*ROUND_STEPS_S, *(days * DAY_S for days in (2, 7, 14, 28, 91, 364)))
_KEY = {"Recorded": BLUE, "Forecast's upper bound": SKY, "Burst": RED, "Event": ORANGE}


def _axis(ticks: list[float], labels: list[str], title: str | None) -> alt.Axis:
    expression = f"{json.dumps(labels)}[indexof({ticks}, datum.value)]"
    return alt.Axis(values=ticks, tickCount=100, labelExpr=expression, title=title, grid=False, labelFlush=False)


def _time_axis(profile: ProfileResult, from_s: float, to_s: float, width_px: int) -> alt.Axis:
    """Labelled here, since Vega knows only UTC and the machine's own zone."""
    clock = clock_of(profile)
    step_s = next((step_s for step_s in _TICKS_S if width_px // _TICK_PX * step_s >= to_s - from_s), _TICKS_S[-1])
    first_s = from_s + -(float(clock.local_s(np.array([from_s]))[0])) % min(step_s, DAY_S)
    ticks_s = np.arange(first_s, to_s, step_s)
    if step_s > HOUR_S:  # back on to round hours, after a change of the clocks
        ticks_s -= (clock.local_s(ticks_s) + HOUR_S) % min(step_s, DAY_S) - HOUR_S
    ticks = [float(round(tick_s, 3)) for tick_s in ticks_s]
    if not clock.dated:
        return _axis(ticks, [clock.text(tick_s) for tick_s in ticks], "From the start")
    moments = [clock.text(tick_s + 0.5).split() for tick_s in ticks]
    labels = [
        f"{day} {date[5:]}" if step_s >= DAY_S else time if step_s < 60 else f"{day} {time[:5]}"
        for day, date, time in moments
    ]
    return _axis(ticks, labels, f"{profile.time_zone}, from {clock.text(from_s)[4:14]}")


def _points(series: RateSeries, values: Values, merged: int) -> list[dict[str, Any]]:
    means = np.array(values[: len(values) // merged * merged], np.float64).reshape(-1, merged).mean(axis=1)
    return [
        {"s": series.start_s + (i + 0.5) * merged * series.step_s, "v": None if math.isnan(mean) else mean}
        for i, mean in enumerate(means.tolist())
    ]


@drawn
def rate_chart(profile: ProfileResult, width_px: int) -> alt.VConcatChart:
    assert profile.series
    series = profile.series
    merged, to_s = math.ceil(len(series.rate_rps) / _MOST_POINTS), series.start_s + profile.duration_s
    named = {"Requests/s": series.rate_rps, "Input tokens/s": series.input_tokens_per_s}
    named |= {"Output tokens/s": series.output_tokens_per_s}
    shown = {title: values for title, values in named.items() if values}
    x = alt.X("s:Q", scale=alt.Scale(domain=[series.start_s, to_s], nice=False))
    x = x.axis(_time_axis(profile, series.start_s, to_s, width_px))
    bursts = [{"s": b.start_s + b.length_s / 2, "v": b.rate_rps} for b in getattr(profile.seasons, "bursts", ())]
    events = [{"s": e.start_s, "to": e.end_s, "name": printable(e.name, 24)} for e in profile.events]
    keys = [name for name, has in zip(_KEY, (True, series.forecast_high_rps, bursts, events), strict=True) if has]
    scale = alt.Scale(domain=keys, range=[_KEY[name] for name in keys])

    def keyed(name: str) -> alt.ColorDatum:
        return alt.ColorDatum(name, scale=scale, legend=alt.Legend(symbolType="square") if len(keys) > 1 else None)

    panels: list[alt.LayerSpec] = []
    for title, values in shown.items():
        y = alt.Y("v:Q", axis=alt.Axis(title=title, tickCount=4, minExtent=48, format=",~r"))
        at = x if title == list(shown)[-1] else alt.X("s:Q", scale=x["scale"], axis=None)
        line = chart(_points(series, values, merged)).mark_line(strokeWidth=1.2)
        layers = [line.encode(x=at, y=y, color=keyed("Recorded"))]
        if not panels and series.forecast_high_rps:
            band = chart(_points(series, series.forecast_high_rps, merged)).mark_area(opacity=0.3)
            layers.insert(0, band.encode(x=at, y=y, color=keyed("Forecast's upper bound")))
        if not panels and events:
            spans = chart(events).mark_rect(opacity=0.3).encode(x=at, x2=alt.X2("to:Q"), color=keyed("Event"))
            names = chart(events).mark_text(y=-7, fontSize=11, color=INK).encode(x=at, text=alt.Text("name:N"))
            layers = [spans, *layers, names] if len(events) <= 8 else [spans, *layers]
        if not panels and bursts:
            layers.append(chart(bursts).mark_circle(size=45, opacity=1).encode(x=at, y=y, color=keyed("Burst")))
        panels.append(layered(layers, width_px, 80 if panels else 190))
    subtitle = f"Means over {format_duration(merged * series.step_s)}."
    if bursts and profile.seasons:
        subtitle += f" A burst is drawn at its busiest {format_duration(profile.seasons.window_s)}."
    return alt.VConcatChart(
        vconcat=panels, title=alt.TitleParams("Rates over time", subtitle=lines(subtitle, width_px, 12), offset=12)
    )


@drawn
def lengths_chart(profile: ProfileResult, width_px: int) -> alt.Chart:
    rows = [
        {"side": side.replace("_", " ").capitalize(), "tokens": edge, "share": share}
        for side, histogram in profile.histograms.items()
        for edge, share in zip(histogram.up_to_tokens, np.cumsum(histogram.shares).tolist(), strict=True)
        if edge
    ]
    curves: alt.Chart = (
        chart(rows)
        .mark_line(point=True, strokeWidth=1.5)
        .encode(
            x=alt.X("tokens:Q", scale=alt.Scale(type="log", nice=False), axis=alt.Axis(title="Tokens", grid=False)),
            y=alt.Y("share:Q", scale=alt.Scale(domain=[0, 1]), axis=alt.Axis(title=None, format="%", tickCount=5)),
            color=alt.Color("side:N", scale=alt.Scale(range=[BLUE, ORANGE])),
        )
    )
    curves.title = "Requests with at most this many tokens"
    curves.width, curves.height = min(width_px, _SMALL_PX), 170
    return curves


@drawn
def dispersion_chart(profile: ProfileResult, width_px: int) -> alt.LayerChart:
    rows = [{"s": scale.window_s, "index": max(scale.index, 0.01)} for scale in profile.burstiness.dispersion]
    ticks, indexes = [row["s"] for row in rows], [1, *(row["index"] for row in rows)]
    powers = range(math.floor(math.log10(min(indexes) / 1.1)), math.ceil(math.log10(max(indexes) * 1.1)) + 1)
    axis = _axis(ticks, [format_duration(tick) for tick in ticks], "Window")
    x = alt.X("s:Q", scale=alt.Scale(type="log", nice=False, padding=12), axis=axis)
    y = alt.Y(
        "index:Q",
        scale=alt.Scale(type="log", domain=[10.0 ** powers[0], 10.0 ** powers[-1]]),
        axis=alt.Axis(title=None, values=[10.0**power for power in powers], format=",~r"),
    )
    layers = [
        chart([{"index": 1}]).mark_rule(color=GREY, strokeDash=[4, 3]).encode(y=y),
        chart(rows).mark_line(point={"color": BLUE}, color=BLUE, strokeWidth=1.5).encode(x=x, y=y),
    ]
    title = alt.TitleParams("Index of dispersion", subtitle="The dashed line is Poisson traffic.")
    return alt.LayerChart(layer=layers, width=min(width_px, _SMALL_PX), height=150, title=title)
