"""When each request is due, also where that hangs on an earlier answer. No I/O and no clock."""

import math
from array import array
from heapq import heappop, heappush

import numpy as np

from replayer.core.tables import Outcome, Plan, Retry

_WORTH_RETRYING = (Outcome.REJECTED, Outcome.TIMEOUT, Outcome.CUT, Outcome.CONNECT_ERROR, Outcome.STREAM_ERROR)
_GOLDEN = (5**0.5 - 1) / 2


class Agenda:
    """`pop` the request that is due at `next_s`, and report each attempt's end to `retried` and then `ended`."""

    def __init__(self, plan: Plan) -> None:
        self.due_s = array("d", plan.column("due_s").astype(float).tobytes())  # of each first attempt
        self.attempts: dict[int, int] = {}  # for the requests that have been tried again
        self._ids = plan.column("request_id").data if plan.is_shard else range(len(plan.rows))
        self._closed = plan.concurrency is not None
        self._retries = [*plan.retries.values(), None]
        self._retry_of = plan.by_label("client", {name: i for i, name in enumerate(plan.retries)}, -1).data
        self._waiting: list[tuple[float, int]] = []
        self._later_turn: dict[int, int] = {}
        starts = np.ones(len(plan.rows), bool)
        if "think_s" in plan.rows:
            self._think_s, earlier = plan.column("think_s"), plan.earlier_turn
            starts = (earlier < 0) | np.isnan(self._think_s)
            self._later_turn = dict(zip(earlier[~starts].tolist(), np.flatnonzero(~starts).tolist(), strict=True))
        self._starts = iter(np.flatnonzero(starts).data)
        for _ in range(plan.concurrency or 1):
            self._start_next(0.0)
        self._advance()

    def retry_of(self, request_id: int) -> Retry | None:
        return self._retries[self._retry_of[request_id]]

    def pop(self) -> int:
        request_id = heappop(self._waiting)[1]
        if request_id == self._last_start and not self._closed:
            self._start_next(0.0)
        self._advance()
        return request_id

    def retried(self, request_id: int, end_s: float, outcome: Outcome, status: int | None, least_s: float = 0) -> bool:
        """Whether the request's client tries again, after `least_s` at least. If so, that is now on the agenda."""
        retry, made = self.retry_of(request_id), self.attempts.get(request_id, 1)
        if retry is None or made >= retry.attempts or not (outcome in _WORTH_RETRYING or (status or 0) >= 500):
            return False
        self.attempts[request_id] = made + 1
        jitter = 0.5 + (self._ids[request_id] * 101 + made) * _GOLDEN % 1
        heappush(self._waiting, (end_s + max(retry.backoff_s * 2 ** (made - 1) * jitter, least_s), request_id))
        self._advance()
        return True

    def ended(self, request_id: int, end_s: float) -> None:
        if (turn := self._later_turn.get(request_id)) is not None:
            self._add(turn, end_s + float(self._think_s[turn]))
        elif self._closed:
            self._start_next(end_s)
        else:
            return
        self._advance()

    def _start_next(self, freed_s: float) -> None:
        """An open loop keeps only its next start in the heap. A closed one starts another when a user is free."""
        self._last_start = request_id = next(self._starts, -1)
        if request_id >= 0:
            self._add(request_id, freed_s if self._closed else self.due_s[request_id])

    def _add(self, request_id: int, due_s: float) -> None:
        self.due_s[request_id] = due_s
        heappush(self._waiting, (due_s, request_id))

    def _advance(self) -> None:
        self.next_s = self._waiting[0][0] if self._waiting else math.inf
