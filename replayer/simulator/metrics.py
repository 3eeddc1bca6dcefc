"""The replica's Prometheus metrics, under vLLM's names."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector

from replayer.simulator.engine import Engine, Request
from replayer.simulator.hardware import BLOCK_TOKENS

LAG_METRIC = "replayer:simulator_lag_seconds"

_SECONDS = [round(digit * 10.0**power, 4) for power in range(-3, 3) for digit in (1, 1.5, 2, 3, 5, 7.5)]
_TOKENS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]


class _FastHistogram:
    """The library's own takes two locks and scans its buckets, which is too slow to do for every token."""

    def __init__(self, name: str, meaning: str, edges: Sequence[float]) -> None:
        self._name, self._meaning, self._edges = name, meaning, [*edges, math.inf]
        self._counts = [0] * len(self._edges)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._edges, value)] += 1
        self._sum += value

    def metric(self, labels: dict[str, str]) -> Metric:
        metric = Metric(self._name, self._meaning, "histogram")
        for edge, count in zip(self._edges, accumulate(self._counts), strict=True):
            bound = "+Inf" if edge == math.inf else str(float(edge))
            metric.add_sample(f"{self._name}_bucket", {**labels, "le": bound}, count)
        metric.add_sample(f"{self._name}_count", labels, sum(self._counts))
        metric.add_sample(f"{self._name}_sum", labels, self._sum)
        return metric


class ReplicaMetrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._successes = {"length": 0, "stop": 0}
        self.prompt_tokens = 0
        self.generation_tokens = 0
        self._drafts = self._draft_tokens = self._accepted_tokens = 0
        self.lag = _FastHistogram(LAG_METRIC, "How long after a step's end its tokens had been written.", _SECONDS)
        self.ttft = _FastHistogram("vllm:time_to_first_token_seconds", "From receipt to the first token.", _SECONDS)
        self.itl = _FastHistogram("vllm:inter_token_latency_seconds", "Between a request's tokens.", _SECONDS)
        self._e2e = _FastHistogram("vllm:e2e_request_latency_seconds", "From receipt to the last token.", _SECONDS)
        self._queue = _FastHistogram("vllm:request_queue_time_seconds", "Waiting for the first admission.", _SECONDS)
        self._prefill = _FastHistogram(
            "vllm:request_prefill_time_seconds", "From admission to the first token.", _SECONDS
        )
        self._decode = _FastHistogram("vllm:request_decode_time_seconds", "From the first token to the last.", _SECONDS)
        self._tpot = _FastHistogram("vllm:request_time_per_output_token_seconds", "A request's mean gap.", _SECONDS)
        self._prompt = _FastHistogram("vllm:request_prompt_tokens", "A request's prompt length.", _TOKENS)
        self._output = _FastHistogram("vllm:request_generation_tokens", "A request's output length.", _TOKENS)
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def count_draft(self, drafted: int, accepted: int) -> None:
        self._drafts += drafted > 0
        self._draft_tokens += drafted
        self._accepted_tokens += accepted

    def finish(self, request: Request, reason: str) -> None:
        decode_s = request.end_s - request.first_token_s
        self._successes[reason] += 1
        self._e2e.observe(request.end_s - request.arrival_s + self._engine.config.front_end_s)
        self._queue.observe(request.scheduled_s - request.arrival_s)
        self._prefill.observe(request.first_token_s - request.scheduled_s)
        self._decode.observe(decode_s)
        self._tpot.observe(decode_s / max(1, request.output_tokens - 1))
        self._prompt.observe(request.prompt_tokens)
        self._output.observe(request.output_tokens)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        engine, config = self._engine, self._engine.config
        labels = {"model_name": config.name, "engine": "0"}
        running, waiting = engine.running, engine.waiting
        speculation = (
            ("spec_decode_num_drafts_total", "Drafts verified.", self._drafts),
            ("spec_decode_num_draft_tokens_total", "Tokens drafted.", self._draft_tokens),
            ("spec_decode_num_accepted_tokens_total", "Drafted tokens accepted.", self._accepted_tokens),
        )
        for name, meaning, value in (
            ("num_requests_running", "Requests in the batch.", running),
            ("num_requests_waiting", "Requests in the queue.", waiting),
            ("kv_cache_usage_perc", "The share of KV blocks in use.", 1 - engine.free_blocks / config.kv_blocks),
            ("num_preemptions_total", "Requests put back for want of KV blocks.", engine.preemptions),
            ("prefix_cache_queries_total", "Prompt tokens looked up.", engine.cache_queries),
            ("prefix_cache_hits_total", "Prompt tokens found cached.", engine.cache_hits),
            ("prompt_tokens_total", "Prompt tokens prefilled.", self.prompt_tokens),
            ("generation_tokens_total", "Tokens generated.", self.generation_tokens),
            *(speculation if config.drafting else ()),
        ):
            yield _metric(name, meaning, [(labels, value)])
        successes = [({**labels, "finished_reason": reason}, count) for reason, count in self._successes.items()]
        yield _metric("request_success_total", "Requests finished.", successes)
        pool = {"block_size": BLOCK_TOKENS, "num_gpu_blocks": config.kv_blocks}
        pool["enable_prefix_caching"] = config.prefix_caching
        yield _metric("cache_config_info", "The KV pool.", [({key: str(value) for key, value in pool.items()}, 1)])
        for histogram in vars(self).values():
            if isinstance(histogram, _FastHistogram):
                yield histogram.metric(labels)


def _metric(name: str, meaning: str, samples: Sequence[tuple[dict[str, str], float]]) -> Metric:
    metric = Metric(f"vllm:{name.removesuffix('_total')}", meaning, "counter" if name.endswith("_total") else "gauge")
    for labels, value in samples:
        metric.add_sample(f"vllm:{name}", labels, value)
    return metric
