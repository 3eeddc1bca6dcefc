"""Play the same periods at a baseline and a candidate, in turn, until the gate can decide. No I/O."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count, cycle

import numpy as np

from replayer.analysis.curve import value_at
from replayer.analysis.results import CapacityResult
from replayer.analysis.validity import REMEDY
from replayer.capacity import periods
from replayer.capacity.budget import Effort, effort_within
from replayer.capacity.comparison import Comparison
from replayer.capacity.estimate import FAR
from replayer.capacity.loads import Loads
from replayer.capacity.periods import Period
from replayer.capacity.recording import Recording
from replayer.capacity.search import CapacitySearch
from replayer.core.errors import NoAnswerError
from replayer.core.settings import Search
from replayer.core.slo import Slo, parse_slo
from replayer.core.units import format_number, parse_duration
from replayer.gate.checks import Checks, ServerRuns
from replayer.gate.curves import USUAL_LOAD, central_capacity, p99_ms
from replayer.gate.options import Rules
from replayer.gate.shifts import Shift
from replayer.gate.statistics import StepRows
from replayer.gate.verdicts import GateCheck, verdict_of
from replayer.results.manifest import Manifest

PlayPeriod = Callable[[str, float, Period], StepRows]  # at one server, given the case and the level

SEARCH_SHARE = 0.22  # of the budget, for finding where to look
_PAIRS = 16  # that the rest is divided into
_FEWEST_ROUNDS, _FEWEST_WITH_CAPACITY = 2, 4
_PRIOR_PAIRS = 4  # what --noise counts for, beside the scatter that the pairs show


def first_effort(budget_s: float, loads: Loads, slos: Sequence[Slo], settings: Search) -> Effort:
    """For the search of the baseline, which need only get near."""
    return effort_within(SEARCH_SHARE * budget_s, loads, slos, settings)._replace(steps=3, large=0)


@dataclass
class PairedRuns:
    """`search` was of the baseline. If it has no twin, only `level` is played."""

    search: CapacitySearch
    found: CapacityResult | None
    level: float
    players: Sequence[PlayPeriod]
    manifests: Sequence[Manifest]
    rules: Rules
    left_s: Callable[[], float]
    runs: tuple[list[StepRows], list[StepRows]] = field(default_factory=lambda: ([], []))
    discarded: int = 0
    _changes: dict[str, list[float]] = field(default_factory=lambda: {"capacity": [], "knee": []})

    @property
    def servers(self) -> list[ServerRuns]:
        return [ServerRuns(self.manifests[0], self.runs[0], self.found), ServerRuns(self.manifests[1], self.runs[1])]

    def run(self) -> list[GateCheck]:
        checks, length_s, turns = list[GateCheck](), self.left_s() / 2 / _PAIRS, cycle([(1, 0), (0, 1)])
        for number in count():
            played_any = False
            for case, level in self._loads(checks, number).items():
                if not (period := self._period(case, level, length_s, number)):
                    continue
                played_any, pair = True, {}
                # Each goes first in turn, so that a trend in the machine favours neither.
                for side in next(turns):
                    pair[side] = self.players[side](case, *period)
                    if side and pair[side].step.ending == "server_lost":
                        why = f"The candidate stopped taking connections at a load of {format_number(level)}."
                        return [GateCheck(name="errors", title="Server availability", verdict="fail", detail=why)]
                self._keep(case, pair[0], pair[1])
            if any(each.step.case == "usual" for each in self.runs[0]):
                checks = Checks(self.servers, self.search.slos, self.rules, self._shifts()).all()
            undecided = not checks or any(check.verdict == "inconclusive" and check.more for check in checks)
            fewest = _FEWEST_WITH_CAPACITY if self._changes["capacity"] else _FEWEST_ROUNDS
            if not played_any or (number + 1 >= fewest and (verdict_of(checks) == "fail" or not undecided)):
                break
        if not checks and self.discarded:
            raise NoAnswerError(f"The gate has no answer, as the load generator fell behind in every run. {REMEDY}.")
        if not checks:
            raise NoAnswerError("The gate has no answer, because there was no time for a run. Give a longer --budget.")
        return checks

    def _knee_case(self) -> str:
        knee, limit = self.found and self.found.levels["knee"], central_capacity(self.found)
        return "usual" if knee and limit and knee < 0.85 * limit else "limit"

    def _loads(self, checks: Sequence[GateCheck], number: int) -> dict[str, float]:
        """By name: only those that an open check needs."""
        if not (self.found and self.search.prediction and (limit := central_capacity(self.found))):
            return {"usual": self.level}
        cases = {"capacity": "limit", "knee": self._knee_case()}
        wanted = {cases.get(check.name, "usual") for check in checks if check.verdict == "inconclusive" and check.more}
        loads = {"usual": USUAL_LOAD * limit, "limit": limit}
        if checks and number >= _FEWEST_WITH_CAPACITY:
            return {case: level for case, level in loads.items() if case in wanted}
        if not number and self.found.saturation_rps and self.found.axis.is_rate and "overload" not in self.rules.skip:
            loads["overload"] = 1.5 * self.found.saturation_rps
        return loads

    def _period(self, case: str, level: float, length_s: float, number: int) -> tuple[float, Period] | None:
        """None if there is no time to play it at both."""
        search, settings, random = self.search, self.search.settings, np.random.default_rng([self.search.seed, number])
        level, most_s = search.loads.snap(level), self.left_s() / 2.3
        length_s = parse_duration(settings.step_duration) if settings.step_duration else length_s
        if search.prediction and case != "overload":
            latency_s = periods.usual_latency_s(search.prediction.played(level))
            length_s = max(length_s, min(3 * latency_s, most_s / (1 if number else 3)))
            level, period = search.busy_period(level, length_s, random)
            # So that the next period is another. The key need only differ from those of the search's own steps.
            search.replayed_rows[-len(search.replayed_rows) - 1] = period.rows
        else:
            plan = search.loads.sample(level, search.effort.small).plan
            requests = max(settings.step_requests or 1, max(10 * plan.concurrency, 200) if plan.concurrency else 0)
            period = periods.at_random(plan, length_s, random, requests)
            if case != "overload":  # with no twin, how long the last answers take is not known
                period = period._replace(limit_s=max(most_s, length_s))
        return (level, period._replace(limit_s=min(period.limit_s, most_s))) if length_s <= most_s else None

    def _keep(self, case: str, *pair: StepRows) -> None:
        search = self.search
        recordings = [
            Recording(p.step.number, "case", p.step.level, p.columns.run, search.loads.workload) for p in pair
        ]
        if any(not each.columns.size or each.lagged(search.slos) for each in recordings):
            self.discarded += 1
            return
        for side, each in zip(self.runs, pair, strict=True):
            side.append(each)
        if not (self.found and search.prediction and central_capacity(self.found)) or case == "overload":
            return
        comparisons = [Comparison(each, search.prediction.twin, search.slos) for each in recordings]
        if case == "limit":
            before, after = (min(max(search.distance(each), -FAR), FAR) for each in comparisons)
            self._changes["capacity"].append(before - after)
        if case == self._knee_case() and (metric := self.found.knee_metric):
            slo = Slo(metric, 0.01, (p99_ms(self.found, metric, pair[0].step.level) or 1) / 1000)
            if all(matches := [each.match(slo) for each in comparisons]):
                before, after = (match.log_slowdown for match in matches if match)
                self._changes["knee"].append(
                    (before - after) * self._sensitivity(metric, self.found.levels["knee"] or 1)
                )

    def _sensitivity(self, metric: str, level: float) -> float:
        """By how many percent the load at which p99 has its present value falls, on a server that is 1% slower."""
        assert self.found
        curve = self.found.estimated_curve
        low, high = (
            value_at(curve, level * share, lambda point: point.p99_ms.get(metric)) or 1 for share in (0.9, 1.1)
        )
        return self.search.loads.load_per_slowdown(level) + 1 / max(math.log(high / low) / 0.2, 0.5)

    def _shifts(self) -> dict[str, Shift]:
        shifts = {}
        for name, changes in self._changes.items():
            if changes and self.found and (level := self.found.levels[name]):
                binding = self.found.binding_slo
                metric = self.found.knee_metric if name == "knee" else binding and parse_slo(binding).metric
                least = 2 * (self.rules.noise * self._sensitivity(metric or "", level)) ** 2
                change, freedom = float(np.mean(changes)), _PRIOR_PAIRS + len(changes) - 1
                variance = max((_PRIOR_PAIRS * least + len(changes) * float(np.var(changes))) / freedom, least)
                samples = sum(each.columns.size for each in self.runs[1])
                error = math.sqrt(variance / len(changes))
                shifts[name] = Shift(level, level * math.exp(change), change, error, freedom, samples, len(changes))
        return shifts
