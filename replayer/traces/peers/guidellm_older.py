"""GuideLLM's layouts before 0.4, rewritten as the current one."""

from typing import Any

import msgspec
from msgspec import Struct

from replayer.traces.peers.record import Count, Time

JsonObject = dict[str, Any]


class _Scheduled(Struct):
    targeted_start_time: float | None = None


class _SecondRequest(Struct):
    """Of 0.2 and 0.3, which write -1 for a moment that never came."""

    scheduler_info: _Scheduled = msgspec.field(default_factory=_Scheduled)
    start_time: float | None = None
    end_time: float | None = None
    first_token_time: float | None = None
    last_token_time: float | None = None
    prompt_tokens: Count | None = None
    output_tokens: Count | None = None
    error: str | None = None


class _SecondBenchmark(Struct):
    args: JsonObject
    request_totals: JsonObject
    metrics: JsonObject = {}
    worker: JsonObject = {}
    requests: dict[str, list[_SecondRequest] | None] = {}


class _FirstResult(Struct):
    start_time: Time
    end_time: Time
    prompt_token_count: Count
    output_token_count: Count
    first_token_time: Time | None = None  # from the start


class _FirstError(Struct):
    message: str = ""


class _FirstBenchmark(Struct):
    mode: str
    rate: float | None = None
    results: list[_FirstResult] = []
    errors: list[_FirstError] = []


class _FirstReport(Struct):
    benchmarks: list[_FirstBenchmark]
    args: JsonObject = {}


def current_layout(record: JsonObject) -> list[JsonObject]:
    """In 0.1, each item of `benchmarks` holds several."""
    if "benchmarks" in record:
        report = msgspec.convert(record, _FirstReport)
        return [_from_first(each, report.args.get("model")) for each in report.benchmarks]
    return [_from_second(record) if "args" in record and "config" not in record else record]


def _from_second(record: JsonObject) -> JsonObject:
    file = msgspec.convert(record, _SecondBenchmark)
    return record | {
        "config": {"strategy": file.args.get("strategy"), "backend": {"model": file.worker.get("backend_model")}},
        "metrics": file.metrics | {"request_totals": file.request_totals},
        "requests": {group: [_request(each) for each in listed or []] for group, listed in file.requests.items()},
    }


def _request(old: _SecondRequest) -> JsonObject:
    moments = {
        "targeted_start": old.scheduler_info.targeted_start_time,
        "request_start": old.start_time,
        "first_token_iteration": old.first_token_time,
        "last_token_iteration": old.last_token_time,
        "request_end": old.end_time,
    }
    timings = {name: moment for name, moment in moments.items() if moment and moment > 0}
    # Chunks were not counted. An answer that took time to come is taken to have had one for each token.
    if 0 < (old.first_token_time or 0) < (old.last_token_time or 0):
        timings["token_iterations"] = old.output_tokens or 0
    counts = {"prompt_tokens": old.prompt_tokens, "output_tokens": old.output_tokens}
    return {"info": {"timings": timings, "error": old.error}, **counts}


def _from_first(file: _FirstBenchmark, model: object) -> JsonObject:
    start_s = min((result.start_time for result in file.results), default=0)
    last_s = max((result.start_time for result in file.results), default=0)
    successful = [
        _SecondRequest(
            start_time=result.start_time,
            end_time=result.end_time,
            first_token_time=result.first_token_time and result.start_time + result.first_token_time,
            last_token_time=result.end_time,
            prompt_tokens=result.prompt_token_count,
            output_tokens=result.output_token_count,
        )
        for result in file.results
    ]
    # Its errors have no times, so they are spread among the others, to count in the rate.
    moments_s = (start_s + (last_s - start_s) * (i + 0.5) / len(file.errors) for i in range(len(file.errors)))
    errored = [
        _SecondRequest(start_time=at_s, end_time=at_s, error=error.message)
        for error, at_s in zip(file.errors, moments_s, strict=True)
    ]
    return {
        "config": {"strategy": {"type_": file.mode, "rate": file.rate}, "backend": {"model": model}},
        "metrics": {"request_totals": {}},
        "start_time": start_s,
        "end_time": max((result.end_time for result in file.results), default=0),
        "requests": {"successful": list(map(_request, successful)), "errored": list(map(_request, errored))},
    }
