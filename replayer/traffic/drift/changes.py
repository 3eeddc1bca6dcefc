"""Where a series' level has changed, by whichever test suits it."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct

from replayer.core.errors import InputError
from replayer.core.history import Series
from replayer.core.tables import Floats, Ints
from replayer.traffic.drift import taylor
from replayer.traffic.drift.cycles import Cycle, find_period, fit_cycle
from replayer.traffic.drift.dependent import block_length, by_simulation, despiked, looks_dependent

Method = Literal["auto", "taylor", "dependent"]
MOST_POINTS = 2_000_000
_FEWEST_POINTS, _FEWEST_DEPENDENT = 5, 16
_LONG = 120  # from here on the dependent test costs little power, and slow wander is hard to rule out
_MOST_SHUFFLED = 50_000


class Change(Struct, frozen=True, kw_only=True):
    index: int  # of the first point after it
    confidence: float
    interval: tuple[int, int]
    before: float  # the mean, with any cycle taken out
    after: float
    at: str | None = None
    interval_at: tuple[str, str] | None = None


@dataclass(frozen=True)
class Segmentation:
    changes: list[Change]
    method: Literal["taylor", "dependent"]
    cycle: Cycle | None
    step_s: float | None
    rows: Ints  # of the series, without its gaps; the rest are for those rows
    places: Ints
    adjusted: Floats
    level: Floats


class _Fit(NamedTuple):
    sure: dict[int, float]  # each change's confidence
    cycle: Cycle | None
    adjusted: Floats
    tested: Floats

    @property
    def misfit(self) -> float:
        return float(np.std(self.adjusted - taylor.levels(self.adjusted, list(self.sure))))


def step_of(series: Series) -> float | None:
    gaps_s = np.diff(series.unix_s) if series.unix_s is not None else np.empty(0)
    return float(np.median(gaps_s[gaps_s > 0])) if gaps_s.any() else None


def places_of(series: Series, step_s: float | None) -> Ints:
    """Each point's time in steps, so that a missing row does not put the later ones out of phase."""
    if series.unix_s is None or not step_s or step_s > 27 * 86_400:  # months differ in length
        return np.arange(len(series.values))
    offset_s = series.unix_s[0] % step_s
    return np.asarray(np.rint((series.unix_s - offset_s) / step_s), np.int64)


def find_changes(
    series: Series, confidence: float = 0.9, method: Method = "auto", *, ranks: bool = False, seed: int = 0
) -> Segmentation:
    rows, step_s = np.flatnonzero(np.isfinite(series.values)), step_of(series)
    values, places, random = series.values[rows], places_of(series, step_s)[rows], np.random.default_rng(seed)
    fewest, most = (_FEWEST_DEPENDENT if method == "dependent" else _FEWEST_POINTS), MOST_POINTS
    if not fewest <= len(rows) <= (most := _MOST_SHUFFLED if method == "taylor" else most):
        raise InputError(f"{series.name} has {len(rows):,} points, and this test needs from {fewest} to {most:,}.")
    enough = method != "taylor" and len(rows) >= _FEWEST_DEPENDENT
    period = find_period(values, places, step_s) if enough else 1
    dependent = enough and (method == "dependent" or period > 1 or len(rows) > _LONG or looks_dependent(values))

    def settled(first_period: int) -> _Fit:
        """A change bends the cycle that is fitted around it, so the plainest are found first, under a robust fit."""
        cycle, adjusted, sure = None, values, dict[int, float]()
        for turn in range(4) if period > 1 else [1]:
            if period > 1:
                cycle = fit_cycle(values, places, period if turn else first_period, list(sure), robust=not turn)
                adjusted = cycle.removed(values, places)
            tested, before = _ranked(adjusted) if ranks else adjusted, list(sure)
            wanted = confidence if turn else min(confidence, 0.9)
            if dependent:
                sure = taylor.segment(tested := despiked(tested), by_simulation(tested, period), wanted, wanted)
            else:
                sure = taylor.segment(tested, taylor.by_shuffling(tested, random), wanted, min(0.5, wanted))
            if turn and list(sure) == before:
                break
        return _Fit(sure, cycle, adjusted, tested)

    fit = settled(period)
    if len(fit.sure) > 2 and period > 7 and period % 7 == 0:
        # With few weeks, one step can leave its echo in each of them. The days are many, and show it once.
        other = settled(period // 7)
        if len(other.sure) < len(fit.sure) and other.misfit <= 1.05 * fit.misfit + 0.01 * values.std():
            fit = other
    sure, cycle, adjusted, tested = fit
    level, edges = taylor.levels(adjusted, list(sure)), [0, *sure, len(rows)]
    block = 3 * block_length(len(rows), period) if dependent else 1
    changes = []
    for start, index, end in zip(edges, edges[1:], edges[2:], strict=False):
        low, high = (int(rows[i]) for i in taylor.timing(tested, start, index, end, block, random))
        changes.append(
            Change(
                index=int(rows[index]),
                confidence=round(sure[index], 4),
                interval=(low, high),
                before=float(f"{level[start]:.9g}"),
                after=float(f"{level[index]:.9g}"),
                at=series.labels[rows[index]] if series.labels else None,
                interval_at=(series.labels[low], series.labels[high]) if series.labels else None,
            )
        )
    return Segmentation(changes, "dependent" if dependent else "taylor", cycle, step_s, rows, places, adjusted, level)


def _ranked(values: Floats) -> Floats:
    from scipy.stats import rankdata

    return np.asarray(rankdata(values), float)
