import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from replayer.analysis.summary import analyse
from replayer.core.settings import Replica
from replayer.core.slo import parse_slos
from replayer.core.tables import Retry
from replayer.runners.fleet.layout import Admission, Controller, Fleet, Loss, ScaleTarget, Transfer
from replayer.runners.fleet.simulate import simulate
from replayer.runners.virtual import play_virtual
from replayer.simulator.hardware import configure
from tests.fleet.plans import clockwork, plan_of
from tests.plans import composed

ONE_SEAT = clockwork(max_num_seqs=1)


def busy_plan(seed, size=400):
    rng = np.random.default_rng(seed)
    tenants = rng.choice(["a", "b"], size)
    plan = plan_of(
        np.sort(rng.uniform(0, 10, size)), rng.geometric(1 / 800, size), rng.geometric(1 / 80, size), tenants
    )
    return replace(plan, retries={"a": Retry(3, 0.5, 0.2)}, ranks={"a": 1, "b": 0})


@pytest.mark.parametrize(
    "replica",
    [
        {"async_scheduling": True, "max_num_seqs": 8, "kv_blocks": 2000},
        {},
        {"kv_blocks": 300},
        {"kv_blocks": 600, "scheduling_policy": "priority"},
        {"max_num_seqs": 4},
        {"kv_blocks": 600, "num_speculative_tokens": 5, "synthetic_acceptance_length": 4},
    ],
    ids=str,
)
def test_a_fleet_of_one_is_the_single_replica(replica):
    config = configure(Replica(**replica))
    for plan in (busy_plan(1), composed("agents", duration="40s", amplify=3)):
        alone, fleet = play_virtual(plan, config, 3), simulate(plan, config, Fleet((1,), timeout_s=3)).run
        assert set(fleet.rows.pop("replica").dropna()) == {"1"}
        pd.testing.assert_frame_equal(alone.rows.drop(columns="replica"), fleet.rows, rtol=1e-6)
        gaps = [np.concatenate([[], *(batch.gaps_us for batch in run.gaps())]) for run in (alone, fleet)]
        np.testing.assert_allclose(*gaps, atol=1)


def test_round_robin_is_each_replica_alone_with_its_share():
    plan, config = replace(busy_plan(2), retries={}), configure(Replica(kv_blocks=500))
    rows = simulate(plan, config, Fleet((3,), "round-robin")).run.rows
    for turn in range(3):
        alone = play_virtual(replace(plan, rows=plan.rows[turn::3]), config, 600).rows
        np.testing.assert_allclose(rows[["first_token_s", "end_s"]][turn::3], alone[["first_token_s", "end_s"]])
        np.testing.assert_allclose(rows.max_gap_s[turn::3], alone.max_gap_s, rtol=1e-6)


def test_waits_follow_erlang_c():
    servers, service_s, load, size = 4, 1.0, 2.4, 30_000
    rng = np.random.default_rng(0)
    plan = plan_of(rng.exponential(service_s / load, size).cumsum(), 1, rng.geometric(1 / 1000, size))
    waits_s = simulate(plan, clockwork(1, max_num_seqs=1), Fleet((servers,), "central-queue")).run.rows.queue_s
    queued = load**servers / math.factorial(servers) * servers / (servers - load)
    erlang_c = queued / (queued + sum(load**k / math.factorial(k) for k in range(servers)))
    drain_rps = (servers - load) / service_s
    assert (waits_s > 1e-6).mean() == pytest.approx(erlang_c, rel=0.05)
    assert waits_s.mean() == pytest.approx(erlang_c / drain_rps, rel=0.1)
    assert waits_s.quantile(0.95) == pytest.approx(math.log(20 * erlang_c) / drain_rps, rel=0.1)


def test_a_central_queue_gives_each_request_the_first_free_seat():
    rng = np.random.default_rng(3)
    plan = plan_of(rng.exponential(0.3, 2000).cumsum(), 1, rng.geometric(1 / 10_000, 2000))
    free_s, ends_s = np.zeros(4), []
    for due_s, tokens in zip(plan.rows.due_s, plan.rows.output_tokens, strict=True):
        free_s[seat := free_s.argmin()] = max(due_s, free_s.min()) + tokens / 10_000
        ends_s.append(free_s[seat])
    rows = simulate(plan, clockwork(0.1, max_num_seqs=1), Fleet((4,), "central-queue")).run.rows
    np.testing.assert_allclose(rows.end_s, ends_s, rtol=0, atol=0.005)


def test_least_loaded_passes_over_a_busy_replica():
    plan = plan_of([0, 0.1, 0.5], 10, [500, 10, 10])
    ends_s = {r: simulate(plan, ONE_SEAT, Fleet((2,), r)).run.rows.end_s[2] for r in ("round-robin", "least-loaded")}
    assert ends_s == pytest.approx({"round-robin": 5.1, "least-loaded": 0.6}, abs=1e-3)


def test_routing_by_session_hits_nearly_all_that_can_be_hit():
    plan = composed("agents", duration="1m", amplify=5)

    def hits(router):
        return analyse(simulate(plan, configure(Replica()), Fleet((6,), router)).run, []).summary.prefix_hits

    hashed = hits("session-hash")
    assert hashed.planned - 0.01 < hashed.observed <= hashed.planned
    # Routing by prefix gives up some hits to spread a burst of sub-agents.
    assert hits("round-robin").observed + 0.1 < hits("prefix-aware").observed <= hashed.observed


def test_a_controller_adds_after_a_delay_and_drains():
    seen = []

    def decide(observation):
        seen.append(observation)
        return ScaleTarget(3 if observation.time_s < 6 else 0 if observation.time_s < 8 else 1, (1, 30))

    # Each takes 3 s. The second waits behind the first, and the last for a replica to exist.
    plan = plan_of([0.5, 1, 4, 7], 10, 300, duration_s=12)
    result = simulate(plan, ONE_SEAT, Fleet((1,)), Controller(2, decide))
    np.testing.assert_allclose(result.run.rows.end_s, [3.5, 6.5, 7, 12], atol=1e-3)
    sizes = [(0, 1, 1), (2, 1, 3), (3, 2, 3), (6, 0, 2), (6.5, 0, 1), (7, 0, 0), (8, 0, 1), (9, 1, 1)]
    np.testing.assert_allclose(result.sizes, sizes, atol=0.01)
    assert result.replica_seconds == pytest.approx(6.5 + 5 + 4 + 4, abs=0.02)
    assert (seen[0].waiting, seen[0].running, seen[0].finished) == ([1], [1], 0)
    assert (seen[3].running, seen[3].finished) == ([], 2)


def test_a_lost_replicas_requests_fail_or_resume():
    plan, config = plan_of([0, 0, 0, 1.5], 10, 200), clockwork()
    failed = simulate(plan, config, Fleet((2,), loss=Loss(1)))
    assert failed.run.rows.outcome.tolist() == ["cut", "ok", "cut", "ok"]
    assert (failed.interrupted, failed.replica_seconds) == (2, 2.5)
    resumed = simulate(plan, config, Fleet((2,), loss=Loss(1, retried=True))).run.rows
    assert (resumed.outcome == "ok").all() and (resumed.chunks == 200).all()
    np.testing.assert_allclose(resumed.end_s, [2, 2, 2, 3.5], atol=0.025)
    again = simulate(replace(plan, retries={"a": Retry(2, 60, 0)}), config, Fleet((2,), loss=Loss(1))).run.rows
    assert again.attempts.tolist() == [2, 1, 2, 1]
    assert again.end_s[0] == pytest.approx(3, abs=0.015)


def test_the_only_replica_is_waited_for_until_it_is_replaced():
    plan = plan_of([2], 10, 100)
    assert simulate(plan, ONE_SEAT, Fleet((1,), loss=Loss(1))).run.rows.outcome[0] == "timeout"
    back = Fleet((1,), loss=Loss(1, replaced_after_s=4))
    assert simulate(plan, ONE_SEAT, back).run.rows.end_s[0] == pytest.approx(6, abs=1e-3)


def test_dedicated_pools_keep_apart_and_hybrid_ones_spill():
    plan, pool_of = plan_of([0, 0, 0], 10, 100), np.array([0, 0, 1])
    dedicated, hybrid = Fleet((1, 1), pool_of=pool_of), Fleet((1, 1, 1), pool_of=pool_of, spill_at=1)
    np.testing.assert_allclose(simulate(plan, ONE_SEAT, dedicated).run.rows.end_s, [1, 2, 1], atol=1e-3)
    np.testing.assert_allclose(simulate(plan, ONE_SEAT, hybrid).run.rows.end_s, [1, 1, 1], atol=1e-3)


def test_a_transfer_delays_the_second_token_and_spares_the_decodes():
    config = clockwork(max_num_batched_tokens=100)
    apart = Fleet((1, 1), transfer=Transfer(0.05, 1e-4))
    rows = simulate(plan_of([0, 5], 1000, [20, 1]), config, apart).run.rows
    # Ten steps of prefill, 150 ms on the wire, and a step for each further token.
    np.testing.assert_allclose(rows.first_token_s, [0.1, 5.1], atol=1e-4)
    np.testing.assert_allclose(rows.end_s, [0.1 + 0.15 + 0.19, 5.1], atol=1e-4)
    assert (rows.max_gap_s[0], rows.chunks[0]) == (pytest.approx(0.16, abs=1e-4), 20)


def test_admission_control_refuses_with_a_429():
    def outcomes(plan, **limits):
        rows = simulate(plan, ONE_SEAT, Fleet((1,), admission=Admission(**limits))).run.rows
        assert ((rows.status == 429) == (rows.outcome == "rejected")).all()
        return (rows.outcome == "ok").to_numpy()

    assert outcomes(plan_of([0, 1], [90, 91], 10), token_cap=100).tolist() == [True, False]
    for due_s in ([0, 0.1, 0.2, 0.3, 0.4], [0, 0.101, 0.102, 0.103, 0.104]):  # the second, within one step
        assert outcomes(plan_of(due_s, 10, 100), queue_limit=2).tolist() == [True] * 3 + [False] * 2
    ok = outcomes(plan_of(np.arange(1000) / 10, 10, 1, ["a", "b"] * 500), quotas_rps={"a": 2})
    assert ok[1::2].all() and ok[::2].sum() == pytest.approx(2 * 100 + 2 * 10, abs=1)


@pytest.mark.parametrize("seed", range(16))
def test_any_mix_of_features_accounts_for_every_request_and_token(seed):
    rng, plan = np.random.default_rng(seed), busy_plan(seed, 300)

    def maybe(value):
        return value if rng.random() < 0.5 else None

    fleet = Fleet(
        (2, 1, 1),
        ("round-robin", "least-loaded", "prefix-aware", "central-queue")[seed % 4],
        maybe(rng.integers(0, 2, 300)),
        maybe(3),
        maybe(Transfer(0.01, 1e-5)),
        maybe(Admission(3, {"b": 5}, 4000)),
        maybe(Loss(4, bool(seed % 3), maybe(1))),
        timeout_s=2,
    )
    drafts = {"num_speculative_tokens": 1, "synthetic_acceptance_length": 2} if seed % 5 == 0 else {}
    config = configure(Replica(kv_blocks=300, max_num_seqs=6, max_num_queued_reqs=maybe(8), **drafts))
    controller = maybe(Controller(0.7, lambda _: ScaleTarget(int(rng.integers(0, 4)), (0, 0.9))))
    run = simulate(plan, config, fleet, controller).run
    ok = run.rows[run.rows.outcome == "ok"]
    # A step gives two tokens there, but only one if it ends a prefill, which a preemption repeats.
    assert len(ok) and ok.chunks.between(ok.output_tokens / (2 if drafts else 1), ok.output_tokens).all()
    assert (run.rows.end_s >= run.rows.due_s).all()
    (gaps,) = run.gaps()
    spent_s = np.diff(np.append(0, np.cumsum(gaps.gaps_us / 1e6))[gaps.offsets])
    np.testing.assert_allclose(spent_s, ok.end_s - ok.first_token_s, atol=1e-3)
    assert analyse(run, parse_slos(["itl:p99=1s"])).summary.requests.failed == 300 - len(ok)
