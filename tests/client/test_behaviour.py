"""What clients do beyond sending on time, as the server sees it."""

import json
import time

import pytest

import replayer
from replayer.results.store import load_run
from tests.helpers import common_start
from tests.scripted import DONE, answer, delta, usage

SMALL = {"name": "a", "rate": 20, "arrivals": "constant", "input_tokens": 30, "output_tokens": 5}


@pytest.fixture
def run(tmp_path):
    def go(server, *clients, scenario=None, **options):
        (tmp_path / "s.yaml").write_text(json.dumps({"duration": "200ms", "clients": clients} | (scenario or {})))
        result = replayer.run(tmp_path / "s.yaml", url=server.url, out=tmp_path / "out", **options)
        return result, load_run(tmp_path / "out").rows

    return go


def test_a_turn_waits_for_the_answer_and_carries_it(serve, run, transport):
    def chat(call):
        messages = call.json["messages"]
        counted = usage(sum(len(m["content"].split()) + 3 for m in messages), call.tokens)
        call.stream(0.1, *[delta(content=' "é"')] * call.tokens, delta("length"), counted, DONE)

    server = serve(chat)
    client = SMALL | {"rate": 1, "session": {"turns": 3, "think_time": "150ms"}}
    _, rows = run(server, client, transport=transport)
    assert rows.prompt_tokens.tolist() == rows.input_tokens.tolist() == [30, 65, 100]
    assert rows.due_s[1:].tolist() == pytest.approx((rows.end_s[:2] + 0.15).tolist())
    _, second, third = (call.json["messages"] for call in server.load)
    assert third[:3] == second and third[3] == {"role": "assistant", "content": ' "é"' * 5}


def test_a_closed_loop_keeps_its_users_busy_and_no_more(serve, run):
    result, rows = run(serve(lambda call: answer(call, gap_s=0.01)), SMALL | {"rate": 100}, concurrency=3)
    assert rows.due_s.tolist() == [0, 0, 0, *rows.due_s[3:]] and set(rows.due_s[3:]) <= set(rows.end_s)
    assert max(((rows.sent_s <= at) & (rows.end_s > at)).sum() for at in rows.sent_s) == 3
    assert "closed loop of 3" in result.answer
    assert result.offered_rps == pytest.approx(20 / rows.end_s.max())


def test_a_client_retries_with_the_same_prompt_and_is_timed_from_its_first_try(serve, run, transport):
    def script(call):
        tries = sum(other.prompt == call.prompt for other in server.load)
        return call.respond(429, b"") if tries == 1 else call.pause(30.0) if tries == 2 else answer(call)

    server = serve(script)
    retry = {"attempts": 4, "patience": "500ms", "backoff": "40ms"}
    result, rows = run(server, SMALL | {"retry": retry}, transport=transport)
    assert (rows.outcome.tolist(), rows.attempts.tolist(), len(server.load)) == (["ok"] * 4, [3] * 4, 12)
    assert result.attempts_per_success == 3 and (rows.first_token_s - rows.due_s).min() > 0.56


def test_a_cancelled_stream_is_closed_and_is_no_failure(serve, run, transport):
    server = serve(lambda call: answer(call) if call.tokens == 1 else call.stream(*[delta(content="a")] * 4, 30.0))
    result, rows = run(server, SMALL | {"cancel": 1}, transport=transport, slo="errors=0")
    assert (result.requests.cancelled, result.requests.failed, result.checks[0].misses) == (4, 0, 0)
    assert rows.chunks.tolist() == rows.cancel_tokens.tolist()
    until = time.time() + 10
    while not all(call.hung_up_at for call in server.load):
        assert time.time() < until


@pytest.mark.parametrize(("owner", "ranks"), [("vllm", [-1, 7]), ("sglang", [1, -7]), ("other", [None, None])])
def test_each_client_has_its_model_priority_and_headers(serve, run, monkeypatch, tmp_path, owner, ranks):
    monkeypatch.setenv("TEAM_KEY", "sk-very-secret-value")
    server = serve(routes={"/v1/models": {"data": [{"id": name, "owned_by": owner} for name in ("x", "y")]}})
    one = SMALL | {"model": "x", "priority": "high", "headers": {"Authorization": "Bearer ${TEAM_KEY}"}}
    two = SMALL | {"name": "b", "output_tokens": 6, "model": "big", "priority": "bulk", "headers": {"X-A": "literal"}}
    run(server, one, two, scenario={"models": {"big": "y"}, "priorities": {"bulk": 7}}, traceparent=True)
    seen = {(c.tokens, c.json["model"], c.json.get("priority"), c.headers.get("authorization")) for c in server.load}
    assert seen == {(5, "x", ranks[0], "Bearer sk-very-secret-value"), (6, "y", ranks[1], None)}
    assert len({call.headers["x-request-id"] for call in server.load}) == 8
    assert all(call.headers["traceparent"].split("-")[1] == call.headers["x-request-id"] for call in server.load)
    stored = b"".join(file.read_bytes() for file in (tmp_path / "out").iterdir())
    assert b"very-secret" not in stored and b"literal" not in stored


def test_own_prompts_go_as_they_are_and_then_behind_new_words(serve, run, tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": 'Say "é"\n'}]
    (tmp_path / "p.jsonl").write_text(
        f'{{"text": "Why?", "max_tokens": 2}}\n{json.dumps({"messages": chat, "max_tokens": 3})}'
    )
    server = serve()
    result, _ = run(server, {"name": "a", "rate": 20, "arrivals": "constant", "prompts": "p.jsonl"})
    sent = [call.json["messages"] for call in sorted(server.load, key=lambda call: call.headers["x-request-id"])]
    assert sent[:2] == [[{"role": "user", "content": "Why?"}], chat]
    assert sent[2][0]["content"].endswith("\nWhy?") and sent[3][0] == chat[0]
    assert sent[3][1]["content"].endswith("\n" + chat[1]["content"])
    assert not result.warnings


def test_prompts_share_exactly_the_planned_blocks(serve, run, tmp_path):
    blocks = [[1, 2, 3], [1, 2, 4], [1, 5, 3], [6, 2, 3]]
    lines = (
        {"timestamp": i / 20 + 0.01, "input_length": 48, "output_length": 2 + i, "hash_ids": ids}
        for i, ids in enumerate(blocks)
    )
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, lines)))
    server = serve()
    run(server, {"name": "a", "trace": "t.jsonl"}, scenario={"duration": None}, api="completions")
    first, *others = (call.prompt.split() for call in sorted(server.load, key=lambda call: call.tokens))
    shared = [common_start(first, words) for words in others]
    assert shared == pytest.approx([32.5, 16.5, 0.5], abs=1.5) and len(first) == 48
