"""The gate's checks."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from msgspec.structs import replace

from replayer.analysis.results import CapacityResult, Range
from replayer.core.slo import Slo
from replayer.gate import statistics
from replayer.gate.answers import answers_check
from replayer.gate.curves import USUAL_LOAD, SearchCurves, central_capacity, highest_pass
from replayer.gate.options import Rules
from replayer.gate.shifts import RunPairs, Shift, Transform, as_load, pair_up, paired, slope, unpaired
from replayer.gate.slos import slo_checks
from replayer.gate.statistics import MOST_SLO_RATIO, P99_MS, Statistic, StepRows
from replayer.gate.verdicts import CheckVerdict, GateCheck, decide
from replayer.report.wording import first_name
from replayer.results.manifest import Manifest

BothRuns = list[list[StepRows]]  # the baseline's, and the candidate's

_TITLES = {
    "capacity": "Capacity",
    "knee": "Knee",
    **{metric: f"p99 {metric.upper()}" for metric in P99_MS},
    "queue": "p99 queue time",
    "task": "p99 task time",
    "final": "p99 final text",
    "lag": "p99 lag",
    "errors": "Failed requests",
    "slo": "SLO",
    "squeeze": "Short requests behind long ones",
    "tokens": "Output tokens",
    "cache": "Prefix cache hits",
    "cold_start": "Cold start",
    "overload": "Time to refuse overload",
}
_GROUP_TITLES = {"usual": "", "peak": " at peak", "failed": " where the baseline failed"}
_PEAK_CASES = {"peak", "growth", "spike"}
_JITTER_MS = dict.fromkeys(P99_MS, 5) | {"itl": 2, "tpot": 1}  # a host's own, below which no rise counts
_OF_TEXT = ("squeeze", "tokens", "answers", "cache")
_MOST_INFERRED = 0.3  # in log load: pairs lie too close together to measure a larger shift


@dataclass(frozen=True)
class ServerRuns:
    """What was measured of the baseline, or of the candidate."""

    manifest: Manifest
    runs: Sequence[StepRows]  # only the sound ones
    search: CapacityResult | None = None

    @property
    def requests(self) -> int:
        return sum(run.columns.size for run in self.runs)

    @property
    def latencies(self) -> list[str]:
        return [metric for metric in P99_MS if any(metric in run.step.latencies for run in self.runs)]

    @property
    def charted(self) -> list[str]:
        """Those in which a knee shows."""
        return [metric for metric in ("ttft", "e2e", "final") if metric in self.latencies]


def _offered_rps(runs: Sequence[StepRows]) -> Range | None:
    rates = [run.step.offered_rps for run in runs if run.step.offered_rps]
    return (min(rates), max(rates)) if rates else None


def _check(name: str, verdict: CheckVerdict, detail: str = "") -> GateCheck:
    return GateCheck(name=name, title=_TITLES[name], verdict=verdict, detail=detail)


class Checks:
    def __init__(
        self,
        servers: Sequence[ServerRuns],
        slos: Sequence[Slo],
        rules: Rules,
        shifts: Mapping[str, Shift | None] | None = None,
    ) -> None:
        """`shifts` are those of the capacity and the knee, where pairs of live runs have measured them."""
        self._baseline, self._candidate = baseline, candidate = self._servers = servers
        self._slos, self._rules, self._curves, self._shifts = slos, rules, None, shifts
        self._capacity = central_capacity(baseline.search)
        if baseline.search and candidate.search and baseline.search.meaning == "whole_workload":
            self._curves = curves = SearchCurves(baseline.search, candidate.search, rules.noise)
            self._shifts = {"capacity": curves.capacity(), "knee": curves.knee()}
        self._groups = {"usual": self._below_capacity()} if baseline.search else self._by_case()
        passed = [group for name, group in self._groups.items() if name != "failed"]
        self._usual = [[run for group in passed for run in group[side]] for side in (0, 1)]

    def all(self) -> list[GateCheck]:
        found = [
            *self._capacity_and_knee(),
            *self._latencies(),
            self._share("errors", statistics.failed_share),
            *self._slo_checks(),
            self._squeeze(),
            self._tokens(),
            self._answers(),
            self._share("cache", statistics.hit_rate),
            self._cold_start(),
            self._overload(),
        ]
        if not any(run.step.has_ttft for run in self._baseline.runs):
            found = [check for check in found if check.name not in _OF_TEXT or self._rules.requires(check.name)]
        skipped = {"verdict": "skipped", "detail": "Left out by --skip.", "more": None}
        return [replace(check, **skipped) if check.name in self._rules.skip else check for check in found]

    def _below_capacity(self) -> BothRuns:
        """Of a search, the steps at which latencies are compared."""
        steps = [run.step for run in self._baseline.runs]
        passed = max((step.level for step in steps if step.verdict == "pass"), default=0)
        top = max(0.85 * self._capacity if self._capacity else passed, min(step.level for step in steps))
        both = []
        for server in self._servers:
            # A busy period is harder than the workload, by as much as the twin that chose it saw fit.
            runs = [run for run in server.runs if run.step.level <= top and run.step.role != "busy"]
            both.append([min(server.runs, key=lambda run: run.step.level)] if self._curves and not runs else runs)
        return both

    def _by_case(self) -> dict[str, BothRuns]:
        """Of a run or a stress matrix, the groups of steps in which latencies are compared."""
        steps = [run.step for run in self._baseline.runs]
        cases = {step.case for step in steps}
        passed = cases - {step.case for step in steps if step.verdict == "fail" or step.backlog_growing} or cases
        groups = {"usual": passed - _PEAK_CASES, "peak": passed & _PEAK_CASES, "failed": cases - passed}
        return {
            name: [[run for run in server.runs if run.step.case in group] for server in self._servers]
            for name, group in groups.items()
            if group
        }

    def _shift(self, statistic: Statistic, transform: Transform, both: BothRuns | None = None) -> Shift | None:
        baseline, candidate = both or self._usual
        shift, level = paired(pair_up(baseline, candidate), statistic, transform), None
        if shift and (shift.samples >= 100 or not self._candidate.search):
            return shift
        if self._baseline.search and not self._curves:
            level = USUAL_LOAD * self._capacity if self._capacity else max(run.step.level for run in baseline)
        return unpaired(baseline, candidate, statistic, transform, level)

    def _decide(self, name: str, unit: str, shift: Shift, least_tolerance: float = 0) -> GateCheck:
        return decide(name, _TITLES[name], unit, shift, max(self._rules.tolerance(name), least_tolerance))

    def _not_measured(self, name: str, why: str) -> GateCheck:
        return _check(name, "inconclusive" if self._rules.requires(name) else "skipped", why)

    def _have(self, statistic: Statistic) -> list[bool]:
        return [any(run.bootstrap(statistic) for run in runs) for runs in self._usual]

    def _not_compared(self, name: str, have: Sequence[bool]) -> GateCheck:
        """A figure that is missing on one side never passes."""
        if not any(have):
            return self._not_measured(name, "It was measured for neither the baseline nor the candidate.")
        if all(have):
            why = "The baseline and the candidate have no load in common. Search both with the same flags."
        else:
            which = "baseline" if have[0] else "candidate"
            why = f"It was measured only for the {which}. Measure both in the same way, or add --skip {name}."
        return _check(name, "inconclusive", why)

    def _pairs_between(self, low: float, high: float) -> RunPairs:
        pairs = pair_up(self._baseline.runs, self._candidate.runs)
        return [pair for pair in pairs if low <= pair[0].step.level <= high]

    def _load_shift(self, statistic: Statistic, level: float, pairs: RunPairs) -> Shift | None:
        """From the same plans played at both: how much less load brings the statistic to where it was."""
        both = [[run for run in server.runs if run.step.level <= 1.5 * level] for server in self._servers]
        steepness = slope(both, statistic, Transform(0), level)
        transform = Transform(0, self._rules.noise * steepness)

        def off_the_scale(run: StepRows) -> bool:
            return (found := run.bootstrap(statistic)) is not None and found.value == MOST_SLO_RATIO

        if pairs:
            shift = paired([pair for pair in pairs if not all(map(off_the_scale, pair))], statistic, transform)
        else:
            shift = unpaired(both[0], both[1], statistic, transform, level)
        return as_load(shift, steepness, level) if shift else None

    def _capacity_and_knee(self) -> list[GateCheck]:
        baseline, candidate = self._baseline.search, self._candidate.search
        if baseline and self._capacity:
            return [self._capacity_check(baseline, self._capacity), self._knee_check(baseline, self._capacity)]
        why = "The baseline's search found no capacity." if baseline else "Only a capacity search measures it."
        capacity = self._not_measured("capacity", why)
        if baseline and candidate and (candidate.levels["capacity"] or math.inf) < highest_pass(baseline):
            capacity = _check("capacity", "fail", "The candidate fails at a load at which the baseline passed.")
        return [capacity, self._not_measured("knee", why)]

    def _knee_check(self, baseline: CapacityResult, capacity: float) -> GateCheck:
        if not (knee := baseline.levels["knee"]):
            return self._not_measured("knee", "The baseline's p99 shows no knee.")
        if self._shifts is not None:
            return self._known_shift("knee", baseline.axis.unit, self._shifts)
        level = min(knee, capacity)
        pairs = self._pairs_between(level / 1.6, level * 1.3)
        shifts = (self._load_shift(P99_MS[metric], level, pairs) for metric in self._baseline.charted)
        # The knee is the lowest of those metrics', and the candidate may bend first in another.
        if not (shift := min(filter(None, shifts), key=lambda each: each.change, default=None)):
            return self._not_compared("knee", [True, True])
        shift = shift._replace(baseline=knee, candidate=knee * math.exp(shift.change))
        return self._inferred("knee", baseline.axis.unit, shift)

    def _capacity_check(self, baseline: CapacityResult, capacity: float) -> GateCheck:
        candidate, unit, level = self._candidate.search, baseline.axis.unit, baseline.levels["capacity"] or capacity
        if candidate and not candidate.levels["capacity"]:
            passed = highest_pass(candidate)
            verdict: CheckVerdict = "pass" if passed >= level else "inconclusive" if passed else "fail"
            return replace(_check("capacity", verdict, candidate.answer), unit=unit, baseline=level)
        if self._shifts is not None:
            return self._known_shift("capacity", unit, self._shifts)
        assert candidate
        other = candidate.levels["capacity"] or level
        widths = [np.log(np.divide(*each.search_interval or (1, 1))) / 4.1 for each in (baseline, candidate)]
        error = math.hypot(*widths, self._rules.noise, self._rules.noise)
        shift = Shift(level, other, math.log(other / level), error, 100, self._candidate.requests)
        pairs = self._pairs_between(0.8 * capacity, 1.35 * capacity)
        finer = self._load_shift(partial(statistics.slo_ratio, self._slos), capacity, pairs) if pairs else None
        # Pairs are surer, but a large change moves the curve out of the range in which they can measure it.
        if finer and abs(finer.change - shift.change) < 3 * error and finer.error < error:
            shift = finer._replace(baseline=level, candidate=other)
        return self._decide("capacity", unit, shift)

    def _known_shift(self, name: str, unit: str, shifts: Mapping[str, Shift | None]) -> GateCheck:
        if shift := shifts.get(name):
            return self._decide(name, unit, shift) if self._curves else self._inferred(name, unit, shift)
        if self._curves:
            return _check(name, "inconclusive", f"The candidate's latency curve does not show its {name}.")
        return replace(_check(name, "inconclusive", f"No valid pair of runs was near the baseline's {name}."), more=2)

    def _inferred(self, name: str, unit: str, shift: Shift) -> GateCheck:
        """A large shift that no search measured gets a verdict, but no figure."""
        check = self._decide(name, unit, shift)
        if abs(shift.change) < _MOST_INFERRED:
            return check
        detail = f"The candidate's {name} is far {'lower' if shift.change < 0 else 'higher'}."
        if not self._candidate.search:
            detail += " Run `replayer capacity` on it to learn how far."
        return replace(check, candidate=None, ratio=None, interval=None, detail=detail)

    def _latencies(self) -> Iterator[GateCheck]:
        own, first = self._baseline.latencies, first_name([run.step for run in self._baseline.runs])
        for group, both in self._groups.items():
            ttft_ms = 0.0
            for metric in (metric for metric in P99_MS if metric in own or self._rules.requires(metric)):
                # A queue time may be zero, so it is judged by what it adds to the TTFT.
                check = self._latency(metric, both, max(ttft_ms, 1) if metric == "queue" else 1e-3)
                if metric == "ttft":
                    ttft_ms = check.baseline or 0
                yield replace(check, title=check.title.replace("TTFT", first) + _GROUP_TITLES[group])

    def _latency(self, metric: str, both: BothRuns, offset_ms: float) -> GateCheck:
        have, rates = self._have(P99_MS[metric]), _offered_rps(both[1])
        if self._curves and all(have):
            shift = self._curves.latency(metric, offset_ms)
            if self._baseline.manifest.axis.is_rate:
                rates = self._curves.level(), self._curves.level()
        else:
            shift = self._shift(P99_MS[metric], Transform(offset_ms, 2 * self._rules.noise), both)
        if not shift:
            return self._not_compared(metric, have)
        jitter = _JITTER_MS[metric] / (shift.baseline + offset_ms) if self._rules.noise else 0
        check = replace(self._decide(metric, "ms", shift, jitter), offered_rps=rates)
        if metric != "queue":
            return check
        added = "For the ratio, the baseline's p99 TTFT is added to both queue times."
        return replace(check, detail=f"{check.detail} {added}".strip())

    def _share(self, name: str, statistic: Statistic) -> GateCheck:
        if not (shift := self._shift(statistic, Transform(None))):
            return self._not_compared(name, self._have(statistic))
        # A share of zero is surely not higher.
        return self._decide(name, "share", shift if shift.candidate else shift._replace(error=0))

    def _tokens(self) -> GateCheck:
        if self._candidate.manifest.server.mode == "imported":
            return self._not_measured("tokens", "An imported run does not say how many tokens it asked for.")
        if not (shift := self._shift(statistics.written_share, Transform(1e-9))):
            return self._not_compared("tokens", self._have(statistics.written_share))
        planned = float(np.mean(np.concatenate([run.columns["output_tokens"] for run in self._usual[0]])))
        shift = shift._replace(baseline=shift.baseline * planned, candidate=shift.candidate * planned)
        return self._decide("tokens", "a request", shift)

    def _answers(self) -> GateCheck:
        baseline, candidate = ([run.step for run in server.runs] for server in self._servers)
        check = answers_check(baseline, candidate, self._rules.tolerance("answers"))
        return (
            replace(check, verdict="inconclusive")
            if check.verdict == "skipped" and self._rules.requires("answers")
            else check
        )

    def _squeeze(self) -> GateCheck:
        ttfts_s = [np.concatenate([[], *map(statistics.long_prompts_ttft_s, runs)]) for runs in self._usual]
        if any(np.isnan(each).all() for each in ttfts_s):
            return self._not_measured("squeeze", "No streamed prompt is at least twice the median length.")
        if self._curves and not pair_up(*self._usual):
            return self._not_measured("squeeze", "The two searches have no run with the same requests.")
        within_s = max(float(np.nanmedian(each)) for each in ttfts_s)
        if not (shift := self._shift(partial(statistics.slowdown_behind_long, within_s), Transform(0))):
            return self._not_measured("squeeze", "Too few short requests came just after a long one.")
        return self._decide("squeeze", "times their usual TTFT", shift)

    def _slo_checks(self) -> list[GateCheck]:
        if not self._slos:
            return [self._not_measured("slo", "No SLO was set.")]
        checks = slo_checks(self._usual, self._slos, self._rules.tolerance("slo"), searched=bool(self._baseline.search))
        return [replace(check, offered_rps=_offered_rps(self._usual[1])) for check in checks]

    def _cold_start(self) -> GateCheck:
        waits_ms = [
            1000 * (start.ready_s or 0) + start.first_request_ms
            for start in (server.manifest.server.cold_start for server in self._servers)
            if start and (start.ready_s or start.first_request_ms > 2 * start.warm_request_ms + 200)
        ]
        if len(waits_ms) < 2:
            why = "At least one server was already warm. To measure this, add --wait and begin as the servers start."
            return self._not_measured("cold_start", why)
        return self._single_timing("cold_start", *waits_ms)

    def _single_timing(self, name: str, before_ms: float, after_ms: float) -> GateCheck:
        tolerance = self._rules.tolerance(name)
        slower = after_ms > max(before_ms * (1 + tolerance), before_ms + 500)
        detail = "This is a single measurement with no interval, so only a rise of over 500 ms counts."
        return replace(
            _check(name, "fail" if slower else "pass", detail),
            unit="ms",
            baseline=round(before_ms, 3),
            candidate=round(after_ms, 3),
            ratio=round(after_ms / before_ms, 4) if before_ms else None,
            tolerance=tolerance,
        )

    def _overload(self) -> GateCheck:
        before_ms, after_ms = (
            max((ms for ms in map(statistics.refusal_ms, server.runs) if ms is not None), default=None)
            for server in self._servers
        )
        if before_ms is not None and after_ms is not None:
            return self._single_timing("overload", before_ms, after_ms)
        if after_ms is not None:
            return replace(_check("overload", "pass"), unit="ms", candidate=round(after_ms, 3))
        if not any(run.step.backlog_growing or run.step.ending == "gave_up" for run in self._candidate.runs):
            return self._not_measured("overload", "The candidate was never overloaded.")
        if before_ms is not None or self._rules.requires("overload"):
            return _check("overload", "fail", "Under overload the candidate refuses nothing, and its queue only grows.")
        why = "Neither server refuses requests under overload. Add --require overload to make that a failure."
        return self._not_measured("overload", why)
