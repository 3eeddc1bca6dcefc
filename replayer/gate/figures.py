"""A run's figures, each with its bootstrap.

Neighbouring latencies are correlated, so whole sections of the run are drawn. Every run gets the same draws, so for two
that played one plan, the luck of that plan cancels in their difference.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from replayer.analysis.results import Step
from replayer.analysis.samples import Columns, Samples, count_gaps
from replayer.core.slo import Slo, covered
from replayer.core.tables import Flags, Floats, Run

SECTIONS = 15
HOPELESS = 20.0  # times the bound
_DRAWS = np.random.default_rng(0).multinomial(SECTIONS, [1 / SECTIONS] * SECTIONS, 300).astype(np.float32)
_MOST_BINS = 400


class Drawn(NamedTuple):
    value: float
    draws: Floats
    samples: int


class Played:
    """A step, with its rows."""

    def __init__(self, step: Step, run: Run) -> None:
        self.step, self.columns = step, Columns(run, run.rows["measured"].to_numpy(bool))
        self.sections = np.arange(self.columns.size) * SECTIONS // self.columns.size
        self._figures: dict[Figure, Drawn | None] = {}

    def __call__(self, figure: "Figure") -> Drawn | None:
        if figure not in self._figures:
            self._figures[figure] = figure(self)
        return self._figures[figure]

    @cached_property
    def plan_id(self) -> str:
        """The same for runs of one plan. Where requests wait for answers, their times are the server's doing."""
        rows = self.columns.rows.sort_values("request_id")
        timed = not self.step.concurrency and "think_s" not in rows
        kept = rows[["input_tokens", "output_tokens", *["due_s"] * timed]].to_numpy(float).round(5)
        return (
            hashlib.sha256(np.ascontiguousarray(kept).data).hexdigest() + f" {self.step.case} {self.step.concurrency}"
        )

    def samples(self, metric: str, kept: Flags | None = None) -> Samples:
        columns = self.columns if kept is None else self.columns.where(kept)
        return count_gaps(columns, [1.0]).samples if metric == "itl" else columns.samples(metric)

    def share(self, above: Floats | Flags, below: Floats | Flags) -> Drawn | None:
        """One sum over another."""
        top, bottom = (np.bincount(self.sections, each, SECTIONS) for each in (above, below))
        if not bottom.any():
            return None
        value, totals = float(top.sum() / bottom.sum()), _DRAWS @ bottom
        return Drawn(
            value, np.where(totals > 0, _DRAWS @ top / totals.clip(min=1e-9), value), int(np.count_nonzero(below))
        )


Figure = Callable[[Played], Drawn | None]


def _quantile(samples: Samples, share: float) -> Drawn | None:
    if not len(samples.values):
        return None
    weights = np.ones(len(samples.values)) if samples.weights is None else samples.weights
    # No draw's quantile lies far below the run's own, so lower values can share a bin.
    floor = samples.quantile(max(0.0, 1 - 8 * (1 - share)))
    values = np.unique(samples.values[samples.values >= floor])
    values = values[np.unique(np.linspace(0, len(values) - 1, _MOST_BINS).astype(int))]
    cells = (samples.place * SECTIONS).astype(int) * len(values) + np.searchsorted(values, samples.values)
    counts = _DRAWS @ np.bincount(cells, weights, SECTIONS * len(values)).reshape(SECTIONS, -1).cumsum(axis=1)
    places = (counts < (share - 1e-9) * counts[:, -1:]).sum(axis=1)
    return Drawn(samples.quantile(share), values[places], int(weights.sum()))


def _p99_ms(metric: str) -> Figure:
    def figure(played: Played) -> Drawn | None:
        p99_ms = getattr(played.step, f"{metric}_ms").p99
        if p99_ms is None:
            return None
        samples = played.samples(metric)
        drawn = _quantile(samples.where(np.isfinite(samples.values)), 0.99)
        return Drawn(p99_ms, 1000 * drawn.draws, drawn.samples) if drawn else None

    return figure


P99_MS = {metric: _p99_ms(metric) for metric in ("ttft", "itl", "tpot", "e2e", "queue")}


def strain(slos: Sequence[Slo]) -> Figure:
    """The percentile that is nearest its bound, over that bound: 1 at the capacity."""

    def figure(played: Played) -> Drawn | None:
        found = []
        for slo in slos:
            kept = covered(slo, slos, played.columns.rows)
            if slo.metric == "errors":
                drawn, unit = played.share(played.columns.failed & kept, kept), slo.allowed or 0.5 / len(kept)
            else:
                drawn, unit = _quantile(played.samples(slo.metric, kept), 1 - slo.allowed), slo.bound_s
            found += [np.append(drawn.value, drawn.draws) / unit] if drawn else []
        if not found:
            return None
        worst = np.max(found, axis=0).clip(HOPELESS if played.step.partial else 0.02, HOPELESS)
        return Drawn(float(worst[0]), worst[1:], played.columns.size)

    return figure


def failed_share(played: Played) -> Drawn | None:
    return played.share(played.columns.failed, played.columns.failed | played.columns.ok)


def written_share(played: Played) -> Drawn | None:
    """The output tokens of the successes, over those planned."""
    columns = played.columns
    told = columns.ok & ~np.isnan(columns["completion_tokens"])
    return played.share(np.where(told, columns["completion_tokens"], 0), np.where(told, columns["output_tokens"], 0))


def hit_rate(played: Played) -> Drawn | None:
    columns, server = played.columns, played.step.server
    if np.isnan(columns["cached_tokens"]).all():
        rate = server.cache_hit_rate if server else None
        return None if rate is None else Drawn(rate, np.full(len(_DRAWS), rate), columns.size)
    told = columns.ok & ~np.isnan(columns["prompt_tokens"])
    return played.share(np.nan_to_num(columns["cached_tokens"]) * told, np.where(told, columns["prompt_tokens"], 0))


def squeeze(reach_s: float) -> Figure:
    """How many times longer short requests wait if they come within that time of a long one."""

    def figure(played: Played) -> Drawn | None:
        columns = played.columns
        short, long = lengths(columns)
        waits_s = columns.measured("ttft")
        known = short & columns.ok & (waits_s > 0)
        due_s = columns.due_s
        behind = np.searchsorted(due_s[long], due_s, "right") > np.searchsorted(due_s[long], due_s - reach_s)
        near, far = (
            played.share(np.log(np.where(rows, waits_s, 1)), rows) for rows in (known & behind, known & ~behind)
        )
        if not near or not far or min(near.samples, far.samples) < 5:
            return None
        return Drawn(float(np.exp(near.value - far.value)), np.exp(near.draws - far.draws), columns.size)

    return figure


def lengths(columns: Columns) -> tuple[Flags, Flags]:
    """The shorter half of the prompts; and those in the longest tenth that are twice as long as any of them."""
    prompts = columns["input_tokens"]
    middle, high = np.percentile(prompts, [50, 90])
    return prompts <= middle, prompts >= max(high, 2 * middle)


def refusal_ms(played: Played) -> float | None:
    """The p99 time to be turned away, if one request in a hundred was."""
    columns = played.columns
    turned = columns.refused() & ~np.isnan(columns["end_s"])
    return 1000 * float(np.percentile(columns.measured("e2e")[turned], 99)) if turned.mean() >= 0.01 else None
