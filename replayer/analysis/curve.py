"""What a set of steps says: the curve, and the capacity, knee and saturation on it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from replayer.analysis.knee import find_knee
from replayer.analysis.results import Point, Step, Verdict
from replayer.analysis.samples import Samples, pooled
from replayer.analysis.summary import tidy
from replayer.core.slo import Slo

CONFIRMING_RUNS = 3
_SECTIONS = 10
_T_95 = {2: 6.314, 3: 2.920, 10: 1.833}  # one-sided Student's t, by number of sections
_SHEDDING = 0.05
_FEWEST_FOR_P99 = 50


@dataclass(frozen=True)
class Trial:
    """A step, with the samples that pooling needs."""

    step: Step
    samples: dict[str, Samples]
    # `exact`: virtual time and the whole of a fixed workload. `replay`: the same requests, but a real clock.
    repeats: str = "sample"

    @property
    def verdict(self) -> Verdict:
        """As a search reads it: a growing backlog fails, whatever the SLO."""
        step = self.step
        return "fail" if step.backlog_growing and step.verdict != "invalid" else step.verdict

    @property
    def failed_share(self) -> float:
        requests = self.step.requests
        return requests.failed / max(1, requests.ok + requests.failed)

    @property
    def sound(self) -> bool:
        return self.verdict != "invalid" and self.step.ending in ("complete", "gave_up")

    @property
    def saturated(self) -> bool:
        step = self.step
        behind = step.throughput_rps is not None and step.throughput_rps < 0.8 * step.rate_rps
        shedding = self.failed_share > _SHEDDING and step.requests.ok > 0
        return self.sound and (step.backlog_growing or shedding or (step.ending == "gave_up" and behind))


def percentile_bounds(trials: Sequence[Trial], slo: Slo) -> tuple[float, float]:
    """Approximate one-sided 95% bounds on the SLO's percentile.

    Neighbouring latencies are strongly correlated, so the spread is taken between long sections of the runs.
    """
    samples = pooled([trial.samples[slo.metric] for trial in trials])
    overall = samples.quantile(1 - slo.allowed)
    # Replays of one recording differ only from run to run. Their sections differ because the traffic does.
    sections = _SECTIONS if trials[0].repeats == "sample" else len(trials)
    if sections not in _T_95 or not 0 < overall < np.inf:
        return overall, overall
    section = (samples.place * sections).astype(int)
    values = np.array([samples.where(section == i).quantile(1 - slo.allowed) for i in range(sections)])
    # A section whose percentile is a failure is bad, but not infinitely so.
    values = np.where(np.isinf(values), 2 * max(slo.bound_s, overall), values).clip(min=overall / 1000)
    spread = np.sqrt(np.nansum(np.log(values / overall) ** 2) / (sections - 1))
    margin = np.exp(_T_95[sections] * spread / np.sqrt(sections))
    return overall / margin, overall * margin


def runs_to_confirm(trial: Trial) -> int:
    return 1 if trial.repeats == "exact" else CONFIRMING_RUNS


def could_confirm(trials: Sequence[Trial], slos: Sequence[Slo]) -> bool:
    """Whether these runs at one rate, and any still to come, can confirm it."""
    wanted = runs_to_confirm(trials[0])
    if any(trial.step.backlog_growing or trial.step.partial for trial in trials):
        return False
    for i, slo in enumerate(slos):
        checks = [trial.step.checks[i] for trial in trials]
        samples = sum(check.samples for check in checks) * max(wanted, len(trials)) // len(trials)
        if sum(check.misses for check in checks) > slo.allowed_misses(samples) or samples < slo.least_samples:
            return False
    if len(trials) < wanted:
        return True
    return all(percentile_bounds(trials, slo)[1] <= slo.bound_s + 1e-9 for slo in slos if slo.metric != "errors")


def by_rate(trials: Iterable[Trial]) -> dict[float, list[Trial]]:
    ordered = sorted((trial for trial in trials if trial.sound), key=lambda trial: trial.step.rate_rps)
    return {rate: list(group) for rate, group in groupby(ordered, lambda trial: trial.step.rate_rps)}


def confirmed_rps(trials: Sequence[Trial], slos: Sequence[Slo]) -> float | None:
    groups = by_rate(trial for trial in trials if trial.step.role == "confirm")
    return max(
        (rate for rate, runs in groups.items() if len(runs) >= runs_to_confirm(runs[0]) and could_confirm(runs, slos)),
        default=None,
    )


def clearly_failed(trials: Sequence[Trial], slos: Sequence[Slo]) -> bool:
    """Whether these runs at one rate missed an SLO by more than chance would explain."""
    if all(trial.verdict == "fail" for trial in trials) and any(t.saturated or t.repeats != "sample" for t in trials):
        return True
    for i, slo in enumerate(slos):
        if slo.metric == "errors":
            allowed = sum(trial.step.checks[i].allowed_misses for trial in trials)
            if sum(trial.step.checks[i].misses for trial in trials) > allowed + 2 * allowed**0.5:
                return True
        elif percentile_bounds(trials, slo)[0] > slo.bound_s:
            return True
    return False


def points(trials: Sequence[Trial]) -> list[Point]:
    """Scouts are too short for a p99, so they are on the curve only where they failed or have the samples."""
    enough = (
        t for t in trials if t.step.role != "scout" or t.verdict == "fail" or t.step.requests.ok >= _FEWEST_FOR_P99
    )
    return [_point(rate, runs) for rate, runs in by_rate(enough).items()]


def _point(rate_rps: float, trials: list[Trial]) -> Point:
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
        rate_rps=rate_rps,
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
    for metric in "ttft", "e2e":
        known = [point for point in curve if getattr(point, f"{metric}_p99_ms") is not None]
        values = [getattr(point, f"{metric}_p99_ms") for point in known]
        if rate := find_knee([point.rate_rps for point in known], values, [point.requests for point in known]):
            found.append((rate, metric))
    return min(found, default=None)


def saturation_rps(trials: Sequence[Trial]) -> float | None:
    """What the server completes when it has more than it can do."""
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
