"""WEKA's conversations as tasks."""

import json

import numpy as np
import pytest
import yaml

import replayer
from replayer.traces import read_trace
from tests.helpers import command
from tests.traces.graphs import lines, planned, sent_s, waits


def call(name, t, took_s, ids=(1,)):
    return {"t": t, "type": "s", "in": 64 * len(ids), "out": name, "hash_ids": list(ids), "api_time": took_s}


def talk(*, absolute=False, name="talk"):
    def agent(t, *entries):
        moved = [each | {"t": each["t"] - t * (not absolute)} for each in entries]
        return {"t": t, "type": "subagent", "requests": moved}

    return {
        "id": name,
        "hash_id_scope": "local",
        "requests": [
            call(1, 0, 2, [1, 2]),
            agent(3, call(2, 3, 1, [1, 2, 3]), agent(5, call(3, 5, 1, [7]), call(4, 12, 1)), call(5, 14, 1)),
            agent(4, call(6, 4, 2, [8])),
            call(7, 8, 1, [1, 2, 9]),
            agent(10, call(8, 10, 50)),
            call(9, 20, 1),
        ],
    }


WAITS = {
    1: ([], None),
    2: ([1], 1),
    3: ([2], 1),
    4: ([3], 6),
    5: ([2, 4], 1),
    6: ([1], 2),
    7: ([1, 6], 2),
    8: ([7], 1),
    9: ([5, 7], 5),
}


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "talk.json").write_text(json.dumps(talk()))
    return path


@pytest.mark.parametrize("absolute", [False, True])
def test_waits_and_sharing(file, absolute):
    file.write_text(json.dumps(talk(absolute=absolute), indent=1))
    plan = planned(file)
    assert waits(plan) == WAITS
    assert (plan.rows["task"].nunique(), plan.rows["session"].nunique()) == (1, 5)
    shared = dict(zip(plan.column("output_tokens").tolist(), plan.shared_tokens.tolist(), strict=True))
    assert [shared[name] for name in (1, 2, 3, 6, 7)] == [0, 128, 0, 0, 128]


def test_calls_that_overlap_stay_parallel_and_a_missing_duration_comes_from_the_think_time(file):
    calls = [call(1, 0, None), call(2, 5, 10) | {"think_time": 3}, call(3, 6, 1), call(4, 16, 1)]
    file.write_text(json.dumps({"requests": calls}))
    assert waits(planned(file)) == {1: ([], None), 2: ([1], 3), 3: ([1], 4), 4: ([2, 3], 1)}


def recorded(entries, zero_s=0):
    for each in entries:
        if "requests" in each:
            yield from recorded(each["requests"], each["t"])
        else:
            yield (each["in"], each["out"]), (zero_s + each["t"], each["api_time"])


@pytest.mark.parametrize("name", ["weka-subagents/trace_0277", "weka-agentic/trace_0012", "weka-agentic/trace_0015"])
def test_a_server_as_fast_as_the_recorded_one_repeats_the_timeline(public_traces, name):
    path = public_traces / f"{name}.json"
    calls, plan = dict(recorded(json.loads(path.read_text())["requests"])), planned(path)
    times_s, took_s = np.array([calls[tuple(each)] for each in plan.rows[["input_tokens", "output_tokens"]].values]).T
    assert len(calls) == len(plan.rows)
    np.testing.assert_allclose(sent_s(plan, took_s), times_s, atol=1e-5)


def test_the_published_sub_agents(public_traces):
    rows = read_trace(public_traces / "weka-subagents").rows
    assert (len(rows), rows["output_tokens"].sum(), rows["input_tokens"].sum()) == (53, 31_862, 2_576_410)
    sizes = rows["session"].value_counts()
    assert (len(sizes), sizes["trace_0277"], rows["task"].nunique()) == (5, 9, 1)


def test_conversations_with_one_id_are_separate_tasks(tmp_path):
    (tmp_path / "a.jsonl").write_text(lines([talk(), talk()]))
    (tmp_path / "b.jsonl").write_text(lines([talk()]))
    plan = planned(tmp_path)
    assert (plan.rows["task"].nunique(), plan.rows["session"].nunique()) == (3, 15)
    assert plan.shared_tokens.sum() == 3 * planned(tmp_path / "b.jsonl").shared_tokens.sum()


def scenario(file, duration=None, **client):
    content = {"clients": [{"name": "c", "trace": file.name, **client}]} | ({"duration": duration} if duration else {})
    (path := file.with_name("scenario.yaml")).write_text(yaml.safe_dump(content))
    return path


def test_without_waiting_calls_keep_their_times(file):
    plan = planned(scenario(file, wait_for_answers=False))
    assert (plan.column("due_s").tolist(), "think_s" in plan.rows) == ([0, 3, 4, 5, 8, 10, 12, 14, 20], False)


def test_a_rate_starts_whole_tasks_that_share_nothing_and_keep_their_waits(file):
    once = planned(file)
    for plan in planned(scenario(file, "10s", rate=2)), planned(file, rate=18, loop="10s"):
        assert (len(plan.rows), plan.rows["due_s"].nunique(), plan.rows["session"].nunique()) == (180, 20, 100)
        np.testing.assert_allclose(plan.column("think_s"), np.tile(once.column("think_s"), 20))
        assert plan.shared_tokens.sum() == 20 * once.shared_tokens.sum()


def test_what_waited_for_a_skipped_call_waits_for_its_parents(file):
    found = {name: parents for name, (parents, _) in waits(planned(file, context_tokens=190)).items()}
    assert found == {1: [], 3: [1], 4: [3], 5: [1, 4], 6: [1], 8: [1, 6], 9: [1, 5, 6]}


def test_commands(file, tmp_path):
    done = command(
        "run", file, "--virtual", "--rate", 9, "--loop", "30s", "--slo", "task:p95=1s", "--out", tmp_path / "run"
    )
    assert (done.returncode, "30 of 30 tasks" in done.stdout) == (1, True), done.stderr
    trace = replayer.load_trace(file)
    assert waits(planned(trace)) == WAITS
