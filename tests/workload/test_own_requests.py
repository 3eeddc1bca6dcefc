"""What a server receives of a user's own requests, and what a result says of them."""

import json

import numpy as np
import pytest

import replayer
from replayer.core.errors import InputError
from replayer.workload.served import as_served, with_counts
from tests.helpers import command
from tests.scripted import DONE, delta, usage
from tests.workload.test_request_files import FORTY, TOOL, asks, lines, planned, user

PINS = {"ignore_eos": True, "min_tokens": 6}
MEASURING = {"model": "m", "stream": True, "stream_options": {"include_usage": True}}
RULES = {"role": "system", "content": "Keep to the timetable, and never guess a fare. " * 4}


def natural(call):
    """It counts every prompt as 500 tokens, and stops after three unless it is forced on."""
    tokens = call.tokens if call.json.get("ignore_eos") or call.tokens == 1 else 3
    said = [delta(content=f"r{len(call.json['messages'])} ") for _ in range(tokens)]
    call.stream(*said, delta("stop" if tokens == 3 else "length"), usage(500, tokens), DONE)


@pytest.fixture
def server(serve):
    return serve(routes={"/chat/completions": natural, "/v1/models": {"data": [{"id": "m", "owned_by": "vllm"}]}})


def load(server):
    calls = (call for call in server.calls if call.path.endswith("completions") and call.tokens != 1)
    return [call.json for call in sorted(calls, key=lambda call: call.headers["x-request-id"])]


@pytest.mark.parametrize("workers", [1, 2])
def test_bodies_go_as_they_are_with_only_what_measuring_needs(tmp_path, server, workers):
    bodies = [
        asks("Quayside?", max_tokens=12, temperature=0, tools=[TOOL], tool_choice="auto", thinking_token_budget=4),
        asks("Ports?", max_completion_tokens=50, response_format={"type": "json_object"}),
        asks("No limit?"),
    ]
    path, out = lines(tmp_path / "a", *bodies, {"prompt": "Recorded?", "output_tokens": 6}), tmp_path / "out"
    done = command("run", path, "--rate", 20, "--url", server.url, "--workers", workers, "--out", out, "--json")
    assert load(server) == [body | MEASURING for body in (*bodies, asks("Recorded?", max_tokens=6, **PINS))]
    result = json.loads(done.stdout)
    assert result["lengths"]["mean"] == {"input": 500, "output": (3 * 3 + 6) / 4}
    assert not any("stray" in warning for warning in result["warnings"])
    added = result["manifest"]["client"]["added_fields"]
    assert set(added) == {*MEASURING, *PINS, "max_tokens", "messages"} and ", ".join(added) in done.stderr
    stored = b"".join(file.read_bytes() for file in out.rglob("*") if file.is_file())
    assert b"Quayside" not in stored + done.stderr.encode()


def test_the_prompts_key_pins_limits_but_not_with_a_grammar(tmp_path, server):
    bodies = asks("A", max_tokens=6, seed=1), asks("B", max_tokens=6, guided_regex="a+")
    lines(tmp_path / "a", *bodies)
    (tmp_path / "s.yaml").write_text("{duration: 0.1s, clients: [{name: c, rate: 20, arrivals: constant, prompts: a}]}")
    replayer.run(tmp_path / "s.yaml", url=server.url, out=tmp_path / "out")
    assert load(server) == [bodies[0] | MEASURING | PINS, bodies[1] | MEASURING]


def test_a_turn_carries_the_servers_own_answers(tmp_path, server):
    path = lines(tmp_path / "a", {"system": "S", "turns": ["A", "B", "C"]})
    replayer.run(path, rate=50, url=server.url, out=tmp_path / "out")
    answers = [{"role": "assistant", "content": f"r{count} " * 3} for count in (2, 4)]
    whole = [{"role": "system", "content": "S"}, user("A"), answers[0], user("B"), answers[1], user("C")]
    assert [body["messages"] for body in load(server)] == [whole[:2], whole[:4], whole]


def test_reuse_keeps_shared_tools_and_changes_a_requests_own(tmp_path, server):
    def tool(name):
        return {"type": "function", "function": {"name": name, "description": f"{name} does a thing. " * 9}}

    rows = [{"messages": [RULES, user(f"{i}?")], "tools": [tool("all" if i < 3 else f"only{i}")]} for i in range(5)]
    replayer.run(lines(tmp_path / "a", *rows), rate=100, duration="0.15s", url=server.url, out=tmp_path / "out")
    sent = load(server)
    assert len({json.dumps(body) for body in sent}) == 15 and all(body["messages"][0] == RULES for body in sent)
    tools = [json.dumps(body["tools"]) for body in sent]
    assert tools.count(json.dumps([tool("all")])) == 9 and len(set(tools)) == 1 + 6


def test_nothing_is_sent_if_the_api_cannot_carry_a_row(tmp_path, server):
    path = lines(tmp_path / "a", asks("A"), asks("B", tools=[TOOL]))
    with pytest.raises(InputError, match=r"a, line 2: .*'tools'"):
        replayer.run(path, url=server.url, api="completions", out=tmp_path / "out")
    assert not server.calls


def test_a_twin_plays_the_lengths_that_the_server_counted(tmp_path):
    plan = planned(lines(tmp_path / "a", *(asks(FORTY, max_tokens=(2000, 8)[i % 2]) for i in range(400))))
    counts = np.where(plan.rows["output_tokens"] == 8, 8, np.resize([10, 10, 30, 30], 400))
    seen = plan.rows.assign(outcome="ok", prompt_tokens=25, completion_tokens=counts).head(40)
    rows = as_served(plan, seen).rows
    assert set(rows["input_tokens"]) == {25} and set(rows["output_tokens"][1::2]) == {8}
    assert set(rows["output_tokens"][::2]) == {10, 30}
    assert rows["output_tokens"][::2].mean() == pytest.approx(20, abs=2)
    assert with_counts(seen)["output_tokens"].tolist() == counts[:40].tolist()
