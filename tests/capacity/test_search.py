"""The search that a real server gets, against simulated ones whose limits are known."""

import math
from dataclasses import replace

import numpy as np
import pytest

from tests.support.queues import equal_servers, exponential_server, straight_line
from tests.support.searches import CASES, Case, engine, search, slowed, true_rps

pytestmark = pytest.mark.full_samples


def holds(found, truth_rps, within):
    return found.interval[0] <= truth_rps <= found.interval[1] and found.level == pytest.approx(truth_rps, rel=within)


@pytest.mark.parametrize(("capacity_rps", "budget"), [(0.05, "100h"), (2000, "1m")])
@pytest.mark.slow
def test_slow_and_fast_servers_are_found_alike(capacity_rps, budget):
    # In M/M/1 the time is exponential with the rate μ - λ, so p99 meets this bound when the server is half busy.
    case = Case(exponential_server(2 * capacity_rps), f"e2e:p99={math.log(100) / capacity_rps:f}s")
    assert holds(search(case, "Poisson", 1, budget=budget)[0], capacity_rps, 0.1)


@pytest.mark.slow
def test_a_server_that_sheds_load_has_the_capacity_of_erlangs_formula():
    def shedding(plan, random):
        run, free_s, refused = straight_line(0.05, 0)(plan, random), np.zeros(20), []
        for due_s in plan.column("due_s"):
            refused.append(free_s.min() > due_s)
            free_s[free_s.argmin()] = free_s.min() if refused[-1] else due_s + 0.5
        outcomes = run.rows["outcome"].cat.add_categories("rejected").mask(refused, "rejected")
        ends_s = plan.column("due_s") + np.where(refused, 0.001, 0.5)
        return replace(run, rows=run.rows.assign(outcome=outcomes, status=np.where(refused, 429, 200), end_s=ends_s))

    found, _ = search(Case(shedding, "ttft:p99=800ms"), "Poisson", 2)
    assert holds(found, 12.03 / 0.5, 0.08)  # 20 lines lose 1% at 12.03 erlangs
    assert found.diagnosis.limit == "admission"


def test_a_grid_plays_only_its_rates():
    found, runner = search(Case(equal_servers(8, 0.5), "ttft:p99=800ms"), "Poisson", 3, rates=[4, 10, 20])
    assert ({each.level for each in runner.recordings}, found.level) == ({4, 10, 20}, 10)


@pytest.mark.slow
def test_a_budget_is_kept_and_costs_width():
    case = Case(exponential_server(20), "e2e:p99=1s")
    (short, runner), (long, _) = (search(case, "Poisson", 4, budget=budget) for budget in ("45s", "10m"))
    assert runner.spent_s < 45 and np.ptp(short.interval) > 1.5 * np.ptp(long.interval)
    assert holds(long, 20 - math.log(100), 0.05) and long.evidence.twin == "queue"


@pytest.mark.slow
def test_a_batching_server_is_fitted_and_its_limits_are_found():
    hidden = engine(gpu="a100", max_num_seqs=12, max_num_batched_tokens=1024)
    case = replace(CASES["Batching, limited by KV cache"], runner=hidden, truth_requests=30_000)
    found, _ = search(case, "Poisson", 5, effort="quick")
    assert holds(found, true_rps(case, "Poisson", found.level), 0.06)
    assert (found.evidence.twin, found.diagnosis.limit) == ("engine", "admission") and found.evidence.e2e_error < 0.05
    assert all(low <= point.p99_ms[m] <= high for point in found.curve for m, (low, high) in point.p99_band_ms.items())
    assert all(point.ttft_p99_ms is None for point in found.points if point.requests < 100)


@pytest.mark.slow
def test_a_server_that_no_twin_explains_is_judged_by_the_replays():
    found, _ = search(Case(straight_line(0.05, 0.02), "ttft:p99=800ms"), "Poisson", 5, effort="quick")
    assert holds(found, (0.79 / math.exp(0.2326) - 0.05) / 0.02, 0.2)


@pytest.mark.slow
def test_a_router_is_judged_by_the_replays():
    case = replace(CASES["Router, three replicas, one 30% slower"], truth_requests=40_000)
    found, _ = search(case, "Poisson", 7, effort="quick")
    assert holds(found, true_rps(case, "Poisson", found.level), 0.15) and found.evidence.e2e_error > 0.1


@pytest.mark.slow
def test_a_limit_that_the_twin_cannot_see_is_found():
    def breaking(plan, random):
        """Past 8 requests/s, a fifth of them fail."""
        run, due_s = equal_servers(8, 0.5)(plan, random), plan.column("due_s")
        failed = (np.arange(len(due_s)) % 5 == 4) & (np.ptp(due_s) > 3) & (len(due_s) > 8 * np.ptp(due_s))
        outcomes = run.rows["outcome"].cat.add_categories("http_error").mask(failed, "http_error")
        return replace(run, rows=run.rows.assign(outcome=outcomes, status=np.where(failed, 500, 200)))

    assert 6 < search(Case(breaking, "ttft:p99=800ms"), "Poisson", 6)[0].level < 8.4


@pytest.mark.slow
def test_a_server_that_slows_down_is_answered_for_as_it_ends():
    fast = equal_servers(8, 0.5)
    case = Case(slowed(fast, 1.25), "ttft:p99=800ms", at_first=fast, truth_requests=200_000)
    found, _ = search(case, "Poisson", 7)
    assert holds(found, true_rps(case, "Poisson", found.level), 0.1) and found.evidence.drift < -0.15
