"""OpenAI's Responses API."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from replayer.protocols.answer_format import read_format
from replayer.protocols.api import Api
from replayer.protocols.completions import read_timings
from replayer.protocols.forms import CHAT_ONLY, Body, as_chat, objects, refuse, text_of, translate, written_for
from replayer.protocols.reply import Decoder, Reply, count_at

_TEXT = ("response.output_text.delta", "response.refusal.delta")
_REASONING = ("response.reasoning_text.delta", "response.reasoning.delta", "response.reasoning_summary_text.delta")
_ARGUMENTS = ("response.function_call_arguments.delta", "response.custom_tool_call_input.delta")
_ENDS = ("response.completed", "response.incomplete", "response.failed")


class _ResponseEvent(msgspec.Struct, gc=False):
    type: str | None = None
    delta: Any = None
    item_id: Any = None
    item: Any = None
    response: Any = None
    timings: Any = None  # llama.cpp
    error: Any = None
    message: Any = None
    # A body that is not a stream is the response itself.
    output: Any = None
    status: Any = None
    incomplete_details: Any = None
    usage: Any = None
    metrics: Any = None  # vLLM


def _read(reply: Reply, event: _ResponseEvent, payload: bytes, at: float) -> None:
    kind, delta = event.type, event.delta
    if kind in _TEXT or kind in _REASONING:
        if delta and isinstance(delta, str):
            reply.showed_reasoning |= kind in _REASONING[:2]  # a summary is shorter than the reasoning it stands for
            reply.token(at, delta, answer=kind in _TEXT)
            reply.lone_text = None if event.timings else delta
        else:
            reply.silent_at = at
    elif kind == "error" or event.error or event.message:
        reply.server_error(payload, at)
    elif kind in _ARGUMENTS:
        if delta:
            known = str(event.item_id) in reply.tool_calls
            reply.tool_call(event.item_id if known else next(reversed(reply.tool_calls), ""), arguments=delta)
            reply.token(at, None, answer=False)
    elif kind in ("response.output_item.added", "response.output_item.done"):
        if isinstance(item := event.item, dict) and item.get("type") == "function_call":
            _read_call(reply, item)
            if kind == "response.output_item.added" and item.get("name"):
                reply.token(at, None, answer=False)
    elif kind in _ENDS:
        reply.done = True
        _read_end(reply, {"status": kind.removeprefix("response.")} | _object(event.response), at)
    elif isinstance(event.output, list):
        _read_end(reply, msgspec.structs.asdict(event), at)
    if event.timings:
        read_timings(reply, None, event.timings)


def _object(value: object) -> Body:
    return value if isinstance(value, dict) else {}


def _read_call(reply: Reply, item: Body) -> None:
    """An item comes as it opens and again as it closes, so only what has not come yet is taken."""
    key = str(item.get("id") or item.get("call_id") or len(reply.tool_calls))
    name, arguments = reply.tool_calls.get(key, ((), ()))
    reply.tool_call(key, None if name else item.get("name"), None if arguments else item.get("arguments") or None)


def _read_end(reply: Reply, response: Body, at: float) -> None:
    usage, status, output = response.get("usage"), response.get("status"), objects(response.get("output"))
    if status == "failed" or response.get("error"):  # not all of it, which repeats the request
        reply.server_error(msgspec.json.encode({"error": response.get("error") or "the response failed"}), at)
        return
    if status in ("queued", "in_progress"):  # `background` was set, and the answer is yet to be made
        return
    reply.prompt_tokens = count_at(None, usage, "input_tokens")
    reply.completion_tokens = count_at(None, usage, "output_tokens")
    reply.cached_tokens = count_at(None, usage, "input_tokens_details", "cached_tokens")
    reply.reasoning_tokens = count_at(0, usage, "output_tokens_details", "reasoning_tokens") or 0
    read_timings(reply, response.get("metrics"), None)
    calls = [item for item in output if item.get("type") == "function_call"]
    if not reply.stamps:
        _read_whole(reply, output, calls, at)
    if status == "cancelled":
        reason = "abort"
    elif status == "incomplete":
        why = _object(response.get("incomplete_details")).get("reason")
        reason = "content_filter" if why == "content_filter" else "length"
    elif reply.completion_tokens == reply.output_tokens:  # llama.cpp and Ollama say completed at the limit too
        reason = "length"
    else:
        reason = "tool_calls" if calls or reply.tool_calls else "stop"
    reply.finish(reason, at)


def _read_whole(reply: Reply, output: list[Body], calls: list[Body], at: float) -> None:
    def text(kind: str) -> str:
        items = [item for item in output if item.get("type") == kind]
        parts = [part for item in items for part in objects(item.get("content") or item.get("summary"))]
        return "".join(piece for part in parts if isinstance(piece := part.get("text") or part.get("refusal"), str))

    for call in calls:
        _read_call(reply, call)
    answer, reasoning = text("message"), text("reasoning")
    if answer or reasoning or calls:
        reply.token(at, answer or reasoning or None, answer=bool(answer))


def _items(message: Body) -> Iterator[Body]:
    role, content = message["role"], message.get("content")
    if role == "tool":
        yield {"type": "function_call_output", "call_id": message["tool_call_id"], "output": _content(content)}
    elif role == "assistant" and not message.get("function_call"):
        if content or not message.get("tool_calls"):
            # llama.cpp needs the type.
            yield {"type": "message", "role": role, "content": text_of(content)}
        for call in message.get("tool_calls") or ():
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            arguments = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
            yield {"type": "function_call", "call_id": call["id"], "name": name, "arguments": arguments}
    elif role in ("system", "developer", "user"):
        yield {"role": role, "content": _content(content)}
    else:
        raise ValueError


def _content(content: Any) -> str | list[Body]:
    return [_part(part) for part in content] if isinstance(content, list) else text_of(content)


def _part(part: Body) -> Body:
    match part:
        case {"type": "text", "text": text}:
            return {"type": "input_text", "text": text}
        case {"type": "image_url", "image_url": {"url": url} | str(url) as image}:
            return {"type": "input_image", "image_url": url, "detail": _object(image).get("detail", "auto")}
        case {"type": "file", "file": file}:
            return {"type": "input_file", **file}
    raise ValueError


def _flat(value: Body) -> Body:
    """Chat nests the details of a tool, a choice or a format under the name of its type, and this API does not."""
    kind = value["type"]
    return {**{name: each for name, each in value.items() if name != kind}, **value.get(kind, {})}


_FROM_CHAT: dict[str, Callable[[Any], Body]] = {
    "messages": lambda messages: {"input": [item for message in messages for item in _items(message)]},
    "max_tokens": lambda tokens: {"max_output_tokens": tokens},
    "max_completion_tokens": lambda tokens: {"max_output_tokens": tokens},
    "stream_options": lambda _: {},  # usage always comes
    "n": lambda _: {},
    "tools": lambda tools: {"tools": [{"strict": False} | _flat(tool) for tool in tools]},  # strict is the default here
    "tool_choice": lambda choice: {"tool_choice": choice if isinstance(choice, str) else _flat(choice)},
    "response_format": lambda form: {"text": {"format": _flat(form)}},
    "verbosity": lambda verbosity: {"text": {"verbosity": verbosity}},
    "reasoning_effort": lambda effort: {"reasoning": {"effort": effort}},
}


class Responses(Api):
    name = "responses"
    route = stream_route = "/v1/responses"
    decoder = Decoder(msgspec.json.Decoder(_ResponseEvent).decode, _read)
    length_fields = ("max_output_tokens",)
    optional_fields = ("ignore_eos", "min_tokens", "priority", "response_format")
    planned_fields = ("model", "input", "stream", *length_fields)
    has_chat_template = True

    def native(self, body: Mapping[str, Any]) -> Body:
        if written_for(body)[0] == self.name:
            return dict(body)
        fields = as_chat(body, self.name)
        refuse(fields, CHAT_ONLY, self.name)
        translate(fields, self.name, **_FROM_CHAT)
        return {"store": False} | fields  # as chat's default is

    def fields(self, body: Body, *, stream: bool, length: object, pin: bool, model: str, priority: int) -> Body:
        fields = super().fields(body, stream=stream, length=length, pin=pin, model=model, priority=priority)
        schema = read_format({"text": fields.get("text")}).json_schema if "response_format" in self.optional else None
        if schema is not None:
            chats = {"type": "json_schema", "json_schema": {"schema": schema or {"type": "object"}}}
            fields.setdefault("response_format", chats)
        return fields

    def between_turns(self, answer: bytes) -> bytes:
        return b'"},{"type":"message","role":"assistant","content":"%b"},{"role":"user","content":"' % answer
