"""The simulator beside published measurements of real GPUs, and the error that its figures carry."""

import numpy as np
import pytest

import replayer
from replayer.simulator.roofline import TPOT_FACTOR, TTFT_FACTOR, Efficiency
from tests.helpers import command, write_trace
from tests.support import gpu_data


@pytest.mark.parametrize("name", gpu_data.REAL_RUNS)
def test_a_twin_of_half_a_real_run_predicts_the_other_half(gpu_measurements, name):
    measured, predicted = gpu_data.predict_second_half(name)
    assert predicted == pytest.approx(measured, rel=0.1)


@pytest.mark.slow
def test_the_stated_error_is_that_of_the_models_that_were_not_fitted(gpu_measurements):
    rows = [row for row in gpu_data.silicon_rows() if row.model not in gpu_data.FITTED_MODELS]
    ratios = np.array([gpu_data.silicon_errors(row, Efficiency()) for row in rows])
    factors = np.percentile(np.fmax(ratios, 1 / ratios), 90, axis=0, method="inverted_cdf")
    assert len(rows) == 423 and list(factors) == pytest.approx([TTFT_FACTOR, TPOT_FACTOR], rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["37-capacity", "73-capacity"])
def test_routers_break_in_llm_ds_order_and_near_its_rates(gpu_measurements, name):
    published = gpu_data.llm_d_published(name)
    rates, by_prefix = sorted(published["load"]), gpu_data.llm_d_simulated(name, "prefix-aware")
    for policy in "load", "random":
        simulated = gpu_data.llm_d_simulated(name, gpu_data.POLICIES[policy])
        ours, theirs = (rates.index(gpu_data.breaking_rate(each)) for each in (simulated, published[policy]))
        assert abs(ours - theirs) <= 1 and all(by_prefix[rate] < simulated[rate] for rate in rates)


@pytest.fixture
def trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_trace(tmp_path / "t.jsonl", [(1000 * i, 1000, 100) for i in range(200)])


def test_a_preset_carries_its_error_and_a_fitted_replica_does_not(trace):
    # One seat takes even arrivals until they come faster than it serves them, so its capacity follows its speed.
    found = replayer.capacity(trace, virtual=True, simulator={"max_num_seqs": 1}, slo="ttft:p99=10s")
    factors = np.array(found.capacity_interval_rps) / found.capacity_rps
    assert list(factors) == pytest.approx([1 / TPOT_FACTOR, TPOT_FACTOR], rel=0.1)
    assert found.simulation_interval[1] < 1.02 * found.capacity_rps
    assert replayer.report(found).capacity_interval_rps == found.capacity_interval_rps
    assert "On a real GPU, expect a mean TTFT of" in command("run", trace, "--virtual", "--out", "run").stdout
    fitted = replayer.calibrate("run", out="replica.yaml") and replayer.capacity(
        trace, virtual=True, simulator="replica.yaml"
    )
    assert fitted.manifest.server.simulator_error is None and fitted.simulation_interval is None


@pytest.mark.parametrize(
    ("vary", "winner"), [("gpu=h100,h200", None), ("gpu=l4,h200", "gpu=h200"), ("max_num_seqs=3,4", "max_num_seqs=4")]
)
def test_a_bake_off_inside_that_error_is_too_close_to_call(trace, vary, winner):
    found = replayer.compare(trace, vary=vary, slo="ttft:p99=5s", effort="quick")
    assert (found.winner, len(found.too_close_to_call)) == (winner, 0 if winner else 2)
