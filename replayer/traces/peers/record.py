"""What the files of all peers are read into."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

from msgspec import Meta

from replayer.core.outcome import Outcome
from replayer.core.records import Record
from replayer.core.text import printable

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Time = Annotated[float, Meta(ge=0, le=1e11)]  # in the file's own unit

_STATUS = re.compile(r"(?:^HTTP |(?:Client|Server) error ')([45]\d\d)\b")
_STATISTIC = re.compile(r"mean|max|p\d\d?(\.\d+)?")
_ADDRESS = re.compile(r"\w+://[^\s'\"]+")


class PeerRequest(NamedTuple):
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
    requests: list[PeerRequest]
    version: str | None = None
    model: str | None = None
    concurrency: int | None = None  # of a closed loop
    window_s: tuple[float, float] | None = None  # what the peer divides its totals by
    unix_s: float | None = None  # when the clock read zero
    interrupted: bool = False
    notes: list[str] = field(default_factory=list)


class PeerSummary(Record, frozen=True, kw_only=True):
    """A peer's own figures for one load. A latency has the statistics that its file gives: `mean`, `p99`, `max`..."""

    peer: str
    model: str | None = None
    rate_rps: float | None = None  # that it was set to send
    concurrency: int | None = None  # the most that it kept open
    duration_s: float | None = None
    succeeded: int
    failed: int | None = None
    throughput_rps: float | None = None
    output_tokens_per_s: float | None = None
    mean_input_tokens: float | None = None
    mean_output_tokens: float | None = None
    ttft_ms: dict[str, float]
    tpot_ms: dict[str, float]
    itl_ms: dict[str, float]
    e2e_ms: dict[str, float]


def figure(value: object) -> float | None:
    """Peers write NaN, Infinity, null or a word for what they do not have."""
    return float(value) if isinstance(value, int | float) and 0 <= value < 1e15 else None


def statistics(stated: Mapping[str, object], to_ms: float = 1) -> dict[str, float]:
    """Those of a latency, by our names. Peers write zeros for one that they did not measure."""
    names = {"avg": "mean", "median": "p50", "p999": "p99.9", "p001": "p0.1", "p01": "p1", "p05": "p5"}
    found = {names.get(name, name): figure(value) for name, value in stated.items()}
    kept = {name: ms * to_ms for name, ms in found.items() if ms is not None and _STATISTIC.fullmatch(name)}
    return kept if any(kept.values()) else {}


def ratio(total: float | None, count: float | None) -> float | None:
    return figure(total / count) if total is not None and count else None


PEERS = {"vllm": "vllm bench", "sglang": "SGLang's bench_serving", "guidellm": "GuideLLM", "aiperf": "AIPerf"}


def failure(text: str, status: int | None = None) -> tuple[Outcome, int | None, str | None]:
    """Peers keep only an exception's text, which may be a whole traceback, or quote an address with a key in it."""
    lines = text.strip().replace("\\n", "\n").splitlines() or [""]
    line = _ADDRESS.sub("...", lines[-1] if lines[0].startswith("Traceback") else lines[0])
    if found := _STATUS.search(line):
        status = int(found[1])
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
