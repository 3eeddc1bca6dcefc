"""Play a plan with several workers, from one start time, into one record."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait

import numpy as np

from replayer.client.server import Server
from replayer.client.stalls import loop_lag_ms
from replayer.client.tally import Standing, combined
from replayer.client.transport import clock
from replayer.core.journal import Row
from replayer.core.tables import PLANNED_ENDINGS, Ending, Plan, RunInfo, Worker
from replayer.runners.line import PATIENCE_S, Line, Offset, WorkerLostError, answer
from replayer.runners.local import Played
from replayer.runners.recorder import Recorder
from replayer.runners.shards import session_openers, shards
from replayer.runners.worker import LEASE_S, News

_POLL_S = 0.25
_QUICK_POLL_S = 0.02  # before the start and after the end, when somebody is waiting
_LEAD_S, _LEAD_A_WORKER_S = 0.2, 0.002  # for the start time to reach every worker
_LOAD_S = 60.0
_UNKNOWN = "its worker was lost, so it may or may not have been sent"


class _Hand:
    """One worker in one run."""

    def __init__(self, number: int, line: Line, shard: Plan) -> None:
        self.number, self.line, self.shard = number, line, shard
        self.standing = Standing(measured_left=int(shard.measured.sum()))
        self.ready = False
        self.played: Played | None = None
        self.lost: str | None = None
        self.offset: Offset | None = None
        self.drift_s = 0.0
        self.asked: Future[bytes] | None = None
        self.silent_s = 0.0

    @property
    def working(self) -> bool:
        return self.played is None and self.lost is None

    def facts(self) -> Worker:
        offset = self.offset
        return Worker(
            host=self.line.host,
            requests=len(self.shard.rows),
            busy=self.played.busy if self.played else None,
            clock_offset_ms=round(offset.wall_s * 1000, 3) if offset else None,
            clock_error_ms=round((offset.error_s + self.drift_s) * 1000, 3) if offset else None,
            lost=self.lost,
        )


class _Drive:
    def __init__(self, lines: Sequence[Line], plan: Plan, server: Server, recorder: Recorder) -> None:
        parts = shards(plan, len(lines), len(server.link.addresses))
        self._hands = [_Hand(number, lines[number], shard) for number, shard in enumerate(parts)]
        self._server, self._recorder = server, recorder
        self._delivered = np.zeros(len(plan.rows), bool)
        self._start = math.inf
        self._ending: Ending | None = None

    def play(self) -> RunInfo:
        hands = self._hands
        if self._get_ready():
            while any(hand.working for hand in hands):
                self._poll()
        self._stopped()
        for hand in hands:
            if hand.lost:
                self._write_off(hand)
            elif self._ending in PLANNED_ENDINGS:
                self._measure_drift(hand)
        played = [hand.played for hand in hands if hand.played]
        return self._recorder.conclude(
            "worker_lost" if any(hand.lost for hand in hands) else self._ending or "complete",
            combined([hand.standing for hand in hands]),
            loop_lag_ms=loop_lag_ms(each.packed_lags for each in played) if played else None,
            timestamps="kernel" if played and all(each.timestamps == "kernel" for each in played) else "user",
            workers=tuple(hand.facts() for hand in hands),
        )

    def _stopped(self) -> bool:
        """Without one worker the load is not the planned one, so the others stop too."""
        lost = any(hand.lost for hand in self._hands)
        self._ending = self._ending or ("worker_lost" if lost else self._recorder.ending())
        return self._ending is not None

    def _get_ready(self) -> bool:
        recorder, hands = self._recorder, self._hands
        loads = [hand.line.ask("load", hand.shard, hand.number, recorder.run_id, recorder.give_up) for hand in hands]
        deadline = clock() + _LOAD_S
        while wait(loads, _POLL_S).not_done and clock() < deadline and not self._stopped():
            pass
        for hand, loaded in zip(hands, loads, strict=True):
            if self._stopped():
                return False
            try:
                answer(loaded, 0)
                hand.offset = hand.line.offset()
            except WorkerLostError as error:
                hand.lost = str(error)
        if self._stopped():
            return False
        for hand in hands:
            hand.asked = hand.line.ask("begin", self._server)
        return True

    def _poll(self) -> None:
        """One round. A worker that is slow to answer holds up nobody else."""
        began, working = clock(), [hand for hand in self._hands if hand.working]
        if not self._stopped() and self._start == math.inf and all(hand.ready for hand in working):
            trip_s = 2 * max(hand.offset.error_s for hand in working if hand.offset)
            self._start = self._recorder.start_at(_LEAD_S + _LEAD_A_WORKER_S * len(working) + 2 * trip_s)
        pace_s = _POLL_S if began > self._start and not self._ending else _QUICK_POLL_S
        for hand in working:
            if hand.asked is None and hand.offset:
                hand.asked = hand.line.ask("poll", self._start + hand.offset.clock_s, self._ending)
        wait([hand.asked for hand in working if hand.asked], pace_s)
        for hand in working:
            hand.silent_s += pace_s  # not by the clock, so that a stall of our own is not held against it
            if hand.asked and (hand.asked.done() or hand.silent_s > PATIENCE_S):
                self._take(hand, hand.asked)
        if began > self._start and not self._ending:
            self._recorder.hear(combined([hand.standing for hand in self._hands]))
            if self._stopped():
                return
        if any(hand.working for hand in working):
            time.sleep(max(0.0, began + pace_s - clock()))

    def _take(self, hand: _Hand, asked: Future[bytes]) -> None:
        hand.asked, hand.silent_s = None, 0.0
        try:
            news: News | None = answer(asked, 0)
        except WorkerLostError as error:
            hand.lost = str(error)
            return
        if news is None:
            return
        self._recorder.journal.append(news.records)
        self._delivered[np.frombuffer(news.request_ids, np.int64)] = True
        hand.ready, hand.standing, hand.played = news.ready, news.standing or hand.standing, news.played
        hand.lost = news.fault
        if news.played and news.played.ending == "worker_lost" and self._ending != "worker_lost":
            hand.lost = f"it heard nothing from the driver for {LEASE_S:g} s"

    def _write_off(self, hand: _Hand) -> None:
        """What a lost worker may have sent, but never reported, must not pass for unsent."""
        if hand.played or self._start == math.inf:
            return
        shard = hand.shard
        ids, due_s = shard.column("request_id"), shard.column("due_s")
        # Some requests are due when the server lets them be, which can be before their place in the plan.
        soonest_s = np.where(np.isnan(shard.column("think_s")), due_s, due_s[session_openers(shard)])
        doubtful = ~self._delivered[ids] & (bool(shard.concurrency) | (soonest_s <= clock() - self._start + LEASE_S))
        for i in ids[doubtful].tolist():
            self._recorder.record(Row(i, worker=hand.number, attempts=None, error=_UNKNOWN))

    @staticmethod
    def _measure_drift(hand: _Hand) -> None:
        assert hand.offset
        try:
            after = hand.line.offset()
        except WorkerLostError:  # all its rows are in
            return
        hand.drift_s = max(0.0, abs(after.clock_s - hand.offset.clock_s) - after.error_s - hand.offset.error_s)


def drive(lines: Sequence[Line], plan: Plan, server: Server, recorder: Recorder) -> RunInfo:
    return _Drive(lines, plan, server, recorder).play()
