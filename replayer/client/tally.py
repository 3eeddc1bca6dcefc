"""Counts kept while a run goes: for the progress line, and to stop a run that cannot be saved."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from replayer.client.transport import Exchange
from replayer.core.journal import Row
from replayer.core.tables import Outcome

_LOST_AFTER_S = 5.0


@dataclass(frozen=True)
class Progress:
    elapsed_s: float
    duration_s: float
    sent: int
    open: int
    ok: int
    failed: int
    recent_ttft_s: float | None  # the slowest since the last report


@dataclass(frozen=True)
class GiveUp:
    """From `after_s` on, stop once more than `misses` measured requests are past one of these waits."""

    after_s: float
    misses: int
    first_token_s: float = math.inf
    end_s: float = math.inf


class Tally:
    def __init__(self, measured: range, give_up: GiveUp | None) -> None:
        self.ok = self.failed = 0
        self.measured_left = len(measured)
        self.last_outcome: str | None = None
        self._measured = measured
        self._give_up = give_up
        self._hopeless = 0
        self.server_lost = False  # an address has done nothing but refuse connections for some seconds
        self._refused_since_s: dict[int, float] = {}
        self._recent_ttft_s: float | None = None

    def add(self, row: Row, due_s: float) -> None:
        self.last_outcome = row.outcome
        if row.outcome == Outcome.OK:
            self.ok += 1
        elif row.outcome != Outcome.CANCELLED:
            self.failed += 1
        if row.outcome != Outcome.CONNECT_ERROR:
            self._refused_since_s.pop(row.url_index, None)
        elif row.end_s - self._refused_since_s.setdefault(row.url_index, row.end_s) > _LOST_AFTER_S:
            self.server_lost = True
        ttft_s = 0.0
        if row.first_token_s is not None:
            ttft_s = row.first_token_s - due_s
            self._recent_ttft_s = max(self._recent_ttft_s or 0.0, ttft_s)
        if row.request_id in self._measured:
            self.measured_left -= 1
            if rule := self._give_up:
                self._hopeless += ttft_s > rule.first_token_s or row.end_s - due_s > rule.end_s

    def hopeless(self, elapsed_s: float, now: float, open_streams: Iterable[tuple[Exchange, bool]]) -> bool:
        """`open_streams` gives each open request, oldest first, and whether it is streamed."""
        rule = self._give_up
        if rule is None or elapsed_s < rule.after_s:
            return False
        misses = self._hopeless
        for exchange, streamed in open_streams:
            waited_s = now - exchange.due_at
            if misses > rule.misses or waited_s < min(rule.first_token_s, rule.end_s):
                break
            if exchange.request_id in self._measured:
                silent = streamed and not exchange.reply.stamps
                misses += waited_s > rule.end_s or (silent and waited_s > rule.first_token_s)
        return misses > rule.misses

    def progress(self, elapsed_s: float, duration_s: float, sent: int, open_count: int) -> Progress:
        recent, self._recent_ttft_s = self._recent_ttft_s, None
        return Progress(elapsed_s, duration_s, sent, open_count, self.ok, self.failed, recent)
