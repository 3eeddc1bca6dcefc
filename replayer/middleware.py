"""ASGI middleware that records a footprint of each request: counts and labels, and never text.

It runs inside other people's servers, so it imports nothing heavy, and no fault of its own may reach a request.
"""

import asyncio
import atexit
import hmac
import logging
import os
import re
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Row = dict[str, Any]

MOST_HELD_BYTES = 16 * 2**20
MOST_WAITING_ROWS = 50_000

_ROUTES = ("/completions", "/responses", "/v1/messages")
_CREDENTIAL = re.compile("auth|key|token|cookie|secret|password|jwt")
_LABEL_LENGTH = 128
_PAUSE_S = 0.2
_FLUSH_S = 2.0
_log = logging.getLogger("replayer.middleware")

_Count = Annotated[int, msgspec.Meta(ge=0, le=100_000_000)] | None


class _Ask(msgspec.Struct):
    model: str | None = None
    priority: int | str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: _Count = None
    completion_tokens: _Count = None
    input_tokens: _Count = None  # the Responses API's names
    output_tokens: _Count = None


class _Answer(msgspec.Struct):
    model: str | None = None
    usage: _Usage | None = None
    response: "_Answer | None" = None


_read_ask = msgspec.json.Decoder(_Ask).decode
_read_answer = msgspec.json.Decoder(_Answer).decode
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class Footprints:
    """Wraps an ASGI application. An argument that is not given is read from REPLAYER_FOOTPRINTS_<NAME>."""

    def __init__(
        self,
        app: Callable[[Message, Receive, Send], Awaitable[None]],
        file: str | Path | None = None,
        *,
        tenant_header: str | None = None,
        scenario_header: str | None = None,
        region: str | None = None,
        salt: str | None = None,
    ) -> None:
        def setting(name: str, given: object, default: str = "") -> str:
            return str(given or os.environ.get(f"REPLAYER_FOOTPRINTS_{name}") or default)

        self.app = app
        self._writer = _Writer(setting("FILE", file, "footprints.jsonl"))
        self._region = _label(setting("REGION", region))
        self._salt = setting("SALT", salt).encode(errors="replace")
        self._headers: dict[bytes, tuple[str, bool]] = {}
        for label, given in ("tenant", tenant_header), ("scenario", scenario_header):
            name = setting(f"{label.upper()}_HEADER", given, f"x-{label}").strip().lower()
            if (secret := bool(_CREDENTIAL.search(name))) and not self._salt:
                _log.warning("No %s is recorded: its header may hold a key. Set REPLAYER_FOOTPRINTS_SALT.", label)
            else:
                self._headers[name.encode(errors="replace")] = label, secret

    @property
    def counts(self) -> dict[str, int]:
        """This process's requests so far: `recorded`, and each reason for leaving one out."""
        return {reason: count for reason, count in self._writer.counts.copy().items() if count}

    def flush(self) -> None:
        """Write the rows that are waiting, giving up after two seconds."""
        self._writer.flush()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._lifespan(scope, receive, send)
        if scope.get("method") != "POST" or not scope.get("path", "").rstrip("/").endswith(_ROUTES):
            return await self.app(scope, receive, send)
        call = _Call(receive, send)
        try:
            await self.app(scope, call.receive, call.send)
        finally:
            # All parsing waits until now, when the client has its answer.
            try:
                self._writer.add(self._row(scope, call))
            except Exception:
                self._writer.add({"timestamp_ms": call.timestamp_ms, "left_out": "unreadable"})

    async def _lifespan(self, scope: Message, receive: Receive, send: Send) -> None:
        async def flushing(message: Message) -> None:
            # uvicorn ends by raising its signal again, so atexit does not run.
            if message["type"].startswith("lifespan.shutdown"):
                with suppress(Exception):
                    await asyncio.to_thread(self.flush)
            await send(message)

        await self.app(scope, receive, flushing)

    def _row(self, scope: Message, call: "_Call") -> Row:
        row: Row = {"timestamp_ms": call.timestamp_ms, "tenant": None, "scenario": None, "region": self._region}
        for name, value in scope.get("headers", ()):
            if name in self._headers and value:
                label, secret = self._headers[name]
                text = hmac.digest(self._salt, value, "sha256").hex()[:12] if secret else value.decode(errors="replace")
                row[label] = _label(text)
        if call.status and call.status != 200:
            return row | {"left_out": f"status_{call.status}"}
        if scope["path"].rstrip("/").endswith("/v1/messages"):
            return row | {"left_out": "other_api"}
        if call.fault or not (found := call.usage()):
            return row | {"left_out": call.fault or ("no_usage" if call.whole else "unfinished")}
        try:
            ask = _read_ask(call.asked)
        except _UNREADABLE:
            ask = _Ask()
        model, input_tokens, output_tokens = found
        return row | {
            "model": _label(ask.model or model),
            "input_tokens": input_tokens,
            "output_tokens": output_tokens,
            "stream": call.streamed,
            "priority": None if ask.priority is None else _label(str(ask.priority)),
            "cut_short": not call.whole,
        }


class _Call:
    """Passes a request's messages on as they are, and keeps only what may hold its counts."""

    __slots__ = (
        "_receive",
        "_send",
        "asked",
        "counted",
        "fault",
        "held",
        "status",
        "streamed",
        "timestamp_ms",
        "whole",
    )

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self.timestamp_ms = time.time_ns() // 1000 / 1000
        self.asked = bytearray()
        self.held = bytearray()  # a stream's unfinished line, or all of another answer
        self.counted = b""  # a stream's last lines that spoke of tokens
        self.status, self.streamed, self.whole, self.fault = 0, False, False, ""

    async def receive(self) -> Message:
        message = await self._receive()
        with suppress(Exception):
            if len(self.asked) + len(body := message.get("body", b"")) <= MOST_HELD_BYTES:
                self.asked += body
        return message

    async def send(self, message: Message) -> None:
        # An outer middleware may change a message in place, as Starlette's gzip does.
        body, more = message.get("body"), message.get("more_body")
        opening = None if self.status else (message.get("status", 0), message.get("headers"))
        if opening and isinstance(opening[1], list):
            opening = opening[0], opening[1].copy()
        await self._send(message)
        try:
            if opening:
                self._open(*opening)
            else:
                self._note(body or b"")
                # Many clients hang up at [DONE], before the response itself has ended.
                self.whole = not more or (body.endswith(b"[DONE]\n\n") if body else self.whole)
        except Exception:
            self.fault = "unreadable"

    def _open(self, status: int, headers: Any) -> None:
        self.status = status
        for name, value in headers or ():
            if name.lower() == b"content-type":
                self.streamed = b"event-stream" in value.lower()
            elif name.lower() == b"content-encoding" and value != b"identity":
                self.fault = "compressed"

    def _note(self, body: bytes) -> None:
        if self.fault:
            return
        if len(self.held) + len(body) > MOST_HELD_BYTES:
            self.fault, self.held = "too_large", bytearray()
        elif self.streamed and (end := body.rfind(b"\n") + 1):
            lines = bytes(self.held) + body[:end]
            self.held[:] = body[end:]
            if b'completion_tokens"' in lines or b'output_tokens"' in lines:
                self.counted = lines
        else:
            self.held += body

    def usage(self) -> tuple[str | None, int, int] | None:
        """The model and the two counts, as the server last gave them."""
        texts = (self.counted + self.held).splitlines() if self.streamed else [bytes(self.held)]
        for text in reversed(texts):
            if b'"usage"' in text:
                with suppress(*_UNREADABLE):
                    answer = _read_answer(text.removeprefix(b"data:"))
                    answer = answer.response or answer
                    if usage := answer.usage:
                        if usage.prompt_tokens is not None and usage.completion_tokens is not None:
                            return answer.model, usage.prompt_tokens, usage.completion_tokens
                        if usage.input_tokens is not None and usage.output_tokens is not None:
                            return answer.model, usage.input_tokens, usage.output_tokens
        return None


def _label(text: str | None) -> str | None:
    return (text or "")[:_LABEL_LENGTH].encode(errors="replace").decode().strip() or None


class _Writer:
    """Appends rows from a thread of its own, so that a slow disk never holds up the event loop."""

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._pid = 0
        self._reset()
        atexit.register(self.flush)

    def _reset(self) -> None:
        self.counts: Counter[str] = Counter()
        self._rows: deque[Row] = deque()
        self._waiting, self._writing = threading.Event(), threading.Lock()
        self._warned: dict[str, int] = {}

    def add(self, row: Row) -> None:
        if self._pid != os.getpid():  # a forked worker has its parent's state, and none of its threads
            self._pid = os.getpid()
            self._reset()
            with suppress(RuntimeError):
                threading.Thread(target=self._work, name="footprints", daemon=True).start()
        if len(self._rows) >= MOST_WAITING_ROWS:
            self.counts["disk_too_slow"] += 1
            return
        self._rows.append(row)
        if not self._waiting.is_set():
            self._waiting.set()

    def flush(self) -> None:
        if self._pid == os.getpid() and self._writing.acquire(timeout=_FLUSH_S):
            try:
                self._drain()
            finally:
                self._writing.release()

    def _work(self) -> None:
        while self._waiting.wait():
            self._waiting.clear()
            self.flush()
            time.sleep(_PAUSE_S)

    def _drain(self) -> None:
        rows = [self._rows.popleft() for _ in range(len(self._rows))]
        kept, left_out = [row for row in rows if "left_out" not in row], [row for row in rows if "left_out" in row]
        self.counts.update(row["left_out"] for row in left_out)
        cause = ""
        try:
            self._append(kept, "")
            self.counts["recorded"] += len(kept)
        except (OSError, ValueError) as error:
            self.counts["not_written"] += len(kept)
            cause = f" ({error})"
        with suppress(OSError, ValueError):
            self._append(left_out, ".left-out")
        for reason, count in self.counts.copy().items():
            if reason != "recorded" and count >= self._warned.get(reason, 1):
                self._warned[reason] = 10 * count
                why = reason + (cause if reason == "not_written" else "")
                _log.warning("Requests left out of the footprints so far: %d for %s.", count, why)

    def _append(self, rows: list[Row], suffix: str) -> None:
        if not rows:
            return
        lines = msgspec.json.Encoder().encode_lines(rows)
        # Opened each time, so that the file can be moved away or its folder mended while the server runs.
        path = Path(time.strftime(self._pattern, time.gmtime()) + suffix)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab", buffering=0) as file:
            if sys.platform != "win32":
                with suppress(ImportError, OSError):  # not every system or file system has locks
                    import fcntl

                    fcntl.flock(file, fcntl.LOCK_EX)
            size = os.fstat(file.fileno()).st_size
            if file.write(lines) != len(lines):
                file.truncate(size)  # half a line would make the whole file unreadable
                raise OSError(f"no room left for {path}")
