"""What a model and a GPU make of a replica: its limits, its KV pool and the time of a step."""

import math
from bisect import bisect_right
from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from replayer.core.errors import InputError, suggest
from replayer.core.settings import Replica, Timing
from replayer.simulator.drafts import Drafting
from replayer.simulator.gpus import GPUS
from replayer.simulator.models import find_model
from replayer.simulator.roofline import Efficiency, Roofline, roofline_of

BLOCK_TOKENS = 16
QUEUE_FULL = "The queue is full."

_GIB = 2**30
_WORKING_BYTES = 2 * _GIB  # activations and CUDA graphs, on each GPU
_FITTED = Efficiency()


class Reserve(NamedTuple):
    """The blocks that a request holds for sliding windows and recurrent state, which stop growing with its context."""

    window_tokens: int
    per_token: float
    for_state: float

    def blocks(self, tokens: int) -> int:
        return math.ceil(self.per_token * min(tokens, self.window_tokens) + self.for_state)


@dataclass(frozen=True)
class EngineConfig:
    """A replica with every default filled in."""

    name: str  # the served model
    gpu: str
    gpus: int
    quantization: str
    context_tokens: int
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_blocks: int
    max_num_queued_reqs: float  # waiting and running
    prefix_caching: bool
    by_priority: bool
    front_end_s: float  # from a request's arrival until the scheduler sees it
    roofline: Roofline
    drafting: Drafting | None
    async_scheduling: bool
    kv_token_bytes: float | None = None  # of the layers that keep the whole context, if the model is known
    reserve: Reserve | None = None

    def slowed(self, factor: float, costs: Collection[str] | None = None) -> "EngineConfig":
        """With those costs of a step multiplied, or else all of them."""
        names = [each.name for each in fields(Roofline) if each.name.endswith("_s")] if costs is None else costs
        return replace(self, roofline=replace(self.roofline, **{n: getattr(self.roofline, n) * factor for n in names}))

    def describe(self) -> dict[str, str | int | float]:
        limit = {"max_num_queued_reqs": self.max_num_queued_reqs} if self.max_num_queued_reqs < math.inf else {}
        return {
            "model": self.name,
            "gpu": self.gpu,
            "gpus": self.gpus,
            "quantization": self.quantization,
            "max_model_len": self.context_tokens,
            "max_num_seqs": self.max_num_seqs,
            "max_num_batched_tokens": self.max_num_batched_tokens,
            "kv_blocks": self.kv_blocks,
            "block_tokens": BLOCK_TOKENS,
            "front_end_ms": self.front_end_s * 1000,
            **limit,
            **(self.drafting.describe() if self.drafting else {}),
        }

    def refusal(self, prompt_tokens: int, output_tokens: int) -> str | None:
        """Why such a request gets a 400, if it does. It leaves out the request's sizes, so that reports can group."""
        if prompt_tokens < 1:
            return "The prompt is empty."
        if output_tokens < 1:
            return "max_tokens must be at least 1."
        if prompt_tokens + output_tokens > self.context_tokens:
            return f"This model's maximum context length is {self.context_tokens} tokens. Shorten prompt or output."
        return None


def configure(replica: Replica, efficiency: Efficiency = _FITTED) -> EngineConfig:
    if replica.timing:
        return _calibrated(replica, replica.timing)
    name, model = find_model(replica.model)
    if not (gpu := GPUS.get(replica.gpu.lower())):
        raise InputError(f"The simulator has no GPU {replica.gpu!r}. {suggest(replica.gpu, GPUS)}")
    model = model.quantized(replica.quantization)
    element_bytes = 1 if replica.kv_cache_dtype == "fp8" or model.fp8_cache else 2
    splits = [count for count in (1, 2, 4, 8, 16, 32, 64) if model.heads % count == 0]
    if replica.gpus not in splits:
        raise InputError(
            f"The attention heads of {name} cannot be split over {replica.gpus} GPUs. "
            f"Set gpus to one of {', '.join(map(str, splits))}."
        )

    def token_bytes(gpus: int) -> float:
        """Where every layer has a window, a hundredth of their size stands in, so that a block still has a size."""
        return (
            model.kv_bytes_per_token(gpus, element_bytes)
            or model.windowed.bytes_per_token(gpus, element_bytes) / 100
            or 1
        )

    def pool_blocks(gpus: int) -> int:
        usable_gib = min(gpu.memory_gib * replica.gpu_memory_utilization, gpu.memory_gib - gpu.margin_gib)
        spare_bytes = gpus * (usable_gib * _GIB - _WORKING_BYTES)
        return int((spare_bytes - model.weight_bytes) // (BLOCK_TOKENS * token_bytes(gpus)))

    if pool_blocks(replica.gpus) < 1:
        enough = next((count for count in splits if pool_blocks(count) > 0), None)
        advice = (
            "Raise gpu_memory_utilization" if replica.gpu_memory_utilization < 1 else "Set quantization to fp8 or int4"
        )
        raise InputError(
            f"{name} does not fit on {replica.gpus} x {replica.gpu}: its {model.weight_bytes / _GIB:.1f} GiB "
            f"of weights leave no room for a KV cache at gpu_memory_utilization {replica.gpu_memory_utilization:g}. "
            f"{f'Set gpus to {enough}' if enough else advice}, or choose a larger GPU or a smaller model."
        )
    kv_blocks = replica.kv_blocks or pool_blocks(replica.gpus)
    block_bytes = BLOCK_TOKENS * token_bytes(replica.gpus)
    window_bytes = model.windowed.bytes_per_token(replica.gpus, element_bytes)
    reserve = Reserve(model.window_tokens, window_bytes / block_bytes, model.state_bytes / block_bytes)
    # A request that the whole pool cannot hold would wait, or preempt itself, for ever.
    lengths = range(1, model.context_tokens + 1)
    longest = bisect_right(lengths, kv_blocks, key=lambda n: math.ceil(n / BLOCK_TOKENS) + reserve.blocks(n))
    if (replica.max_model_len or 0) > longest:
        limit = f"{name} takes" if longest == model.context_tokens else "the KV pool holds"
        raise InputError(
            f"max_model_len is {replica.max_model_len}, but {limit} only {longest} tokens. Lower it or leave it out."
        )
    return EngineConfig(
        name=name,
        quantization=model.quantization,
        gpu=replica.gpu.lower(),
        gpus=replica.gpus,
        context_tokens=replica.max_model_len or longest,
        max_num_seqs=replica.max_num_seqs or gpu.max_num_seqs,
        max_num_batched_tokens=replica.max_num_batched_tokens or gpu.max_num_batched_tokens,
        kv_blocks=kv_blocks,
        front_end_s=efficiency.front_end_ms / 1e3,
        roofline=roofline_of(model, gpu, replica.gpus, element_bytes, efficiency),
        kv_token_bytes=token_bytes(replica.gpus),
        reserve=reserve if any(reserve) else None,
        **_policies(replica),
    )


def _policies(replica: Replica) -> dict[str, Any]:
    return {
        "max_num_queued_reqs": math.inf if replica.max_num_queued_reqs is None else replica.max_num_queued_reqs,
        "prefix_caching": replica.enable_prefix_caching,
        "by_priority": replica.scheduling_policy == "priority",
        "drafting": Drafting.of(replica),
        "async_scheduling": replica.async_scheduling,
    }


def _calibrated(replica: Replica, timing: Timing) -> EngineConfig:
    """Nothing is known of the model or the GPU but what was measured, so what is not stated sets no limit."""
    kv_blocks = replica.kv_blocks or 2**40
    return EngineConfig(
        name=replica.model,
        gpu="calibrated replica",
        gpus=1,
        quantization="as measured",
        context_tokens=min(replica.max_model_len or 2**31, kv_blocks * BLOCK_TOKENS),
        max_num_seqs=replica.max_num_seqs or 1024,
        max_num_batched_tokens=replica.max_num_batched_tokens or 2048,
        kv_blocks=kv_blocks,
        front_end_s=timing.front_end_ms / 1e3,
        roofline=Roofline(
            overhead_s=timing.overhead_ms / 1e3,
            weights_s=timing.weights_ms / 1e3,
            token_s=timing.token_us / 1e6,
            sample_s=timing.request_us / 1e6,
            exchange_s=0,
            chunk_s=timing.chunk_ms / 1e3,
            pair_s=timing.pair_ns / 1e9,
            kv_read_s=timing.kv_read_ns / 1e9,
        ),
        **_policies(replica),
    )
