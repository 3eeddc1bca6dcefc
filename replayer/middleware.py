"""ASGI middleware that records a footprint of each request: counts and labels, and never text or media.

It runs inside other people's servers, so it imports nothing heavy, and no fault of its own may reach a request.
"""

import asyncio
import atexit
import binascii
import hmac
import logging
import math
import os
import re
import struct
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterator, MutableMapping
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

_KINDS = {  # by the end of the route; text generation is ""
    **dict.fromkeys(("/completions", "/responses", "/v1/messages"), ""),
    **dict.fromkeys(("/rerank", "/reranking"), "rerank"),
    "/embeddings": "embeddings",
    "/audio/transcriptions": "transcriptions",
}
_END_BYTES = 16 * 2**10  # of each end of an upload, and of an answer that is mostly vectors, documents or transcript
_MOST_VALUES = 200_000  # in a body whose parts are counted, since each becomes an object
_MOST_MEASURED = 16  # of a request's images
_IMAGE_HEAD_CHARS = (256, 256 * 2**10)  # a JPEG's size comes after its metadata
_REALTIME_HZ = 16_000
_CREDENTIAL = re.compile("auth|key|token|cookie|secret|password|jwt")
_LABEL_LENGTH = 128
_PAUSE_S = 0.2
_FLUSH_S = 2.0
_log = logging.getLogger("replayer.middleware")

_Count = Annotated[int, msgspec.Meta(ge=0, le=100_000_000)] | None


class _Part(msgspec.Struct, gc=False):
    """A message or a part of one. What is Raw is not copied."""

    type: str | None = None
    content: msgspec.Raw = msgspec.Raw()
    output: msgspec.Raw = msgspec.Raw()  # of a tool, in the Responses API
    image_url: msgspec.Raw = msgspec.Raw()
    source: msgspec.Raw = msgspec.Raw()  # the Messages API's name


class _Labels(msgspec.Struct):
    model: str | None = None
    priority: int | str | None = None


class _Ask(_Labels):
    messages: list[_Part] | None = None
    input: msgspec.Raw = msgspec.Raw()
    documents: msgspec.Raw = msgspec.Raw()
    texts: msgspec.Raw = msgspec.Raw()  # Text Embeddings Inference's name for the documents


class _Usage(msgspec.Struct):
    prompt_tokens: _Count = None
    completion_tokens: _Count = None
    input_tokens: _Count = None  # the names of the Responses and Messages APIs
    output_tokens: _Count = None
    cache_read_input_tokens: _Count = None  # the Messages API leaves these two out of `input_tokens`
    cache_creation_input_tokens: _Count = None


class _Answer(msgspec.Struct):
    model: str | None = None
    usage: _Usage | None = None
    response: "_Answer | None" = None
    message: "_Answer | str | None" = None


class _Event(msgspec.Struct):
    type: str = ""
    model: str | None = None
    session: _Labels | None = None
    audio: msgspec.Raw = msgspec.Raw()


_read_labels = msgspec.json.Decoder(_Labels).decode
_read_ask = msgspec.json.Decoder(_Ask).decode
_read_parts = msgspec.json.Decoder(list[_Part]).decode
_read_items = msgspec.json.Decoder(list[msgspec.Raw]).decode
_read_answer = msgspec.json.Decoder(_Answer).decode
_read_event = msgspec.json.Decoder(_Event).decode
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
        path = scope.get("path", "").rstrip("/")
        call: _Call | _Session
        if scope["type"] == "websocket" and path.endswith("/realtime"):
            call = _Session(receive, send)
        elif scope.get("method") == "POST" and (route := next(filter(path.endswith, _KINDS), None)):
            call = _OtherCall(receive, send, _KINDS[route]) if _KINDS[route] else _Call(receive, send)
        else:
            return await self.app(scope, receive, send)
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

    def _row(self, scope: Message, call: "_Call | _Session") -> Row:
        row: Row = {"timestamp_ms": call.timestamp_ms, "tenant": None, "scenario": None, "region": self._region}
        for name, value in scope.get("headers", ()):
            if name in self._headers and value:
                label, secret = self._headers[name]
                text = hmac.digest(self._salt, value, "sha256").hex()[:12] if secret else value.decode(errors="replace")
                row[label] = _label(text)
        return row | call.footprint()


class _Call:
    """Passes a request's messages on as they are, and keeps only what may hold its counts."""

    __slots__ = (
        "_receive",
        "_send",
        "asked",
        "counted",
        "fault",
        "first",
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
        self.first = b""  # and its first such lines, where the Messages API counts the input
        self.status, self.streamed, self.whole, self.fault = 0, False, False, ""

    async def receive(self) -> Message:
        message = await self._receive()
        with suppress(Exception):
            self._hear(message.get("body", b""))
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

    def _hear(self, body: bytes) -> None:
        if len(self.asked) + len(body) <= MOST_HELD_BYTES:
            self.asked += body
        else:
            self.asked[:] = b"?"  # no longer JSON, whatever follows

    def _note(self, body: bytes) -> None:
        if self.fault:
            return
        if len(self.held) + len(body) > MOST_HELD_BYTES:
            self.fault, self.held = "too_large", bytearray()
        elif self.streamed and (end := body.rfind(b"\n") + 1):
            lines = bytes(self.held) + body[:end]
            self.held[:] = body[end:]
            if b'completion_tokens"' in lines or b'output_tokens"' in lines:
                self.counted, self.first = lines, self.first or lines
        else:
            self.held += body

    def footprint(self) -> Row:
        if self.status and self.status != 200:
            return {"left_out": f"status_{self.status}"}
        if self.fault or not (counts := self._counts()):
            return {"left_out": self.fault or ("no_usage" if self.whole else "unfinished")}
        ask, sizes = self._asked()
        priority = None if ask.priority is None else _label(str(ask.priority))
        model = _label(ask.model or counts.get("model"))
        return (
            counts
            | {"model": model, "stream": self.streamed, "priority": priority, "cut_short": not self.whole}
            | sizes
        )

    def _asked(self) -> tuple[_Labels, Row]:
        if len(self.asked) < 3 * _MOST_VALUES or self.asked.count(b",") < _MOST_VALUES:
            try:
                ask = _read_ask(self.asked)
                return ask, self._sizes(ask)
            except _UNREADABLE:
                pass
        try:
            return _read_labels(self.asked), {}
        except _UNREADABLE:
            return _Labels(), {}

    def _sizes(self, ask: _Ask) -> Row:
        images = list(_images(ask.messages or _parts(ask.input)))
        if not images:
            return {}
        row = {"images": len(images)}
        if known := [size for image in images[:_MOST_MEASURED] if (size := _measured(image))]:
            widths, heights = zip(*known, strict=True)
            pixels = sum(width * height for width, height in known) / len(known)
            width = max(round(math.sqrt(pixels * sum(widths) / sum(heights))), 1)
            row |= {"image_width": width, "image_height": max(round(pixels / width), 1)}
        return row

    def _counts(self) -> Row | None:
        """The model and the two counts, as the server last gave them."""
        texts = (self.counted + self.held).splitlines() if self.streamed else [bytes(self.held)]
        for model, usage in _usages(reversed(texts)):
            inputs, outputs = usage.prompt_tokens, usage.completion_tokens
            if inputs is None or outputs is None:
                inputs, outputs = _inputs(usage), usage.output_tokens
                if not inputs:
                    model, opening = next(_usages(iter(self.first.splitlines())), (model, usage))
                    inputs = _inputs(opening)
            if inputs is not None and outputs is not None:
                return {"model": model, "input_tokens": inputs, "output_tokens": outputs}
        return None


def _usages(texts: Iterator[bytes]) -> Iterator[tuple[str | None, _Usage]]:
    for text in texts:
        if b'"usage"' in text:
            try:
                answer = _read_answer(text.removeprefix(b"data:"))
            except _UNREADABLE:
                continue
            answer = answer.response or (answer.message if isinstance(answer.message, _Answer) else answer)
            if answer.usage:
                yield answer.model, answer.usage


def _inputs(usage: _Usage) -> int | None:
    if usage.input_tokens is None:
        return None
    return usage.input_tokens + (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)


class _Ends:
    """The first and last bytes of a body, and its length."""

    def __init__(self) -> None:
        self.head, self.tail, self.length = b"", b"", 0

    def add(self, body: bytes) -> None:
        room = _END_BYTES - len(self.head)
        self.head += body[:room]
        self.tail = (self.tail + body[max(room, len(body) - _END_BYTES) :])[-_END_BYTES:]
        self.length += len(body)

    def __bytes__(self) -> bytes:
        return self.head + (b"\0" if self.length > 2 * _END_BYTES else b"") + self.tail


class _OtherCall(_Call):
    """Embeddings, rerank or a transcription. Servers put the counts at one end of the answer or the other."""

    __slots__ = ("answer", "kind", "upload")

    def __init__(self, receive: Receive, send: Send, kind: str) -> None:
        super().__init__(receive, send)
        self.kind, self.upload, self.answer = kind, _Ends(), _Ends()

    def _hear(self, body: bytes) -> None:
        if self.kind == "transcriptions":
            self.upload.add(body)
        else:
            super()._hear(body)

    def _note(self, body: bytes) -> None:
        self.answer.add(body)

    def _asked(self) -> tuple[_Labels, Row]:
        if self.kind != "transcriptions":
            return super()._asked()
        model = re.search(rb'; name="?model"?\r\n(?:[^\r]{1,200}\r\n){0,4}\r\n([^\r\0]{1,512})\r\n', bytes(self.upload))
        return _Labels(model[1].decode(errors="replace") if model else None), {}

    def _sizes(self, ask: _Ask) -> Row:
        items = ask.input if self.kind == "embeddings" else ask.documents or ask.texts
        # A list of numbers is the tokens of one text.
        return {"items": len(_read_items(items)) if re.match(rb"\[\s*[^\d\s]", memoryview(items)) else 1}

    def _counts(self) -> Row | None:
        answer = bytes(self.answer)
        usage = _last_usage(answer)
        inputs = _number(usage, b"prompt_tokens") or _number(usage, b"input_tokens")
        if self.kind != "transcriptions":
            inputs = inputs or _number(usage, b"total_tokens")
            return {"kind": self.kind, "input_tokens": int(inputs), "output_tokens": 0} if inputs else None
        if not self.status:
            return None
        # `usage.seconds` comes last, since it is rounded up.
        audio_s = _wav_s(self.upload) or _number(answer, b"duration") or _number(usage, b"seconds")
        return {"kind": self.kind, "audio_s": round(audio_s, 3), **_audio_tokens(usage)}


def _last_usage(answer: bytes) -> bytes:
    """The start of the last `usage` object. Inside a string, its quotes would be escaped."""
    starts = [found.end() for found in re.finditer(rb'"usage"\s*:\s*\{', answer)]
    return answer[starts[-1] : starts[-1] + 512] if starts else b""


def _number(text: bytes, name: bytes) -> float:
    found = re.search(rb'"%b"\s*:\s*"?(\d{1,8}(?:\.\d+)?)[",}\s]' % name, text)
    return float(found[1]) if found else 0.0


def _audio_tokens(usage: bytes) -> dict[str, int]:
    return {
        "input_tokens": int(_number(usage, b"prompt_tokens") or _number(usage, b"input_tokens")),
        "output_tokens": int(_number(usage, b"completion_tokens") or _number(usage, b"output_tokens")),
    }


def _wav_s(upload: _Ends) -> float:
    """Zero unless the upload starts with a WAV file."""
    head, bytes_per_s = upload.head, 0
    found = re.search(rb"\r\n\r\nRIFF....WAVE", head, re.DOTALL)
    at = found.end() if found else len(head)
    while at + 20 <= len(head):
        name, size, rate = struct.unpack_from("<4sI8xI", head, at)
        if name == b"fmt ":
            bytes_per_s = rate
        elif name == b"data" and bytes_per_s >= 1000:
            # A recorder that streams cannot know the size, and writes zero or the largest.
            sent = upload.length - at - 8
            return float(min(size or sent, sent) / bytes_per_s)
        at += 8 + size + size % 2
    return 0.0


def _parts(content: msgspec.Raw) -> list[_Part]:
    if bytes(memoryview(content)[:1]) == b"[":
        with suppress(*_UNREADABLE):
            return _read_parts(content)
    return []


def _images(parts: list[_Part], depth: int = 2) -> Iterator[msgspec.Raw]:
    """The address or data of each. The deepest are in a tool's result within a message."""
    for part in parts:
        if part.type in ("image_url", "input_image", "image"):
            yield part.image_url or part.source
        elif depth and (inner := _parts(part.content or part.output)):
            yield from _images(inner, depth - 1)


def _measured(image: msgspec.Raw) -> tuple[int, int] | None:
    """Its width and height, if it is sent as base64."""
    view = memoryview(image)
    if found := re.search(rb';base64,|"data"\s*:\s*"', view[:256]):
        for chars in _IMAGE_HEAD_CHARS:
            text = bytes(view[found.end() : found.end() + chars]).partition(b'"')[0]
            for escape, meant in (rb"\/", b"/"), (rb"\u002B", b"+"), (rb"\n", b""), (rb"\r", b""):
                text = text.replace(escape, meant)
            with suppress(ValueError, struct.error):
                head = binascii.a2b_base64(text[: len(text) // 4 * 4])
                if (size := _stated_size(head)) and 0 < min(size) <= max(size) < 2**16:
                    return size
                if not head.startswith(b"\xff\xd8"):
                    break
    return None


def _stated_size(head: bytes) -> tuple[int, int] | None:
    if head.startswith(b"\x89PNG"):
        return struct.unpack_from(">II", head, 16)
    if head.startswith(b"GIF8"):
        return struct.unpack_from("<HH", head, 6)
    if head[8:16] == b"WEBPVP8 ":
        width, height = struct.unpack_from("<HH", head, 26)
        return width & 0x3FFF, height & 0x3FFF
    if head[8:16] == b"WEBPVP8L":
        (bits,) = struct.unpack_from("<I", head, 21)
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    if head[8:16] == b"WEBPVP8X":
        return int.from_bytes(head[24:27], "little") + 1, int.from_bytes(head[27:30], "little") + 1
    at = 2
    for _ in range(100 if head.startswith(b"\xff\xd8") else 0):
        marker, length, height, width = struct.unpack_from(">xBHxHH", head, at)
        if 0xC0 <= marker <= 0xCF and marker not in (0xC4, 0xC8, 0xCC):  # a start of frame
            return width, height
        at += 1 if marker == 0xFF else 2 + length
    return None


class _Session:
    """Passes a realtime session's messages on as they are, and adds up its audio and its tokens."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self.timestamp_ms = time.time_ns() // 1000 / 1000
        self.model: str | None = None
        self.audio_s, self.rate_hz = 0.0, float(_REALTIME_HZ)
        self.tokens = Counter(input_tokens=0, output_tokens=0)

    async def receive(self) -> Message:
        message = await self._receive()
        with suppress(Exception):
            if len(text := message["text"]) <= MOST_HELD_BYTES:
                self._hear(text.encode())
        return message

    def _hear(self, text: bytes) -> None:
        event = _read_event(text)
        if event.type == "input_audio_buffer.append":
            audio = bytes(event.audio).strip(b'"=')
            samples = (len(audio) - audio.count(b"\\")) * 3 // 4 / 2  # of 16 bits, in base64
            self.audio_s += samples / self.rate_hz
        elif event.type == "session.update":
            self.model = _label(event.model or (event.session or _Labels()).model) or self.model
            if (rate_hz := _number(text, b"rate")) >= 8000:
                self.rate_hz = rate_hz

    async def send(self, message: Message) -> None:
        text = message.get("text")
        await self._send(message)
        with suppress(Exception):
            if text and '"usage"' in (tail := text[-_END_BYTES:]):
                self.tokens.update(_audio_tokens(_last_usage(tail.encode())))

    def footprint(self) -> Row:
        if not self.audio_s:
            return {"left_out": "no_audio"}
        return {
            "model": self.model,
            "kind": "realtime",
            "audio_s": round(self.audio_s, 3),
            **self.tokens,
            "stream": True,
        }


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
