import json
import time

import pandas as pd
import pytest

import replayer
from tests.helpers import command
from tests.scripted import Scripted, answer

# One seat and equal requests at equal gaps: nobody waits until arrivals outrun the one service time.
ONE_SEAT = """
duration: 1m
clients: [{name: a, rate: 2, arrivals: constant, input_tokens: 100, output_tokens: 10}]
simulator: {max_num_seqs: 1}
search: {step_requests: 400}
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
    low, high = result["capacity_interval_rps"]
    assert 0.95 * service_rps < low <= result["capacity_rps"] <= 1.01 * service_rps and high >= service_rps
    low = result["capacity_rps"]
    assert (result["knee_rps"], result["saturation_rps"]) == pytest.approx((service_rps, service_rps), rel=0.04)
    stable, risk, unstable = (result["zones"][zone] for zone in ("stable", "risk", "unstable"))
    assert stable == [0, risk[0]] and risk[1] == unstable[0]
    assert result["watermark_rps"] == pytest.approx(min(low, result["knee_rps"]) / 1.2)
    assert result["tokens_per_s"]["capacity"] == pytest.approx({"input": 100 * low, "output": 10 * low})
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


def test_a_traces_capacity_passes_and_the_top_of_its_interval_fails(public_traces, tmp_path):
    trace = public_traces / "azure-2023" / "AzureLLMInferenceTrace_conv.csv"
    options = {"virtual": True, "window": "10m..25m", "slo": ["ttft:p99=800ms", "e2e:p99=12s"]}
    low, high = replayer.capacity(trace, out=tmp_path / "search", **options).capacity_interval_rps
    assert high < 1.05 * low
    assert replayer.run(trace, rate=low * 0.995, out=tmp_path / "low", **options).verdict == "pass"
    assert replayer.run(trace, rate=high * 1.005, out=tmp_path / "high", **options).verdict == "fail"


def test_a_search_runs_over_http(tmp_path):
    (tmp_path / "seat.yaml").write_text(
        ONE_SEAT.replace("{step_requests: 400}", "{step_requests: 12, step_duration: 1s}")
    )
    result = replayer.capacity(tmp_path / "seat.yaml", slo="e2e:p50=20s", rate=4, max_rate=8, out=tmp_path / "out")
    assert result.steps[-1].rate_rps == 8
    assert all(step.requests.ok == step.requests.planned for step in result.steps)
    assert (result.finding, result.simulated) == ("nothing_failed", True)


def test_an_interrupted_search_resumes_where_it_stopped(tmp_path):
    class Impatient(replayer.Listener):
        def step_begins(self, number, role, level):
            if number == 5:
                raise KeyboardInterrupt

    options = {"virtual": True, "effort": "quick", "step_requests": 300, "step_duration": "5s"}
    whole = replayer.capacity("short-qa", out=tmp_path / "whole", **options)
    cut = replayer.capacity("short-qa", out=tmp_path / "cut", listener=Impatient(), **options)
    assert (cut.partial, len(cut.steps), cut.capacity_rps) == (True, 4, None)
    with pytest.raises(replayer.InputError, match="another SLO"):
        replayer.capacity("short-qa", out=tmp_path / "cut", resume=True, slo="ttft:p99=1s", **options)
    resumed = replayer.capacity("short-qa", out=tmp_path / "cut", resume=True, **options)
    assert (resumed.partial, resumed.steps, resumed.answer) == (False, whole.steps, whole.answer)


def test_a_cold_start_is_measured_and_kept_off_the_curve(one_seat, tmp_path):
    def cold_at_first(call):
        time.sleep(0.5 if len(server.calls) < 4 and not server.load else 0.7 if 0 < len(server.load) < 4 else 0)
        return answer(call)

    server = Scripted(cold_at_first)
    options = {"slo": "ttft:p50=400ms", "rates": [10], "step_requests": 10, "step_duration": "1s"}
    try:
        result = replayer.capacity(one_seat, url=server.url, out=tmp_path / "out", **options)
    finally:
        server.stop()
    cold = result.manifest.server.cold_start
    assert cold.first_request_ms >= 500 > cold.warm_request_ms
    assert [step.role for step in result.steps[:2]] == ["warm-up"] * 2 and result.steps[0].ttft_ms.max >= 700
    assert [point.steps for point in result.curve] == [[len(result.steps)]] and result.warm_up_s > 5
