"""From pages of Prometheus text to one set of quantities, whichever server wrote them."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import chain
from statistics import fmean

from prometheus_client.parser import text_string_to_metric_families

from replayer.protocols.servers import SERVERS

MetricsPage = dict[str, dict[str, float]]  # by quantity, then by its labels

_DCGM = {
    "gpu_power_w": "DCGM_FI_DEV_POWER_USAGE",
    "gpu_busy_percent": "DCGM_FI_DEV_GPU_UTIL",
    "gpu_tensor_active": "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE",
    "gpu_memory_active": "DCGM_FI_PROF_DRAM_ACTIVE",
}
_LEVELS = (
    "waiting",
    "running",
    "kv_usage",
    "kv_tokens",
    "accept_length",
    "accept_rate",
    *_DCGM,
)  # the others are counters
# A page is read by every server's names, since --metrics-url may be that of a server behind a gateway.
_TABLES = (*(profile.metrics for profile in SERVERS.values()), _DCGM)
_NAMES = {
    quantity: [name for table in _TABLES for name in table.get(quantity, "").split()]
    for quantity in chain(_LEVELS, *_TABLES)
}
_WANTED = frozenset(chain(*_NAMES.values()))
_RANKS = ("tp_rank", "pp_rank", "moe_ep_rank")
_GPU = ("gpu", "UUID", "uuid", "hostname", "Hostname")
_JOIN: dict[str, Callable[[list[float]], float]] = {
    "waiting": math.fsum,
    "running": math.fsum,
    "gpu_power_w": math.fsum,
    "kv_usage": max,
    # A rank that has not decoded yet gives 0.
    **dict.fromkeys(("accept_length", "accept_rate"), lambda values: fmean([each for each in values if each] or [0])),
}


def _identity(name: str, labels: Mapping[str, str]) -> str:
    """The labels that say what was measured. Of series that differ only in other labels, the largest is the whole."""
    if name.startswith("DCGM_"):
        # DCGM repeats a value for each pod or job that uses the device, and a GPU's power for each MIG slice too.
        kept = _GPU if name == _DCGM["gpu_power_w"] else (*_GPU, "GPU_I_ID")
        return str([labels.get(label) for label in kept])
    # SGLang repeats a value for each rank that shares a batch. Its gauges give a total beside each priority's part,
    # while its counters give only the parts.
    repeats = _RANKS if name.endswith(("_total", "_sum", "_count")) else (*_RANKS, "priority")
    return str(sorted(pair for pair in labels.items() if pair[0] not in repeats))


def _pool_tokens(labels: Mapping[str, str]) -> float:
    """vLLM gives the size of its KV cache in labels."""
    stated = labels.get("kv_cache_size_tokens", "")
    return float(stated) if stated.isdecimal() else float(labels["num_gpu_blocks"]) * float(labels["block_size"])


def parse_page(text: str) -> MetricsPage:
    series: dict[str, dict[str, float]] = defaultdict(dict)
    for line in text.split("\n"):
        name = line.partition("{")[0].partition(" ")[0].replace(":", "_")
        if name in _WANTED:
            with suppress(ValueError, LookupError, TypeError):  # one bad line costs only itself
                (family,) = text_string_to_metric_families(line.strip())
                sample = family.samples[0]
                labels, value = _identity(name, sample.labels), sample.value
                if name in _NAMES["kv_tokens"]:
                    value = _pool_tokens(sample.labels)
                if math.isfinite(value):
                    series[name][labels] = max(value, series[name].get(labels, 0))
    page = {}
    for quantity, names in _NAMES.items():
        if found := [series[name] for name in names if name in series]:
            page[quantity] = found[0]
    used, pool = (sum(page.pop(quantity, {}).values()) for quantity in ("kv_used_tokens", "kv_pool_tokens"))
    if pool:
        page["kv_usage"] = {"": min(used / pool, 1.0)}
    return page


class Gauges:
    """Counters are given as totals since the first page, which keep rising through a restart."""

    def __init__(self) -> None:
        self._last: dict[tuple[int, str, str], float] = {}
        self._totals: dict[str, float] = {"restarts": 0}
        self._seen: set[int] = set()

    def read(self, pages: Mapping[int, MetricsPage]) -> dict[str, float]:
        """`pages` has one for each source that answered."""
        levels: dict[str, list[float]] = defaultdict(list)
        for source, page in pages.items():
            restarted = False
            for quantity, series in page.items():
                for labels, value in series.items():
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
