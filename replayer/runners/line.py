"""The driver's line to one worker, wherever that runs."""

import pickle
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from replayer.client.transport import clock
from replayer.core.text import printable
from replayer.runners.pipe import Pipe

PATIENCE_S = 8.0  # longer than a worker's lease, so one that is cut off has stopped before it is given up
_PINGS = 8


class WorkerLostError(Exception):
    """Its text says how."""


@dataclass(frozen=True)
class Offset:
    """How far a worker's clocks are ahead of ours."""

    clock_s: float
    wall_s: float
    error_s: float


class Line:
    """`call` may block for ever, as Ray's client does when it is cut off, so it has a thread that nobody waits for."""

    def __init__(self, call: Callable[[bytes], bytes], hang_up: Callable[[], None] = lambda: None) -> None:
        self.host = "local"
        self._call, self._hang_up, self._closed = call, hang_up, False
        self._asked: SimpleQueue[tuple[bytes, Future[bytes]] | None] = SimpleQueue()
        threading.Thread(target=self._carry, daemon=True).start()

    def ask(self, name: str, *arguments: object) -> Future[bytes]:
        """Call a method of the worker's Desk."""
        asked: Future[bytes] = Future()
        self._asked.put((pickle.dumps((name, arguments)), asked))
        return asked

    def close(self) -> None:
        self._closed = True
        self._asked.put(None)
        self._hang_up()

    def _carry(self) -> None:
        while (each := self._asked.get()) and not self._closed:
            message, asked = each
            try:
                asked.set_result(self._call(message))
            except Exception as error:
                asked.set_exception(error)

    def offset(self) -> Offset:
        """As NTP does it: the worker read its clocks at some time within the quickest of a few round trips."""
        offsets = []
        for _ in range(_PINGS):
            asked = clock()
            its_clock, its_wall = answer(self.ask("clocks"))
            answered, wall = clock(), time.time()
            error_s = (answered - asked) / 2
            offsets.append(Offset(its_clock - (answered - error_s), its_wall - (wall - error_s), error_s))
        return min(offsets, key=lambda offset: offset.error_s)


def answer(asked: Future[bytes], patience_s: float = PATIENCE_S) -> Any:
    try:
        message = asked.result(patience_s)
    except Exception as error:  # Ray has many ways to say it
        if not asked.done():
            raise WorkerLostError("it stopped answering") from None
        said = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
        raise WorkerLostError(f"Ray says: {printable(said[-1].strip().rstrip('.'), 300)}") from None
    if not message:
        raise WorkerLostError("its process died")
    if isinstance(value := pickle.loads(message), RuntimeError):
        raise WorkerLostError(str(value))
    return value


def process_line() -> Line:
    pipe = Pipe()
    return Line(pipe.ask, pipe.close)
