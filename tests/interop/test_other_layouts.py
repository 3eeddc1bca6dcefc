"""Older layouts, SGLang's, empty answers, and files that hold only a summary."""

import gzip
import json
import math

import pandas as pd
import pytest
from pytest import approx

import replayer
from tests.helpers import command
from tests.interop.test_import import FILES, written

START_S = 1_700_000_000


@pytest.fixture
def imported(tmp_path, monkeypatch):
    monkeypatch.setenv("REPLAYER_NO_CHARTS", "1")

    def imported(*records, name="result.json", **options):
        (tmp_path / name).write_text("".join(json.dumps(record) + "\n" for record in records))
        return replayer.import_result(tmp_path / name, out=tmp_path / f"out{len(list(tmp_path.iterdir()))}", **options)

    return imported


def aiperf_line(start_s, latency_ms=495):
    metrics = {"ttft": 40, "request_latency": latency_ms, "input_sequence_length": 30, "output_sequence_length": 8}
    return {
        "metadata": {"timestamp_ns": START_S * 10**9 + round(start_s * 1e9), "credit_phase": "profiling"},
        "metrics": {name: {"value": value, "unit": "ms"} for name, value in metrics.items()},
    }


@pytest.mark.parametrize(
    ("config", "concurrency"),
    [
        ({"loadgen": {"concurrency": 4}}, 4),
        ({"loadgen": {"concurrency": 4, "request_rate": 8}}, None),
        ({"input": {"fixed_schedule": True}}, None),
        ({}, 1),  # its default
    ],
)
def test_an_older_aiperf_summary_names_the_load(imported, tmp_path, config, concurrency):
    summary = {"input_config": config | {"endpoint": {"model_names": ["m"]}}}
    (tmp_path / "profile_export_aiperf.json").write_text(json.dumps(summary))
    result = imported(*(aiperf_line(i // 4 / 2) for i in range(12)), name="profile_export.jsonl")
    assert (result.concurrency, result.manifest.server.model, result.ttft_ms.p50) == (concurrency, "m", approx(40))
    if concurrency == 4:
        assert result.throughput_rps == approx(12 / 1.495, rel=0.01)


@pytest.mark.parametrize(("folder", "concurrency"), [("aiperf", None), ("aiperf-closed", 3)])
def test_aiperf_records_alone_show_a_closed_loop(imported, folder, concurrency):
    lines = (FILES / folder / "profile_export.jsonl").read_text().splitlines()
    assert imported(*map(json.loads, lines)).concurrency == concurrency


def test_a_steady_rate_is_not_a_closed_loop(imported):
    assert imported(*(aiperf_line(i / 100) for i in range(200))).concurrency is None


def test_guidellm_before_0_4(imported):
    def request(at_s, **more):
        moments = {"start_time": 0, "first_token_time": 0.2, "last_token_time": 0.6, "end_time": 0.6}
        times = {name: START_S + at_s + after_s for name, after_s in moments.items()}
        return times | {"prompt_tokens": 9, "output_tokens": 5, "scheduler_info": {"targeted_start_time": -1}} | more

    benchmark = {
        "args": {"strategy": {"type_": "concurrent", "streams": 2}},
        "worker": {"backend_model": "m"},
        "start_time": START_S,
        "end_time": START_S + 2,
        "request_totals": {"successful": 2, "errored": 1},
        "requests": {"successful": [request(0), request(0.6)], "errored": [request(0, error="x")], "total": None},
    }
    second = imported({"benchmarks": [benchmark]})
    results = [
        {"start_time": START_S + at_s, "end_time": START_S + at_s + 0.6, "first_token_time": 0.2}
        | {"prompt_token_count": 9, "output_token_count": 5}
        for at_s in (0, 0.6)
    ]
    inner = {"mode": "synchronous", "results": results, "errors": [{"message": "x"}]}
    first = imported({"benchmarks": [{"benchmarks": [inner], "args": {"model": "m"}}]})
    for result, concurrency in (first, 1), (second, 2):
        assert (result.requests.ok, result.requests.failed, result.concurrency) == (2, 1, concurrency)
        assert (result.ttft_ms.p50, result.tpot_ms.p50) == approx((200, 100), abs=0.01)
        assert result.manifest.server.model == "m"


DETAILS = {
    "duration": 1.0,
    "completed": 3,
    "request_rate": 4.0,
    "input_lens": [10, 10, 10, 10],
    "output_lens": [3, 0, 3, 0],
    "ttfts": [0.05, 0, 0.07, 0],
    "itls": [[0.01, 0.01], [], [0.01, 0.01], []],
    "errors": ["", "", "", "Too Many Requests"],
}
SGLANG = {"mean_e2e_latency_ms": 80.0, "server_info": {"model_path": "m", "api_key": "secret"}}


@pytest.mark.parametrize(
    ("keys", "peer"),
    [({}, "vllm"), ({"ttfts": [0.05, 0.01, 0.07, 0]}, "vllm"), (SGLANG | {"output_lens": [3, 3, 3, 0]}, "sglang")],
)
def test_an_empty_answer_is_one_failure(imported, keys, peer):
    result = imported(DETAILS | keys)
    assert {(failure.outcome, failure.count) for failure in result.failures} == {("empty", 1), ("rejected", 1)}
    assert (result.requests.ok, result.ttft_ms.mean) == (2, approx(60))
    assert result.manifest.scenario["imported"]["peer"] == peer
    assert "secret" not in repr(result)


def test_a_summary_has_the_figures_that_its_requests_give(imported, tmp_path):
    vllm = {key: value for key, value in written("vllm.json").items() if not isinstance(value, list)}
    guidellm = written("guidellm-closed.json")
    guidellm["benchmarks"][0]["requests"] = {}
    aiperf = written("aiperf-closed/profile_export_aiperf.json")
    earliest = {
        "input_config": {"loadgen": {"concurrency": 3}},
        "records": aiperf | {"ttft": aiperf["time_to_first_token"]},
    }
    del earliest["records"]["time_to_first_token"]
    cases = [
        (vllm, "vllm.json"),
        (guidellm, "guidellm-closed.json"),
        (aiperf, "aiperf-closed"),
        (earliest, "aiperf-closed"),
    ]
    for number, (record, whole) in enumerate(cases):
        run = replayer.import_result(FILES / whole, out=tmp_path / f"run{number}", from_sent=True)
        result = imported(record)
        (point,) = result.curve
        assert (result.kind, result.answer[:12]) == ("summary", "Summary only")
        assert (point.succeeded, point.failed, point.concurrency) == (
            run.requests.ok,
            run.requests.failed,
            run.concurrency,
        )
        for metric in "ttft_ms", "tpot_ms", "e2e_ms":
            assert getattr(point, metric)["p50"] == approx(getattr(run, metric).p50, rel=0.05)


def summary(rate, p99_ms, **more):
    totals = {"duration": 200 / min(rate, 5), "completed": 200, "num_prompts": 200, "total_output_tokens": 4000}
    return totals | {"request_rate": rate, "median_ttft_ms": 50.0, "p99_ttft_ms": p99_ms, "mean_itl_ms": 0.0} | more


@pytest.mark.parametrize(
    ("slo", "more", "verdict"),
    [
        ("ttft:p99=100ms", {}, "pass"),
        ("ttft:p90=100ms", {}, "pass"),
        ("ttft:p90=70ms", {}, "inconclusive"),
        ("ttft:p90=40ms", {}, "fail"),
        ("itl:p99=1s", {}, "inconclusive"),
        ("ttft:p99=100ms", {"num_prompts": 300}, "fail"),
        ("errors=1%", {"num_prompts": None}, "inconclusive"),
    ],
)
def test_a_summary_is_judged_only_as_far_as_it_tells(imported, slo, more, verdict):
    assert imported(summary(2, 90.0, **more), slo=slo).verdict == verdict


def test_closed_loops_of_sglang_make_a_curve(imported):
    result = imported(*(summary(math.inf, 90.0, max_concurrency=users, **SGLANG) for users in (8, 2)))
    assert (result.along, [point.concurrency for point in result.curve]) == ("concurrency", [2, 8])
    assert (result.curve[0].peer, result.curve[0].e2e_ms, result.curve[0].model) == ("sglang", {"mean": 80}, "m")


def test_a_folder_of_rates_makes_a_curve(tmp_path, monkeypatch):
    monkeypatch.delenv("REPLAYER_NO_CHARTS", raising=False)
    for rate, p99_ms in (8, 900.0), (2, 60.0), (4, 90.0):
        (tmp_path / f"{rate}.json.gz").write_bytes(gzip.compress(json.dumps(summary(rate, p99_ms)).encode()))
    done = command("import", tmp_path, "--out", tmp_path / "out", "--slo", "ttft:p99=100ms")
    assert done.returncode == 0, done.stderr
    assert "2 of 3 loads met the SLO. Of those, the highest throughput was 4 requests/s" in done.stdout
    curve = pd.read_csv(tmp_path / "out/curve.csv")[["rate_rps", "throughput_rps", "ttft_p99_ms", "verdict"]]
    assert curve.to_numpy().tolist() == [[2, 2, 60, "pass"], [4, 4, 90, "pass"], [8, 5, 900, "fail"]]
    assert "<svg" in (tmp_path / "out/report.html").read_text()
