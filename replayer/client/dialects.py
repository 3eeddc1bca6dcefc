"""What differs between servers, and the request bodies that follow from it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec


class Tokenize(NamedTuple):
    route: str
    text_key: str
    count: Callable[[Any], int]


@dataclass(frozen=True)
class Dialect:
    name: str
    # Fields worth sending if the server takes them. Each is tried before the run.
    optional: tuple[str, ...]
    tokenize: Tokenize | None = None
    priority_sign: int = 0  # 1 if the lowest priority is served first, -1 if the highest, 0 if it takes none
    round_tokens: int = 0  # if it generates in rounds of this many tokens, and only ever stops at the end of one


DIALECTS = {
    dialect.name: dialect
    for dialect in (
        # Without min_tokens, ignore_eos lets a model fill its answer with end tokens, which stream as nothing.
        Dialect(
            "vllm",
            ("stream_options", "ignore_eos", "min_tokens"),
            Tokenize("/tokenize", "prompt", lambda r: r["count"]),
            priority_sign=1,
        ),
        Dialect(
            "sglang",
            ("stream_options", "ignore_eos", "min_tokens"),
            Tokenize("/v1/tokenize", "prompt", lambda r: r["count"]),
            priority_sign=-1,
        ),
        Dialect("tgi", ("stream_options",), Tokenize("/tokenize", "inputs", len), round_tokens=1024),
        Dialect(
            "llamacpp", ("stream_options", "ignore_eos"), Tokenize("/tokenize", "content", lambda r: len(r["tokens"]))
        ),
        Dialect("ollama", ("stream_options",)),
        # An unknown server is often a gateway in front of one of the above.
        Dialect("openai", ("stream_options", "ignore_eos")),
    )
}

# Setting these by --extra-body would make the run differ from its plan.
OWN_FIELDS = (
    "model",
    "messages",
    "prompt",
    "inputs",
    "stream",
    "max_tokens",
    "max_completion_tokens",
    "max_new_tokens",
    "n",
)
_PROMPT, _LENGTH = "\0prompt", "\0length"


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


class Template(NamedTuple):
    """A request, encoded but for its prompt and its output length."""

    route: str
    before: bytes
    after: list[bytes]
    least_tokens: int

    def body(self, prompt: bytes, output_tokens: int) -> bytes:
        return b"".join((self.before, prompt, (b"%d" % max(output_tokens, self.least_tokens)).join(self.after)))


@dataclass(frozen=True)
class Form:
    """The shape of request that one server accepts."""

    api: str
    model: str
    optional: tuple[str, ...]
    extra_body: Mapping[str, Any]
    length_field: str = "max_tokens"
    least_tokens: int = 1  # the shortest answer that it lets one ask for

    @property
    def pins_length(self) -> bool:
        return "ignore_eos" in self.optional or self.extra_body.get("ignore_eos") is True

    def exchange(self, prompt: bytes, answer: bytes) -> bytes:
        """What goes before the next turn's words. All three are the insides of JSON strings."""
        if self.api != "chat":
            return prompt + answer + b" "
        return b'%b"},{"role":"assistant","content":"%b"},{"role":"user","content":"' % (prompt, answer)

    def template(self, *, stream: bool, model: str | None = None, priority: int = 1, raw: bool = False) -> Template:
        """`raw` takes the prompt as a whole JSON value: for a chat, the list of messages."""
        fields: dict[str, Any]
        if self.api == "generate":
            route = "/generate_stream" if stream else "/generate"
            parameters = _given({"max_new_tokens": _LENGTH, "details": True, **self.extra_body})
            fields = {"inputs": _PROMPT, "parameters": parameters}
        else:
            if self.api == "chat":
                route, fields = (
                    "/v1/chat/completions",
                    {"messages": _PROMPT if raw else [{"role": "user", "content": _PROMPT}]},
                )
            else:
                route, fields = "/v1/completions", {"prompt": _PROMPT}
            values = {"stream_options": {"include_usage": True}, "ignore_eos": True, "min_tokens": _LENGTH}
            values["priority"] = priority
            fields |= {"model": model or self.model, self.length_field: _LENGTH, "stream": stream}
            fields |= {name: values[name] for name in self.optional} | dict(self.extra_body)
            fields = _given(fields)
            if not stream:
                fields.pop("stream_options", None)
        before, _, after = msgspec.json.encode(fields).partition(
            msgspec.json.encode(_PROMPT)[slice(None) if raw else slice(1, -1)]
        )
        return Template(route, before, after.split(msgspec.json.encode(_LENGTH)), self.least_tokens)
