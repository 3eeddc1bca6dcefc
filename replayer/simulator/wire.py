"""vLLM's wire format: request bodies in, reply bytes out. A token is a whitespace-separated word."""

import time
import uuid
import zlib
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeVar

import msgspec
from msgspec.json import encode

from replayer.simulator.cache import Path
from replayer.simulator.engine import Request
from replayer.simulator.hardware import BLOCK_TOKENS, EngineConfig

CHAT_TEMPLATE_TOKENS = 8
WORD = " word"

_COMPLETION_TOKENS = 16  # vLLM's limit when a completion names none
_ANSWER_TOKENS = 128  # where a chat without a limit comes to its natural end
_ERROR_TYPES = {
    400: "BadRequestError",
    404: "NotFoundError",
    405: "MethodNotAllowedError",
    413: "ContentTooLargeError",
    503: "ServiceUnavailableError",
}


class HttpError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.body = encode({"error": {"message": message, "type": _ERROR_TYPES[status], "param": None, "code": status}})


class _ContentPart(msgspec.Struct):
    text: str = ""
    content: Any = None  # of a tool's result, in the Messages API


Content = str | list[_ContentPart] | None


class ChatMessage(msgspec.Struct):
    role: str
    content: Content = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _PromptBody(msgspec.Struct):
    model: str | None = None
    messages: list[ChatMessage] | None = None
    prompt: str | list[int | str | list[int]] | None = None


class CompletionBody(_PromptBody):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    ignore_eos: bool = False
    n: int | None = None
    priority: int = 0
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


_Shape = TypeVar("_Shape", bound=_PromptBody)


@dataclass(frozen=True)
class ParsedRequest:
    """What a valid request asks for."""

    chat: bool
    prompt_tokens: int
    output_tokens: int
    finish_reason: str
    stream: bool
    final_usage: bool
    running_usage: bool
    priority: int
    path: Path


def parse_request(
    raw: bytes, chat: bool, config: EngineConfig, shape: type[CompletionBody] = CompletionBody
) -> ParsedRequest:
    body = _decode(raw, shape, config)
    if body.n not in (None, 1):
        raise HttpError(400, "The simulator gives one choice a request: n must be 1.")
    if body.stream_options and not body.stream:
        raise HttpError(400, "stream_options needs stream to be true.")
    tokens = _tokens(body, chat)
    prompt_tokens = len(tokens)
    limit = body.max_completion_tokens if chat and body.max_completion_tokens is not None else body.max_tokens
    finish_reason = "length"
    if limit is None:
        limit = max(1, config.context_tokens - prompt_tokens)
        if not chat:
            limit = min(limit, _COMPLETION_TOKENS)
        elif not body.ignore_eos and limit > _ANSWER_TOKENS:
            limit, finish_reason = _ANSWER_TOKENS, "stop"
    if refusal := config.refusal(prompt_tokens, limit):
        raise HttpError(400, refusal)
    options = body.stream_options or _StreamOptions()
    usage = bool(options.include_usage)
    running_usage = usage and bool(options.continuous_usage_stats)
    path = _path([*tokens, *[WORD.strip()] * limit]) if config.prefix_caching else ()
    return ParsedRequest(
        chat, prompt_tokens, limit, finish_reason, bool(body.stream), usage, running_usage, body.priority, path
    )


def _path(tokens: list[object]) -> Path:
    """Each full block, keyed by all the text up to its end."""
    blocks = zip(*[iter(tokens)] * BLOCK_TOKENS, strict=False)
    keys = accumulate(blocks, lambda key, block: hash((key, block)), initial=0)
    return [(key, end) for end, key in enumerate(keys) if end]


def tokenize(raw: bytes, config: EngineConfig) -> bytes:
    body = _decode(raw, _PromptBody, config)
    tokens = _tokens(body, chat=body.messages is not None)
    ids = [token if isinstance(token, int) else zlib.crc32(token.encode()) % 100_000 for token in tokens]
    return encode({"count": len(ids), "max_model_len": config.context_tokens, "tokens": ids})


def models(config: EngineConfig) -> bytes:
    entry = {"id": config.name, "object": "model", "created": int(time.time()), "owned_by": "vllm", "root": config.name}
    return encode({"object": "list", "data": [{**entry, "max_model_len": config.context_tokens, "simulated": True}]})


def _decode(raw: bytes, shape: type[_Shape], config: EngineConfig) -> _Shape:
    try:
        body = msgspec.json.decode(raw, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise HttpError(400, f"The body is not a valid request: {error}") from None
    if body.model and body.model != config.name:
        raise HttpError(404, f"The model `{body.model[:200]}` does not exist. This server has `{config.name}`.")
    return body


def _tokens(body: _PromptBody, chat: bool) -> list[str] | list[int]:
    if chat:
        if not body.messages:
            raise HttpError(400, "messages must hold at least one message.")
        words = ["<template>"] * CHAT_TEMPLATE_TOKENS
        for message in body.messages:
            content = message.content or ""
            words += (content if isinstance(content, str) else " ".join(map(_part_text, content))).split()
        return words
    match body.prompt:
        case str(text) | [str(text)]:
            return text.split()
        case [list(ids)]:
            return ids
        case list(items) if len(ids := [item for item in items if isinstance(item, int)]) == len(items):
            return ids
    raise HttpError(400, "prompt must be one text or one list of token ids.")


def _part_text(part: _ContentPart) -> str:
    return part.content if isinstance(part.content, str) else part.text


class ReplyEncoder:
    """The bytes of one answer."""

    def __init__(self, parsed: ParsedRequest, model: str) -> None:
        self._parsed = parsed
        kind = ("chat.completion.chunk" if parsed.stream else "chat.completion") if parsed.chat else "text_completion"
        reply_id = f"{'chatcmpl' if parsed.chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._envelope = {"id": reply_id, "object": kind, "created": int(time.time()), "model": model}
        # Nearly every chunk is this one, so it is encoded once.
        self._one_token = None if parsed.running_usage else self._chunk({"content": WORD}, None, 0)

    def events(self, sent: int, tokens: int, request: Request) -> bytes:
        """What takes a stream from `sent` tokens to `tokens`. However many they are, they share one chunk."""
        parsed = self._parsed
        last = tokens == parsed.output_tokens
        if self._one_token and sent and tokens == sent + 1 and not last:
            return self._one_token
        events = self._chunk({"role": "assistant", "content": ""}, None, 0) if parsed.chat and not sent else b""
        events += self._chunk({"content": WORD * (tokens - sent)}, parsed.finish_reason if last else None, tokens)
        if last and parsed.final_usage:
            events += self._event({"choices": [], "usage": self._usage(tokens, request), "metrics": timings(request)})
        return events + b"data: [DONE]\n\n" if last else events

    def whole(self, request: Request) -> bytes:
        parsed = self._parsed
        choice = self._choice(
            "message", {"role": "assistant", "content": WORD * parsed.output_tokens}, parsed.finish_reason
        )
        usage = self._usage(parsed.output_tokens, request)
        return encode({**self._envelope, "choices": [choice], "usage": usage, "metrics": timings(request)})

    def _chunk(self, delta: dict[str, str], finish_reason: str | None, tokens: int) -> bytes:
        usage = {"usage": self._usage(tokens)} if self._parsed.running_usage else {}
        return self._event({"choices": [self._choice("delta", delta, finish_reason)], **usage})

    def _choice(self, key: str, message: dict[str, str], finish_reason: str | None) -> dict[str, object]:
        text: dict[str, object] = {key: message} if self._parsed.chat else {"text": message["content"]}
        return {"index": 0, **text, "logprobs": None, "finish_reason": finish_reason}

    def _event(self, fields: dict[str, object]) -> bytes:
        return b"data: " + encode({**self._envelope, **fields}) + b"\n\n"

    def _usage(self, tokens: int, request: Request | None = None) -> dict[str, object]:
        prompt_tokens = self._parsed.prompt_tokens
        details = {"prompt_tokens_details": {"cached_tokens": request.cached_tokens}} if request else {}
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": tokens,
            "total_tokens": prompt_tokens + tokens,
            **details,
        }


def timings(request: Request) -> dict[str, float]:
    """vLLM's per-request metrics, whose first-token time leaves out the queue."""
    return {
        "queue_time_ms": (request.scheduled_s - request.arrival_s) * 1000,
        "time_to_first_token_ms": (request.first_token_s - request.scheduled_s) * 1000,
        "generation_time_ms": (request.end_s - request.first_token_s) * 1000,
    }
