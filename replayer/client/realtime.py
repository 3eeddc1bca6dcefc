"""Live audio sessions, over WebSocket. They share the event loop with whichever transport sends the other requests."""

import asyncio
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from replayer.client.address import Address
from replayer.client.link import Link
from replayer.client.transport import Exchange, Transport, clock, start_task
from replayer.core.outcome import Outcome
from replayer.protocols.realtime import FRAME_S, Realtime, lag_s
from replayer.protocols.reply import MAX_EVENT_BYTES, Reply

_CLOSE_S = 0.05  # for the server to answer our closing frame
_NOT_FOR_WEBSOCKET = ("content-type", "accept", "accept-encoding")


class Speech(NamedTuple):
    api: Realtime
    frames: Iterable[bytes]  # of PCM, each FRAME_S long
    seconds: float


async def converse(link: Link, address: Address, exchange: Exchange, speech: Speech) -> None:
    """Leaves the reply with an outcome. The speaker starts when the session is due, however slow the handshake."""
    from websockets.asyncio.client import connect
    from websockets.exceptions import ConnectionClosed, InvalidHandshake, InvalidStatus

    class Unredirected(connect):
        def process_redirect(self, exc: Exception) -> Exception:  # so that no key travels to another host
            return exc

    reply, began = exchange.reply, clock()
    headers = {
        name: value for name, value in (link.headers | exchange.headers).items() if name not in _NOT_FOR_WEBSOCKET
    }
    options: dict[str, Any] = {"additional_headers": headers, "user_agent_header": None, "compression": None}
    options |= {"proxy": link.proxy, "ssl": link.tls if address.secure else None, "max_size": MAX_EVENT_BYTES}
    options |= {"open_timeout": None, "ping_interval": None, "close_timeout": _CLOSE_S}
    try:
        socket = await Unredirected(f"ws{address.url(exchange.route).removeprefix('http')}", **options)
    except InvalidStatus as refusal:
        exchange.sent_at = began
        reply.begin(refusal.response.status_code, ())
        reply.feed(bytes(refusal.response.body or b""), clock())
        reply.end(clock())
        return
    except (OSError, InvalidHandshake) as error:
        exchange.fail_to_connect(error)
        return
    exchange.sent_at = clock()
    exchange.connect_s, sizes = exchange.sent_at - began, list[int]()
    assert socket.response
    reply.begin(200, [(name.encode(), value.encode()) for name, value in socket.response.headers.raw_items()])

    async def speak() -> None:
        with suppress(ConnectionClosed):  # the reader reports it
            for event in speech.api.opening():
                await socket.send(event, text=True)
            for number, frame in enumerate(speech.frames, 1):
                await asyncio.sleep(exchange.due_at + min(number * FRAME_S, speech.seconds) - clock())
                await socket.send(speech.api.append(frame), text=True)
            await socket.send(speech.api.closing, text=True)

    speaker = None
    try:
        while reply.outcome is None and not reply.finish_reason:
            payload, before = await socket.recv(decode=False), reply.text_bytes
            reply.event(payload, clock())
            sizes += [reply.text_bytes - before] * (len(reply.stamps) - len(sizes))
            speaker = speaker or asyncio.create_task(speak())
        if (done_at := reply.silent_at) and done_at < exchange.due_at + speech.seconds - FRAME_S:
            reply.fail(Outcome.CUT, "the server ended the transcription before the audio did", done_at)
        reply.end(clock())
        if reply.outcome is Outcome.OK:
            reply.end_at = done_at
            reply.lag_s = lag_s([at - exchange.due_at for at in reply.stamps], sizes, speech.seconds)
            await socket.close()
    except ConnectionClosed as closed:
        code = closed.rcvd.code if closed.rcvd else "none"
        reply.fail(Outcome.CUT, f"the server closed the session before its final text (code {code})", clock())
    finally:
        if speaker:
            speaker.cancel()
        socket.transport.close()


def trial(link: Link, address: Address, api: Realtime, timeout_s: float) -> Reply:
    """Half a second of silence, all at once. The reply's times count from the start."""
    exchange = Exchange(0, clock() - 1, 0, api.route, b"", reply := Reply(api.decoder, 0))

    async def within_time() -> None:
        try:
            await asyncio.wait_for(converse(link, address, exchange, Speech(api, [bytes(3200)] * 5, 0.5)), timeout_s)
        except TimeoutError:
            reply.fail(Outcome.TIMEOUT, "timed out", clock())

    with ThreadPoolExecutor(1) as pool:  # the caller may have a loop of its own, as in a notebook
        pool.submit(asyncio.run, within_time()).result()
    reply.end_at = (reply.end_at or 0) - exchange.due_at - 1
    return reply


class WithRealtime:
    def __init__(self, inner: Transport, links: Sequence[Link]) -> None:
        self.finished, self.timestamps = inner.finished, inner.timestamps
        self.expect, self.read, self.pause = inner.expect, inner.read, inner.pause
        self._inner, self._links, self._tasks = inner, links, set[asyncio.Task[None]]()

    def send(self, exchange: Exchange) -> None:
        if exchange.speech is None:
            self._inner.send(exchange)
            return
        link = self._links[exchange.endpoint]
        session = converse(link, link.addresses[exchange.url_index], exchange, exchange.speech)
        start_task(session, exchange, self._tasks, self.finished)

    async def close(self) -> None:
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._inner.close()
