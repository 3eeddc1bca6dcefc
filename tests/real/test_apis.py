"""The Responses and Messages APIs on llama-server. test_timed_vllm.py has them on vLLM."""

import json
from pathlib import Path

import httpx
import pytest

import replayer
from replayer.protocols import APIS
from replayer.protocols.reply import Reply
from replayer.protocols.servers import SERVERS
from replayer.results.store import load_run
from tests.helpers import command, write_trace
from tests.real.test_llama import counter
from tests.support.environments import CACHE
from tests.support.servers import llama_server

pytestmark = pytest.mark.real
both = pytest.mark.parametrize("api", ["responses", "messages"])

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}


@both
def test_the_command_gets_the_servers_own_counts(llama, tmp_path, api):
    planned, before = (
        [(100 * i, 45 + 7 * i, 3 + i % 6, {"stream": i % 5 > 0}) for i in range(12)],
        counter(llama),
    )
    done = command(
        "run", write_trace(tmp_path / "t.jsonl", planned), "--url", llama, "--api", api, "--out", tmp_path / "o"
    )
    run = load_run(tmp_path / "o")
    rows, client = run.rows, json.loads((tmp_path / "o/result.json").read_text())["manifest"]["client"]
    assert set(rows["outcome"]) == {"ok"} and rows["prompt_tokens"].tolist() == [row[1] for row in planned]
    assert 0 <= counter(llama) - before - rows["completion_tokens"].sum() <= client["trial_requests"]
    assert client["pins_output_length"] == (api == "responses")
    if api == "responses":
        assert rows["completion_tokens"].tolist() == [row[2] for row in planned]
    else:
        assert rows["completion_tokens"].between(1, rows["output_tokens"]).all()
        assert "no way to force an output length" in " ".join((done.stdout + done.stderr).split())


@both
def test_a_sessions_history_is_served_from_the_cache(llama, tmp_path, api):
    client = {"name": "a", "rate": 0.2, "arrivals": "constant", "input_tokens": 400, "output_tokens": 4}
    client["session"] = {"turns": 4, "think_time": "50ms"}
    (tmp_path / "s.yaml").write_text(json.dumps({"duration": "3s", "clients": [client]}))
    result = replayer.run(tmp_path / "s.yaml", url=llama, api=api, concurrency=1, out=tmp_path / "out")
    assert result.prefix_hits.planned > 0.4
    assert result.prefix_hits.observed == pytest.approx(result.prefix_hits.planned, abs=0.03)
    assert result.lengths.ratio.input == pytest.approx(1, abs=0.01)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The whole model, under a chat template that has tools and reasoning."""
    flags = "--chat-template-file", Path(__file__).with_name("tools.jinja")
    with llama_server(tmp_path_factory.mktemp("tools"), *flags, model=CACHE / "whole.gguf") as url:
        yield url


def ask(url, name, body, tokens, stream=True):
    kind, wanted = APIS[name], ("stream_options", *SERVERS["llamacpp"].in_api(name).fields)
    api = kind("tiny", {}, kind.length_fields[0], tuple(field for field in wanted if field in kind.optional_fields))
    route, data = api.encode_body(body | {"temperature": 0}, stream=stream, output_tokens=tokens, pin=True)
    answer = httpx.post(url + route, content=data, trust_env=False, timeout=60)
    reply = Reply(api.decoder, tokens, keep_text=True)
    reply.begin(answer.status_code, ())
    reply.feed(answer.content, 0.0)
    reply.end(0.0)
    assert reply.outcome == "ok", reply.error
    return reply


def test_a_tool_is_called_alike_in_every_api(whole):
    messages = []
    for city in "Rome", "Oslo":  # so small a model needs examples
        call = {
            "id": city,
            "type": "function",
            "function": {"name": "weather", "arguments": json.dumps({"city": city})},
        }
        messages += [
            {"role": "user", "content": f"Weather in {city}?"},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": city, "content": "Sun"},
        ]
    tool = {"type": "function", "function": {"name": "weather", "description": "Today's", "parameters": CITY}}
    body = {"messages": [*messages, {"role": "user", "content": "Weather in Paris?"}], "tools": [tool]}
    replies = [
        ask(whole, name, body | {"tool_choice": "required"}, 40, stream)
        for name in ("chat", "responses", "messages")
        for stream in (True, False)
    ]
    for reply in replies:
        calls = [("".join(name), json.loads("".join(arguments))) for name, arguments in reply.tool_calls.values()]
        assert (calls, reply.finish_reason) == ([("weather", {"city": "Paris"})], "tool_calls")
    assert len({(reply.prompt_tokens, reply.completion_tokens) for reply in replies}) == 1


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_a_schema_holds_wherever_no_note_says_otherwise(llama, api):
    """The tiny model writes JSON only where a grammar forces it to."""
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": CITY}}
    reply = ask(llama, api, {"messages": [{"role": "user", "content": "Where?"}], "response_format": form}, 150)
    text = "".join(reply.text)
    if "ignores JSON schemas" in (SERVERS["llamacpp"].in_api(api).note or ""):
        assert '"city"' not in text
    else:
        assert json.loads(text)["city"] in CITY["properties"]["city"]["enum"] and reply.finish_reason == "stop"


def test_reasoning_is_read_alike_in_every_api(whole):
    body = {"messages": [{"role": "user", "content": "Describe Paris."}], "chat_template_kwargs": {"think": True}}
    for name in "chat", "responses", "messages":
        reply = ask(whole, name, body, 8)
        assert (reply.text, reply.first_answer_at, reply.completion_tokens) == ([], None, 8), name
        assert len(reply.reasoning) == len(reply.stamps) > 4 and reply.finish_reason == "length", name
