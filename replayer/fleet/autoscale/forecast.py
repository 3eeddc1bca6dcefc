"""What a demand's history says of the future: the peaks that come back, and how fast load rises besides."""

import math
from collections.abc import Sequence
from itertools import groupby

import numpy as np
import pandas as pd

from replayer.core.records import Record
from replayer.core.tables import Flags, Floats
from replayer.core.units import DAY_S, HOUR_S, WEEK_S, format_duration
from replayer.fleet.demand import Demand
from replayer.fleet.sizing import round_up

_FEWEST_CYCLES = 3
_PEAK_FACTOR = 1.25
_MOST_PEAKS = 24


class Prewarm(Record, frozen=True, kw_only=True):
    """A floor on the replicas, from `start_s` into each period. Periods count from Thursday 1970-01-01, in UTC."""

    period_s: int
    start_s: int
    duration_s: int
    usual_rps: float
    replicas: int

    def holds(self, unix_s: Floats) -> Flags:
        return (unix_s - self.start_s) % self.period_s < self.duration_s


def _means(demand: Demand, longest_s: float) -> tuple[Floats, Floats]:
    """The middle of each window, from the demand's start, and the mean rate over it."""
    step_s = demand.step_s or 1.0
    steps = max(1, round(min(demand.window_s or 60, longest_s) / step_s))
    rates = pd.Series(np.array(demand.rates_rps, float)).rolling(steps).mean().to_numpy()
    return (np.arange(len(rates)) + 1 - steps / 2) * step_s, rates


def why_no_prewarm(demand: Demand) -> str | None:
    if not demand.rates_rps or not demand.step_s:
        return "The demand has no history."
    if (span_s := len(demand.rates_rps) * demand.step_s) < (_FEWEST_CYCLES - 0.05) * DAY_S:
        return f"The demand covers {format_duration(span_s)}, and it takes {_FEWEST_CYCLES} days to show a daily peak."
    if demand.step_s > HOUR_S:
        return "The demand's history has steps longer than an hour."
    return "The demand has no dates, so its peaks have no time of day." if demand.start_unix_s is None else None


def prewarms(demand: Demand, watermark_rps: float, lead_s: float, spare: int, most: int) -> tuple[Prewarm, ...]:
    """An hour's usual load is the median, over the days or weeks, of its busiest window. So one burst is no peak."""
    times_s, rates = _means(demand, HOUR_S)
    period_s = WEEK_S if times_s[-1] > (_FEWEST_CYCLES - 0.05) * WEEK_S else DAY_S
    hours = period_s // HOUR_S
    busiest = pd.Series(rates).groupby((times_s + (demand.start_unix_s or 0)) // HOUR_S).max().dropna()
    alike = busiest.groupby(busiest.index.to_numpy().astype(int) % hours)
    usual = alike.quantile(0.5, interpolation="lower").where(alike.count() > 1).reindex(range(hours))
    if usual.isna().all():
        return ()
    # Against the quiet quarter, since a peak can last for most of the day.
    quiet_rps, usual_rps = float(usual.quantile(0.25, interpolation="lower")), usual.fillna(0).tolist()

    def floor(rate_rps: float) -> int:
        return min(max(1, round_up(rate_rps / watermark_rps)) + spare, most)

    floors = [floor(r) if r >= _PEAK_FACTOR * quiet_rps and floor(r) > floor(quiet_rps) else 0 for r in usual_rps]
    first = floors.index(0)  # so that no peak is cut at midnight
    early_s = 60 * math.ceil(lead_s / 60)
    for power in range(most.bit_length() + 1):  # hours of ever less alike floors are joined, until few are left
        found, levels = [], [-(-each // 2**power) for each in floors] * 2
        for level, group in groupby(range(first, first + hours), levels.__getitem__):
            run = [hour % hours for hour in group]
            if level:
                found.append(
                    Prewarm(
                        period_s=period_s,
                        start_s=(run[0] * HOUR_S - early_s) % period_s,
                        duration_s=min(len(run) * HOUR_S + early_s, period_s - 60),
                        usual_rps=max(usual_rps[hour] for hour in run),
                        replicas=max(floors[hour] for hour in run),
                    )
                )
        if len(found) <= _MOST_PEAKS:
            break
    return tuple(sorted(found, key=lambda peak: peak.start_s))


def rises_rps(demand: Demand, lead_s: float, prewarmed: Sequence[Prewarm]) -> Floats:
    """How far the load rose over each lead time, beyond what was pre-warmed. Within one step it rises evenly."""
    if not demand.rates_rps or not demand.step_s:
        return np.empty(0)
    times_s, rates = _means(demand, lead_s)  # a longer window would flatten a step
    lag = math.ceil(lead_s / demand.step_s)
    ready_rps = np.zeros(len(rates))
    for peak in prewarmed:
        held = peak.holds(times_s + (demand.start_unix_s or 0))
        ready_rps[held] = np.maximum(ready_rps[held], peak.usual_rps)
    rises: Floats = (rates[lag:] - np.maximum(rates[:-lag], ready_rps[lag:])) * min(1, lead_s / (lag * demand.step_s))
    return rises[np.isfinite(rises)].clip(min=0)
