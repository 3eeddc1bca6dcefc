"""What a plan takes for granted, and whether fresh traffic bears it out."""

from typing import Literal

from msgspec.structs import replace

from replayer.analysis.samples import tidy
from replayer.capacity.supply import Supply
from replayer.core.records import Record
from replayer.core.units import format_number
from replayer.fleet.demand import Demand
from replayer.fleet.sizing import LENGTH_TOLERANCE
from replayer.report.wording import percent

_TITLES = {
    "peak_rps": "The peak (requests/s)",
    "peak_multiplier": "The ratio of peak to mean",
    "input_tokens": "The mean prompt (tokens)",
    "output_tokens": "The mean answer (tokens)",
    "audio_s": "The mean clip (seconds)",
    "input_tokens_p95": "The p95 prompt (tokens)",
    "output_tokens_p95": "The p95 answer (tokens)",
    "prefix_hit_rate": "The prefix hit rate",
    "attempts_per_success": "The number of attempts for a success",
}


class Assumption(Record, frozen=True, kw_only=True):
    name: str
    title: str
    value: float
    least: float | None = None  # a measurement outside these invalidates the plan
    most: float | None = None
    measured: float | None = None
    verdict: Literal["pass", "fail", "not measured"] | None = None

    def format(self, figure: float | None) -> str:
        return percent(figure) if self.name == "prefix_hit_rate" else format_number(figure)


def _figures(demand: Demand) -> dict[str, float | None]:
    named = {name: getattr(demand, name, None) for name in _TITLES}
    return named | {"peak_multiplier": demand.peak_rps / demand.mean_rps if demand.mean_rps else None}


def assumptions(demand: Demand, supply: Supply, working: int) -> list[Assumption]:
    values = _figures(demand) | {"attempts_per_success": supply.attempts_per_success}
    # The capacity holds for the traffic that it was measured on.
    values["input_tokens"], values["output_tokens"] = demand.lengths(supply)
    values["audio_s"] = demand.audio_s or supply.audio_s
    values["prefix_hit_rate"] = demand.prefix_hit_rate if supply.prefix_hit_rate is None else supply.prefix_hit_rate
    found = []
    for name, value in ((name, value) for name, value in values.items() if value is not None):
        least, most = {
            "peak_rps": (None, working * supply.watermark_rps),
            "input_tokens": (value / LENGTH_TOLERANCE, value * LENGTH_TOLERANCE),
            "output_tokens": (value / LENGTH_TOLERANCE, value * LENGTH_TOLERANCE),
            "prefix_hit_rate": (max(value - 0.05, 0), None),
            "attempts_per_success": (None, value + 0.1),
        }.get(name, (None, value * 1.25))
        least, most = (each and tidy(each) for each in (least, most))
        found.append(Assumption(name=name, title=_TITLES[name], value=tidy(value) or 0, least=least, most=most))
    return found


def check_assumptions(
    assumed: list[Assumption], fresh: Demand, planned: Demand, attempts: float | None
) -> list[Assumption]:
    figures, found = _figures(fresh) | {"attempts_per_success": attempts}, []
    if not fresh.window_s or not planned.window_s or abs(fresh.window_s / planned.window_s - 1) > 0.1:
        figures["peak_multiplier"] = None
    # Traffic shorter than the plan's window counts only if its requests would be too many for the whole window.
    if fresh.duration_s and planned.window_s and fresh.duration_s < 0.9 * planned.window_s:
        least_rps = (fresh.mean_rps or 0) * fresh.duration_s / planned.window_s
        most_rps = next(each.most for each in assumed if each.name == "peak_rps") or 0
        figures["peak_rps"] = fresh.peak_rps if least_rps > most_rps or fresh.counted_ratio > 1 else None
    for stored in assumed:
        each = replace(stored, title=_TITLES.get(stored.name, stored.title))  # an older plan has other words
        if (measured := figures.get(each.name)) is None:
            found.append(replace(each, verdict="not measured"))
        else:
            measured = float(f"{measured:.9g}")
            holds = (each.least or 0) <= measured <= (each.most or measured)
            found.append(replace(each, measured=measured, verdict="pass" if holds else "fail"))
    return found
