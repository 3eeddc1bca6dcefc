"""The driver's handle on one worker, wherever that runs."""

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
from replayer.runners.process import WorkerProcess

CALL_TIMEOUT_S = 8.0  # longer than a worker's lease, so one that is cut off has stopped before it is given up
_PINGS = 8


class WorkerLostError(Exception):
    """Its text says how."""


@dataclass(frozen=True)
class ClockOffset:
    """How far a worker's clocks are ahead of ours."""

    clock_s: float
    wall_s: float
    error_s: float


class WorkerHandle:
    """`send` may block for ever, as Ray's client does when it is cut off, so it has a thread that nobody waits for."""

    def __init__(self, send: Callable[[bytes], bytes], stop: Callable[[], None] = lambda: None) -> None:
        self.host = "local"
        self._send, self._stop, self._closed = send, stop, False
        self._calls: SimpleQueue[tuple[bytes, Future[bytes]] | None] = SimpleQueue()
        threading.Thread(target=self._send_calls, daemon=True).start()

    def call(self, name: str, *arguments: object) -> Future[bytes]:
        """Call a method of the worker's WorkerService."""
        future: Future[bytes] = Future()
        self._calls.put((pickle.dumps((name, arguments)), future))
        return future

    def close(self) -> None:
        self._closed = True
        self._calls.put(None)
        self._stop()

    def _send_calls(self) -> None:
        while (each := self._calls.get()) and not self._closed:
            message, future = each
            try:
                future.set_result(self._send(message))
            except Exception as error:
                future.set_exception(error)

    def offset(self) -> ClockOffset:
        """As NTP does it: the worker read its clocks at some time within the quickest of a few round trips."""
        offsets = []
        for _ in range(_PINGS):
            began = clock()
            its_clock, its_wall = call_result(self.call("clocks"))
            answered, wall = clock(), time.time()
            error_s = (answered - began) / 2
            offsets.append(ClockOffset(its_clock - (answered - error_s), its_wall - (wall - error_s), error_s))
        return min(offsets, key=lambda offset: offset.error_s)


def call_result(future: Future[bytes], timeout_s: float = CALL_TIMEOUT_S) -> Any:
    try:
        message = future.result(timeout_s)
    except Exception as error:  # Ray has many ways to say it
        if not future.done():
            raise WorkerLostError("it stopped answering") from None
        texts = [text for text in str(error).splitlines() if text.strip()] or [type(error).__name__]
        raise WorkerLostError(f"Ray says: {printable(texts[-1].strip().rstrip('.'), 300)}") from None
    if not message:
        raise WorkerLostError("its process died")
    if isinstance(value := pickle.loads(message), RuntimeError):
        raise WorkerLostError(str(value))
    return value


def start_local_worker() -> WorkerHandle:
    process = WorkerProcess()
    return WorkerHandle(process.call, process.close)
