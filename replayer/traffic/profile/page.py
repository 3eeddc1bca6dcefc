"""A profile, as a page."""

from collections.abc import Callable
from typing import NamedTuple

from markupsafe import Markup

from replayer.core.units import format_duration, format_number as number
from replayer.report.charts.drawing import Spec, svg
from replayer.report.document import Figure
from replayer.report.html import render
from replayer.traffic.profile import tables
from replayer.traffic.profile.charts import dispersion_chart, lengths_chart, rate_chart
from replayer.traffic.profile.result import ProfileResult


class _Cell(NamedTuple):
    text: str
    depth: float  # of its colour, from 0 to 1


def _figures(profile: ProfileResult) -> list[Figure]:
    figures = [Figure("Mean rate", number(profile.rate_rps), "req/s", f"{profile.requests:,} requests")]
    if profile.peak_multiplier:
        figures.append(Figure("Peak multiplier", tables.times(profile.peak_multiplier), "", "Busiest hour over mean"))
    elif (busiest := profile.busiest) and busiest.rate_rps and profile.rate_rps:
        remark = f"{tables.times(busiest.rate_rps / profile.rate_rps)} the mean"
        figures.append(
            Figure(f"Busiest {format_duration(busiest.length_s)}", number(busiest.rate_rps), "req/s", remark)
        )
    for name, side in ("Median prompt", profile.input_tokens), ("Median answer", profile.output_tokens):
        figures.append(Figure(name, number(side.p50), "tokens", f"p99 {number(side.p99)}"))
    return [figure for figure in figures if figure.value != "-"]


def _week(profile: ProfileResult) -> dict[str, list[_Cell]]:
    week = profile.hour_of_week_rps or []
    top = max((rate for day in week for rate in day if rate), default=1)
    return {
        name: [_Cell("-" if rate is None else f"{100 * rate / top:.0f}", (rate or 0) / top) for rate in day]
        for name, day in zip(tables.clock_of(profile).days, week, strict=False)
        if any(rate is not None for rate in day)
    }


def profile_page(profile: ProfileResult) -> str:
    def picture(wanted: object, chart: Callable[[ProfileResult], Spec]) -> Markup | None:
        return Markup(svg(chart(profile))) if wanted else None

    return render(
        "profile.html",
        simulated=False,
        result=profile,
        subject=profile.source,
        figures=_figures(profile),
        rate_chart=picture(profile.series and len(profile.series.rate_rps) > 1, rate_chart),
        lengths_chart=picture(profile.histograms, lengths_chart),
        dispersion_chart=picture(len(profile.burstiness.dispersion) > 1, dispersion_chart),
        week=_week(profile),
        week_top=number(max((rate for day in profile.hour_of_week_rps or () for rate in day if rate), default=None)),
        levels=[tables.rates(profile), tables.peaks(profile), tables.busiest(profile)],
        happenings=[*tables.seasons(profile), *tables.events(profile)],
        lengths=[tables.lengths(profile), tables.prompts(profile)],
        mix=tables.mix(profile),
        burstiness=tables.burstiness(profile),
        left_out=tables.left_out(profile),
    )
