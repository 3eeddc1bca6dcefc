import json

import numpy as np
import pandas as pd
import pytest

import replayer
from replayer.core.slo import parse_slos
from replayer.replay.matrix import stress_result
from replayer.results.folder import StepFacts
from replayer.runners.steps import as_trial
from tests.helpers import command
from tests.queues import made_run

# One seat serves about 14 requests/s.
SEAT = """
duration: 5m
clients:
  - {name: a, rate: 3, arrivals: constant, input_tokens: 100, output_tokens: 10}
  - {name: b, rate: 2, arrivals: constant, input_tokens: 100, output_tokens: 10}
simulator: {max_num_seqs: 1}
"""


@pytest.fixture(scope="module")
def matrix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stress")
    (folder / "seat.yaml").write_text(SEAT)
    done = command("stress", folder / "seat.yaml", "--virtual", "--growth-factor", 2, "--out", folder / "out", "--json")
    return done, json.loads(done.stdout), folder


def test_the_cases_beyond_the_service_rate_fail(matrix):
    done, result, folder = matrix
    cases = {case["name"]: case for case in result["cases"]}
    assert list(cases) == ["baseline", "low", "normal", "peak", "growth", "spike", "long-tail", "mixed"]
    assert done.returncode == 1 and [n for n, case in cases.items() if case["verdict"] != "pass"] == ["growth", "spike"]
    rates = [cases[name]["offered_rps"][0] for name in ("low", "normal", "peak", "growth", "mixed")]
    assert rates == pytest.approx([1.5, 5, 10, 20, 5], rel=0.01)
    assert all(len(case["steps"]) == 3 and set(case["tenants"]) == {"a", "b"} for case in cases.values())
    assert cases["growth"]["slo_margin"][1] < 0 < cases["peak"]["slo_margin"][0] < cases["baseline"]["slo_margin"][0]
    assert cases["growth"]["diagnosis"]["limit"] == "admission"
    assert json.loads(command("report", folder / "out", "--json").stdout) == result


def test_the_spike_and_the_long_tail_are_what_they_say(matrix):
    _, result, folder = matrix
    cases = {case["name"]: case for case in result["cases"]}
    spike, tail = (
        pd.read_parquet(folder / "out" / "steps" / f"{cases[name]['steps'][0]:02d}" / "requests.parquet")
        for name in ("spike", "long-tail")
    )
    per_second = np.bincount(spike["due_s"].astype(int))
    assert (np.median(per_second), per_second.max()) == (5, pytest.approx(25, abs=1))
    assert set(zip(tail["input_tokens"], tail["output_tokens"], strict=True)) == {(100, 10), (400, 20)}
    # A fluid queue: 6 s of 25 arrivals a second leave a backlog, which drains at the spare rate.
    service_rps = 1000 / (
        cases["baseline"]["e2e_p99_ms"][0] - result["manifest"]["server"]["simulator"]["front_end_ms"]
    )
    assert cases["spike"]["recovery_s"][0] == pytest.approx(6 * (25 - service_rps) / (service_rps - 5), rel=0.1)


@pytest.mark.parametrize("growth", [1, 1.4])
def test_a_soak_shows_drift_only_where_there_is_some(matrix, tmp_path, growth):
    soak = replayer.stress(matrix[2] / "seat.yaml", virtual=True, soak="10m", out=tmp_path / "out")
    assert [case.name for case in soak.cases] == ["soak"] and "nothing drifted" in soak.answer
    ttft_s = np.random.default_rng(1).lognormal(-3, 0.3, 20_000) * np.linspace(1, growth, 20_000)
    slos = parse_slos(soak.slo)
    step = as_trial(made_run(ttft_s), StepFacts(1, 1, "case", 10, "soak"), slos).step
    trend = stress_result(soak.manifest, slos, [step], finished=True).drift[0]
    assert (trend.drifts, trend.end / trend.start) == (growth > 1, pytest.approx(growth, rel=0.08))
