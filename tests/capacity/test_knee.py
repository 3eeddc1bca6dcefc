import numpy as np
import pytest

from replayer.capacity.knee import find_knee

RATES = np.array([5, 10, 20, 30, 40, 50, 60, 66, 72, 78, 84, 90, 95])


@pytest.mark.parametrize(("base", "slope"), [(50, 0), (50, 1), (5, 20)])
@pytest.mark.parametrize("seed", range(10))
def test_a_straight_line_has_no_knee(base, slope, seed):
    noise = np.random.default_rng(seed).lognormal(0, 0.03, len(RATES))
    assert find_knee(RATES, (base + slope * RATES) * noise) is None


def test_a_hinge_is_found_at_its_corner():
    assert find_knee(RATES, 50 + 100 * np.clip(RATES - 60, 0, None)) == pytest.approx(60, rel=0.03)


def test_the_knee_of_a_queue_does_not_depend_on_the_grid():
    # In M/M/1, p99 = ln(100) / (mu - rate).
    grids = RATES, np.geomspace(8, 96, 12), np.linspace(10, 90, 9)
    knees = [find_knee(rates, 4605 / (100 - rates)) for rates in grids]
    assert max(knees) / min(knees) < 1.05
    assert 70 < knees[0] < 82


def test_the_first_small_wait_is_no_knee():
    p99_ms = np.where(RATES < 30, 10, 60) + 1000 * np.clip(RATES - 78, 0, None)
    assert find_knee(RATES, p99_ms) < 30 and find_knee(RATES, p99_ms, request_ms=500) == pytest.approx(80, rel=0.03)


def test_a_lone_spike_is_no_knee():
    assert find_knee(RATES, np.where(RATES == 50, 120, 50)) is None
