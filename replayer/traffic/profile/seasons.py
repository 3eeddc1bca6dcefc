"""Peaks that come back, and bursts that the same time on other days did not foretell."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import pandas as pd

from replayer.core.tables import Flags, Floats, Ints
from replayer.core.units import DAY_S, HOUR_S
from replayer.traffic.profile.clock import Clock
from replayer.traffic.profile.flow import Flow, SampledRates
from replayer.traffic.profile.levels import too_coarse, too_short, wall_grid
from replayer.traffic.profile.result import Burst, Contributor, LeftOut, RecurringPeak, Seasons

_NAME = "Predictable peaks and bursts"
_FEWEST_DAYS = 3
_PEERS = 8  # the nearest like days, so that the forecast follows growth
_FALSE_ALARM = 0.01  # for the whole trace, were the noise normal
_PEAK_FACTOR = 1.25
_MOST_PEAKS, _MOST_BURSTS, _MOST_CAUSES = 7, 20, 3


@dataclass(frozen=True)
class _Calendar:
    """The windows' counts, with a row for each day and a column for each time of day."""

    edges_s: Floats
    day: Ints  # of each window
    slot: Ints
    counts: Floats
    starts_s: Floats
    weekdays: Ints

    @property
    def step_s(self) -> float:
        return float(round(self.edges_s[1] - self.edges_s[0], 3))


@dataclass(frozen=True)
class _Forecast:
    cycle: str
    kinds: list[str]  # of each day
    peers: list[Ints]  # of each day
    counts: Floats  # of each window
    noise: Floats  # the error's deviation over that of one count: few peers make a poor forecast


def causes(names: Sequence[str], extra_rps: Floats) -> list[Contributor]:
    """Who sent the most of what was above the usual."""
    extra_rps = np.nan_to_num(extra_rps).clip(min=0)
    shares = extra_rps / (extra_rps.sum() or 1)
    order = np.argsort(-shares, kind="stable")[:_MOST_CAUSES]
    return [Contributor(names[i], float(shares[i])) for rank, i in enumerate(order) if shares[i] > (0.1 if rank else 0)]


def seasons(
    flow: Flow, clock: Clock, label: str | None, left_out: LeftOut
) -> tuple[Seasons | None, dict[str, SampledRates]]:
    """Also gives the forecast, as `usual` and `high`."""
    if flow.to_s - flow.from_s < (_FEWEST_DAYS - 0.01) * DAY_S or flow.step_s > HOUR_S:
        left_out[_NAME] = too_coarse(flow) if flow.step_s > HOUR_S else too_short(flow, _FEWEST_DAYS * DAY_S)
        return None, {}
    edges_s = wall_grid(flow, clock)
    counts = flow.rates(edges_s) * np.diff(edges_s)
    calendar = _calendar(edges_s, counts, clock)
    cycles = {"daily": ["Every day"] * 7}
    if clock.dated and len(calendar.weekdays) >= 7:
        cycles["weekdays and weekends"] = ["Mon-Fri"] * 5 + ["Sat-Sun"] * 2
    if len(calendar.weekdays) >= 14:
        cycles["weekly"] = list(clock.days)
    forecasts = [_forecast(calendar, cycle, kinds) for cycle, kinds in cycles.items()]
    if np.isfinite(counts + forecasts[0].counts).sum() < len(calendar.counts[0]):
        left_out[_NAME] = "missing samples leave too few windows to compare"
        return None, {}
    errors = [np.nanmean(np.abs(_root(counts) - _root(each.counts))) for each in forecasts]
    # The simplest that is about as good as the best.
    forecast = next(each for each, error in zip(forecasts, errors, strict=True) if error <= 1.05 * min(errors))
    high = _high(counts, forecast)
    names = flow.names(label) if label else []
    # What also came a week before or after is no surprise, even where that is too seldom to choose the cycle.
    weekly = forecast if forecast.cycle == "weekly" else _forecast(calendar, "weekly", list(clock.days))
    expected = _root(counts) - _root(weekly.counts) < (_root(high) - _root(forecast.counts)) / 2
    runs = _runs((counts > high) & ~expected, 2)
    runs.sort(key=lambda run: -np.nansum((counts - forecast.counts)[slice(*run)]))
    bursts = [_burst(flow, label, names, calendar, counts, forecast, run) for run in sorted(runs[:_MOST_BURSTS])]
    lines = {
        name: SampledRates(edges_s[0], calendar.step_s, {"requests": pd.DataFrame(values / calendar.step_s)})
        for name, values in (("usual", forecast.counts), ("high", high))
    }
    recurring = _recurring(flow, label, names, calendar, forecast.kinds)
    return Seasons(forecast.cycle, calendar.step_s, recurring, len(runs), bursts), lines


def _calendar(edges_s: Floats, counts: Floats, clock: Clock) -> _Calendar:
    slots = int(DAY_S / (edges_s[1] - edges_s[0]) + 1e-3)
    days, within_s = np.divmod(clock.local_s((edges_s[1:] + edges_s[:-1]) / 2), DAY_S)
    day, slot = (days - days.min()).astype(np.int64), (within_s * slots / DAY_S).astype(np.int64)
    table, starts_s = np.full((2, day.max() + 1, slots), np.nan)
    table[day, slot], starts_s[day, slot] = counts, edges_s[:-1]
    return _Calendar(edges_s, day, slot, table, starts_s, (int(days.min()) + np.arange(len(table))) % 7)


def _ranked(rows: Floats) -> tuple[Floats, Floats, Ints]:
    """Each column's two middle values, which are one if the count is odd, and its count. Gaps are passed over."""
    ordered, known, columns = np.sort(rows, axis=0), np.isfinite(rows).sum(axis=0), np.arange(rows.shape[1])
    return ordered[(known - 1) // 2, columns], ordered[known // 2, columns], known


def _forecast(calendar: _Calendar, cycle: str, kind_of_weekday: list[str]) -> _Forecast:
    """The median of the same time on like days. A day has no part in its own forecast."""
    kinds, days = np.array(kind_of_weekday)[calendar.weekdays], np.arange(len(calendar.weekdays))
    usual, known = np.full((2, *calendar.counts.shape), np.nan)
    peers = []
    for day in days:
        others = np.argsort(np.abs(days - day), kind="stable")[1:]
        like = others[kinds[others] == kinds[day]]
        peers.append((like if len(like) else others)[:_PEERS])
        for rows in others[:_PEERS], peers[-1]:  # any day stands in where the like ones have a gap
            low, high, count = _ranked(calendar.counts[rows])
            usual[day, count > 0], known[day, count > 0] = ((low + high) / 2)[count > 0], count[count > 0]
    noise = np.sqrt(1 + np.where(known > 2, 1.4, 1) / known)
    at = calendar.day, calendar.slot
    return _Forecast(cycle, kinds.tolist(), peers, usual[at], noise[at])


def _root(counts: Floats) -> Floats:
    """Anscombe's transform, after which a Poisson count has a deviation of 1."""
    return 2 * np.sqrt(counts + 3 / 8)


def _high(counts: Floats, forecast: _Forecast) -> Floats:
    """The top of the interval. The noise is measured apart for quiet and busy hours, and is at least Poisson's."""
    usual = _root(forecast.counts)
    errors = np.abs(_root(counts) - usual) / forecast.noise
    known = np.flatnonzero(np.isfinite(errors))
    levels = np.array_split(known[np.argsort(usual[known])], min(5, 1 + len(known) // 200))
    deviations = [max(1.0, float(np.median(errors[level])) / NormalDist().inv_cdf(0.75)) for level in levels]
    deviation = np.interp(usual, [np.median(usual[level]) for level in levels], deviations)
    reach = NormalDist().inv_cdf(1 - _FALSE_ALARM / len(known)) * deviation * forecast.noise
    high: Floats = np.square((usual + reach) / 2) - 3 / 8
    return high


def _runs(flags: Flags, bridged: int) -> list[tuple[int, int]]:
    """The ranges that are flagged, but for breaks of up to `bridged`."""
    places = np.flatnonzero(flags)
    parts = np.split(places, np.flatnonzero(np.diff(places) > bridged + 1) + 1)
    return [(int(part[0]), int(part[-1]) + 1) for part in parts if len(part)]


def _usual_split(flow: Flow, label: str, starts_s: Floats, length_s: float) -> Floats:
    inside = [s for s in starts_s.tolist() if flow.from_s <= s <= flow.to_s - length_s]
    splits = [flow.split(label, start_s, start_s + length_s) for start_s in inside[:_PEERS]]
    low, high, _ = _ranked(np.array(splits or [flow.split(label, flow.from_s, flow.to_s)]))
    return (low + high) / 2


def _burst(
    flow: Flow,
    label: str | None,
    names: list[str],
    calendar: _Calendar,
    counts: Floats,
    forecast: _Forecast,
    run: tuple[int, int],
) -> Burst:
    (first, last), step_s = run, calendar.step_s
    extra = counts[first:last] - forecast.counts[first:last]
    top, start_s, length_s = first + int(np.nanargmax(extra)), float(calendar.edges_s[first]), (last - first) * step_s
    contributors = []
    if label:
        others_s = calendar.starts_s[forecast.peers[calendar.day[first]], calendar.slot[first]]
        usual_rps = _usual_split(flow, label, others_s, length_s)
        contributors = causes(names, flow.split(label, start_s, start_s + length_s) - usual_rps)
    rate_rps, forecast_rps = float(counts[top]) / step_s, float(forecast.counts[top]) / step_s
    return Burst(start_s, length_s, rate_rps, forecast_rps, round(float(np.nansum(extra))), contributors)


def _recurring(
    flow: Flow, label: str | None, names: list[str], calendar: _Calendar, kinds: list[str]
) -> list[RecurringPeak]:
    """The times of day at which most days of a kind are well above the mean."""
    mean, slots, step_s = float(np.nanmean(calendar.counts)), calendar.counts.shape[1], calendar.step_s
    found = []
    for kind in dict.fromkeys(kinds):
        days = np.flatnonzero(np.array(kinds) == kind)
        typical, _, known = _ranked(calendar.counts[days])
        noise = np.sqrt(1.5 * mean / len(days))  # of the median of Poisson counts
        least = max(_PEAK_FACTOR * mean, mean + 3 * noise)
        above = (known > 1) & (typical > least)
        turn = int(np.nan_to_num(typical).argmin())  # from the quietest time, so that midnight cuts no peak in two
        for first, last in _runs(np.roll(above, -turn), round(1800 / step_s)):
            top = float(np.nanmax(np.roll(typical, -turn)[first:last]))
            if top > least + 2 * noise:  # or the foot of a peak would shed little ones
                found.append((top, kind, days, (first + turn) % slots, last - first))
    found.sort(key=lambda peak: -peak[0])
    peaks = []
    mean_split = flow.split(label, flow.from_s, flow.to_s) if label and found else np.empty(0)
    for top, kind, days, first, length in found[:_MOST_PEAKS]:
        contributors = []
        if label:
            during_rps = _usual_split(flow, label, calendar.starts_s[days[::-1], first], length * step_s)
            contributors = causes(names, during_rps - mean_split)
        minutes = (round(slot % slots * 1440 / slots) for slot in (first, first + length))
        from_time, to_time = (f"{minute // 60:02d}:{minute % 60:02d}" for minute in minutes)
        peaks.append(RecurringPeak(kind, from_time, to_time, top / step_s, top / mean, contributors))
    return peaks
