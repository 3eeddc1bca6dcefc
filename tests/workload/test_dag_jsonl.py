"""AIPerf's dag_jsonl."""

import pytest

import replayer
from replayer.core.errors import InputError
from replayer.workload.messages import unpacked
from tests.helpers import command
from tests.scripted import DONE, delta, usage
from tests.traces.graphs import lines, planned, waits

TOOL = {"type": "function", "function": {"name": "look"}}


def turn(number, **more):
    return {"messages": [{"role": "user", "content": f"q{number}".ljust(40, ".")}], "max_tokens": number, **more}


def session(name, *turns, **more):
    return {"session_id": name, "turns": list(turns), **more}


GRAPH = [
    session("helper", turn(11), turn(12, delay=250)),
    session(
        "root",
        turn(
            2, spawns=[{"children": ["slow"], "join_at": 2}, "helper"], forks=[{"child": "aside", "background": True}]
        ),
        turn(3, delay=100, tools=[TOOL], extra={"temperature": 0.5}),
        turn(4, forks=["end"]),
        pre_session_spawns=["early"],
    ),
    *(session(name, turn(number)) for name, number in {"slow": 13, "aside": 14, "end": 15, "early": 16}.items()),
]


@pytest.fixture
def plan_of(tmp_path):
    def plan_of(rows, **flags):
        (tmp_path / "dag.jsonl").write_text(lines(rows))
        return planned(tmp_path / "dag.jsonl", **flags)

    return plan_of


def test_forks_spawns_and_joins(plan_of):
    plan = plan_of(GRAPH)
    assert waits(plan) == {
        16: ([], None),
        2: ([], 0),
        14: ([2], 0),
        13: ([2], 0),
        11: ([2], 0),
        12: ([11], 0.25),
        3: ([2, 12], 0.1),
        4: ([3, 13], 0),
        15: ([4], 0),
    }
    inputs = dict(zip(plan.column("output_tokens").tolist(), plan.column("input_tokens").tolist(), strict=True))
    assert inputs == {16: 10, 2: 10, 14: 22, 13: 10, 11: 10, 12: 31, 3: 22, 4: 35, 15: 49}
    assert (plan.rows["task"].nunique(), plan.rows["session"].nunique()) == (1, 6)


def test_each_arrival_opens_a_task(plan_of):
    plan = plan_of([*(session(f"s{n}", turn(1)) for n in range(300)), *GRAPH], rate=309, duration="2s")
    assert plan.rows.groupby("task").size().value_counts().to_dict() == {1: 600, 9: 2}
    assert plan.rows.groupby("session")["task"].nunique().max() == 1


def test_rounds_start_a_session_afresh_each_time(plan_of):
    leaves = [session("a", turn(1)), session("b", turn(2))]
    boss = session("boss", orchestrator=True, spawns=["a", "b"], rounds=3, think_time_ms=500)
    rows = plan_of([boss, *leaves]).rows
    assert rows["after"].tolist() == ["", "", "0 1", "0 1", "2 3", "2 3"]
    assert (rows["think_s"].tolist()[1:], rows["session"].nunique()) == ([0, 0.5, 0.5, 0.5, 0.5], 6)
    boss = {"session_id": "boss", "orchestrator": True, "rounds": [{"spawns": ["b"]}, {"spawns": ["a"]}]}
    assert waits(plan_of([boss, *leaves])) == {2: ([], None), 1: ([2], 0)}


@pytest.mark.parametrize(("mode", "counts"), [("message_array", [1, 1]), ("deltas", [1, 2])])
def test_sessions_that_bring_their_own_answers(plan_of, mode, counts):
    plan = plan_of([session("a", turn(1), turn(2), context_mode=f"{mode}_with_responses")])
    assert [len(unpacked(each)["messages"]) for each in plan.texts] == counts
    assert not plan.column("history").any()


@pytest.mark.parametrize(("limit", "code"), [("300ms", 1), ("5s", 0)])
def test_an_slo_on_tasks(tmp_path, limit, code):
    (path := tmp_path / "dag.jsonl").write_text(lines(GRAPH))
    flags = "--rate", 9, "--duration", "99s", "--slo", f"task:p95={limit}", "--out", tmp_path / "out"
    done = command("run", path, "--virtual", *flags)
    assert (done.returncode, "99 of 99 tasks" in done.stdout) == (code, True), done.stderr


def test_a_profile_has_the_lengths(tmp_path):
    (path := tmp_path / "dag.jsonl").write_text(lines(GRAPH))
    found = replayer.profile(path, out=tmp_path / "out")
    assert (found.requests, found.rate_rps, found.input_tokens.p50, found.output_tokens.p50) == (9, None, 22, 12)


def test_a_deep_chain(plan_of):
    rows = [session(f"s{n}", turn(1, forks=[f"s{n + 1}"] if n < 2999 else [])) for n in range(3000)]
    assert plan_of(rows).column("input_tokens")[-1] == 11 * 2999 + 10


DOUBLING = [session(f"s{n}", *[turn(1, spawns=[f"s{n + 1}"] if n < 99 else [])] * 2) for n in range(100)]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([session("a", turn(1, spawns=["b"])), session("b", turn(1, forks=["a"]))], "'a' -> 'b' -> 'a' form a cycle"),
        ([session("a", turn(1, spawns=["b"]))], "the session 'a' starts 'b', which is missing"),
        ([*GRAPH, GRAPH[0]], "two sessions have the id 'helper'"),
        ([session("a", turn(1, forks=["b"]), turn(1))], "line 1 .* turn 0 forks 'b', which ends the session"),
        ([session("a", turn(1, spawns=[{"children": ["b"], "join_at": 1}]))], "join_at 1, which is no later turn"),
        ([*GRAPH, session("a", turn(1, spawn=["b"]))], "line 7 .* unknown field `spawn`"),
        ([*GRAPH, session("a", turn(1, messages=[{"content": "secret"}]))], "line 7: each message needs"),
        (DOUBLING, "add over 1,000,000 calls.*'s0'"),
        ([session("a", orchestrator=True, spawns=["b"], rounds=10**12), session("b", turn(1))], "add over"),
    ],
)
def test_faults_are_named(plan_of, rows, message):
    with pytest.raises(InputError, match=message) as caught:
        plan_of(rows)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_fork_has_its_parents_real_answers_and_tools(tmp_path, serve, workers):
    def answer(call):
        call.stream(delta(content=f"a{call.tokens}"), delta("stop"), usage(50, 1), DONE)

    server = serve(routes={"/chat/completions": answer, "/v1/models": {"data": [{"id": "m", "owned_by": "vllm"}]}})
    (path := tmp_path / "dag.jsonl").write_text(lines(GRAPH))
    flags = "--rate", 50, "--workers", workers, "--out", tmp_path / "out"
    done = command("run", path, "--url", server.url, *flags)
    assert "1 of 1 tasks" in done.stdout, done.stderr
    sent = {call.tokens: call.json for call in server.calls if call.path.endswith("completions")}
    said = {number: [each["content"].rstrip(".") for each in sent[number]["messages"]] for number in (13, 14, 15)}
    assert said == {13: ["q13"], 14: ["q2", "a2", "q14"], 15: ["q2", "a2", "q3", "a3", "q4", "a4", "q15"]}
    assert [number for number in sorted(sent) if sent[number].get("tools") == [TOOL]] == [3, 4, 15]
    assert [number for number in sent if sent[number].get("temperature") == 0.5] == [3]
    assert not any("forks" in body or "spawns" in body for body in sent.values())
