"""The capacity search, as a generator: it yields the step it wants and is sent what happened. No I/O."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass

from replayer.analysis.curve import Trial, could_confirm, knee, points, runs_to_confirm, saturation_rps
from replayer.analysis.results import Role
from replayer.core.slo import Slo

LOWEST_RPS = 0.01
_RESOLUTION = 1.035
_RETREATS = (0.95, 0.95, 0.93, 0.9, 0.85, 0.8, 0.7)
_PAST_THE_LIMIT = (1.3, 2.0, 4.0)
_CURVE_STEPS = 5


@dataclass(frozen=True)
class Probe:
    role: Role
    rate_rps: float
    sample: int = 0  # which of the workload's samples to play: the search shares one, and each confirmation has its own


class Search:
    def __init__(self, slos: Sequence[Slo], start_rps: float, max_rps: float, scout_below_rps: float) -> None:
        """Below `scout_below_rps` a full step is slow, so short ones find the neighbourhood first."""
        self.trials: list[Trial] = []
        self._slos, self._start_rps, self._max_rps, self._scout_below_rps = slos, start_rps, max_rps, scout_below_rps

    def probes(self) -> Generator[Probe, Trial, None]:
        bracket = yield from self._bracket()
        if bracket is None:
            return
        low_rps = yield from self._bisect(*bracket)
        if not any(trial.verdict == "fail" for trial in self.trials):
            return
        capacity_rps = yield from self._confirm(low_rps)
        yield from self._saturate()
        yield from self._fill_curve(capacity_rps or low_rps)

    def _play(self, role: Role, rate_rps: float, sample: int = 0) -> Generator[Probe, Trial, Trial]:
        """A step that our own lag spoiled gets one more try, since it may have been a hiccup."""
        for _ in range(2):
            trial = yield Probe(role, float(f"{rate_rps:.4g}"), sample)
            self.trials.append(trial)
            if trial.verdict != "invalid":
                break
        return trial

    def _bracket(self) -> Generator[Probe, Trial, tuple[float, float] | None]:
        """A rate that passes a full step, and one above it that does not."""
        rate, low, high = min(self._start_rps, self._max_rps), None, math.inf
        failures: list[Trial] = []
        scouting = True
        while True:
            scout = scouting and rate < min(self._scout_below_rps, self._max_rps)
            trial = yield from self._play("scout" if scout else "search", rate)
            rate = trial.step.rate_rps
            if trial.verdict in ("fail", "invalid"):
                high = rate
                if low is not None and low.step.role == "search":
                    return low.step.rate_rps, high
                failures.append(trial)
                if low is not None:
                    rate, low, scouting = low.step.rate_rps, None, False
                elif (rate := _retreat(trial)) < LOWEST_RPS or _hopeless(failures[-3:]):
                    return None
            elif trial.verdict == "inconclusive" and (not scout or any(not c.samples for c in trial.step.checks)):
                return None
            elif high < math.inf:
                if not scout:
                    return rate, high
                scouting = False
            elif rate >= float(f"{self._max_rps:.4g}"):
                return None
            else:
                low, rate = trial, min(2 * rate, self._max_rps)

    def _bisect(self, low: float, high: float) -> Generator[Probe, Trial, float]:
        while high / low > _RESOLUTION:
            trial = yield from self._play("search", math.sqrt(low * high))
            low, high = (trial.step.rate_rps, high) if trial.verdict == "pass" else (low, trial.step.rate_rps)
        return low

    def _confirm(self, rate: float) -> Generator[Probe, Trial, float | None]:
        sample = 0
        for retreat in (1.0, *_RETREATS):
            rate *= retreat
            runs: list[Trial] = []
            while not runs or could_confirm(runs, self._slos):
                if runs and len(runs) == runs_to_confirm(runs[0]):
                    return rate
                sample += 1
                runs.append((yield from self._play("confirm", rate, sample)))
                if runs[-1].verdict == "invalid":
                    return None
        return None

    def _saturate(self) -> Generator[Probe, Trial, None]:
        base = min(
            trial.step.rate_rps for trial in self.trials if trial.verdict == "fail" and trial.step.role != "confirm"
        )
        for factor in _PAST_THE_LIMIT:
            highest = max(trial.step.rate_rps for trial in self.trials)
            limit = saturation_rps(self.trials)
            if (limit and highest > 1.15 * limit) or highest >= self._max_rps:
                return
            if base * factor > 1.1 * highest:
                trial = yield from self._play("curve", min(base * factor, self._max_rps))
                if trial.verdict == "invalid":
                    return

    def _fill_curve(self, capacity_rps: float) -> Generator[Probe, Trial, None]:
        """The knee needs two points on the trend below it, and close neighbours."""
        tried: list[float] = []
        for _ in range(_CURVE_STEPS):
            curve = points(self.trials)
            rates = [point.rate_rps for point in curve]
            found = knee(curve)
            bend = found[0] if found else capacity_rps
            wanted = [bend * share for share in (0.5, 0.25) if not _near(bend * share, rates + tried, 1.42)]
            below, above = max(r for r in [0, *rates] if r <= bend), min(r for r in [math.inf, *rates] if r > bend)
            if found and below and 1.2 < above / below < math.inf and not _near(math.sqrt(below * above), tried, 1.01):
                wanted.append(math.sqrt(below * above))
            if not wanted or wanted[0] < LOWEST_RPS:
                return
            tried.append(wanted[0])
            yield from self._play("curve", wanted[0])


def _near(rate: float, others: list[float], factor: float) -> bool:
    return any(1 / factor <= other / rate <= factor for other in others)


def _retreat(failed: Trial) -> float:
    """Half the rate; less, if the server completed less than that."""
    step = failed.step
    if failed.saturated:
        return max(step.rate_rps / 16, min(step.rate_rps / 2, 0.8 * (step.throughput_rps or step.rate_rps / 4)))
    return step.rate_rps / 2


def _hopeless(failures: list[Trial]) -> bool:
    """Whether three failures at falling rates point to a failure at no load at all."""
    if len(failures) < 3 or any(t.step.backlog_growing or t.step.ending == "gave_up" for t in failures):
        return False
    first, last = failures[0].step, failures[-1].step
    if all(trial.verdict == "invalid" for trial in failures):
        return True
    for before, after in zip(first.checks, last.checks, strict=True):
        if before.verdict == after.verdict == "fail":
            if before.observed_ms and after.observed_ms and after.bound_ms:
                high, low, bound = before.observed_ms, after.observed_ms, after.bound_ms
            else:
                high, low = before.misses / before.samples, after.misses / after.samples
                bound = max(1 - after.percentile / 100, 0.75 * high)
            if low - (high - low) * last.rate_rps / (first.rate_rps - last.rate_rps) > bound:
                return True
    return False
