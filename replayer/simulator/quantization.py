"""The formats of a checkpoint's weights, from its `quantization_config` and NVIDIA's hf_quant_config.json."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from statistics import mode
from typing import Any

from replayer.simulator.shape import ModelShape, Weights

# How checkpoints name the modules of each part, and not its norms, gates and routers.
_MODULES = {
    "mixers": r"(self_attn|linear_attn)(\W*$|\.(q|q_b|qkv|o|in|out)_proj)|mixer\.(in|q)_proj",
    "mlps": r"shared_expert(?!_gate)|(mlp|feed_forward)(\*$|\W+(gate\|)?(up|down))|mixer\.up_proj",
    "experts": r"(?<!shared_)experts",
}


def with_formats(shape: ModelShape, stated: object, modelopt: object) -> ModelShape:
    if isinstance(modelopt, dict):
        stated = (stated if isinstance(stated, dict) else {}) | (modelopt.get("quantization") or {})
    if not stated:
        return shape
    if not isinstance(stated, dict):
        raise ValueError("its quantization_config has no keys")
    stated = stated | (stated.get("quantization") or {})
    cache = json.dumps([stated.get("kv_cache_quant_algo"), stated.get("kv_cache_scheme")]).lower()
    parts = {part: Weights(getattr(shape, part).parameters, _format(stated, part, shape.layers)) for part in _MODULES}
    return replace(shape, **parts, fp8_cache=bool(re.search(r'fp8|bits": 8', cache)))  # type: ignore[arg-type]


def _format(stated: dict[str, Any], part: str, layers: int) -> str:
    """That of most of the part's layers."""
    if listed := stated.get("quantized_layers"):
        own = {name: each for name, each in listed.items() if re.search(_MODULES[part], name)}
        return mode(map(_named, own.values())) if _covers(own, layers // 8) else "bf16"
    keys = "ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers"
    left_out = [name for key in keys for name in stated.get(key) or () if re.search(_MODULES[part], name)]
    if _covers((name for name in left_out if not re.search("vis(ion|ual)|audio|mtp", name)), layers // 2):
        return "bf16"
    if stated.get("quant_algo") == "MIXED_PRECISION":
        raise NotImplementedError("mixed precision with no list of quantized_layers")
    groups = [group.get("weights") for group in (stated.get("config_groups") or {}).values()]
    return _named(stated.get("quant_algo") or groups or {k: v for k, v in stated.items() if "kv_cache" not in k})


def _covers(names: Iterable[str], layers: int) -> bool:
    """Whether a pattern names every layer, or more than that many are named."""
    numbers = {found[1] if (found := re.search(r"layers\\?\.(\d+)", name)) else None for name in names}
    return None in numbers or len(numbers) > layers


def _named(description: object) -> str:
    text = json.dumps(description).lower()
    is_four_bits = re.search(r'int4|w4a|bits": 4|load_in_4bit": true', text)
    if not re.search("w4a16|bitsandbytes", text) and ("fp4" in text or (is_four_bits and '"type": "float"' in text)):
        return "fp4"
    if is_four_bits:
        return "int4"  # which is multiplied in BF16
    if re.search(r'fp8|int8|w8a|bits": 8|load_in_8bit": true', text):
        return "fp8"
    raise NotImplementedError("a quantization of neither 4 nor 8 bits")
