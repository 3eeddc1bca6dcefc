"""GuideLLM's JSON: several benchmarks, each with its requests' moments in seconds of the wall clock."""

from typing import Any

import msgspec

from replayer.core.errors import InputError
from replayer.core.tables import Outcome
from replayer.core.units import DAY_S
from replayer.traces.peers.record import Benchmark, Count, Request, Time, failure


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


class _Request(msgspec.Struct):
    info: _Info
    prompt_tokens: Count | None = None
    output_tokens: Count | None = None
    cached_tokens: Count | None = None


class _Strategy(msgspec.Struct):
    type_: str
    rate: float | None = None
    streams: Count | None = None
    max_concurrency: Count | None = None


class _Config(msgspec.Struct):
    strategy: _Strategy
    backend: dict[str, Any] = {}


class _Metrics(msgspec.Struct):
    request_totals: dict[str, Count | None]


class _Benchmark(msgspec.Struct):
    config: _Config
    metrics: _Metrics
    start_time: Time
    end_time: Time
    requests: dict[str, list[_Request] | None] = {}


def describe(record: dict[str, Any]) -> str:
    strategy = msgspec.convert(record.get("config"), _Config).strategy
    return " ".join(str(part) for part in (strategy.type_, strategy.rate or strategy.streams) if part)


def read(record: dict[str, Any], version: str | None) -> Benchmark:
    file = msgspec.convert(record, _Benchmark)
    requests, left_out = [], 0
    for group in "successful", "errored", "incomplete":
        listed, counted = file.requests.get(group) or [], file.metrics.request_totals.get(group) or 0
        if len(listed) < counted:
            raise InputError(
                f"it lists only {len(listed):,} of its {counted:,} {group} requests. Run GuideLLM again with "
                "--output kind=json, and without sample_size or --sample-requests."
            )
        for each in listed:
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
        notes.append(f"{undue:,} requests have no due time in the file, or one that cannot be right.")
    model = file.config.backend.get("model")
    return Benchmark(
        "guidellm",
        requests,
        version=version,
        model=model if isinstance(model, str) else None,
        concurrency=users.get(strategy.type_),
        window_s=(file.start_time, file.end_time),
        unix_s=0,
        notes=notes,
    )


def _request(record: _Request, group: str) -> Request | None:
    times = record.info.timings
    sent_s, closed_s = times.request_start or times.resolve_start, times.request_end or times.resolve_end
    if sent_s is None:
        return None
    due_s = None
    # GuideLLM 0.8.1 can write targets that are not on the wall clock.
    if times.targeted_start and times.targeted_start > (record.info.scheduler_start_time or sent_s) - DAY_S:
        due_s = min(sent_s, max(times.targeted_start, times.predecessor_completed or 0))  # a turn waits for the last
    request = Request(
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
    return request._replace(
        outcome=Outcome.OK,
        first_answer_s=times.first_output_token_iteration,
        end_s=times.last_token_iteration or closed_s,
        completion_tokens=record.output_tokens,
        cached_tokens=record.cached_tokens,
        chunks=times.token_iterations or None,
    )
