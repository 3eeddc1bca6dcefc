"""vLLM's own server and scheduler, with a timed device in place of the GPU."""

import json
import os

import httpx
import pandas as pd
import pytest
from prometheus_client.parser import text_string_to_metric_families

import replayer
from tests.helpers import command, write_trace
from tests.support.servers import TIMED_VLLM, timed_vllm_server
from tests.support.timed_vllm import CASES

pytestmark = pytest.mark.real

CASE = CASES["prefill"]
TRUE_RPS = 2.042  # from vLLM's engine on a virtual clock: python -m benchmarks.timed_vllm truth prefill


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    if not TIMED_VLLM.is_dir() and not os.environ.get("CI"):
        pytest.skip("set REPLAYER_TIMED_VLLM to the folder of the timed device")
    with timed_vllm_server(tmp_path_factory.mktemp("vllm"), *CASE.flags) as url:
        yield url


def totals(url):
    found = {}
    for family in text_string_to_metric_families(httpx.get(f"{url}/metrics", trust_env=False).text):
        for sample in family.samples:
            name = sample.name.removeprefix("vllm:")
            found[name] = found.get(name, 0) + sample.value
    return found


def counted_run(workload, url, out, **options):
    """Its result, its rows, and how far each of vLLM's counters rose."""

    class Counting(replayer.Listener):
        def note(self, text):  # the notes come after the trial requests, and before the load
            self.before = totals(url)

    # The timed device's text looks broken, so the check of answers would add requests after the load.
    result = replayer.run(workload, url=url, out=out, listener=(listener := Counting()), check_answers=0, **options)
    rise = {name: value - listener.before.get(name, 0) for name, value in totals(url).items()}
    return result, pd.read_parquet(out / "requests.parquet"), rise


def test_our_counts_and_latencies_are_vllms_own(url, tmp_path):
    planned = [(120 * i, 200 + 37 * i % 900, 20 + i % 30) for i in range(80)]
    result, rows, rise = counted_run(write_trace(tmp_path / "t.jsonl", planned), url, tmp_path / "out")

    def mean_ms(name):
        return 1000 * rise[f"{name}_seconds_sum"] / rise[f"{name}_seconds_count"]

    assert result.requests.ok == rise["request_success_total"] == 80
    assert rows["prompt_tokens"].tolist() == [row[1] for row in planned]
    assert rows["prompt_tokens"].sum() == rise["prompt_tokens_total"]
    assert rows["completion_tokens"].sum() == rise["generation_tokens_total"] == sum(row[2] for row in planned)
    # vLLM's clock starts after its HTTP server has read the request.
    assert 0 < result.ttft_ms.mean - mean_ms("time_to_first_token") < 0.3 * result.ttft_ms.mean
    assert result.e2e_ms.mean == pytest.approx(mean_ms("e2e_request_latency"), rel=0.05)
    assert result.tpot_ms.mean == pytest.approx(mean_ms("request_time_per_output_token"), rel=0.05)
    assert result.server.prefill_mean_ms == pytest.approx(mean_ms("request_prefill_time"), rel=0.05)


def test_responses_and_messages_measure_what_chat_does(url, tmp_path):
    # Far enough apart that none waits for another, so each has the same TTFT in every API.
    planned = [(400 * i, 600 + 53 * i, 8 + i % 5, {"stream": i % 8 > 0}) for i in range(16)]
    trace, ttft_s = write_trace(tmp_path / "t.jsonl", planned), {}
    for api in "chat", "responses", "messages":
        result, rows, rise = counted_run(trace, url, tmp_path / api, api=api)
        counts = rows[["prompt_tokens", "completion_tokens"]]
        assert rows["prompt_tokens"].tolist() == [row[1] for row in planned], api
        # Messages has only min_tokens, which needs a sampler. The timed device has none, so a few answers end early.
        missing = rows["output_tokens"] - rows["completion_tokens"]
        assert missing.min() == 0 and (missing > 0).sum() <= (5 if api == "messages" else 0), api
        assert counts.sum().tolist() == [rise["prompt_tokens_total"], rise["generation_tokens_total"]], api
        assert result.e2e_ms.mean == pytest.approx(1000 * rise["e2e_request_latency_seconds_sum"] / 16, rel=0.1), api
        ttft_s[api] = rows["first_token_s"] - rows["sent_s"]
    for api in "responses", "messages":
        assert (ttft_s[api] / ttft_s["chat"]).median() == pytest.approx(1, abs=0.1), api


@pytest.mark.parametrize("api", ["responses", "messages"])
def test_a_sessions_cached_tokens_are_vllms_own(url, tmp_path, api):
    client = {"name": "a", "rate": 0.5, "arrivals": "constant", "input_tokens": 400, "output_tokens": 4}
    client["session"] = {"turns": 3, "think_time": "50ms"}
    (tmp_path / "s.yaml").write_text(json.dumps({"duration": "2s", "clients": [client]}))
    _, rows, rise = counted_run(tmp_path / "s.yaml", url, tmp_path / "out", api=api)
    assert rows["prompt_tokens"].tolist() == pytest.approx(rows["input_tokens"].tolist(), abs=2)
    assert rows["prompt_tokens"].sum() == rise["prompt_tokens_total"]
    assert rows["cached_tokens"].sum() == rise["prefix_cache_hits_total"] > 800


def test_a_short_search_finds_the_true_capacity(url, tmp_path):
    slos = "--slo", f"ttft:p99={CASE.ttft_ms}ms", "--slo", f"tpot:p99={CASE.tpot_ms}ms"
    words = "capacity", CASE.trace(tmp_path), "--url", url, *slos, "--budget", "2m", "--out", tmp_path / "out", "--json"
    result = json.loads(command(*words).stdout)
    assert result["capacity_rps"] == pytest.approx(TRUE_RPS, rel=0.12) and result["server_time_s"] < 120
    assert (result["binding_slo"], result["diagnosis"]["limit"]) == ("ttft:p99=2500ms", "prefill")
    twin = replayer.capacity(
        CASE.trace(tmp_path),
        virtual=True,
        simulator=tmp_path / "out/replica.yaml",
        slo=result["slo"],
        out=tmp_path / "v",
    )
    assert twin.capacity_rps == pytest.approx(TRUE_RPS, rel=0.12)
