"""Points of a curve from whole steps, and readings between the points of any curve."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import TypeVar

import numpy as np

from replayer.analysis.results import CurvePoint, Point, Speculation, Verdict
from replayer.analysis.samples import pooled, tidy
from replayer.analysis.trial import Trial
from replayer.core.metrics import TIMES
from replayer.core.slo import Slo

FEWEST_FOR_P99 = 100
PERCENTILES = (1, 25, 50, 75, 90, 95, 98, 99, 99.5, 99.9, 100)

P = TypeVar("P", bound=Point | CurvePoint)


def value_at(curve: Sequence[P], level: float, figure: Callable[[P], float | None]) -> float | None:
    """Straight between points on logarithmic scales, and level beyond the ends."""
    known = [(point.level, value) for point in curve if (value := figure(point))]
    if not known:
        return None
    return float(f"{math.exp(np.interp(math.log(level), *np.log(known).T)):.9g}")


def percentile_ms(point: CurvePoint, slo: Slo) -> float | None:
    """Infinite where the percentile falls among failures; None if the curve does not have it."""
    if str(slo) in point.slo_ms:
        return point.slo_ms[str(slo)] or math.inf
    if slo.scope or slo.metric not in point.percentiles_ms:
        return None
    logs = np.log([1e12 if ms is None else max(ms, 1e-3) for ms in point.percentiles_ms[slo.metric]])
    return math.exp(np.interp(-math.log(slo.allowed + 1e-4), -np.log(1.0001 - np.array(PERCENTILES) / 100), logs))


def limit_on(curve: Sequence[CurvePoint], slos: Sequence[Slo], factor: float = 1) -> tuple[float, Slo] | None:
    """The level at which the first SLO fails, with each latency bound multiplied by `factor`; and that SLO.

    It is zero or infinite beyond the curve's ends. None if the curve does not have every SLO's figure.
    """
    limits = []
    for slo in slos:
        if slo.metric == "errors" and not slo.scope:
            ratios = [(point.failed_share + 1e-9) / (slo.allowed + 2e-9) for point in curve]
        else:
            values_ms = [percentile_ms(point, slo) for point in curve]
            ratios = [ms / (1000 * factor * slo.bound_s) for ms in values_ms if ms is not None]
        if not curve or len(ratios) < len(curve):
            return None
        logs = np.maximum.accumulate(np.log(ratios).clip(-5, 5)) + 1e-9 * np.arange(len(curve))
        place = np.interp(0, logs, np.log([point.level for point in curve]), left=-math.inf, right=math.inf)
        limits.append((math.exp(place), slo))
    return min(limits, key=lambda each: each[0], default=None)


def by_level(trials: Iterable[Trial]) -> dict[float, list[Trial]]:
    ordered = sorted((trial for trial in trials if trial.sound), key=lambda trial: trial.step.level)
    return {level: list(group) for level, group in groupby(ordered, lambda trial: trial.step.level)}


def step_points(trials: Sequence[Trial]) -> list[Point]:
    return [_point(level, runs) for level, runs in by_level(trials).items()]


def _point(level: float, trials: list[Trial]) -> Point:
    steps = [trial.step for trial in trials]

    def p99_ms(metric: str) -> float | None:
        if sum(step.requests.ok for step in steps) < FEWEST_FOR_P99:
            return None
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
        **{f"{metric}_p99_ms": p99_ms(metric) for metric in TIMES},
        throughput_rps=mean([step.throughput_rps for step in steps]),
        goodput_rps=mean([step.goodput_rps for step in steps]),
        failed_share=mean([trial.failed_share for trial in trials]) or 0.0,
        input_tokens_per_s=mean([step.tokens_per_s.input for step in steps]),
        output_tokens_per_s=mean([step.tokens_per_s.output for step in steps]),
        speculation=Speculation(
            acceptance_rate=mean([step.speculation.acceptance_rate for step in steps]),
            tokens_per_step=mean([step.speculation.tokens_per_step for step in steps]),
        ),
    )


def _pooled_verdict(trials: list[Trial]) -> Verdict:
    verdicts = {trial.verdict for trial in trials}
    if len(verdicts) == 1:
        return verdicts.pop()
    if any(trial.step.backlog_growing or trial.step.ending == "gave_up" for trial in trials):
        return "fail"
    for checks in zip(*(trial.step.checks for trial in trials), strict=True):
        if sum(c.misses for c in checks) > (1 - checks[0].percentile / 100) * sum(c.samples for c in checks) + 1e-6:
            return "fail"
    return "pass"
