"""The simulated replica as an OpenAI-compatible server: a plain ASGI application, since it writes once a token."""

import asyncio
import errno
import gc
import math
import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import uvicorn

from replayer.core.errors import InputError
from replayer.core.limits import raise_file_limit
from replayer.core.settings import Replica
from replayer.simulator import wire
from replayer.simulator.hardware import QUEUE_FULL, EngineConfig, configure
from replayer.simulator.live import Generation, LiveEngine
from replayer.simulator.other_apis import MessagesBody, MessagesEncoder, ResponsesBody, ResponsesEncoder

BODY_LIMIT_BYTES = 16 * 2**20

Message = Mapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_BACKLOG = 4096
_Encoder = wire.ReplyEncoder | ResponsesEncoder | MessagesEncoder
_APIS: dict[str, tuple[type[wire.CompletionBody], type[_Encoder]]] = {
    "/v1/chat/completions": (wire.CompletionBody, wire.ReplyEncoder),
    "/v1/completions": (wire.CompletionBody, wire.ReplyEncoder),
    "/v1/responses": (ResponsesBody, ResponsesEncoder),
    "/v1/messages": (MessagesBody, MessagesEncoder),
}
_METHODS = {
    **dict.fromkeys(_APIS, "POST"),
    "/tokenize": "POST",
    "/v1/models": "GET",
    "/health": "GET",
    "/metrics": "GET",
}
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8")]


def serve(replica: Replica, host: str, port: int, on_ready: Callable[[str], None]) -> None:
    """Serve until a signal comes. `on_ready` gets the URL once requests are accepted; port 0 picks a free one."""
    config = uvicorn.Config(
        App(configure(replica)),
        http="httptools",
        ws="none",
        lifespan="off",
        interface="asgi3",
        access_log=False,
        log_config=None,
        proxy_headers=False,
        backlog=_BACKLOG,
    )
    raise_file_limit()
    with _listen(host, port) as listener:
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        _UvicornServer(config, lambda: on_ready(url)).run([listener])


class App:
    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._engine = LiveEngine(config)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        path = scope["path"]
        try:
            if path not in _METHODS:
                raise wire.HttpError(404, f"No such route. This server has {', '.join(_METHODS)}.")
            if scope["method"] != _METHODS[path]:
                raise wire.HttpError(405, f"{path} takes {_METHODS[path]}.")
            if (body := await _read(receive)) is None:
                return
            match path:
                case "/health":
                    await _respond(send, b"")
                case "/metrics":
                    await _respond(send, self._engine.metrics(), kind=b"text/plain; version=0.0.4; charset=utf-8")
                case "/v1/models":
                    await _respond(send, wire.models(self._config))
                case "/tokenize":
                    await _respond(send, wire.tokenize(body, self._config))
                case _:
                    shape, encoder = _APIS[path]
                    parsed = wire.parse_request(body, path != "/v1/completions", self._config, shape)
                    del body  # a long queue would otherwise hold every prompt
                    await self._generate(parsed, encoder(parsed, self._config.name), receive, send)
        except wire.HttpError as error:
            await _respond(send, error.body, error.status)

    async def _generate(self, parsed: wire.ParsedRequest, reply: _Encoder, receive: Receive, send: Send) -> None:
        generation = self._engine.submit(parsed)
        # The body has been read, so all that can still be received is the client's leaving.
        left = asyncio.ensure_future(receive())
        left.add_done_callback(lambda _: self._engine.close(generation))
        try:
            # With a queue limit, the status is not known until the request has been let in.
            if not parsed.stream or self._config.max_num_queued_reqs < math.inf:
                await generation.changed.wait()
            if generation.request.rejected:
                raise wire.HttpError(503, QUEUE_FULL)
            if parsed.stream:
                await _stream(generation, reply, send)
            elif not generation.closed:
                await _respond(send, reply.whole(generation.request))
        finally:
            left.cancel()


async def _stream(generation: Generation, reply: _Encoder, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    request, sent = generation.request, 0
    while sent < request.output_tokens:
        await generation.changed.wait()
        generation.changed.clear()
        if generation.closed:
            return
        events = reply.events(sent, generation.tokens, request)
        sent = generation.tokens
        await send({"type": "http.response.body", "body": events, "more_body": sent < request.output_tokens})


async def _read(receive: Receive) -> bytes | None:
    """The request's body, or None if the client left first."""
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        body += message["body"]
        if len(body) > BODY_LIMIT_BYTES:
            raise wire.HttpError(413, f"The body is larger than the limit of {BODY_LIMIT_BYTES // 2**20} MiB.")
        if not message["more_body"]:
            return bytes(body)
    return None


async def _respond(send: Send, body: bytes, status: int = 200, kind: bytes = b"application/json") -> None:
    headers = [(b"content-type", kind), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


class _UvicornServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, on_ready: Callable[[], None]) -> None:
        super().__init__(config)
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        gc.freeze()  # a full collection that walked every imported module would show as a gap in every stream
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn would wait for open requests, and an overloaded replica holds minutes of them.
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await super().shutdown(sockets)


def _listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise InputError(f"Port {port} does not exist. Choose one up to 65535, or 0 for any free one.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InputError(f"Port {port} on {host} is in use. Choose another, or 0 for any free one.") from None
        raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another host or port.") from None
