"""The events of the Responses and Messages APIs, and a whole stream of each for a given answer."""

import json
from typing import NamedTuple

from tests.scripted import encode


class Said(NamedTuple):
    """An answer, in the pieces that it is streamed in."""

    text: tuple[str, ...] = ()
    reasoning: tuple[str, ...] = ()
    calls: tuple[tuple[str, tuple[str, ...]], ...] = ()  # each a name and its arguments
    prompt_tokens: int = 9
    cached_tokens: int = 4
    cut: bool = False

    @property
    def tokens(self):
        return len(self.text) + len(self.reasoning) + sum(1 + len(arguments) for _, arguments in self.calls)


def event(kind, **fields):
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), encode({"type": kind, **fields}))


def response(said):
    output = [
        {"type": kind, "id": kind, "content": [{"text": "".join(pieces)}]}
        for kind, pieces in (("reasoning", said.reasoning), ("message", said.text))
        if pieces
    ]
    output += [
        {"type": "function_call", "id": f"fc_{i}", "call_id": f"call_{i}", "name": name, "arguments": "".join(pieces)}
        for i, (name, pieces) in enumerate(said.calls)
    ]
    usage = {"input_tokens": said.prompt_tokens, "output_tokens": said.tokens}
    return {
        "status": "incomplete" if said.cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if said.cut else None,
        "error": None,
        "output": output,
        "usage": usage | {"input_tokens_details": {"cached_tokens": said.cached_tokens}},
    }


def response_events(said):
    whole = response(said)
    events = [event("response.created", response={"status": "in_progress", "output": []})]
    streamed = [("reasoning_text", said.reasoning), ("output_text", said.text)]
    streamed = [each for each in streamed if each[1]] + [("function_call_arguments", call[1]) for call in said.calls]
    for item, (kind, pieces) in zip(whole["output"], streamed, strict=True):
        events.append(event("response.output_item.added", item=item | {"content": [], "arguments": ""}))
        events += [event(f"response.{kind}.delta", item_id=item["id"], delta=piece) for piece in pieces]
        events.append(event("response.output_item.done", item=item))
    return [*events, event(f"response.{whole['status']}", response=whole)]


def message(said):
    blocks = [
        {"type": kind, kind: "".join(pieces)}
        for kind, pieces in (("thinking", said.reasoning), ("text", said.text))
        if pieces
    ]
    blocks += [{"type": "tool_use", "name": name, "input": json.loads("".join(pieces))} for name, pieces in said.calls]
    usage = {"input_tokens": said.prompt_tokens - said.cached_tokens - 1, "cache_creation_input_tokens": 1}
    return {
        "type": "message",
        "content": blocks,
        "stop_reason": "max_tokens" if said.cut else "tool_use" if said.calls else "end_turn",
        "usage": usage | {"cache_read_input_tokens": said.cached_tokens, "output_tokens": said.tokens},
    }


def message_events(said):
    whole = message(said)
    opening = {"content": [], "usage": whole["usage"] | {"output_tokens": 1}}
    events = [event("message_start", message=opening), event("ping")]
    streamed = [("thinking", said.reasoning), ("text", said.text)]
    streamed = [each for each in streamed if each[1]] + [("partial_json", call[1]) for call in said.calls]
    for index, (block, (key, pieces)) in enumerate(zip(whole["content"], streamed, strict=True)):
        empty = {"input": {}} if key == "partial_json" else {key: ""}
        events.append(event("content_block_start", index=index, content_block=block | empty))
        events += [event("content_block_delta", index=index, delta={key: piece}) for piece in pieces]
        events.append(event("content_block_stop", index=index))
    last = event("message_delta", delta={"stop_reason": whole["stop_reason"]}, usage={"output_tokens": said.tokens})
    return [*events, last, event("message_stop")]


WHOLE_OF = {"responses": response, "messages": message}
EVENTS_OF = {"responses": response_events, "messages": message_events}
