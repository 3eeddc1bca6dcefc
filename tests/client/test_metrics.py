import itertools

import pandas as pd
import pytest

import replayer
from replayer.client.gauges import Gauges, parse_page
from tests.helpers import write_trace
from tests.scripted import Scripted, answer

PAGES = {
    "two engines, with an old name beside the new": """
# TYPE vllm:num_requests_waiting gauge
vllm:num_requests_waiting{engine="0",model_name="a b{"} 1.0
vllm:num_requests_waiting{engine="1",model_name="a b{"} 2.0
vllm:num_requests_waiting_by_reason{reason="x"} 50
vllm:num_requests_running{engine="0"} 7 1700000000000
vllm:num_requests_running{engine="1" 99
vllm:kv_cache_usage_perc{engine="0"} 0.25
vllm:kv_cache_usage_perc{engine="1"} 0.5
vllm:gpu_cache_usage_perc{engine="0"} 0.9""",
    "old vLLM": "vllm:num_requests_waiting 3\r\nvllm:num_requests_running 7\r\nvllm:gpu_cache_usage_perc 0.5\r\n",
    "SGLang's ranks": """sglang_num_queue_reqs{tp_rank="0"} 3
sglang_num_queue_reqs{tp_rank="1"} 3
sglang:num_running_reqs{dp_rank="0"} 3
sglang:num_running_reqs{dp_rank="1"} 4
sglang:token_usage 0.5""",
    "SGLang's total beside each priority": """sglang:num_queue_reqs{priority="",tp_rank="0"} 3
sglang:num_queue_reqs{priority="1",tp_rank="0"} 2
sglang:num_queue_reqs{priority="None",tp_rank="0"} 1
sglang:num_running_reqs{dp_rank="0",priority="",tp_rank="0"} 3
sglang:num_running_reqs{dp_rank="0",priority="-5",tp_rank="0"} 3
sglang:num_running_reqs{dp_rank="1",priority="1",tp_rank="1"} 4
sglang:num_running_reqs{dp_rank="1",priority="",tp_rank="1"} 4
sglang:token_usage{priority=""} 0.5""",
    "TGI": "tgi_queue_size 3\ntgi_batch_current_size 7\n"
    "tgi_batch_current_max_tokens 50\ntgi_batch_max_total_tokens 100",
}


@pytest.mark.parametrize("name", PAGES)
def test_every_server_gives_the_same_quantities(name):
    assert Gauges().read({0: parse_page(PAGES[name])}) == {"waiting": 3, "running": 7, "kv_usage": 0.5, "restarts": 0}


def test_sglangs_counters_are_added_over_priorities():
    gauges, page = (
        Gauges(),
        'sglang:generation_tokens_total{priority=""} %d\nsglang:generation_tokens_total{priority="1"} %d',
    )
    assert [gauges.read({0: parse_page(page % counts)})["output_tokens"] for counts in ((5, 9), (15, 29))] == [0, 30]


@pytest.mark.parametrize(
    "user", ['GPU_I_ID="%d",pod="p%d",namespace="n"', 'pod_name="p%d",vgpu="%d"', 'hpc_job="%d",team="t%d"']
)
def test_a_gpu_counts_once_however_many_use_it(user):
    devices = [(f'gpu="0",UUID="GPU-a",{user % (n, n)}', 300, 90) for n in range(3)] + [
        ('gpu="1",UUID="GPU-b"', 80, 10)
    ]
    page = "".join(f"DCGM_FI_DEV_POWER_USAGE{{{labels}}} {watts}\n" for labels, watts, _ in devices)
    assert Gauges().read({0: parse_page(page)})["gpu_power_w"] == 380
    if "GPU_I_ID" not in user:
        page = "".join(f"DCGM_FI_DEV_GPU_UTIL{{{labels}}} {busy}\n" for labels, _, busy in devices)
        assert Gauges().read({0: parse_page(page)})["gpu_busy_percent"] == 50


def test_a_counter_keeps_rising_when_one_engine_restarts():
    gauges, page = Gauges(), 'vllm:num_preemptions_total{engine="0"} %d\nvllm:num_preemptions_total{engine="1"} %d'
    read = [gauges.read({0: parse_page(page % counts)}) for counts in ((100, 50), (104, 51), (2, 60), (3, 60))]
    assert [(each["preemptions"], each["restarts"]) for each in read] == [(0, 0), (5, 0), (16, 1), (17, 1)]


def test_metrics_are_stored_on_the_requests_clock_and_the_key_stays_home(tmp_path, monkeypatch):
    monkeypatch.setenv("REPLAYER_API_KEY", "sk-only-for-the-server")
    counts, power = itertools.count(), 'DCGM_FI_DEV_POWER_USAGE{gpu="%d",GPU_I_ID="%d"} 300\n'

    def page(call):
        if next(counts) == 4:
            return call.respond(500, b"busy")
        return call.respond(200, b"vllm:num_requests_running %d" % len(server.load))

    server = Scripted(answer, {"/metrics": page})
    exporter = Scripted(routes={"/metrics": (power % (0, 1) + power % (0, 2) + power % (1, 1)).encode()})
    silent = Scripted()
    trace = write_trace(tmp_path / "t.jsonl", [(100 * i, 20, 2) for i in range(20)])
    try:
        result = replayer.run(
            trace, url=server.url, dcgm_url=[exporter.url] * 2, metrics_interval="100ms", out=tmp_path / "o"
        )
        with pytest.raises(replayer.InputError, match=r"--dcgm-url: .* gives no metric"):
            replayer.run(trace, url=server.url, dcgm_url=silent.url, out=tmp_path / "p")
    finally:
        server.stop()
        exporter.stop()
        silent.stop()
    metrics = pd.read_parquet(tmp_path / "o" / "metrics.parquet").dropna()
    sent_s = pd.read_parquet(tmp_path / "o" / "requests.parquet")["sent_s"]
    assert len(metrics) > 4 and (metrics["running"] - sent_s.searchsorted(metrics["time_s"])).abs().median() <= 1
    assert result.server.gpu_power_w == 600 and result.server.waiting_mean is None
    assert not any("authorization" in call.headers for call in exporter.calls)
    assert replayer.report(tmp_path / "o").server == result.server
