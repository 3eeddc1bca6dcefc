"""Task graphs and routers, through sockets."""

import json

import pandas as pd
import pytest

import replayer
from replayer.core import graph
from replayer.report.document import describe
from replayer.report.html import to_html
from replayer.report.tables import run_tables
from tests.helpers import command
from tests.scripted import DONE, answer, delta, usage

AGENT = {"steps": 2, "first_input_tokens": 300, "sub_agents": {"fan_out": 3, "steps": 2, "context": "shared"}}


@pytest.fixture
def agents(tmp_path):
    def write(tasks=2, agent=AGENT, **keys):
        client = {"name": "a", "rate": 20, "arrivals": "constant", "input_tokens": 40, "output_tokens": 4}
        scenario = {"duration": f"{tasks / 20}s", "clients": [client | {"agent": agent} | keys]}
        (path := tmp_path / "agents.yaml").write_text(json.dumps(scenario))
        return path

    return write


def by_request(server):
    """The last attempt of each."""
    return {int(call.headers["x-request-id"][16:], 16): call for call in server.load}


@pytest.mark.parametrize("workers", [1, 2])
def test_the_server_gets_each_call_after_its_parents_answers_with_their_history(serve, agents, tmp_path, workers):
    server = serve(lambda call: answer(call, gap_s=0.005))
    result = replayer.run(agents(), url=server.url, out=tmp_path / "out", workers=workers)
    rows, calls = pd.read_parquet(tmp_path / "out/requests.parquet"), by_request(server)
    assert (result.tasks.planned, result.tasks.ok, result.tasks.failed, len(calls)) == (2, 2, 0, 16)
    for first in 0, 8:
        for parent, child in (0, 1), (0, 3), (0, 5), (1, 2), (2, 7), (4, 7), (6, 7):
            assert calls[first + child].at > calls[first + parent].writes[3]
        opening = calls[first].json["messages"]
        assert all(calls[first + i].json["messages"][:1] == opening for i in range(8))
        assert [len(calls[first + i].json["messages"]) for i in range(8)] == [1, 3, 5, 3, 5, 3, 5, 3]
        assert len({calls[first + i].json["messages"][2]["content"] for i in (1, 3, 5, 7)}) == 4
    assert calls[0].prompt != calls[8].prompt
    parents, children = graph.edges(rows)
    ready_s = pd.Series(rows["end_s"].to_numpy()[parents]).groupby(children).max()
    assert rows["due_s"][ready_s.index].tolist() == pytest.approx(ready_s.tolist(), abs=1e-6)


def failing(numbers, times):
    left = dict.fromkeys(numbers, times)

    def script(call):
        if call.tokens > 1 and left.get(number := int(call.headers["x-request-id"][16:], 16)):
            left[number] -= 1
            return call.respond(500, {"error": "broken"})
        return answer(call)

    return script


def test_a_failed_call_fails_its_task_and_the_rest_is_still_sent(serve, agents, tmp_path):
    server = serve(failing([1], 1))
    result = replayer.run(agents(), url=server.url, out=tmp_path / "out", slo=["task:p50=20s", "task:p90=20s"])
    assert (result.tasks.ok, result.tasks.failed, result.requests.ok, result.ending) == (1, 1, 15, "complete")
    assert [(check.samples, check.misses) for check in result.checks] == [(2, 1), (2, 1)]
    calls = by_request(server)
    assert calls[2].json["messages"][2]["content"].startswith(calls[1].json["messages"][2]["content"])


def test_a_retried_call_saves_its_task(serve, agents, tmp_path):
    server = serve(failing([1, 8], 2))
    result = replayer.run(agents(retry={"attempts": 3, "backoff": "1ms"}), url=server.url, out=tmp_path / "out")
    assert (result.tasks.ok, result.tasks.failed, len(server.load)) == (2, 0, 20)


def test_a_call_that_never_answers_ends_at_its_timeout(serve, agents, tmp_path):
    server = serve(
        lambda call: call.pause(30) if call.headers.get("x-request-id", "")[16:].lstrip("0") == "3" else answer(call)
    )
    result = replayer.run(agents(), url=server.url, out=tmp_path / "out", timeout="2s")
    assert (result.tasks.ok, result.tasks.failed, result.requests.ok) == (1, 1, 15)


@pytest.mark.parametrize(
    ("options", "name"), [({}, "x-session-id"), ({"session_header": "X-SMG-Routing-Key"}, "x-smg-routing-key")]
)
def test_all_calls_of_a_task_have_one_session_header(serve, agents, tmp_path, transport, options, name):
    server = serve()
    for out in "one", "other":
        replayer.run(agents(), url=server.url, out=tmp_path / out, transport=transport, **options)
    by_key = pd.Series(
        [(call.headers["x-request-id"][:16], int(call.headers["x-request-id"][16:], 16) // 8) for call in server.load]
    )
    assert by_key.groupby([call.headers[name] for call in server.load]).nunique().tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("options", "client", "sent"),
    [
        ({"session_header": "none"}, {}, None),
        ({"header": ["X-Session-ID: mine"]}, {}, "mine"),
        ({}, {"headers": {"X-Session-ID": "mine"}}, "mine"),
    ],
)
def test_the_session_header_gives_way_to_the_users_own(serve, agents, tmp_path, options, client, sent):
    server = serve()
    replayer.run(agents(**client), url=server.url, out=tmp_path / "out", **options)
    assert {call.headers.get("x-session-id") for call in server.load} == {sent}


def test_a_lone_request_has_no_session_header(serve, play):
    play((server := serve()).url)
    assert not any("x-session-id" in call.headers for call in server.calls)


@pytest.mark.parametrize("flags", [("--session-header", "a: b"), ("--replica-header", "Set-Cookie")])
def test_a_bad_header_name_is_refused(serve, agents, tmp_path, flags):
    done = command("run", agents(), "--url", serve().url, "--out", tmp_path / "out", *flags)
    assert done.returncode == 2 and flags[0] in done.stderr


def test_a_reply_header_names_each_requests_replica(serve, play, transport, monkeypatch):
    def script(call):
        name = "<b>pod sk-secret-key-123" if call.tokens == 3 else "pod-a"
        call.start(200, {"transfer-encoding": "chunked", "X-Pod": name})
        call.write(*(delta(content=f"w{i}") for i in range(call.tokens)), delta("length"), usage(9, call.tokens), DONE)
        call.end()

    monkeypatch.setenv("REPLAYER_API_KEY", "sk-secret-key-123")
    run = play(serve(script).url, [(0, 9, 2), (1, 9, 3), (2, 9, 2)], replica_header="x-pod", transport=transport)
    assert run.rows["replica"].tolist() == ["pod-a", "<b>pod ***", "pod-a"]
    groups = run.result.breakdown["replica"].groups
    assert [(group.name, group.requests) for group in groups] == [("<b>pod ***", 1), ("pod-a", 2)]
    assert run.result.manifest.server.replicas == 2
    assert "&lt;b&gt;pod" in (page := to_html(describe(run.result), [*run_tables(run.result)])) and "<b>pod" not in page


def test_a_task_slo_needs_tasks(tmp_path):
    done = command("run", "quickstart", "--virtual", "--slo", "task:p95=90s", "--out", tmp_path / "out")
    assert done.returncode == 2 and "is for tasks, and this workload has none" in done.stderr
