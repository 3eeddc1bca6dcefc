"""One reply, from the bytes of its body to the times of its tokens. No I/O, and no clock of its own."""

import json
import re
import time
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

import msgspec

from replayer.core.outcome import Outcome

MAX_EVENT_BYTES = 8 << 20  # one line, one event, or a body that is not a stream
_MAX_VECTOR_BYTES = 256 << 10  # 8,192 dimensions, written out in JSON
_MAX_ERROR_BYTES = 64 << 10
_MAX_EXTRA_CHUNKS = 65_536
_MAX_COUNT = 2**31 - 1
_BOM = b"\xef\xbb\xbf"
_BYTES_A_TOKEN = 3  # few tokens are shorter
# TGI gives every error in a stream the code 422, so its words must tell.
_REFUSAL = re.compile(
    rb'"(?:code|status|status_code)": ?"?(?:429|503|529)\b|overloaded|queue is full|"rate_limit_e', re.IGNORECASE
)
# Those whose message is in the server's words.
QUOTING_OUTCOMES = (Outcome.REJECTED, Outcome.HTTP_ERROR, Outcome.STREAM_ERROR, Outcome.MALFORMED)


class Decoder(NamedTuple):
    """An API's reading of one event of a stream, or of a body that is not a stream."""

    parse: Callable[[bytes], Any]  # JSON to the API's own event type
    read: Callable[["Reply", Any, bytes, float], None]  # tells the reply what that event, with these bytes, means


class ToolCall(NamedTuple):
    """In the pieces that were streamed."""

    name: list[str]
    arguments: list[str]


_UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)


def number_at(holder: Any, *path: str) -> float | None:
    """None unless the keys lead to a number that could be a count or a time."""
    for key in path:
        holder = holder.get(key) if isinstance(holder, dict) else None
    return holder if type(holder) in (int, float) and 0 <= holder <= _MAX_COUNT else None


def count_at(known: int | None, holder: Any, *path: str) -> int | None:
    """The count that the keys lead to, or else the one already `known`."""
    number = number_at(holder, *path)
    return known if number is None else int(number)


def _parse_leniently(parse: Callable[[bytes], Any], payload: bytes) -> Any:
    """Strict JSON refuses a token that is part of a character, and the NaN or -Infinity that Python servers write."""
    if not payload.lstrip().startswith(b"{"):
        return None
    try:
        # Once more through JSON, to be rid of lone surrogates.
        text = json.dumps(
            json.loads(payload.decode(errors="replace"), parse_constant=lambda _: None), ensure_ascii=False
        )
        return parse(text.encode(errors="replace"))
    except _UNREADABLE:
        return None


def _delay_s(retry_after: str) -> float:
    """The header gives seconds, or a date."""
    with suppress(ValueError):
        return max(0.0, float(retry_after))
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return 0.0


def error_message(body: bytes) -> str:
    """The server's message, from any of the shapes that errors come in."""
    try:
        error = msgspec.json.decode(body)
        while isinstance(error, dict) and (inner := error.get("error") or error.get("message") or error.get("detail")):
            error = inner
        if isinstance(error, list) and error and all(isinstance(each, dict) and "msg" in each for each in error):
            # FastAPI's validation errors, each of which also has a copy of the input.
            return "; ".join(f"{each['msg']} {each.get('loc', '')}".strip() for each in error)
        return str(error)
    except _UNREADABLE:
        return body.decode(errors="replace")


class Reply:
    """Call `feed` with the body as it arrives, then `end`. `outcome` is set as soon as it is certain."""

    def __init__(
        self,
        decoder: Decoder,
        output_tokens: int,
        *,
        cancel_chunks: int = 0,
        keep_text: bool = False,
        overruns: bool = False,
    ) -> None:
        """`overruns` is for a server that sends an event for each token, and would go on past `output_tokens`."""
        self._parse, self._read = decoder
        self.text: list[str] | None = [] if keep_text else None  # the answer's, to check or for a later turn to carry
        self.reasoning: list[str] = []  # kept along with the text, as are the calls
        self.tool_calls: dict[object, ToolCall] = {}
        self.kept_in: list[str] | None = None  # which of the two lists has the last token
        self.status: int | None = None
        self.headers: Sequence[tuple[bytes, bytes]] = ()
        self.outcome: Outcome | None = None
        self.error: str | None = None
        self.stamps = array("d")  # one for each chunk with generated content
        self.first_answer_at: float | None = None
        self.end_at: float | None = None
        self.prompt_tokens: int | None = None
        self.completion_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.draft_tokens: int | None = None
        self.accepted_tokens: int | None = None
        self.queue_s: float | None = None
        self.prefill_s: float | None = None
        self.decode_s: float | None = None
        self.retry_after_s = 0.0
        self.encoding: str | None = None  # if the body is compressed
        self.items = 0  # that the answer must have, for a batch
        self.lag_s: float | None = None
        self.text_bytes = 0
        self.done = False  # the server has said that the stream is over
        self.streaming = False
        self.most_chunks = cancel_chunks - 1 if cancel_chunks else output_tokens + _MAX_EXTRA_CHUNKS
        self._overruns = overruns and not cancel_chunks
        if self._overruns:
            self.most_chunks = output_tokens - 1
        # The decoder sets these, and the counts and timings above.
        self.silent_at: float | None = None  # when the last event with no text came
        self.counted_at_first = 0  # by a server that gives its count so far with each chunk
        self.reasoning_tokens = 0
        self.showed_reasoning = False
        self.prompt_parts: dict[str, int] = {}  # for an API that gives the prompt's count as a sum
        self.lone_text: str | None = None  # of the last event, if it held a token and nothing else
        self._first_bytes = 0
        self.output_tokens = output_tokens
        self.finish_reason: str | None = None
        self._buffer = bytearray()  # an unfinished line, or all of a body that is not a stream
        self._whole = False
        self._data = bytearray()  # the lines so far of an event that has several
        self._after_cr = False
        self._error_event = False

    @property
    def tokens_at_first(self) -> int | None:
        """How many of `completion_tokens` the server had made when the first chunk came."""
        tokens, chunks = self.completion_tokens, len(self.stamps)
        if not tokens or not chunks:
            return None
        most = max(tokens - chunks + 1, 1)  # each later chunk has at least one
        unseen = 0 if self.showed_reasoning else min(self.reasoning_tokens, most - 1)
        if self.counted_at_first:
            return min(max(self.counted_at_first, unseen + 1), most)
        # Otherwise its share of the text must tell. Tokens that show no text would swell that, hence the bound.
        first, later = self._first_bytes, self.text_bytes - self._first_bytes
        bound = max(first / _BYTES_A_TOKEN, first * (chunks - 1) / max(later, 1))
        held = min((tokens - unseen) * first / max(self.text_bytes, 1), bound)
        return min(unseen + max(round(held), 1), most)

    def begin(self, status: int, headers: Sequence[tuple[bytes, bytes]]) -> None:
        self.status, self.headers = status, headers
        for name, value in headers:
            if (name := name.lower()) == b"content-encoding" and value.strip().lower() not in (b"", b"identity"):
                self.encoding = value.decode("latin-1")
            elif name == b"retry-after":
                self.retry_after_s = _delay_s(value.decode("latin-1"))

    def feed(self, data: bytes, at: float) -> None:
        if self.outcome is not None:
            return
        if self.streaming:
            self._feed_stream(data, at)
            return
        if self.encoding:
            data = f"the reply is compressed with {self.encoding}, although the request asked for none".encode()
            if self.status == 200:
                self.fail(Outcome.MALFORMED, f"{data.decode()}. Turn compression off in the server or its proxy", at)
            self._buffer.clear()
        self._buffer += data
        self.end_at = at
        if self.status != 200:
            if len(self._buffer) > _MAX_ERROR_BYTES:
                self.end(at)
            return
        if not self._whole and not _BOM.startswith(self._buffer):
            # Content types are often wrong, but an event stream never opens as JSON or HTML does.
            opening = bytes(self._buffer.removeprefix(_BOM).lstrip())
            self._buffer = bytearray(opening or b" ")
            self._whole = opening[:1] in (b"{", b"[", b"<")
            if opening and not self._whole:
                self.streaming = True
                self._buffer.clear()
                self._feed_stream(opening, at)
                return
        self._check_size(at)

    def feed_lone_token(self, data: bytes, at: float) -> str | None:
        """`feed`, and the token's text if `data` was exactly one event with a token and nothing else."""
        between_events = not (self._buffer or self._data or self._after_cr)
        self.lone_text = None
        self.feed(data, at)
        lines = 3 if data.startswith(b"event:") else 2
        alone = between_events and data.count(b"\n") == lines and data.endswith(b"\n\n") and b"\r" not in data
        return self.lone_text if alone and self.outcome is None else None

    def event(self, payload: bytes, at: float) -> None:
        """In place of `feed`, where the transport has whole events."""
        if not self._event(payload, at):
            self.fail(Outcome.MALFORMED, "an event is not a JSON object", at)

    def end(self, at: float, *, broken: bool = False) -> None:
        """No more will come. `broken` says that the connection ended where HTTP expected more."""
        if self.outcome is not None:
            return
        body = bytes(self._buffer)
        if self.status is None:
            self.fail(Outcome.CUT, "the server closed the connection without answering", at)
        elif self.status != 200:
            kind = Outcome.REJECTED if self.status == 429 else Outcome.HTTP_ERROR
            self.fail(kind, f"HTTP {self.status}: {error_message(body[:_MAX_ERROR_BYTES])}", at)
        elif self._whole:
            parsed = self._event(body, self.end_at or at)
            if not parsed and broken and body.startswith(b"{"):
                self.fail(Outcome.CUT, "the reply ended in the middle of its JSON", at)
            elif not self.stamps and self.silent_at is None:
                self.fail(Outcome.MALFORMED, f"not a completion: {error_message(body)}", at)
            self._conclude(at)
        else:
            if self.streaming and body:
                self._line(body, at)
            if self._data and self.outcome is None:
                self._event(bytes(self._data), at)
            self._conclude(at)

    def fail(self, outcome: Outcome, message: str, at: float) -> None:
        if self.outcome is None:
            self.outcome, self.error, self.end_at = outcome, message, at

    def token(self, at: float, text: object, *, answer: bool = True) -> None:
        """For decoders: a chunk of generated content came. Reasoning and tool calls are not the `answer`."""
        if isinstance(text, str):
            self.text_bytes += len(text.encode())
            if self.text is not None:
                self.kept_in = self.text if answer else self.reasoning
                self.kept_in.append(text)
        if not self.stamps:
            self._first_bytes = self.text_bytes
        self.stamps.append(at)
        if self.first_answer_at is None and answer:
            self.first_answer_at = at
        if len(self.stamps) <= self.most_chunks or self._overruns:
            return
        if self.most_chunks < self.output_tokens:
            if self.streaming:
                self.fail(Outcome.CANCELLED, "the client hung up, as planned", at)
        else:
            self.fail(Outcome.TOO_LARGE, f"the stream ran {_MAX_EXTRA_CHUNKS:,} chunks past the tokens asked for", at)

    def tool_call(self, key: object, name: object = None, arguments: object = None) -> None:
        """For decoders, beside `token`: a piece of the call that `key` names. Whole arguments may be an object."""
        if self.text is not None:
            call = self.tool_calls.setdefault(str(key), ToolCall([], []))
            if isinstance(name, str):
                call.name.append(name)
            if arguments is not None:
                call.arguments.append(arguments if isinstance(arguments, str) else json.dumps(arguments))

    def finish(self, reason: str, at: float) -> None:
        """For decoders: generation has ended, for a reason as OpenAI's API names them."""
        self.finish_reason, self.silent_at = reason, at
        if reason in ("abort", "error"):
            self.fail(Outcome.ABORTED if reason == "abort" else Outcome.STREAM_ERROR, f"finish_reason: {reason}", at)

    def answered(self, at: float, items: int = 0) -> None:
        """For decoders of an API that generates no text: the whole answer came, with that many items."""
        if items < self.items:
            self.fail(Outcome.CUT, f"the reply has {items:,} results for {self.items:,} inputs", at)
        self.finish("length", at)

    def server_error(self, payload: bytes, at: float) -> None:
        """For decoders: `payload` is an error, inside a reply of status 200."""
        refused = not self.stamps and _REFUSAL.search(payload)
        self.fail(Outcome.REJECTED if refused else Outcome.STREAM_ERROR, error_message(payload), at)

    def _conclude(self, at: float) -> None:
        if self.outcome is not None:
            return
        counted = self.completion_tokens or 0
        if not self.finish_reason and counted < self.output_tokens:
            self.fail(Outcome.CUT, "the reply ended with no finish_reason", at)
        elif not self.stamps and not counted and self.finish_reason != "length":
            self.fail(Outcome.EMPTY, f"finished ({self.finish_reason}) without a token", at)
        else:
            self.outcome = Outcome.OK
            # Some gateways fill in zeros where they did not count.
            self.prompt_tokens, self.completion_tokens = self.prompt_tokens or None, counted or None
            self.end_at = self.stamps[-1] if self.stamps else self.silent_at or at
            # Tokens that decode to nothing come as empty chunks or as none, so only usage and the finish show them.
            if self.silent_at is not None and counted > len(self.stamps):
                self.end_at = max(self.end_at, self.silent_at)

    def _check_size(self, at: float) -> None:
        if len(self._buffer) + len(self._data) > (most := MAX_EVENT_BYTES + self.items * _MAX_VECTOR_BYTES):
            self.fail(Outcome.TOO_LARGE, f"a line, event or body passed the limit of {most >> 20} MiB", at)

    def _feed_stream(self, data: bytes, at: float) -> None:
        if self._after_cr and data:
            self._after_cr = False
            data = data.removeprefix(b"\n")
        if not data:
            return
        # Unlike str, bytes split on CR and LF alone, so U+2028 in a token is safe.
        lines = data.splitlines()
        rest = b"" if data[-1] in b"\r\n" else lines.pop()
        self._after_cr = data[-1] == 13
        if self._buffer and lines:
            lines[0] = bytes(self._buffer) + lines[0]
            self._buffer.clear()
        for line in lines:
            if line or self._data:
                self._line(line, at)
                if self.outcome is not None:
                    return
        if rest:
            self._buffer += rest
            self._check_size(at)

    def _line(self, line: bytes, at: float) -> None:
        if line.startswith(b"data:"):
            payload = line[5:]
            if self._error_event:
                self.server_error(payload.strip(), at)
            # An event of several lines waits for its end: trying it at every line would take quadratic time.
            elif not self._data and self._event(payload, at):
                pass
            elif not self._data and payload.strip() == b"[DONE]":
                self.done = True
            elif payload.strip():
                self._data += payload + b"\n"
                self._check_size(at)
        elif not line:
            payload = bytes(self._data)
            self._data.clear()
            if not self._event(payload, at):
                self.fail(Outcome.MALFORMED, f"not a completion event: {error_message(payload.strip())}", at)
        elif line.startswith(b"error:"):
            self.server_error(line[6:].strip(), at)
        elif line.startswith(b"event:"):
            self._error_event = line[6:].strip() == b"error"

    def _event(self, payload: bytes, at: float) -> bool:
        """Take in one JSON object, or return False if `payload` is not one."""
        try:
            event = self._parse(payload)
        except _UNREADABLE:
            if (event := _parse_leniently(self._parse, payload)) is None:
                return False
        chunks = len(self.stamps)
        self._read(self, event, payload, at)
        if self._overruns and self.outcome is None and not self.finish_reason:
            self.most_chunks -= len(self.stamps) == chunks  # a token with no text
            if len(self.stamps) > self.most_chunks:
                self.completion_tokens = self.output_tokens
                self._conclude(at)
        return True
