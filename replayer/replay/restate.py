"""A run's figures as another load generator defines and names them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec import field

from replayer.analysis.samples import Columns, tidy
from replayer.core.records import Origin, Record, Result
from replayer.core.tables import Flags, Floats, Ints, Run
from replayer.results.manifest import Role

Window = tuple[float, float]
STATISTICS = ("mean", "p50", "p90", "p95", "p99", "max", "std")


class RestatedRun(Record, frozen=True, kw_only=True):
    figures: dict[str, Any]  # laid out as in the peer's own summary
    step: int | None = None
    role: Role | None = None
    level: float | None = None
    case: str | None = None


class RestatedResult(Result, frozen=True, kw_only=True):
    described_by = "replay.restated_page:describe_restated"

    format: int
    kind: Literal["restated"]
    simulated: bool
    answer: str
    definitions: str
    notes: list[str]
    inexact: list[str]
    warnings: list[str]
    runs: list[RestatedRun]
    manifest: Origin = field(default_factory=Origin)


class Values(NamedTuple):
    values: Floats
    weights: Floats | Ints | None = None


def counted_gaps(columns: Columns) -> tuple[Ints, Ints]:
    """The successes' distinct gaps in microseconds, and how often each came."""
    wanted = columns.rows["request_id"].to_numpy()[columns.ok]
    gaps_us, counts = np.empty(0, np.int64), np.empty(0, np.int64)
    for batch in columns.run.gaps():
        kept = np.repeat(np.isin(batch.request_id, wanted), np.diff(batch.offsets))
        new, often = np.unique(batch.gaps_us[kept], return_counts=True)
        gaps_us, places = np.unique(np.append(gaps_us, new), return_inverse=True)
        counts = np.bincount(places, np.append(counts, often)).astype(np.int64)
    return gaps_us, counts


class _Successes:
    """Every peer counts from when it sent a request."""

    def __init__(self, run: Run, window_s: Window | None) -> None:
        self.columns = columns = Columns(run, run.rows["measured"].to_numpy(bool))
        ok, sent_s = columns.ok, np.fmax(columns["sent_s"], columns.due_s)
        self.count, self.failed = int(ok.sum()), int(columns.failed.sum())
        self.sent_s, self.first_s, self.last_s = sent_s[ok], columns["first_token_s"][ok], columns["end_s"][ok]
        self.closed_s = np.fmax(columns["closed_s"][ok], self.last_s)
        self.input, self.output = columns["prompt_tokens"][ok], columns["completion_tokens"][ok]
        self.ttft_ms, self.e2e_ms = 1000 * (self.first_s - self.sent_s), 1000 * (self.last_s - self.sent_s)
        self.pace_ms = (self.e2e_ms - self.ttft_ms) / np.where(self.output > 1, self.output - 1, np.nan)
        first_s = float(sent_s.min(initial=np.inf))
        self.start_s, self.end_s = window_s or (first_s, float(np.nanmax(columns["end_s"], initial=first_s)))
        self.duration_s = self.end_s - self.start_s if self.end_s > self.start_s else np.nan

    def gaps_ms(self) -> Values:
        gaps_us, counts = counted_gaps(self.columns)
        return Values(gaps_us / 1000, counts)

    def inside(self, moments_s: Floats) -> Flags:
        return (moments_s >= self.start_s - 1e-9) & (moments_s <= self.end_s + 1e-9)


Figures = Iterator[tuple[str, Values | float]]


def _vllm(ok: _Successes) -> Figures:
    yield from {"ttft_ms": Values(ok.ttft_ms), "tpot_ms": Values(ok.pace_ms)}.items()
    yield from {"itl_ms": ok.gaps_ms(), "e2el_ms": Values(ok.e2e_ms)}.items()
    yield from {"completed": ok.count, "failed": ok.failed, "duration": ok.duration_s}.items()
    yield from {"total_input_tokens": ok.input.sum(), "total_output_tokens": ok.output.sum()}.items()
    yield "request_throughput", ok.count / ok.duration_s
    yield "output_throughput", ok.output.sum() / ok.duration_s
    yield "total_token_throughput", (ok.input + ok.output).sum() / ok.duration_s


def _guidellm(ok: _Successes) -> Figures:
    yield "request_latency", Values(ok.closed_s - ok.sent_s)
    yield "time_to_first_token_ms", Values(ok.ttft_ms[ok.first_s >= ok.start_s])
    yield "inter_token_latency_ms", Values(ok.pace_ms, (ok.output - 1) * (ok.first_s <= ok.end_s))
    yield "time_per_output_token_ms", Values(ok.e2e_ms / np.fmax(ok.output, 1), ok.output)
    yield from {"prompt_token_count": Values(ok.input), "output_token_count": Values(ok.output)}.items()
    yield from {"request_totals.successful": ok.count, "request_totals.errored": ok.failed}.items()
    yield "requests_per_second.successful.mean", ok.inside(ok.closed_s).sum() / ok.duration_s
    # It spaces an answer's chunks evenly, gives the first one token, and counts those inside its window.
    later = np.nan_to_num(ok.columns["chunks"][ok.columns.ok] - 1).clip(min=0)
    step_s = np.fmax((ok.last_s - ok.first_s) / np.fmax(later, 1), 1e-9)
    before, until = (np.floor((s - ok.first_s) / step_s + 1e-6).clip(0, later) for s in (ok.start_s, ok.end_s))
    spread = ok.inside(ok.first_s) + (until - before) * (ok.output - 1) / np.fmax(later, 1)
    tokens = np.where(later > 0, spread, ok.output * ok.inside(ok.last_s))
    yield "output_tokens_per_second.successful.mean", tokens.sum() / ok.duration_s


def _aiperf(ok: _Successes) -> Figures:
    yield from {"time_to_first_token": Values(ok.ttft_ms), "request_latency": Values(ok.e2e_ms)}.items()
    yield from {"inter_token_latency": Values(ok.pace_ms), "inter_chunk_latency": ok.gaps_ms()}.items()
    yield "output_token_throughput_per_user", Values(1000 / np.where(ok.pace_ms > 0, ok.pace_ms, np.nan))
    yield from {"input_sequence_length": Values(ok.input), "output_sequence_length": Values(ok.output)}.items()
    yield from {"request_count.avg": ok.count, "error_request_count.avg": ok.failed}.items()
    yield "request_throughput.avg", ok.count / ok.duration_s
    yield "output_token_throughput.avg", ok.output.sum() / ok.duration_s
    yield "total_token_throughput.avg", (ok.input + ok.output).sum() / ok.duration_s


def _guidellm_place(metric: str, statistic: str) -> str:
    within = f"percentiles.{statistic}" if statistic[0] == "p" else statistic.replace("std", "std_dev")
    return f"{metric}.successful.{within}"


@dataclass(frozen=True)
class Definitions:
    figures: Callable[[_Successes], Figures]
    place: Callable[[str, str], str]  # of a metric's statistic in the summary; dots nest
    interpolates: bool
    latencies: tuple[str, ...]  # TTFT first
    units: str
    differences: tuple[str, ...]
    inexact: tuple[str, ...]


_FROM_SENT = "Latencies count from when a request was sent. Ours count from when it was due."
DEFINITIONS = {
    "vllm": Definitions(
        _vllm,
        lambda metric, statistic: f"{statistic.replace('p50', 'median')}_{metric}",
        interpolates=True,
        latencies=("ttft_ms", "tpot_ms", "itl_ms", "e2el_ms"),
        units="Duration is in seconds, and throughputs are per second.",
        differences=(
            _FROM_SENT,
            "itl is each gap between chunks, as our ITL is; e2el is our E2E; tpot counts the first chunk as one token.",
            "Throughput is over the whole run, to its last answer. Ours is over the time in which requests came.",
        ),
        inexact=(
            "vllm bench times chunks with no text, such as a role alone. Where a server sends them, its ttft is "
            "shorter and its itl has more gaps.",
        ),
    ),
    "guidellm": Definitions(
        _guidellm,
        _guidellm_place,
        interpolates=False,
        latencies=("time_to_first_token_ms", "inter_token_latency_ms", "time_per_output_token_ms", "request_latency"),
        units="request_latency is in seconds.",
        differences=(
            _FROM_SENT,
            "inter_token_latency_ms is our TPOT, weighted by tokens: a request's mean, so one stall hardly shows.",
            "time_per_output_token_ms includes the wait for the first token. Our TPOT does not.",
            "A percentile is one of the values. Ours are interpolated.",
        ),
        inexact=("request_latency runs until the reply closes. Here it ends at the last token.",),
    ),
    "aiperf": Definitions(
        _aiperf,
        lambda metric, statistic: f"{metric}.{statistic.replace('mean', 'avg')}",
        interpolates=True,
        latencies=("time_to_first_token", "inter_token_latency", "inter_chunk_latency", "request_latency"),
        units="Latencies are in milliseconds, and throughputs are per second.",
        differences=(
            _FROM_SENT,
            "inter_token_latency is our TPOT: a request's mean, so one stall hardly shows.",
            "inter_chunk_latency is our ITL, and request_latency our E2E.",
            "Throughput is over the whole run, to its last answer. Ours is over the time in which requests came.",
        ),
        inexact=(
            "AIPerf counts tokens with its own tokenizer, unless it is given --use-server-token-count.",
            "It can allow for a first chunk of several tokens. Here that chunk counts as one.",
        ),
    ),
}


def restate(run: Run, definitions: Definitions, window_s: Window | None = None) -> dict[str, Any]:
    """`window_s` is the peer's own, where it made the run."""
    summary: dict[str, Any] = {}

    def put(place: str, value: float | None) -> None:
        *outer, key = place.split(".")
        within = reduce(lambda parent, name: parent.setdefault(name, {}), outer, summary)
        within[key] = value if isinstance(value, int) else tidy(value)

    for name, figure in definitions.figures(_Successes(run, window_s)):
        if isinstance(figure, Values):
            found = _statistics(figure, interpolates=definitions.interpolates)
            for statistic in STATISTICS:
                put(definitions.place(name, statistic), found.get(statistic))
        else:
            put(name, figure)
    return summary


def flattened(summary: dict[str, Any], within: str = "") -> dict[str, float | None]:
    flat: dict[str, float | None] = {}
    for key, value in summary.items():
        flat |= flattened(value, f"{within}{key}.") if isinstance(value, dict) else {within + key: value}
    return flat


def _statistics(sample: Values, *, interpolates: bool) -> dict[str, float]:
    weights = np.ones(len(sample.values)) if sample.weights is None else sample.weights
    known = ~np.isnan(sample.values) & (weights > 0)
    if not known.any():
        return {}
    order = np.argsort(sample.values[known])
    values, weights = sample.values[known][order], weights[known][order]
    ends, shares = np.cumsum(weights), np.array([0.5, 0.9, 0.95, 0.99])
    if interpolates:
        ranks = shares * (ends[-1] - 1)
        low, high = (values[np.searchsorted(ends, rank, "right")] for rank in (np.floor(ranks), np.ceil(ranks)))
        percentiles = low + (high - low) * (ranks % 1)
    else:  # summed as shares, as GuideLLM does, so that a tie falls on the same side
        percentiles = values[np.searchsorted(np.cumsum(weights / ends[-1]), shares)]
    mean = np.average(values, weights=weights)
    spread = np.sqrt(np.average((values - mean) ** 2, weights=weights))
    return dict(zip(STATISTICS, (mean, *percentiles, values[-1], spread), strict=True))
