"""GPU presets, and what they make of a replica: its limits, its KV pool and the time of a step."""

import math
from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from typing import Any

from replayer.core.errors import InputError, suggest
from replayer.core.settings import Replica, Timing
from replayer.simulator.drafts import Drafting
from replayer.simulator.models import WEIGHT_BYTES, ModelShape, find_model

BLOCK_TOKENS = 16
QUEUE_FULL = "The queue is full."

_GIB = 2**30
_ACTIVATION_BYTES = 2
_WORKING_BYTES = 2 * _GIB  # activations and CUDA graphs, on each GPU
_COMPUTE_EFFICIENCY = 0.5
MEMORY_EFFICIENCY = 0.8
_STEP_OVERHEAD_S = 1.5e-3
_ALL_REDUCE_LATENCY_S = 10e-6
_FRONT_END_S = 0.03


@dataclass(frozen=True)
class Gpu:
    tflops: float  # dense BF16
    memory_gib: float  # GDDR cards give a sixteenth of their nominal size to error correction
    memory_gb_per_s: float
    link_gb_per_s: float  # to its peers, one way
    max_num_batched_tokens: int  # this and the next are vLLM's defaults on the card
    max_num_seqs: int
    watts: int  # rated
    fp8: bool = True  # whether it multiplies FP8 at twice the speed
    margin_gib: float = 1  # what vLLM leaves free, whatever share of the memory it is given


GPUS = {
    "l4": Gpu(121, 22.5, 300, 32, 2048, 256, 72),
    "a10g": Gpu(70, 22.5, 600, 32, 2048, 256, 300, fp8=False),
    "l40s": Gpu(362, 45, 864, 32, 2048, 256, 350),
    "a100-40gb": Gpu(312, 40, 1555, 300, 2048, 256, 400, fp8=False),
    "a100": Gpu(312, 80, 2000, 300, 2048, 256, 400, fp8=False),
    "h100": Gpu(989, 80, 3350, 450, 8192, 1024, 700),
    "h200": Gpu(989, 141, 4800, 450, 8192, 1024, 700),
    "b200": Gpu(2250, 180, 8000, 900, 16_384, 1024, 1000),
    "mi300x": Gpu(1307, 192, 5300, 448, 16_384, 1024, 750, margin_gib=2),
}


@dataclass(frozen=True, slots=True)
class Roofline:
    """What a step costs. Each part takes the longer of its arithmetic and its memory traffic."""

    overhead_s: float
    weights_s: float  # reading the weights that every token needs
    token_s: float  # one token through the layers
    sample_s: float  # one request through the output head
    exchange_s: float  # one token's activations between the GPUs
    pair_s: float  # one token attending to one other
    kv_read_s: float  # reading one token's keys and values
    chunk_s: float = 0  # for each prompt in the step
    experts_s: float = 0  # reading every expert
    idle_share: float = 1  # of the experts, for one token

    def batch_s(self, tokens: int, requests: int) -> float:
        """A step's time apart from attention."""
        weights_s = self.weights_s + (self.experts_s and self.experts_s * (1 - self.idle_share**tokens))
        dense_s = max(self.token_s * tokens + self.sample_s * requests, weights_s)
        return self.overhead_s + dense_s + self.exchange_s * tokens

    def attention_s(self, tokens: int, stored: int) -> float:
        """One request's attention, for `tokens` new tokens on top of `stored` ones."""
        return max(self.pair_s * tokens * (stored + tokens / 2), self.kv_read_s * (stored + tokens))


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


def configure(replica: Replica) -> EngineConfig:
    if replica.timing:
        return _calibrated(replica, replica.timing)
    name, model = find_model(replica.model)
    if not (gpu := GPUS.get(replica.gpu.lower())):
        raise InputError(f"The simulator has no GPU {replica.gpu!r}. {suggest(replica.gpu, GPUS)}")
    model = replace(model, quantization=replica.quantization or model.quantization)
    element_bytes = 1 if replica.kv_cache_dtype == "fp8" else 2
    splits = [count for count in (1, 2, 4, 8, 16, 32, 64) if model.heads % count == 0]
    if replica.gpus not in splits:
        raise InputError(
            f"The attention heads of {name} cannot be split over {replica.gpus} GPUs. "
            f"Set gpus to one of {', '.join(map(str, splits))}."
        )

    def pool_blocks(gpus: int) -> int:
        usable_gib = min(gpu.memory_gib * replica.gpu_memory_utilization, gpu.memory_gib - gpu.margin_gib)
        spare_bytes = gpus * (usable_gib * _GIB - _WORKING_BYTES)
        return int((spare_bytes - model.weight_bytes) // (BLOCK_TOKENS * model.kv_bytes_per_token(gpus, element_bytes)))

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
    # A request that the whole pool cannot hold would wait, or preempt itself, for ever.
    longest = min(model.context_tokens, kv_blocks * BLOCK_TOKENS)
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
        front_end_s=_FRONT_END_S,
        roofline=_roofline(model, gpu, replica.gpus, element_bytes),
        **_policies(replica),
    )


def _policies(replica: Replica) -> dict[str, Any]:
    return {
        "max_num_queued_reqs": math.inf if replica.max_num_queued_reqs is None else replica.max_num_queued_reqs,
        "prefix_caching": replica.enable_prefix_caching,
        "by_priority": replica.scheduling_policy == "priority",
        "drafting": Drafting.of(replica),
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


def _roofline(model: ModelShape, gpu: Gpu, gpus: int, kv_element_bytes: int) -> Roofline:
    flops = gpus * gpu.tflops * 1e12 * _COMPUTE_EFFICIENCY
    layer_flops = flops * (2 if gpu.fp8 and model.quantization == "fp8" else 1)
    bytes_per_s = gpus * gpu.memory_gb_per_s * 1e9 * MEMORY_EFFICIENCY
    weight_bytes = WEIGHT_BYTES[model.quantization]
    # Tensor parallelism sums the activations twice a layer, around a ring.
    all_reduces = 2 * model.layers if gpus > 1 else 0
    ring_bytes = 2 * (gpus - 1) / gpus * model.hidden_size * _ACTIVATION_BYTES
    return Roofline(
        overhead_s=_STEP_OVERHEAD_S + all_reduces * _ALL_REDUCE_LATENCY_S,
        weights_s=(model.common_parameters * weight_bytes + 2 * model.head_parameters) / bytes_per_s,
        token_s=2 * (model.common_parameters + model.active_share * model.expert_parameters) / layer_flops,
        sample_s=2 * model.head_parameters / flops,
        exchange_s=all_reduces * ring_bytes / (gpu.link_gb_per_s * 1e9),
        pair_s=4 * model.layers * model.heads * model.head_size / flops,
        kv_read_s=model.kv_bytes_per_token(gpus, kv_element_bytes) / bytes_per_s,
        experts_s=model.expert_parameters * weight_bytes / bytes_per_s,
        idle_share=1 - model.active_share,
    )
