"""AIPerf's records, a line a request, and the summary beside them, which says what load they were."""

from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Struct

from replayer.core.outcome import Outcome
from replayer.traces.peers.record import (
    Benchmark,
    Count,
    PeerRequest,
    PeerSummary,
    Time,
    failure,
    figure,
    ratio,
    statistics,
)

_Nanoseconds = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_FORMER = {"timestamp_ns": "request_start_ns", "credit_phase": "benchmark_phase", "ttft": "time_to_first_token"}
_TO_MS = {"ns": 1e-6, "us": 1e-3, "ms": 1, "sec": 1e3}


class _AiperfDuration(Struct):
    value: Time
    unit: Literal["ms"]


class _AiperfGaps(Struct):
    value: list[Time]
    unit: Literal["ms"]


class _AiperfTokens(Struct):
    value: Annotated[float, msgspec.Meta(ge=0, lt=2**31)]


class _AiperfMetrics(Struct):
    request_latency: _AiperfDuration | None = None
    time_to_first_token: _AiperfDuration | None = None
    time_to_first_output_token: _AiperfDuration | None = None
    inter_chunk_latency: _AiperfGaps | None = None
    input_sequence_length: _AiperfTokens | None = None
    error_isl: _AiperfTokens | None = None
    output_sequence_length: _AiperfTokens | None = None


class _Metadata(Struct):
    request_start_ns: _Nanoseconds
    request_end_ns: _Nanoseconds | None = None
    credit_issued_ns: _Nanoseconds | None = None
    benchmark_phase: str = "profiling"
    was_cancelled: bool = False


class _Error(Struct):
    code: Annotated[int, msgspec.Meta(ge=0, lt=1000)] | None = None
    type: str | None = None
    message: str = ""


class _AiperfRecord(Struct):
    metadata: _Metadata
    metrics: _AiperfMetrics
    error: _Error | None = None


class _Phase(Struct):
    type: str = ""
    kind: str = "profiling"
    name: str = ""
    rate: float | None = None
    concurrency: Count | None = None


class _Loadgen(Struct):
    concurrency: Count | None = None
    request_rate: float | None = None
    user_centric_rate: float | None = None
    request_rate_mode: str | None = None


class _Input(Struct):
    fixed_schedule: bool | None = None
    custom_dataset_type: str | None = None


class _Endpoint(Struct):
    model_names: list[str] = []


class _AiperfModel(Struct):
    name: str


class _AiperfModels(Struct):
    items: list[_AiperfModel] = []


class _AiperfConfig(Struct):
    phases: list[_Phase] = []
    models: _AiperfModels | None = None
    # Before there were phases. Only what the user set is written.
    loadgen: _Loadgen = msgspec.field(default_factory=_Loadgen)
    input: _Input = msgspec.field(default_factory=_Input)
    endpoint: _Endpoint = msgspec.field(default_factory=_Endpoint)

    @property
    def model(self) -> str | None:
        return (
            ", ".join([each.name for each in self.models.items] if self.models else self.endpoint.model_names) or None
        )

    @property
    def load(self) -> _Phase | None:
        """None if the settings do not say what it was."""
        if self.phases:
            measured = [phase for phase in self.phases if "warmup" not in (phase.kind, phase.name)]
            return measured[0] if len(measured) == 1 else _Phase("several")
        flags = self.loadgen
        if self.input.fixed_schedule:
            return _Phase("fixed_schedule")
        if rate := flags.request_rate or flags.user_centric_rate:
            return _Phase("rate", rate=rate, concurrency=flags.concurrency)
        # A trace is played on its own schedule if it has times, which the settings do not show.
        maybe_timed = (
            "trace" in (self.input.custom_dataset_type or "") and flags.request_rate_mode != "concurrency_burst"
        )
        stated = flags.concurrency or self.endpoint.model_names
        return _Phase("concurrency", concurrency=flags.concurrency or 1) if stated and not maybe_timed else None


class _AiperfSummary(Struct):
    aiperf_version: str | None = None
    input_config: _AiperfConfig | None = None
    was_cancelled: bool | None = None
    start_time: datetime | None = None
    end_time: datetime | None = None


def read(lines: list[dict[str, Any]], beside: dict[str, Any] | None) -> Benchmark:
    everything = msgspec.convert([_with_current_keys(line) for line in lines], list[_AiperfRecord])
    summary = msgspec.convert(beside or {}, _AiperfSummary)
    records = [record for record in everything if record.metadata.benchmark_phase != "warmup"]
    zero_ns = min((record.metadata.request_start_ns for record in records), default=0)
    config = summary.input_config or _AiperfConfig()
    requests, notes = [_request(record, zero_ns) for record in records], []
    if warm_up := len(everything) - len(records):
        notes.append(f"{warm_up:,} requests of AIPerf's warm-up are left out.")
    if load := config.load:
        concurrency = (load.concurrency or 1) if load.type == "concurrency" else None
    else:
        concurrency = _closed_loop(requests)
        loop = f"a closed loop of {concurrency:,}" if concurrency else "an open loop"
        notes.append(f"No AIPerf summary file says what the load was. The request times suggest {loop}.")
    if not concurrency:
        notes.append("Send lag is measured from when AIPerf released a request. The file shows no earlier delay.")
    # Earlier versions divide by the time from the first request to the last answer, not by these.
    start, end = (summary.start_time, summary.end_time) if config.phases else (None, None)
    return Benchmark(
        "aiperf",
        requests,
        version=summary.aiperf_version,
        model=config.model,
        concurrency=concurrency,
        window_s=(0, end.timestamp() - start.timestamp()) if start and end else None,
        unix_s=zero_ns / 1e9,
        interrupted=bool(summary.was_cancelled),
        notes=notes,
    )


def _with_current_keys(line: dict[str, Any]) -> dict[str, Any]:
    parts = {part: msgspec.convert(line.get(part), dict[str, Any]) for part in ("metadata", "metrics")}
    return line | {part: {_FORMER.get(key, key): value for key, value in keys.items()} for part, keys in parts.items()}


def _closed_loop(requests: list[PeerRequest]) -> int | None:
    """The number of users, if they began together and nearly every later request followed an answer at once."""
    starts_s = np.sort([request.sent_s for request in requests])
    ends_s = np.sort([request.end_s or request.sent_s for request in requests])
    lasted_s = [request.end_s - request.sent_s for request in requests if request.end_s]
    if not lasted_s:
        return None
    users = int((np.arange(1, len(starts_s) + 1) - np.searchsorted(ends_s, starts_s, "right")).max())
    if not 0 < users <= len(starts_s) - 2:
        return None
    usual_s = float(np.median(lasted_s))
    turnaround_s = float(np.clip(0.05, usual_s / 20, usual_s / 4))  # AIPerf takes tens of milliseconds
    follows = np.mean(starts_s[users:] - ends_s[:-users] < turnaround_s) >= 0.9
    return users if follows and starts_s[users - 1] - starts_s[0] < usual_s / 2 else None


def summary(record: dict[str, Any]) -> PeerSummary:
    config = msgspec.convert(record, _AiperfSummary).input_config or _AiperfConfig()
    # The earliest versions keep their metrics under `records`.
    listed = msgspec.convert(record.get("records") or record, dict[str, Any])
    metrics = {_FORMER.get(key, key): value for key, value in listed.items() if isinstance(value, dict)}
    load = config.load or _Phase()

    def mean(name: str) -> float | None:
        return figure(metrics.get(name, {}).get("avg"))

    def latency(name: str) -> dict[str, float]:
        stated = metrics.get(name, {})
        return statistics(stated, _TO_MS[msgspec.convert(stated.get("unit", "ms"), Literal["ns", "us", "ms", "sec"])])

    succeeded = round(mean("request_count") or 0)
    return PeerSummary(
        peer="aiperf",
        model=config.model,
        rate_rps=figure(load.rate),
        concurrency=load.concurrency,
        duration_s=ratio(succeeded, mean("request_throughput")),
        succeeded=succeeded,
        failed=round(mean("error_request_count") or 0),
        throughput_rps=mean("request_throughput"),
        output_tokens_per_s=mean("output_token_throughput"),
        mean_input_tokens=mean("input_sequence_length"),
        mean_output_tokens=mean("output_sequence_length"),
        ttft_ms=latency("time_to_first_token"),
        tpot_ms=latency("inter_token_latency"),
        itl_ms=latency("inter_chunk_latency"),
        e2e_ms=latency("request_latency"),
    )


def _request(record: _AiperfRecord, zero_ns: int) -> PeerRequest:
    metadata, metrics = record.metadata, record.metrics
    sent_s = (metadata.request_start_ns - zero_ns) / 1e9

    def after(duration: _AiperfDuration | None) -> float | None:
        return sent_s + duration.value / 1000 if duration else None

    def count(tokens: _AiperfTokens | None) -> int | None:
        return round(tokens.value) if tokens else None

    # For a request that got no answer, it writes the start as the end.
    lasted_ns = (metadata.request_end_ns or 0) - metadata.request_start_ns
    request = PeerRequest(
        sent_s,
        Outcome.CANCELLED,
        min(sent_s, (metadata.credit_issued_ns - zero_ns) / 1e9) if metadata.credit_issued_ns else None,
        first_token_s=after(metrics.time_to_first_token),
        end_s=sent_s + lasted_ns / 1e9 if lasted_ns > 0 else None,
        prompt_tokens=count(metrics.input_sequence_length or metrics.error_isl),
    )
    if metadata.was_cancelled:
        return request
    if error := record.error:
        text = (f"HTTP {error.code} " if error.code else "") + (f"{error.type}:" if error.type else "")
        outcome, status, message = failure(f"{text} {error.message}", error.code)
        return request._replace(outcome=outcome, status=status, error=message)
    if not metrics.request_latency:
        return request._replace(outcome=Outcome.EMPTY)
    gaps_s = [ms / 1000 for ms in metrics.inter_chunk_latency.value] if metrics.inter_chunk_latency else []
    return request._replace(
        outcome=Outcome.OK,
        first_answer_s=after(metrics.time_to_first_output_token),
        end_s=after(metrics.request_latency),
        completion_tokens=count(metrics.output_sequence_length),
        chunks=len(gaps_s) + 1 if gaps_s else None,
        gaps_s=gaps_s,
    )
