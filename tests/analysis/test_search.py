"""The search, against queues whose limits are known."""

import math
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.calibration import Case, search
from benchmarks.queues import equal_servers, exponential_server, straight_line


@pytest.mark.parametrize("capacity_rps", [0.05, 5000])
def test_slow_and_fast_servers_are_found_alike(capacity_rps):
    # In M/M/1 the time is exponential with the rate μ - λ, so p99 meets this bound when the server is half busy.
    case = Case(exponential_server(2 * capacity_rps), f"e2e:p99={math.log(100) / capacity_rps:f}s")
    result = search(case, "Poisson", 1, budget="1000h" if capacity_rps < 1 else None)
    assert result.capacity_rps == pytest.approx(capacity_rps, rel=0.12)


def test_a_server_that_sheds_load_has_the_capacity_of_erlangs_formula():
    def shedding(plan, random):
        run, free_s, refused = straight_line(0.05, 0)(plan, random), np.zeros(20), []
        for due_s in plan.column("due_s"):
            refused.append(free_s.min() > due_s)
            free_s[free_s.argmin()] = free_s.min() if refused[-1] else due_s + 0.5
        outcomes = run.rows["outcome"].cat.add_categories("rejected").mask(refused, "rejected")
        return replace(run, rows=run.rows.assign(outcome=outcomes, status=np.where(refused, 429, 200)))

    result = search(Case(shedding, "ttft:p99=800ms"), "Poisson", 2)
    assert result.capacity_rps == pytest.approx(12.03 / 0.5, rel=0.1)  # 20 lines lose 1% at 12.03 erlangs
    assert result.diagnosis.limit == "admission"


def test_a_grid_plays_only_its_rates():
    result = search(Case(equal_servers(8, 0.5), "ttft:p99=800ms"), "Poisson", 3, rates=[4, 10, 20])
    assert ({step.level for step in result.steps}, result.capacity_rps) == ({4, 10, 20}, 10)


def test_a_budget_is_kept_and_costs_width():
    case = Case(exponential_server(20), "e2e:p99=1s")
    short, long = (search(case, "Poisson", 4, budget=budget) for budget in ("8m", "3h"))
    assert sum(step.timeline.length_s for step in short.steps) < 1.15 * 480
    assert np.ptp(short.capacity_interval_rps) > np.ptp(long.capacity_interval_rps)


def test_a_straight_line_has_a_capacity_and_no_knee():
    result = search(Case(straight_line(0.05, 0.02), "ttft:p99=800ms"), "Poisson", 5)
    assert result.knee_rps is None
    assert result.capacity_rps == pytest.approx((0.79 / math.exp(0.2326) - 0.05) / 0.02, rel=0.05)
