"""The gate's checks."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from replayer.analysis.results import CapacityResult, Range
from replayer.core.slo import Slo
from replayer.gate import figures
from replayer.gate.curves import USUAL, Curves, limit_of
from replayer.gate.figures import P99_MS, Figure, Played
from replayer.gate.objectives import objectives
from replayer.gate.rules import CheckVerdict, GateCheck, Rules, decide, missing
from replayer.gate.shifts import Pairs, Scale, Shift, apart, as_load, pair_up, paired, slope
from replayer.results.manifest import Manifest

_NEAR = 0.8, 1.35
_JITTER_MS = {
    "ttft": 5.0,
    "itl": 2.0,
    "tpot": 1.0,
    "e2e": 5.0,
    "queue": 5.0,
}  # a host's own, below which no rise counts
_BEYOND = " where the baseline failed"
_MOST_MEASURED = 0.3  # in log load: pairs lie too close together to measure a larger shift
_HIGH_CASES = ("peak", "growth", "spike")


@dataclass(frozen=True)
class Side:
    manifest: Manifest
    played: Sequence[Played]  # its sound steps
    search: CapacityResult | None = None


def _offered_rps(steps: Sequence[Played]) -> Range | None:
    rates = [played.step.offered_rps for played in steps if played.step.offered_rps]
    return (min(rates), max(rates)) if rates else None


class Checks:
    def __init__(
        self,
        sides: Sequence[Side],
        slos: Sequence[Slo],
        rules: Rules,
        strain: Figure,
        shifts: Mapping[str, Shift] | None = None,
    ) -> None:
        """`shifts` are those of the capacity and the knee, where pairs of live runs have measured them."""
        baseline, candidate = sides
        self._sides, self._slos, self._rules, self._strain = (baseline, candidate), slos, rules, strain
        self._limit, self._pairs = limit_of(baseline.search), pair_up(baseline.played, candidate.played)
        self._curves, self._shifts = None, shifts
        if baseline.search and candidate.search and baseline.search.meaning == "whole_workload":
            self._curves = curves = Curves(baseline.search, candidate.search, rules.noise)
            self._shifts = {
                name: shift for name, shift in (("capacity", curves.capacity()), ("knee", curves.knee())) if shift
            }

    def all(self) -> list[GateCheck]:
        found = [*self._loads(), *self._latencies(), self._errors(), *self._objectives(), self._squeeze()]
        found += [self._tokens(), self._cache(), self._cold_start(), self._overload()]
        asked = {"verdict": "skipped", "detail": "Left out by --skip.", "more": None}
        return [replace(check, **asked) if check.name in self._rules.skipped else check for check in found]

    @cached_property
    def _groups(self) -> dict[str, list[list[Played]]]:
        """For each side, the steps at which latencies are compared: for a search, those that the baseline bore."""
        baseline = self._sides[0]
        if baseline.search:
            top = (
                0.85 * self._limit
                if self._limit
                else max((p.step.level for p in baseline.played if p.step.verdict == "pass"), default=0)
            )
            top = max(top, min(played.step.level for played in baseline.played))
            # A busy period is harder than the workload, by as much as the twin that chose it saw fit.
            steps = [[p for p in side.played if p.step.level <= top and p.step.role != "busy"] for side in self._sides]
            if self._curves:
                steps = [
                    own or [min(side.played, key=lambda p: p.step.level)]
                    for own, side in zip(steps, self._sides, strict=True)
                ]
            return {"": steps}
        cases = {played.step.case for played in baseline.played}
        borne = (
            cases - {p.step.case for p in baseline.played if p.step.verdict == "fail" or p.step.backlog_growing}
            or cases
        )
        named = {"": borne - {*_HIGH_CASES}, " at peak": borne & {*_HIGH_CASES}, _BEYOND: cases - borne}
        return {
            name: [[p for p in side.played if p.step.case in own] for side in self._sides]
            for name, own in named.items()
            if own
        }

    @property
    def _usual(self) -> list[list[Played]]:
        groups = [group for name, group in self._groups.items() if name != _BEYOND]
        return [[played for group in groups for played in group[side]] for side in (0, 1)]

    def _shift(self, figure: Figure, scale: Scale, steps: list[list[Played]] | None = None) -> Shift | None:
        baseline, candidate = steps or self._usual
        shift = paired(pair_up(baseline, candidate), figure, scale)
        if shift and (shift.samples >= 100 or not self._sides[1].search):
            return shift
        if self._curves:
            return apart(baseline, candidate, figure, scale, None)
        searched = self._sides[0].search
        level = self._limit * USUAL if self._limit else max(p.step.level for p in baseline) if searched else None
        return apart(baseline, candidate, figure, scale, level)

    def _has(self, figure: Figure) -> tuple[bool, bool]:
        baseline, candidate = (any(played(figure) for played in side) for side in self._usual)
        return baseline, candidate

    def _pairs_between(self, low: float, high: float) -> Pairs:
        return [pair for pair in self._pairs if low <= pair[0].step.level <= high]

    def _load_shift(self, figure: Figure, level: float, pairs: Pairs) -> Shift | None:
        """From the same plans played at both: how much less load brings the figure to where it was."""
        sides: Sequence[Sequence[Played]] = [
            [p for p in side.played if p.step.level <= 1.5 * level] for side in self._sides
        ]
        steepness = slope(sides, figure, Scale(0), level)
        scale = Scale(0, self._rules.noise * steepness)
        telling = [
            (a, b) for a, b in pairs if not all((d := p(figure)) and d.value == figures.HOPELESS for p in (a, b))
        ]
        shift = paired(telling, figure, scale) if pairs else apart(sides[0], sides[1], figure, scale, level)
        return as_load(shift, steepness, level) if shift else None

    def _loads(self) -> Iterator[GateCheck]:
        (baseline, candidate), rules, limit = (side.search for side in self._sides), self._rules, self._limit
        if not baseline or not limit:
            why = "The baseline's search found none." if baseline else "Only a search finds it."
            borne = max((p.level for p in baseline.curve if p.verdict == "pass"), default=0) if baseline else 0
            lost = candidate and (candidate.levels["capacity"] or math.inf) < borne
            capacity = missing("capacity", "Capacity", rules, (False, False), why)
            yield (
                replace(capacity, verdict="fail", detail="It fails at a load that the baseline bore.")
                if lost
                else capacity
            )
            yield missing("knee", "Knee", rules, (False, False), why)
            return
        yield self._capacity(baseline, candidate, limit)
        if not (knee := baseline.levels["knee"]):
            yield missing("knee", "Knee", rules, (False, False), "The baseline's p99 shows no knee.")
            return
        if self._shifts is not None:
            yield self._given("knee", baseline.axis.unit)
            return
        level = min(knee, limit)
        pairs = self._pairs_between(level / 1.6, level * 1.3)
        shifts = (self._load_shift(P99_MS[metric], level, pairs) for metric in ("ttft", "e2e"))
        # The knee is the lower of those two metrics', and the candidate may bend first in the other.
        shift = min(filter(None, shifts), key=lambda each: each.change, default=None)
        if not shift:
            yield missing("knee", "Knee", rules, (True, True))
            return
        shift = shift._replace(baseline=knee, candidate=knee * math.exp(shift.change))
        yield self._load_check("knee", baseline.axis.unit, shift, measured=False)

    def _capacity(self, baseline: CapacityResult, candidate: CapacityResult | None, limit: float) -> GateCheck:
        rules, level, alone = self._rules, baseline.levels["capacity"] or limit, None
        if candidate and (theirs := candidate.levels["capacity"]):
            widths = [np.log(np.divide(*each.capacity_interval or (1, 1))) / 4.1 for each in (baseline, candidate)]
            error = math.hypot(*widths, rules.noise, rules.noise)
            alone = Shift(
                level, theirs, math.log(theirs / level), error, 100, sum(p.columns.size for p in self._sides[1].played)
            )
        elif candidate:
            borne = max((point.level for point in candidate.curve if point.verdict == "pass"), default=0)
            verdict: CheckVerdict = "pass" if borne >= level else "fail" if not borne else "inconclusive"
            return GateCheck(
                name="capacity",
                title="Capacity",
                verdict=verdict,
                unit=baseline.axis.unit,
                baseline=level,
                detail=candidate.answer,
            )
        if self._shifts is not None:
            return self._given("capacity", baseline.axis.unit)
        pairs = self._pairs_between(_NEAR[0] * limit, _NEAR[1] * limit)
        shift = self._load_shift(self._strain, limit, pairs) if pairs else None
        if shift and alone:
            # Pairs are surer, but a large change moves the curve out of the range in which they can measure it.
            agree = abs(shift.change - alone.change) < 3 * alone.error and shift.error < alone.error
            shift = shift._replace(baseline=level, candidate=alone.candidate) if agree else None
        shift = shift or alone
        assert shift
        return self._load_check("capacity", baseline.axis.unit, shift, measured=True)

    def _given(self, name: str, unit: str) -> GateCheck:
        if shift := (self._shifts or {}).get(name):
            return self._load_check(name, unit, shift, measured=bool(self._curves))
        detail = "The candidate's curve does not show it." if self._curves else "No pair of runs near it was sound."
        return GateCheck(
            name=name, title=name.capitalize(), verdict="inconclusive", detail=detail, more=None if self._curves else 2
        )

    def _load_check(self, name: str, unit: str, shift: Shift, *, measured: bool) -> GateCheck:
        check = decide(
            name, name.capitalize(), unit, shift, self._rules.tolerances[name], lower_is_worse=True, fewest=50
        )
        if measured or abs(shift.change) < _MOST_MEASURED:
            return check
        detail = f"It is far {'lower' if shift.change < 0 else 'higher'}."
        detail += "" if self._sides[1].search else " A search of the candidate would say how far."
        return replace(check, candidate=None, ratio=None, interval=None, detail=detail)

    def _latencies(self) -> Iterator[GateCheck]:
        for where, steps in self._groups.items():
            ttft_ms = 0.0
            for metric, figure in P99_MS.items():
                title = f"p99 {'queue time' if metric == 'queue' else metric.upper()}{where}"
                # A queue time may be zero, so it is judged by what it adds to the TTFT.
                scale = Scale(max(ttft_ms, 1) if metric == "queue" else 1e-3, 2 * self._rules.noise)
                by_curves = self._curves if all(self._has(figure)) else None
                shift = by_curves.latency(metric, scale.offset or 0) if by_curves else self._shift(figure, scale, steps)
                if not shift:
                    yield missing(metric, title, self._rules, self._has(figure))
                    continue
                ttft_ms = shift.baseline if metric == "ttft" else ttft_ms
                jitter = _JITTER_MS[metric] / (shift.baseline + (scale.offset or 0)) * bool(self._rules.noise)
                check = decide(metric, title, "ms", shift, max(self._rules.tolerances[metric], jitter))
                added = " The ratio is of each with the baseline's p99 TTFT added." * (metric == "queue")
                loads = (
                    (by_curves.level(),) * 2
                    if by_curves and self._sides[0].manifest.axis.is_rate
                    else _offered_rps(steps[1])
                )
                yield replace(check, detail=(check.detail + added).strip(), offered_rps=loads)

    def _share(self, name: str, title: str, figure: Figure) -> GateCheck:
        if not (shift := self._shift(figure, Scale(None))):
            return missing(name, title, self._rules, self._has(figure))
        if not shift.candidate:  # it cannot be higher
            shift = shift._replace(error=0)
        return decide(name, title, "share", shift, self._rules.tolerances[name], fewest=20)

    def _errors(self) -> GateCheck:
        return self._share("errors", "Failed requests", figures.failed_share)

    def _cache(self) -> GateCheck:
        return self._share("cache", "Prefix cache hits", figures.hit_rate)

    def _tokens(self) -> GateCheck:
        title = "Output tokens"
        if self._sides[1].manifest.server.mode == "imported":
            return missing(
                "tokens", title, self._rules, (False, False), "An imported run does not say what it asked for."
            )
        if not (shift := self._shift(figures.written_share, Scale(1e-9))):
            return missing("tokens", title, self._rules, self._has(figures.written_share))
        planned = [float(np.mean(np.concatenate([p.columns["output_tokens"] for p in side]))) for side in self._usual]
        shift = shift._replace(baseline=shift.baseline * planned[0], candidate=shift.candidate * planned[0])
        return decide(
            "tokens", title, "a request", shift, self._rules.tolerances["tokens"], lower_is_worse=True, fewest=20
        )

    def _squeeze(self) -> GateCheck:
        title = "Short requests behind long ones"
        long_s = [
            np.concatenate(
                [[], *(p.columns.measured("ttft")[figures.lengths(p.columns)[1] & p.columns.ok] for p in side)]
            )
            for side in self._usual
        ]
        if any(np.isnan(waits_s).all() for waits_s in long_s):
            return missing("squeeze", title, self._rules, (False, False), "No streamed prompt is twice the median.")
        if self._curves and not pair_up(*self._usual):
            return missing("squeeze", title, self._rules, (False, False), "The two searches played no run alike.")
        figure = figures.squeeze(max(float(np.nanmedian(waits_s)) for waits_s in long_s))
        if not (shift := self._shift(figure, Scale(0))):
            return missing(
                "squeeze", title, self._rules, (False, False), "Too few short requests came just after a long one."
            )
        return decide("squeeze", title, "times their usual TTFT", shift, self._rules.tolerances["squeeze"])

    def _objectives(self) -> Iterator[GateCheck]:
        if not self._slos:
            yield missing("slo", "SLO", self._rules, (False, False), "None was set.")
        usual, searched = self._usual, bool(self._sides[0].search)
        for check in objectives(usual, self._slos, self._rules.tolerances["slo"], our_load=searched):
            yield replace(check, offered_rps=_offered_rps(usual[1]))

    def _cold_start(self) -> GateCheck:
        starts = [side.manifest.server.cold_start for side in self._sides]
        cold = [
            each for each in starts if each and (each.ready_s or each.first_request_ms > 2 * each.warm_request_ms + 200)
        ]
        if len(cold) < 2:
            return missing(
                "cold_start",
                "Cold start",
                self._rules,
                (False, False),
                "Both must be found cold: start them with --wait.",
            )
        return self._single(
            "cold_start", "Cold start", *(1000 * (each.ready_s or 0) + each.first_request_ms for each in cold)
        )

    def _single(self, name: str, title: str, before_ms: float, after_ms: float) -> GateCheck:
        tolerance = self._rules.tolerances[name]
        return GateCheck(
            name=name,
            title=title,
            verdict="fail" if after_ms > max(before_ms * (1 + tolerance), before_ms + 500) else "pass",
            unit="ms",
            baseline=round(before_ms, 3),
            candidate=round(after_ms, 3),
            ratio=round(after_ms / before_ms, 4) if before_ms else None,
            tolerance=tolerance,
            detail="It has no interval, so a rise counts only from 500 ms.",
        )

    def _overload(self) -> GateCheck:
        title = "Overload is refused"
        refusals = [
            [ms for played in side.played if (ms := figures.refusal_ms(played)) is not None] for side in self._sides
        ]
        queues = any(p.step.backlog_growing or p.step.ending == "gave_up" for p in self._sides[1].played)
        if all(refusals):
            return self._single("overload", title, max(refusals[0]), max(refusals[1]))
        if refusals[1]:
            return GateCheck(
                name="overload", title=title, verdict="pass", unit="ms", candidate=round(max(refusals[1]), 3)
            )
        if queues and (refusals[0] or "overload" in self._rules.required):
            return GateCheck(
                name="overload", title=title, verdict="fail", detail="The candidate queues it without limit."
            )
        why = (
            "Neither side refuses it. --require overload makes that a failure." if queues else "The candidate met none."
        )
        return missing("overload", title, self._rules, (False, False), why)
