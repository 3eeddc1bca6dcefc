"""What every API provides: an encoder of requests and a decoder of replies."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import msgspec

from replayer.protocols.reply import Decoder
from replayer.workload.messages import plain_text

# Placeholders in `Api.fields`, which each request fills in.
PROMPT, LENGTH = "\0prompt", "\0length"


class RequestTemplate(NamedTuple):
    """A request, encoded but for its prompt and its output length."""

    route: str
    before: bytes
    after: list[bytes]
    least_tokens: int

    def body(self, prompt: bytes, output_tokens: int) -> bytes:
        return b"".join((self.before, prompt, (b"%d" % max(output_tokens, self.least_tokens)).join(self.after)))


class AnswerFormat(NamedTuple):
    """What a body demands of its answer."""

    json_schema: Any = None  # {} for any JSON, and None for free text
    tools: Mapping[str, Any] = {}  # the schema of each one's arguments, by its name
    needs_tool: bool = False
    has_grammar: bool = False  # whether the server constrains the tokens, so that the length cannot be forced


@dataclass(frozen=True)
class Api(ABC):
    """A subclass is an API. An instance is that API in the form that one server accepts."""

    name: ClassVar[str]
    route: ClassVar[str]
    stream_route: ClassVar[str]
    decoder: ClassVar[Decoder]
    length_fields: ClassVar[tuple[str, ...]]  # the names that servers give the output length, the usual one first
    optional_fields: ClassVar[tuple[str, ...]] = ()  # that some servers take, and `fields` can fill in
    planned_fields: ClassVar[tuple[str, ...]]  # setting these by --extra-body would make the run differ from its plan
    has_chat_template: ClassVar[bool] = False

    model: str
    extra_body: Mapping[str, Any]
    length_field: str
    optional: tuple[str, ...] = ()
    least_tokens: int = 1  # the shortest answer that the server lets one ask for

    @abstractmethod
    def fields(self, *, stream: bool, model: str, priority: int, own_prompt: bool) -> dict[str, Any]:
        """The body, with PROMPT once and LENGTH after it. If `own_prompt`, `encode_own_prompt` gives PROMPT's value."""

    def encode_own_prompt(self, prompt: str | list[dict[str, Any]]) -> bytes:
        """A user's text or messages, as a whole JSON value."""
        return msgspec.json.encode(plain_text(prompt))

    def encode_body(
        self,
        body: Mapping[str, Any],
        *,
        stream: bool,
        output_tokens: int | None,
        pin: bool,
        model: str | None = None,
        priority: int = 1,
    ) -> tuple[str, bytes]:
        """The route and the bytes of a user's own request, which is a body for chat or for text completions.

        Without `output_tokens` it keeps its own limit, or has none. `pin` forces the length, unless it has a grammar.
        """
        ours = self.fields(stream=stream, model=model or self.model, priority=priority, own_prompt=True)
        prompt = body.get("messages") or body["prompt"]
        dropped = {"ignore_eos", "min_tokens"} if not pin or self.answer_format(body).has_grammar else set()
        dropped |= {self.length_field} if output_tokens is None else set()
        replaced = ("messages", "prompt", "stream_options", *(self.length_fields if output_tokens else ()))
        values = {PROMPT: msgspec.Raw(self.encode_own_prompt(prompt)), LENGTH: output_tokens}
        fields = {name: value for name, value in body.items() if name not in replaced}
        fields |= {k: values.get(v, v) if isinstance(v, str) else v for k, v in ours.items() if k not in dropped}
        return self.stream_route if stream else self.route, msgspec.json.encode(fields)

    def answer_format(self, body: Mapping[str, Any]) -> AnswerFormat:
        """Of a body as this API sends it."""
        return AnswerFormat()

    def history(self, prompt: bytes, answer: bytes) -> bytes:
        """What goes before the next turn's words. All three are the insides of JSON strings."""
        return prompt + answer + b" "

    @property
    def pins_length(self) -> bool:
        return "ignore_eos" in self.optional or self.extra_body.get("ignore_eos") is True

    def template(
        self, *, stream: bool, model: str | None = None, priority: int = 1, own_prompt: bool = False
    ) -> RequestTemplate:
        fields = self.fields(stream=stream, model=model or self.model, priority=priority, own_prompt=own_prompt)
        placeholder = msgspec.json.encode(PROMPT)
        before, _, after = msgspec.json.encode(fields).partition(placeholder if own_prompt else placeholder[1:-1])
        route = self.stream_route if stream else self.route
        return RequestTemplate(route, before, after.split(msgspec.json.encode(LENGTH)), self.least_tokens)

    def with_extra_body(self, fields: dict[str, Any]) -> dict[str, Any]:
        """A null in --extra-body takes a field out."""
        return {name: value for name, value in {**fields, **self.extra_body}.items() if value is not None}
