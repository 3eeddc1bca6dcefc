"""make_gguf.py OUT [LAYERS]: the first layers of SmolLM2-135M-Instruct, or all 30, for llama-server.

With two, its text is nonsense, but the server is real, and fast enough on one core to have a knee within reach.
"""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def document(name):
    return json.loads(Path(hf_hub_download(MODEL, name)).read_text())


def add_tokenizer(out, config):
    tokenizer = document("tokenizer.json")
    ids = tokenizer["model"]["vocab"]
    special = {token["id"] for token in tokenizer["added_tokens"]}
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(sorted(ids, key=ids.get))
    out.add_token_types([gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL for i in range(len(ids))])
    out.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]])
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])
    out.add_add_bos_token(False)
    out.add_chat_template(document("tokenizer_config.json")["chat_template"])


def add_weights(out, config, layers):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    rotary_heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    q8 = gguf.GGMLQuantizationType.Q8_0
    for source, tensor in load_file(hf_hub_download(MODEL, "model.safetensors")).items():
        if (name := names.get_name(source, try_suffixes=(".weight",))) is None:
            continue
        weight = tensor.astype(np.float32)
        if heads := rotary_heads.get(source.split(".")[-2]):  # llama.cpp interleaves each head's two rotary halves
            weight = weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        if weight.ndim == 1:
            out.add_tensor(name, weight)
        else:
            out.add_tensor(name, gguf.quantize(weight, q8), raw_dtype=q8)


def main(path, layers=2):
    config, out = document("config.json"), gguf.GGUFWriter(path, "llama")
    out.add_block_count(layers)
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_rope_freq_base(config["rope_theta"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    add_tokenizer(out, config)
    add_weights(out, config, layers)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
