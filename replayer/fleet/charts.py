"""The demand that a plan is sized for, and the fleet's size over time under its scaling policy."""

import math

import altair as alt
import numpy as np

from replayer.core.units import DAY_S, HOUR_S, format_duration, format_number
from replayer.fleet.autoscale.replay import PolicyReplay
from replayer.fleet.result import SizeResult
from replayer.fleet.sizing import replicas_text
from replayer.report.charts.drawing import chart, drawn, layered, lines
from replayer.report.charts.style import BLUE, FAINT, GREY, INK, RED, SKY
from replayer.report.wording import labelled


def _time_unit(duration_s: float) -> tuple[str, float]:
    if duration_s >= 4 * DAY_S:
        return "Days", DAY_S
    return ("Hours", HOUR_S) if duration_s >= 4 * HOUR_S else ("Minutes", 60)


def _legend(colours: dict[str, str], columns: int) -> alt.Color:
    scale = alt.Scale(domain=list(colours), range=list(colours.values()))
    return alt.Color("line:N", scale=scale, legend=alt.Legend(symbolType="stroke", columns=columns, labelLimit=290))


@drawn
def demand_chart(plan: SizeResult, width_px: int) -> alt.VConcatChart:
    """In the terms of the plan's table: means over the peak's window, after growth and less the bursts allowed for."""
    demand, sizing = plan.demand, plan.sizing
    step_s, factor = demand.step_s or 1, sizing.growth_factor / demand.counted_ratio
    rates_rps = [rate and rate * factor for rate in demand.rates_rps]
    steps = min(math.ceil(round((demand.window_s or step_s) / step_s, 6)), len(rates_rps))
    means_rps = np.convolve([rate or 0 for rate in rates_rps], np.ones(steps) / steps, "valid")
    held_rps, window = sizing.one_more_at_rps[plan.replicas], format_duration(max(demand.window_s or 0, step_s))

    series = [(f"Demand, mean over {format_duration(step_s)}", FAINT if steps > 1 else BLUE, rates_rps)]
    if steps > 1:  # the ends take the nearest whole window
        padded_rps = np.pad(means_rps, (steps // 2, (steps - 1) // 2), "edge").tolist()
        series.append((f"Demand, mean over {window}", BLUE, padded_rps))
    for name, colour, rate_rps in (
        ("Peak planned for", SKY, sizing.planned.rate_rps),
        (f"Highest peak for {replicas_text(plan.replicas)}", INK, held_rps),
    ):
        series.append((f"{name}: {format_number(rate_rps)}", colour, [rate_rps] * len(rates_rps)))

    unit, unit_s = _time_unit(step_s * len(rates_rps))
    axis = alt.Axis(title=f"{unit} from the start", grid=False, tickCount=width_px // 90)
    x = alt.X("t:Q", scale=alt.Scale(zero=True, nice=False), axis=axis)
    y = alt.Y("rate:Q", axis=alt.Axis(title="Requests/s", tickCount=5, format=",~r"))
    legend = _legend({name: colour for name, colour, _ in series}, 4 if width_px > 600 else 1)
    layers = [
        chart({"t": (i + 0.5) * step_s / unit_s, "rate": rate, "line": name} for i, rate in enumerate(values))
        .mark_line(strokeWidth=1.6, strokeDash=[7, 4] if colour in (SKY, INK) else [])
        .encode(x=x, y=y, color=legend)
        for name, colour, values in series
    ]
    remarks = []
    if sizing.growth_factor > 1:
        remarks.append(f"Rates are multiplied by {format_number(sizing.growth_factor)} for growth.")
    if demand.counted_ratio > 1:
        remarks.append(f"Rates are divided by {demand.counted_ratio:.2f} for the bursts that the capacity allows for.")
    if steps > 1:
        remarks.append(f"The peak is a mean over {window}, so shorter bursts can pass the dashed lines.")
        if plan.supply.whole and demand.counted_ratio == 1:
            remarks.append("The capacity already allows for the bursts of the workload that it was measured on.")
    title = labelled("The demand that the plan is sized for", simulated=plan.simulated)
    return alt.VConcatChart(
        vconcat=[layered(layers, width_px, 190)],
        title=alt.TitleParams(title, subtitle=lines(" ".join(remarks), width_px, 12)),
    )


@drawn
def scaling_chart(replayed: PolicyReplay, width_px: int) -> alt.VConcatChart:
    unit, unit_s = _time_unit(replayed.duration_s)
    moments = replayed.timeline
    times = [moment.time_s / unit_s for moment in moments] + [replayed.duration_s / unit_s]
    colours = {"Demand": INK, "Paid for": SKY, "Serving": BLUE, "Fixed fleet": GREY, "Missed, autoscaled": RED}
    colour = _legend(colours, 5 if width_px > 600 else 2)

    def panel(title: str, height_px: int, series: dict[str, list[float]], last: bool = False) -> alt.LayerSpec:
        axis = alt.Axis(title=f"{unit} from the start" if last else None, grid=False, tickCount=width_px // 80)
        x = alt.X("x:Q", scale=alt.Scale(domain=[0, times[-1]], nice=False), axis=axis)
        top = max(1.08 * max(map(max, series.values())), 1)
        y = alt.Y("y:Q", scale=alt.Scale(domain=[0, top]), axis=alt.Axis(title=title, tickCount=4, minExtent=34))
        layers = [
            chart({"x": at, "y": value, "line": name} for at, value in zip(times, [*values, values[-1]], strict=True))
            .mark_line(interpolate="step-after", strokeWidth=1.6, strokeDash=[5, 4] if name == "Fixed fleet" else [])
            .encode(x=x, y=y, color=colour)
            for name, values in series.items()
        ]
        return layered(layers, width_px, height_px)

    fleet = {
        "Paid for": [moment.replicas for moment in moments],
        "Serving": [moment.serving for moment in moments],
        "Fixed fleet": [float(replayed.fixed.most_replicas)] * len(moments),
    }
    panels = [
        panel("Requests/s", 110, {"Demand": [moment.demand_rps for moment in moments]}),
        panel("Replicas", 150, fleet),
        panel("Missed, %", 70, {"Missed, autoscaled": [100 * (m.missed_share or 0) for m in moments]}, last=True),
    ]
    remark = "A replica is paid for while it starts and drains. Misses are drawn when their requests were due."
    title = alt.TitleParams("The policy against the demand (simulated)", subtitle=lines(remark, width_px, 12))
    return alt.VConcatChart(vconcat=panels, title=title, spacing=10)
