"""Anthropic's Messages API."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from replayer.protocols.answer_format import GRAMMAR_FIELDS, schema_of
from replayer.protocols.api import Api
from replayer.protocols.forms import CHAT_ONLY, Body, as_chat, objects, refuse, text_of, translate, written_for
from replayer.protocols.reply import Decoder, Reply, count_at

_UNSTATED_TOKENS = 1024  # the API wants a limit, even of a request that has none
_PROMPT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_STOP_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "tool_use": "tool_calls",
    "refusal": "content_filter",
}


class _Delta(msgspec.Struct, gc=False):
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    stop_reason: str | None = None


class _MessageEvent(msgspec.Struct, gc=False):
    type: str | None = None
    delta: _Delta | None = None
    index: Any = None
    content_block: Any = None
    message: Any = None  # the opening of a stream, or a gateway's error
    usage: Any = None
    error: Any = None
    # Of a body that is not a stream.
    content: Any = None
    stop_reason: str | None = None


def _read(reply: Reply, event: _MessageEvent, payload: bytes, at: float) -> None:
    kind, delta = event.type, event.delta
    if kind == "content_block_delta" and delta:
        if token := delta.text or delta.thinking:
            reply.showed_reasoning |= not delta.text
            reply.token(at, token, answer=bool(delta.text))
            reply.lone_text = token
        elif delta.partial_json:
            reply.tool_call(event.index, arguments=delta.partial_json)
            reply.token(at, None, answer=False)
    elif kind == "message_start":
        # Its output count is a stand-in.
        _read_usage(reply, event.message.get("usage") if isinstance(event.message, dict) else None)
    elif kind == "error" or event.error or event.message:
        reply.server_error(payload, at)
    elif kind == "content_block_start":
        _read_blocks(reply, objects([event.content_block]), at, event.index)
    elif kind == "message_stop":
        reply.done = True
    elif kind == "message_delta" or isinstance(event.content, list):
        _read_blocks(reply, objects(event.content), at)
        _read_usage(reply, event.usage)
        reply.completion_tokens = count_at(reply.completion_tokens, event.usage, "output_tokens")
        reply.reasoning_tokens = count_at(0, event.usage, "output_tokens_details", "thinking_tokens") or 0
        if reason := delta.stop_reason if delta else event.stop_reason:
            reply.finish(_STOP_REASONS.get(reason, reason), at)


def _read_blocks(reply: Reply, blocks: list[Body], at: float, index: object = None) -> None:
    """Whole blocks, or the opening of the one at `index`, which holds a tool's name or nothing."""
    calls = [block for block in blocks if block.get("type") == "tool_use"]
    for place, call in enumerate(calls):
        reply.tool_call(place if index is None else index, call.get("name"), call.get("input") or None)
    answer, reasoning = (
        "".join(piece for block in blocks if isinstance(piece := block.get(key), str)) for key in ("text", "thinking")
    )
    if answer or reasoning or calls:
        reply.token(at, answer or reasoning or None, answer=bool(answer))


def _read_usage(reply: Reply, usage: object) -> None:
    """The prompt is the sum of three counts, and a later event may correct any of them."""
    given = {name: count for name in _PROMPT_COUNTS if (count := count_at(None, usage, name)) is not None}
    if any(given.values()):  # some gateways fill the last event with zeros
        reply.prompt_parts |= given
        reply.prompt_tokens = sum(reply.prompt_parts.values())
        reply.cached_tokens = reply.prompt_parts.get("cache_read_input_tokens")


def _conversation(messages: list[Body]) -> Body:
    system: list[str] = []
    turns: list[Body] = []
    after_result = False
    for message in messages:
        role, content = message["role"], message.get("content")
        if role in ("system", "developer") and not turns:
            system.append(text_of(content))
        elif role == "tool":
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": _content(content)}
            if not after_result:  # the results of one turn's calls share a message
                turns.append({"role": "user", "content": []})
            turns[-1]["content"].append(result)
        elif calls := message.get("tool_calls"):
            said = [{"type": "text", "text": text}] if (text := text_of(content)) else []
            turns.append({"role": role, "content": [*said, *map(_tool_use, calls)]})
        elif role in ("user", "assistant") and not message.get("function_call"):
            turns.append({"role": role, "content": _content(content)})
        else:
            raise ValueError
        after_result = role == "tool"
    return {"system": "\n".join(system), "messages": turns} if system else {"messages": turns}


def _content(content: Any) -> str | list[Body]:
    return [_block(part) for part in content] if isinstance(content, list) else text_of(content)


def _block(part: Body) -> Body:
    match part:
        case {"type": "text" | "thinking"}:
            return part
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            kind, is_inline, data = url.removeprefix("data:").partition(";base64,")
            source = {"type": "base64", "media_type": kind, "data": data} if is_inline else {"type": "url", "url": url}
            return {"type": "image", "source": source}
    raise ValueError


def _tool_use(call: Body) -> Body:
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        arguments = msgspec.json.decode(arguments, type=dict)
    return {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": arguments}


def _tool(tool: Body) -> Body:
    if "function" not in tool and "name" in tool:  # one of Anthropic's own, which have no schema
        return tool
    function = {**tool["function"]}
    schema = function.pop("parameters", None) or {"type": "object", "properties": {}}
    return function | {"input_schema": schema}


def _tool_choice(choice: Any) -> Body:
    if isinstance(choice, str):
        return {"type": {"auto": "auto", "none": "none", "required": "any"}[choice]}
    if choice["type"] in ("auto", "none", "any", "tool"):
        return {**choice}
    return {"type": "tool", "name": choice["function"]["name"]}


def _output_format(response_format: Body) -> Body:
    schema = schema_of(response_format)
    return {"output_config": {"format": {"type": "json_schema", "schema": schema}}} if schema else {}


_FROM_CHAT: dict[str, Callable[[Any], Body]] = {
    "messages": _conversation,
    "max_completion_tokens": lambda tokens: {"max_tokens": tokens},
    "stream_options": lambda _: {},  # usage always comes
    "n": lambda _: {},
    "stop": lambda stop: {"stop_sequences": [stop] if isinstance(stop, str) else stop},
    "user": lambda user: {"metadata": {"user_id": user}},
    "tools": lambda tools: {"tools": [_tool(tool) for tool in tools]},
    "parallel_tool_calls": lambda on: {} if on else {"tool_choice": {"disable_parallel_tool_use": True}},
    "response_format": _output_format,
    "reasoning_effort": lambda effort: (
        {"thinking": {"type": "disabled"}} if effort == "none" else {"output_config": {"effort": effort}}
    ),
}


class Messages(Api):
    name = "messages"
    route = stream_route = "/v1/messages"
    decoder = Decoder(msgspec.json.Decoder(_MessageEvent).decode, _read)
    length_fields = ("max_tokens",)
    optional_fields = ("min_tokens",)  # vLLM's. No server that was read takes ignore_eos or priority here
    planned_fields = ("model", "messages", "stream", *length_fields)
    pin_field = "min_tokens"
    has_chat_template = True
    headers = (("anthropic-version", "2023-06-01"),)
    key_header = "x-api-key"

    def native(self, body: Mapping[str, Any]) -> Body:
        if written_for(body)[0] == self.name:
            return dict(body)
        fields = as_chat(body, self.name)
        refuse(fields, (*CHAT_ONLY, *GRAMMAR_FIELDS), self.name)
        if fields.get("parallel_tool_calls") is False and not fields.get("tool_choice"):
            fields |= {"tool_choice": "auto"} if fields.get("tools") else {"parallel_tool_calls": None}
        translate(fields, self.name, tool_choice=lambda choice: {"tool_choice": _tool_choice(choice)}, **_FROM_CHAT)
        return fields

    def fields(self, body: Body, *, stream: bool, length: object, pin: bool, model: str, priority: int) -> Body:
        if length is None and body.get("max_tokens") is None:
            length, pin = _UNSTATED_TOKENS, False
        return super().fields(body, stream=stream, length=length, pin=pin, model=model, priority=priority)
