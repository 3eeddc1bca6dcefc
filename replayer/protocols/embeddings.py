"""OpenAI's embeddings: a batch of texts, and a vector for each."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from replayer.core.outcome import Outcome
from replayer.core.pieces import Pieces
from replayer.protocols.api import OtherApi
from replayer.protocols.reply import Decoder, Reply, count_at


class _Vector(msgspec.Struct, gc=False):
    embedding: msgspec.Raw = msgspec.Raw()  # passed over, since parsing the numbers would stall the load


class _Vectors(msgspec.Struct, gc=False):
    data: list[_Vector] | None = None
    usage: Any = None
    error: Any = None


def _read(reply: Reply, event: _Vectors, payload: bytes, at: float) -> None:
    if event.error:
        reply.server_error(payload, at)
    elif event.data is None:
        reply.fail(Outcome.MALFORMED, "the reply has no embeddings", at)
    else:
        reply.prompt_tokens = count_at(None, event.usage, "prompt_tokens")
        reply.answered(at, sum(len(each.embedding) > len(b"null") for each in event.data))


class Pooling(OtherApi):
    """An API that takes a batch of texts."""

    @abstractmethod
    def request(self, texts: Sequence[Pieces], fields: Mapping[str, Any]) -> Pieces:
        """The texts are the insides of JSON strings. `fields` are those of a user's own request."""

    def batch(self, name: bytes, texts: Sequence[Pieces], fields: Mapping[str, Any]) -> Pieces:
        listed = [piece for text in texts for piece in (*text, b'","')][:-1]
        return [msgspec.json.encode(self.with_model(fields))[:-1], b',"%b":["' % name, *listed, b'"]}']


class Embeddings(Pooling):
    name = "embeddings"
    route = stream_route = "/v1/embeddings"
    decoder = Decoder(msgspec.json.Decoder(_Vectors).decode, _read)
    optional_fields = ("encoding_format",)
    planned_fields = ("model", "input")

    def request(self, texts: Sequence[Pieces], fields: Mapping[str, Any]) -> Pieces:
        # As OpenAI's own clients ask: a quarter of the bytes, for the server to write and for us to read.
        usual = {"encoding_format": "base64"} if self.optional else {}
        return self.batch(b"input", texts, usual | dict(fields))

    def trial(self, prompt: bytes) -> tuple[str, bytes, dict[str, str]]:
        return self.route, b"".join(self.request([[prompt]], {})), {}
