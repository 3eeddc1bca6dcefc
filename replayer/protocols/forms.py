"""Which API a user's body is written for, and the steps that its translations share. Chat's form is the hub."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from replayer.core.errors import InputError

Body = dict[str, Any]

# These change what is generated, and a server would ignore them in any other API.
CHAT_ONLY = ("functions", "function_call", "logprobs", "audio", "prediction", "web_search_options")
_COMPLETIONS_ONLY = ("suffix", "echo", "logprobs")
_MESSAGES_FIELDS = ("system", "stop_sequences", "output_config", "output_format")
_MESSAGES_BLOCKS = ("tool_use", "tool_result", "redacted_thinking", "document")


def written_for(body: Mapping[str, Any]) -> tuple[str, str]:
    """The API, and the field that shows it. A body that suits both chat and Messages counts as chat."""
    if body.get("messages") is None:
        for api, field in ("responses", "input"), ("completions", "prompt"), ("generate", "inputs"):
            if body.get(field) is not None:
                return api, field
        raise InputError("The request has none of 'messages', 'prompt' and 'input'.")
    blocks = [block for message in objects(body["messages"]) for block in objects(message.get("content"))]
    signs = {name: body.get(name) for name in _MESSAGES_FIELDS} | {
        "tools": any("input_schema" in tool for tool in objects(body.get("tools"))),
        "messages": any(block.get("type") in _MESSAGES_BLOCKS or "source" in block for block in blocks),
    }
    return next((("messages", name) for name, sign in signs.items() if sign), ("chat", "messages"))


def objects(value: object) -> list[Body]:
    """The JSON objects in what should be a list of them."""
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def untranslatable(field: str, api: str, home: str = "chat") -> InputError:
    return InputError(f"--api {api} cannot carry this request's {field!r}. Send it with --api {home}.")


def refuse(body: Mapping[str, Any], fields: Iterable[str], api: str, home: str = "chat") -> None:
    for field in fields:
        if body.get(field):
            raise untranslatable(field, api, home)


def as_chat(body: Mapping[str, Any], api: str) -> Body:
    """A copy of a body for chat, or of one for text completions with its prompt as the user's message."""
    home, field = written_for(body)
    if home == "chat":
        return dict(body)
    match body[field]:
        case str(text) | [str(text)] if home == "completions":
            refuse(body, _COMPLETIONS_ONLY, api, home)
            rest = {name: value for name, value in body.items() if name not in (field, "messages", *_COMPLETIONS_ONLY)}
            return {"messages": [{"role": "user", "content": text}], **rest}
    raise untranslatable(field, api, home)


def as_text(body: Mapping[str, Any], api: str) -> Body:
    """The same with one `prompt`, for an API with no chat template. Only plain messages survive that."""
    body = as_chat(body, api)
    refuse(body, ("tools", *CHAT_ONLY), api)
    translate(body, api, messages=lambda messages: {"prompt": "\n".join(map(_message_text, messages))})
    translate(body, api, max_completion_tokens=lambda tokens: {"max_tokens": tokens})  # only chat has that name
    return {"prompt": body.pop("prompt", ""), **body}


def _message_text(message: Body) -> str:
    if message.get("tool_calls"):
        raise ValueError
    return text_of(message.get("content"))


def text_of(content: Any) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content or ())


def translate(body: Body, api: str, **rules: Callable[[Any], Body]) -> None:
    """Replace each named field by the fields that its rule makes of it. A rule fails on what it does not know."""
    for field, rule in rules.items():
        if (value := body.pop(field, None)) is None:
            continue
        try:
            made = rule(value)
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
            raise untranslatable(field, api) from None
        for name, new in made.items():
            body[name] = old | new if isinstance(old := body.get(name), dict) and isinstance(new, dict) else new
