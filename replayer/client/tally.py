"""Counts kept while a run goes: for the progress line and the live metrics, and to stop a run that cannot be saved."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from replayer.client.transport import Exchange
from replayer.core.journal import Row
from replayer.core.outcome import Outcome
from replayer.core.records import Progress

_LOST_AFTER_S = 5.0
HISTOGRAMS = ("ttft", "tpot", "e2e", "send_lag")
BUCKETS_S = tuple(float(f"{step}e{power}") for power in range(-4, 3) for step in (1, 1.5, 2, 3, 5, 7))


@dataclass(frozen=True)
class GiveUp:
    """From `after_s` on, stop once more than `misses` measured requests are past one of these waits.

    At `until_s`, stop in any case.
    """

    after_s: float = math.inf
    misses: int = 0
    first_token_s: float = math.inf
    end_s: float = math.inf
    until_s: float = math.inf


def _no_samples() -> dict[str, list[float]]:
    return {name: [0] * (len(BUCKETS_S) + 2) for name in HISTOGRAMS}


@dataclass
class RunStats:
    """A run so far. Those of its shards add up to the whole's."""

    measured_left: int = 0
    elapsed_s: float = 0.0
    workers: int = 1
    sent: int = 0
    open: int = 0
    ended: Counter[str] = field(default_factory=Counter)  # by outcome
    output_tokens: int = 0
    misses: int = 0  # of the waits in GiveUp
    server_lost: bool = False  # an address has done nothing but refuse connections for some seconds
    ends_badly: bool = False  # the last request was cut or refused
    recent_ttft_s: float | None = None
    # The count in each of BUCKETS_S, the count beyond them, and the sum of the seconds.
    histograms: dict[str, list[float]] = field(default_factory=_no_samples)

    def progress(self, duration_s: float) -> Progress:
        ok = self.ended[Outcome.OK]
        failed = self.ended.total() - ok - self.ended[Outcome.CANCELLED]
        return Progress(
            elapsed_s=self.elapsed_s,
            duration_s=duration_s,
            sent=self.sent,
            in_flight=self.open,
            ok=ok,
            failed=failed,
            recent_ttft_s=self.recent_ttft_s,
        )


def combined(parts: Sequence[RunStats]) -> RunStats:
    counts = ("measured_left", "workers", "sent", "open", "output_tokens", "misses")
    return RunStats(
        **{name: sum(getattr(part, name) for part in parts) for name in counts},
        elapsed_s=max(part.elapsed_s for part in parts),
        ended=sum((part.ended for part in parts), Counter()),
        server_lost=any(part.server_lost for part in parts),
        ends_badly=any(part.ends_badly for part in parts),
        recent_ttft_s=max((part.recent_ttft_s for part in parts if part.recent_ttft_s is not None), default=None),
        histograms={
            name: list(map(sum, zip(*(part.histograms[name] for part in parts), strict=True))) for name in HISTOGRAMS
        },
    )


class Tally:
    def __init__(self, measured: range, give_up: GiveUp | None) -> None:
        self.now = RunStats(measured_left=len(measured))
        self._measured = measured
        self._give_up = give_up
        self._refused_since_s: dict[int | None, float] = {}

    def add(self, row: Row, due_s: float) -> None:
        now = self.now
        now.ended[row.outcome] += 1
        now.output_tokens += row.completion_tokens or 0
        now.ends_badly = row.outcome in (Outcome.CUT, Outcome.CONNECT_ERROR)
        if row.outcome != Outcome.CONNECT_ERROR:
            self._refused_since_s.pop(row.url_index, None)
        elif row.end_s - self._refused_since_s.setdefault(row.url_index, row.end_s) > _LOST_AFTER_S:
            now.server_lost = True
        ttft_s = 0.0
        if row.first_token_s is not None:
            ttft_s = row.first_token_s - due_s
            now.recent_ttft_s = max(now.recent_ttft_s or 0.0, ttft_s)
        if row.request_id in self._measured:
            now.measured_left -= 1
            if rule := self._give_up:
                now.misses += ttft_s > rule.first_token_s or row.end_s - due_s > rule.end_s
        if row.sent_s is not None:
            self._observe("send_lag", row.sent_s - due_s)
        if row.outcome == Outcome.OK:
            self._observe("e2e", row.end_s - due_s)
            if row.first_token_s is not None:
                self._observe("ttft", ttft_s)
                if (row.chunks or 0) > 1 and (
                    intervals := (row.completion_tokens or 0) - (row.tokens_at_first or 1)
                ) > 0:
                    self._observe("tpot", (row.end_s - row.first_token_s) / intervals)

    def _observe(self, name: str, seconds: float) -> None:
        counts = self.now.histograms[name]
        counts[bisect_left(BUCKETS_S, seconds)] += 1
        counts[-1] += seconds

    def stats(self, elapsed_s: float, at: float, open_streams: Iterable[tuple[Exchange, bool]]) -> RunStats:
        """A copy that stays as it is. `open_streams` gives each open request, oldest first, and if it is streamed."""
        now = self.now
        copy = replace(
            now,
            elapsed_s=elapsed_s,
            ended=now.ended.copy(),
            misses=now.misses + self._overdue(at, open_streams),
            histograms={name: counts.copy() for name, counts in now.histograms.items()},
        )
        now.recent_ttft_s = None
        return copy

    def _overdue(self, at: float, open_streams: Iterable[tuple[Exchange, bool]]) -> int:
        if (rule := self._give_up) is None:
            return 0
        overdue = 0
        for exchange, streamed in open_streams:
            waited_s = at - exchange.due_at
            if overdue > rule.misses or waited_s < min(rule.first_token_s, rule.end_s):
                break
            if exchange.request_id in self._measured:
                silent = streamed and not exchange.reply.stamps
                overdue += waited_s > rule.end_s or (silent and waited_s > rule.first_token_s)
        return overdue
