"""From analyses to results, each with its answer in one sentence."""

from collections.abc import Sequence

from msgspec.structs import asdict

from replayer.analysis.curve import Trial, by_rate, clearly_failed, confirmed_rps, knee, points, saturation_rps
from replayer.analysis.results import CapacityResult, Finding, Manifest, Point, RunResult, Summary, Tokens, Zones
from replayer.analysis.summary import ENDINGS, tidy
from replayer.analysis.validity import REMEDY
from replayer.core.slo import Slo
from replayer.core.units import format_duration, format_number


def _labelled(manifest: Manifest, answer: str) -> str:
    return f"Simulated: {answer[0].lower()}{answer[1:]}" if manifest.simulated else answer


def run_result(manifest: Manifest, slos: Sequence[Slo], summary: Summary) -> RunResult:
    requests = summary.requests
    parts = [f"{requests.ok:,} of {requests.planned:,} requests succeeded"]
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
        answer=_labelled(manifest, answer),
        slo=[str(slo) for slo in slos],
        manifest=manifest,
    )


def capacity_result(
    manifest: Manifest, slos: Sequence[Slo], trials: Sequence[Trial], *, finished: bool
) -> CapacityResult:
    curve = points(trials)
    passed = [point.rate_rps for point in curve if point.verdict == "pass"]
    failed = [point.rate_rps for point in curve if point.verdict == "fail"]
    confirmed = {str(slo) for slo in slos} == set(manifest.slo)
    if confirmed:
        capacity = confirmed_rps(trials, slos)
    else:
        capacity = max((rate for rate in passed if failed and rate < min(failed)), default=None)
    finding = _finding(trials, capacity, passed, failed, finished=finished)

    bend = knee(curve) if passed and failed else None
    saturation = saturation_rps(trials) if passed else None
    interval = None
    if capacity is not None:
        above = {rate: runs for rate, runs in by_rate(trials).items() if rate > capacity}
        clear = (rate for rate, runs in above.items() if rate > max(passed, default=0) and clearly_failed(runs, slos))
        interval = capacity, min(clear, default=max(above, default=capacity))
    zones = _zones(curve, capacity, bend and bend[0])
    headroom = float(manifest.scenario["search"]["headroom"])
    marks = {
        "capacity": capacity,
        "knee": bend and bend[0],
        "saturation": saturation,
        "watermark": zones.stable and zones.stable[1] / (1 + headroom),
        "risk": zones.risk and zones.risk[0],
        "unstable": zones.unstable and zones.unstable[0],
    }
    return CapacityResult(
        format=manifest.format,
        kind="capacity",
        simulated=manifest.simulated,
        answer=_labelled(manifest, _answer(finding, trials, curve, interval, marks, confirmed=confirmed)),
        finding=finding,
        partial=not finished,
        confirmed=confirmed and capacity is not None,
        slo=[str(slo) for slo in slos],
        capacity_rps=capacity,
        capacity_interval_rps=interval,
        highest_pass_rps=max(passed, default=None),
        knee_rps=tidy(marks["knee"]),
        knee_metric=bend and bend[1],
        saturation_rps=tidy(saturation),
        watermark_rps=tidy(marks["watermark"]),
        headroom=headroom,
        zones=zones,
        tokens_per_s={name: _token_rates(trials, rate) for name, rate in marks.items() if rate},
        warnings=_warnings(trials, finished=finished),
        curve=curve,
        steps=[trial.step for trial in trials],
        manifest=manifest,
    )


def _finding(
    trials: Sequence[Trial], capacity: float | None, passed: list[float], failed: list[float], *, finished: bool
) -> Finding:
    if capacity is not None:
        return "found"
    if finished and failed and not passed:
        return "everything_failed"
    sound = {trial.step.rate_rps for trial in trials if trial.sound}
    if finished and any(t.verdict == "invalid" and t.step.rate_rps not in sound for t in trials):
        return "generator_limit"
    return "nothing_failed" if finished and passed and not failed else "unfinished"


def _zones(curve: Sequence[Point], capacity: float | None, knee_rps: float | None) -> Zones:
    last_pass = max((point.rate_rps for point in curve if point.verdict == "pass"), default=0.0)
    start = next(
        (p.rate_rps for p in curve if p.verdict == "fail" and p.rate_rps > max(last_pass, capacity or 0)), None
    )
    top = capacity and tidy(min(capacity, knee_rps or capacity))
    return Zones(
        stable=(0.0, top) if top else None,
        risk=(top, start) if top and start else None,
        unstable=(start, None) if start else None,
    )


def _token_rates(trials: Sequence[Trial], rate_rps: float) -> Tokens:
    steps = [trial.step for trial in trials if trial.sound]
    total = sum(step.requests.planned for step in steps)
    means = {
        side: sum(getattr(step.lengths.mean, side) * step.requests.planned for step in steps) / total
        for side in ("input", "output")
    }
    return Tokens(**{side: tidy(mean * rate_rps) for side, mean in means.items()})


def _answer(
    finding: Finding,
    trials: Sequence[Trial],
    curve: Sequence[Point],
    interval: tuple[float, float] | None,
    marks: dict[str, float | None],
    *,
    confirmed: bool,
) -> str:
    def rps(rate: float | None) -> str:
        return f"{format_number(rate)} requests/s"

    highest = max((point.rate_rps for point in curve if point.verdict == "pass"), default=None)
    if interval:
        how = "roughly" if confirmed else "unconfirmed under this SLO, and somewhere from"
        bend = f"p99 bends at {format_number(marks['knee'])}" if marks["knee"] else "p99 shows no knee"
        return (
            f"Capacity is {rps(interval[0])} ({how} {format_number(interval[0])} to {format_number(interval[1])}); "
            f"{bend}; run it at {format_number(marks['watermark'])} or less."
        )
    if finding == "nothing_failed":
        return f"Nothing failed up to {rps(highest)}, the highest load tried, so no capacity and no knee were found."
    if finding == "everything_failed":
        lowest = min((t.step for t in trials if t.verdict == "fail"), key=lambda step: step.rate_rps)
        why = " ".join(lowest.reasons[:1] or ["The backlog grew."])
        return f"No load met the SLO, down to {rps(lowest.rate_rps)}, so there is no capacity and no knee. {why}"
    so_far = f" The highest load that passed was {rps(highest)}." if highest else ""
    if finding == "generator_limit":
        return f"The generator could not keep up, so the server's capacity was not found.{so_far} {REMEDY}."
    last = trials[-1].step if trials else None
    why = f" {last.reasons[0]}" if last and last.verdict == "inconclusive" and not last.partial else ""
    return f"The search ended before a capacity was confirmed.{so_far}{why}"


def _warnings(trials: Sequence[Trial], *, finished: bool) -> list[str]:
    warnings = []
    if not finished:
        ending = trials[-1].step.ending if trials else "complete"
        why = ENDINGS["interrupted" if ending in ("complete", "gave_up") else ending]
        warnings.append(f"This search is partial: {why}.")
    if spoiled := [str(trial.step.number) for trial in trials if trial.verdict == "invalid"]:
        warnings.append(f"Left off the curve because of the generator's own lag: step {', '.join(spoiled)}.")
    # Steps repeat each other's warnings with other figures, so the largest sound step speaks for all.
    whole = [trial.step for trial in trials if trial.sound and not trial.step.partial]
    return warnings + (max(whole, key=lambda step: step.requests.ok).warnings if whole else [])
