import json

import pytest

from replayer.core.errors import InputError
from replayer.core.settings import Replica
from replayer.simulator.hardware import configure
from replayer.simulator.models import MODELS, find_model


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


def saved(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return str(tmp_path)


@pytest.mark.parametrize(
    ("config", "billions", "active", "kv_bytes"),  # as their makers state them
    [
        (MIXTRAL, 46.7, 12.9, 131_072),
        ({"text_config": QWEN_MOE | {"moe_intermediate_size": 768}}, 30.5, 3.3, 98_304),
        (DEEPSEEK, 671, 37, 70_272),
    ],
)
def test_a_config_gives_the_published_sizes(tmp_path, config, billions, active, kv_bytes):
    model = find_model(saved(tmp_path, config))[1]
    assert model.weight_bytes / 2e9 == pytest.approx(billions, rel=0.005)
    idle = (1 - model.active_share) * model.expert_parameters
    assert (model.weight_bytes / 2 - idle) / 1e9 == pytest.approx(active, rel=0.02)
    assert model.kv_bytes_per_token() == kv_bytes


def test_experts_are_read_as_the_batch_needs_them(tmp_path):
    roofline = configure(Replica(model=saved(tmp_path, MIXTRAL), gpu="b200")).roofline
    assert [roofline.batch_s(n, n) - roofline.overhead_s for n in (1, 64)] == pytest.approx(
        [2 * 12.9e9 / 6.4e12, 2 * 46.7e9 / 6.4e12], rel=0.02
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
