"""The workers of an experiment: how many there are, and that they can do the job. They stay up from run to run."""

import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from replayer.client.answers import Answer
from replayer.client.server import Server
from replayer.client.tally import GiveUp, RunStats
from replayer.client.transport import clock
from replayer.core.answers import Sampling
from replayer.core.errors import InputError, NoAnswerError
from replayer.core.settings import Target
from replayer.core.tables import Plan, Run
from replayer.core.units import format_duration
from replayer.core.version import __version__
from replayer.runners.driver import drive
from replayer.runners.handle import WorkerHandle, WorkerLostError, call_result, start_local_worker
from replayer.runners.local import play_local
from replayer.runners.recorder import record_run
from replayer.runners.shards import workers_needed
from replayer.runners.worker import network_id

_START_S = 60.0
_SLOW_START_S = 10.0
_TOO_BUSY = 0.8
_MOST_A_CORE = 8
_CPU_COSTS = {"fast": 1, "httpx": 5}  # by transport


class WorkerPool:
    """With no `size`, it grows to what each plan needs. If `in_process`, this process plays what needs only one."""

    def __init__(
        self,
        start_worker: Callable[[], WorkerHandle],
        in_process: bool,
        size: int | None,
        cores: int,
        start_timeout_s: float,
        note: Callable[[str], None],
    ) -> None:
        self._start_worker, self._size, self._cores, self._start_timeout_s, self._note = (
            start_worker,
            size,
            cores,
            start_timeout_s,
            note,
        )
        self._workers: list[WorkerHandle] = []
        self._starting: list[tuple[WorkerHandle, Future[bytes]]] = []
        self._remote: list[WorkerHandle] = []
        self._servers: list[Server] = []
        self._cost_factor = 1.0  # how much more than expected the load has cost here
        self._in_process = in_process
        self._start(0 if in_process and size in (None, 1) else size or 1)

    def add_server(self, server: Server) -> None:
        """Wait for the workers, and check that they can all reach this server."""
        self._wait_until_started()
        self._servers.append(server)
        _check_reach(self._remote, server)

    def play(
        self,
        plan: Plan,
        server: Server,
        folder: Path,
        give_up: GiveUp | None,
        sampling: Sampling,
        on_stats: Callable[[RunStats], None],
    ) -> tuple[Run, list[Answer]]:
        needed = 0.0 if self._size else workers_needed(plan) * _CPU_COSTS[server.link.transport]
        wanted = self._size or math.ceil(needed * self._cost_factor - 1e-9)
        alone = self._in_process and min(wanted, self._size or self._cores) <= 1
        if not alone and not self._size:
            self._grow(wanted)
        play = play_local if alone or not self._workers else partial(drive, self._workers)
        run, answers = record_run(plan, server, folder, give_up, sampling, on_stats, play)
        if needed and any((each.busy or 0) > _TOO_BUSY for each in run.info.workers):
            self._cost_factor = max(self._cost_factor, 2 * len(run.info.workers) / needed)
        return run, answers

    def close(self) -> None:
        for worker in (*self._workers, *(worker for worker, _ in self._starting)):
            worker.close()

    def _grow(self, wanted: int) -> None:
        if (size := min(wanted, self._cores)) <= len(self._workers):
            return
        short = f", but there are only enough cores for {size}" if size < wanted else ""
        self._note(f"This load needs {wanted} workers{short}.")
        self._start(size - len(self._workers))
        try:
            self._wait_until_started()
        except NoAnswerError as error:
            self._note(f"{error} The run goes ahead with the {len(self._workers) or 1} already running.")
            for worker, _ in self._starting:
                worker.close()
            self._starting, self._size = [], len(self._workers) or 1

    def _start(self, count: int) -> None:
        for worker in (self._start_worker() for _ in range(count)):
            self._starting.append((worker, worker.call("identify")))

    def _wait_until_started(self) -> None:
        calls, began = [call for _, call in self._starting], clock()
        if late := wait(calls, _SLOW_START_S).not_done:
            self._note(f"Waiting for {len(late)} of {len(calls)} workers to start. They have {self._cores} cores.")
        if late := wait(calls, began + self._start_timeout_s - clock()).not_done:
            raise NoAnswerError(
                f"{len(late)} of {len(calls)} workers did not start within {format_duration(self._start_timeout_s)}. "
                "On Ray each takes a whole CPU. Ask for fewer --workers, or allow a longer --wait."
            )
        remote = []
        for worker, call in self._starting:
            try:
                version, network = call_result(call)
            except WorkerLostError as error:
                raise NoAnswerError(
                    f"A worker did not start ({error}). Every machine needs replayer {__version__} installed."
                ) from None
            if version != __version__:
                raise NoAnswerError(f"A worker has replayer {version}. Install {__version__} on every machine.")
            if network != network_id():
                remote.append(worker)
        for server in self._servers:
            _check_reach(remote, server)
        self._remote += remote
        self._workers += [worker for worker, _ in self._starting]
        self._starting = []


def _check_reach(workers: list[WorkerHandle], server: Server) -> None:
    """Otherwise a firewall's doing would be booked to the server."""
    if workers and (own := [address for address in server.link.addresses if address.is_loopback]):
        raise InputError(
            f"A worker is on another machine, where {own[0]} is not this server. Give a --url that every node can "
            "reach. For the simulated replica, start `replayer serve --host 0.0.0.0` and give its address."
        )
    for worker, call in [(worker, worker.call("check_reach", server)) for worker in workers]:
        try:
            worker.host, problem = call_result(call, _START_S)
        except WorkerLostError as error:
            raise NoAnswerError(f"A worker was lost before the run: {error}.") from None
        if problem:
            raise NoAnswerError(f"The worker on {worker.host} cannot reach the server ({problem}). Check its network.")


def _cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


@contextmanager
def open_pool(target: Target, note: Callable[[str], None]) -> Iterator[WorkerPool]:
    workers = target.workers or "auto"
    size, start_timeout_s = (
        None if workers == "auto" else int(workers),
        max(_START_S, target.wait_s),
    )
    start_worker: Callable[[], WorkerHandle] = start_local_worker
    cores = _cores()
    if size and target.ray in (None, "local") and size > cores:
        if size > _MOST_A_CORE * cores:
            raise InputError(f"--workers {size} is too many for {cores} cores. For more machines, use --ray.")
        note(f"{size} workers share {cores} cores here, so they may send requests late.")
    with ExitStack() as stack:
        if target.ray is not None:
            from replayer.runners.cluster import ray_cluster

            start_worker, cores = stack.enter_context(ray_cluster(target.ray, max(size or 1, cores), note))
        pool = WorkerPool(start_worker, target.ray is None, size, cores, start_timeout_s, note)
        stack.callback(pool.close)
        yield pool
