"""The kinds of request other than text generation, and the servers that a plan's requests go to."""

from typing import Literal, NamedTuple, get_args

Kind = Literal["embeddings", "rerank", "transcriptions", "realtime"]
ApiName = Literal["chat", "completions", "responses", "messages", "generate", Kind]
KINDS: tuple[Kind, ...] = get_args(Kind)
POOLING, AUDIO = KINDS[:2], KINDS[2:]


class Endpoint(NamedTuple):
    """What is None is as the command's own flags say."""

    api: str | None = None
    url: str | None = None
    model: str | None = None

    @property
    def kind(self) -> str:
        """Empty for text generation."""
        return self.api if self.api in KINDS else ""

    def for_kind(self, kind: str) -> "Endpoint":
        """Of a client's requests of one kind, since a trace may hold several."""
        api = kind or (None if self.kind else self.api)
        return Endpoint(api, self.url, self.model if api or self.url else None)


def main_endpoint(endpoints: list[Endpoint]) -> Endpoint:
    """The one that a result describes, and whose limits, metrics and answers count."""
    return min(endpoints, key=lambda each: (each.url is not None, each.kind != "", each.api is not None))
