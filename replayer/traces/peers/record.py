"""What the files of all peers are read into."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

from msgspec import Meta

from replayer.core.tables import Outcome
from replayer.core.text import printable

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Time = Annotated[float, Meta(ge=0, le=1e11)]  # in the file's own unit

_STATUS = re.compile(r"(?:^HTTP |(?:Client|Server) error ')([45]\d\d)\b")
_ADDRESS = re.compile(r"\w+://[^\s'\"]+")


class Request(NamedTuple):
    """Seconds, on any one clock. None is what the file does not say."""

    sent_s: float
    outcome: Outcome
    due_s: float | None = None
    first_token_s: float | None = None
    first_answer_s: float | None = None
    end_s: float | None = None
    closed_s: float | None = None  # the end of the reply, which comes after its last token
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    chunks: int | None = None
    queue_s: float | None = None
    status: int | None = None
    error: str | None = None
    gaps_s: Sequence[float] = ()


@dataclass(frozen=True)
class Benchmark:
    peer: str  # a key of PEERS
    requests: list[Request]
    version: str | None = None
    model: str | None = None
    concurrency: int | None = None  # of a closed loop
    window_s: tuple[float, float] | None = None  # what the peer divides its totals by
    unix_s: float | None = None  # when the clock read zero
    interrupted: bool = False
    notes: list[str] = field(default_factory=list)


PEERS = {"vllm": "vllm bench", "guidellm": "GuideLLM", "aiperf": "AIPerf"}


def failure(text: str, status: int | None = None) -> tuple[Outcome, int | None, str | None]:
    """Peers keep only an exception's text, which may be a whole traceback, or quote an address with a key in it."""
    lines = text.strip().replace("\\n", "\n").splitlines() or [""]
    line = _ADDRESS.sub("...", lines[-1] if lines[0].startswith("Traceback") else lines[0])
    if told := _STATUS.search(line):
        status = int(told[1])
    words = line.lower()
    if status == 429 or words == "too many requests":
        outcome = Outcome.REJECTED
    elif not status and ("timeout" in words or "timed out" in words):
        outcome = Outcome.TIMEOUT
    elif not status and "connect" in words:
        outcome = Outcome.CUT if "disconnect" in words else Outcome.CONNECT_ERROR
    else:
        outcome = Outcome.HTTP_ERROR
    return outcome, status, printable(line, 200) or None
