"""Rerank, as Jina and Cohere have it: a query, its documents, and a score for each."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from replayer.core.outcome import Outcome
from replayer.core.pieces import Pieces
from replayer.protocols.embeddings import Pooling
from replayer.protocols.reply import Decoder, Reply, count_at

TRIAL_QUERY = b"the"  # one token, which so counts as part of the template


class _Score(msgspec.Struct, gc=False):
    index: int


class _Scores(msgspec.Struct, gc=False):
    results: list[_Score] | None = None
    usage: Any = None
    error: Any = None


def _read(reply: Reply, event: _Scores | list[_Score], payload: bytes, at: float) -> None:
    if isinstance(event, list):  # SGLang
        reply.answered(at, len(event))
    elif event.error:
        reply.server_error(payload, at)
    elif event.results is None:
        reply.fail(Outcome.MALFORMED, "the reply has no results", at)
    else:
        reply.prompt_tokens = count_at(count_at(None, event.usage, "total_tokens"), event.usage, "prompt_tokens")
        reply.answered(at, len(event.results))


class Rerank(Pooling):
    name = "rerank"
    route = stream_route = "/v1/rerank"
    decoder = Decoder(msgspec.json.Decoder(_Scores | list[_Score]).decode, _read)
    planned_fields = ("model", "query", "documents")

    def request(self, texts: Sequence[Pieces], fields: Mapping[str, Any]) -> Pieces:
        """The first text is the query."""
        query = msgspec.Raw(b'"%b"' % b"".join(texts[0]))
        return self.batch(b"documents", texts[1:], {**fields, "query": query})

    def trial(self, prompt: bytes) -> tuple[str, bytes, dict[str, str]]:
        return self.route, b"".join(self.request([[TRIAL_QUERY], [prompt]], {})), {}
