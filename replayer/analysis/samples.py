"""Each metric's values in a run, as the design defines them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from replayer.analysis.results import Distribution
from replayer.analysis.tasks import Tasks
from replayer.core.latency import latency_s, tokens_after_first
from replayer.core.metrics import LIVE
from replayer.core.outcome import Outcome
from replayer.core.tables import Flags, Floats, Ints, Run

PERCENTILES = (50, 90, 95, 99)
_SLICES = 30
_CACHED_ROWS = 200_000  # beyond this, keeping columns costs more memory than it saves time

# A float32's exponent and first ten bits make buckets 0.1% wide, as an HdrHistogram's are at three digits.
_DROPPED_BITS = 13
_FIRST_BUCKET = 127 << 10
_BUCKETS = 33 << 10
_BUCKET_S = ((np.arange(_BUCKETS, dtype=np.uint32) + _FIRST_BUCKET) << _DROPPED_BITS).view(np.float32).astype(
    float
) / 1e6


@dataclass(frozen=True)
class Samples:
    """Seconds, with failures as infinity. `place` runs from 0 to 1 over the run, in order of arrival."""

    values: Floats
    place: Floats
    weights: Ints | Floats | None = None

    def quantile(self, share: float) -> float:
        """The lowest value that at least `share` of the samples are within; NaN if there are none."""
        if not len(self.values):
            return np.nan
        return float(np.quantile(self.values, max(0.0, share - 1e-12), method="inverted_cdf", weights=self.weights))

    def where(self, kept: Flags) -> "Samples":
        return Samples(self.values[kept], self.place[kept], None if self.weights is None else self.weights[kept])


def pooled(runs: Sequence[Samples]) -> Samples:
    weights = [run.weights for run in runs if run.weights is not None]
    return Samples(
        np.concatenate([run.values for run in runs]),
        np.concatenate([(run.place + i) / len(runs) for i, run in enumerate(runs)]),
        np.concatenate(weights, dtype=float) if weights else None,
    )


def tidy(value: float | None) -> float | None:
    """A plain float, without the digits that are only rounding."""
    return None if value is None or not np.isfinite(value) else float(f"{value:.9g}")


def floats(rows: pd.DataFrame, name: str) -> Floats:
    return rows[name].to_numpy(float, na_value=np.nan)


class Columns:
    """Some of a run's rows, as arrays."""

    def __init__(self, run: Run, chosen: Flags) -> None:
        self.run = run
        rows = run.rows if chosen.all() else run.rows[chosen]
        # Turns of sessions are due when the server lets them be, which need not be in the plan's order.
        self.rows = rows = rows if rows["due_s"].is_monotonic_increasing else rows.sort_values("due_s", kind="stable")
        self.size = len(rows)
        self._cached: dict[str, Floats] = {}
        kinds = Outcome.OK, Outcome.CANCELLED, Outcome.UNFINISHED, Outcome.NOT_SENT
        self.ok, self.cancelled, self.unfinished, self.not_sent = map(self.ended_as, kinds)
        self.failed = ~(self.ok | self.cancelled | self.unfinished | self.not_sent)
        # Of a lost worker's undelivered rows, nothing is known.
        self.played = ~self.not_sent & ~(self.unfinished & np.isnan(self["end_s"]))
        self.stream: Flags = rows["stream"].to_numpy(bool)
        self.due_s = self["due_s"]

    def __getitem__(self, name: str) -> Floats:
        """NaN throughout for a column that the run does not have."""
        if name not in self._cached:
            values = floats(self.rows, name) if name in self.rows else np.full(self.size, np.nan)
            if self.size > _CACHED_ROWS:
                return values
            self._cached[name] = values
        return self._cached[name]

    def ended_as(self, outcome: Outcome) -> Flags:
        outcomes = self.rows["outcome"].array
        assert isinstance(outcomes, pd.Categorical)
        known = outcomes.categories.tolist()
        return np.asarray(outcomes.codes == (known.index(outcome.value) if outcome.value in known else -2))

    def refused(self) -> Flags:
        """The requests that the server turned away as too many."""
        errors = self.rows["error"].astype("string")
        overloaded = errors.str.contains("overloaded|queue is full", case=False, na=False).to_numpy(bool)
        return self.failed & (self.ended_as(Outcome.REJECTED) | np.isin(self["status"], (429, 503)) | overloaded)

    def where(self, kept: Flags) -> "Columns":
        if kept.all():
            return self
        chosen = np.zeros(len(self.run.rows), bool)
        chosen[self.rows["request_id"].to_numpy()[kept]] = True
        return Columns(self.run, chosen)

    def since_due(self, name: str) -> Floats:
        return self[name] - self.due_s

    @property
    def tokens_after_first(self) -> Floats:
        return tokens_after_first(self.__getitem__)

    @property
    def mean_gap_s(self) -> Floats:
        """Between chunks. It is above TPOT where a chunk holds several tokens, as under speculative decoding."""
        return (self["end_s"] - self["first_token_s"]) / np.where(self["chunks"] > 1, self["chunks"] - 1, np.nan)

    @cached_property
    def tasks(self) -> Tasks | None:
        return Tasks(self.run.rows) if "think_s" in self.rows else None

    def of_task(self, values: Callable[[Tasks], Floats | Flags], *, every_call: bool = False) -> Floats:
        """Each task's value, at its first call or at every one. NaN elsewhere."""
        if not (tasks := self.tasks):
            return np.full(self.size, np.nan)
        ids = self.rows["request_id"].to_numpy()
        places = tasks.of_request[ids]
        found = np.append(values(tasks), np.nan)[places]
        return found if every_call else np.where(np.append(tasks.first, -1)[places] == ids, found, np.nan)

    def of_kind(self, kind: str) -> Flags:
        """Text generation has the empty one."""
        return (self.rows["kind"] == kind).to_numpy() if "kind" in self.rows else np.full(self.size, not kind)

    def succeeded(self, metric: str) -> Flags:
        return self.of_task(lambda tasks: tasks.ok) == 1 if metric == "task" else self.ok

    def open_ended(self, metric: str) -> Flags:
        """Those whose figure the end of the run cut short, or kept from being measured."""
        return (
            self.of_task(lambda tasks: tasks.unfinished) == 1 if metric == "task" else self.not_sent | self.unfinished
        )

    def would_give(self, metric: str) -> Flags:
        """The requests that have this figure if they succeed. Only their failures are among its samples."""
        if metric == "task":
            return ~np.isnan(self.of_task(lambda tasks: tasks.ok))
        if metric in LIVE:
            return self.of_kind("realtime")
        kept = self.stream if metric in ("ttft", "tpot", "itl") else np.ones(self.size, bool)
        if metric in ("tpot", "itl"):
            kept = kept & (self["output_tokens"] > 1)
        return kept if metric in ("ttft", "errors") else kept & ~(self["cancel_tokens"] > 0)

    def measured(self, metric: str) -> Floats:
        """Seconds for each request, whatever its outcome. NaN where there is no such figure."""
        if metric == "task":
            return self.of_task(lambda tasks: tasks.time_s)
        if metric in LIVE:
            seconds = self["lag_s"] if metric == "lag" else self.since_due("end_s") - self["audio_s"]
            return np.where(self.of_kind("realtime"), seconds.clip(min=0), np.nan)
        return self["queue_s"] if metric == "queue" else latency_s(metric, self.__getitem__)

    def judged(self, metric: str) -> Floats:
        """As an SLO sees them: a failure is infinite, and an unfinished request counts for what it has waited."""
        if metric == "errors":
            return np.where(self.failed, np.inf, 0.0)
        if metric == "task":
            return self.of_task(lambda tasks: np.where(tasks.failed, np.inf, tasks.time_s))
        values = self.measured(metric)
        if metric == "ttft":  # with no visible token, the end is all that the user saw
            values = np.where(self.stream & np.isnan(values), self.since_due("end_s"), values)
        else:
            values = np.where(self.cancelled, np.nan, values)
        return np.where(self.failed, np.where(self.would_give(metric), np.inf, np.nan), values)

    def samples(self, metric: str) -> Samples:
        values = self.judged(metric)
        return Samples(values, np.arange(self.size) / self.size).where(~np.isnan(values))


def distribution(seconds: Floats) -> Distribution:
    ms = seconds[~np.isnan(seconds)] * 1000
    if not len(ms):
        return Distribution()
    return _distribution(np.percentile(ms, PERCENTILES).tolist(), ms.mean(), ms.max())


def _distribution(percentiles_ms: list[float], mean_ms: float, max_ms: float) -> Distribution:
    figures = {f"p{p}": value for p, value in zip(PERCENTILES, percentiles_ms, strict=True)}
    return Distribution(**{k: round(float(v), 4) for k, v in (figures | {"mean": mean_ms, "max": max_ms}).items()})


@dataclass(frozen=True)
class GapCounts:
    distribution: Distribution
    samples: Samples
    gaps: Ints  # for each request; a failed one is charged all those it should have had
    over: dict[float, Ints]  # of those, how many passed each bound


def count_gaps(columns: Columns, bounds_s: Sequence[float]) -> GapCounts:
    """One pass over the run's gaps, in memory that does not grow with them."""
    position = np.full(len(columns.run.rows), -1)
    position[columns.rows["request_id"].to_numpy()] = np.arange(columns.size)
    gaps = np.where(columns.failed & columns.would_give("itl"), columns["output_tokens"] - 1, 0).astype(np.int64)
    lost = np.flatnonzero(gaps)
    over = {bound_s: gaps.copy() for bound_s in bounds_s}
    slices = _SLICES if bounds_s else 1
    counts = np.zeros(slices * _BUCKETS, np.int64)
    total_us = longest_us = 0
    for batch in columns.run.gaps():
        rows, sizes, values = position[batch.request_id], np.diff(batch.offsets), batch.gaps_us
        if not (kept := rows >= 0).all():
            rows, sizes, values = rows[kept], sizes[kept], values[np.repeat(kept, sizes)]
        if not len(values):
            continue
        gaps[rows] = sizes
        total_us, longest_us = total_us + int(values.sum(dtype=np.int64)), max(longest_us, int(values.max()))
        buckets = (np.maximum(values, 1).astype(np.float32).view(np.int32) >> _DROPPED_BITS) - _FIRST_BUCKET
        if slices > 1:
            buckets = buckets + np.repeat(rows * slices // columns.size * _BUCKETS, sizes)
        counts += np.bincount(buckets, minlength=len(counts))
        for bound_s, misses in over.items():
            late = np.flatnonzero(values > round(bound_s * 1e6))
            misses[rows] = np.diff(np.searchsorted(late, np.cumsum(sizes)), prepend=0)
    used = np.flatnonzero(counts)
    seen = Samples(_BUCKET_S[used % _BUCKETS], (used // _BUCKETS + 0.5) / slices, counts[used])
    figures = Distribution()
    if len(used):
        percentiles_ms = [seen.quantile(p / 100) * 1000 for p in PERCENTILES]
        figures = _distribution(percentiles_ms, total_us / counts.sum() / 1000, longest_us / 1000)
    with_lost = Samples(
        np.concatenate([seen.values, np.full(len(lost), np.inf)]),
        np.concatenate([seen.place, lost / columns.size]),
        np.concatenate([counts[used], gaps[lost]]),
    )
    return GapCounts(figures, with_lost, gaps, over)
