"""Generated task graphs, and the agenda that plays any graph."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from replayer.core import graph
from replayer.core.errors import InputError
from replayer.core.prefixes import Prefixes
from replayer.core.tables import Plan
from replayer.runners.shards import shards
from replayer.workload.agenda import Agenda
from replayer.workload.compose import compose
from replayer.workload.stretch import looped
from replayer.workload.validate import validate

FAN_OUT = {"fan_out": 2, "steps": 2}


def planned(agent, *, duration="1s", context_tokens=None, client=(), **keys):
    usual = {"name": "a", "rate": 1, "arrivals": "constant", "input_tokens": 100, "output_tokens": 10}
    scenario = validate({"duration": duration, "clients": [usual | {"agent": agent} | dict(client)], **keys})
    return compose(scenario, {}, context_tokens)


def waits(plan):
    return sorted(zip(*(side.tolist() for side in graph.edges(plan.rows)), strict=True))


def test_a_step_adds_its_answer_and_its_tools_results_to_the_context():
    plan = planned({"steps": 4, "first_input_tokens": 1000, "tool_time": "2s"})
    assert plan.column("input_tokens").tolist() == [1000, 1110, 1220, 1330]
    assert plan.shared_tokens.tolist() == [0, 1010, 1120, 1230]
    assert plan.column("think_s")[1:].tolist() == [2, 2, 2]
    assert waits(plan) == [(0, 1), (1, 2), (2, 3)]


def test_the_parent_waits_for_every_sub_agent_and_reads_their_answers():
    plan = planned({"steps": 2, "first_input_tokens": 1000, "sub_agents": FAN_OUT | {"first_input_tokens": 300}})
    assert plan.column("input_tokens").tolist() == [1000, 300, 410, 300, 410, 1000 + 10 + 100 + 2 * 10]
    assert waits(plan) == [(0, 1), (0, 3), (0, 5), (1, 2), (2, 5), (3, 4), (4, 5)]
    assert plan.shared_tokens.tolist() == [0, 0, 310, 0, 310, 1010]


def test_a_sub_agent_with_a_shared_context_opens_with_its_parents_history():
    plan = planned({"steps": 2, "first_input_tokens": 1000, "sub_agents": FAN_OUT | {"context": "shared"}})
    assert plan.column("input_tokens").tolist() == [1000, 1110, 1220, 1110, 1220, 1130]
    assert graph.history_sources(plan.rows).tolist() == [-1, 0, 1, 0, 3, 0]
    assert plan.shared_tokens.tolist() == [0, 1010, 1120, 1010, 1120, 1010]


def test_a_context_that_would_pass_the_limit_is_compacted_and_loses_its_cache():
    agent = {"steps": 6, "first_input_tokens": 1000, "compact_at_tokens": 1250, "compact_to_tokens": 400}
    plan = planned(agent, client={"system_prompt_tokens": 200})
    assert plan.column("input_tokens").tolist() == [1000, 1110, 1220, 400, 510, 620]
    assert plan.shared_tokens.tolist() == [0, 1010, 1120, 200, 410, 520]


def test_a_summary_must_be_shorter_than_the_limit():
    with pytest.raises(InputError, match="compact_to_tokens needs a compact_at_tokens that is larger"):
        planned({"steps": 2, "compact_at_tokens": 500, "compact_to_tokens": 500})


def test_too_many_calls_are_refused_before_they_are_made():
    with pytest.raises(InputError, match="Lower the steps, the fan-out"):
        planned({"steps": 10**4, "sub_agents": {"fan_out": 10**4, "steps": 10**4}})


def test_a_rate_moves_the_starts_and_leaves_the_tools_but_a_time_scale_moves_both():
    agent = {"steps": 2, "tool_time": "3s"}
    faster, scaled = planned(agent, duration="4s", rate=8), planned(agent, duration="4s", time_scale=0.25)
    assert (
        faster.column("due_s").tolist()
        == scaled.column("due_s").tolist()
        == np.repeat([0, 0.25, 0.5, 0.75], 2).tolist()
    )
    assert (set(faster.column("think_s")[1::2]), set(scaled.column("think_s")[1::2])) == ({3}, {0.75})


def test_an_slo_on_tasks_keeps_the_think_times_of_sessions():
    client = {
        "name": "a",
        "rate": 1,
        "input_tokens": 9,
        "output_tokens": 9,
        "session": {"turns": 2, "think_time": "3s"},
    }
    plan = compose(validate({"duration": "20s", "rate": 50, "slo": ["task:p95=9s"], "clients": [client]}), {})
    assert set(plan.rows["think_s"].dropna()) == {3}


def test_what_waited_for_a_skipped_call_waits_for_that_calls_parents():
    sub_agents = FAN_OUT | {"first_input_tokens": 900}
    plan = planned({"steps": 2, "first_input_tokens": 100, "sub_agents": sub_agents}, context_tokens=1000)
    assert plan.column("input_tokens").tolist() == [100, 900, 900, 230]
    assert waits(plan) == [(0, 1), (0, 2), (0, 3), (1, 3), (2, 3)]
    assert "A task that lost calls that way takes less time than it would whole." in plan.notes


@pytest.mark.parametrize("change", [{"amplify": 2.5}, {"window": "3s..7s"}, {"peak": {"factor": 3, "hold": "3s"}}])
def test_tasks_stay_whole_through_copies_windows_laps_and_shards(change):
    agent = {"steps": 3, "tool_time": "5s", "sub_agents": FAN_OUT}
    one, plan = waits(planned(agent)), looped(planned(agent, duration="10s", **change), 2)
    for part in (plan, *shards(plan, 3)):
        firsts = range(0, len(part.rows), 11)
        assert waits(part) == [(first + parent, first + child) for first in firsts for parent, child in one]


def random_graph(random, tasks=6):
    """With each call's parents, by row. Every call is a session of its own."""
    rows, parents = [], []
    for task in range(tasks):
        first, start_s = len(rows), task + random.random()
        for call in range(random.integers(1, 9)):
            after = np.flatnonzero(random.random(call) < 0.4).tolist()
            parents.append([first + each for each in after])
            rows.append((start_s, task, call, " ".join(map(str, after)), random.random() if call else math.nan))
    table = pd.DataFrame(rows, columns=["due_s", "task", "call", "after", "think_s"])
    return Plan(table.assign(session=table.index), tasks), parents


def played(plan, took_s):
    agenda, ending = Agenda(plan), []
    while ending or agenda.next_s < math.inf:
        if ending and min(ending)[0] <= agenda.next_s:
            ending.remove(first := min(ending))
            agenda.ended(first[1], first[0])
        else:
            due_s, i = agenda.next_s, agenda.pop()
            ending.append((due_s + took_s[i], i))
    return np.array(agenda.due_s)


@pytest.mark.parametrize("seed", range(40))
def test_a_call_is_due_its_think_time_after_the_last_of_its_parents(seed):
    plan, parents = random_graph(random := np.random.default_rng(seed))
    took_s, expected_s = random.exponential(1, len(parents)), []
    for own, row in zip(parents, plan.rows.itertuples(), strict=True):
        ready_s = max((expected_s[i] + took_s[i] for i in own), default=row.due_s)
        expected_s.append(ready_s + np.nan_to_num(row.think_s))
    assert played(plan, took_s) == pytest.approx(expected_s)


@pytest.mark.parametrize("seed", range(10))
def test_a_user_of_a_closed_loop_starts_a_task_when_all_of_the_last_has_ended(seed):
    plan, parents = random_graph(random := np.random.default_rng(seed))
    took_s = random.exponential(1, len(parents))
    due_s, tasks = pd.Series(played(replace(plan, concurrency=1), took_s)), plan.column("task")
    ends_s = (due_s + took_s).groupby(tasks).max().tolist()
    assert due_s.groupby(tasks).min().tolist() == pytest.approx([0, *ends_s[:-1]])


@pytest.mark.parametrize("seed", range(20))
def test_a_chained_tree_shares_what_the_whole_one_does(seed):
    random = np.random.default_rng(seed)
    parents = np.array([node - 1 if random.random() < 0.7 else random.integers(-1, node) for node in range(1, 31)])
    parents, ends = np.append(-1, parents), []
    for parent in parents:
        ends.append((ends[parent] if parent >= 0 else 0) + random.integers(1, 50))
    tree, nodes, copies = (
        Prefixes(parents, np.array(ends), parents < 0),
        random.integers(31, size=80),
        random.integers(2, size=80),
    )
    short, heads = tree.chained()
    assert len(set(heads)) < len(tree)
    assert (
        short.hits(heads[nodes], tree.end[nodes], copies).tolist() == tree.hits(nodes, tree.end[nodes], copies).tolist()
    )
