"""What a set of steps says: the curve, and the capacity, knee and saturation on it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby

import numpy as np

from replayer.analysis.groups import INPUT_BUCKETS
from replayer.analysis.knee import find_knee
from replayer.analysis.results import Point, Tier, Verdict
from replayer.analysis.samples import pooled, tidy
from replayer.analysis.trial import Trial
from replayer.core.slo import Slo

CONFIRMING_RUNS = 3
_FEWEST_FOR_P99 = 50


def runs_to_confirm(trial: Trial) -> int:
    return 1 if trial.repeats == "exact" else CONFIRMING_RUNS


def could_confirm(trials: Sequence[Trial], slos: Sequence[Slo]) -> bool:
    """Whether these runs at one level, pooled with any still to come, can meet every SLO."""
    wanted = runs_to_confirm(trials[0])
    if any(trial.step.backlog_growing or trial.step.partial for trial in trials):
        return False
    for i, slo in enumerate(slos):
        checks = [trial.step.checks[i] for trial in trials]
        samples = sum(check.samples for check in checks) * max(wanted, len(trials)) // len(trials)
        if sum(check.misses for check in checks) > slo.allowed_misses(samples) or samples < slo.least_samples:
            return False
    return True


def by_level(trials: Iterable[Trial]) -> dict[float, list[Trial]]:
    ordered = sorted((trial for trial in trials if trial.sound), key=lambda trial: trial.step.level)
    return {level: list(group) for level, group in groupby(ordered, lambda trial: trial.step.level)}


def confirmed_level(trials: Sequence[Trial], slos: Sequence[Slo]) -> float | None:
    groups = by_level(trial for trial in trials if trial.step.role == "confirm")
    enough = {level: runs for level, runs in groups.items() if len(runs) >= runs_to_confirm(runs[0])}
    return max((level for level, runs in enough.items() if could_confirm(runs, slos)), default=None)


def points(trials: Sequence[Trial]) -> list[Point]:
    """Scouts are too short for a p99, so they are on the curve only where they failed or have the samples."""
    enough = (
        t for t in trials if t.step.role != "scout" or t.verdict == "fail" or t.step.requests.ok >= _FEWEST_FOR_P99
    )
    return [_point(level, runs) for level, runs in by_level(enough).items()]


def _point(level: float, trials: list[Trial]) -> Point:
    trials = [trial for trial in trials if trial.step.role != "scout"] or trials
    steps = [trial.step for trial in trials]

    def p99_ms(metric: str) -> float | None:
        if metric not in trials[0].samples:
            return mean([getattr(step, f"{metric}_ms").p99 for step in steps])
        samples = pooled([trial.samples[metric] for trial in trials])
        return tidy(samples.where(np.isfinite(samples.values)).quantile(0.99) * 1000)

    def mean(values: list[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return tidy(sum(known) / len(known)) if known else None

    return Point(
        rate_rps=mean([step.rate_rps for step in steps]) or 0.0,
        level=level,
        verdict=_pooled_verdict(trials),
        steps=[step.number for step in steps],
        requests=sum(step.requests.planned - step.requests.not_sent for step in steps),
        at_least=any(step.partial for step in steps),
        ttft_p99_ms=p99_ms("ttft"),
        itl_p99_ms=p99_ms("itl"),
        tpot_p99_ms=p99_ms("tpot"),
        e2e_p99_ms=p99_ms("e2e"),
        queue_p99_ms=p99_ms("queue"),
        throughput_rps=mean([step.throughput_rps for step in steps]),
        goodput_rps=mean([step.goodput_rps for step in steps]),
        failed_share=mean([trial.failed_share for trial in trials]) or 0.0,
        input_tokens_per_s=mean([step.tokens_per_s.input for step in steps]),
        output_tokens_per_s=mean([step.tokens_per_s.output for step in steps]),
    )


def _pooled_verdict(trials: list[Trial]) -> Verdict:
    verdicts = {trial.verdict for trial in trials}
    if len(verdicts) == 1:
        return verdicts.pop()
    if any(trial.step.backlog_growing or trial.step.partial for trial in trials):
        return "fail"
    for checks in zip(*(trial.step.checks for trial in trials), strict=True):
        if sum(c.misses for c in checks) > (1 - checks[0].percentile / 100) * sum(c.samples for c in checks) + 1e-6:
            return "fail"
    return "pass"


def knee(curve: Sequence[Point]) -> tuple[float, str] | None:
    """The lower of the knees in TTFT and in E2E, and which it is."""
    found = []
    # Beside a much longer step, a short one only adds noise.
    curve = [p for p in curve if p.verdict == "fail" or p.requests * 4 >= _most_requests(curve, p.level)]
    for metric in "ttft", "e2e":
        known = [point for point in curve if getattr(point, f"{metric}_p99_ms") is not None]
        values = [getattr(point, f"{metric}_p99_ms") for point in known]
        if level := find_knee([point.level for point in known], values, [point.requests for point in known]):
            found.append((level, metric))
    return min(found, default=None)


def _most_requests(curve: Sequence[Point], level: float) -> int:
    return max(point.requests for point in curve if 0.7 < point.level / level < 1.4)


def saturation_rps(trials: Sequence[Trial]) -> float | None:
    """What the server completes when it has more than it can do."""
    if trials[0].step.concurrency:  # a closed loop is never behind: its throughput stops rising
        curve = points(trials)
        best = max((point.throughput_rps or 0 for point in curve), default=0)
        level = any((p.throughput_rps or 0) > 0.87 * best and p.level <= curve[-1].level / 1.5 for p in curve)
        return best if level else None
    coping = [trial.step.rate_rps for trial in trials if trial.sound and trial.verdict == "pass"]
    # A step that seems saturated below one that passed met a burst, not a limit.
    over = [
        t.step for t in trials if t.saturated and t.step.throughput_rps and t.step.rate_rps > max(coping, default=0)
    ]
    # Barely past the limit, batches are not yet full; so steps that are well past it count first.
    steps = [step for step in over if step.rate_rps > 1.1 * (step.throughput_rps or 0)] or over
    if not steps:
        return None
    rates = [min(step.rate_rps, step.throughput_rps or 0) for step in steps]
    completed = np.quantile(rates, 0.5, weights=[1 + step.requests.ok for step in steps], method="inverted_cdf")
    return float(max(completed, *coping, 0))


def tiers(trials: Sequence[Trial], slos: Sequence[Slo]) -> list[Tier]:
    """For each length of prompt, the load from which more of its requests miss than the SLOs allow."""
    allowed = max((slo.allowed for slo in slos), default=0.01)
    loads: dict[str, list[tuple[float, bool]]] = defaultdict(list)
    for runs in by_level(t for t in trials if t.step.role != "scout").values():
        means = runs[0].step.lengths.mean
        tokens_per_s = runs[0].step.rate_rps * ((means.input or 0) + (means.output or 0))
        groups = [g for t in runs if "input" in t.step.breakdown for g in t.step.breakdown["input"].groups]
        for name in {group.name for group in groups}:
            own = [group for group in groups if group.name == name and group.attainment is not None]
            requests = sum(group.requests for group in own)
            misses = sum(group.requests * (1 - (group.attainment or 0)) for group in own)
            if requests >= 10:  # one miss among a few is no trend
                loads[name].append((float(f"{tokens_per_s:.4g}"), misses > max(allowed * requests, 1) + 1e-3))
    found = []
    for name in INPUT_BUCKETS.intersection(list(loads), sort=False):
        holds = max((load for load, broke in loads[name] if not broke), default=None)
        breaks = min((load for load, _ in loads[name] if load > (holds or 0)), default=None)
        found.append(Tier(input_tokens=name, holds_to_tokens_per_s=holds, breaks_at_tokens_per_s=breaks))
    return found
