"""From analyses to results, each with its answer in one sentence."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import asdict, replace

from replayer.analysis.curve import confirmed_level, knee, points, saturation_rps, tiers
from replayer.analysis.estimate import estimate
from replayer.analysis.inside import against_budget
from replayer.analysis.manifest import Axis, Manifest
from replayer.analysis.results import CapacityResult, Finding, Point, RunResult, Step, Summary, Tokens, Zones
from replayer.analysis.samples import tidy
from replayer.analysis.summary import ENDINGS
from replayer.analysis.trial import Trial
from replayer.analysis.validity import REMEDY
from replayer.core.slo import Slo
from replayer.core.tables import PLANNED_ENDINGS
from replayer.core.units import format_duration, format_number


def marked(simulated: bool, answer: str) -> str:
    return f"Simulated: {answer[0].lower()}{answer[1:]}" if simulated else answer


def run_result(manifest: Manifest, slos: Sequence[Slo], summary: Summary) -> RunResult:
    if manifest.server.mode == "imported":
        summary = _with_peers_remedy(summary)
    requests = summary.requests
    parts = [f"{requests.ok:,} of {requests.planned:,} requests succeeded"]
    if summary.concurrency:
        parts[0] += f" in a closed loop of {summary.concurrency:,}"
    if summary.offered_rps:
        parts[0] += f" at {format_number(summary.offered_rps)} requests/s"
    for name, p99 in ("TTFT", summary.ttft_ms.p99), ("E2E", summary.e2e_ms.p99):
        if p99 is not None:
            parts.append(f"p99 {name} {format_duration(p99 / 1000)}")
    verdict = {"pass": "passed", "fail": "failed"}.get(summary.verdict, f"is {summary.verdict}")
    answer = f"The {'partial ' if summary.partial else ''}run {verdict}: {', '.join(parts)}."
    return RunResult(
        **asdict(summary),
        format=manifest.format,
        kind="run",
        simulated=manifest.simulated,
        answer=marked(manifest.simulated, answer),
        slo=[str(slo) for slo in slos],
        latency_budget=against_budget(summary.split, manifest.scenario.get("latency_budget")),
        manifest=manifest,
    )


def _with_peers_remedy(summary: Summary) -> Summary:
    """The lag was another tool's, which our workers cannot mend."""

    def mended(text: str) -> str:
        return text.replace(REMEDY, "The lag is the other tool's: play this result's trace.jsonl with `replayer run`")

    found = summary.diagnosis
    return replace(
        summary,
        reasons=list(map(mended, summary.reasons)),
        diagnosis=found and replace(found, evidence=list(map(mended, found.evidence)), advice=mended(found.advice)),
    )


def capacity_result(
    manifest: Manifest, slos: Sequence[Slo], trials: Sequence[Trial], *, finished: bool
) -> CapacityResult:
    steps = [trial.step for trial in trials]
    warm_up_s = sum(step.timeline.length_s for step in steps if step.role == "warm-up")
    trials = [trial for trial in trials if trial.step.role != "warm-up"]
    curve, axis = points(trials), manifest.axis
    passed = [point.level for point in curve if point.verdict == "pass"]
    failed = [point.level for point in curve if point.verdict == "fail"]
    confirmed = {str(slo) for slo in slos} == set(manifest.slo)
    if confirmed:
        capacity = confirmed_level(trials, slos)
    else:
        capacity = max((level for level in passed if failed and level < min(failed)), default=None)
    finding = _finding(trials, capacity, passed, failed, finished=finished)

    def rps(level: float | None) -> float | None:
        return tidy(
            level
            if axis.is_rate or not level
            else float(np.interp(level, [p.level for p in curve], [p.rate_rps for p in curve]))
        )

    bend = knee(curve) if passed and failed else None
    saturation = saturation_rps(trials) if passed and axis.name in ("time", "amplify", "concurrency") else None
    if bend and saturation and axis.is_rate:  # past it p99 has no bound, however little short steps showed
        bend = min(bend[0], saturation), bend[1]
    interval = None if capacity is None else _interval(trials, slos, capacity, failed)
    warnings = step_warnings(steps, "search", finished=finished)
    if interval and capacity and (blind := _unseen_overload(trials, slos, capacity)) > 0.01:
        interval = float(f"{interval[0] / (1 + blind):.4g}"), interval[1]
        told = f"Steps this short can miss an overload of {blind:.0%}, which the interval allows for."
        warnings += [f"{told} Raise --budget or --step-duration."] * (blind > 0.03)
    zones = _zones(curve, capacity, bend and bend[0])
    headroom = float(manifest.scenario["search"]["headroom"])
    levels = {
        "capacity": capacity,
        "knee": tidy(bend and bend[0]),
        "saturation": tidy(saturation) if axis.is_rate else None,
        "watermark": tidy(zones.stable and zones.stable[1] / (1 + headroom)),
    }
    marks = {name: rps(level) for name, level in levels.items()} | {"saturation": tidy(saturation)}
    marks |= {"risk": rps(zones.risk and zones.risk[0]), "unstable": rps(zones.unstable and zones.unstable[0])}
    broken = _first_failure(trials, capacity or max(passed, default=0))
    return CapacityResult(
        format=manifest.format,
        kind="capacity",
        simulated=manifest.simulated,
        answer=marked(manifest.simulated, _answer(finding, trials, axis, interval, levels, marks, confirmed=confirmed)),
        finding=finding,
        partial=not finished,
        confirmed=confirmed and capacity is not None,
        slo=[str(slo) for slo in slos],
        capacity_rps=marks["capacity"],
        capacity_interval_rps=interval and (rps(interval[0]) or 0, rps(interval[1]) or 0),
        highest_pass_rps=rps(max(passed, default=None)),
        knee_rps=marks["knee"],
        knee_metric=bend and bend[1],
        saturation_rps=marks["saturation"],
        watermark_rps=marks["watermark"],
        headroom=headroom,
        axis=axis,
        levels=levels,
        capacity_interval=interval,
        zones=zones,
        tokens_per_s={name: _token_rates(trials, rate, levels.get(name)) for name, rate in marks.items() if rate},
        diagnosis=broken.diagnosis if broken else None,
        diagnosed_step=broken.number if broken else None,
        latency_budget=against_budget(broken.split, manifest.scenario.get("latency_budget")) if broken else [],
        tiers=tiers(trials, slos),
        warm_up_s=tidy(warm_up_s or None),
        warnings=warnings,
        curve=curve,
        steps=steps,
        manifest=manifest,
    )


def _first_failure(trials: Sequence[Trial], above: float) -> Step | None:
    """The lowest step that failed beyond that level; of those within a tenth of it, the one with the most to show."""
    steps = [t.step for t in trials if t.whole and t.step.diagnosis and t.step.level > above]
    steps = [step for step in steps if step.verdict != "invalid"] or steps
    near = [step for step in steps if step.level <= 1.1 * min(each.level for each in steps)]
    return max(near, key=lambda step: sum(check.misses for check in step.checks), default=None)


def _interval(
    trials: Sequence[Trial], slos: Sequence[Slo], capacity: float, failed: list[float]
) -> tuple[float, float]:
    limit = None if trials[-1].repeats == "exact" else estimate(trials, slos)
    if limit is None:
        return capacity, min((level for level in failed if level > capacity), default=capacity)
    low, high = (float(f"{limit.quantile(share):.4g}") for share in (0.02, 0.98))
    return min(low, capacity), max(high, capacity)


def _unseen_overload(trials: Sequence[Trial], slos: Sequence[Slo], capacity: float) -> float:
    """The overload that neither the SLO nor the backlog would have shown, beyond what ordinary steps can miss."""
    step = next(trial.step for trial in trials if trial.step.level == capacity and trial.sound)
    if step.concurrency or trials[-1].repeats == "exact":
        return 0.0
    bound_s = min((slo.bound_s for slo in slos if slo.metric in ("ttft", "e2e", "queue")), default=np.inf)
    return float(min(bound_s / step.duration_s, 4 / 3 / np.sqrt(step.requests.planned)) - 0.04)


def _finding(
    trials: Sequence[Trial], capacity: float | None, passed: list[float], failed: list[float], *, finished: bool
) -> Finding:
    if capacity is not None:
        return "found"
    if finished and failed and not passed:
        return "everything_failed"
    sound = {trial.step.level for trial in trials if trial.sound}
    if finished and any(t.verdict == "invalid" and t.step.level not in sound for t in trials):
        return "generator_limit"
    return "nothing_failed" if finished and passed and not failed else "unfinished"


def _zones(curve: Sequence[Point], capacity: float | None, bend: float | None) -> Zones:
    last_pass = max((point.level for point in curve if point.verdict == "pass"), default=0.0)
    start = next((p.level for p in curve if p.verdict == "fail" and p.level > max(last_pass, capacity or 0)), None)
    top = capacity and tidy(min(capacity, bend or capacity))
    return Zones(
        stable=(0.0, top) if top else None,
        risk=(top, start) if top and start else None,
        unstable=(start, None) if start else None,
    )


def _token_rates(trials: Sequence[Trial], rate_rps: float, level: float | None) -> Tokens:
    steps = [trial.step for trial in trials if trial.sound]
    if level and any(step.level != step.rate_rps for step in steps):  # the mix changes along such an axis
        steps = [min(steps, key=lambda step: abs(step.level - level))]
    total = sum(step.requests.planned for step in steps)
    means = {
        side: sum(getattr(step.lengths.mean, side) * step.requests.planned for step in steps) / total
        for side in ("input", "output")
    }
    return Tokens(**{side: tidy(mean * rate_rps) for side, mean in means.items()})


def _answer(
    finding: Finding,
    trials: Sequence[Trial],
    axis: Axis,
    interval: tuple[float, float] | None,
    levels: dict[str, float | None],
    marks: dict[str, float | None],
    *,
    confirmed: bool,
) -> str:
    def told(level: float | None) -> str:
        return f"{format_number(level)} {axis.unit}"

    highest = max((point.level for point in points(trials) if point.verdict == "pass"), default=None)
    if interval:
        how = "roughly" if confirmed else "unconfirmed under this SLO, and somewhere from"
        bend = f"p99 bends at {format_number(levels['knee'])}" if levels["knee"] else "p99 shows no knee"
        total = "" if axis.is_rate else f", at {format_number(marks['capacity'])} requests/s in all"
        return (
            f"Capacity is {told(levels['capacity'])} ({how} {' to '.join(map(format_number, interval))}){total}; "
            f"{bend}; run it at {format_number(levels['watermark'])} or less."
        )
    if finding == "nothing_failed":
        return f"Nothing failed up to {told(highest)}, the highest load tried, so no capacity and no knee were found."
    if finding == "everything_failed":
        lowest = min((t.step for t in trials if t.verdict == "fail"), key=lambda step: step.level)
        why = " ".join(lowest.reasons[:1] or ["The backlog grew."])
        return f"No load met the SLO, down to {told(lowest.level)}, so there is no capacity and no knee. {why}"
    so_far = f" The highest load that passed was {told(highest)}." if highest else ""
    if finding == "generator_limit":
        return f"The generator could not keep up, so the server's capacity was not found.{so_far} {REMEDY}."
    last = trials[-1].step if trials else None
    why = f" {last.reasons[0]}" if last and last.verdict == "inconclusive" and not last.partial else ""
    return f"The search ended before a capacity was confirmed.{so_far}{why}"


def step_warnings(steps: Sequence[Step], what: str, *, finished: bool) -> list[str]:
    warnings = []
    if not finished:
        ending = steps[-1].ending if steps else "complete"
        why = ENDINGS["interrupted" if ending in PLANNED_ENDINGS else ending]
        warnings.append(f"This {what} is partial: {why}.")
        warnings += steps[-1].reasons[:1] if ending == "worker_lost" else []
    steps = [step for step in steps if step.role != "warm-up"]
    if spoiled := [str(step.number) for step in steps if step.verdict == "invalid" and step.ending != "worker_lost"]:
        warnings.append(f"Not to be trusted, because of the generator's own lag: step {', '.join(spoiled)}.")
    # Steps repeat each other's warnings with other figures, so the largest sound step speaks for all.
    whole = [step for step in steps if step.verdict != "invalid" and not step.partial]
    return warnings + (max(whole, key=lambda step: step.requests.ok).warnings if whole else [])
