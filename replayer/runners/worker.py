"""A worker process. It plays shards for the driver, and only for as long as the driver keeps asking how it goes."""

import math
import os
import pickle
import socket
import sys
import threading
import time
from array import array
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import NoReturn

from replayer.client.server import Server
from replayer.client.tally import GiveUp, RunStats
from replayer.client.transport import clock
from replayer.core.answers import Sampling
from replayer.core.journal import Row, packed
from replayer.core.tables import Ending, Plan
from replayer.core.version import __version__
from replayer.runners.local import ShardResult, play_shard
from replayer.runners.process import parent_connection

LEASE_S = 5.0


@dataclass(frozen=True)
class PollReply:
    """The answer to a poll. Each row is in one of them."""

    ready: bool
    request_ids: "array[int]"
    records: bytes
    stats: RunStats | None
    result: ShardResult | None  # in the last one
    fault: str | None


def network_id() -> str:
    """The same for processes to which `localhost` is the same."""
    with suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text()}{Path('/proc/self/ns/net').readlink()}"
    return socket.gethostname()


class _ShardRun:
    """The RunControl of one shard. The load's thread writes here, and the driver's polls read."""

    def __init__(self, shard: Plan, number: int, run_id: str, give_up: GiveUp | None, sampling: Sampling) -> None:
        self.run_id, self.give_up, self.sampling = run_id, give_up, sampling
        self._shard, self._number, self._ids = shard, number, shard.column("request_id").data
        self._rows: deque[tuple[int, bytes]] = deque()
        self._ready, self._start, self._polled_at = False, math.inf, math.inf
        self._ending: Ending | None = None
        self._stats: RunStats | None = None
        self._result: ShardResult | None = None
        self._fault: str | None = None

    def start_at(self) -> float:
        self._ready = True
        return self._start

    def ending(self) -> Ending | None:
        return self._ending or ("worker_lost" if clock() - self._polled_at > LEASE_S else None)

    def record(self, row: Row) -> None:
        row.request_id, row.worker = self._ids[row.request_id], self._number
        self._rows.append((row.request_id, packed(row)))

    def report(self, stats: RunStats) -> None:
        self._stats = stats

    def play(self, server: Server) -> None:
        try:
            self._result = play_shard(self._shard, server, self)
        except Exception as error:  # as a traceback it would reach Ray's logs
            self._fault = server.link.scrub(f"it failed with {error!r}")

    def poll(self, start_at: float, ending: Ending | None) -> PollReply:
        self._polled_at, self._start, self._ending = clock(), start_at, self.ending() or ending
        result, fault = self._result, self._fault  # read first, so that no row can come after them
        rows = [self._rows.popleft() for _ in range(len(self._rows))]
        ids, records = array("q", (row[0] for row in rows)), b"".join(row[1] for row in rows)
        return PollReply(self._ready, ids, records, result.stats if result else self._stats, result, fault)


class WorkerService:
    """What the driver may call. Each call returns at once."""

    def __init__(self) -> None:
        self.to_play: SimpleQueue[tuple[_ShardRun, Server]] = SimpleQueue()

    def identify(self) -> tuple[str, str]:
        return __version__, network_id()

    def check_reach(self, server: Server) -> tuple[str, str | None]:
        """This host's address, and why it cannot reach the server, if so."""
        try:
            return [each.link.check_reach() for each in server.every][0], None  # noqa: RUF015 (all must be tried)
        except OSError as error:
            return socket.gethostname(), str(error)

    def clocks(self) -> tuple[float, float]:
        return clock(), time.time()

    def load(self, shard: Plan, number: int, run_id: str, give_up: GiveUp | None, sampling: Sampling) -> None:
        self._run = _ShardRun(shard, number, run_id, give_up, sampling)

    def begin(self, server: Server) -> None:
        self._run.poll(math.inf, None)
        self.to_play.put((self._run, server))

    def poll(self, start_at: float, ending: Ending | None) -> PollReply:
        return self._run.poll(start_at, ending)


def _answer_calls(service: WorkerService, parent: Connection) -> NoReturn:
    """The connection closes however the parent ends, and the load must end with it."""
    try:
        while True:
            message = parent.recv_bytes()
            try:
                name, arguments = pickle.loads(message)
                result = getattr(service, name)(*arguments)
            except Exception as error:
                cause = type(error).__name__
                result = RuntimeError(f"it failed with {cause}, perhaps since its packages differ from the driver's")
            parent.send(result)
    finally:
        os._exit(0)


def serve() -> NoReturn:
    service = WorkerService()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # nobody reads its stdout
    threading.Thread(target=_answer_calls, args=(service, parent_connection()), daemon=True).start()
    while True:
        shard_run, server = service.to_play.get()
        shard_run.play(server)


if __name__ == "__main__":
    from replayer.runners import worker  # what is pickled must have the name that the driver knows

    worker.serve()
