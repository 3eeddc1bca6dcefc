"""TGI's own API."""

from typing import Any

import msgspec

from replayer.protocols.api import LENGTH, PROMPT, Api
from replayer.protocols.reply import Decoder, Reply, count_at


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
            reply.finish(str(event.details.get("finish_reason")) if isinstance(event.details, dict) else "stop", at)


class Generate(Api):
    name = "generate"
    route, stream_route = "/generate", "/generate_stream"
    decoder = Decoder(msgspec.json.Decoder(_GenerateEvent).decode, _read)
    length_fields = ("max_new_tokens",)
    planned_fields = ("inputs", *length_fields)

    def fields(self, *, stream: bool, model: str, priority: int, own_prompt: bool) -> dict[str, Any]:
        return {"inputs": PROMPT, "parameters": self.with_extra_body({self.length_field: LENGTH, "details": True})}
