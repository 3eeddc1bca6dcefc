"""What every API provides: an encoder of requests and a decoder of replies."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import msgspec

from replayer.core.errors import InputError
from replayer.core.pieces import Pieces
from replayer.protocols.answer_format import AnswerFormat, read_format
from replayer.protocols.forms import Body
from replayer.protocols.reply import Decoder

__all__ = ["AnswerFormat", "Api", "OtherApi", "RequestTemplate"]

# Placeholders in a template, which each request fills in.
_PROMPT, _LENGTH = "\0prompt", "\0length"
_PINS = ("ignore_eos", "min_tokens")


class RequestTemplate(NamedTuple):
    """A request, encoded but for its prompt and its output length."""

    route: str
    before: bytes
    after: list[bytes]
    least_tokens: int

    def body(self, prompt: Iterable[bytes | memoryview], output_tokens: int) -> bytes:
        return b"".join((self.before, *prompt, (b"%d" % max(output_tokens, self.least_tokens)).join(self.after)))

    def with_images(self, prompt: Pieces, urls: Iterable[Pieces], output_tokens: int, *, text_first: bool) -> Pieces:
        """For a chat, whose one message then has parts in place of a string."""
        parts = [[b'{"type":"image_url","image_url":{"url":"', *url, b'"}}'] for url in urls]
        parts.insert(0 if text_first else len(parts), [b'{"type":"text","text":"', *prompt, b'"}'])
        after = (b"%d" % max(output_tokens, self.least_tokens)).join(self.after)
        return [self.before[:-1], b"[", *[piece for part in parts for piece in (*part, b",")][:-1], b"]", after[1:]]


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
    pin_field: ClassVar[str] = "ignore_eos"  # the one without which an answer may stop early
    has_chat_template: ClassVar[bool] = False
    headers: ClassVar[tuple[tuple[str, str], ...]] = ()
    key_header: ClassVar[str | None] = None  # that takes the key, beside Authorization
    generates_text: ClassVar[bool] = True

    model: str
    extra_body: Mapping[str, Any]
    length_field: str
    optional: tuple[str, ...] = ()
    least_tokens: int = 1  # the shortest answer that the server lets one ask for

    @abstractmethod
    def native(self, body: Mapping[str, Any]) -> Body:
        """A copy of the body in this API's form, or InputError. A generated prompt comes as `{"prompt": text}`."""

    def fields(self, body: Body, *, stream: bool, length: object, pin: bool, model: str, priority: int) -> Body:
        """A native body, with what measuring needs."""
        limits = [name for name in self.length_fields if body.get(name) is not None]
        ours: Body = {"model": model, "stream": stream}
        if length is not None:
            ours |= dict.fromkeys(limits or [self.length_field], length)
        elif limits:
            length = body[limits[-1]]
        options = body["stream_options"] if isinstance(body.get("stream_options"), dict) else {}
        optional = {"stream_options": options | {"include_usage": True}, "priority": priority}
        if pin and length is not None:
            optional |= {"ignore_eos": True, "min_tokens": length}
        ours |= {name: optional[name] for name in self.optional if name in optional}
        fields = self.with_extra_body(body | ours)
        if read_format(fields).has_grammar:  # a finished grammar allows only the end token, which the pins forbid
            fields = {name: value for name, value in fields.items() if name not in _PINS}
        if not stream:
            fields.pop("stream_options", None)
        return fields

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
        """The route and the bytes of a user's own request. InputError if it cannot be sent or measured in this API.

        Without `output_tokens` it keeps its own limit, or has none. `pin` forces the length. A request with a
        grammar or callable tools is never forced, even if it says so itself.
        """
        _check_one_answer(body)
        length = None if output_tokens is None else max(output_tokens, self.least_tokens)
        fields = self.fields(
            self.native(body), stream=stream, length=length, pin=pin, model=model or self.model, priority=priority
        )
        return self.stream_route if stream else self.route, msgspec.json.encode(fields)

    def answer_format(self, body: Mapping[str, Any]) -> AnswerFormat:
        """Of a body in any API's form, before or after `encode_body`, with what --extra-body adds."""
        return read_format(self.with_extra_body(body))

    def between_turns(self, answer: bytes) -> bytes:
        """What goes between a prompt and the next turn's words. They are all the insides of JSON strings."""
        if self.has_chat_template:
            return b'"},{"role":"assistant","content":"%b"},{"role":"user","content":"' % answer
        return answer + b" "

    @property
    def pins_length(self) -> bool:
        asked = self.pin_field in self.optional or self.extra_body.get(self.pin_field) is True
        return asked and not self.answer_format({}).has_grammar

    def template(self, *, stream: bool, model: str | None = None, priority: int = 1) -> RequestTemplate:
        body = self.native({"prompt": _PROMPT})
        fields = self.fields(
            body, stream=stream, length=_LENGTH, pin=True, model=model or self.model, priority=priority
        )
        before, _, after = msgspec.json.encode(fields).partition(msgspec.json.encode(_PROMPT)[1:-1])
        route = self.stream_route if stream else self.route
        return RequestTemplate(route, before, after.split(msgspec.json.encode(_LENGTH)), self.least_tokens)

    def trial(self, prompt: bytes) -> tuple[str, bytes, dict[str, str]]:
        """The route, body and headers of the smallest request."""
        template = self.template(stream=True)
        return template.route, template.body([prompt], 1), {}

    def with_extra_body(self, fields: Mapping[str, Any]) -> Body:
        """A null in --extra-body takes a field out."""
        merged = {**fields, **self.extra_body}
        return {name: value for name, value in merged.items() if value is not None or name not in self.extra_body}


def _check_one_answer(body: Mapping[str, Any]) -> None:
    """Several answers share one stream, and vLLM counts the tokens of all of them where llama.cpp counts one's."""
    prompt = body.get("prompt")
    is_batch = isinstance(prompt, list) and len(prompt) > 1 and isinstance(prompt[0], str | list)
    if is_batch or body.get("n") not in (None, 1):
        raise InputError(
            f"The request's {'prompt' if is_batch else 'n'!r} asks for several answers, whose tokens cannot be timed "
            "apart. Write one request for each."
        )


class OtherApi(Api):
    """One that generates no text, and so has no length to ask for."""

    generates_text = False
    length_fields = ("",)

    def native(self, body: Mapping[str, Any]) -> Body:
        raise InputError(f"The API {self.name} cannot carry a prompt or a chat.")

    def with_model(self, fields: Mapping[str, Any]) -> Body:
        return self.with_extra_body({**fields, "model": self.model})
