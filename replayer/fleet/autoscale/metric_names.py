"""What each server calls the quantities that a scaling policy watches, and its histograms' default buckets."""

from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple


class LatencyHistogram(NamedTuple):
    name: str
    edges_s: tuple[float, ...]


class MetricNames(NamedTuple):
    """None where the server has no such metric."""

    server: str
    waiting: str
    running: str
    kv_usage: str | None
    finished: str | None
    failed: str | None
    latencies: Mapping[str, LatencyHistogram]  # by the metric of an SLO


def _histogram(name: str, edges_s: str) -> LatencyHistogram:
    return LatencyHistogram(name, tuple(map(float, edges_s.split())))


_VLLM_TTFT = ".001 .005 .01 .02 .04 .06 .08 .1 .25 .5 .75 1 2.5 5 7.5 10 20 40 80 160 640 2560"
_VLLM_TOKEN = ".01 .025 .05 .075 .1 .15 .2 .3 .4 .5 .75 1 2.5 5 7.5 10 20 40 80"
_VLLM_REQUEST = ".3 .5 .8 1 1.5 2 2.5 5 10 15 20 30 40 50 60 120 240 480 960 1920 7680"
_SGLANG_REQUEST = ".1 .2 .4 .6 .8 1 2 4 6 8 10 20 40 60 80 100 200 400"
_SGLANG_TOKEN = ".002 .004 .006 .008 .01 .015 .02 .025 .03 .035 .04 .06 .08 .1 .2 .4 .6 .8 1 2 4 6 8"
_SGLANG_QUEUE = (
    ".001 .005 .01 .05 .1 .2 .5 1 2 3 4 5 10 15 20 30 40 50 60 70 80 90 100 200 300 400 500 600 700 800 900 1000 "
    "1200 1400 1600 1800 2000 2500 3000"
)
# Multiplied step by step, as TGI does, so that the last digit of each label is the same.
_TGI = tuple(accumulate([1.5] * 35, lambda edge, factor: edge * factor, initial=0.0001))[1:]

METRIC_NAMES = {
    "vllm": MetricNames(
        "vLLM",
        "vllm:num_requests_waiting",
        "vllm:num_requests_running",
        "vllm:kv_cache_usage_perc",
        "vllm:request_success_total",
        None,
        {
            "ttft": _histogram("vllm:time_to_first_token_seconds", _VLLM_TTFT),
            "itl": _histogram("vllm:inter_token_latency_seconds", _VLLM_TOKEN),
            "tpot": _histogram("vllm:request_time_per_output_token_seconds", _VLLM_TOKEN),
            "e2e": _histogram("vllm:e2e_request_latency_seconds", _VLLM_REQUEST),
            "queue": _histogram("vllm:request_queue_time_seconds", _VLLM_REQUEST),
        },
    ),
    "sglang": MetricNames(
        "SGLang",
        "sglang:num_queue_reqs",
        "sglang:num_running_reqs",
        "sglang:token_usage",
        "sglang:num_requests_total",
        None,
        {
            "ttft": _histogram("sglang:time_to_first_token_seconds", _SGLANG_REQUEST),
            "itl": _histogram("sglang:inter_token_latency_seconds", _SGLANG_TOKEN),
            "tpot": _histogram("sglang:request_time_per_output_token_seconds", _SGLANG_TOKEN),
            "e2e": _histogram("sglang:e2e_request_latency_seconds", f"{_SGLANG_REQUEST} 600 1200 1800 2400"),
            "queue": _histogram("sglang:queue_time_seconds", _SGLANG_QUEUE),
        },
    ),
    "tgi": MetricNames(
        "TGI",
        "tgi_queue_size",
        "tgi_batch_current_size",
        None,
        "tgi_request_success",
        "tgi_request_failure",
        {
            "e2e": LatencyHistogram("tgi_request_duration", _TGI),
            "queue": LatencyHistogram("tgi_request_queue_duration", _TGI),
        },
    ),
    "llamacpp": MetricNames(
        "llama.cpp", "llamacpp:requests_deferred", "llamacpp:requests_processing", None, None, None, {}
    ),
}
