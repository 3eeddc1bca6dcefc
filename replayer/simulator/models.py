"""The shape of a model: a preset, or whatever its config.json says."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from replayer.core.errors import InputError, suggest
from replayer.core.text import printable

WEIGHT_BYTES = {"bf16": 2.0, "fp8": 1.0, "int4": 0.53}  # 4-bit weights carry a scale for each group
_MOST_CONFIG_BYTES = 2_000_000


@dataclass(frozen=True)
class ModelShape:
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context_tokens: int
    tied_embeddings: bool = False
    quantization: str = "bf16"  # of the layers; the embedding and the output head stay BF16
    mlp_matrices: int = 3
    expert_layers: int = 0
    experts: int = 0
    active_experts: int = 0
    expert_size: int = 0
    shared_expert_size: int = 0
    latent_size: int = 0  # with latent attention: all that a layer stores of a token
    attention_parameters: int = 0  # of a layer, if they do not follow from its heads

    @property
    def common_parameters(self) -> int:
        """In the layers, those that every token passes."""
        attention = self.attention_parameters or 2 * (self.heads + self.kv_heads) * self.head_size * self.hidden_size
        widths = (self.layers - self.expert_layers) * self.intermediate_size
        widths += self.expert_layers * self.shared_expert_size
        return self.layers * attention + self.mlp_matrices * self.hidden_size * widths

    @property
    def expert_parameters(self) -> int:
        return self.expert_layers * self.experts * self.mlp_matrices * self.hidden_size * self.expert_size

    @property
    def active_share(self) -> float:
        return self.active_experts / self.experts if self.experts else 0.0

    @property
    def head_parameters(self) -> int:
        return self.vocabulary * self.hidden_size

    @property
    def weight_bytes(self) -> float:
        layers = (self.common_parameters + self.expert_parameters) * WEIGHT_BYTES[self.quantization]
        return layers + 2 * self.head_parameters * (1 if self.tied_embeddings else 2)

    def kv_bytes_per_token(self, gpus: int = 1, element_bytes: int = 2) -> int:
        """Over all GPUs. Neither a KV head nor a latent can be split, so further GPUs hold copies."""
        elements = self.latent_size * gpus or 2 * max(self.kv_heads, gpus) * self.head_size
        return self.layers * elements * element_bytes


MODELS = {
    "llama-3.2-1b": ModelShape(16, 2048, 8192, 32, 8, 64, 128_256, 131_072, tied_embeddings=True),
    "llama-3.1-8b": ModelShape(32, 4096, 14_336, 32, 8, 128, 128_256, 131_072),
    "qwen3-8b": ModelShape(36, 4096, 12_288, 32, 8, 128, 151_936, 40_960),
    "qwen3-14b": ModelShape(40, 5120, 17_408, 40, 8, 128, 151_936, 40_960),
    "llama-3.3-70b": ModelShape(80, 8192, 28_672, 64, 8, 128, 128_256, 131_072),
}


def find_model(name: str) -> tuple[str, ModelShape]:
    """`name` is a preset, a config.json, a folder that holds one, or a repository on the hub. Also gives its title."""
    if name.lower() in MODELS:
        return name.lower(), MODELS[name.lower()]
    if os.path.exists(name):  # noqa: PTH110 (Path's own raises for a name too long)
        path = Path(name, "config.json") if Path(name).is_dir() else Path(name)
        title = path.resolve().parent.name if path.name == "config.json" else path.stem
    elif re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not name.endswith(".json"):
        path, title = _download(name), name
    else:
        raise InputError(f"The simulator has no model {name!r}, and no such file exists. {suggest(name, MODELS)}")
    try:
        if path.stat().st_size > _MOST_CONFIG_BYTES:
            raise ValueError("it is too large")
        return title, _from_config(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is not a model's config.json: {printable(str(error), 200)}.") from None


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:
        cause = printable(str(error), 150)
        raise InputError(
            f"Cannot download {name} from the Hugging Face Hub ({cause}). Give the path of its config.json."
        ) from None


def _from_config(outer: dict[str, Any]) -> ModelShape:
    config = outer | (outer.get("text_config") or {})

    def size(*keys: str, default: int | None = None) -> int:
        value = next((config[key] for key in keys if config.get(key)), default)
        if type(value) is not int or not 0 <= value < 2**31:
            raise ValueError(f"it needs a whole number for {keys[0]}")
        return value

    layers, hidden = size("num_hidden_layers", "n_layer"), size("hidden_size", "n_embd")
    heads = size("num_attention_heads", "n_head")
    intermediate = size("intermediate_size", "ffn_dim", "n_inner", default=4 * hidden)
    experts = size("num_local_experts", "n_routed_experts", "num_experts", default=0)
    expert_size = size("moe_intermediate_size", default=intermediate)
    shared = size("shared_expert_intermediate_size", default=size("n_shared_experts", default=0) * expert_size)
    sparse = (layers - size("first_k_dense_replace", default=0)) // size("decoder_sparse_step", default=1)
    head_size, latent, attention = size("head_dim", default=hidden // heads), size("kv_lora_rank", default=0), 0
    if latent:
        rope, plain, value = size("qk_rope_head_dim"), size("qk_nope_head_dim"), size("v_head_dim")
        rank, head_size = size("q_lora_rank", default=0), rope + plain
        attention = rank * (hidden + heads * head_size) or hidden * heads * head_size
        attention += hidden * (latent + rope) + latent * heads * (plain + value) + heads * value * hidden
        latent += rope
    ungated = config.get("model_type") in ("gpt2", "opt", "gpt_neox", "gptj", "phi", "falcon", "starcoder2", "bloom")
    return ModelShape(
        layers=layers,
        hidden_size=hidden,
        intermediate_size=intermediate,
        heads=heads,
        kv_heads=size("num_key_value_heads", default=1 if config.get("multi_query") else heads),
        head_size=head_size,
        vocabulary=size("vocab_size"),
        context_tokens=size("max_position_embeddings", "n_positions"),
        tied_embeddings=bool(config.get("tie_word_embeddings", config.get("model_type") in ("gpt2", "opt"))),
        quantization=_quantization(config.get("quantization_config")),
        mlp_matrices=2 if ungated else 3,
        expert_layers=max(sparse, 0) if experts else 0,
        experts=experts,
        active_experts=min(experts, size("num_experts_per_tok", "experts_per_token")) if experts else 0,
        expert_size=expert_size,
        shared_expert_size=shared,
        latent_size=latent,
        attention_parameters=attention,
    )


def _quantization(stated: object) -> str:
    if not stated:
        return "bf16"
    text = json.dumps(stated).lower()
    if re.search(r'fp4|bits": 4|load_in_4bit": true', text):
        return "int4"
    if re.search(r'fp8|bits": 8|load_in_8bit": true', text):
        return "fp8"
    raise ValueError("its quantization_config is of neither 4 nor 8 bits")
