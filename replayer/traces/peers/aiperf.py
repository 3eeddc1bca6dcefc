"""AIPerf's records, a line a request, and the summary beside them, which says what load they were."""

from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct

from replayer.core.tables import Outcome
from replayer.traces.peers.record import Benchmark, Count, Request, Time, failure

_Nanoseconds = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _Duration(Struct):
    value: Time
    unit: Literal["ms"]


class _Gaps(Struct):
    value: list[Time]
    unit: Literal["ms"]


class _Tokens(Struct):
    value: Annotated[float, msgspec.Meta(ge=0, lt=2**31)]


class _Metrics(Struct):
    request_latency: _Duration | None = None
    time_to_first_token: _Duration | None = None
    time_to_first_output_token: _Duration | None = None
    inter_chunk_latency: _Gaps | None = None
    input_sequence_length: _Tokens | None = None
    error_isl: _Tokens | None = None
    output_sequence_length: _Tokens | None = None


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


class _Record(Struct):
    metadata: _Metadata
    metrics: _Metrics
    error: _Error | None = None


class _Phase(Struct):
    type: str = ""
    kind: str = "profiling"
    concurrency: Count | None = None


class _Model(Struct):
    name: str


class _Models(Struct):
    items: list[_Model] = []


class _Config(Struct):
    phases: list[_Phase] = []
    models: _Models | None = None


class _Summary(Struct):
    aiperf_version: str | None = None
    input_config: _Config | None = None
    was_cancelled: bool | None = None
    start_time: datetime | None = None
    end_time: datetime | None = None


def read(lines: list[dict[str, Any]], beside: dict[str, Any] | None) -> Benchmark:
    everything, summary = msgspec.convert(lines, list[_Record]), msgspec.convert(beside or {}, _Summary)
    records = [record for record in everything if record.metadata.benchmark_phase != "warmup"]
    zero_ns = min((record.metadata.request_start_ns for record in records), default=0)
    config = summary.input_config or _Config()
    phases = [phase for phase in config.phases if phase.kind != "warmup"]
    closed = len(phases) == 1 and phases[0].type == "concurrency"
    notes = []
    if warm_up := len(everything) - len(records):
        notes.append(f"{warm_up:,} requests of AIPerf's warm-up are left out.")
    if not phases:
        notes.append("No summary beside the records names their load, so it is taken to be an open loop.")
    if not closed:
        notes.append("A request counts as due when AIPerf released it. Lateness before that is not in the file.")
    start, end = summary.start_time, summary.end_time
    return Benchmark(
        "aiperf",
        [_request(record, zero_ns) for record in records],
        version=summary.aiperf_version,
        model=", ".join(model.name for model in config.models.items) if config.models else None,
        concurrency=phases[0].concurrency or 1 if closed else None,
        window_s=(0, end.timestamp() - start.timestamp()) if start and end else None,
        unix_s=zero_ns / 1e9,
        interrupted=bool(summary.was_cancelled),
        notes=notes,
    )


def _request(record: _Record, zero_ns: int) -> Request:
    told, metrics = record.metadata, record.metrics
    sent_s = (told.request_start_ns - zero_ns) / 1e9

    def after(duration: _Duration | None) -> float | None:
        return sent_s + duration.value / 1000 if duration else None

    def count(tokens: _Tokens | None) -> int | None:
        return round(tokens.value) if tokens else None

    # For a request that got no answer, it writes the start as the end.
    lasted_ns = (told.request_end_ns or 0) - told.request_start_ns
    request = Request(
        sent_s,
        Outcome.CANCELLED,
        min(sent_s, (told.credit_issued_ns - zero_ns) / 1e9) if told.credit_issued_ns else None,
        first_token_s=after(metrics.time_to_first_token),
        end_s=sent_s + lasted_ns / 1e9 if lasted_ns > 0 else None,
        prompt_tokens=count(metrics.input_sequence_length or metrics.error_isl),
    )
    if told.was_cancelled:
        return request
    if error := record.error:
        text = f"HTTP {error.code} " * bool(error.code) + f"{error.type}:" * bool(error.type)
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
