import json

import numpy as np
import pandas as pd
import pytest

import replayer
from tests.helpers import command, write_trace

# One seat and equal requests at equal gaps: nobody waits until arrivals outrun the one service time.
ONE_SEAT = """
duration: 1m
clients: [{name: a, rate: 2, arrivals: constant, input_tokens: 100, output_tokens: 10}]
simulator: {max_num_seqs: 1}
"""


@pytest.fixture
def one_seat(tmp_path):
    (tmp_path / "seat.yaml").write_text(ONE_SEAT)
    return tmp_path / "seat.yaml"


def test_capacity_knee_and_saturation_are_the_service_rate(one_seat, tmp_path):
    alone = replayer.run(one_seat, virtual=True, out=tmp_path / "alone")
    service_rps = 1000 / (alone.e2e_ms.p50 - alone.manifest.server.simulator["front_end_ms"])

    done = command("capacity", one_seat, "--virtual", "--out", tmp_path / "out", "--json")
    result = json.loads(done.stdout)
    assert done.returncode == 0 and "ttft:p99=800ms, e2e:p99=12s (the default" in done.stderr
    low, high = result["simulation_interval"]
    assert 0.95 * service_rps < low <= result["capacity_rps"] <= 1.01 * service_rps and high >= service_rps
    low = result["capacity_rps"]
    assert (result["knee_rps"], result["saturation_rps"]) == pytest.approx((service_rps, service_rps), rel=0.04)
    stable, risk, unstable = (result["zones"][zone] for zone in ("stable", "risk", "unstable"))
    assert stable == [0, risk[0]] and risk[1] == unstable[0]
    assert result["watermark_rps"] == pytest.approx(min(low, result["knee_rps"]) / 1.2)
    assert result["tokens_per_s"]["capacity"] == pytest.approx({"input": 100 * low, "output": 10 * low})
    assert (result["capacity_times"], result["binding_slo"]) == (pytest.approx(low / 2), "ttft:p99=800ms")
    assert all(point["goodput_rps"] <= point["throughput_rps"] for point in result["curve"] + result["estimated_curve"])
    assert len(list((tmp_path / "out").glob("steps/*/requests.parquet"))) == len(result["steps"])
    assert len(pd.read_csv(tmp_path / "out" / "curve.csv")) == len(result["curve"])

    assert json.loads(command("report", tmp_path / "out", "--json").stdout) == result
    other = replayer.report(tmp_path / "out", slo="e2e:p99=2s")
    assert not other.confirmed and other.capacity_rps == pytest.approx(service_rps, rel=0.05)


@pytest.mark.parametrize(
    ("flags", "code", "finding"),
    [
        (["--max-rate", 5], 0, "nothing_failed"),
        (["--slo", "ttft:p99=5ms"], 1, "everything_failed"),
        (["--slo", "itl:p99=1s", "--timeout", "1ms"], 1, "everything_failed"),
    ],
)
def test_no_knee_is_invented(one_seat, tmp_path, flags, code, finding):
    done = command("capacity", one_seat, "--virtual", *flags, "--out", tmp_path / "out", "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["finding"]) == (code, finding)
    assert [result[f"{name}_rps"] for name in ("capacity", "knee", "saturation", "watermark")] == [None] * 4


@pytest.mark.slow
def test_a_traces_capacity_passes_and_the_top_of_its_interval_fails(public_traces, tmp_path):
    trace = public_traces / "azure-2023" / "AzureLLMInferenceTrace_conv.csv"
    options = {"virtual": True, "window": "10m..25m", "slo": ["ttft:p99=800ms", "e2e:p99=12s"]}
    found = replayer.capacity(trace, out=tmp_path / "search", **options)
    low, high = found.simulation_interval
    assert found.sustained_rps > low == found.capacity_rps
    assert high < 1.05 * low
    assert replayer.run(trace, rate=low * 0.995, out=tmp_path / "low", **options).verdict == "pass"
    assert replayer.run(trace, rate=high * 1.005, out=tmp_path / "high", **options).verdict == "fail"


def test_a_search_runs_over_http(tmp_path):
    (tmp_path / "seat.yaml").write_text(ONE_SEAT + "search: {step_requests: 12, step_duration: 1s}")
    result = replayer.capacity(
        tmp_path / "seat.yaml", slo="e2e:p50=20s", rate=4, max_rate=8, budget="1m", out=tmp_path / "out"
    )
    assert result.steps[-1].rate_rps == 8
    assert not any(step.requests.failed for step in result.steps)
    assert (result.finding, result.simulated) == ("nothing_failed", True)


def test_an_interrupted_search_resumes_where_it_stopped(one_seat, tmp_path):
    class Impatient(replayer.Listener):
        def step_begins(self, number, role, level):
            if number == 3:
                raise KeyboardInterrupt

    options = {"virtual": True, "effort": "quick"}
    whole = replayer.capacity(one_seat, out=tmp_path / "whole", **options)
    cut = replayer.capacity(one_seat, out=tmp_path / "cut", listener=Impatient(), **options)
    assert (cut.partial, len(cut.steps), cut.capacity_rps) == (True, 2, whole.capacity_rps)
    with pytest.raises(replayer.InputError, match="another SLO"):
        replayer.capacity(one_seat, out=tmp_path / "cut", resume=True, slo="ttft:p99=1s", **options)
    resumed = replayer.capacity(one_seat, out=tmp_path / "cut", resume=True, **options)
    assert (resumed.partial, resumed.steps, resumed.answer) == (False, whole.steps, whole.answer)


def test_an_slo_that_an_idle_server_misses_gives_the_bound_and_the_length_that_would_work(tmp_path):
    lengths = [20_000 if i % 20 == 7 else 500 + 10 * i for i in range(400)]
    trace = write_trace(tmp_path / "t.jsonl", [(10_000 * i, length, 2) for i, length in enumerate(lengths)])
    options = {"virtual": True, "slo": "ttft:p99=400ms"}
    result, idle = (
        replayer.capacity(trace, out=tmp_path / "a", **options),
        replayer.run(trace, out=tmp_path / "b", **options),
    )
    assert (result.finding, result.diagnosis.limit, idle.diagnosis.limit) == (
        "everything_failed",
        *["long_prompts"] * 2,
    )
    assert (result.idle_miss.idle_ms, result.idle_miss.prompt_tokens) == (
        pytest.approx(idle.ttft_ms.p99, rel=1e-3),
        4490,
    )
    assert "even on an idle server" in result.answer and "4,490 tokens" in result.answer


def test_a_capacity_far_below_the_traces_own_rate_is_found(tmp_path):
    # Bursts of 20 at 1,000 a second, for one seat. The last of each waits for 19, less the time that they took to come.
    rows = [(1000 * (i // 20) + i % 20, 100, 10) for i in range(2000)]
    options = {"virtual": True, "simulator": {"max_num_seqs": 1}}
    alone = replayer.run(trace := write_trace(tmp_path / "t.jsonl", rows), rate=0.01, out=tmp_path / "alone", **options)
    front_end_ms = alone.manifest.server.simulator["front_end_ms"]
    service_s, spare_s = (alone.e2e_ms.p50 - front_end_ms) / 1000, 0.2 - alone.ttft_ms.p50 / 1000
    found = replayer.capacity(trace, slo="ttft:p99=200ms", out=tmp_path / "out", **options)
    assert found.capacity_times == pytest.approx(0.001 / (service_s - spare_s / 19), rel=0.02)


@pytest.mark.parametrize(
    ("late_ms", "message"),
    [
        (4 * 365 * 86_400_000, r"line 501.* is 4\.0 years after"),
        (5 * 3_600_000, r"number 501 by time, comes 4\.99 h after"),
    ],
)
def test_a_row_that_is_far_too_late_is_named(tmp_path, late_ms, message):
    rows = [(100 * i, 100, 10) for i in range(500)] + [(late_ms, 100, 10)]
    with pytest.raises(replayer.InputError, match=message):
        replayer.capacity(write_trace(tmp_path / "t.jsonl", rows), virtual=True, out=tmp_path / "out")


def test_an_slo_that_nothing_measures_gives_no_capacity(tmp_path):
    trace = write_trace(tmp_path / "t.jsonl", [(100 * i, 100, 10, {"stream": False}) for i in range(200)])
    done = command("capacity", trace, "--virtual", "--slo", "tpot:p99=1s", "--out", tmp_path / "out")
    assert done.returncode == 3 and "cannot be judged" in done.stdout


@pytest.mark.slow
def test_the_live_table_has_every_slo_and_the_binding_one_is_as_it_was_typed(one_seat, tmp_path):
    slos = "--slo", "tpot:p90=1s", "--slo", "e2e:p50=2000ms"
    done = command("capacity", one_seat, "--virtual", "--effort", "quick", *slos, "--out", tmp_path / "out", "--json")
    assert "p90 TPOT" in done.stderr and "p50 E2E" in done.stderr
    assert json.loads(done.stdout)["binding_slo"] == "e2e:p50=2000ms"


@pytest.mark.slow
def test_every_virtual_step_plays_all_of_a_long_trace(tmp_path):
    times_ms = np.cumsum(np.random.default_rng(0).exponential(100, 13_000))
    trace = write_trace(tmp_path / "t.jsonl", [(int(ms), 100, 2) for ms in times_ms])
    found = replayer.capacity(trace, virtual=True, effort="quick", simulator={"max_num_seqs": 1}, out=tmp_path / "out")
    assert {step.requests.planned for step in found.steps} == {13_000}
    assert [point.verdict for point in found.curve if point.level <= found.capacity_rps] == ["pass"] * 4
