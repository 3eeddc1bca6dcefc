"""Play a plan with several workers, from one start time, into one record."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait

import numpy as np

from replayer.client.server import Server
from replayer.client.stalls import loop_lag_ms
from replayer.client.tally import RunStats, combined
from replayer.client.transport import clock
from replayer.core import graph
from replayer.core.journal import Row
from replayer.core.tables import PLANNED_ENDINGS, Ending, Plan, RunInfo, Worker
from replayer.runners.handle import CALL_TIMEOUT_S, ClockOffset, WorkerHandle, WorkerLostError, call_result
from replayer.runners.local import ShardResult
from replayer.runners.recorder import Recorder
from replayer.runners.shards import shards
from replayer.runners.worker import LEASE_S, PollReply

_POLL_S = 0.25
_QUICK_POLL_S = 0.02  # before the start and after the end, when somebody is waiting
_LEAD_S, _LEAD_A_WORKER_S = 0.2, 0.002  # for the start time to reach every worker
_LOAD_S = 60.0
_UNKNOWN = "its worker was lost, so it may or may not have been sent"


class _WorkerState:
    """One worker in one run."""

    def __init__(self, number: int, handle: WorkerHandle, shard: Plan) -> None:
        self.number, self.handle, self.shard = number, handle, shard
        self.stats = RunStats(measured_left=int(shard.measured.sum()))
        self.ready = False
        self.result: ShardResult | None = None
        self.lost: str | None = None
        self.offset: ClockOffset | None = None
        self.drift_s = 0.0
        self.pending: Future[bytes] | None = None
        self.silent_s = 0.0

    @property
    def working(self) -> bool:
        return self.result is None and self.lost is None

    def facts(self) -> Worker:
        offset = self.offset
        return Worker(
            host=self.handle.host,
            requests=len(self.shard.rows),
            busy=self.result.busy if self.result else None,
            clock_offset_ms=round(offset.wall_s * 1000, 3) if offset else None,
            clock_error_ms=round((offset.error_s + self.drift_s) * 1000, 3) if offset else None,
            lost=self.lost,
        )


class _Driver:
    def __init__(self, handles: Sequence[WorkerHandle], plan: Plan, server: Server, recorder: Recorder) -> None:
        parts = shards(plan, len(handles), len(server.link.addresses))
        self._workers = [_WorkerState(number, handles[number], shard) for number, shard in enumerate(parts)]
        self._server, self._recorder = server, recorder
        self._delivered = np.zeros(len(plan.rows), bool)
        self._start = math.inf
        self._ending: Ending | None = None

    def play(self) -> RunInfo:
        workers = self._workers
        if self._get_ready():
            while any(worker.working for worker in workers):
                self._poll()
        self._stopped()
        for worker in workers:
            if worker.lost:
                self._record_unknown(worker)
            elif self._ending in PLANNED_ENDINGS:
                self._measure_drift(worker)
        results = [worker.result for worker in workers if worker.result]
        self._recorder.answers += [answer for each in results for answer in each.answers]
        return self._recorder.conclude(
            "worker_lost" if any(worker.lost for worker in workers) else self._ending or "complete",
            combined([worker.stats for worker in workers]),
            loop_lag_ms=loop_lag_ms(each.packed_lags for each in results) if results else None,
            timestamps="kernel" if results and all(each.timestamps == "kernel" for each in results) else "user",
            workers=tuple(worker.facts() for worker in workers),
        )

    def _stopped(self) -> bool:
        """Without one worker the load is not the planned one, so the others stop too."""
        lost = any(worker.lost for worker in self._workers)
        self._ending = self._ending or ("worker_lost" if lost else self._recorder.ending())
        return self._ending is not None

    def _get_ready(self) -> bool:
        recorder, workers = self._recorder, self._workers
        sampling = recorder.sampling._replace(answers=math.ceil(recorder.sampling.answers / len(workers)))
        loads = [
            worker.handle.call("load", worker.shard, worker.number, recorder.run_id, recorder.give_up, sampling)
            for worker in workers
        ]
        deadline = clock() + _LOAD_S
        while wait(loads, _POLL_S).not_done and clock() < deadline and not self._stopped():
            pass
        for worker, loaded in zip(workers, loads, strict=True):
            if self._stopped():
                return False
            try:
                call_result(loaded, 0)
                worker.offset = worker.handle.offset()
            except WorkerLostError as error:
                worker.lost = str(error)
        if self._stopped():
            return False
        for worker in workers:
            worker.pending = worker.handle.call("begin", self._server)
        return True

    def _poll(self) -> None:
        """One round. A worker that is slow to answer holds up nobody else."""
        began, working = clock(), [worker for worker in self._workers if worker.working]
        if not self._stopped() and self._start == math.inf and all(worker.ready for worker in working):
            trip_s = 2 * max(worker.offset.error_s for worker in working if worker.offset)
            self._start = self._recorder.start_at(_LEAD_S + _LEAD_A_WORKER_S * len(working) + 2 * trip_s)
        pace_s = _POLL_S if began > self._start and not self._ending else _QUICK_POLL_S
        for worker in working:
            if worker.pending is None and worker.offset:
                worker.pending = worker.handle.call("poll", self._start + worker.offset.clock_s, self._ending)
        wait([worker.pending for worker in working if worker.pending], pace_s)
        for worker in working:
            worker.silent_s += pace_s  # not by the clock, so that a stall of our own is not held against it
            if worker.pending and (worker.pending.done() or worker.silent_s > CALL_TIMEOUT_S):
                self._receive(worker, worker.pending)
        if began > self._start and not self._ending:
            self._recorder.report(combined([worker.stats for worker in self._workers]))
            if self._stopped():
                return
        if any(worker.working for worker in working):
            time.sleep(max(0.0, began + pace_s - clock()))

    def _receive(self, worker: _WorkerState, pending: Future[bytes]) -> None:
        worker.pending, worker.silent_s = None, 0.0
        try:
            reply: PollReply | None = call_result(pending, 0)
        except WorkerLostError as error:
            worker.lost = str(error)
            return
        if reply is None:
            return
        self._recorder.journal.append(reply.records)
        self._delivered[np.frombuffer(reply.request_ids, np.int64)] = True
        worker.ready, worker.stats, worker.result = reply.ready, reply.stats or worker.stats, reply.result
        worker.lost = reply.fault
        if reply.result and reply.result.ending == "worker_lost" and self._ending != "worker_lost":
            worker.lost = f"it heard nothing from the driver for {LEASE_S:g} s"

    def _record_unknown(self, worker: _WorkerState) -> None:
        """What a lost worker may have sent, but never reported, must not pass for unsent."""
        if worker.result or self._start == math.inf:
            return
        shard = worker.shard
        ids, due_s = shard.column("request_id"), shard.column("due_s")
        # Some requests are due when the server lets them be, which can be before their place in the plan.
        soonest_s = np.where(np.isnan(shard.column("think_s")), due_s, due_s[graph.openers(shard.rows)])
        doubtful = ~self._delivered[ids] & (bool(shard.concurrency) | (soonest_s <= clock() - self._start + LEASE_S))
        for i in ids[doubtful].tolist():
            self._recorder.record(Row(i, worker=worker.number, attempts=None, error=_UNKNOWN))

    @staticmethod
    def _measure_drift(worker: _WorkerState) -> None:
        assert worker.offset
        try:
            after = worker.handle.offset()
        except WorkerLostError:  # all its rows are in
            return
        worker.drift_s = max(0.0, abs(after.clock_s - worker.offset.clock_s) - after.error_s - worker.offset.error_s)


def drive(handles: Sequence[WorkerHandle], plan: Plan, server: Server, recorder: Recorder) -> RunInfo:
    return _Driver(handles, plan, server, recorder).play()
