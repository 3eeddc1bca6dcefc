"""GuideLLM's JSON: several benchmarks, each with its requests' moments in seconds of the wall clock."""

from typing import Any

import msgspec

from replayer.core.outcome import Outcome
from replayer.core.units import DAY_S
from replayer.traces.peers.record import Benchmark, Count, PeerRequest, PeerSummary, Time, failure, figure, statistics

_GROUPS = ("successful", "errored", "incomplete")


class _Timings(msgspec.Struct):
    targeted_start: float | None = None
    predecessor_completed: Time | None = None
    resolve_start: Time | None = None
    request_start: Time | None = None
    first_token_iteration: Time | None = None
    first_output_token_iteration: Time | None = None
    last_token_iteration: Time | None = None
    request_end: Time | None = None
    resolve_end: Time | None = None
    token_iterations: Count = 0


class _Info(msgspec.Struct):
    timings: _Timings
    scheduler_start_time: float | None = None
    error: str | None = None


class _GuidellmRequest(msgspec.Struct):
    info: _Info
    prompt_tokens: Count | None = None
    output_tokens: Count | None = None
    cached_tokens: Count | None = None


class _Strategy(msgspec.Struct):
    type_: str
    rate: float | None = None
    streams: Count | None = None
    max_concurrency: Count | None = None


class _GuidellmConfig(msgspec.Struct):
    strategy: _Strategy
    backend: dict[str, Any] = {}

    @property
    def model(self) -> str | None:
        return model if isinstance(model := self.backend.get("model"), str) else None


class _GuidellmMetrics(msgspec.Struct):
    request_totals: dict[str, Count | None]


class _GuidellmBenchmark(msgspec.Struct):
    config: _GuidellmConfig
    metrics: _GuidellmMetrics
    start_time: Time
    end_time: Time
    requests: dict[str, list[_GuidellmRequest] | None] = {}


def has_requests(record: dict[str, Any]) -> bool:
    """GuideLLM can be told to keep a sample of them, which would give other figures than the whole."""
    file = msgspec.convert(record, _GuidellmBenchmark)
    counted = {group: file.metrics.request_totals.get(group) or 0 for group in _GROUPS}
    return all(len(file.requests.get(group) or []) >= count for group, count in counted.items())


def summary(record: dict[str, Any]) -> PeerSummary:
    file = msgspec.convert(record, _GuidellmBenchmark)
    strategy, totals = file.config.strategy, file.metrics.request_totals

    def stated(name: str) -> dict[str, Any]:
        groups = msgspec.convert(record["metrics"].get(name) or {}, dict[str, dict[str, Any] | None])
        figures = groups.get("successful") or {}
        return figures | msgspec.convert(figures.get("percentiles") or {}, dict[str, Any])

    return PeerSummary(
        peer="guidellm",
        model=file.config.model,
        rate_rps=figure(strategy.rate),
        concurrency=1 if strategy.type_ == "synchronous" else strategy.streams,
        duration_s=file.end_time - file.start_time,
        succeeded=totals.get("successful") or 0,
        failed=totals.get("errored") or 0,
        throughput_rps=figure(stated("requests_per_second").get("mean")),
        output_tokens_per_s=figure(stated("output_tokens_per_second").get("mean")),
        mean_input_tokens=figure(stated("prompt_token_count").get("mean")),
        mean_output_tokens=figure(stated("output_token_count").get("mean")),
        ttft_ms=statistics(stated("time_to_first_token_ms")),
        tpot_ms=statistics(stated("inter_token_latency_ms")),
        itl_ms={},
        e2e_ms=statistics(stated("request_latency"), 1000),
    )


def describe(record: dict[str, Any]) -> str:
    strategy = msgspec.convert(record.get("config"), _GuidellmConfig).strategy
    return " ".join(str(part) for part in (strategy.type_, strategy.rate or strategy.streams) if part)


def read(record: dict[str, Any], version: str | None) -> Benchmark:
    file = msgspec.convert(record, _GuidellmBenchmark)
    requests, left_out = [], 0
    for group in _GROUPS:
        for each in file.requests.get(group) or []:
            request = _request(each, group)
            if request and request.sent_s <= file.end_time and (request.closed_s or 0) >= file.start_time:
                requests.append(request)
            else:
                left_out += 1
    strategy = file.config.strategy
    users = {
        "synchronous": 1,
        "concurrent": strategy.streams,
        "throughput": min(strategy.max_concurrency or len(requests), len(requests)),
    }
    notes = [f"{left_out:,} requests outside GuideLLM's measured time are left out."] if left_out else []
    if undue := sum(request.due_s is None for request in requests):
        notes.append(f"{undue:,} requests have no valid due time in the file, so their send lag is unknown.")
    return Benchmark(
        "guidellm",
        requests,
        version=version,
        model=file.config.model,
        concurrency=users.get(strategy.type_),
        window_s=(file.start_time, file.end_time),
        unix_s=0,
        notes=notes,
    )


def _request(record: _GuidellmRequest, group: str) -> PeerRequest | None:
    times = record.info.timings
    sent_s, closed_s = times.request_start or times.resolve_start, times.request_end or times.resolve_end
    if sent_s is None:
        return None
    due_s = None
    # GuideLLM 0.8.1 can write targets that are not on the wall clock.
    if times.targeted_start and times.targeted_start > (record.info.scheduler_start_time or sent_s) - DAY_S:
        due_s = min(sent_s, max(times.targeted_start, times.predecessor_completed or 0))  # a turn waits for the last
    request = PeerRequest(
        sent_s,
        Outcome.CANCELLED,
        due_s,
        first_token_s=times.first_token_iteration,
        end_s=closed_s,
        closed_s=closed_s,
        prompt_tokens=record.prompt_tokens,
    )
    if group == "errored":
        outcome, status, error = failure(record.info.error or "")
        return request._replace(outcome=outcome, status=status, error=error)
    if group == "incomplete":
        return request
    if record.output_tokens == 0:
        return request._replace(outcome=Outcome.EMPTY)
    return request._replace(
        outcome=Outcome.OK,
        first_answer_s=times.first_output_token_iteration,
        end_s=times.last_token_iteration or closed_s,
        completion_tokens=record.output_tokens,
        cached_tokens=record.cached_tokens,
        chunks=times.token_iterations or None,
    )
