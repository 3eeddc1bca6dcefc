"""OpenAI's text completions, whose options and events the chat API shares."""

from collections.abc import Mapping
from typing import Any

import msgspec

from replayer.protocols.api import Api
from replayer.protocols.forms import Body, as_text, written_for
from replayer.protocols.reply import Decoder, Reply, count_at, number_at

# Each of the reply's timings, and its names in vLLM's `metrics` and llama.cpp's `timings`.
_TIMINGS = (
    ("queue_s", "queue_time_ms", ""),
    ("prefill_s", "time_to_first_token_ms", "prompt_ms"),
    ("decode_s", "generation_time_ms", "predicted_ms"),
)


class _Message(msgspec.Struct, gc=False):
    content: str | list[Any] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Any] | None = None
    refusal: str | None = None


class _CompletionChoice(msgspec.Struct, gc=False):
    """Of a completion or of a chat, since a gateway may translate one API into the other."""

    delta: _Message | None = None
    message: _Message | None = None
    text: str | None = None
    finish_reason: str | None = None


class _CompletionEvent(msgspec.Struct, gc=False):
    """The fields that come once a reply are loosely typed, so that none can spoil it."""

    choices: list[_CompletionChoice] | None = None
    usage: Any = None
    metrics: Any = None  # vLLM
    timings: Any = None  # llama.cpp
    error: Any = None
    message: Any = None  # SGLang sends its error object with nothing around it


def _read(reply: Reply, event: _CompletionEvent, payload: bytes, at: float) -> None:
    is_first = not reply.stamps
    if event.error or (event.message and not event.choices):
        reply.server_error(payload, at)
    elif event.choices:
        choice = event.choices[0]
        message = choice.delta or choice.message
        text = message.content if message else choice.text
        reasoning = message and (message.reasoning or message.reasoning_content)
        if reasoning:
            reply.showed_reasoning = True
        if message and message.tool_calls:
            _read_tool_calls(reply, message.tool_calls)
        if text or (message and message.refusal):
            reply.token(at, text)
        elif reasoning or (message and message.tool_calls):
            reply.token(at, reasoning, answer=False)
        elif text is not None:
            reply.silent_at = at
        if choice.finish_reason:
            reply.finish(choice.finish_reason, at)
        elif isinstance(token := text or reasoning, str) and not (message and message.tool_calls):
            reply.lone_text = token
    if event.usage or event.metrics or event.timings:
        _read_usage(reply, event)
        reply.lone_text = None
        if is_first and reply.stamps:
            reply.counted_at_first = reply.completion_tokens or 0


def _read_tool_calls(reply: Reply, calls: list[Any]) -> None:
    for place, call in enumerate(calls):
        if isinstance(call, dict) and isinstance(function := call.get("function"), dict):
            reply.tool_call(call.get("index", place), function.get("name"), function.get("arguments"))


def _read_usage(reply: Reply, event: _CompletionEvent) -> None:
    reply.prompt_tokens = count_at(reply.prompt_tokens, event.usage, "prompt_tokens")
    reply.completion_tokens = count_at(reply.completion_tokens, event.usage, "completion_tokens")
    reasoning = count_at(reply.reasoning_tokens, event.usage, "reasoning_tokens")  # SGLang
    reply.reasoning_tokens = count_at(reasoning, event.usage, "completion_tokens_details", "reasoning_tokens") or 0
    read_timings(reply, event.metrics, event.timings)
    reply.cached_tokens = count_at(reply.cached_tokens, event.usage, "prompt_tokens_details", "cached_tokens")


def read_timings(reply: Reply, metrics: object, timings: object) -> None:
    """vLLM's `metrics` and llama.cpp's `timings`, which they also add to other APIs."""
    reply.cached_tokens = count_at(reply.cached_tokens, timings, "cache_n")
    drafted = count_at(reply.draft_tokens, metrics, "speculative_decoding", "num_draft_tokens")
    accepted = count_at(reply.accepted_tokens, metrics, "speculative_decoding", "num_accepted_draft_tokens")
    reply.draft_tokens = count_at(drafted, timings, "draft_n")
    reply.accepted_tokens = count_at(accepted, timings, "draft_n_accepted")
    for name, vllm, llamacpp in _TIMINGS:
        for ms in number_at(metrics, vllm), number_at(timings, llamacpp):
            if ms is not None:
                setattr(reply, name, ms / 1000)


class Completions(Api):
    name = "completions"
    route = stream_route = "/v1/completions"
    decoder = Decoder(msgspec.json.Decoder(_CompletionEvent).decode, _read)
    length_fields = ("max_tokens", "max_completion_tokens")
    optional_fields = ("stream_options", "ignore_eos", "min_tokens", "priority")
    planned_fields = ("model", "prompt", "messages", "stream", "n", *length_fields)

    def native(self, body: Mapping[str, Any]) -> Body:
        return dict(body) if written_for(body)[0] == self.name else as_text(body, self.name)
