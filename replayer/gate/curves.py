"""Shifts between two searches, read off their curves. Their steps replay different periods, and cannot be paired."""

import math

import numpy as np

from replayer.analysis.curve import value_at
from replayer.analysis.results import CapacityResult
from replayer.gate.shifts import Shift

USUAL_LOAD = 0.7  # of the baseline's capacity: where latencies are compared
_FREEDOM = 30


def central_capacity(search: CapacityResult | None) -> float | None:
    """The middle of its interval, since a capacity errs low on purpose."""
    return math.sqrt(math.prod(search.search_interval)) if search and search.search_interval else None


def highest_pass(search: CapacityResult) -> float:
    return max((point.level for point in search.curve if point.verdict == "pass"), default=0)


class SearchCurves:
    def __init__(self, baseline: CapacityResult, candidate: CapacityResult, noise: float) -> None:
        self._searches, self._noise = (baseline, candidate), noise
        samples = {(each.manifest.seed, each.manifest.scenario["search"]["effort"]) for each in self._searches}
        # The luck of a sample that both played cancels.
        errors = (error for each in self._searches for error in each.standard_errors[: len(samples)])
        self._error = math.hypot(*errors, noise, noise)
        self._samples = min(sum(point.requests for point in each.curve) for each in self._searches)

    def _shift(self, before: float, after: float, change: float, error: float) -> Shift:
        return Shift(before, after, change, error, _FREEDOM, self._samples)

    def capacity(self) -> Shift | None:
        before, after = (each.levels["capacity"] for each in self._searches)
        if not before or not after:
            return None
        if any(each.manifest.scenario["search"]["rates"] for each in self._searches):
            widths = [
                math.log(high / low) / 4 for each in self._searches for low, high in [each.search_interval or (1, 1)]
            ]
            return self._shift(before, after, math.log(after / before), math.hypot(self._error, *widths))
        limits = [central_capacity(each) if each.evidence else each.levels["capacity"] for each in self._searches]
        return self._shift(before, after, math.log((limits[1] or 1) / (limits[0] or 1)), self._error)

    def knee(self) -> Shift | None:
        """How much sooner the candidate's p99 reaches what the baseline's is at its knee."""
        baseline, candidate = self._searches
        knee, changes = baseline.levels["knee"], []
        for metric in "ttft", "e2e", "final":
            curve = [point for point in candidate.estimated_curve if metric in point.p99_ms]
            if knee and curve and (at_ms := p99_ms(baseline, metric, knee)):
                # A flat curve that is a little higher would reach it at no load at all, so only a rise counts.
                at_ms = max(at_ms, 1.5 * curve[0].p99_ms[metric])
                logs = np.log([point.p99_ms[metric] for point in curve]) + 1e-9 * np.arange(len(curve))
                changes.append(float(np.interp(math.log(at_ms), logs, np.log([point.level / knee for point in curve]))))
        if not changes or not knee:
            return None
        return self._shift(knee, knee * math.exp(min(changes)), min(changes), 2 * self._error)

    def level(self) -> float:
        baseline = self._searches[0]
        return USUAL_LOAD * (central_capacity(baseline) or max(point.level for point in baseline.curve))

    def latency(self, metric: str, offset_ms: float) -> Shift | None:
        level = self.level()
        before, after = (p99_ms(each, metric, level) for each in self._searches)
        if not before or not after:
            return None
        change = math.log((after + offset_ms) / (before + offset_ms))
        # Past the end of the candidate's curve, its last p99 is only a lower bound.
        if level > 1.02 * self._searches[1].estimated_curve[-1].level and change < 0.5:
            return None
        further_ms = p99_ms(self._searches[0], metric, 1.1 * level) or before
        slope = math.log((further_ms + offset_ms) / (before + offset_ms)) / 0.095
        bands = [_band_error(each, metric, level, offset_ms) for each in self._searches if each.evidence]
        return self._shift(before, after, change, max(math.hypot(*bands, self._noise), slope * self._error))


def p99_ms(search: CapacityResult, metric: str, level: float) -> float | None:
    return value_at(search.estimated_curve, level, lambda point: point.p99_ms.get(metric))


def _band_error(search: CapacityResult, metric: str, level: float, offset_ms: float) -> float:
    """A standard error, in logs."""
    ratio = value_at(
        search.estimated_curve,
        level,
        lambda p: (p.p99_band_ms[metric][1] + offset_ms) / (p.p99_band_ms[metric][0] + offset_ms),
    )
    return math.log(ratio or 1) / 4
