"""What a step costs, and how that follows from a model and a GPU."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from replayer.simulator.gpus import Gpu
from replayer.simulator.shape import Attention, ModelShape, Weights

# Nine in ten measurements of the models that were not fitted are within these. `benchmarks.silicon` prints them.
TTFT_FACTOR, TPOT_FACTOR = 2.0, 1.9
_ACTIVATION_BYTES = 2
_GRAPH_TOKENS = 512  # the largest step that vLLM captures


class Efficiency(NamedTuple):
    """How far vLLM stays from a GPU's specification. `python -m benchmarks.silicon fit` gives these."""

    front_end_ms: float = 33
    step_ms: float = 1.2
    layer_us: float = 35  # its kernels' own latency
    expert_layer_us: float = 29  # more, for routing
    all_reduce_us: float = 6.7
    launch_us: float = 490  # of a layer's kernels one by one, in a step too large for a CUDA graph
    expert_launch_us: float = 190  # more
    memory: float = 0.93  # shares of the peak, as are the next five
    kv_memory: float = 0.67
    compute: float = 0.66
    expert_compute: float = 0.11
    attention_compute: float = 0.4
    link: float = 0.72
    blackwell_compute: float = 0.7  # a factor on the three shares of arithmetic
    fp8_speed: float = 2.1  # over BF16, as is the next
    fp4_speed: float = 4.7
    activation_passes: float = 35  # over a token's activations in each layer, which every GPU makes in full


@dataclass(frozen=True, slots=True)
class Roofline:
    """Each part takes the longer of its arithmetic and its memory traffic."""

    overhead_s: float
    weights_s: float  # reading the weights that every token needs
    token_s: float  # one token through those
    sample_s: float  # one request through the output head
    exchange_s: float  # one token's activations, through memory and between the GPUs
    pair_s: float  # one token attending to one other
    kv_read_s: float  # reading one token's keys and values
    chunk_s: float = 0  # for each prompt in the step
    experts_s: float = 0  # reading every expert
    expert_token_s: float = 0
    idle_share: float = 1  # of the experts, for one token
    launch_s: float = 0  # the least that a step takes without a CUDA graph
    window_tokens: int = 0
    window_pair_s: float = 0  # as above, in the layers that see only a window
    window_read_s: float = 0
    state_s: float = 0  # reading and writing a request's recurrent state

    def batch_s(self, tokens: int, requests: int) -> float:
        """A step's time apart from attention."""
        seconds = max(self.token_s * tokens + self.sample_s * requests, self.weights_s) + self.exchange_s * tokens
        if self.experts_s:
            reached = 1 - self.idle_share**tokens
            seconds += max(self.experts_s * reached, self.expert_token_s * tokens)
        if tokens > _GRAPH_TOKENS and seconds < self.launch_s:
            seconds = self.launch_s
        return self.overhead_s + seconds

    def attention_s(self, tokens: int, stored: int) -> float:
        """One request's attention, for `tokens` new tokens on top of `stored` ones."""
        seconds = max(self.pair_s * tokens * (stored + tokens / 2), self.kv_read_s * (stored + tokens)) + self.state_s
        if self.window_tokens:
            seen = self.in_window(stored, stored + tokens)
            seconds += max(self.window_pair_s * tokens, self.window_read_s) * seen
        return seconds

    def in_window(self, first: int, last: int) -> float:
        """The mean count of tokens that the window holds, while the context grows from `first` to `last`."""
        window = self.window_tokens
        if last <= window or first >= window:
            return min((first + last) / 2, window)
        return window - (window - first) ** 2 / (2 * (last - first))


def roofline_of(model: ModelShape, gpu: Gpu, gpus: int, kv_element_bytes: int, of: Efficiency) -> Roofline:
    flops, bytes_per_s = gpus * gpu.tflops * 1e12, gpus * gpu.memory_gb_per_s * 1e9
    flops *= of.blackwell_compute if "fp4" in gpu.formats else 1

    def product_s(weights: Weights, efficiency: float) -> float:
        speed = {"fp8": of.fp8_speed, "fp4": of.fp4_speed}[weights.format] if weights.format in gpu.formats else 1
        return 2 * weights.parameters / (flops * efficiency * speed)

    def pair_s(layers: Attention) -> float:
        return 4 * layers.layers * model.heads * layers.head_size / (flops * of.attention_compute)

    def read_s(layers: Attention) -> float:
        return layers.bytes_per_token(gpus, kv_element_bytes) / (bytes_per_s * of.kv_memory)

    # Tensor parallelism sums the activations twice a layer, around a ring.
    all_reduces, activation_bytes = 2 * model.layers if gpus > 1 else 0, model.hidden_size * _ACTIVATION_BYTES
    ring_s = 2 * (gpus - 1) / gpus * activation_bytes / (gpu.link_gb_per_s * 1e9 * of.link)
    latency_us = model.layers * of.layer_us + model.expert_layers * of.expert_layer_us
    latency_us += all_reduces * of.all_reduce_us * math.sqrt(gpus / 2)
    passes_s = model.layers * of.activation_passes * activation_bytes / (gpu.memory_gb_per_s * 1e9)
    return Roofline(
        overhead_s=of.step_ms / 1e3 + latency_us / 1e6,
        weights_s=(model.mixers.bytes + model.mlps.bytes + 2 * model.head_parameters) / (bytes_per_s * of.memory),
        token_s=product_s(model.mixers, of.compute) + product_s(model.mlps, of.compute),
        sample_s=product_s(Weights(model.head_parameters), of.compute),
        exchange_s=all_reduces * ring_s + passes_s,
        pair_s=pair_s(model.full),
        kv_read_s=read_s(model.full),
        experts_s=model.experts.bytes / (bytes_per_s * of.memory),
        expert_token_s=model.active_share * product_s(model.experts, of.expert_compute),
        idle_share=1 - model.active_share,
        launch_s=(model.layers * of.launch_us + model.expert_layers * of.expert_launch_us) / 1e6,
        window_tokens=model.window_tokens,
        window_pair_s=pair_s(model.windowed),
        window_read_s=read_s(model.windowed),
        state_s=2 * model.state_bytes / (bytes_per_s * of.kv_memory),
    )
