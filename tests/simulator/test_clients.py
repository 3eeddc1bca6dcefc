"""The prefix cache, priorities, queue limits and clients that react, in virtual time."""

import json
import math
from collections import OrderedDict

import numpy as np
import pytest
import yaml

import replayer
from replayer.capacity.stored import replica_text
from replayer.core.convert import convert
from replayer.core.settings import Replica, Timing
from replayer.results.store import load_run
from replayer.runners.settings import replica_keys
from replayer.simulator.engine import Engine, Request
from replayer.simulator.hardware import configure

SMALL = {"name": "a", "rate": 5, "input_tokens": 1600, "output_tokens": 10}


@pytest.fixture
def play(tmp_path):
    def go(*clients, command=replayer.run, virtual=True, **keys):
        (tmp_path / "s.yaml").write_text(json.dumps({"duration": "2m", "clients": clients} | keys))
        go.out = tmp_path / str(len(list(tmp_path.iterdir())))
        return command(tmp_path / "s.yaml", virtual=virtual, out=go.out)

    return go


def chain(rng, blocks):
    """Runs of three blocks, each one of two that may follow the run before."""
    choices = rng.integers(0, 2, blocks // 3 + 1).tolist()
    return [(tuple(choices[: i + 1]), min(3 * i + 3, blocks)) for i in range(len(choices))]


@pytest.mark.parametrize("seed", range(10))
def test_hits_are_those_of_a_block_by_block_lru(seed):
    rng, engine = np.random.default_rng(seed), Engine(configure(Replica(kv_blocks=40)))
    free = OrderedDict.fromkeys(range(40))
    for number in range(200):
        blocks = int(rng.integers(1, 13))
        path = chain(rng, blocks)
        keys = [(path[block // 3][0], block) for block in range(blocks)]
        hit = next((i for i, key in enumerate(keys) if key not in free), blocks)
        for key in keys[:hit]:
            del free[key]
        for _ in range(blocks + 1 - hit):
            free.popitem(last=False)
        free.update(dict.fromkeys([("own", number), *reversed(keys)]))
        engine.add(request := Request(10.0 * number, 16 * blocks + 5, 1, path=path))
        engine.step()
        assert request.cached_tokens == 16 * hit


@pytest.mark.parametrize("seed", range(10))
def test_shared_blocks_all_come_back_under_pressure(seed):
    rng = np.random.default_rng(seed)
    engine = Engine(configure(Replica(kv_blocks=30, max_num_batched_tokens=40, scheduling_policy="priority")))
    requests = [
        Request(0.0, int(rng.integers(1, 200)), int(rng.integers(1, 150)), int(rng.integers(3)), chain(rng, 14))
        for _ in range(80)
    ]
    for request in requests:
        engine.add(request)
    doomed = list(rng.permutation(80)[:30])
    while engine.next_step_s < math.inf:
        engine.step()
        assert 0 <= engine.free_blocks <= 30
        if doomed and rng.random() < 0.02:
            engine.abort(requests[doomed.pop()])
    assert engine.free_blocks == 30 and engine.preemptions and engine.cache_hits


@pytest.mark.parametrize("virtual", [True, False])
def test_the_observed_hit_rate_is_the_planned_one(play, virtual):
    client = SMALL | {"rate": 30, "arrivals": "constant", "hit_rate": "60%"}
    hits = play(client, duration="1s", virtual=virtual).prefix_hits
    assert (hits.planned, hits.observed) == pytest.approx((0.58, 0.58), abs=0.01)


def test_a_history_is_served_from_the_cache(play):
    client = SMALL | {"rate": 1, "session": {"turns": 4, "think_time": "1s"}}
    hits = play(client).prefix_hits
    assert hits.observed == pytest.approx(hits.planned, abs=0.01) and hits.planned == pytest.approx(9660 / 16_060)
    rows = load_run(play.out).rows
    assert (rows.due_s - rows.groupby("session").end_s.shift()).dropna().tolist() == pytest.approx(
        [1] * (len(rows) * 3 // 4)
    )
    assert play(client, simulator={"enable_prefix_caching": False}).prefix_hits.observed == 0


def test_priority_shields_a_tenant_and_each_has_its_own_slo(play):
    vip = SMALL | {"name": "vip", "rate": 1, "priority": "high", "slo": ["ttft:p99=400ms"]}
    bulk = SMALL | {"name": "bulk", "rate": 9, "slo": ["ttft:p99=1h"]}
    fair, favoured = (
        play(vip, bulk, slo=["ttft:p99=1ms"], simulator={"max_num_seqs": 1, "scheduling_policy": policy})
        for policy in ("fcfs", "priority")
    )
    assert [(c.slo, c.verdict) for c in fair.checks] == [
        ("ttft:p99=400ms@vip", "fail"),
        ("ttft:p99=3600s@bulk", "pass"),
    ]
    assert favoured.verdict == "pass" and favoured.breakdown["tenant"].fairness == 1
    shares = [group.attainment for group in fair.breakdown["tenant"].groups]
    assert fair.breakdown["tenant"].fairness == pytest.approx(
        sum(shares) ** 2 / (2 * sum(s * s for s in shares)), abs=1e-5
    )


def test_a_queue_limit_sheds_what_erlang_b_says(play):
    limit = {"max_num_seqs": 1, "max_num_queued_reqs": 1}
    alone = play(SMALL | {"output_tokens": 100, "rate": 0.01, "arrivals": "constant"})
    load = 2 * (alone.e2e_ms.p50 / 1000 - 0.03)
    shed = play(SMALL | {"output_tokens": 100, "rate": 2}, duration="1h", simulator=limit)
    assert shed.requests.failed / shed.requests.planned == pytest.approx(load / (1 + load), abs=0.02)


@pytest.mark.parametrize("seats", [2, 100])
def test_the_queue_limit_counts_waiting_and_running_requests(seats):
    engine = Engine(configure(Replica(max_num_seqs=seats, max_num_queued_reqs=5)))
    requests = [Request(0.02 * i, 10, 500) for i in range(9)]
    for request in requests:
        engine.add(request)
    while engine.next_step_s < math.inf:
        engine.step(math.inf)
    assert [request.rejected for request in requests] == [False] * 5 + [True] * 4


def test_a_fitted_replicas_file_keeps_its_queue_limit(tmp_path):
    timing = dict.fromkeys(Timing.__struct_fields__, 1.0)
    earlier = {"format": 1, "simulator": {"max_num_seqs": 4, "max_num_queued_reqs": 6, "timing": timing}}
    (tmp_path / "earlier.yaml").write_text(yaml.safe_dump(earlier))
    replica = Replica(max_num_seqs=4, max_num_queued_reqs=10, timing=Timing(**timing))
    (tmp_path / "now.yaml").write_text(replica_text(replica, "Fitted."))
    for name in "earlier.yaml", "now.yaml":
        assert convert(replica_keys(tmp_path / name), Replica) == replica


def test_retries_prolong_an_overload(play):
    client = SMALL | {"rate": 20}
    peak = {"factor": 5, "start": "30s", "hold": "10s"}
    calm = play(client | {"retry": {"attempts": 1, "patience": "2s"}}, peak=peak, duration="5m")
    storm = play(client | {"retry": {"attempts": 6, "patience": "2s"}}, peak=peak, duration="5m")
    assert storm.attempts_per_success > 1.5 * calm.attempts_per_success
    assert calm.recovery.recovery_s < 30 < (storm.recovery.recovery_s or math.inf)


def test_recovery_takes_as_long_as_the_backlog_does_to_clear(play):
    client = SMALL | {"rate": 4, "arrivals": "constant"}
    result = play(client, peak={"factor": 5, "start": "20s", "hold": "10s"}, simulator={"max_num_seqs": 1})
    service_rps = 1 / np.median((rows := load_run(play.out).rows).prefill_s + rows.decode_s)
    assert result.recovery.recovery_s == pytest.approx((20 - service_rps) * 10 / (service_rps - 4), abs=1)


@pytest.mark.slow
def test_each_axis_finds_the_limit_of_one_seat(play):
    client, seat = SMALL | {"rate": 2, "arrivals": "constant"}, {"max_num_seqs": 1}
    service_s = play(client, simulator=seat).e2e_ms.p50 / 1000 - 0.03

    def search(*clients, **settings):
        settings |= {"step_requests": 200, "effort": "quick"}
        return play(*clients, command=replayer.capacity, simulator=seat, search=settings, slo=["e2e:p99=2s"])

    beside = search(client | {"name": "today", "rate": 5, "fixed": True}, client)
    assert beside.capacity_rps == pytest.approx(1 / service_s, rel=0.08)
    assert beside.levels["capacity"] == pytest.approx(beside.capacity_rps - 5, abs=0.05)
    assert search(client, scale_by="amplify").capacity_rps == pytest.approx(0.95 / service_s, rel=0.1)
    assert search(client, scale_by="concurrency").levels["capacity"] == pytest.approx(2 // service_s, abs=1)
    longer = search(client, scale_by="output").levels["capacity"]
    play(client, simulator=seat, output_scale=longer)
    assert load_run(play.out).rows.end_s[0] - 0.03 == pytest.approx(0.5, rel=0.05)
    # A peak of 12 s may leave a backlog of 2 s.
    assert search(client, scale_by="peak").levels["capacity"] == pytest.approx(14 / 12 / service_s / 2, rel=0.1)
