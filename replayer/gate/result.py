"""The checks, to a verdict and an answer."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from msgspec import field

from replayer.analysis.conclude import marked
from replayer.compare.comparable import differences
from replayer.core.records import FORMAT, Origin, Record, Result
from replayer.core.units import format_duration, format_number
from replayer.gate.checks import ServerRuns
from replayer.gate.verdicts import GateCheck, GateVerdict, verdict_of
from replayer.results.manifest import Manifest

ROLES = ("baseline", "candidate")
_UNSTEADY_CASES = ("baseline", "spike", "long-tail", "mixed")
_PERCENTILES = (1, 10, 25, 50, 75, 90, 95, 99)
_MOST_NAMED = 4


class GatedServer(Record, frozen=True, kw_only=True):
    name: str
    requests: int
    # By metric: the p99 in ms at each load or, for a single load, the latency at each percentile.
    curves: dict[str, list[tuple[float, float]]]
    manifest: Manifest


class GateResult(Result, frozen=True, kw_only=True):
    described_by = "gate.page:describe_gate"

    format: int = FORMAT
    kind: Literal["gate"] = "gate"
    simulated: bool
    answer: str
    verdict: GateVerdict
    slo: list[str]
    checks: list[GateCheck]
    more_requests: int | None  # for each server, to decide what is inconclusive
    curves_by: Literal["load", "percentile"]
    differences: dict[str, dict[str, str]]
    warnings: list[str]
    baseline: GatedServer
    candidate: GatedServer
    manifest: Origin = field(default_factory=Origin)


def gate_result(
    servers: Sequence[ServerRuns], names: Sequence[str], checks: list[GateCheck], slo: list[str], warnings: list[str]
) -> GateResult:
    verdict, by_load = verdict_of(checks), len({run.step.level for run in servers[0].runs}) > 1
    searched, simulated = all(each.search for each in servers), any(each.manifest.simulated for each in servers)
    baseline, candidate = (
        GatedServer(
            name=name,
            requests=server.requests,
            curves={
                metric: _curve(server, metric, by_load=by_load, searched=searched) for metric in servers[0].charted
            },
            manifest=server.manifest,
        )
        for server, name in zip(servers, names, strict=True)
    )
    answer, more_requests = _answer(checks, servers[1])
    return GateResult(
        format=max(each.search.format if each.search else FORMAT for each in servers),
        simulated=simulated,
        answer=marked(simulated, answer),
        verdict=verdict,
        slo=slo,
        checks=checks,
        more_requests=more_requests,
        curves_by="load" if by_load else "percentile",
        differences=differences(dict(zip(ROLES, (each.manifest for each in servers), strict=True))),
        warnings=warnings,
        baseline=baseline,
        candidate=candidate,
    )


def _curve(server: ServerRuns, metric: str, *, by_load: bool, searched: bool) -> list[tuple[float, float]]:
    if searched and server.search and (curve := server.search.estimated_curve):
        return [(point.level, point.p99_ms[metric]) for point in curve if metric in point.p99_ms]
    by_level: dict[float, list[np.ndarray]] = {}
    for run in server.runs:
        if not (by_load and run.step.case in _UNSTEADY_CASES):
            seconds = run.columns.measured(metric)[run.columns.ok]
            by_level.setdefault(run.step.level if by_load else 0, []).append(seconds[~np.isnan(seconds)])
    return [
        (level if by_load else percentile, round(1000 * float(np.percentile(seconds, percentile)), 3))
        for level, parts in sorted(by_level.items())
        if len(seconds := np.concatenate(parts))
        for percentile in ((99,) if by_load else _PERCENTILES)
    ]


def _answer(checks: Sequence[GateCheck], candidate: ServerRuns) -> tuple[str, int | None]:
    """With how many more requests would decide it."""
    passed, failed, unsure, skipped = (
        [check for check in checks if check.verdict == verdict]
        for verdict in ("pass", "fail", "inconclusive", "skipped")
    )
    if failed:
        why = "".join(f" {check.detail}" for check in failed if check.name == "answers")
        return f"The candidate fails on {_listed(failed)}.{why}", None
    if passed and not unsure:
        made = f"all {len(passed)} checks that were" if len(passed) > 1 else "the one check that was"
        return f"The candidate passes {made} made{f' ({len(skipped)} skipped)' if skipped else ''}.", None
    if not unsure:
        return "The gate cannot tell whether the candidate is worse, because every check was skipped.", None
    sentences, more_requests = [f"The gate cannot tell whether the candidate passes on {_listed(unsure)}."], None
    if more := max(check.more or 0 for check in unsure):
        more_requests = math.ceil((more - 1) * candidate.requests)
        more_s = (more - 1) * sum(run.step.timeline.length_s for run in candidate.runs)
        sentences.append(
            f"To decide, run about {format_number(more)} times as much: {more_requests:,} more requests, "
            f"or {format_duration(more_s)}, on each server."
        )
    sentences += [f"{check.title}: {check.detail}" for check in unsure if not check.more][:1]
    return " ".join(sentences), more_requests


def _listed(checks: Sequence[GateCheck]) -> str:
    names = [
        f"{check.title} ({check.ratio - 1:+.0%})" if check.ratio and check.unit != "share" else check.title
        for check in checks[:_MOST_NAMED]
    ]
    if len(checks) > _MOST_NAMED:
        names.append(f"{len(checks) - _MOST_NAMED} more")
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
