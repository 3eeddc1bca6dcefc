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
from pathlib import Path
from queue import SimpleQueue
from typing import IO, NoReturn

from replayer.client.server import Server
from replayer.client.tally import GiveUp, Standing
from replayer.client.transport import clock
from replayer.core.journal import Row, packed
from replayer.core.tables import Ending, Plan
from replayer.core.version import __version__
from replayer.runners.local import Played, play_here
from replayer.runners.pipe import receive, send

LEASE_S = 5.0


@dataclass(frozen=True)
class News:
    """The answer to a poll. Each row is in one of them."""

    ready: bool
    request_ids: "array[int]"
    records: bytes
    standing: Standing | None
    played: Played | None  # in the last one
    fault: str | None


def whereabouts() -> str:
    """The same for processes to which `localhost` is the same."""
    with suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text()}{Path('/proc/self/ns/net').readlink()}"
    return socket.gethostname()


class _Shift:
    """The Overseer of one shard. The load's thread writes here, and the driver's polls read."""

    def __init__(self, shard: Plan, number: int, run_id: str, give_up: GiveUp | None) -> None:
        self.run_id, self.give_up = run_id, give_up
        self._shard, self._number, self._ids = shard, number, shard.column("request_id").data
        self._rows: deque[tuple[int, bytes]] = deque()
        self._ready, self._start, self._polled_at = False, math.inf, math.inf
        self._ending: Ending | None = None
        self._standing: Standing | None = None
        self._played: Played | None = None
        self._fault: str | None = None

    def start_at(self) -> float:
        self._ready = True
        return self._start

    def ending(self) -> Ending | None:
        return self._ending or ("worker_lost" if clock() - self._polled_at > LEASE_S else None)

    def record(self, row: Row) -> None:
        row.request_id, row.worker = self._ids[row.request_id], self._number
        self._rows.append((row.request_id, packed(row)))

    def hear(self, standing: Standing) -> None:
        self._standing = standing

    def play(self, server: Server) -> None:
        try:
            self._played = play_here(self._shard, server, self)
        except Exception as error:  # as a traceback it would reach Ray's logs
            self._fault = server.link.scrub(f"it failed with {error!r}")

    def poll(self, start_at: float, ending: Ending | None) -> News:
        self._polled_at, self._start, self._ending = clock(), start_at, self.ending() or ending
        played, fault = self._played, self._fault  # read first, so that no row can come after them
        rows = [self._rows.popleft() for _ in range(len(self._rows))]
        ids, records = array("q", (row[0] for row in rows)), b"".join(row[1] for row in rows)
        return News(self._ready, ids, records, played.standing if played else self._standing, played, fault)


class Desk:
    """What the driver may ask. Each call returns at once."""

    def __init__(self) -> None:
        self.shifts: SimpleQueue[tuple[_Shift, Server]] = SimpleQueue()

    def hello(self) -> tuple[str, str]:
        return __version__, whereabouts()

    def knock(self, server: Server) -> tuple[str, str | None]:
        """This host's address, and why it cannot reach the server, if so."""
        try:
            return server.link.knock(), None
        except OSError as error:
            return socket.gethostname(), str(error)

    def clocks(self) -> tuple[float, float]:
        return clock(), time.time()

    def load(self, shard: Plan, number: int, run_id: str, give_up: GiveUp | None) -> None:
        self._shift = _Shift(shard, number, run_id, give_up)

    def begin(self, server: Server) -> None:
        self._shift.poll(math.inf, None)
        self.shifts.put((self._shift, server))

    def poll(self, start_at: float, ending: Ending | None) -> News:
        return self._shift.poll(start_at, ending)


def _answer(desk: Desk, questions: IO[bytes], answers: IO[bytes]) -> NoReturn:
    """The pipes close however the parent ends, and the load must end with it."""
    try:
        while True:
            message = receive(questions)
            try:
                name, arguments = pickle.loads(message)
                answer = getattr(desk, name)(*arguments)
            except Exception as error:
                answer = RuntimeError(f"it failed with {type(error).__name__}; are its packages those of the driver?")
            send(answers, pickle.dumps(answer))
    finally:
        os._exit(0)


def serve() -> NoReturn:
    desk, answers = Desk(), os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # so that no stray print can pass for an answer
    threading.Thread(target=_answer, args=(desk, sys.stdin.buffer, answers), daemon=True).start()
    while True:
        shift, server = desk.shifts.get()
        shift.play(server)


if __name__ == "__main__":
    from replayer.runners import worker  # what is pickled must have the name that the driver knows

    worker.serve()
