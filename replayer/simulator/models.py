"""Find a model: a preset, or its files on disk or on the hub."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from replayer.core.errors import InputError, suggest
from replayer.core.text import printable
from replayer.simulator.model_config import shape_of
from replayer.simulator.quantization import with_formats
from replayer.simulator.shape import ModelShape

_CONFIG, _MODELOPT = "config.json", "hf_quant_config.json"
_MOST_CONFIG_BYTES = 20_000_000  # a list of quantized layers names every expert
_KEYS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "vocab_size", "max_position_embeddings", "tie_word_embeddings"),
)
_PRESETS = {
    "llama-3.2-1b": (16, 2048, 8192, 32, 8, 64, 128_256, 131_072, True),
    "llama-3.1-8b": (32, 4096, 14_336, 32, 8, 128, 128_256, 131_072, False),
    "qwen3-8b": (36, 4096, 12_288, 32, 8, 128, 151_936, 40_960, False),
    "qwen3-14b": (40, 5120, 17_408, 40, 8, 128, 151_936, 40_960, False),
    "llama-3.3-70b": (80, 8192, 28_672, 64, 8, 128, 128_256, 131_072, False),
}
MODELS = {name: shape_of(dict(zip(_KEYS, sizes, strict=True))) for name, sizes in _PRESETS.items()}


def find_model(name: str) -> tuple[str, ModelShape]:
    """`name` is a preset, a config.json, a folder that holds one, or a repository on the hub. Also gives its title."""
    if name.lower() in MODELS:
        return name.lower(), MODELS[name.lower()]
    if os.path.exists(name):  # noqa: PTH110 (Path's own raises for a name too long)
        path = Path(name, _CONFIG) if Path(name).is_dir() else Path(name)
        title = path.resolve().parent.name if path.name == _CONFIG else path.stem
    elif re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not name.endswith(".json"):
        path, title = _download(name), name
    else:
        raise InputError(f"The simulator has no model {name!r}, and no such file exists. {suggest(name, MODELS)}")
    beside = path.with_name(path.name.removesuffix(_CONFIG) + _MODELOPT)
    try:
        config = _read(path)
        stated = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
        return title, with_formats(shape_of(config), stated, _read(beside) if beside.is_file() else None)
    except NotImplementedError as error:
        raise InputError(
            f"The simulator cannot model {title}, which has {printable(str(error), 200)}. "
            "Measure it on a server, and use the replica.yaml that `replayer capacity` fits."
        ) from None
    except (OSError, ValueError, TypeError, AttributeError, RecursionError, ZeroDivisionError) as error:
        raise InputError(f"{path} is not a model's config.json: {printable(str(error), 200)}.") from None


def _read(path: Path) -> Any:
    if path.stat().st_size > _MOST_CONFIG_BYTES:
        raise ValueError("it is too large")
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path.name} is not JSON ({error})") from None


def _download(name: str) -> Path:
    """NVIDIA's file comes to lie beside the config, where a repository has it."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        path = Path(hf_hub_download(name, _CONFIG))
        with suppress(EntryNotFoundError):
            hf_hub_download(name, _MODELOPT)
    except Exception as error:
        cause = printable(str(error), 150)
        raise InputError(
            f"Cannot download {name} from the Hugging Face Hub ({cause}). Give the path of its config.json."
        ) from None
    return path
