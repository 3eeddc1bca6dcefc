"""make_bert_gguf.py MODEL OUT: a BERT sentence encoder or cross-encoder, for llama-server."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

EMBEDDINGS = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
}
LAYER = {
    "attention.self.query": "attn_q",
    "attention.self.key": "attn_k",
    "attention.self.value": "attn_v",
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
}
SCORING_HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}


def add_tokenizer(out, tokenizer):
    ids = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    pieces = sorted(ids, key=ids.get)

    def spelling(piece):
        """WordPiece marks the pieces that continue a word, and llama.cpp those that start one."""
        if piece in special:
            return piece
        return piece[2:] if piece.startswith("##") else "\N{LOWER ONE EIGHTH BLOCK}" + piece

    out.add_tokenizer_model("bert")
    out.add_token_list([spelling(piece) for piece in pieces])
    out.add_token_types([gguf.TokenType.CONTROL if piece in special else gguf.TokenType.NORMAL for piece in pieces])
    out.add_bos_token_id(ids["[CLS]"])
    out.add_eos_token_id(ids["[SEP]"])
    out.add_sep_token_id(ids["[SEP]"])
    out.add_unk_token_id(ids["[UNK]"])
    out.add_pad_token_id(ids["[PAD]"])
    # A pair is [CLS] query [SEP] document [SEP]. With both flags, llama.cpp would put two marks between the texts.
    out.add_add_eos_token(True)
    out.add_add_sep_token(False)


def add_weights(out, weights, layers, scores):
    names = EMBEDDINGS | (SCORING_HEAD if scores else {})
    names |= {f"encoder.layer.{n}.{old}": f"blk.{n}.{new}" for n in range(layers) for old, new in LAYER.items()}
    for source, tensor in weights.items():
        module, _, kind = source.removeprefix("bert.").rpartition(".")
        if module in names:
            out.add_tensor(f"{names[module]}.{kind}", tensor.astype(np.float32))


def main(model, path):
    config, tokenizer = (
        json.loads(Path(hf_hub_download(model, name)).read_text()) for name in ("config.json", "tokenizer.json")
    )
    scores = config["architectures"] == ["BertForSequenceClassification"]
    out = gguf.GGUFWriter(path, "bert")
    out.add_block_count(config["num_hidden_layers"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_layer_norm_eps(config["layer_norm_eps"])
    out.add_token_type_count(config["type_vocab_size"])
    out.add_causal_attention(False)
    out.add_pooling_type(gguf.PoolingType.RANK if scores else gguf.PoolingType.MEAN)
    add_tokenizer(out, tokenizer)
    add_weights(out, load_file(hf_hub_download(model, "model.safetensors")), config["num_hidden_layers"], scores)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
