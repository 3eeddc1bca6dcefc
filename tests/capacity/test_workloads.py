"""Whatever a search can be asked, the method for a real server agrees with playing it all in virtual time."""

from functools import partial

import pytest

from replayer.capacity import conclusion, limit
from replayer.capacity.budget import effort_within
from replayer.capacity.loads import Loads
from replayer.capacity.prediction import Prediction
from replayer.capacity.search import CapacitySearch
from replayer.capacity.twin import EngineTwin
from replayer.capacity.twins import KnownServer
from replayer.core.settings import Replica
from replayer.core.slo import parse_slos
from replayer.workload.validate import validate
from tests.support.simulated import SimulatedStepRunner

pytestmark = pytest.mark.slow

HIDDEN = EngineTwin.of(Replica(gpu="a100", max_num_seqs=24), 600)
LENGTHS = {"distribution": "lognormal", "median": 600, "sigma": 0.4}
CHAT = {"name": "chat", "rate": 3, "input_tokens": LENGTHS, "output_tokens": 30}
CASES = {
    "sessions": {"clients": [CHAT | {"rate": 1, "session": {"turns": 3, "think_time": "4s"}}]},
    "prefixes": {"clients": [CHAT | {"hit_rate": 0.7, "prefix_groups": 3}]},
    "fixed": {"clients": [CHAT | {"name": "today", "fixed": True}, CHAT]},
    "tenants": {"clients": [CHAT, CHAT | {"name": "gold", "rate": 1, "slo": ["ttft:p90=200ms"]}]},
    "unstreamed": {"clients": [CHAT | {"stream": False}], "slo": ["e2e:p95=2s"]},
    "itl": {"clients": [CHAT], "slo": ["itl:p90=40ms", "errors=1%"]},
    "input": {"clients": [CHAT], "search": {"scale_by": "input"}},
    "concurrency": {"clients": [CHAT], "search": {"scale_by": "concurrency"}, "slo": ["e2e:p90=3s"]},
    "peak": {"clients": [CHAT], "search": {"scale_by": "peak"}},
}


@pytest.mark.parametrize("name", CASES)
def test_the_two_agree(name):
    scenario = validate({"duration": "4m", "slo": ["ttft:p95=500ms"]} | CASES[name])
    loads, slos = Loads(scenario, {}, None), parse_slos(scenario.slo_texts)
    effort = effort_within(240, loads, slos, scenario.search)._replace(small=3000, large=3000, steps=6)
    runner = SimulatedStepRunner(lambda plan, _: HIDDEN.play(plan), loads.workload, 240, cpu=False)
    search = CapacitySearch(
        loads, slos, scenario.search, effort, KnownServer(Replica(), 600, needs_warming=False), runner
    )
    search.run()
    found = conclusion.of_search(search, limit.of_search(search, precise=True), explain=True)
    truth = Prediction(HIDDEN, loads, slos, partial(loads.sample, requests=3000)).limit(found.level)
    assert found.interval[0] <= truth <= found.interval[1] and found.level == pytest.approx(truth, rel=0.12)
    assert found.curve and found.diagnosis


def test_no_level_passes_that_long_sessions_never_reach():
    turns = {"turns": 40, "think_time": "1s"}
    client = {"name": "a", "rate": 1, "arrivals": "constant", "input_tokens": 4, "output_tokens": 8, "session": turns}
    loads = Loads(validate({"duration": "10s", "clients": [client]}), {}, None)
    twin = EngineTwin.of(Replica(max_num_seqs=4), 600)
    prediction = Prediction(twin, loads, parse_slos(["ttft:p99=2s"]), partial(loads.sample, requests=1500))
    # Four seats cannot finish more requests a second than this, though so few sessions never queue for 2 s.
    idle = prediction.played(1).columns
    most_rps = 4 / (idle["prefill_s"] + idle["decode_s"]).min()
    assert 0.7 * most_rps < prediction.limit(loads.given, reach=0.4) < 1.05 * most_rps
