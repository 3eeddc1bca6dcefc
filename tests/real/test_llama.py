import json
import re

import httpx
import pandas as pd
import pytest
from prometheus_client.parser import text_string_to_metric_families

import replayer
from tests.helpers import write_trace
from tests.support.servers import TOKENIZER, llama_server

pytestmark = pytest.mark.real


def counter(url, name="tokens_predicted_total"):
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", trust_env=False).text)
    return next(s.value for f in families for s in f.samples if s.name == f"llamacpp:{name}")


@pytest.mark.parametrize("api", ["chat", "completions"])
@pytest.mark.parametrize("tokenizer", [None, TOKENIZER])
def test_a_replay_has_the_planned_lengths_by_the_servers_count(llama, tmp_path, api, tokenizer):
    planned = [(150 * i, 45 + 7 * i, 3 + i % 6, {"stream": i % 5 > 0}) for i in range(24)]
    trace = write_trace(tmp_path / "trace.jsonl", planned)
    result = replayer.run(trace, url=llama, api=api, tokenizer=tokenizer, out=tmp_path / "out")

    rows = pd.read_parquet(tmp_path / "out" / "requests.parquet")
    assert (result.requests.ok, result.simulated) == (24, False)
    assert (result.manifest.server.dialect, result.manifest.server.model) == ("llamacpp", "tiny")
    assert rows["prompt_tokens"].tolist() == [row[1] for row in planned]
    assert rows["completion_tokens"].tolist() == [row[2] for row in planned]
    assert rows.loc[~rows["stream"], "first_token_s"].isna().all()
    # Only the chat template, and by chance a word or two, may come from the cache.
    assert rows["cached_tokens"].max() <= result.manifest.client.template_tokens + 2


def test_the_servers_own_counter_agrees(llama, tmp_path):
    before = counter(llama)
    trace = write_trace(tmp_path / "t.jsonl", [(100 * i, 50, 10) for i in range(10)])
    result = replayer.run(trace, url=llama, check_answers=0, out=tmp_path / "o")  # the check may add requests
    assert 100 <= counter(llama) - before <= 100 + result.manifest.client.trial_requests


def test_rows_past_a_slots_context_follow_the_policy(llama, tmp_path):
    trace = write_trace(tmp_path / "trace.jsonl", [(0, 50, 4), (100, 3000, 4), (200, 50, 4)])
    skipped = replayer.run(trace, url=llama, out=tmp_path / "skip")
    assert (skipped.requests.ok, skipped.manifest.workload.adjusted) == (2, {"skipped_too_long": 1})
    sent = replayer.run(trace, url=llama, too_long="send", out=tmp_path / "send")
    assert [(failure.outcome, failure.count) for failure in sent.failures] == [("http_error", 1)]
    assert "context size" in sent.failures[0].message


@pytest.mark.parametrize(
    "sharing",
    [{"hit_rate": "60%"}, {"hit_rate": "30%"}, {"rate": 0.1, "session": {"turns": 4, "think_time": "50ms"}}],
)
def test_the_server_hits_the_planned_share_of_prefixes(llama, tmp_path, sharing):
    client = {"name": "a", "rate": 2, "arrivals": "constant", "input_tokens": 400, "output_tokens": 4} | sharing
    (tmp_path / "s.yaml").write_text(json.dumps({"duration": "6s", "clients": [client]}))
    result = replayer.run(tmp_path / "s.yaml", url=llama, concurrency=1, out=tmp_path / "out")
    assert result.prefix_hits.observed == pytest.approx(result.prefix_hits.planned, abs=0.03)
    assert result.lengths.ratio.input == pytest.approx(1, abs=0.01)


def test_its_metrics_and_timings_show_that_the_slots_are_the_limit(llama, tmp_path):
    trace = write_trace(tmp_path / "t.jsonl", [(10 * i, 40, 60) for i in range(24)])
    result = replayer.run(trace, url=llama, slo="ttft:p50=50ms", metrics_interval="50ms", out=tmp_path / "out")
    assert result.server.running_max == result.manifest.server.slots == 4 and result.server.waiting_max > 4
    assert [part.name for part in result.split] == ["prefill", "decode", "queue+network"]
    assert result.diagnosis.limit == "admission"
    assert (tmp_path / "out" / "metrics.parquet").exists()


def test_speculation_is_that_of_the_servers_log_and_its_count_of_steps(tmp_path):
    drafts = "--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 2, "--spec-ngram-simple-size-m", 8
    trace = write_trace(tmp_path / "t.jsonl", [(i, 200, 60) for i in range(8)])
    options = {"concurrency": 1, "check_answers": 0, "extra_body": {"temperature": 0}, "text": "code"}
    with llama_server(tmp_path, *drafts) as url:
        result = replayer.run(trace, url=url, out=tmp_path / "out", **options)
        # Each request's prompt takes one step, which also gives its first token.
        steps = counter(url, "n_decode_total") - result.manifest.client.trial_requests - 8
    logged = re.findall(r"(\d+) accepted / +(\d+) generated", (tmp_path / "server.log").read_text())
    accepted, drafted = (sum(map(int, side)) for side in zip(*logged, strict=True))
    assert accepted and result.speculation.acceptance_rate == pytest.approx(accepted / drafted)
    assert result.speculation.tokens_per_step == pytest.approx(8 * 59 / steps)
    assert result.lengths.exact_share.input == result.lengths.exact_share.output == 1
