"""Find a series' daily or weekly cycle, and take it out so that like is compared with like."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from replayer.core.tables import Floats, Ints
from replayer.core.units import DAY_S
from replayer.traffic.drift.taylor import levels

_DAYS = (24, 48, 96, 144, 288, 1440)  # the points in a day at the usual steps


@dataclass(frozen=True)
class Cycle:
    """What each phase adds to the level, or multiplies it by."""

    shape: Floats
    multiplies: bool

    def removed(self, values: Floats, places: Ints) -> Floats:
        own = self.shape[places % len(self.shape)]
        return values / own if self.multiplies else values - own


def _phase_means(values: Floats, phases: Ints, period: int) -> Floats:
    counts = np.bincount(phases, minlength=period)
    means: Floats = np.where(counts > 0, np.bincount(phases, values, period) / counts.clip(min=1), values.mean())
    return means


def fit_cycle(values: Floats, places: Ints, period: int, changes: Sequence[int] = (), *, robust: bool = False) -> Cycle:
    """`places` count steps of time. `robust` takes medians, which a change that is not yet known hardly bends."""
    phases = places % period

    def typical(numbers: Floats) -> Floats:
        if not robust:
            return _phase_means(numbers, phases, period)
        medians = pd.Series(numbers).groupby(phases).median().reindex(range(period))
        return np.asarray(medians.fillna(numbers.mean()), np.float64)

    def fitted(*, multiplies: bool) -> tuple[float, Cycle]:
        level, cycle = np.full(len(values), values.mean()), Cycle(np.zeros(period), multiplies=False)
        for _ in range(12 if changes else 1):  # the levels and the cycle are estimated in turn
            shape = typical(values) / typical(level).clip(min=1e-300) if multiplies else typical(values - level)
            if multiplies and not shape.min() > 0.2 * shape.mean():  # dividing by less would magnify the night's noise
                return np.inf, cycle
            cycle = Cycle(shape / shape.mean() if multiplies else shape - shape.mean(), multiplies)
            level = levels(cycle.removed(values, places), list(changes))
        own = cycle.shape[phases]
        return float(np.sum((values - (level * own if multiplies else level + own)) ** 2)), cycle

    added = fitted(multiplies=False)
    multiplied = fitted(multiplies=True) if values.min() >= 0 < values.max() else (np.inf, added[1])
    # Traffic's cycles multiply, unless its changes show otherwise.
    return added[1] if added[0] < 0.98 * multiplied[0] else multiplied[1]


def _surprise(values: Floats, places: Ints, period: int) -> float:
    """Minus the log of the chance that the phases differ this much by luck. Differences hide shifts of level."""
    from scipy.stats import f

    best = 0.0
    for lag in {1, max(1, period // 4)}:
        steps, phases = values[lag:] - values[:-lag], places[lag:] % period
        means = _phase_means(steps, phases, period)[phases]
        between, within = max((period - 1) / lag, 1), max((len(steps) - period) / lag, 1)
        scatter = np.sum((steps - means) ** 2) / within
        if spread := np.sum((means - steps.mean()) ** 2) / between:
            best = max(best, min(-f.logsf(spread / scatter, between, within), 1e6) if scatter else 1e6)
    return float(best)


def find_period(values: Floats, places: Ints, step_s: float | None) -> int:
    """In steps; 1 if there is none. It takes two cycles to tell a day from a change, and three for any other."""
    span = int(places[-1] - places[0]) + 1
    if step_s and step_s <= DAY_S:
        candidates = [day := round(DAY_S / step_s), 7 * day]
    else:
        power = np.abs(np.fft.rfft(np.diff(values) - np.diff(values).mean(), 8 * len(values)))
        peak = round(8 * len(values) / max(int(power.argmax()), 1))
        day, candidates = 0, [peak, 7, 12, 52, *_DAYS, *(7 * each for each in _DAYS)]
    size = min(span, len(values))
    scores = {n: _surprise(values, places, n) for n in candidates if 1 < n <= size / (1.9 if n == day else 3)}
    found = sorted(period for period, score in scores.items() if score > (7 if day else 11))
    if not found:
        return 1

    def left(period: int) -> float:
        """The noise that remains, with what was fitted paid for."""
        rest = fit_cycle(values, places, period).removed(values, places)
        lag = max(1, found[0] // 4)
        return float(np.mean((rest[lag:] - rest[:-lag]) ** 2) * (len(values) + period) / (len(values) - period))

    period = min(found, key=left)
    # Traffic that has days has weeks, even where they are too faint to prove.
    return 7 * period if period in (day, *_DAYS) and 7 * period in scores else period
