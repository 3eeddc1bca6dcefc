"""From analyses to results, each with its answer in one sentence."""

from collections.abc import Sequence

from msgspec.structs import asdict, replace

from replayer.analysis.inside import against_budget
from replayer.analysis.results import RunResult, Step, Summary
from replayer.analysis.summary import ENDINGS, EXACT_SHARE
from replayer.core.slo import Slo
from replayer.core.tables import PLANNED_ENDINGS
from replayer.core.units import format_duration, format_number
from replayer.results.manifest import Manifest

FORMAT_1 = (
    "This capacity is in format 1. Unless its search was virtual or had --whole, it is the rate of a typical stretch, "
    "and can be several times that of the whole workload."
)


def marked(simulated: bool, answer: str) -> str:
    return f"Simulated: {answer[0].lower()}{answer[1:]}" if simulated else answer


def as_observed(manifest: Manifest, summaries: Sequence[Summary]) -> Manifest:
    """Only the replies show the replicas behind a router, and whether a server that took `ignore_eos` dropped it."""
    if (seen := max((len(s.routing.replicas) for s in summaries if s.routing), default=0)) > manifest.server.replicas:
        manifest = replace(manifest, server=replace(manifest.server, replicas_seen=seen))
    known = [
        (s.lengths.exact_share.output, s.requests.ok) for s in summaries if s.lengths.exact_share.output is not None
    ]
    if manifest.client and sum(share * ok for share, ok in known) < EXACT_SHARE * sum(ok for _, ok in known):
        return replace(manifest, client=replace(manifest.client, pins_output_length=False))
    return manifest


def run_result(manifest: Manifest, slos: Sequence[Slo], summary: Summary) -> RunResult:
    requests = summary.requests
    parts = [f"{requests.ok:,} of {requests.planned:,} requests succeeded"]
    if summary.concurrency:
        parts[0] += f" in a closed loop of {summary.concurrency:,}"
    if summary.offered_rps:
        parts[0] += f" at {format_number(summary.offered_rps)} requests/s"
    if summary.items_per_s:
        parts.append(f"{format_number(summary.items_per_s)} items/s")
    if summary.real_time_factor.p50:
        parts.append(f"{format_number(summary.audio_s_per_s)} seconds of audio a second")
    shown = {"TTFT": summary.ttft_ms.p99, "E2E": summary.e2e_ms.p99}
    if summary.only_kind == "realtime":
        shown = {"first text": summary.ttft_ms.p99, "final text": summary.final_ms.p99, "lag": summary.lag_ms.p99}
    for name, p99 in shown.items():
        if p99 is not None:
            parts.append(f"p99 {name} {format_duration(p99 / 1000)}")
    if (tasks := summary.tasks) and summary.task_ms.p95 is not None:
        parts.append(
            f"{tasks.ok:,} of {tasks.planned:,} tasks with a p95 of {format_duration(summary.task_ms.p95 / 1000)}"
        )
    verdict = {"pass": "passed", "fail": "failed"}.get(summary.verdict, f"is {summary.verdict}")
    answer = f"The {'partial ' if summary.partial else ''}run {verdict}: {', '.join(parts)}."
    if summary.answers and summary.answers.breakage:
        answer += f" {summary.reasons[0]}"
    if summary.routing and summary.routing.faults:
        answer += f" {summary.routing.faults[0].finding.partition('. ')[0]}."
    return RunResult(
        **asdict(summary),
        format=manifest.format,
        kind="run",
        simulated=manifest.simulated,
        answer=marked(manifest.simulated, answer),
        slo=[str(slo) for slo in slos],
        latency_budget=against_budget(summary.split, manifest.scenario.get("latency_budget")),
        manifest=as_observed(manifest, [summary]),
    )


def step_warnings(steps: Sequence[Step], what: str, *, finished: bool) -> list[str]:
    warnings = []
    if not finished:
        ending = steps[-1].ending if steps else "complete"
        why = ENDINGS["interrupted" if ending in PLANNED_ENDINGS else ending]
        warnings.append(f"This {what} is partial: {why}.")
        warnings += steps[-1].reasons[:1] if ending == "worker_lost" else []
    steps = [step for step in steps if step.role != "warm-up"]
    if spoiled := [str(step.number) for step in steps if step.verdict == "invalid" and step.ending != "worker_lost"]:
        warnings.append(
            f"The load generator fell behind in step {', '.join(spoiled)}, so do not trust its figures there."
        )
    # Steps repeat each other's warnings with other figures, so the largest sound step speaks for all.
    whole = [step for step in steps if step.verdict != "invalid" and not step.partial]
    return warnings + (max(whole, key=lambda step: step.requests.ok).warnings if whole else [])
