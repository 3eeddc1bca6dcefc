import math

import numpy as np
import pytest

from replayer.workload.generate import generate
from replayer.workload.scenario import Client, LogNormal, Uniform


def draw(duration_s=1000, lap=0, **keys):
    client = Client(**{"name": "c", "rate": 200, "input_tokens": 10, "output_tokens": 5} | keys)
    return generate(client, duration_s, 0, lap)


@pytest.mark.parametrize(("rate", "duration_s", "count"), [(4, 10, 40), (0.07, 100, 7), (0.3, 5, 2), (0.001, 1, 1)])
def test_constant_arrivals(rate, duration_s, count):
    np.testing.assert_allclose(draw(duration_s, rate=rate, arrivals="constant").due_s, np.arange(count) / rate)


@pytest.mark.parametrize("cv", [None, 0.3, 3])
def test_gaps_have_the_asked_mean_and_cv(cv):
    due_s = draw(arrivals="gamma" if cv else None, cv=cv).due_s
    gaps_s = np.diff(due_s)
    assert gaps_s.min() >= 0 and due_s[0] >= 0 and due_s[-1] < 1000
    assert gaps_s.mean() == pytest.approx(1 / 200, rel=0.03)
    assert gaps_s.std() / gaps_s.mean() == pytest.approx(cv or 1, rel=0.03)


def test_a_short_bursty_lap_has_the_asked_rate_too():
    # A process that began on an arrival would average about 16.
    counts = [len(draw(10, lap, rate=1, arrivals="gamma", cv=4)) for lap in range(1500)]
    assert np.mean(counts) == pytest.approx(10, abs=1)


def test_lognormal_lengths():
    requests = draw(input_tokens=LogNormal(median=500, sigma=0.8), output_tokens=LogNormal(median=500, sigma=0.8))
    assert np.median(requests.input_tokens) == pytest.approx(500, rel=0.01)
    assert requests.input_tokens.mean() == pytest.approx(500 * math.exp(0.8**2 / 2), rel=0.01)
    assert abs(np.corrcoef(requests.input_tokens, requests.output_tokens)[0, 1]) < 0.01


def test_draws_beyond_a_bound_become_the_bound():
    tokens = draw(input_tokens=LogNormal(median=500, sigma=1, min=100, max=500)).input_tokens
    assert (tokens.min(), tokens.max()) == (100, 500)
    assert (tokens == 500).mean() == pytest.approx(0.5, abs=0.01)


def test_uniform_lengths_include_both_ends():
    tokens = draw(output_tokens=Uniform(min=2, max=5)).output_tokens
    np.testing.assert_allclose(np.bincount(tokens) / len(tokens), [0, 0, 0.25, 0.25, 0.25, 0.25], atol=0.01)


def test_a_longer_duration_or_other_lengths_redraw_nothing_else():
    short = draw(5, input_tokens=Uniform(min=1, max=999))
    long = draw(50, input_tokens=Uniform(min=1, max=999), output_tokens=Uniform(min=1, max=9))
    assert np.array_equal(short.due_s, long.due_s[: len(short)])
    assert np.array_equal(short.input_tokens, long.input_tokens[: len(short)])


def test_a_burst_limit_puts_arrivals_off():
    free, limited = (draw(rate=5, arrivals="gamma", cv=4, **keys).due_s for keys in ({}, {"burst_limit": 20}))
    assert np.diff(limited).min() == pytest.approx(0.01) and len(limited) == pytest.approx(len(free), rel=0.01)
    assert (limited >= free[: len(limited)] - 1e-9).all()
