"""What a twin says of the whole workload: its figures at any level, and the level at which the SLOs fail."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import pandas as pd

from replayer.analysis.flow import backlog_growing
from replayer.analysis.samples import Columns, Samples, count_gaps
from replayer.capacity.loads import Loads, Sample
from replayer.capacity.twin import Twin
from replayer.core import graph
from replayer.core.metrics import LATENCIES, LIVE
from replayer.core.slo import Slo, covered
from replayer.core.tables import Flags, Floats
from replayer.workload.served import as_served
from replayer.workload.stretch import looped

_MOST_EXCESS = 5.0
_SECTIONS = 20
_MOST_SHORTFALL = 0.02
_LAPS = 3


def samples_of(columns: Columns, metric: str, kept: Flags, weights: Floats | None = None) -> Samples:
    """As an SLO sees them, with failures as infinity."""
    if metric == "itl":
        if weights is not None:  # gaps are counted and not weighed, so the rows are thinned to equal weight
            kept = kept & (np.random.default_rng(0).random(columns.size) < weights / weights.max())
        return count_gaps(columns.where(kept), [1.0]).samples if kept.any() else Samples(np.empty(0), np.empty(0))
    values = columns.judged(metric)
    return Samples(values, np.arange(columns.size) / columns.size, weights).where(kept & ~np.isnan(values))


def metrics_of(columns: Columns) -> tuple[str, ...]:
    tasks = ("task",) if "task" in columns.rows else ()
    return *LATENCIES, *tasks, *(LIVE if columns.of_kind("realtime").any() else ())


def miss_share(samples: Samples, slo: Slo) -> float:
    missed = samples.values > min(slo.bound_s + 1e-9, 1e300)
    return float(np.average(missed, weights=samples.weights)) if len(missed) else 0.0


def excess(samples: Samples, slo: Slo) -> float:
    """The log of the percentile over its bound: above zero where the SLO fails."""
    if not len(samples.values):
        return -_MOST_EXCESS
    if slo.metric == "errors":
        ratio = miss_share(samples, slo) / (slo.allowed or 0.5 / len(samples.values))
    else:
        ratio = samples.quantile(1 - slo.allowed) / (slo.bound_s + 1e-9)
    return min(math.log(max(ratio, math.exp(-_MOST_EXCESS))), _MOST_EXCESS)


class TwinRun:
    """The twin's run of a sample, in order of arrival."""

    def __init__(self, twin: Twin, sample: Sample, slos: Sequence[Slo], served: pd.DataFrame | None = None) -> None:
        self.plan, self._slos = sample.plan, slos
        self.columns = Columns(twin.play(as_served(sample.plan, served)), np.ones(len(sample.plan.rows), bool))
        self.ids = self.columns.rows["request_id"].to_numpy()
        self.weights = None if sample.weights is None else sample.weights[self.ids]

    def samples(self, slo: Slo) -> Samples:
        return samples_of(self.columns, slo.metric, covered(slo, self._slos, self.columns.rows), self.weights)

    def excesses(self) -> Floats:
        """For each SLO. A backlog that grows would fail the nearest of them in the end, however loose it is."""
        found = np.array([excess(self.samples(slo), slo) for slo in self._slos])
        if found.max() < 1 and not self.plan.concurrency and backlog_growing(self.columns):
            found[found.argmax()] = 1
        return found

    def falls_short(self) -> bool:
        """Whether sessions, which wait for their answers, sent less than planned in the last third of the arrivals."""
        plan = self.plan
        if plan.concurrency or self.weights is not None or "think_s" not in plan.rows:
            return False
        start_s, end_s = plan.duration_s * (_LAPS - 1) / _LAPS, plan.duration_s
        opened_s = plan.column("due_s")[graph.openers(plan.rows)]
        planned, sent = (np.sum((each >= start_s) & (each < end_s)) for each in (opened_s, self.columns.due_s))
        return bool(sent < (1 - _MOST_SHORTFALL) * planned)

    def miss_error(self, slo: Slo) -> float:
        """The standard error of the log of the miss share, from consecutive sections, since misses come in clumps."""
        samples = self.samples(slo)
        sections = (samples.place * _SECTIONS).astype(int)
        shares = np.array([miss_share(samples.where(sections == each), slo) for each in range(_SECTIONS)])
        return float(shares.std(ddof=1) / math.sqrt(_SECTIONS) / shares.mean()) if shares.any() else 0.0


class Prediction:
    """Each level is played once."""

    def __init__(self, twin: Twin, loads: Loads, slos: Sequence[Slo], sample: Callable[[float], Sample]) -> None:
        self.twin, self.loads, self.slos, self.sample = twin, loads, slos, sample
        self.known: dict[float, Floats] = {}
        self.played = lru_cache(maxsize=4)(self._play)

    def _play(self, level: float) -> TwinRun:
        played = TwinRun(self.twin, self.sample(level), self.slos, self.loads.served)
        excesses = played.excesses()
        if excesses.max() <= 0 and played.falls_short():
            # They may need longer to build up. If that does not help, the server is holding them back.
            played = TwinRun(self.twin, Sample(looped(played.plan, _LAPS)), self.slos, self.loads.served)
            if (excesses := played.excesses()).max() <= 0 and played.falls_short():
                excesses[excesses.argmax()] = 1
        self.known[level] = excesses
        return played

    def excesses(self, level: float) -> Floats:
        if (level := self.loads.snap(level)) not in self.known:
            self.played(level)
        return self.known[level]

    def bracket(self, guess: float, width: float, reach: float = 0.1) -> tuple[float | None, float | None]:
        """A level that passes and one that fails, within `width` of each other. None is for the end of the axis."""
        loads, low, high, level = self.loads, None, None, self.loads.snap(guess)
        while True:
            low, high = (level, high) if self.excesses(level).max() <= 0 else (low, level)
            if low and high:
                break
            further = loads.snap(
                max(level * math.exp(reach), level + loads.closed) if low else level * math.exp(-reach)
            )
            if further == level:
                return low, high
            level, reach = further, min(2.5 * reach, 2.0 if high else 1.0)
        slow = False
        while high / low > 1 + width and high - low > loads.closed:
            below, above, span = -self.excesses(low).max(), self.excesses(high).max(), math.log(high / low)
            # A little past the interpolated crossing, towards the far end, so that the bracket closes from both sides.
            share = 0.5 if slow else below / (below + above)
            share += math.copysign(min(0.4 * width / span, abs(0.5 - share)), 0.5 - share)
            level = loads.snap(max(low * math.exp(share * span), low + loads.closed))
            if level in (low, high):
                break
            low, high = (level, high) if self.excesses(level).max() <= 0 else (low, level)
            slow = not slow and math.log(high / low) > span / 2
        return low, high

    def limit(self, guess: float, width: float = 0.02, reach: float = 0.1) -> float:
        """Where the SLOs start to fail: zero if they always do, and infinite if they never do."""
        self.bracket(guess, width, reach)
        return self.known_limit()

    def known_limit(self) -> float:
        """The same, from the levels played so far."""
        high = min((level for level, each in self.known.items() if each.max() > 0), default=math.inf)
        low = max((level for level in self.known if level < high), default=0.0)
        if not low or high == math.inf:
            return high if low else 0.0
        below, above = -self.known[low].max(), self.known[high].max()
        return float(low * (high / low) ** (below / (below + above)))

    def limit_like(self, other: "Prediction", limit: float, tolerance: float) -> float:
        """The limit in fewer runs, given `other`'s. Their curves have much the same shape, and differ by a factor."""
        levels, level = sorted(other.known), self.loads.snap(limit)
        curve = np.maximum.accumulate([other.known[each].max() for each in levels]) + 1e-9 * np.arange(len(levels))
        for _ in range(3):
            factor = limit / math.exp(np.interp(self.excesses(level).max(), curve, np.log(levels)))
            if abs(factor - 1) < tolerance:
                return level * factor
            level = self.loads.snap(level * min(max(factor, 0.5), 2))
        return self.limit(level, 2 * tolerance, 3 * tolerance)

    def limit_near(self, other: "Prediction", limit: float, width: float) -> float:
        """The limit, starting from `other`'s, whose curve may have another shape."""
        level = min(other.known, key=lambda each: abs(each - limit))
        if np.allclose(self.excesses(level), other.known[level], atol=0.01):
            return limit
        return self.limit(level, width, 0.3)

    def crossing(self, index: int, log_slowdown: float, near: float) -> float:
        """The log level at which that SLO would fail on a slower twin, from the levels played so far.

        A server that is slower by some factor behaves as it would at that many times the load, with every latency
        longer by the factor too. So no further run is needed.
        """
        levels = np.array(sorted(self.known))
        curve = np.maximum.accumulate([self.known[level][index] for level in levels])
        curve = curve + 1e-9 * np.arange(len(curve)) + log_slowdown * (self.slos[index].metric != "errors")
        place = np.interp(0, curve, np.log(levels), left=-math.inf, right=math.inf)
        return float(place - self.loads.load_per_slowdown(near) * log_slowdown)
