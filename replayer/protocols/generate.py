"""TGI's own API."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from replayer.protocols.answer_format import AnswerFormat, schema_of
from replayer.protocols.api import Api
from replayer.protocols.forms import Body, as_text, translate, written_for
from replayer.protocols.reply import Decoder, Reply, count_at

_UNUSED = ("model", "stream", "stream_options", "n")
_STOP_REASONS = {"eos_token": "stop", "stop_sequence": "stop"}


def _grammar(response_format: Body) -> Body:
    return {"grammar": {"type": "json", "value": schema}} if (schema := schema_of(response_format)) else {}


_FROM_CHAT: dict[str, Callable[[Any], Body]] = {
    "max_tokens": lambda tokens: {"max_new_tokens": tokens},
    "stop": lambda stop: {"stop": [stop] if isinstance(stop, str) else stop},
    # TGI refuses the values that mean no sampling and no cut, which are its defaults.
    "temperature": lambda value: {"temperature": value} if value else {},
    "top_p": lambda value: {"top_p": value} if value != 1 else {},
    "response_format": _grammar,
}


class _GenerateEvent(msgspec.Struct, gc=False):
    token: Any = None
    generated_text: Any = None
    details: Any = None
    error: Any = None
    message: Any = None  # a gateway's error


def _read(reply: Reply, event: _GenerateEvent, payload: bytes, at: float) -> None:
    if event.error or event.message:
        reply.server_error(payload, at)
    elif event.token is not None or event.generated_text is not None:
        # The last streamed event repeats the whole text, which must not count again.
        if text := event.token.get("text") if isinstance(event.token, dict) else event.generated_text:
            reply.token(at, text)
        else:
            reply.silent_at = at
        reply.prompt_tokens = count_at(reply.prompt_tokens, event.details, "input_length")
        reply.completion_tokens = count_at(reply.completion_tokens, event.details, "generated_tokens")
        if event.generated_text is not None:
            reason = str(event.details.get("finish_reason")) if isinstance(event.details, dict) else "stop"
            reply.finish(_STOP_REASONS.get(reason, reason), at)


class Generate(Api):
    name = "generate"
    route, stream_route = "/generate", "/generate_stream"
    decoder = Decoder(msgspec.json.Decoder(_GenerateEvent).decode, _read)
    length_fields = ("max_new_tokens",)
    planned_fields = ("inputs", *length_fields)

    def native(self, body: Mapping[str, Any]) -> Body:
        if written_for(body)[0] == self.name:
            return dict(body)
        parameters = {name: value for name, value in as_text(body, self.name).items() if name not in _UNUSED}
        translate(parameters, self.name, **_FROM_CHAT)
        return {"inputs": parameters.pop("prompt"), "parameters": parameters}

    def fields(self, body: Body, *, stream: bool, length: object, pin: bool, model: str, priority: int) -> Body:
        ours = {"details": True} if length is None else {self.length_field: length, "details": True}
        return body | {"parameters": self.with_extra_body(_parameters(body) | ours)}

    def answer_format(self, body: Mapping[str, Any]) -> AnswerFormat:
        return super().answer_format({**body, **_parameters(body)})


def _parameters(body: Mapping[str, Any]) -> Body:
    return parameters if isinstance(parameters := body.get("parameters"), dict) else {}
