"""The checks, to a verdict and an answer."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from msgspec import field

from replayer.analysis.conclude import marked
from replayer.compare.alike import differences
from replayer.core.records import FORMAT, Origin, Record
from replayer.core.units import format_duration, format_number
from replayer.gate.checks import Side
from replayer.gate.rules import GateCheck
from replayer.results.manifest import Manifest

GateVerdict = Literal["pass", "fail", "inconclusive"]


class Contender(Record, frozen=True, kw_only=True):
    name: str
    requests: int
    # For TTFT and E2E: the p99 in ms at each load or, for a single load, the latency at each percentile.
    curves: dict[str, list[tuple[float, float]]]
    manifest: Manifest


class GateResult(Record, frozen=True, kw_only=True):
    format: int = FORMAT
    kind: Literal["gate"] = "gate"
    simulated: bool
    answer: str
    verdict: GateVerdict
    slo: list[str]
    checks: list[GateCheck]
    more_requests: int | None  # for each side, to decide what is inconclusive
    curves_by: Literal["load", "percentile"]
    differences: dict[str, dict[str, str]]
    warnings: list[str]
    baseline: Contender
    candidate: Contender
    manifest: Origin = field(default_factory=Origin)


def verdict_of(checks: Sequence[GateCheck]) -> GateVerdict:
    verdicts = {check.verdict for check in checks}
    return (
        "fail"
        if "fail" in verdicts
        else "pass"
        if "pass" in verdicts and "inconclusive" not in verdicts
        else "inconclusive"
    )


def _curve(side: Side, metric: str, *, by_load: bool, searched: bool) -> list[tuple[float, float]]:
    if searched and side.search and side.search.estimated_curve:
        return [(point.level, point.p99_ms[metric]) for point in side.search.estimated_curve if metric in point.p99_ms]
    steady = [played for played in side.played if played.step.case not in ("baseline", "spike", "long-tail", "mixed")]
    waits_s: dict[float, list[np.ndarray]] = {}
    for played in steady if by_load else side.played:
        seconds = played.columns.measured(metric)[played.columns.ok]
        waits_s.setdefault(played.step.level * by_load, []).append(seconds[~np.isnan(seconds)])
    pooled = {level: seconds for level, parts in sorted(waits_s.items()) if len(seconds := np.concatenate(parts))}
    if by_load:
        return [(level, round(1000 * float(np.percentile(seconds, 99)), 3)) for level, seconds in pooled.items()]
    shares = (1, 10, 25, 50, 75, 90, 95, 99)
    return [(p, round(1000 * float(np.percentile(seconds, p)), 3)) for seconds in pooled.values() for p in shares]


def gate_result(
    sides: Sequence[Side], names: Sequence[str], checks: list[GateCheck], slo: list[str], warnings: list[str]
) -> GateResult:
    verdict, by_load = verdict_of(checks), len({played.step.level for played in sides[0].played}) > 1
    baseline, candidate = (
        Contender(
            name=name,
            requests=sum(played.columns.size for played in side.played),
            curves={
                metric: _curve(side, metric, by_load=by_load, searched=all(each.search for each in sides))
                for metric in ("ttft", "e2e")
            },
            manifest=side.manifest,
        )
        for side, name in zip(sides, names, strict=True)
    )
    named = {v: [check for check in checks if check.verdict == v] for v in ("pass", "fail", "inconclusive", "skipped")}
    more = max((check.more or 0 for check in named["inconclusive"]), default=0) * (verdict == "inconclusive")
    more_requests = math.ceil((more - 1) * candidate.requests) if more else None
    if verdict == "pass":
        answer = f"The candidate passes: {len(named['pass'])} checks hold, and {len(named['skipped'])} were skipped."
    elif verdict == "fail":
        answer = f"The candidate fails on {_listed(named['fail'])}."
    else:
        answer = f"The gate cannot tell {f'on {_listed(unsure)}' if (unsure := named['inconclusive']) else 'anything'}."
        if more_requests:
            spent_s = sum(played.step.timeline.length_s for played in sides[1].played)
            answer += f" Run about {format_number(more)} times as much: {more_requests:,} more requests, "
            answer += f"or {format_duration((more - 1) * spent_s)}, on each side."
        answer += "".join(f" {check.detail}" for check in [c for c in unsure if not c.more][:1])
    simulated = any(side.manifest.simulated for side in sides)
    differing = differences([side.manifest for side in sides])
    return GateResult(
        format=max(side.search.format if side.search else FORMAT for side in sides),
        simulated=simulated,
        answer=marked(simulated, answer),
        verdict=verdict,
        slo=slo,
        checks=checks,
        more_requests=more_requests,
        curves_by="load" if by_load else "percentile",
        differences={key: {"baseline": values[0], "candidate": values[1]} for key, values in differing.items()},
        warnings=warnings,
        baseline=baseline,
        candidate=candidate,
    )


def _listed(checks: Sequence[GateCheck]) -> str:
    told = [
        check.title + (f" ({check.ratio - 1:+.0%})" if check.ratio and check.unit != "share" else "")
        for check in checks
    ]
    return ", ".join(told[:4]) + f" and {len(told) - 4} more" * (len(told) > 4)
