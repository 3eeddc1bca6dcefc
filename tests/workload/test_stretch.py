import numpy as np
import pandas as pd
import pytest

from replayer.core.tables import Plan
from replayer.workload.stretch import stretch, typical_starts


def plan_of(due_s, inputs=None):
    inputs = np.arange(len(due_s)) if inputs is None else inputs
    rows = pd.DataFrame({"due_s": due_s - due_s[0], "input_tokens": inputs, "output_tokens": 5})
    return Plan(rows, float(np.ptp(due_s)))


@pytest.mark.parametrize("seed", range(30))
def test_a_stretch_has_the_asked_rate_and_keeps_order_and_proportions(seed):
    rng = np.random.default_rng(seed)
    size, requests, rate = int(rng.integers(3, 400)), int(rng.integers(2, 900)), rng.uniform(0.1, 500)
    lap, first = plan_of(np.cumsum(rng.exponential(1, size))), int(rng.integers(size))
    step = stretch(lambda _: lap, first, requests, rate, warm_up_s=5 / rate, tail_s=5 / rate)
    measured = step.rows[step.measured]
    assert step.rate_rps == pytest.approx(rate)
    assert measured["input_tokens"].tolist() == [(first + i) % size for i in range(requests)]
    assert (np.diff(step.rows["due_s"]) > 0).all() and step.rows["due_s"].min() >= 0
    within_lap = np.diff(measured["input_tokens"]) == 1
    ratios = (
        np.diff(measured["due_s"])[within_lap]
        / np.diff(lap.rows["due_s"].to_numpy()[measured["input_tokens"]])[within_lap]
    )
    assert ratios == pytest.approx(np.full(len(ratios), ratios[:1].sum()), rel=1e-5)


def test_a_volley_is_never_split():
    lap = plan_of(np.repeat(np.arange(20.0), 25))
    step = stretch(lambda _: lap, 30, 10, 50, 1, 1)
    assert (step.measured.sum(), step.rate_rps) == (25, pytest.approx(50))


def test_a_typical_stretch_avoids_the_odd_end():
    inputs = np.where(np.arange(10_000) < 500, 10, 1000)
    assert min(typical_starts(plan_of(np.arange(10_000.0), inputs), 300, 4)) >= 400
