from dataclasses import replace

import msgspec
import numpy as np
import pytest

from replayer.core.errors import InputError
from replayer.core.settings import Replica
from replayer.core.slo import parse_slos
from replayer.fleet.options import SIZE, VerifySettings
from replayer.fleet.verify.designs import designs
from replayer.fleet.verify.page import verification_tables
from replayer.fleet.verify.replays import smallest_passing
from replayer.fleet.verify.search import Verification, verify_fleet
from replayer.simulator.hardware import configure
from tests.fleet.plans import clockwork, plan_of

# Five arrive each second and hold a seat for 0.9 s, so five slots leave nobody waiting and four fall behind.
STEADY = plan_of(np.arange(300) / 5, 10, 90, ["a", "b", "a", "b", "a"] * 60)


def verified(plan=STEADY, slos=("ttft:p99=100ms",), formula=7, **settings):
    config = clockwork(max_num_seqs=1)
    return verify_fleet(
        plan, config, parse_slos(slos), formula, SIZE.given(settings).read(VerifySettings), lambda _: None
    )


@pytest.mark.parametrize("guess", [1, 7, 64, 600])
def test_the_search_finds_any_threshold_in_few_tries(guess):
    for needed in range(1, 514):
        tried = []
        found = smallest_passing(lambda n: tried.append(n) or n >= needed, guess, 1, 512)  # noqa: B023
        assert found == (needed if needed <= 512 else None)
        assert len(set(tried)) == len(tried) <= (6 if abs(needed - guess) < 0.15 * guess < 10 else 16)


@pytest.mark.parametrize("formula", [2, 5, 9])
def test_it_finds_the_fewest_and_what_a_loss_takes(formula):
    found = verified(formula=formula)
    assert (found.replicas, found.lost_replica.replicas) == (5, 6)
    verdicts = {each.replicas: each.verdict for each in found.tried}
    assert (verdicts[4], verdicts[5]) == ("fail", "pass") and formula in verdicts
    assert "5 replicas" in found.answer and "it takes 6" in found.answer
    assert msgspec.json.decode(msgspec.json.encode(found), type=Verification) == found


def test_designs_are_compared_by_replicas_and_by_tenant():
    found = verified(router="all", pools="all", quota="b=1", disaggregate=True, kv_token_bytes=1000)
    named = {each.name: each for each in found.alternatives}
    assert named["round-robin"].replicas == 5
    assert named["dedicated by tenant"].replay.pools == (3, 2)
    assert named["prefill and decode apart"].replay.pools == (1, 5)
    quota = named["quota b=1"]
    assert quota.replicas is None
    a, b = quota.short.tenants
    assert (a.rejected, b.rejected) == (0, pytest.approx(120 - 60 - 10, abs=1))
    assert "Pools by length are left out" in " ".join(found.notes)
    tables = verification_tables(found)
    assert len(tables) == 5
    assert all("simulated" in t.title and {len(row) for row in t.rows} == {len(t.columns)} for t in tables)


def test_it_says_when_no_fleet_will_do():
    found = verified(slos=["e2e:p99=500ms"])
    assert found.replicas is None and found.replays <= 4
    assert found.answer.startswith("No fleet of up to 64") and "900 ms" in found.answer


def test_only_a_retrying_router_survives_a_loss_with_no_errors():
    plan = replace(STEADY, rows=STEADY.rows.assign(due_s=STEADY.rows.due_s.where(STEADY.rows.index != 101, 20.0)))
    slos = ["ttft:p90=500ms", "errors=0"]
    assert verified(plan, slos).lost_replica.replicas is None
    assert verified(plan, slos, lost_requests="retry").lost_replica.replicas == 6


def test_a_growing_backlog_fails_whatever_the_slo():
    found = verified(slos=["tpot:p99=20ms"], no_lost_replica=True)
    assert (found.replicas, found.lost_replica) == (5, None)
    assert "fail (backlog)" in [row[1] for row in verification_tables(found)[0].rows]


def test_the_replica_is_lost_where_it_hurts_and_not_where_most_arrive():
    # Four long answers at once need four slots; the hundreds of short ones later need one.
    due_s = [0, *[10] * 4, *np.arange(50, 100, 0.1)]
    found = verified(plan_of(due_s, 10, [1] + [300] * 4 + [1] * 500), ["ttft:p100=1s"], 4, replace_after="20s")
    short = next(each for each in found.tried if each.replicas == 3)
    assert (short.worst_s, short.worst_attainment) == (10, 0.75)
    assert (found.replicas, found.lost_replica.at_s, found.lost_replica.replicas) == (4, 10, 5)


def test_too_few_requests_verify_nothing():
    found = verified(plan_of(np.arange(20), 10, 90), router="all")
    assert (found.replicas, found.replays) == (None, 1) and "80 more requests" in found.answer


def test_a_presets_transfer_carries_its_kv_cache():
    _, apart = designs(STEADY, configure(Replica()), VerifySettings(disaggregate=True))[0]
    assert apart.fleet.transfer.token_s == pytest.approx(2 * 32 * 8 * 128 * 2 * 8 / 100e9)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"slos": []}, "needs an SLO"),
        ({"plan": replace(STEADY, concurrency=4)}, "closed loop"),
        ({"formula": 10**6}, "up to 4,096"),
        ({"quota": "c=1"}, "no tenant 'c'"),
        ({"quota": "a=0"}, "above zero"),
        ({"quota": "a"}, "batch=2.5"),
        ({"disaggregate": True}, "--kv-token-bytes"),
        ({"replace_after": "5"}, "--replace-after"),
        ({"timeout": "0"}, "above zero"),
        ({"queue_limit": 0}, "--queue-limit"),
        ({"router": "fastest"}, "fastest"),
    ],
)
def test_bad_input_is_named(given, message):
    with pytest.raises(InputError, match=message):
        verified(**given)
