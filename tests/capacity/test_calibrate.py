import json

import numpy as np
import pytest

import replayer
from tests.helpers import command, write_trace

TRAFFIC = """
duration: 2m
slo: [ttft:p99=800ms]
search: {effort: quick, step_requests: 200, step_duration: 10s}
clients:
  - name: a
    rate: 2
    input_tokens: {distribution: lognormal, median: %d, sigma: 0.5}
    output_tokens: {distribution: lognormal, median: 40, sigma: 0.5}
"""


@pytest.mark.slow
def test_a_calibrated_replica_predicts_a_workload_that_it_has_not_seen(tmp_path):
    hidden = {"gpu": "l40s", "max_num_seqs": 12}
    for name, median in ("seen", 400), ("unseen", 700):
        (tmp_path / f"{name}.yaml").write_text(TRAFFIC % median)
    replayer.capacity(tmp_path / "seen.yaml", virtual=True, simulator=hidden, out=tmp_path / "seen")
    done = command("calibrate", tmp_path / "seen", "--json")
    found = json.loads(done.stdout)
    assert found["simulator"]["max_num_seqs"] == 12 and found["latency_error"] < 0.05
    assert abs(found["capacity_error"]) < 0.15 and {step["fitted"] for step in found["steps"]} == {True, False}

    true, fitted = (
        replayer.run(tmp_path / "unseen.yaml", virtual=True, rate=5, simulator=simulator, out=tmp_path / name)
        for name, simulator in (("true", hidden), ("fitted", tmp_path / "seen" / "replica-2.yaml"))
    )
    assert (fitted.ttft_ms.p90, fitted.e2e_ms.p90) == pytest.approx((true.ttft_ms.p90, true.e2e_ms.p90), rel=0.15)
    assert replayer.calibrate(tmp_path / "true").latency_error < 0.08


def test_a_run_with_no_success_cannot_be_fitted(tmp_path):
    replayer.run("short-qa", virtual=True, timeout="1ms", out=tmp_path / "out")
    done = command("calibrate", tmp_path / "out")
    assert done.returncode == 3 and "nothing to fit" in done.stderr


@pytest.mark.parametrize("seed", range(6))
def test_a_light_run_gives_no_limit_that_it_never_reached(tmp_path, seed):
    random = np.random.default_rng(seed)
    rows = zip(
        np.sort(random.integers(0, 2000, 100)), random.integers(100, 600, 100), random.integers(2, 8, 100), strict=True
    )
    trace = write_trace(tmp_path / "trace.jsonl", [tuple(map(int, row)) for row in rows])
    replayer.run(trace, virtual=True, out=tmp_path / "light")
    assert replayer.calibrate(tmp_path / "light").simulator.max_num_seqs is None
