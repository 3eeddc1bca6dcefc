"""Demand and replicas over time, under a scaling policy."""

import altair as alt

from replayer.fleet.autoscale_result import PolicyReplay
from replayer.report.charts.drawing import BLUE, GREY, INK, RED, SKY, chart, drawn, layered, lines


@drawn
def scaling_chart(replayed: PolicyReplay, width_px: int) -> alt.VConcatChart:
    unit, unit_s = next(
        (unit, size_s)
        for unit, size_s in (("Days", 86_400), ("Hours", 3600), ("Minutes", 60))
        if replayed.duration_s >= 4 * size_s or size_s == 60
    )
    moments = replayed.timeline
    times = [moment.time_s / unit_s for moment in moments] + [replayed.duration_s / unit_s]
    colours = {"Demand": INK, "Paid for": SKY, "Serving": BLUE, "Fixed fleet": GREY, "Missed, autoscaled": RED}
    colour = alt.Color(
        "line:N",
        scale=alt.Scale(domain=list(colours), range=list(colours.values())),
        legend=alt.Legend(symbolType="stroke", columns=5 if width_px > 600 else 2),
    )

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
