"""The capacity search, as a generator: it yields the step it wants and is sent what happened. No I/O."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from replayer.analysis.curve import could_confirm, knee, points, runs_to_confirm, saturation_rps
from replayer.analysis.estimate import estimate
from replayer.analysis.results import Role
from replayer.analysis.trial import Trial
from replayer.core.slo import Slo


class Effort(NamedTuple):
    error: float  # the standard error at which it stops refining
    clumps: float  # nor before this many could have shown: a few lucky steps look like a sharp limit
    sizes: tuple[int, ...]  # of the refining steps, in ordinary steps
    most_s: float  # of refining, if there is no budget
    curve_steps: int


EFFORTS = {
    "quick": Effort(0.06, 0, (1, 1), 300, 3),
    "standard": Effort(0.027, 4, (1, 1, 2, 2, 4, 4, 8, 8, *[16] * 4, *[32] * 4, *[64] * 16), 3600, 6),
    "thorough": Effort(0.013, 8, (2, 2, 4, 4, 8, 8, 16, 16, *[32] * 4, *[64] * 32), 12 * 3600, 9),
}
_EXACT_RESOLUTION, _NOISY_RESOLUTION = 1.02, 1.1
_ABOVE, _FAR_ABOVE = 0.4, 0.06  # the most chance that a level put to confirmation is above the limit; 5% above it
_MOST_CAUTION = 0.92  # beyond that, the interval tells of the doubt better than a low figure does
_RETREATS = (0.985, 0.97, 0.95, 0.93, 0.9, 0.85, 0.8, 0.7)
_MOST_WARM_UPS = 5
_PAST_THE_LIMIT = (1.3, 2.0, 4.0)


@dataclass(frozen=True)
class Probe:
    role: Role
    level: float
    sample: int  # which of the workload's samples to play
    size: int = 1
    case: str | None = None


Probes = Generator[Probe, Trial, None]


@dataclass
class Search:
    slos: Sequence[Slo]
    start: float
    lowest: float
    highest: float
    scout_below: float = 0  # under this level a full step is slow, so short ones find the neighbourhood first
    effort: Effort = EFFORTS["standard"]
    whole_numbers: bool = False
    rate_axis: bool = True  # whether arrivals rise with the level, so that the server can fall behind
    grid: Sequence[float] = ()
    budget_s: float | None = None
    timed: bool = True  # False in virtual time, which costs nothing
    warm_up_s: float | None = None  # the least; None for a server that needs none
    trials: list[Trial] = field(default_factory=list)

    def probes(self) -> Probes:
        if self.warm_up_s is not None:
            yield from warm_up(self._snap(min(self.grid or [self.start])), self.warm_up_s)
        if self.grid:
            yield from self._play_grid()
            return
        bracket = yield from self._bracket()
        if bracket is None:
            return
        low = yield from self._bisect(*bracket)
        if not any(trial.verdict == "fail" for trial in self.trials):
            return
        capacity = yield from self._confirm(low)
        yield from self._fill_curve(capacity or low, 2)  # first, since a budget may run out
        if self.rate_axis:
            yield from self._saturate()
        yield from self._fill_curve(capacity or low, self.effort.curve_steps - 2)

    @property
    def _spent_s(self) -> float:
        return sum(trial.step.timeline.length_s for trial in self.trials) if self.timed else 0.0

    def _affords(self, steps: float, share: float = 1) -> bool:
        """Whether that share of the budget has room for so many ordinary steps."""
        return self.budget_s is None or self._spent_s + steps * self._step_s <= share * self.budget_s

    @property
    def _step_s(self) -> float:
        lengths_s = [trial.step.timeline.length_s for trial in self.trials if trial.step.role == "search"]
        return lengths_s[-1] if lengths_s and self.timed else 0.0

    @property
    def _size(self) -> int:
        """Of the steps after refining: a server that took long to pin down is as noisy in these."""
        refined = sum(self.effort.sizes[: sum(trial.step.role == "refine" for trial in self.trials)])
        return max(1, refined // 16) if self._affords(refined / 4) else 1

    def _snap(self, level: float) -> float:
        level = min(max(level, self.lowest), self.highest)
        return float(math.floor(level + 1e-9)) if self.whole_numbers else float(f"{level:.4g}")

    def _play(self, role: Role, level: float, size: int = 1) -> Generator[Probe, Trial, Trial]:
        """A step that our own lag spoiled gets one more try, since it may have been a hiccup."""
        for _ in range(2):
            trial = yield Probe(role, self._snap(level), len(self.trials), size)
            self.trials.append(trial)
            if trial.verdict != "invalid":
                break
        return trial

    def _play_grid(self) -> Probes:
        for level in sorted(set(self.grid)):
            if self._affords(1):
                yield from self._play("search", level)
        failed = [trial.step.level for trial in self.trials if trial.verdict == "fail"]
        passed = [t.step.level for t in self.trials if t.verdict == "pass" and failed and t.step.level < max(failed)]
        for level in reversed(passed):
            if (yield from self._holds(level, 1)) is not False:
                return

    def _bracket(self) -> Generator[Probe, Trial, tuple[float, float] | None]:
        """A level that passes a full step, and one above it that does not."""
        level, low, high = self._snap(self.start), None, math.inf
        failures: list[Trial] = []
        scouting = True
        while self._affords(0):
            scout = scouting and level < min(self.scout_below, self.highest)
            trial = yield from self._play("scout" if scout else "search", level)
            level = trial.step.level
            if trial.verdict in ("fail", "invalid"):
                high = level
                if low is not None and low.step.role == "search":
                    return low.step.level, high
                failures.append(trial)
                if low is not None:
                    level, low, scouting = low.step.level, None, False
                elif level <= self.lowest or _hopeless(failures[-3:]):
                    return None
                else:
                    level *= _retreat(trial)
            elif trial.verdict == "inconclusive" and (not scout or any(not c.samples for c in trial.step.checks)):
                return None
            elif high < math.inf:
                if not scout:
                    return level, high
                scouting = False
            elif level >= self._snap(self.highest):
                return None
            else:
                low, level = trial, 2 * level
        return None

    def _bisect(self, low: float, high: float) -> Generator[Probe, Trial, float]:
        resolution = _EXACT_RESOLUTION if self.trials[-1].repeats == "exact" else _NOISY_RESOLUTION
        while high / low > resolution and high - low > self.whole_numbers and self._affords(4):
            trial = yield from self._play("search", max(math.sqrt(low * high), low + self.whole_numbers))
            low, high = (trial.step.level, high) if trial.verdict == "pass" else (low, trial.step.level)
        return low

    def _refine(self) -> Probes:
        """Ever longer steps on both sides of the limit, until it is known well enough."""
        done = [trial.step for trial in self.trials if trial.step.role == "refine"]
        spent_s = sum(step.timeline.length_s for step in done) if self.timed else 0.0
        until_s = self._spent_s - spent_s + self.effort.most_s if self.budget_s is None else math.inf
        for number, size in list(enumerate(self.effort.sizes))[len(done) :]:
            limit = estimate(self.trials, self.slos)
            if limit is None or (
                number >= 2 and limit.error <= self.effort.error and limit.clumps >= self.effort.clumps
            ):
                return
            if not self._affords(size + 4, 0.7) or (number >= 2 and self._spent_s + size * self._step_s > until_s):
                return
            level = limit.quantile(0.85 if number % 2 else 0.3) + self.whole_numbers * (number % 2)
            if (yield from self._play("refine", level, size)).verdict == "invalid":
                return

    def _confirm(self, level: float) -> Generator[Probe, Trial, float | None]:
        """A confirmation that fails casts doubt on the estimate, so refining resumes before the next."""
        tried, limit = math.inf, None
        for retreat in _RETREATS:
            if self.trials[-1].repeats != "exact":
                yield from self._refine()
                limit = estimate(self.trials, self.slos)
            if limit:
                cautious = max(1.05 * limit.quantile(_FAR_ABOVE), _MOST_CAUTION * limit.quantile(0.5))
                level = min(limit.quantile(_ABOVE), cautious)
            level = self._snap(min(level, tried * retreat))
            if level >= tried or not self._affords(0):
                return None
            if (held := (yield from self._holds(level, self._size))) is not False:
                return level if held else None
            tried = level
        return None

    def _holds(self, level: float, size: int) -> Generator[Probe, Trial, bool | None]:
        """Whether fresh runs confirm the level; None if our own lag leaves that open."""
        runs: list[Trial] = []
        while not runs or could_confirm(runs, self.slos):
            if runs and len(runs) == runs_to_confirm(runs[0]):
                return True
            runs.append((yield from self._play("confirm", level, size)))
            if runs[-1].verdict == "invalid":
                return None
        return False

    def _saturate(self) -> Probes:
        base = min(t.step.level for t in self.trials if t.verdict == "fail" and t.step.role in ("scout", "search"))
        for factor in _PAST_THE_LIMIT:
            top = max((trial.step for trial in self.trials), key=lambda step: step.level)
            limit_rps = saturation_rps(self.trials)
            if (limit_rps and top.rate_rps > 1.15 * limit_rps) or top.level >= self.highest or not self._affords(1):
                return
            if base * factor > 1.1 * top.level and (yield from self._play("curve", base * factor)).verdict == "invalid":
                return

    def _fill_curve(self, capacity: float, steps: int) -> Probes:
        """The knee needs two points on the trend below it, and close neighbours."""
        for _ in range(steps):
            tried = [trial.step.level for trial in self.trials if trial.step.role == "curve"]
            curve = points(self.trials)
            levels = [point.level for point in curve if point.requests > 100 * (self._size - 1) or point.at_least]
            found = knee(curve)
            bend = min(found[0], 2 * capacity) if found else capacity
            wanted = [bend * share for share in (0.5, 0.25) if not _near(bend * share, levels + tried, 1.42)]
            below = max(level for level in [0, *levels] if level <= bend)
            above = min(level for level in [math.inf, *levels] if level > bend)
            if found and below and 1.2 < above / below < math.inf and not _near(math.sqrt(below * above), tried, 1.01):
                wanted.append(math.sqrt(below * above))
            if not wanted or wanted[0] < self.lowest or not self._affords(1.5):
                return
            yield from self._play("curve", wanted[0], self._size)


def warm_up(level: float, least_s: float) -> Probes:
    """Short steps, for at least that long and for as long as the server is still getting quicker."""
    spent_s, extra = 0.0, 0
    while extra < _MOST_WARM_UPS:
        timeline = (yield Probe("warm-up", level, 0)).step.timeline
        spent_s += timeline.length_s
        waits_ms = [ms for ms in timeline.ttft_p99_ms if ms] or [ms for ms in timeline.e2e_p99_ms if ms] or [0.0]
        if spent_s >= least_s:
            if waits_ms[0] <= 2 * waits_ms[-1] + 50:
                return
            extra += 1


def _near(level: float, others: list[float], factor: float) -> bool:
    return any(1 / factor <= other / level <= factor for other in others)


def _retreat(failed: Trial) -> float:
    """To half the level; lower, if the server completed less than that."""
    step = failed.step
    if failed.saturated:
        return max(1 / 16, min(0.5, 0.8 * (step.throughput_rps or step.rate_rps / 4) / step.rate_rps))
    return 0.5


def _hopeless(failures: list[Trial]) -> bool:
    """Whether three failures at falling levels point to a failure at no load at all."""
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
            if low - (high - low) * last.level / (first.level - last.level) > bound:
                return True
    return False
