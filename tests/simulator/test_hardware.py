import json
import math

import numpy as np
import pytest

from replayer.core.errors import InputError
from replayer.core.settings import Replica
from replayer.runners.virtual import play_virtual
from replayer.simulator.engine import Engine, Request
from replayer.simulator.hardware import configure
from replayer.simulator.models import MODELS, find_model
from replayer.simulator.roofline import Efficiency
from tests.simulator.reference import plan_of


@pytest.mark.parametrize(
    ("name", "billions", "kv_bytes"),
    [
        ("llama-3.2-1b", 1.236, 32_768),
        ("llama-3.1-8b", 8.03, 131_072),
        ("qwen3-8b", 8.19, 147_456),
        ("qwen3-14b", 14.77, 163_840),
        ("llama-3.3-70b", 70.55, 327_680),
    ],
)
def test_shapes_add_up_to_the_known_sizes(name, billions, kv_bytes):
    assert MODELS[name].weight_bytes / 2e9 == pytest.approx(billions, rel=1e-3)
    assert MODELS[name].kv_bytes_per_token(1) == kv_bytes


@pytest.mark.parametrize(
    ("gpu", "budget", "seats"), [("l40s", 2048, 256), ("a100", 2048, 256), ("H100", 8192, 1024), ("b200", 16_384, 1024)]
)
def test_defaults_follow_the_gpu(gpu, budget, seats):
    described = configure(Replica(gpu=gpu)).describe()
    assert (described["max_num_batched_tokens"], described["max_num_seqs"]) == (budget, seats)


def test_the_pool_is_what_the_weights_leave_and_caps_the_context():
    roomy, tight = configure(Replica()), configure(Replica(gpu="l4"))
    assert roomy.kv_blocks == pytest.approx((80 - 1 - 14.96 - 2) * 512, rel=1e-3)  # 2 MiB a block
    stated = configure(Replica(gpu_memory_utilization=0.92))
    assert stated.kv_blocks == pytest.approx((80 * 0.92 - 14.96 - 2) * 512, rel=1e-3)
    assert roomy.context_tokens == 131_072
    assert tight.context_tokens == tight.kv_blocks * 16 < 131_072


def test_a_second_gpu_helps_but_less_than_twofold():
    one, two = (configure(Replica(gpus=gpus)).roofline for gpus in (1, 2))
    for tokens in (1, 8192):
        assert 1.2 < one.batch_s(tokens, 1) / two.batch_s(tokens, 1) < 2


@pytest.mark.parametrize(
    ("replica", "way_out"),
    [
        (Replica(model="llama-3.1-8"), "Did you mean 'llama-3.1-8b'"),
        (Replica(gpu="tpu"), "Choose from: l4"),
        (Replica(model="llama-3.3-70b"), "Set gpus to 2"),
        (Replica(gpu_memory_utilization=0.01), "Raise gpu_memory_utilization"),
        (Replica(gpus=3), "one of 1, 2, 4, 8"),
        (Replica(max_model_len=200_000), "takes only 131072"),
        (Replica(max_model_len=161, kv_blocks=10), "holds only 160"),
    ],
)
def test_a_replica_that_cannot_exist_names_the_way_out(replica, way_out):
    with pytest.raises(InputError, match=way_out):
        configure(replica)


def shape(layers, hidden, intermediate, heads, kv_heads, vocabulary, **more):
    keys = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
    sizes = layers, hidden, intermediate, heads, kv_heads, vocabulary
    return dict(zip(keys.split(), sizes, strict=True)) | {"max_position_embeddings": 32_768} | more


MIXTRAL = shape(32, 4096, 14_336, 32, 8, 32_000, num_local_experts=8, num_experts_per_tok=2)
QWEN_MOE = shape(48, 2048, 6144, 32, 4, 151_936, head_dim=128, num_experts=128, num_experts_per_tok=8)
DEEPSEEK = shape(61, 7168, 18_432, 128, 128, 129_280, n_routed_experts=256, n_shared_experts=1, num_experts_per_tok=8)
DEEPSEEK |= {"moe_intermediate_size": 2048, "first_k_dense_replace": 3, "kv_lora_rank": 512, "q_lora_rank": 1536}
DEEPSEEK |= {"qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
MAVERICK = shape(48, 5120, 8192, 40, 8, 202_048, model_type="llama4_text", num_local_experts=128, num_experts_per_tok=1)
MAVERICK |= {"interleave_moe_layer_step": 2, "intermediate_size_mlp": 16_384, "attention_chunk_size": 8192}
GEMMA_4 = shape(30, 2816, 2112, 16, 8, 262_144, model_type="gemma4_text", head_dim=256, global_head_dim=512)
GEMMA_4 |= {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704, "enable_moe_block": True}
GEMMA_4 |= {"num_global_key_value_heads": 2, "attention_k_eq_v": True, "sliding_window": 1024}
GEMMA_4 |= {"layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 5}
NEMOTRON_NANO = shape(52, 2688, 1856, 32, 2, 131_072, model_type="nemotron_h", head_dim=128, n_routed_experts=128)
NEMOTRON_NANO |= {"hybrid_override_pattern": "M" * 23 + "E" * 23 + "*" * 6, "num_experts_per_tok": 6, "n_groups": 8}
NEMOTRON_NANO |= {"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128}
NEMOTRON_NANO |= {"moe_shared_expert_intermediate_size": 3712}
MISTRAL = shape(32, 4096, 14_336, 32, 8, 32_000, sliding_window=4096)


def saved(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return str(tmp_path)


@pytest.mark.parametrize(
    ("config", "billions", "active", "kv_bytes"),  # as their makers state them
    [
        (MIXTRAL, 46.7, 12.9, 131_072),
        ({"text_config": QWEN_MOE | {"moe_intermediate_size": 768}}, 30.5, 3.3, 98_304),
        (DEEPSEEK, 671, 37, 70_272),
        (MAVERICK, 400, 17, 12 * 4096),
        (GEMMA_4, 25.2, 3.8, 5 * 4096),
        (NEMOTRON_NANO, 31.6, 3.6, 6 * 1024),
    ],
)
def test_a_config_gives_the_published_sizes(tmp_path, config, billions, active, kv_bytes):
    model = find_model(saved(tmp_path, config))[1]
    assert model.weight_bytes / 2e9 == pytest.approx(billions, rel=0.005)
    idle = (1 - model.active_share) * model.experts.parameters
    assert (model.weight_bytes / 2 - idle) / 1e9 == pytest.approx(active, rel=0.02)
    assert model.kv_bytes_per_token() == kv_bytes


def test_experts_are_read_as_the_batch_needs_them(tmp_path):
    roofline = configure(Replica(model=saved(tmp_path, MIXTRAL), gpu="b200")).roofline
    assert [roofline.batch_s(n, n) - roofline.overhead_s for n in (1, 64)] == pytest.approx(
        [2 * each / (8e12 * Efficiency().memory) for each in (12.9e9, 46.7e9)], rel=0.04
    )


def test_fp8_lets_a_model_fit_that_did_not(tmp_path):
    with pytest.raises(InputError, match="does not fit on 1 x h100"):
        configure(Replica(model=saved(tmp_path, MIXTRAL)))
    folder = saved(tmp_path, MIXTRAL | {"quantization_config": {"quant_method": "fp8"}})
    blocks = [configure(Replica(model=folder, kv_cache_dtype=kind)).kv_blocks for kind in ("auto", "fp8")]
    assert blocks[1] // 2 == blocks[0]


@pytest.mark.parametrize("config", [[], {}, MIXTRAL | {"hidden_size": "wide"}, MIXTRAL | {"num_hidden_layers": -1}])
def test_a_file_that_is_no_config_is_named(tmp_path, config):
    with pytest.raises(InputError, match="is not a model's config"):
        find_model(saved(tmp_path, config))


@pytest.mark.parametrize(
    ("more", "name"),
    [
        ({"index_topk": 2048}, "`index_topk`"),
        ({"block_configs": [{}]}, "`block_configs`"),
        ({"mamba_d_state": 16}, "`mamba_d_state`"),
        ({"num_kv_shared_layers": 18}, "`num_kv_shared_layers`"),
        ({"attn_type_list": [0, 1]}, "lightning attention"),
        ({"layer_types": ["conv"] * 32}, "`conv`"),
        ({"quantization_config": {"bits": 2}}, "neither 4 nor 8 bits"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(tmp_path, more, name):
    with pytest.raises(InputError, match=f"cannot model .*{name}"):
        find_model(saved(tmp_path, MIXTRAL | more))


@pytest.mark.parametrize(
    ("stated", "formats"),
    [
        ({"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}, ("fp8", "fp8", True)),
        ({"quant_algo": "NVFP4", "exclude_modules": ["model.layers.*.self_attn*"]}, ("bf16", "fp4", False)),
        ({"quant_algo": "NVFP4", "exclude_modules": ["model.layers.0.self_attn*"]}, ("fp4", "fp4", False)),
        ({"quant_algo": "W4A16_AWQ", "kv_cache_quant_algo": None}, ("int4", "int4", False)),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_nvidias_file_beside_the_config_gives_the_formats(tmp_path, stated, formats, encoding):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": stated}), encoding)
    model = find_model(saved(tmp_path, MIXTRAL))[1]
    assert (model.mixers.format, model.experts.format, model.fp8_cache) == formats


@pytest.mark.parametrize(
    ("name", "billions", "gigabytes", "quantization"),  # of their makers' model cards and checkpoints
    [
        ("openai--gpt-oss-120b", 117, 65, "fp4"),
        ("moonshotai--Kimi-K2.5", 1040, 595, "int4"),
        ("nvidia--DeepSeek-V3.1-NVFP4", 671, 413, "fp4"),
        ("Qwen--Qwen3-235B-A22B-FP8", 235, 239, "fp8"),
        ("Qwen--Qwen3.5-397B-A17B", 397, 807, "bf16"),
        ("MiniMaxAI--MiniMax-M2.5", 229, 230, "fp8"),
    ],
)
def test_real_configs(gpu_measurements, name, billions, gigabytes, quantization):
    model = find_model(str(gpu_measurements / "aiconfigurator/model_configs" / f"{name}_config.json"))[1]
    parameters = model.mixers.parameters + model.mlps.parameters + model.experts.parameters + 2 * model.head_parameters
    assert (parameters / 1e9, model.quantization) == (pytest.approx(billions, rel=0.015), quantization)
    assert model.weight_bytes / 1e9 == pytest.approx(gigabytes, rel=0.07)


def test_a_sliding_window_bounds_both_the_cache_and_the_token_gap(tmp_path):
    windowed = configure(Replica(model=saved(tmp_path, MISTRAL), max_num_batched_tokens=10**6))
    full = configure(Replica(model=saved(tmp_path, MISTRAL | {"sliding_window": None}), max_num_batched_tokens=10**6))

    def gap_s(config, prompt):
        row = play_virtual(plan_of([0.0], prompt, 101), config, 60).rows.iloc[0]
        return (row.end_s - row.first_token_s) / 100

    def held(config):
        engine = Engine(config)
        engine.incoming.extend(Request(0, 16_000, 10) for _ in range(200))
        for _ in range(6):
            engine.step()
        return engine.running

    assert gap_s(windowed, 1000) == pytest.approx(gap_s(full, 1000), rel=1e-4)
    assert gap_s(windowed, 30_000) == pytest.approx(gap_s(full, 4046), rel=1e-4)
    assert held(windowed) / held(full) == pytest.approx(16_000 / 4096, rel=0.05)


@pytest.mark.parametrize("config", [GEMMA_4, NEMOTRON_NANO, MISTRAL])
def test_a_hybrid_model_finishes_every_request_in_a_tight_pool_and_gives_its_blocks_back(tmp_path, config):
    roomy, random = configure(Replica(model=saved(tmp_path, config), gpu="b300")), np.random.default_rng(0)
    blocks = 3 * roomy.reserve.blocks(3000) + 300
    engine = Engine(configure(Replica(model=saved(tmp_path, config), gpu="b300", kv_blocks=blocks)))
    requests = [Request(0, *each) for each in random.integers(1, 1500, (60, 2)).tolist()]
    engine.incoming.extend(requests)
    while engine.next_step_s < math.inf:
        engine.step(math.inf)
        assert 0 <= engine.free_blocks <= blocks
    assert engine.free_blocks == blocks and all(each.generated == each.output_tokens for each in requests)
