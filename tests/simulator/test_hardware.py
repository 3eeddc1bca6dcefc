import pytest

from replayer.core.errors import InputError
from replayer.core.settings import Replica
from replayer.simulator.hardware import MODELS, configure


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
    assert roomy.kv_blocks == pytest.approx((80 * 0.92 - 14.96 - 2) * 512, rel=1e-3)  # 2 MiB a block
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
        (Replica(gpu_memory_utilization=0.01), "Raise that share"),
        (Replica(gpus=3), "one of 1, 2, 4, 8"),
        (Replica(max_model_len=200_000), "takes only 131072"),
        (Replica(max_model_len=161, kv_blocks=10), "holds only 160"),
    ],
)
def test_a_replica_that_cannot_exist_names_the_way_out(replica, way_out):
    with pytest.raises(InputError, match=way_out):
        configure(replica)
