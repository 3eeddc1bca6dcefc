"""When a step counts, and what the probes play."""

import numpy as np
import pytest

from replayer.capacity import probes
from replayer.capacity.loads import Loads
from replayer.capacity.measurer import Measurer
from replayer.capacity.recording import Recording
from replayer.capacity.twin import EngineTwin
from replayer.core.settings import Replica, Search
from replayer.core.slo import parse_slos
from replayer.workload.validate import validate
from tests.queues import made_run

SLOS = parse_slos(["ttft:p99=1s"])
RUNS = {
    "good": {},
    "late": {"lag_s": 0.5},
    "down": {"outcome": "http_error", "status": 503},
    "shedding": {
        "outcome": np.where(np.arange(100) % 5, "ok", "rejected"),
        "status": np.where(np.arange(100) % 5, 200, 429),
    },
}


class Runner:
    """Gives what `play` makes of each plan, and keeps the search's clock."""

    def __init__(self, play, seconds=600.0):
        self._play, self._left_s, self.spoiled, self.plans = play, seconds, [], []

    def left_s(self):
        return self._left_s

    def play(self, role, level, plan, limit_s):
        self.plans.append(plan)
        recording = Recording(len(self.plans), role, level, self._play(plan))
        self._left_s -= recording.length_s
        return recording

    def spoil(self, recording, cause):
        self.spoiled.append(cause)

    def wait_for_server(self):
        pass


def scripted(*names):
    runs = (made_run(np.full(100, 0.6), **RUNS[name]) for name in names)
    return Runner(lambda _: next(runs))


@pytest.mark.parametrize(
    ("runs", "spoiled", "counted"),
    [
        (["good"], [], 1),
        (["late", "good"], ["generator"], 2),
        (["late", "late"], ["generator"] * 2, None),
        (["down", "down", "good"], ["outage"] * 2, 3),
        (["shedding", "good"], ["outage"], 2),
        (["shedding", "shedding"], ["outage"], 2),
    ],
)
def test_a_spoiled_step_is_played_again(runs, spoiled, counted):
    runner = scripted(*runs)
    recording = Measurer(runner, SLOS).measure("busy", 10, None, 60)
    assert (runner.spoiled, recording and recording.number) == (spoiled, counted)


def test_failures_that_came_twice_are_believed_at_once_from_that_load_up():
    runner = scripted(*["shedding"] * 5)
    measure = Measurer(runner, SLOS).measure
    assert [measure("busy", level, None, 60).number for level in (10, 12, 5)] == [2, 3, 5]


@pytest.mark.parametrize("max_rate", [None, 20])
def test_the_probes_fill_the_seats_within_their_share_of_the_time_and_the_highest_rate(max_rate):
    lengths = {"distribution": "lognormal", "median": 300, "sigma": 0.5}
    clients = [{"name": "a", "rate": 2, "input_tokens": lengths, "output_tokens": 100}]
    loads = Loads(validate({"duration": "5m", "clients": clients}), {}, None)
    runner = Runner(EngineTwin.of(Replica(max_num_seqs=8), 600).play)
    alone, *volleys = probes.probe(loads, Search(max_rate=max_rate), Measurer(runner, SLOS), 2000)
    assert (alone.columns.due_s[1:] >= alone.columns["end_s"][:-1]).all() and np.ptp(
        alone.columns["input_tokens"]
    ) > 600
    assert volleys[-1].in_flight.max() > 8 and runner.left_s() > 0.8 * 600
    assert all(np.diff(each.columns.due_s).min() > 0.99 / (max_rate or 400) for each in volleys)
