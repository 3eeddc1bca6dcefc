"""The Responses and Messages APIs. As in vLLM, each request is served as the chat that it stands for."""

import uuid
from typing import Any

import msgspec
from msgspec.json import encode

from replayer.simulator.engine import Request
from replayer.simulator.wire import WORD, ChatMessage, CompletionBody, Content, ParsedRequest, timings

_Object = dict[str, Any]


class _Item(msgspec.Struct):
    content: Content = None
    output: Content = None  # of a tool


class ResponsesBody(CompletionBody):
    input: str | list[_Item] = ""
    instructions: str | None = None
    max_output_tokens: int | None = None

    def __post_init__(self) -> None:
        if not self.input:
            raise ValueError("input must hold a text or at least one item")
        items = [_Item(self.input)] if isinstance(self.input, str) else self.input
        contents = [self.instructions, *(item.content or item.output for item in items)]
        self.messages = [ChatMessage("user", content) for content in contents]
        self.max_completion_tokens = self.max_output_tokens


class MessagesBody(CompletionBody):
    system: Content = None

    def __post_init__(self) -> None:
        if self.max_tokens is None:
            raise ValueError("max_tokens is required")
        self.messages = self.messages and [ChatMessage("system", self.system), *self.messages]


def _event(kind: str, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), encode({"type": kind, **fields}))


class ResponsesEncoder:
    def __init__(self, parsed: ParsedRequest, model: str) -> None:
        self._parsed, name = parsed, uuid.uuid4().hex
        self._envelope = {"id": f"resp_{name}", "object": "response", "model": model}
        self._item = {"id": f"msg_{name}", "type": "message", "role": "assistant"}
        self._place = {"item_id": self._item["id"], "output_index": 0, "content_index": 0}

    def events(self, sent: int, tokens: int, request: Request) -> bytes:
        events = _event("response.output_text.delta", **self._place, delta=WORD * (tokens - sent))
        if not sent:
            events = (
                _event("response.created", response=self._envelope | {"status": "in_progress", "output": []})
                + _event("response.output_item.added", output_index=0, item=self._item | {"content": []})
                + _event("response.content_part.added", **self._place, part={"type": "output_text", "text": ""})
                + events
            )
        if tokens == self._parsed.output_tokens:
            response = self._response(request)
            events += _event("response.output_item.done", output_index=0, item=response["output"][0])
            events += _event(f"response.{response['status']}", response=response)
        return events

    def whole(self, request: Request) -> bytes:
        return encode(self._response(request))

    def _response(self, request: Request) -> _Object:
        parsed, cut = self._parsed, self._parsed.finish_reason == "length"
        return {
            **self._envelope,
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item | {"content": [{"type": "output_text", "text": WORD * parsed.output_tokens}]}],
            "usage": {
                "input_tokens": parsed.prompt_tokens,
                "input_tokens_details": {"cached_tokens": request.cached_tokens},
                "output_tokens": parsed.output_tokens,
                "total_tokens": parsed.prompt_tokens + parsed.output_tokens,
            },
            "metrics": timings(request),
        }


class MessagesEncoder:
    """Its requests always have a limit, which the answer always reaches."""

    def __init__(self, parsed: ParsedRequest, model: str) -> None:
        self._parsed = parsed
        self._envelope = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}

    def events(self, sent: int, tokens: int, request: Request) -> bytes:
        events = _event("content_block_delta", index=0, delta={"type": "text_delta", "text": WORD * (tokens - sent)})
        if not sent:
            events = (
                _event("message_start", message=self._message(request, 0))
                + _event("content_block_start", index=0, content_block={"type": "text", "text": ""})
                + events
            )
        if tokens == self._parsed.output_tokens:
            events += _event("content_block_stop", index=0)
            events += _event("message_delta", delta={"stop_reason": "max_tokens"}, usage={"output_tokens": tokens})
            events += _event("message_stop")
        return events

    def whole(self, request: Request) -> bytes:
        return encode(self._message(request, self._parsed.output_tokens))

    def _message(self, request: Request, tokens: int) -> _Object:
        uncached = self._parsed.prompt_tokens - request.cached_tokens
        return {
            **self._envelope,
            "content": [{"type": "text", "text": WORD * tokens}] if tokens else [],
            "stop_reason": "max_tokens" if tokens else None,
            "usage": {
                "input_tokens": uncached,
                "cache_read_input_tokens": request.cached_tokens,
                "output_tokens": tokens,
            },
        }
