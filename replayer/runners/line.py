"""The driver's line to one worker, wherever that runs."""

import pickle
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass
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


@dataclass
class Line:
    post: Callable[[bytes], Future[bytes]]
    close: Callable[[], None]
    host: str = "local"

    def ask(self, name: str, *arguments: object) -> Future[bytes]:
        """Call a method of the worker's Desk."""
        try:
            return self.post(pickle.dumps((name, arguments)))
        except Exception as error:  # Ray's client raises at once when it has lost its cluster
            failed: Future[bytes] = Future()
            failed.set_exception(error)
            return failed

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
        message = asked.result(max(0.0, patience_s))
    except (Exception, CancelledError) as error:  # Ray has many ways to say it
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
    pipe, thread = Pipe(), ThreadPoolExecutor(1)

    def close() -> None:
        pipe.close()
        thread.shutdown(cancel_futures=True)

    return Line(lambda message: thread.submit(pipe.ask, message), close)
