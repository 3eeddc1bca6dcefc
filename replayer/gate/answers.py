"""The gate's check of answers: at each load, the share of each fault against the baseline's."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from replayer.analysis.answers import SURELY, Share, describe_breakage
from replayer.analysis.results import AnswerCheck, Breakage, Step
from replayer.core.answers import FAULTS, Fault
from replayer.core.units import format_number
from replayer.gate.verdicts import GateCheck

_PERHAPS = 0.02  # a p-value
_FEWEST = 5
_NEAR = 0.2  # in log load
_PLAINLY_BROKEN = ("repetition", "broken_text", "empty", "invalid_json", "bad_tool_call")


class _Rise(NamedTuple):
    chance: float
    fault: Fault
    baseline: Share
    candidate: Share
    where: str


def _checks(steps: Sequence[Step]) -> list[AnswerCheck]:
    return [step.answers for step in steps if step.answers]


def _share(steps: Sequence[Step], fault: Fault) -> Share:
    counts = [each.loaded for each in _checks(steps)]
    return Share(sum(each.faults.get(fault, 0) for each in counts), sum(each.checked for each in counts))


def _rises(baseline: Sequence[Step], candidate: Sequence[Step]) -> Iterator[_Rise]:
    """Over all steps if both had the same, and at each of the candidate's loads."""

    def distance(step: Step, level: float) -> float:
        return abs(math.log((step.level + 1e-9) / (level + 1e-9)))

    groups = [(baseline, candidate, "")] if {s.level for s in baseline} == {s.level for s in candidate} else []
    for case, level in dict.fromkeys((step.case, step.level) for step in candidate):
        own = [step for step in candidate if step.case == case and distance(step, level) < _NEAR]
        alike = [step for step in baseline if step.case == case] or baseline
        nearest = min(distance(step, level) for step in alike)
        where = f" at {format_number(rps)} requests/s" if (rps := own[0].rate_rps) else ""
        groups.append(([step for step in alike if distance(step, level) < nearest + _NEAR], own, where))
    for before, after, where in groups:
        for fault in FAULTS:
            shares = _share(before, fault), _share(after, fault)
            yield _Rise(shares[1].chance(shares[0]), fault, *shares, where)


def _first_breakage(steps: Sequence[Step]) -> Breakage | None:
    found = (each.breakage for each in _checks(steps) if each.breakage)
    return min(found, key=lambda each: each.in_flight, default=None)


def answers_check(baseline: Sequence[Step], candidate: Sequence[Step], tolerance: float) -> GateCheck:
    check = GateCheck(name="answers", title="Answers", verdict="skipped")
    baseline, candidate = ([step for step in steps if step.answers] for steps in (baseline, candidate))
    if (broke := _first_breakage(candidate)) and not _first_breakage(baseline):
        return replace(check, verdict="fail", detail=describe_breakage(broke))
    if not candidate:
        return replace(check, detail="The candidate's answers were not checked. A simulated server's never are.")
    if not baseline:
        fault = max((each for each in FAULTS if each in _PLAINLY_BROKEN), key=lambda each: _share(candidate, each))
        if (share := _share(candidate, fault)).value < 0.8 or share.checked < _FEWEST:
            return replace(check, detail="The baseline has no checked answers. Measure it again to compare them.")
        why = f"{share.value:.0%} of the candidate's answers {FAULTS[fault]}, and the baseline's were not checked."
        return replace(check, verdict="inconclusive", detail=f"{why} Measure the baseline again.")
    rises = list(_rises(baseline, candidate))
    large = [r for r in rises if r.candidate.far_above(r.baseline) and r.candidate.value - r.baseline.value > tolerance]
    worst = min(large or rises, key=lambda rise: (rise.chance, -rise.candidate.value))
    before, after = worst.baseline, worst.candidate
    detail = (
        f"{after.faulty:,} of its {after.checked:,} checked answers {FAULTS[worst.fault]}{worst.where}, "
        f"against {before.faulty:,} of the baseline's {before.checked:,}."
    )
    check = replace(check, unit="share", baseline=before.value, candidate=after.value, tolerance=tolerance)
    if large and worst.chance < SURELY:
        return replace(check, verdict="fail", detail=detail)
    if large and (worst.chance < _PERHAPS or after.value - before.value > 0.9):
        return replace(check, verdict="inconclusive", detail=detail, more=2)
    return replace(check, verdict="pass", detail=detail if after.faulty else "No checked answer was broken.")
