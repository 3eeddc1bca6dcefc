"""Model and GPU presets, and what they make of a replica: its limits, its KV pool and the time of a step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from replayer.core.errors import InputError, suggest
from replayer.core.settings import Replica

BLOCK_TOKENS = 16
QUEUE_FULL = "The queue is full."

_GIB = 2**30
_ELEMENT_BYTES = 2  # BF16, for weights, activations and the KV cache alike
_WORKING_BYTES = 2 * _GIB  # activations and CUDA graphs, on each GPU
_COMPUTE_EFFICIENCY = 0.5
_MEMORY_EFFICIENCY = 0.8
_STEP_OVERHEAD_S = 1.5e-3
_ALL_REDUCE_LATENCY_S = 10e-6
_FRONT_END_S = 0.03

_Preset = TypeVar("_Preset")


@dataclass(frozen=True)
class Model:
    """The shape of a dense decoder with grouped-query attention, as its config.json gives it."""

    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context_tokens: int
    tied_embeddings: bool = False

    @property
    def layer_parameters(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        return self.layers * self.hidden_size * (attention + 3 * self.intermediate_size)

    @property
    def head_parameters(self) -> int:
        return self.vocabulary * self.hidden_size

    @property
    def weight_bytes(self) -> int:
        return (self.layer_parameters + self.head_parameters * (1 if self.tied_embeddings else 2)) * _ELEMENT_BYTES

    def kv_bytes_per_token(self, gpus: int) -> int:
        """Over all GPUs. A KV head cannot be split, so GPUs beyond their number hold copies."""
        return 2 * self.layers * max(self.kv_heads, gpus) * self.head_size * _ELEMENT_BYTES


@dataclass(frozen=True)
class Gpu:
    tflops: float  # dense BF16
    memory_gib: float  # GDDR cards give a sixteenth of their nominal size to error correction
    memory_gb_per_s: float
    link_gb_per_s: float  # to its peers, one way
    max_num_batched_tokens: int  # this and the next are vLLM's defaults on the card
    max_num_seqs: int


MODELS = {
    "llama-3.2-1b": Model(16, 2048, 8192, 32, 8, 64, 128_256, 131_072, tied_embeddings=True),
    "llama-3.1-8b": Model(32, 4096, 14_336, 32, 8, 128, 128_256, 131_072),
    "qwen3-8b": Model(36, 4096, 12_288, 32, 8, 128, 151_936, 40_960),
    "qwen3-14b": Model(40, 5120, 17_408, 40, 8, 128, 151_936, 40_960),
    "llama-3.3-70b": Model(80, 8192, 28_672, 64, 8, 128, 128_256, 131_072),
}

GPUS = {
    "l4": Gpu(121, 22.5, 300, 32, 2048, 256),
    "a10g": Gpu(70, 22.5, 600, 32, 2048, 256),
    "l40s": Gpu(362, 45, 864, 32, 2048, 256),
    "a100": Gpu(312, 80, 2000, 300, 2048, 256),
    "h100": Gpu(989, 80, 3350, 450, 8192, 1024),
    "h200": Gpu(989, 141, 4800, 450, 8192, 1024),
    "b200": Gpu(2250, 180, 8000, 900, 16_384, 1024),
    "mi300x": Gpu(1307, 192, 5300, 448, 16_384, 1024),
}


@dataclass(frozen=True, slots=True)
class Roofline:
    """What a step costs. Each part takes the longer of its arithmetic and its memory traffic."""

    overhead_s: float
    weights_s: float  # reading every weight once
    token_s: float  # one token through the layers
    sample_s: float  # one request through the output head
    exchange_s: float  # one token's activations between the GPUs
    pair_s: float  # one token attending to one other
    kv_read_s: float  # reading one token's keys and values

    def batch_s(self, tokens: int, requests: int) -> float:
        """A step's time apart from attention."""
        dense_s = max(self.token_s * tokens + self.sample_s * requests, self.weights_s)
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
    context_tokens: int
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_blocks: int
    max_num_queued_reqs: float
    prefix_caching: bool
    by_priority: bool
    front_end_s: float  # from a request's arrival until the scheduler sees it
    roofline: Roofline

    def describe(self) -> dict[str, str | int | float]:
        return {
            "model": self.name,
            "gpu": self.gpu,
            "gpus": self.gpus,
            "max_model_len": self.context_tokens,
            "max_num_seqs": self.max_num_seqs,
            "max_num_batched_tokens": self.max_num_batched_tokens,
            "kv_blocks": self.kv_blocks,
            "block_tokens": BLOCK_TOKENS,
            "front_end_ms": self.front_end_s * 1000,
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
    model, gpu = _preset("model", replica.model, MODELS), _preset("GPU", replica.gpu, GPUS)
    splits = [count for count in (1, 2, 4, 8, 16, 32, 64) if model.heads % count == 0]
    if replica.gpus not in splits:
        raise InputError(
            f"The attention heads of {replica.model} cannot be split over {replica.gpus} GPUs. "
            f"Set gpus to one of {', '.join(map(str, splits))}."
        )

    def pool_blocks(gpus: int) -> int:
        spare_bytes = gpus * (gpu.memory_gib * _GIB * replica.gpu_memory_utilization - _WORKING_BYTES)
        return int((spare_bytes - model.weight_bytes) // (BLOCK_TOKENS * model.kv_bytes_per_token(gpus)))

    if pool_blocks(replica.gpus) < 1:
        enough = next((count for count in splits if pool_blocks(count) > 0), None)
        raise InputError(
            f"{replica.model} does not fit on {replica.gpus} x {replica.gpu}: its {model.weight_bytes / _GIB:.1f} GiB "
            f"of weights leave no room for a KV cache at gpu_memory_utilization {replica.gpu_memory_utilization:g}. "
            f"{f'Set gpus to {enough}' if enough else 'Raise that share'}, or choose a larger GPU or a smaller model."
        )
    kv_blocks = replica.kv_blocks or pool_blocks(replica.gpus)
    # A request that the whole pool cannot hold would wait, or preempt itself, for ever.
    longest = min(model.context_tokens, kv_blocks * BLOCK_TOKENS)
    if (replica.max_model_len or 0) > longest:
        limit = f"{replica.model} takes" if longest == model.context_tokens else "the KV pool holds"
        raise InputError(
            f"max_model_len is {replica.max_model_len}, but {limit} only {longest} tokens. Lower it or leave it out."
        )
    return EngineConfig(
        name=replica.model.lower(),
        gpu=replica.gpu.lower(),
        gpus=replica.gpus,
        context_tokens=replica.max_model_len or longest,
        max_num_seqs=replica.max_num_seqs or gpu.max_num_seqs,
        max_num_batched_tokens=replica.max_num_batched_tokens or gpu.max_num_batched_tokens,
        kv_blocks=kv_blocks,
        max_num_queued_reqs=math.inf if replica.max_num_queued_reqs is None else replica.max_num_queued_reqs,
        prefix_caching=replica.enable_prefix_caching,
        by_priority=replica.scheduling_policy == "priority",
        front_end_s=_FRONT_END_S,
        roofline=_roofline(model, gpu, replica.gpus),
    )


def _preset(kind: str, name: str, presets: Mapping[str, _Preset]) -> _Preset:
    if name.lower() not in presets:
        raise InputError(f"The simulator has no {kind} {name!r}. {suggest(name, presets)}")
    return presets[name.lower()]


def _roofline(model: Model, gpu: Gpu, gpus: int) -> Roofline:
    flops = gpus * gpu.tflops * 1e12 * _COMPUTE_EFFICIENCY
    bytes_per_s = gpus * gpu.memory_gb_per_s * 1e9 * _MEMORY_EFFICIENCY
    # Tensor parallelism sums the activations twice a layer, around a ring.
    all_reduces = 2 * model.layers if gpus > 1 else 0
    ring_bytes = 2 * (gpus - 1) / gpus * model.hidden_size * _ELEMENT_BYTES
    return Roofline(
        overhead_s=_STEP_OVERHEAD_S + all_reduces * _ALL_REDUCE_LATENCY_S,
        weights_s=(model.layer_parameters + model.head_parameters) * _ELEMENT_BYTES / bytes_per_s,
        token_s=2 * model.layer_parameters / flops,
        sample_s=2 * model.head_parameters / flops,
        exchange_s=all_reduces * ring_bytes / (gpu.link_gb_per_s * 1e9),
        pair_s=4 * model.layers * model.heads * model.head_size / flops,
        kv_read_s=model.kv_bytes_per_token(gpus) / bytes_per_s,
    )
