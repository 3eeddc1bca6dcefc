"""The httpx transport: for proxies and HTTP/2, and the reference that the fast one is tested against."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, Literal

import httpx

from replayer.client.link import Link
from replayer.client.transport import DONE_GRACE_S, IDLE_S, Exchange, clock, loop_pause, start_task
from replayer.core.outcome import Outcome

_LEAST_CLIENTS = 32  # used in turn, so that a balancer which chooses by connection has enough to spread
_NOT_HTTP = ("illegal", "bad ", "conflicting", "malformed")  # how h11 opens its complaints


class HttpxTransport:
    """A client for each open stream: httpx searches a shared pool in time that grows with its size."""

    timestamps: Literal["kernel", "user"] = "user"

    def __init__(self, links: Sequence[Link]) -> None:
        """A link for each endpoint."""
        self.finished: list[Exchange] = []
        self._links = links
        self._idle = defaultdict[tuple[int, int], deque[httpx.AsyncClient]](deque)  # by endpoint and URL
        self._tasks: set[asyncio.Task[None]] = set()

    def _client(self, endpoint: int) -> httpx.AsyncClient:
        limits = httpx.Limits(keepalive_expiry=IDLE_S)
        return httpx.AsyncClient(http2=True, timeout=None, limits=limits, **self._links[endpoint].httpx_options())

    def send(self, exchange: Exchange) -> None:
        start_task(self._exchange(exchange), exchange, self._tasks, self.finished)

    async def _exchange(self, exchange: Exchange) -> None:
        idle, reply = self._idle[exchange.endpoint, exchange.url_index], exchange.reply
        client: httpx.AsyncClient | None = None
        reusable = False
        url = self._links[exchange.endpoint].addresses[exchange.url_index].url(exchange.route)
        body = exchange.body if exchange.upload is None else b"".join(exchange.upload)
        dialled_at: float | None = None

        async def trace(event: str, _: Any) -> None:
            nonlocal dialled_at
            if event.endswith("connect_tcp.started"):
                dialled_at = clock()
            elif event.endswith("send_request_headers.started"):
                exchange.sent_at = clock()
                exchange.connect_s = exchange.sent_at - (dialled_at or exchange.sent_at)

        try:
            client = idle.popleft() if len(idle) >= _LEAST_CLIENTS else self._client(exchange.endpoint)
            async with (
                asyncio.timeout(None) as grace,
                client.stream(
                    "POST", url, content=body, headers=exchange.headers, extensions={"trace": trace}
                ) as response,
            ):
                reply.begin(response.status_code, response.headers.raw)
                async for data in response.aiter_raw():
                    reply.feed(data, clock())
                    if reply.outcome is not None:
                        break
                    if reply.done and grace.when() is None:
                        grace.reschedule(asyncio.get_running_loop().time() + DONE_GRACE_S)
                else:
                    reusable = True
            reply.end(clock())
        except (httpx.ConnectError, httpx.ProxyError) as error:
            exchange.sent_at = None  # what was written, if anything, was for the proxy
            exchange.fail_to_connect(error)
        except OSError as error:  # the grace running out, a TLS fault, or no descriptor for one of httpx's imports
            if exchange.sent_at is None:
                exchange.fail_to_connect(error)
            reply.end(clock(), broken=True)
        except httpx.HTTPError as error:
            if isinstance(error, httpx.RemoteProtocolError) and "too long" in str(error):
                reply.fail(Outcome.TOO_LARGE, "headers passed httpx's limit", clock())
            elif isinstance(error, httpx.RemoteProtocolError) and str(error).startswith(_NOT_HTTP):
                reply.fail(Outcome.MALFORMED, f"not valid HTTP: {error}", clock())
            reply.end(clock(), broken=True)
        finally:
            if client and reusable:
                idle.append(client)
            elif client:  # on HTTP/2 httpx drops a stream without telling the server, which would go on generating
                await client.aclose()

    def expect(self, requests: int) -> bool:
        # httpx cannot connect ahead, but making its first client imports a good deal.
        if not self._idle[0, 0] and not self._tasks:
            self._idle[0, 0].append(self._client(0))
        return True

    def read(self, between: Callable[[], None]) -> None:
        """The event loop has done it."""

    async def pause(self, most_s: float) -> float:
        return await loop_pause(most_s)

    async def close(self) -> None:
        while self._tasks:
            for task in (await asyncio.wait(self._tasks, timeout=0.5))[1]:
                task.cancel()  # again: one that lands while httpx connects can be lost
        for idle in self._idle.values():
            for client in idle:
                await client.aclose()
