"""How far a figure has moved from the baseline to the candidate, and how surely."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from replayer.core.tables import Floats
from replayer.gate.figures import SECTIONS, Drawn, Figure, Played

Pairs = Sequence[tuple[Played, Played]]

_REACH = 0.25  # in log level: how far a step counts towards the curve at a level
_FLATTEST = 0.5
_UNSEEN = 1.25  # a bootstrap cannot draw a worse burst than the run had, and another sample may have one


class Shift(NamedTuple):
    baseline: float
    candidate: float
    change: float  # the log of the ratio; for a share, the difference
    error: float  # its standard error
    freedom: float
    samples: int  # on the side that has fewer
    pairs: int = 0  # runs of one plan that it rests on

    def margin(self, confidence: float) -> float:
        from scipy.special import stdtrit

        return float(stdtrit(self.freedom, confidence) * self.error)


class Scale(NamedTuple):
    """How a figure is compared: as the log of itself plus `offset`, or as it is if that is None."""

    offset: float | None
    noise: float = 0  # the least deviation from run to run, on that scale

    def of(self, values: Floats | float) -> Floats:
        return np.asarray(values if self.offset is None else np.log(values + self.offset))

    def back(self, value: float) -> float:
        return value if self.offset is None else max(float(np.exp(value)) - self.offset, 0.0)

    def variance(self, drawn: Drawn, other: Drawn | None = None) -> float:
        draws = self.of(drawn.draws) - (self.of(other.draws) if other else 0)
        return float(draws.var() * SECTIONS / (SECTIONS - 1) + self.noise**2 * (2 if other else 1))


def pair_up(baseline: Sequence[Played], candidate: Sequence[Played]) -> Pairs:
    unused = defaultdict(list)
    for played in candidate:
        unused[played.plan_id].append(played)
    return [(played, unused[played.plan_id].pop(0)) for played in baseline if unused[played.plan_id]]


def paired(pairs: Pairs, figure: Figure, scale: Scale) -> Shift | None:
    drawn = [(one, other) for a, b in pairs if (one := a(figure)) and (other := b(figure))]
    if not drawn:
        return None
    sizes = np.array([min(one.samples, other.samples) for one, other in drawn], float)
    weights = sizes / sizes.sum()
    before, after = scale.of(np.array([[each.value for each in pair] for pair in drawn])).T
    change, squares = float(weights @ (after - before)), weights**2
    variance, count = float(squares @ [scale.variance(*pair) for pair in drawn]), 1 / squares.sum()
    freedom = count * (SECTIONS - 1)
    # From one run to the next a server may vary more than its sections show.
    if count > 1.5 and (scatter := float(squares @ (after - before - change) ** 2 * count / (count - 1))) > variance:
        variance, freedom = scatter, 2 * count
    levels = (scale.back(float(weights @ side)) for side in (before, after))
    return Shift(next(levels), next(levels), change, variance**0.5, freedom, int(sizes.sum()), len(drawn))


def _line(
    steps: Sequence[Played], figure: Figure, scale: Scale, level: float | None
) -> tuple[float, float, float, int]:
    """The value at that level, its variance, the slope there and the samples. With no level, the steps are pooled."""
    known = [(played.step.level, drawn) for played in steps if (drawn := played(figure))]
    if not known:
        return np.nan, np.nan, np.nan, 0
    places = np.log([each / level if level else 1 for each, _ in known])
    values, sizes = scale.of(np.array([drawn.value for _, drawn in known])), np.array([d.samples for _, d in known])
    weights = np.sqrt(sizes) / (1 + (places / _REACH) ** 2) ** 2
    weights /= weights.sum()
    offsets = places - weights @ places
    spread = weights @ offsets**2
    slopes = weights * offsets / spread if spread > 1e-4 else 0 * weights
    shares = weights - (weights @ places) * slopes
    variance = shares**2 @ [scale.variance(drawn) for _, drawn in known]
    variance += (0.3 * (weights @ np.abs(places)) * (slopes @ values)) ** 2  # the curve is not straight
    return float(shares @ values), float(variance), float(slopes @ values), int(sizes.sum())


def apart(
    baseline: Sequence[Played], candidate: Sequence[Played], figure: Figure, scale: Scale, level: float | None
) -> Shift | None:
    """For sides that played different requests. They are compared as near `level` as both have steps."""
    if level:
        spans = [[played.step.level for played in side] or [math.nan] for side in (baseline, candidate)]
        low, high = np.max([min(span) for span in spans]), np.min([max(span) for span in spans])
        if not low <= 1.02 * high:
            return None
        level = float(min(max(level, low), high))
    (before, one, _, count), (after, other, _, more) = (
        _line(side, figure, scale, level) for side in (baseline, candidate)
    )
    if not count or not more:
        return None
    return Shift(
        scale.back(before),
        scale.back(after),
        after - before,
        _UNSEEN * (one + other) ** 0.5,
        SECTIONS - 1,
        min(count, more),
    )


def slope(sides: Sequence[Sequence[Played]], figure: Figure, scale: Scale, level: float) -> float:
    """Of the log of the figure against the log of the load."""
    slopes = [found[2] for side in sides if (found := _line(side, figure, scale, level))[3]]
    return max(float(np.mean(slopes or [0])), _FLATTEST)


def as_load(shift: Shift, steepness: float, level: float) -> Shift:
    """A figure that is higher at one load reaches any given value at a lower one."""
    change = -shift.change / steepness
    error = np.hypot(shift.error / steepness, 0.15 * change)  # the slope is an estimate too
    return shift._replace(baseline=level, candidate=float(level * np.exp(change)), change=change, error=float(error))
