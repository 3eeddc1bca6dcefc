"""What the simulator needs to know of a model."""

from dataclasses import dataclass, replace
from typing import NamedTuple

# Formats of four bits carry a scale for each group of weights.
WEIGHT_BYTES = {"bf16": 2.0, "fp8": 1.0, "int4": 0.53, "fp4": 0.56}


class Weights(NamedTuple):
    parameters: float
    format: str = "bf16"

    @property
    def bytes(self) -> float:
        return self.parameters * WEIGHT_BYTES[self.format]


class Attention(NamedTuple):
    """The layers of one kind."""

    layers: int
    kv_heads: int
    head_size: int
    latent_size: int = 0  # with latent attention: all that a layer stores of a token

    def bytes_per_token(self, gpus: int, element_bytes: int) -> int:
        """Over all GPUs. Neither a KV head nor a latent can be split, so further GPUs hold copies."""
        return self.layers * element_bytes * (self.latent_size * gpus or 2 * max(self.kv_heads, gpus) * self.head_size)


@dataclass(frozen=True)
class ModelShape:
    layers: int
    hidden_size: int
    heads: int
    vocabulary: int
    context_tokens: int
    tied_embeddings: bool  # the embedding and the output head are always BF16
    mixers: Weights  # attention, and the recurrent layers that stand in for it
    mlps: Weights  # those that every token passes
    experts: Weights
    expert_layers: int
    active_share: float  # of the experts, for one token
    full: Attention
    windowed: Attention
    window_tokens: int
    state_bytes: int  # of the recurrent layers, for each request
    fp8_cache: bool = False  # whether its checkpoint asks for that

    @property
    def quantization(self) -> str:
        return max(self.mixers, self.mlps, self.experts).format

    @property
    def head_parameters(self) -> int:
        return self.vocabulary * self.hidden_size

    @property
    def weight_bytes(self) -> float:
        layers = self.mixers.bytes + self.mlps.bytes + self.experts.bytes
        return layers + 2 * self.head_parameters * (1 if self.tied_embeddings else 2)

    def kv_bytes_per_token(self, gpus: int = 1, element_bytes: int = 2) -> int:
        """Of the layers that keep the whole context."""
        return self.full.bytes_per_token(gpus, element_bytes)

    def request_bytes(self, tokens: float, element_bytes: int = 2) -> float:
        """All that one GPU stores for a request of that length."""
        windowed = self.windowed.bytes_per_token(1, element_bytes) * min(tokens, self.window_tokens)
        return self.kv_bytes_per_token(1, element_bytes) * tokens + windowed + self.state_bytes

    def quantized(self, name: str | None) -> "ModelShape":
        """FP4 checkpoints of a mixture of experts leave its attention in BF16."""
        if name in (None, self.quantization):
            return self
        mixers = "bf16" if name == "fp4" and self.experts.parameters else name
        return replace(
            self,
            mixers=Weights(self.mixers.parameters, mixers),
            mlps=Weights(self.mlps.parameters, name),
            experts=Weights(self.experts.parameters, name),
        )
