"""A model's config.json, to its shape. What the simulator cannot model raises NotImplementedError, with its name."""

import re
from collections import Counter
from typing import Any, Literal

from replayer.simulator.shape import Attention, ModelShape, Weights

_Mixer = Literal["full", "windowed", "recurrent"]
_MOST_LAYERS = 10_000
_UNGATED = ("gpt2", "opt", "gpt_neox", "gptj", "phi", "falcon", "starcoder2", "bloom", "nemotron", "nemotron_h")
_LAYER_TYPES: dict[str, _Mixer] = {
    "full_attention": "full",
    **dict.fromkeys(("sliding_attention", "chunked_attention"), "windowed"),
    "linear_attention": "recurrent",
}
_HYBRID_BLOCKS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_FULL_EVERY = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4}  # which their older configs do not state
# Keys that change what a layer stores or computes. A config is refused if it sets one that was not read.
_STRUCTURE = re.compile(
    r"^(mamba_(d_state|num_heads|n_heads)|linear_(attn_config|num_key_heads)|index_topk|sparse_attention_config"
    r"|swa_num_key_value_heads|hybrid_\w+_pattern|block_configs|compress_ratios|num_kv_shared_layers"
    r"|hidden_size_per_layer_input|attn_layer_(period|indices)|cross_attention_layers|attention_other_setting"
    r"|moe_(num_experts|layers_enum)|ffn_config|layers_block_type|is_encoder_decoder)$"
)


class _Config:
    """Remembers which keys were read."""

    def __init__(self, keys: dict[str, Any]) -> None:
        self.keys, self.read = keys | (keys.get("text_config") or {}), set[str]()

    def get(self, *keys: str) -> Any:
        self.read.update(keys)
        return next((self.keys[key] for key in keys if self.keys.get(key)), None)

    def size(self, *keys: str, default: int | None = None) -> int:
        value = self.get(*keys) or default
        if type(value) is not int or not 0 <= value < 2**31:
            raise ValueError(f"it needs a whole number for {keys[0]}")
        return value

    def refuse_unread(self, *to_be_read: str) -> None:
        for key, value in self.keys.items():
            if value and key not in (*self.read, *to_be_read) and _STRUCTURE.match(key):
                raise NotImplementedError(f"layers that `{key}` describes")


def shape_of(keys: dict[str, Any]) -> ModelShape:
    config = _Config(keys)
    kind = config.get("model_type")
    if kind == "nemotron_h":
        layers, mixers, dense_layers, expert_layers = _hybrid_layers(config)
    else:
        config.refuse_unread(*(["linear_num_key_heads"] if config.get("linear_key_head_dim") else []))
        if (layers := config.size("num_hidden_layers", "n_layer")) > _MOST_LAYERS:
            raise ValueError("it has too many layers")
        mixers, expert_layers = _mixers(config, layers), _expert_layers(config, layers)
        dense_layers = layers - (0 if config.get("enable_moe_block") else expert_layers)  # Gemma 4 runs both
    hidden, heads = config.size("hidden_size", "n_embd"), config.size("num_attention_heads", "n_head")
    full, full_parameters = _attention(config, mixers["full"], is_full=True)
    windowed, windowed_parameters = _attention(config, mixers["windowed"], is_full=False)
    recurrent_parameters, state_bytes = _recurrent(config) if mixers["recurrent"] else (0, 0)
    matrices, width = (
        2 if kind in _UNGATED else 3,
        config.size("intermediate_size", "ffn_dim", "n_inner", default=4 * hidden),
    )
    mlps = matrices * hidden * dense_layers * config.size("intermediate_size_mlp", default=width)
    experts, active_share = 0, 0.0
    if expert_layers:
        count, size = _experts(config), config.size("moe_intermediate_size", "expert_intermediate_size", default=width)
        active = config.size("num_experts_per_tok", "experts_per_token", "top_k_experts", "num_experts_per_token")
        shared = config.size("n_shared_experts", "num_shared_experts", default=int(kind == "llama4_text")) * size
        names = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size")
        latent = config.size("moe_latent_size", default=0)  # the experts then work in a narrower space
        mlps += expert_layers * hidden * (matrices * config.size(*names, default=shared) + 2 * latent)
        experts, active_share = expert_layers * count * matrices * (latent or hidden) * size, min(active / count, 1)
    config.refuse_unread()
    is_tied = config.keys.get("tie_word_embeddings", kind in ("gpt2", "opt") or str(kind).startswith("gemma"))
    return ModelShape(
        layers=(layers + 1) // 2 if kind == "nemotron_h" else layers,  # each of its blocks is half a layer
        hidden_size=hidden,
        heads=heads,
        vocabulary=config.size("vocab_size"),
        context_tokens=_context(config),
        tied_embeddings=bool(is_tied),
        mixers=Weights(full_parameters + windowed_parameters + mixers["recurrent"] * recurrent_parameters),
        mlps=Weights(mlps),
        experts=Weights(experts),
        expert_layers=expert_layers,
        active_share=active_share,
        full=full,
        windowed=windowed,
        window_tokens=config.size("sliding_window", "attention_chunk_size") if windowed.layers else 0,
        state_bytes=mixers["recurrent"] * state_bytes,
    )


def _context(config: _Config) -> int:
    return config.size("max_position_embeddings", "n_positions")


def _hybrid_layers(config: _Config) -> tuple[int, Counter[_Mixer], int, int]:
    """Nemotron's blocks are each one mixer or one MLP."""
    listed = config.get("hybrid_override_pattern", "layers_block_type")
    blocks = Counter(_HYBRID_BLOCKS.get(each, each) for each in listed)
    for name in blocks.keys() - set(_HYBRID_BLOCKS.values()):
        raise NotImplementedError(f"blocks of the type `{name}`")
    return (
        blocks.total(),
        Counter({"full": blocks["attention"], "recurrent": blocks["mamba"]}),
        blocks["mlp"],
        blocks["moe"],
    )


def _mixers(config: _Config, layers: int) -> Counter[_Mixer]:
    if listed := config.get("layer_types"):
        for name in set(listed) - _LAYER_TYPES.keys():
            raise NotImplementedError(f"layers of the type `{name}`")
        return Counter(_LAYER_TYPES[name] for name in listed[:layers])
    if 0 in (config.get("attn_type_list") or ()):
        raise NotImplementedError("lightning attention")
    if every := config.size("full_attention_interval", default=0):
        return Counter({"full": layers // every, "recurrent": layers - layers // every})
    full = layers
    if config.get("attention_chunk_size"):  # Llama 4 attends to everything in its layers without RoPE
        flags = config.get("no_rope_layers")
        full = flags.count(0) if flags else layers // config.size("no_rope_layer_interval", default=4)
    elif config.keys.get("use_sliding_window", True) and 0 < config.size("sliding_window", default=0) < _context(
        config
    ):
        every = config.size("sliding_window_pattern", default=_FULL_EVERY.get(config.get("model_type"), 0))
        full = layers // every if every else min(config.size("max_window_layers", default=0), layers)
    return Counter({"full": full, "windowed": layers - full})


def _experts(config: _Config) -> int:
    return config.size("num_local_experts", "n_routed_experts", "num_experts", default=0)


def _expert_layers(config: _Config, layers: int) -> int:
    if not _experts(config):
        return 0
    if isinstance(listed := config.get("moe_layer_freq"), list):
        return sum(map(bool, listed))
    dense = config.size("first_k_dense_replace", "num_dense_layers", default=len(config.get("mlp_only_layers") or ()))
    step = config.size("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_freq", default=1)
    return max(layers - dense, 0) // step


def _attention(config: _Config, layers: int, *, is_full: bool) -> tuple[Attention, int]:
    """Also gives the parameters of all those layers."""
    hidden, heads = config.size("hidden_size", "n_embd"), config.size("num_attention_heads", "n_head")
    size = config.size("head_dim", "attention_head_dim", default=hidden // heads)
    kv_heads = config.size("num_key_value_heads", "num_kv_heads", default=1 if config.get("multi_query") else heads)
    if latent := config.size("kv_lora_rank", default=0):
        rope, plain, value = (config.size(key) for key in ("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"))
        rank, size = config.size("q_lora_rank", default=0), rope + plain
        parameters = rank * (hidden + heads * size) or hidden * heads * size
        parameters += hidden * (latent + rope) + latent * heads * (plain + value) + heads * value * hidden
        return Attention(layers, kv_heads, size, latent + rope), layers * parameters
    if is_full:
        size, kv_heads = (
            config.size("global_head_dim", default=size),
            config.size("num_global_key_value_heads", default=kv_heads),
        )
    projections = (3 if config.get("attn_output_gate") or config.get("model_type") == "qwen3_next" else 2) * heads
    projections += (1 if is_full and config.get("attention_k_eq_v") else 2) * kv_heads
    return Attention(layers, kv_heads, size), layers * projections * size * hidden


def _recurrent(config: _Config) -> tuple[int, int]:
    """The parameters of one Mamba-2 or gated delta layer, and the bytes of its state."""
    hidden = config.size("hidden_size")
    element_bytes = 4 if config.get("mamba_ssm_cache_dtype", "mamba_ssm_dtype") == "float32" else 2
    if config.get("model_type") == "nemotron_h":
        inner, state = config.size("mamba_num_heads") * config.size("mamba_head_dim"), config.size("ssm_state_size")
        keys = config.size("n_groups") * state
    elif config.get("linear_num_key_heads"):
        inner = config.size("linear_num_value_heads") * config.size("linear_value_head_dim")
        state = config.size("linear_key_head_dim")
        keys = config.size("linear_num_key_heads") * state
    else:
        raise NotImplementedError("linear attention other than Qwen's gated delta rule")
    return hidden * (3 * inner + 2 * keys), inner * state * element_bytes
