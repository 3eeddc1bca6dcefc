"""Where an SLO starts to fail, and how surely, from what each replayed period implies.

A period says how far its level is above or below the limit. That distance comes through the twin, so it may be off by
a factor, and it scatters from period to period. A grid over the limit, the factor and the scatter gives the limit's
distribution. Beside that stands the chance that the twin is useless, and only each period's side of the limit counts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from replayer.core.tables import Floats

FAR = 0.5  # in log level: beyond this, a distance says only that it is far
_STEP = 0.004
_OFFSETS = np.arange(-900, 901) * _STEP
_FACTORS = np.exp([-1.0, -0.6, -0.3, -0.12, 0, 0.12, 0.3, 0.6, 1.0, 1.7, 2.6])
_SCATTERS = np.geomspace(0.004, 0.25, 9)
_USELESS, _OUTLIER = 0.01, 0.002


class Observation(NamedTuple):
    step: int
    log_level: float
    distance: float  # the log of the level over the limit that the period implies
    weight: float


@dataclass(frozen=True)
class Belief:
    log_levels: Floats
    below: Floats  # the chance that the limit is under each
    scatter: float  # of one period's implied limit

    def quantile(self, share: float) -> float:
        return math.exp(np.interp(share, self.below, self.log_levels))

    @property
    def error(self) -> float:
        """About a standard error, as a share of the limit."""
        return math.log(self.quantile(0.9) / self.quantile(0.1)) / 2.563

    def shifted(self, factor: float, error: float) -> "Belief":
        """Multiplied by a factor that has that standard error."""
        reach = min(math.ceil(4 * error / _STEP), 400)
        kernel = np.exp(-0.5 * (np.arange(-reach, reach + 1) * _STEP / max(error, 1e-9)) ** 2)
        density = np.convolve(np.diff(self.below, prepend=0), kernel, "same")
        return Belief(self.log_levels + math.log(factor), np.cumsum(density) / density.sum(), self.scatter)


def belief(observations: Sequence[Observation], expected: float, misfit: float) -> Belief:
    """`expected` is the twin's own limit, and `misfit` how badly it fits."""
    from scipy.special import ndtr

    log_levels = math.log(expected) + _OFFSETS
    prior = 1 / (1 + (_OFFSETS / (0.1 + misfit)) ** 2) ** 1.5
    factors = 1 / (1 + (np.log(_FACTORS) / (0.15 + misfit)) ** 2) ** 2 * np.gradient(np.log(_FACTORS))
    scatters = np.exp(-0.5 * (np.log(_SCATTERS / (0.015 + 0.15 * misfit)) / 0.9) ** 2)
    useful = prior[:, None, None] * (factors / factors.sum())[:, None] * (scatters / scatters.sum()) / prior.sum()
    useless = _USELESS / (1 + _OFFSETS**2) / (1 / (1 + _OFFSETS**2)).sum()
    usual = float(np.mean([each.weight for each in observations] or [0])) + 1e-9
    for each in observations:
        distance, above = min(max(each.distance, -FAR), FAR), each.log_level - log_levels
        spread = np.hypot(_SCATTERS * min(math.sqrt(usual / (each.weight + 1e-9)), 4), 0.12 * distance)
        errors = (distance - (above[:, None] * _FACTORS).clip(-FAR, FAR))[:, :, None] / spread
        useful = useful * (0.375 / spread * (1 + errors**2 / 4) ** -2.5 + _OUTLIER)  # Student's t, with 4 degrees
        useless = useless * (2 * ndtr(np.sign(distance) * above / 0.02) + 0.02)
    density = useful.sum(axis=(1, 2)) + useless
    scatter = math.exp(useful.sum(axis=(0, 1)) @ np.log(_SCATTERS) / useful.sum())
    return Belief(log_levels + _STEP / 2, np.cumsum(density) / density.sum(), scatter)


def change(observations: Sequence[Observation]) -> tuple[int, float]:
    """The step from which the limit was another, and the log of its move. Zeros, unless that is beyond chance."""
    near = [each for each in observations if abs(each.distance) < FAR / 2]
    limits, found, surest = np.array([each.log_level - each.distance for each in near]), (0, 0.0), 4.5
    for cut in range(2, len(limits) - 1):
        early, late = limits[:cut], limits[cut:]
        variance = (early.var() * len(early) + late.var() * len(late)) / (len(limits) - 2)
        moved = float(np.median(late) - np.median(early))
        if (sureness := abs(moved) / math.sqrt((variance + 2e-4) * (1 / len(early) + 1 / len(late)))) > surest:
            found, surest = (near[cut].step, moved), sureness
    return found


def decline(observations: Sequence[Observation]) -> tuple[float, float]:
    """If the limit fell steadily: the logs of its fall over these periods, and from their mean to a little after them.

    llama.cpp does that, as its store of old prompts grows.
    """
    from scipy.stats import linregress

    near = [each for each in observations if abs(each.distance) < FAR / 2]
    if len(near) < 5:
        return 0.0, 0.0
    steps = np.array([each.step for each in near])
    line = linregress(steps, [each.log_level - each.distance for each in near])
    if line.slope > -1.7 * line.stderr or line.slope * np.ptp(steps) > -0.03:
        return 0.0, 0.0
    return float(line.slope * np.ptp(steps)), float(line.slope * (steps.max() + 0.3 * np.ptp(steps) - steps.mean()))
