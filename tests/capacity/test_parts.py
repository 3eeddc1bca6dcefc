import math
from functools import partial

import numpy as np
import pytest

from replayer.analysis.samples import Columns
from replayer.capacity import periods
from replayer.capacity.comparison import Comparison
from replayer.capacity.estimate import FAR, Observation, belief, change, decline
from replayer.capacity.loads import Loads, Sample
from replayer.capacity.prediction import Prediction, TwinRun
from replayer.capacity.recording import Recording
from replayer.capacity.twin import EngineTwin
from replayer.core.settings import Replica
from replayer.core.slo import parse_slos
from replayer.workload.clients import read_files
from replayer.workload.load import load_scenario
from tests.helpers import write_trace

SLOS = parse_slos(["ttft:p99=800ms"])
TWIN = EngineTwin.of(Replica(gpu="a100"), 600)


def loads_of(path, gaps_ms):
    scenario = load_scenario(write_trace(path / "t.jsonl", [(int(ms), 1500, 20) for ms in np.cumsum(gaps_ms)]))
    return Loads(scenario, read_files(scenario), None)


def test_the_interval_holds_the_limit_about_as_often_as_it_says():
    held = []
    for seed in range(40):
        random = np.random.default_rng(seed)
        places, scatter = random.normal(0, 0.05, 8), random.uniform(0.01, 0.08)
        seen = [Observation(i, x, x + random.normal(0, scatter), 1) for i, x in enumerate(places)]
        found = belief(seen, math.exp(random.normal(0, 0.05)), 0.1)
        held.append(found.quantile(0.02) < 1 < found.quantile(0.98))
    assert np.mean(held) >= 0.9


def test_one_wild_period_sets_no_ceiling_but_several_do():
    passing = [Observation(i, math.log(0.8), math.log(0.8), 1) for i in range(5)]
    failing = [Observation(i, math.log(0.85), FAR, 1) for i in range(7)]
    assert belief(passing + failing[:1], 1, 0).quantile(0.5) == pytest.approx(1, abs=0.03)
    assert belief(passing + failing, 1, 0).quantile(0.5) < 0.86


def test_a_change_is_told_from_scatter():
    def found(seed, step):
        noise = np.random.default_rng(seed).normal(0, 0.02, 10)
        return change([Observation(i + 1, 0, each + step * (i >= 5), 1) for i, each in enumerate(noise)])

    assert sum(bool(found(seed, 0)[0]) for seed in range(100)) <= 3
    assert found(0, 0.15) == (6, pytest.approx(-0.15, abs=0.03))


def test_a_steady_decline_is_followed_past_the_last_period():
    def found(seed, slope):
        noise = np.random.default_rng(seed).normal(0, 0.02, 11)
        return decline([Observation(i, 0, each + slope * i, 1) for i, each in enumerate(noise)])

    assert sum(bool(found(seed, 0)[0]) for seed in range(100)) <= 10 and found(0, -0.015) == (0, 0)
    assert found(0, 0.015) == pytest.approx((-0.15, -0.12), abs=0.04)


@pytest.mark.parametrize("seed", range(3))
def test_a_period_holds_the_worst_burst_and_skipping_idle_time_changes_no_latency(tmp_path, seed):
    random = np.random.default_rng(seed)
    gaps_ms, burst = random.exponential(5000, 4000), random.integers(500, 3500)
    gaps_ms[burst : burst + 40] = 20
    whole = TwinRun(TWIN, Sample(loads_of(tmp_path, gaps_ms).workload), SLOS)
    period = periods.choose(whole, periods.nearness(whole, SLOS), 30, random)
    first, last = period.rows
    assert first <= burst and burst + 38 <= last and period.plan.duration_s <= 31
    replayed_s = TwinRun(TWIN, Sample(period.plan), SLOS).columns.measured("ttft")
    assert replayed_s[:-5] == pytest.approx(whole.columns.measured("ttft")[first : last - 5], abs=1e-6)


@pytest.mark.parametrize("slowdown", [0.8, 1.02, 1.5])
def test_a_comparison_finds_how_much_slower_the_server_is(tmp_path, slowdown):
    plan = loads_of(tmp_path, np.random.default_rng(0).exponential(300, 300)).workload
    run = TWIN.replay(Recording(1, "busy", 3, TWIN.play(plan)), slowdown)
    match = Comparison(Recording(1, "busy", 3, run), TWIN, SLOS).match(SLOS[0])
    assert math.exp(match.log_slowdown) == pytest.approx(slowdown, rel=0.03)


@pytest.mark.slow
def test_a_sample_of_a_long_trace_has_the_limit_of_the_whole(tmp_path):
    gaps_ms = np.random.default_rng(0).exponential(1000, 24_000)
    gaps_ms[9000:9600] /= 3
    loads = loads_of(tmp_path, gaps_ms)
    assert len(loads.sample(1, 6000).plan.rows) < 8000
    part, whole = (Prediction(TWIN, loads, SLOS, partial(loads.sample, requests=n)).limit(1.5) for n in (6000, 30_000))
    assert part == pytest.approx(whole, rel=0.05)


def test_several_replicas_take_the_requests_in_turn(tmp_path):
    plan = loads_of(tmp_path, np.full(100, 60)).workload
    worst_s = [
        Columns(EngineTwin.of(TWIN.replica, 600, count).play(plan), np.ones(100, bool)).measured("ttft").max()
        for count in (1, 100)
    ]
    alone = Columns(TWIN.play(plan), np.ones(100, bool)).measured("ttft")[0]
    assert worst_s[1] == pytest.approx(alone) and worst_s[0] > 10 * alone
