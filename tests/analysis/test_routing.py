"""Faults that are planted in a simulated fleet are named, and a sound fleet gets none."""

from dataclasses import replace

import numpy as np
import pytest

from replayer.analysis.summary import analyse
from replayer.workload.compose import compose
from replayer.workload.validate import validate
from tests.support.agents import scenario, served


def plan_of(seed=0):
    return compose(validate(scenario(0.45, "4m", seed=seed)), {})


def routing(run):
    return analyse(run, ()).summary.routing


def faults(run):
    return {fault.kind: fault for fault in routing(run).faults}


@pytest.mark.parametrize("seed", range(5))
def test_hashing_sessions_over_equal_replicas_has_no_fault(seed):
    found = routing(served(plan_of(seed), "session-hash"))
    assert (found.faults, found.sticky_share, found.policy) == ([], 1, "session-hash")
    assert [each.slowdown for each in found.replicas] == pytest.approx([1, 1, 1], abs=0.06)


@pytest.mark.parametrize("router", ["round-robin", "least-loaded", "random"])
def test_a_router_that_ignores_sessions_is_recognised_and_loses_affinity(router):
    run = served(plan_of(), router)
    assert (routing(run).policy, list(faults(run))) == (router, ["affinity"])
    computed = [
        (each["input_tokens"] - each["cached_tokens"]).sum()
        for each in (served(plan_of(), "session-hash").rows, run.rows)
    ]
    assert faults(run)["affinity"].cost == pytest.approx(1 - computed[0] / computed[1], abs=0.05)


@pytest.mark.parametrize("router", ["round-robin", "session-hash", "least-loaded"])
@pytest.mark.parametrize("seed", range(3))
def test_a_replica_that_is_30_percent_slower_is_named(router, seed):
    run = served(plan_of(seed), router, (1, 1.3, 1))
    assert routing(run).replicas[1].slowdown == pytest.approx(1.3, abs=0.07)
    assert faults(run)["slow_replica"].replica == "2" and "imbalance" not in faults(run)
    assert faults(run)["slow_replica"].cost == pytest.approx(
        (1 - 1 / 1.3) / (3 if router == "least-loaded" else 1), rel=0.2
    )


def test_a_replica_that_is_only_busier_is_not_called_slow():
    plan = plan_of()
    found = faults(served(plan, "round-robin", placed=np.array([0, 0, 0, 1, 2])[plan.column("task") % 5]))
    assert list(found) == ["imbalance"] and found["imbalance"].replica == "1"
    assert found["imbalance"].cost == pytest.approx(1 - (1 / 3) / 0.6, abs=0.06)


def test_one_replica_has_no_routing():
    assert routing(served(plan_of(), "round-robin", (1,))) is None


def test_a_header_with_a_value_for_each_request_names_no_replica():
    run = served(plan_of(), "round-robin")
    found = analyse(
        replace(run, rows=run.rows.assign(replica=run.rows["request_id"].astype(str).astype("category"))), ()
    ).summary
    assert found.routing is None and "replica" not in found.breakdown
    assert any("names no replica" in warning for warning in found.warnings)
