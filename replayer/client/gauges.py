"""From pages of Prometheus text to one set of quantities, whichever server wrote them."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from statistics import fmean

from prometheus_client.parser import text_string_to_metric_families

Series = dict[str, dict[str, float]]  # by metric, then by its labels

# Only the first name that a page has is used: some versions export an old name beside its successor.
_LEVELS = {
    "waiting": "vllm_num_requests_waiting sglang_num_queue_reqs tgi_queue_size llamacpp_requests_deferred",
    "running": "vllm_num_requests_running sglang_num_running_reqs tgi_batch_current_size llamacpp_requests_processing",
    "kv_usage": "vllm_kv_cache_usage_perc vllm_gpu_cache_usage_perc sglang_token_usage llamacpp_kv_cache_usage_ratio",
    "gpu_power_w": "DCGM_FI_DEV_POWER_USAGE",
    "gpu_busy_percent": "DCGM_FI_DEV_GPU_UTIL",
    "gpu_tensor_active": "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE",
    "gpu_memory_active": "DCGM_FI_PROF_DRAM_ACTIVE",
}
_COUNTERS = {
    "preemptions": "vllm_num_preemptions_total sglang_num_retracted_requests_total",
    "cache_hits": "vllm_prefix_cache_hits_total vllm_gpu_prefix_cache_hits_total sglang_cached_tokens_total",
    "cache_queries": "vllm_prefix_cache_queries_total vllm_gpu_prefix_cache_queries_total sglang_prompt_tokens_total",
    "queue_s": "vllm_request_queue_time_seconds_sum sglang_queue_time_seconds_sum tgi_request_queue_duration_sum",
    "queued": "vllm_request_queue_time_seconds_count sglang_queue_time_seconds_count tgi_request_queue_duration_count",
    "prefill_s": "vllm_request_prefill_time_seconds_sum",
    "prefilled": "vllm_request_prefill_time_seconds_count",
    "output_tokens": "vllm_generation_tokens_total sglang_generation_tokens_total tgi_request_generated_tokens_sum "
    "llamacpp_tokens_predicted_total",
}
_TGI_KV = "tgi_batch_current_max_tokens", "tgi_batch_max_total_tokens"
_WANTED = frozenset(" ".join([*_LEVELS.values(), *_COUNTERS.values(), *_TGI_KV]).split())
_RANKS = ("tp_rank", "pp_rank", "moe_ep_rank")
_GPU = ("gpu", "UUID", "uuid", "hostname", "Hostname")
_JOIN: dict[str, Callable[[list[float]], float]] = {
    "waiting": math.fsum,
    "running": math.fsum,
    "gpu_power_w": math.fsum,
    "kv_usage": max,
}


def _identity(name: str, labels: Mapping[str, str]) -> str:
    """The labels that say what was measured. Of series that differ only in other labels, the largest is the whole."""
    if name.startswith("DCGM_"):
        # DCGM repeats a value for each pod or job that uses the device, and a GPU's power for each MIG slice too.
        kept = _GPU if name == _LEVELS["gpu_power_w"] else (*_GPU, "GPU_I_ID")
        return str([labels.get(label) for label in kept])
    # SGLang repeats a value for each rank that shares a batch. Its gauges give a total beside each priority's part,
    # while its counters give only the parts.
    repeats = _RANKS if name.endswith(("_total", "_sum", "_count")) else (*_RANKS, "priority")
    return str(sorted(pair for pair in labels.items() if pair[0] not in repeats))


def parse_page(text: str) -> Series:
    series: Series = defaultdict(dict)
    for line in text.split("\n"):
        name = line.partition("{")[0].partition(" ")[0].replace(":", "_")
        if name in _WANTED:
            with suppress(ValueError, IndexError, TypeError):  # one bad line costs only itself
                (family,) = text_string_to_metric_families(line.strip())
                sample = family.samples[0]
                labels = _identity(name, sample.labels)
                if math.isfinite(sample.value):
                    series[name][labels] = max(sample.value, series[name].get(labels, 0))
    used, pool = (sum(series.pop(name, {}).values()) for name in _TGI_KV)
    if pool:
        series["vllm_kv_cache_usage_perc"] = {"": min(used / pool, 1.0)}
    return dict(series)


class Gauges:
    """Counters are given as totals since the first page, which keep rising through a restart."""

    def __init__(self) -> None:
        self._last: dict[tuple[int, str, str], float] = {}
        self._totals: dict[str, float] = {"restarts": 0}
        self._seen: set[int] = set()

    def read(self, pages: Mapping[int, Series]) -> dict[str, float]:
        """`pages` has one for each source that answered."""
        levels: dict[str, list[float]] = defaultdict(list)
        for source, page in pages.items():
            restarted = False
            for quantity, names in (_LEVELS | _COUNTERS).items():
                for labels, value in next((page[name] for name in names.split() if name in page), {}).items():
                    if quantity in _LEVELS:
                        levels[quantity].append(value)
                        continue
                    # A series that appears later was absent because it was zero.
                    last = self._last.get((source, quantity, labels), 0 if source in self._seen else value)
                    self._last[source, quantity, labels] = value
                    self._totals[quantity] = self._totals.get(quantity, 0) + value - (last if value >= last else 0)
                    restarted |= value < last
            self._totals["restarts"] += restarted
            self._seen.add(source)
        return {name: _JOIN.get(name, fmean)(values) for name, values in levels.items()} | self._totals
