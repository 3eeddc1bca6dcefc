"""Demand against time, under what the fleet holds."""

import altair as alt

from replayer.core.units import format_duration
from replayer.fleet.plan import SizeResult
from replayer.report.charts.drawing import BLUE, INK, chart, drawn, layered, lines
from replayer.report.wording import labelled


@drawn
def demand_chart(plan: SizeResult, width_px: int) -> alt.VConcatChart:
    demand, working = plan.demand, plan.sizing.planned.working
    step_s = demand.step_s or 1
    unit, unit_s = ("Hours", 3600) if step_s * len(demand.rates_rps) > 3 * 3600 else ("Minutes", 60)
    x = alt.X(
        "t:Q", scale=alt.Scale(zero=True, nice=False), axis=alt.Axis(title=unit, grid=False, tickCount=width_px // 90)
    )
    y = alt.Y("rate:Q", axis=alt.Axis(title="Requests/s", tickCount=5, format=",~r"))
    rates = chart({"t": (i + 0.5) * step_s / unit_s, "rate": rate} for i, rate in enumerate(demand.rates_rps))
    held = chart([{"rate": working * plan.supply.watermark_rps}]).encode(y=y)
    layers = [
        rates.mark_line(color=BLUE, strokeWidth=1.3).encode(x=x, y=y),
        held.mark_rule(color=INK, strokeDash=[7, 4]),
        held.mark_text(
            text=f"What {working} can hold, with no spare", align="left", x=8, dy=-8, fontSize=11.5, color=INK
        ),
    ]
    told = f"Means over {format_duration(step_s)}. The line is for a mean over {format_duration(demand.window_s or 0)}."
    title = alt.TitleParams(labelled("Today's demand", simulated=plan.simulated), subtitle=lines(told, width_px, 12))
    return alt.VConcatChart(vconcat=[layered(layers, width_px, 190)], title=title)
