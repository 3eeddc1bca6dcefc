"""The columns `task`, `call` and `after`, as people write them and as `compose` does."""

import numpy as np
import pandas as pd
import pytest
import yaml

import replayer
from replayer.core import graph
from replayer.traces.task_graph import GraphError, in_order
from tests.traces.graphs import lines, planned, waits

HEADER = "timestamp_ms,input_tokens,output_tokens,task,call,after,think_s\n"


def random_graph(random, size):
    return [sorted(set(random.integers(n, size=random.integers(4)).tolist())) if n else [] for n in range(size)]


@pytest.mark.parametrize("seed", range(20))
def test_the_order_has_parents_first_and_a_named_cycle_is_one(seed):
    random = np.random.default_rng(seed)
    moved, parents = random.permutation(9).tolist(), [[] for _ in range(9)]
    for child, own in enumerate(random_graph(random, 9)):
        parents[moved[child]] = [moved[each] for each in own]
    order = in_order(parents, "012345678", "call")
    assert sorted(order) == list(range(9))
    assert all(order.index(parent) < order.index(child) for child in order for parent in parents[child])
    child = next(each for each in reversed(order) if parents[each])
    parents[parents[child][0]].append(child)
    with pytest.raises(GraphError, match="form a cycle") as caught:
        in_order(parents, "012345678", "call")
    named = [int(each) for each in str(caught.value) if each.isdigit()]
    assert named[0] == named[-1]
    assert all(named[i + 1] in parents[named[i]] for i in range(len(named) - 1))


@pytest.mark.parametrize("seed", range(12))
def test_any_ids_in_any_order(tmp_path, seed):
    random, path = np.random.default_rng(seed), tmp_path / "calls"
    parents, form = random_graph(random, 150), [list, " ".join, ", ".join][seed % 3]
    ids = [f"step-{each}" for each in random.permutation(150)]
    rows = [
        {"timestamp_ms": 0, "input_tokens": 9, "output_tokens": n + 1, "task": "t", "call": ids[n]}
        | ({"after": form([ids[each] for each in parents[n]]), "think_s": n} if parents[n] else {})
        for n in random.permutation(150).tolist()
    ]
    frame = pd.DataFrame(rows)
    [lambda: path.write_text(lines(rows)), lambda: frame.to_csv(path), lambda: frame.to_parquet(path)][seed // 4]()
    assert waits(planned(path)) == {
        n + 1: ([each + 1 for each in own], n if own else None) for n, own in enumerate(parents)
    }


def test_waits_default_to_the_recorded_gaps(tmp_path):
    (path := tmp_path / "a.csv").write_text(HEADER + "5000,9,3,t,the end,a b,\n0,9,1,t,a,,\n2000,9,2,t,b,,\n")
    assert waits(planned(path)) == {1: ([], None), 2: ([], 2), 3: ([1, 2], 3)}


def test_a_deep_chain_whose_after_first_appears_late(read):
    row = {"timestamp_ms": 0, "input_tokens": 9, "output_tokens": 1, "task": 1}
    rows = [row | {"call": n} | ({"after": [n + 1]} if 200 < n < 4999 else {}) for n in range(5000)]
    assert (read(lines(rows)).rows["after"] != "").sum() == 4798


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("0,9,1,t,a,b,\n0,9,1,t,b,a,\n", "the calls 'a' -> 'b' -> 'a' form a cycle"),
        ("0,9,1,t,a,a,\n", "the calls 'a' -> 'a' form a cycle"),
        ("0,9,1,t,a,x,\n", "the call 'a' waits for 'x', which is missing"),
        ("0,9,1,t,a,,\n0,9,1,t,a,,\n", "two calls have the id 'a'"),
    ],
)
def test_faults_are_named(read, refusal, rows, message):
    content = f"{HEADER}{rows}0,9,7,good,x,,\n"
    assert message in refusal(content)
    assert "task 't'" in refusal(content)
    assert read(content, skip_bad_rows=True).rows["output_tokens"].tolist() == [7]


def test_a_column_named_task_is_not_enough(read):
    row = {"timestamp_ms": 0, "input_tokens": 9, "output_tokens": 1}
    assert read(lines([row | {"task": {"kind": "qa"}}] * 2)).rows.equals(read(lines([row] * 2)).rows)


@pytest.mark.parametrize("seed", range(9))
def test_a_written_plan_reads_back_the_same(tmp_path, seed):
    lengths = {"rate": 2, "input_tokens": {"distribution": "uniform", "min": 50, "max": 900}, "output_tokens": 20}
    subs = {"chance": 0.4, "fan_out": 3, "steps": 2} | ({"context": "shared"} if seed % 2 else {})
    clients = [
        {"name": "a", "agent": {"steps": 5, "sub_agents": subs}, "system_prompt_tokens": 40, **lengths},
        {"name": "b", "session": {"turns": 3}, **lengths},
        {"name": "c", **lengths},
    ]
    (path := tmp_path / "mix.yaml").write_text(yaml.safe_dump({"seed": seed, "duration": "10s", "clients": clients}))
    out, limit = tmp_path / f"plan.{['csv', 'jsonl', 'parquet'][seed % 3]}", 2500 if seed > 5 else None
    replayer.compose(path, out=out, context_tokens=limit)
    plan, again = planned(path, limit), planned(out)
    assert (plan.column("after") != "").any()
    for read_off in graph.edges, graph.openers, graph.earlier_turns, graph.history_sources:
        np.testing.assert_array_equal(read_off(again.rows), read_off(plan.rows))
    for name in "input_tokens", "output_tokens", "think_s", "history":
        np.testing.assert_allclose(again.column(name), plan.column(name), err_msg=name)
    np.testing.assert_allclose(again.column("due_s"), plan.column("due_s") - plan.column("due_s")[0], atol=2e-6)
    assert again.shared_tokens.tolist() == plan.shared_tokens.tolist()


def test_a_window_and_a_loop_keep_tasks_whole(tmp_path):
    rows = (f"{n}000,9,1,t{n},a,,\n{n + 5}000,9,2,t{n},b,a,\n" for n in range(10))
    (path := tmp_path / "a.csv").write_text(HEADER + "".join(rows))
    assert planned(path, window="3s..7s").rows.groupby("task").size().tolist() == [2] * 4
    assert set(planned(path, loop="20s").rows.groupby("task").size()) == {2}


def test_a_window_that_cuts_a_task_still_writes_a_sound_file(tmp_path):
    (path := tmp_path / "a.csv").write_text(HEADER + "0,9,1,t,a,,\n2000,9,2,t,b,a,1\n5000,9,3,t,c,a b,2\n")
    replayer.compose(path, window="1s..", out=tmp_path / "plan.csv")
    assert waits(planned(tmp_path / "plan.csv")) == {2: ([], None), 3: ([2], 2)}
