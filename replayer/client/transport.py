"""What the scheduler and the transports share."""

import asyncio
import errno
import time
from collections.abc import Callable, Coroutine
from typing import Any, Literal, Protocol

from replayer.core.outcome import Outcome
from replayer.core.pieces import Pieces
from replayer.protocols.reply import Reply

clock = time.perf_counter

IDLE_S = 3.0  # servers close idle connections at 5 s; retiring ours first avoids the race
DONE_GRACE_S = 1.0  # how long after [DONE] a server may take to end the body
_OUR_LIMITS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.EADDRINUSE, errno.ENOBUFS, errno.ENOMEM)


class Exchange:
    """A request on its way. The transport appends it to its `finished` list once `reply.outcome` is set."""

    __slots__ = (
        "body",
        "connect_s",
        "due_at",
        "endpoint",
        "hang_up",
        "headers",
        "reply",
        "request_id",
        "route",
        "sent_at",
        "speech",
        "upload",
        "url_index",
    )

    def __init__(self, request_id: int, due_at: float, url_index: int, route: str, body: bytes, reply: Reply) -> None:
        self.request_id = request_id
        self.due_at = due_at
        self.url_index = url_index
        self.route = route
        self.body = body
        self.upload: Pieces | None = None  # in place of the body, for one that is too large to join
        self.speech: Any = None  # likewise, the `realtime.Speech` of a live session
        self.endpoint = 0
        self.reply = reply
        self.headers: dict[str, str] = {}  # beyond the link's, or in place of them
        self.sent_at: float | None = None
        self.connect_s = 0.0
        self.hang_up: Callable[[], object] | None = None  # closing the socket is what makes a server stop generating

    def abandon(self, outcome: Outcome, message: str) -> None:
        if self.reply.done:
            self.reply.end(clock())
        self.reply.fail(outcome, message, clock())
        if self.hang_up:
            self.hang_up()

    def fail_to_connect(self, error: BaseException) -> None:
        cause: BaseException | None = error
        while cause is not None and not getattr(cause, "errno", None):
            cause = (
                cause.exceptions[0] if isinstance(cause, BaseExceptionGroup) else cause.__cause__ or cause.__context__
            )
        kind = Outcome.CLIENT_LIMIT if getattr(cause, "errno", None) in _OUR_LIMITS else Outcome.CONNECT_ERROR
        self.reply.fail(kind, str(cause or error) or type(error).__name__, clock())


class Transport(Protocol):
    finished: list[Exchange]
    timestamps: Literal["kernel", "user"]

    def send(self, exchange: Exchange) -> None: ...

    def expect(self, requests: int) -> bool:
        """Open connections ahead for this many requests. True once they are open."""

    def read(self, between: Callable[[], None]) -> None:
        """Take in what has arrived, calling `between` now and then so that no request leaves late."""

    async def pause(self, most_s: float) -> float:
        """Let the loop run for `most_s` at most, and return how long it meant to."""

    async def close(self) -> None: ...


def start_task(
    work: Coroutine[Any, Any, None], exchange: Exchange, tasks: set[asyncio.Task[None]], finished: list[Exchange]
) -> None:
    """For a transport with a task for each exchange. To hang up is to cancel it."""

    def finish(_: object) -> None:
        tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):  # a request must never be left without an outcome
            exchange.reply.fail(Outcome.MALFORMED, f"{type(error).__name__}: {error}", clock())
        exchange.hang_up = None
        finished.append(exchange)

    tasks.add(task := asyncio.create_task(work))
    task.add_done_callback(finish)
    exchange.hang_up = task.cancel


async def loop_pause(most_s: float) -> float:
    """Wait in the event loop. Its timers round to milliseconds, so the last two pass in short, exact naps."""
    if most_s > 0.002:
        meant_s = min(most_s - 0.001, 0.005)
        await asyncio.sleep(meant_s)
        return meant_s
    meant_s = min(most_s, 0.0001)
    if meant_s > 0:
        time.sleep(meant_s)
    await asyncio.sleep(0)
    return max(meant_s, 0.0)
