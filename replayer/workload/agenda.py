"""When each request is due, also where that hangs on earlier answers. No I/O and no clock."""

import math
from array import array
from collections import defaultdict
from heapq import heappop, heappush

import numpy as np
import pandas as pd

from replayer.core import graph
from replayer.core.outcome import Outcome
from replayer.core.tables import Plan, Retry

_WORTH_RETRYING = (Outcome.REJECTED, Outcome.TIMEOUT, Outcome.CUT, Outcome.CONNECT_ERROR, Outcome.STREAM_ERROR)
_GOLDEN = (5**0.5 - 1) / 2


class _Waits:
    """The requests that wait, counted down as their parents end. However a parent ends, its children go on."""

    def __init__(self, plan: Plan) -> None:
        size, (parents, children), openers = len(plan.rows), graph.edges(plan.rows), graph.openers(plan.rows)
        places, think_s = np.arange(size), np.nan_to_num(plan.column("think_s"))
        counts = np.bincount(children, minlength=size)
        # A task's calls that have no parent, other than its first, count their time from that one.
        beside = (counts == 0) & (plan.column("task") >= 0) & (openers != places)
        self.starts = (counts == 0) & ~beside
        self.beside: dict[int, list[int]] = defaultdict(list)
        for i in np.flatnonzero(beside).tolist():
            self.beside[int(openers[i])].append(i)
        self.think_s, self._parents_left = think_s.data, counts.data
        self._children, self._offsets = children.data, np.searchsorted(parents, np.arange(size + 1)).data
        self._ready_s = np.full(size, -math.inf).data
        start_of = pd.Series(np.where(self.starts, places, 0)).groupby(openers).cummax().to_numpy()
        self._start_of, self._calls_left = start_of.data, np.bincount(start_of, minlength=size).data

    def children(self, i: int) -> memoryview:
        return self._children[self._offsets[i] : self._offsets[i + 1]]

    def released(self, i: int, end_s: float) -> list[tuple[int, float]]:
        """The requests that waited only for this one, each with its time."""
        found = []
        for child in self.children(i):
            self._ready_s[child] = ready_s = max(self._ready_s[child], end_s)  # type: ignore[call-overload]
            self._parents_left[child] -= 1
            if not self._parents_left[child]:
                found.append((child, ready_s + self.think_s[child]))
        return found

    def was_last(self, i: int) -> bool:
        """Of all the requests that followed from its start. Ask once for each."""
        self._calls_left[self._start_of[i]] -= 1
        return not self._calls_left[self._start_of[i]]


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
        self._waits = _Waits(plan) if "think_s" in plan.rows else None
        self.starts = np.flatnonzero(self._waits.starts) if self._waits else np.arange(len(plan.rows))
        self._starts, self._started = self.starts.data, 0
        for _ in range(plan.concurrency or 1):
            self._start_next(0.0)
        self._advance()

    def retry_of(self, request_id: int) -> Retry | None:
        return self._retries[self._retry_of[request_id]]

    def followers(self, request_id: int, within_s: float) -> int:
        """How many requests may be due that soon after this one ends."""
        waits = self._waits
        return sum(waits.think_s[child] < within_s for child in waits.children(request_id)) if waits else 0

    def due_by(self, until_s: float) -> int:
        """How many of those whose time is settled are due by then."""
        heap, places, count = self._waiting, [0], 0
        while places:
            if (place := places.pop()) < len(heap) and heap[place][0] <= until_s:
                places += 2 * place + 1, 2 * place + 2
                count += 1
        return count

    def coming(self, count: int) -> list[int]:
        """Some of the requests that are due next, the very next one first. None of them waits for an answer."""
        settled = [request_id for _, request_id in self._waiting[:count]]
        return settled + self._starts[self._started : self._started + count - 1].tolist()

    def pop(self) -> int:
        due_s, request_id = heappop(self._waiting)
        if request_id == self._last_start and not self._closed:
            self._start_next(0.0)
        if self._waits:
            for other in self._waits.beside.pop(request_id, ()):
                self._add(other, due_s + self._waits.think_s[other])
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
        if waits := self._waits:
            for child, due_s in waits.released(request_id, end_s):
                self._add(child, due_s)
        if self._closed and (not waits or waits.was_last(request_id)):
            self._start_next(end_s)
        self._advance()

    def _start_next(self, freed_s: float) -> None:
        """An open loop keeps only its next start in the heap. A closed one starts another when a user is free."""
        self._last_start = request_id = self._starts[self._started] if self._started < len(self._starts) else -1
        if request_id >= 0:
            self._started += 1
            self._add(request_id, freed_s if self._closed else self.due_s[request_id])

    def _add(self, request_id: int, due_s: float) -> None:
        self.due_s[request_id] = due_s
        heappush(self._waiting, (due_s, request_id))

    def _advance(self) -> None:
        self.next_s = self._waiting[0][0] if self._waiting else math.inf
