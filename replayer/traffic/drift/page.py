"""What `drift` found, as people read it."""

from collections.abc import Callable
from functools import partial

from replayer.core.history import Series
from replayer.core.units import DAY_S, WEEK_S, format_duration, format_number
from replayer.report.document import Chart, Document, Figure, Only, Spec, Table, Text
from replayer.report.wording import percent
from replayer.traffic.drift.changes import Segmentation
from replayer.traffic.drift.result import DriftResult, confidence_text, moment_text
from replayer.traffic.drift.since import Since

_METHODS = {
    "taylor": "The points look independent, so the confidence comes from shuffling them (Taylor's method).",
    "dependent": "The confidence allows for correlation between neighbouring points.",
}
_SIMULATED = "The capacity behind this decision is simulated: it comes from a model of a server."
_CYCLES = {DAY_S: "The daily cycle", WEEK_S: "The daily and weekly cycle"}


def describe_drift(result: DriftResult) -> Document:
    since, plotted = result.since, result.plotted
    return Document(
        kind="Drift",
        subject=result.source,
        answer=result.answer,
        exit_code=1 if result.watch and result.watch.alarms else 0,
        # Not `simulated`, which would label the tables of recorded traffic too.
        warnings=[_SIMULATED] if result.simulated else [],
        figures=_figures(since) if since else [],
        blocks=[
            Chart(f"{result.value} against time", partial(_chart, *plotted)) if plotted else None,
            _before_and_after(since) if since else None,
            _shifts(result),
            Text(_method(result), style="quiet"),
            Only("page", [Text(" ".join(result.notes), style="quiet")]),
        ],
    )


def _chart(series: Series, found: Segmentation | None, width_px: int) -> Spec:
    from replayer.traffic.drift.chart import series_chart

    return series_chart(series, found, width_px)


def _method(result: DriftResult) -> str:
    spacing = f", {format_duration(result.step_s)} apart" if result.step_s else ""
    sentences = [f"The series has {result.points:,} points{spacing}."]
    if result.period:
        cycle = _CYCLES.get(round(result.period * (result.step_s or 0)), f"A cycle of {result.period} points")
        sentences.append(f"{cycle} was removed before testing.")
    if result.method in _METHODS:
        sentences.append(_METHODS[result.method])
    return " ".join(sentences)


def _shifts(result: DriftResult) -> Table:
    rows = [
        [
            moment_text(change),
            " to ".join(dict.fromkeys(change.interval_at or map(str, change.interval))),
            confidence_text(change.confidence),
            *map(format_number, (change.before, change.after)),
        ]
        for change in result.changes
    ]
    return Table(f"Shifts in {result.value}", ["From", "95% interval", "Confidence", "Before", "After"], rows, (0, 1))


def _before_and_after(since: Since) -> Table:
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
    for name, (key, written) in figures.items():
        values = getattr(since.before, key), getattr(since.after, key)
        if values != (None, None):
            rows.append([name, *("-" if value is None else written(value) for value in values)])
    note = "The projected peak is the peak after the date or, if higher, the earlier peak scaled by the growth in rate."
    if since.decision:
        note += (
            " The safe rate is the capacity less its headroom (the watermark). It is lowered in proportion where "
            "prompts or answers are now longer than when the capacity was measured."
        )
    return Table(f"Before and after {since.date}", ["", "Before", "After"], rows, note=note)


def _figures(since: Since) -> list[Figure]:
    growth = "-" if since.growth is None else f"{since.growth:+.0%}"
    interval = "95% interval: {:+.0%} to {:+.0%}".format(*since.growth_interval) if since.growth_interval else ""
    needed = f"{since.replicas_needed} needed, {since.replicas} in place" if since.decision else "No capacity was given"
    safe = f"The fleet can safely take {format_number(since.fleet_watermark_rps)}" if since.decision else ""
    return [
        Figure("Decision", (since.decision or "-").capitalize(), remark=needed),
        Figure("Change in traffic", growth, remark=interval),
        Figure(
            "Confidence of a shift",
            confidence_text(since.change.confidence),
            remark=f"From {moment_text(since.change)}",
        )
        if since.change
        else Figure("Confidence of a shift", "Too low", remark="It may be noise"),
        Figure("Projected peak", format_number(since.projected_peak_rps), "requests/s", safe),
    ]
