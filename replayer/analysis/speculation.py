"""What a server says of its speculative decoding, in one form whichever way it says it."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from replayer.analysis.inside import counter_rise, gauge
from replayer.analysis.results import Speculation
from replayer.analysis.samples import Columns, tidy


class DraftCounts(NamedTuple):
    """A step is one request's, after its first token. It gives one token, and those of its draft that are kept."""

    steps: float = 0  # with a draft or without, since n-gram drafts are made only where the text repeats
    drafted: float = 0
    accepted: float = 0
    drafts: float = 0  # the steps that had one; zero if the server does not say

    @property
    def speculates(self) -> bool:
        return bool(self.drafted or self.accepted)

    @property
    def figures(self) -> Speculation:
        return Speculation(
            acceptance_rate=tidy(self.accepted / self.drafted) if self.drafted else None,
            tokens_per_step=tidy(1 + self.accepted / self.steps) if self.steps and self.speculates else None,
        )


def total(counts: Iterable[DraftCounts]) -> DraftCounts:
    return DraftCounts(*map(sum, zip(*counts, strict=True)))


def draft_counts(columns: Columns, start_s: float, end_s: float) -> DraftCounts:
    """Counts for each request are best, since a server's metrics also hold other clients' requests."""
    found = _of_rows(columns) or _of_counters(columns, start_s, end_s) or _of_gauges(columns, start_s, end_s)
    return found or DraftCounts(_later_tokens(columns))


def _later_tokens(columns: Columns) -> float:
    return float(np.nansum(columns["completion_tokens"][columns.ok] - 1))


def _of_rows(columns: Columns) -> DraftCounts | None:
    """llama.cpp leaves the counts out of an answer that had no draft, but that answer's steps count too."""
    counted = columns.ok & ~np.isnan(columns["completion_tokens"])
    drafted, accepted = (float(np.nansum(columns[name][counted])) for name in ("draft_tokens", "accepted_tokens"))
    return DraftCounts(max(_later_tokens(columns) - accepted, 0), drafted, accepted) if drafted else None


def _of_counters(columns: Columns, start_s: float, end_s: float) -> DraftCounts | None:
    drafts, drafted, accepted, tokens, answers = (
        counter_rise(columns.run, name, start_s, end_s)
        for name in ("drafts", "draft_tokens", "accepted_tokens", "output_tokens", "first_tokens")
    )
    if drafts is None or drafted is None or accepted is None:
        return None
    later = (tokens or 0) - (int(columns.ok.sum()) if answers is None else answers)
    # vLLM also counts accepted tokens that fall past an answer's end, so the difference can be below the drafts.
    return DraftCounts(max(drafts, later - accepted), drafted, accepted, drafts)


def _of_gauges(columns: Columns, start_s: float, end_s: float) -> DraftCounts | None:
    """SGLang gives means over its last few steps, keeps them while it is idle, and gives 0 if it does not draft."""
    times_s, lengths = gauge(columns.run, "accept_length")
    if not len(lengths):
        return None
    # The sample after the end may be the only one that a short run has.
    last_s = times_s[times_s >= end_s].min(initial=np.inf)
    kept = (times_s > start_s) & (times_s <= last_s) & (lengths >= 1)
    if not kept.any():
        return DraftCounts()
    # Until they first change, they are those of earlier traffic.
    earlier = lengths[times_s <= start_s][-1:]
    fresh = kept & np.logical_or.accumulate(kept & ~np.isin(lengths, earlier))
    kept = fresh if fresh.any() else kept
    rates, running = (
        np.interp(times_s[kept], *series) if len(series[0]) else np.zeros(kept.sum())
        for series in (gauge(columns.run, "accept_rate"), gauge(columns.run, "running"))
    )
    length, rate = (float(np.average(each, weights=running + 1e-6)) for each in (lengths[kept], rates))
    steps = max(_later_tokens(columns), 1) / length
    accepted = steps * (length - 1)
    # Where nothing was accepted, the size of a draft cannot be told, and one token stands for it.
    return DraftCounts(steps, accepted / rate if rate else 0 if accepted else steps, accepted)
