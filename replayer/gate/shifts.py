"""How far a figure has moved from the baseline to the candidate, and how surely."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from replayer.core.tables import Floats
from replayer.gate.statistics import SECTIONS, Bootstrap, Statistic, StepRows

RunPairs = Sequence[tuple[StepRows, StepRows]]

_BANDWIDTH = 0.25  # in log level: how far a step counts towards the curve at a level
_LEAST_SLOPE = 0.5
_UNPAIRED_MARGIN = 1.25  # a bootstrap has no worse burst than the run had, but another sample may


class Shift(NamedTuple):
    baseline: float
    candidate: float
    change: float  # the log of the ratio; for a share, the difference
    error: float  # its standard error
    freedom: float  # degrees of freedom
    samples: int  # on the side that has fewer
    pairs: int = 0  # runs of one plan that it rests on

    def margin(self, confidence: float) -> float:
        from scipy.special import stdtrit

        return float(stdtrit(self.freedom, confidence) * self.error)


class Transform(NamedTuple):
    """How a figure is compared: as the log of itself plus `offset`, or as it is if that is None."""

    offset: float | None
    noise: float = 0  # the least deviation from run to run, once transformed

    def of(self, values: Floats | float) -> Floats:
        return np.asarray(values if self.offset is None else np.log(values + self.offset))

    def inverse(self, value: float) -> float:
        return value if self.offset is None else max(float(np.exp(value)) - self.offset, 0.0)

    def variance(self, found: Bootstrap, other: Bootstrap | None = None) -> float:
        resampled = self.of(found.resampled) - (self.of(other.resampled) if other else 0)
        return float(resampled.var() * SECTIONS / (SECTIONS - 1) + self.noise**2 * (2 if other else 1))


def pair_up(baseline: Sequence[StepRows], candidate: Sequence[StepRows]) -> RunPairs:
    unused = defaultdict(list)
    for run in candidate:
        unused[run.plan_id].append(run)
    return [(run, unused[run.plan_id].pop(0)) for run in baseline if unused[run.plan_id]]


def paired(pairs: RunPairs, statistic: Statistic, transform: Transform) -> Shift | None:
    found = [(one, other) for a, b in pairs if (one := a.bootstrap(statistic)) and (other := b.bootstrap(statistic))]
    if not found:
        return None
    sizes = np.array([min(one.samples, other.samples) for one, other in found], float)
    weights = sizes / sizes.sum()
    before, after = transform.of(np.array([[each.value for each in pair] for pair in found])).T
    change, squares = float(weights @ (after - before)), weights**2
    variance, count = float(squares @ [transform.variance(*pair) for pair in found]), 1 / squares.sum()
    freedom = count * (SECTIONS - 1)
    # From one run to the next a server may vary more than its sections show.
    if count > 1.5 and (scatter := float(squares @ (after - before - change) ** 2 * count / (count - 1))) > variance:
        variance, freedom = scatter, 2 * count
    levels = (transform.inverse(float(weights @ side)) for side in (before, after))
    return Shift(next(levels), next(levels), change, variance**0.5, freedom, int(sizes.sum()), len(found))


def _local_fit(
    steps: Sequence[StepRows], statistic: Statistic, transform: Transform, level: float | None
) -> tuple[float, float, float, int]:
    """The value at that level, its variance, the slope there and the samples. With no level, the steps are pooled."""
    known = [(run.step.level, found) for run in steps if (found := run.bootstrap(statistic))]
    if not known:
        return np.nan, np.nan, np.nan, 0
    places = np.log([each / level if level else 1 for each, _ in known])
    values, sizes = transform.of(np.array([found.value for _, found in known])), np.array([d.samples for _, d in known])
    weights = np.sqrt(sizes) / (1 + (places / _BANDWIDTH) ** 2) ** 2
    weights /= weights.sum()
    offsets = places - weights @ places
    spread = weights @ offsets**2
    slopes = weights * offsets / spread if spread > 1e-4 else 0 * weights
    shares = weights - (weights @ places) * slopes
    variance = shares**2 @ [transform.variance(found) for _, found in known]
    variance += (0.3 * (weights @ np.abs(places)) * (slopes @ values)) ** 2  # the curve is not straight
    return float(shares @ values), float(variance), float(slopes @ values), int(sizes.sum())


def unpaired(
    baseline: Sequence[StepRows],
    candidate: Sequence[StepRows],
    statistic: Statistic,
    transform: Transform,
    level: float | None,
) -> Shift | None:
    """For sides that played different requests. They are compared as near `level` as both have steps."""
    if level:
        spans = [[run.step.level for run in side] or [math.nan] for side in (baseline, candidate)]
        low, high = np.max([min(span) for span in spans]), np.min([max(span) for span in spans])
        if not low <= 1.02 * high:
            return None
        level = float(min(max(level, low), high))
    (before, one, _, count), (after, other, _, more) = (
        _local_fit(side, statistic, transform, level) for side in (baseline, candidate)
    )
    if not count or not more:
        return None
    return Shift(
        transform.inverse(before),
        transform.inverse(after),
        after - before,
        _UNPAIRED_MARGIN * (one + other) ** 0.5,
        SECTIONS - 1,
        min(count, more),
    )


def slope(sides: Sequence[Sequence[StepRows]], statistic: Statistic, transform: Transform, level: float) -> float:
    """Of the log of the figure against the log of the load."""
    slopes = [found[2] for side in sides if (found := _local_fit(side, statistic, transform, level))[3]]
    return max(float(np.mean(slopes or [0])), _LEAST_SLOPE)


def as_load(shift: Shift, steepness: float, level: float) -> Shift:
    """A figure that is higher at one load reaches any given value at a lower one."""
    change = -shift.change / steepness
    error = np.hypot(shift.error / steepness, 0.15 * change)  # the slope is an estimate too
    return shift._replace(baseline=level, candidate=float(level * np.exp(change)), change=change, error=float(error))
