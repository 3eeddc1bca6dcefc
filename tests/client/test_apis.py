"""The Responses and Messages APIs through real sockets."""

import json

import pytest

import replayer
from replayer.core.errors import InputError
from replayer.results.store import load_run
from tests.helpers import command, write_trace
from tests.protocols.named_events import EVENTS_OF, WHOLE_OF, Said, event
from tests.scripted import TEMPLATE_TOKENS

both = pytest.mark.parametrize("api", EVENTS_OF)
KEY = "sk-ant-0123456789abcdefghij"


def asked(call):
    return call.json.get("max_output_tokens") or call.json["max_tokens"]


def turns(call):
    return call.json.get("input") or call.json["messages"]


def sound(call):
    api, words = call.path.rpartition("/")[2], sum(len(turn["content"].split()) for turn in turns(call))
    said = Said((" a",) * asked(call), prompt_tokens=words + TEMPLATE_TOKENS * len(turns(call)), cut=True)
    return call.stream(*EVENTS_OF[api](said)) if call.json["stream"] else call.respond(200, WHOLE_OF[api](said))


@pytest.fixture
def server_of(serve):
    """`scripts` are by output length."""

    def start(api, scripts=None, owner=None):
        routes = {f"/v1/{api}": lambda call: (scripts or {}).get(asked(call), sound)(call)}
        return serve(routes=routes | {"/v1/models": {"data": [{"id": "m", "owned_by": owner}]}})

    return start


@both
def test_prompts_and_answers_have_their_planned_lengths(server_of, play, api, transport):
    played = play(server_of(api).url, [(0, 40, 3), (5, 90, 6, {"stream": False})], api=api, transport=transport)
    seen = played.rows[["outcome", "prompt_tokens", "completion_tokens", "cached_tokens", "chunks"]]
    assert seen.to_numpy().tolist() == [["ok", 40, 3, 4, 3], ["ok", 90, 6, 4, 1]]


@both
def test_the_first_token_is_timed_after_the_opening_events(server_of, play, api):
    events = EVENTS_OF[api](Said(("A",), ("R",)))
    first, answer = (next(i for i, each in enumerate(events) if text in each) for text in (b'"R"', b'"A"'))
    steps = [*events[:first], 0.2, *events[first:answer], 0.2, *events[answer:]]
    server = server_of(api, {2: lambda call: call.stream(*steps)})
    played = play(server.url, [(0, 20, 2)], api=api)
    writes = [at - played.started_at for at in next(c for c in server.calls if c.json and asked(c) == 2).writes]
    row = played.rows.iloc[0]
    assert writes[first] - 0.002 <= row["first_token_s"] < writes[answer] <= row["first_answer_s"] + 0.002


@both
def test_failures_are_told_apart(server_of, play, api):
    opening, busy = EVENTS_OF[api](Said(("a", "b")))[:4], {"type": "overloaded_error", "message": "Come back"}
    broken = {"type": "api_error", "message": "No room"}
    failed = event("error", error=broken)
    if api == "responses":
        failed = event("response.failed", response={"status": "failed", "error": broken, "instructions": "secret"})
    scripts = {
        2: lambda call: call.stream(*opening, failed),
        3: lambda call: call.stream(opening[0], event("error", error=busy)),
        4: lambda call: call.stream(event("error", code="rate_limit_exceeded", message="Slower")),
        5: lambda call: call.respond(529, {"type": "error", "error": busy}),
        6: lambda call: call.stream(*opening),
        7: lambda call: call.stream(*EVENTS_OF[api](Said())),
    }
    played = play(server_of(api, scripts).url, [(n, 20, n) for n in scripts], api=api, text="random")
    assert played.outcomes == ["stream_error", "rejected", "rejected", "http_error", "cut", "empty"]
    assert played.rows["error"].tolist()[:4] == ["No room", "Come back", "Slower", "HTTP 529: Come back"]


@both
def test_a_session_carries_its_answers_at_the_planned_lengths(server_of, tmp_path, api):
    client = {"name": "a", "rate": 1, "arrivals": "constant", "input_tokens": 40, "output_tokens": 4}
    client["session"] = {"turns": 3, "think_time": "10ms"}
    (tmp_path / "s.yaml").write_text(json.dumps({"duration": "1s", "clients": [client]}))
    server = server_of(api)
    replayer.run(tmp_path / "s.yaml", url=server.url, api=api, out=tmp_path / "out")
    rows, last = load_run(tmp_path / "out").rows, [c for c in server.calls if c.json and asked(c) == 4][-1]
    assert len(rows) == 3 and rows["prompt_tokens"].tolist() == rows["input_tokens"].tolist()
    assert [turn["role"] for turn in turns(last)] == ["user", "assistant", "user", "assistant", "user"]
    assert turns(last)[1]["content"] == " a a a a"


@pytest.mark.parametrize(
    ("api", "owner", "pins", "note"),
    [
        ("responses", "vllm", {"ignore_eos", "min_tokens"}, None),
        ("responses", "llamacpp", {"ignore_eos"}, None),
        ("responses", "sglang", set(), "no way to force an output length"),
        ("messages", "vllm", {"min_tokens"}, "cannot force an output length"),
        ("messages", "llamacpp", set(), "no way to force an output length"),
        ("messages", "sglang", set(), "no way to force an output length"),
        ("messages", None, set(), "no way to force an output length"),
    ],
)
def test_the_user_is_told_where_lengths_cannot_be_pinned(server_of, play, api, owner, pins, note):
    server = server_of(api, owner=owner)
    played = play(server.url, api=api, text="random")
    last = [call for call in server.calls if call.path.endswith(api)][-1]
    assert last.json.keys() & {"ignore_eos", "min_tokens", "stream_options"} == pins
    assert played.result.manifest.client.pins_output_length == bool(pins)
    assert note in played.notes if note else "shorter than planned" not in played.notes


@both
def test_a_whole_route_sets_the_api_and_its_key_headers(server_of, play, monkeypatch, api):
    monkeypatch.setenv("REPLAYER_API_KEY", KEY)
    server = server_of(api, {3: lambda call: call.respond(500, {"error": {"message": f"Bad: {KEY}"}})})
    played = play(f"{server.url}/v1/{api}")
    wanted = (KEY, "2023-06-01") if api == "messages" else (None, None)
    for call in server.calls:
        assert (call.headers.get("x-api-key"), call.headers.get("anthropic-version")) == wanted
        assert call.headers["authorization"] == f"Bearer {KEY}"
    assert played.outcomes == ["ok", "http_error"]
    assert not any(KEY.encode() in file.read_bytes() for file in played.out.iterdir() if file.is_file())


def test_a_server_without_the_api_or_with_another_key_stops_the_command(serve, play):
    with pytest.raises(InputError, match=r"/v1/responses did not serve .* --api"):
        play(serve().url, api="responses")
    locked = serve(routes={"/v1/messages": lambda call: call.respond(401)})
    with pytest.raises(InputError, match="A key was sent"):
        play(locked.url, api="messages", header=[f"x-api-key: {KEY}"])


@both
def test_the_command_runs_against_the_simulator(tmp_path, api):
    rows = [(100 * i, 50 + i, 4 + i, {"stream": i > 0}) for i in range(3)]
    done = command("run", write_trace(tmp_path / "t.jsonl", rows), "--api", api, "--out", tmp_path / "out", "--json")
    assert json.loads(done.stdout)["manifest"]["client"]["api"] == api
    seen = load_run(tmp_path / "out").rows[["outcome", "prompt_tokens", "completion_tokens", "cached_tokens"]]
    assert seen.to_numpy().tolist() == [["ok", 50 + i, 4 + i, 0] for i in range(3)]
