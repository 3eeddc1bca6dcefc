"""What `drift` found, as tables and as a page."""

from collections.abc import Callable

from markupsafe import Markup

from replayer.core.history import Series
from replayer.core.units import format_duration, format_number
from replayer.report.document import Figure, Table
from replayer.report.html import render
from replayer.report.wording import percent
from replayer.traffic.changes import Found
from replayer.traffic.drift import DriftResult, sureness, when
from replayer.traffic.since import Since

_METHODS = {
    "taylor": "The points look independent, so confidence comes from shuffling them (Taylor's method).",
    "dependent": "Confidence allows for neighbouring points being alike.",
    "online": "",
    "window": "",
}


def method(result: DriftResult) -> str:
    told = f"{result.points:,} points{f', {format_duration(result.step_s)} apart' if result.step_s else ''}. "
    if result.period:
        named = {86_400: "The daily cycle", 7 * 86_400: "The daily and weekly cycle"}
        cycle = named.get(round(result.period * (result.step_s or 0)), f"A cycle of {result.period} points")
        told += f"{cycle} was taken out, so like is compared with like. "
    return (told + _METHODS[result.method]).strip()


def changes(result: DriftResult) -> Table:
    rows = [
        [
            when(change),
            " to ".join(dict.fromkeys(change.interval_at or map(str, change.interval))),
            sureness(change.confidence),
            *map(format_number, (change.before, change.after)),
        ]
        for change in result.changes
    ]
    return Table(f"Shifts in {result.value}", ["From", "95% interval", "Confidence", "Before", "After"], rows, (0, 1))


def before_and_after(since: Since) -> Table:
    figures: dict[str, tuple[str, Callable[[float], str]]] = {
        "Time covered": ("duration_s", format_duration),
        "Requests/s": ("rate_rps", format_number),
        "Tokens/s": ("total_tokens_per_s", format_number),
        f"{since.tenant}: share of requests": ("tenant_request_share", percent),
        f"{since.tenant}: share of tokens": ("tenant_token_share", percent),
        f"Requests/s in the busiest {format_duration(since.peak_window_s)}": ("peak_rps", format_number),
        "Peak multiplier (busiest hour over mean)": ("peak_multiplier", format_number),
        "Burstiness (gap CV; 1 is random)": ("gap_cv", format_number),
    }
    rows = []
    for name, (key, told) in figures.items():
        values = getattr(since.before, key), getattr(since.after, key)
        if values != (None, None):
            rows.append([name, *("-" if value is None else told(value) for value in values)])
    note = "The projected peak is the higher of the peak since, and the peak before grown as the rate has."
    if since.decision:
        note += " The watermark is lowered in proportion where prompts or answers are now longer than those measured."
    return Table(f"Before and after {since.date}", ["", "Before", "After"], rows, note=note)


def drift_tables(result: DriftResult) -> list[Table]:
    return [*([before_and_after(result.since)] if result.since else []), changes(result)]


def _figures(since: Since) -> list[Figure]:
    growth = "-" if since.growth is None else f"{since.growth:+.0%}"
    range_ = "95% interval: {:+.0%} to {:+.0%}".format(*since.growth_interval) if since.growth_interval else ""
    needed = f"{since.replicas_needed} needed, {since.replicas} in place" if since.decision else "No capacity was given"
    held = f"The fleet holds {format_number(since.fleet_watermark_rps)}" if since.decision else ""
    return [
        Figure("Decision", (since.decision or "-").capitalize(), remark=needed),
        Figure("Change in traffic", growth, remark=range_),
        Figure("Confidence of a shift", sureness(since.change.confidence), remark=f"From {when(since.change)}")
        if since.change
        else Figure("Confidence of a shift", "Too low", remark="It may be noise"),
        Figure("Projected peak", format_number(since.projected_peak_rps), "requests/s", held),
    ]


def drift_page(result: DriftResult, series: Series, found: Found | None) -> bytes:
    from replayer.report.charts.drawing import svg
    from replayer.report.charts.frame import NARROW_PX, WIDE_PX
    from replayer.traffic.drift_chart import series_chart

    return render(
        "drift.html",
        simulated=False,
        result=result,
        subject=result.source,
        figures=_figures(result.since) if result.since else [],
        chart=[Markup(svg(series_chart(series, found, width_px))) for width_px in (WIDE_PX, NARROW_PX)],
        tables=drift_tables(result),
        method=method(result),
    ).encode()
