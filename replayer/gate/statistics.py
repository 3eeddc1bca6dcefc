"""A run's statistics, each with its bootstrap.

Neighbouring latencies are correlated, so whole sections of the run are resampled. Every run is resampled in the same
way, so for two runs of one plan, the luck of that plan cancels in their difference.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from replayer.analysis.results import Step
from replayer.analysis.samples import Columns, Samples, count_gaps
from replayer.core.metrics import TIMES
from replayer.core.slo import Slo, covered
from replayer.core.tables import Flags, Floats, Run

SECTIONS = 15
MOST_SLO_RATIO = 20.0
# How often each section is in each resample.
_RESAMPLES = np.random.default_rng(0).multinomial(SECTIONS, [1 / SECTIONS] * SECTIONS, 300).astype(np.float32)
_MOST_BINS = 400


class Bootstrap(NamedTuple):
    value: float
    resampled: Floats
    samples: int


class StepRows:
    """A step, with its measured requests."""

    def __init__(self, step: Step, run: Run) -> None:
        self.step, self.columns = step, Columns(run, run.rows["measured"].to_numpy(bool))
        self._sections = np.arange(self.columns.size) * SECTIONS // self.columns.size
        self._cache: dict[Statistic, Bootstrap | None] = {}

    def bootstrap(self, statistic: "Statistic") -> Bootstrap | None:
        if statistic not in self._cache:
            self._cache[statistic] = statistic(self)
        return self._cache[statistic]

    @cached_property
    def plan_id(self) -> str:
        """The same for runs of one plan. Where requests wait for answers, their times are the server's doing."""
        rows, planned = self.columns.rows.sort_values("request_id"), ["input_tokens", "output_tokens"]
        if not self.step.concurrency and "think_s" not in rows:
            planned.append("due_s")
        digest = hashlib.sha256(np.ascontiguousarray(rows[planned].to_numpy(float).round(5)).data)
        return f"{digest.hexdigest()} {self.step.case} {self.step.concurrency}"

    def samples(self, metric: str, kept: Flags | None = None) -> Samples:
        columns = self.columns if kept is None else self.columns.where(kept)
        return count_gaps(columns, [1.0]).samples if metric == "itl" else columns.samples(metric)

    def cut_short(self, slo: Slo, kept: Flags) -> int:
        """The tasks that the end of the run left neither within this SLO's bound nor beyond it."""
        if slo.metric != "task":
            return 0
        return int((kept & self.columns.open_ended("task") & (self.columns.measured("task") <= slo.bound_s)).sum())

    def ratio(self, above: Floats | Flags, below: Floats | Flags) -> Bootstrap | None:
        """One sum over another."""
        top, bottom = (np.bincount(self._sections, each, SECTIONS) for each in (above, below))
        if not bottom.any():
            return None
        value, totals = float(top.sum() / bottom.sum()), _RESAMPLES @ bottom
        resampled = np.where(totals > 0, _RESAMPLES @ top / totals.clip(min=1e-9), value)
        return Bootstrap(value, resampled, int(np.count_nonzero(below)))


Statistic = Callable[[StepRows], Bootstrap | None]


def _quantile(samples: Samples, share: float) -> Bootstrap | None:
    if not len(samples.values):
        return None
    weights = np.ones(len(samples.values)) if samples.weights is None else samples.weights
    # No resample's quantile lies far below the run's own, so lower values can share a bin.
    floor = samples.quantile(max(0.0, 1 - 8 * (1 - share)))
    values = np.unique(samples.values[samples.values >= floor])
    values = values[np.unique(np.linspace(0, len(values) - 1, _MOST_BINS).astype(int))]
    cells = (samples.place * SECTIONS).astype(int) * len(values) + np.searchsorted(values, samples.values)
    counts = _RESAMPLES @ np.bincount(cells, weights, SECTIONS * len(values)).reshape(SECTIONS, -1).cumsum(axis=1)
    places = (counts < (share - 1e-9) * counts[:, -1:]).sum(axis=1)
    return Bootstrap(samples.quantile(share), values[places], int(weights.sum()))


def _p99_ms(metric: str, run: StepRows) -> Bootstrap | None:
    p99_ms = getattr(run.step, f"{metric}_ms").p99
    if p99_ms is None:
        return None
    samples = run.samples(metric)
    found = _quantile(samples.where(np.isfinite(samples.values)), 0.99)
    return Bootstrap(p99_ms, 1000 * found.resampled, found.samples) if found else None


P99_MS: dict[str, Statistic] = {metric: partial(_p99_ms, metric) for metric in TIMES}


def slo_ratio(slos: Sequence[Slo], run: StepRows) -> Bootstrap | None:
    """The percentile that is nearest its bound, over that bound: 1 at the capacity."""
    ratios = []
    for slo in slos:
        kept = covered(slo, slos, run.columns.rows)
        if slo.metric == "errors":
            found, bound = run.ratio(run.columns.failed & kept, kept), slo.allowed or 0.5 / len(kept)
        else:
            found, bound = _quantile(run.samples(slo.metric, kept), 1 - slo.allowed), slo.bound_s
        if found:
            ratios.append(np.append(found.value, found.resampled) / bound)
    if not ratios:
        return None
    worst = np.max(ratios, axis=0).clip(MOST_SLO_RATIO if run.step.partial else 0.02, MOST_SLO_RATIO)
    return Bootstrap(float(worst[0]), worst[1:], run.columns.size)


def failed_share(run: StepRows) -> Bootstrap | None:
    return run.ratio(run.columns.failed, run.columns.failed | run.columns.ok)


def written_share(run: StepRows) -> Bootstrap | None:
    """The output tokens of the successes, over those planned."""
    written, planned = run.columns["completion_tokens"], run.columns["output_tokens"]
    known = run.columns.ok & ~np.isnan(written)
    return run.ratio(np.where(known, written, 0), np.where(known, planned, 0))


def hit_rate(run: StepRows) -> Bootstrap | None:
    cached, prompts = run.columns["cached_tokens"], run.columns["prompt_tokens"]
    if np.isnan(cached).all():
        rate = run.step.server.cache_hit_rate if run.step.server else None
        return None if rate is None else Bootstrap(rate, np.full(len(_RESAMPLES), rate), run.columns.size)
    known = run.columns.ok & ~np.isnan(prompts)
    return run.ratio(np.nan_to_num(cached) * known, np.where(known, prompts, 0))


def slowdown_behind_long(within_s: float, run: StepRows) -> Bootstrap | None:
    """How many times longer short requests wait if they come within that time of a long one."""
    columns, (short, long) = run.columns, _short_and_long(run.columns)
    ttft_s, due_s = columns.measured("ttft"), columns.due_s
    known = short & columns.ok & (ttft_s > 0)
    behind = np.searchsorted(due_s[long], due_s, "right") > np.searchsorted(due_s[long], due_s - within_s)
    near, far = (run.ratio(np.log(np.where(rows, ttft_s, 1)), rows) for rows in (known & behind, known & ~behind))
    if not near or not far or min(near.samples, far.samples) < 5:
        return None
    return Bootstrap(float(np.exp(near.value - far.value)), np.exp(near.resampled - far.resampled), columns.size)


def long_prompts_ttft_s(run: StepRows) -> Floats:
    return run.columns.measured("ttft")[_short_and_long(run.columns)[1] & run.columns.ok]


def _short_and_long(columns: Columns) -> tuple[Flags, Flags]:
    """The shorter half of the prompts; and those in the longest tenth that are twice as long as any of them."""
    prompts = columns["input_tokens"]
    middle, high = np.percentile(prompts, [50, 90])
    return prompts <= middle, prompts >= max(high, 2 * middle)


def refusal_ms(run: StepRows) -> float | None:
    """The p99 time to be refused, if one request in a hundred was."""
    refused = run.columns.refused() & ~np.isnan(run.columns["end_s"])
    return 1000 * float(np.percentile(run.columns.measured("e2e")[refused], 99)) if refused.mean() >= 0.01 else None
