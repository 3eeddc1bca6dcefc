"""Before the run: finding out what a server is, what it takes and how it counts."""

import json
import os
import subprocess
import sys
import threading

import pytest

import replayer
from replayer import InputError, NoAnswerError
from replayer.client.address import parse_address
from replayer.workload.words import WORDS
from tests.helpers import write_trace
from tests.protocols.shapes import SHAPES
from tests.scripted import DONE, TEMPLATE_TOKENS, answer, by_tokens, count_words, delta, usage

ROWS = [(i, 30 + 37 * i, 2 + i) for i in range(10)]


def models(*names, **fields):
    return {"/v1/models": {"data": [{"id": name, **fields} for name in names or ["m"]]}}


def two_token_words(words):
    """A tokenizer in which these words cost two tokens."""
    words = set(words)
    return lambda prompt: sum(1 + (word in words) for word in prompt.split())


UNEVEN = two_token_words(WORDS[7::90])


def tokenize(key, reply):
    return lambda call: call.respond(200, reply(UNEVEN(call.json.get(key, ""))))


COUNT = tokenize("prompt", lambda n: {"count": n, "max_model_len": 9})
DIALECTS = {
    "vllm": (
        models(owned_by="vllm", max_model_len=500) | {"/version": {"version": "1.2"}, "/tokenize": COUNT},
        {"ignore_eos", "min_tokens"},
    ),
    "sglang": (
        models(owned_by="sglang", max_model_len=500) | {"/server_info": {"version": "1.2"}, "/v1/tokenize": COUNT},
        {"ignore_eos", "min_tokens"},
    ),
    "tgi": (
        models(owned_by="m")
        | {"/info": {"router": "r", "version": "1.2", "max_total_tokens": 500, "max_input_tokens": 450}}
        | {"/tokenize": tokenize("inputs", lambda n: [{"id": 1}] * n)},
        set(),
    ),
    "llamacpp": (
        models(owned_by="llamacpp", meta={"n_ctx_train": 9999})
        | {"/props": {"build_info": "1.2", "default_generation_settings": {"n_ctx": 500}}}
        | {"/tokenize": tokenize("content", lambda n: {"tokens": [1] * n})},
        {"ignore_eos"},
    ),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_server_is_recognised_and_gets_exact_prompts(serve, play, dialect):
    routes, extras = DIALECTS[dialect]
    server = serve(lambda call: answer(call, UNEVEN), routes)
    played = play(server.url, [*ROWS, (11, 400, 100), (12, 400, 101)])
    manifest = played.result.manifest
    assert (manifest.server.dialect, manifest.server.context_tokens, manifest.server.version) == (dialect, 500, "1.2")
    assert manifest.workload.adjusted == {"skipped_too_long": 1}
    assert manifest.client.prompt_method == "tokenize route and usage"
    assert manifest.client.pins_output_length == (dialect != "tgi")
    assert ("prompt limit of 450 tokens" in played.notes) == (dialect == "tgi")
    assert played.rows["prompt_tokens"].tolist() == played.rows["input_tokens"].tolist()
    for call in server.load:
        assert call.json.keys() == {"model", "messages", "max_tokens", "stream", "stream_options"} | extras
        assert call.json.get("min_tokens", call.tokens) == call.tokens


@pytest.mark.parametrize(
    ("too_long", "sent", "key"),
    [
        ("skip", [(450, 2)], "skipped_too_long"),
        ("clip", [(450, 2), (450, 3), (400, 100)], "clipped_too_long"),
        ("send", [(450, 2), (451, 3), (470, 100)], "sent_too_long"),
    ],
)
def test_too_long_applies_to_tgis_limit_on_prompts(serve, play, too_long, sent, key):
    server = serve(lambda call: answer(call, UNEVEN), DIALECTS["tgi"][0])
    played = play(server.url, [(0, 450, 2), (1, 451, 3), (2, 470, 100)], too_long=too_long)
    assert list(zip(played.rows["prompt_tokens"], played.rows["completion_tokens"], strict=True)) == sent
    assert played.result.manifest.workload.adjusted == {key: 2}


@pytest.mark.parametrize("function", [replayer.run, replayer.stress, replayer.capacity])
def test_too_long_error_names_tgis_limit_before_any_load(serve, tmp_path, function):
    server = serve(routes=DIALECTS["tgi"][0])
    trace = write_trace(tmp_path / "t.jsonl", [(0, 450, 2), (1000, 451, 3)])
    with pytest.raises(InputError, match=r"1 of 2 requests .* prompt limit of 450"):
        function(trace, url=server.url, too_long="error", out=tmp_path / "out")
    assert not server.load


def test_an_adapter_has_its_parents_context_and_flags_overrule_the_server(serve, play):
    listed = [{"id": "m", "owned_by": "vllm", "max_model_len": 500}, {"id": "a", "parent": "m", "max_model_len": None}]
    server = serve(routes={"/v1/models": {"data": listed}})
    assert play(server.url, model="a").result.manifest.server.context_tokens == 500
    facts = play(server.url, model="m", dialect="openai", context_tokens=99).result.manifest.server
    assert (facts.dialect, facts.context_tokens) == ("openai", 99)


@pytest.mark.parametrize(("api", "route"), [("chat", "/v1/chat/completions"), ("completions", "/v1/completions")])
def test_rows_are_streamed_or_not_as_they_say(serve, play, transport, api, route):
    server = serve()
    played = play(
        server.url, [(0, 20, 2, {"stream": True}), (1, 30, 3, {"stream": False})], api=api, transport=transport
    )
    sent = sorted((call.tokens, call.path, call.json["stream"], "stream_options" in call.json) for call in server.load)
    assert sent == [(2, route, True, True), (3, route, False, False)]
    assert played.rows[["prompt_tokens", "completion_tokens"]].to_numpy().tolist() == [[20, 2], [30, 3]]
    assert played.rows["first_token_s"].isna().tolist() == [False, True]


def test_tgi_generate_routes(serve, play, transport):
    routes = {f"/{r}": lambda call, r=r: call.stream(SHAPES[f"tgi {r}"].body) for r in ("generate", "generate_stream")}
    server = serve(routes=routes | {"/v1/models": lambda c: c.respond(404), "/info": {"router": "r", "model_id": "m"}})
    rows = [(0, 20, 2, {"stream": True}), (1, 30, 3, {"stream": False})]
    played = play(server.url, rows, api="generate", transport=transport, extra_body={"seed": 1, "top_k": None})
    assert (played.outcomes, played.rows["completion_tokens"].tolist()) == (["ok", "ok"], [2, 2])
    assert {call.path: call.json["parameters"] for call in server.load} == {
        "/generate_stream": {"max_new_tokens": 2, "details": True, "seed": 1},
        "/generate": {"max_new_tokens": 3, "details": True, "seed": 1},
    }


@pytest.mark.parametrize(
    ("count", "tolerance"),
    [
        (count_words, 0),
        (two_token_words(WORDS[7::190]), 0),
        (two_token_words(WORDS[::12]), 0.03),
        (lambda text: len(text) // 3, 0.03),
    ],
)
def test_with_no_tokenizer_lengths_come_from_usage(serve, play, count, tolerance):
    played = play(serve(lambda call: answer(call, count)).url, [(i, 3000 + i, 2) for i in range(10)])
    assert played.result.manifest.client.prompt_method == "usage"
    assert played.result.lengths.ratio.input == pytest.approx(1, abs=tolerance)


def test_calibration_fits_a_small_context_that_the_server_does_not_state(serve, play):
    server = serve(lambda call: call.respond(400, b"too long") if count_words(call.prompt) > 64 else answer(call))
    assert play(server.url).rows["prompt_tokens"].tolist() == [20, 30]


def test_counts_that_stray_are_a_warning(serve, play):
    played = play(serve(lambda call: call.stream(SHAPES["vllm chat"].body)).url)
    assert all(f"{side} token counts stray" in " ".join(played.result.warnings) for side in ("input", "output"))


@pytest.mark.parametrize(
    ("field", "status"),
    [("ignore_eos", 422), ("ignore_eos", 500), ("ignore_eos", 200), ("stream_options", 400), ("max_tokens", 400)],
)
def test_a_field_that_the_server_rejects_is_left_out(serve, play, field, status):
    refusal = {"error": {"message": f"unexpected field {field}"}}
    server = serve(lambda call: call.respond(status, refusal) if field in call.json else answer(call))
    played = play(server.url)
    assert played.outcomes == ["ok", "ok"]
    assert (f"rejects {field}" in played.notes) == (field != "max_tokens")
    assert all({"ignore_eos", "stream_options"} - {field} <= call.json.keys() for call in server.load)


def test_headers_extra_body_and_a_path_prefix(serve, play, transport):
    server = serve()
    extra = {"temperature": 0, "ignore_eos": None, "a": {"b": "é"}}
    play(f"{server.url}/team/v1/?v=2", transport=transport, header=["X-Team: a b", "Host: inner"], extra_body=extra)
    assert {call.path for call in server.load} == {"/team/v1/chat/completions?v=2"}
    assert all((call.headers["x-team"], call.headers["host"]) == ("a b", "inner") for call in server.calls)
    assert all(
        (c.json["temperature"], c.json["a"], "ignore_eos" in c.json) == (0, {"b": "é"}, False) for c in server.load
    )
    assert play(server.url, extra_body={"ignore_eos": True}).result.manifest.client.pins_output_length


def test_wait_outlasts_refusals_and_loading(serve, play):
    replies = iter([(503, b"Loading model")])
    listing = 200, models()["/v1/models"]
    server = serve(routes={"/v1/models": lambda call: call.respond(*next(replies, listing))}, listen=False)
    with pytest.raises(NoAnswerError, match=r"Cannot reach .* --wait"):
        play(server.url)
    threading.Timer(0.2, server.listen).start()
    assert play(server.url, wait="30s").outcomes == ["ok", "ok"]


def always(status, body=b""):
    return {"": lambda call: call.respond(status, body), "/v1/models": lambda call: call.respond(status, body)}


@pytest.mark.parametrize(
    ("routes", "options", "message"),
    [
        (always(404), {}, "lists no model. Check --url"),
        (always(404), {"model": "m"}, "Check --url, --model and --api"),
        (always(200, b"<html>Welcome</html>"), {"model": "m"}, "Check --url, --model and --api"),
        (always(401), {}, "refused access .* REPLAYER_API_KEY"),
        ({"completions": lambda call: call.respond(403)}, {}, "refused access"),
        (always(503, b"Loading model"), {}, "not ready .*Loading model.* --wait"),
        (models("a", "b"), {}, "--model: a, b"),
        (models("llama", owned_by="llamacpp"), {"model": "lama"}, "Did you mean 'llama'"),
        ({"completions": lambda call: call.respond(200, b"\x1f", **{"Content-Encoding": "gzip"})}, {}, "with gzip"),
        ({}, {"extra_body": {"max_tokens": 5}}, "cannot set 'max_tokens'"),
        ({}, {"extra_body": {"a": "\ud800"}}, "cannot be sent as JSON"),
        ({}, {"header": "A: b\r\nC: d"}, "on one line"),
    ],
)
def test_a_mistake_is_one_message_before_any_load(serve, play, routes, options, message):
    server = serve(routes=routes)
    with pytest.raises((InputError, NoAnswerError), match=message):
        play(server.url, **options)
    assert not server.load


def test_a_server_that_refuses_every_request_gets_only_a_few(serve, play):
    server = serve(lambda call: call.respond(400, b"no template"))
    with pytest.raises(InputError, match=r"plainest request .*no template"):
        play(server.url)
    assert sum(call.method == "POST" for call in server.calls) < 10


@pytest.mark.parametrize(("least", "message"), [(16, b"Bad request"), (24, b"max_tokens must be >= 24, but got 1")])
def test_a_server_with_a_least_output_length(serve, play, least, message):
    server = serve(lambda call: call.respond(400, message) if call.tokens < least else answer(call))
    played = play(server.url, [(0, 20, 2), (5, 30, 41)])
    assert played.rows[["prompt_tokens", "completion_tokens"]].to_numpy().tolist() == [[20, least], [30, 41]]
    assert f"under {least} tokens" in played.notes


@pytest.mark.parametrize(
    ("given", "served", "listing"),
    [
        ("/openai/deployments/m?api-version=1", "/openai/deployments/m/chat/completions?api-version=1", None),
        ("/openai/deployments/m/chat/completions?v=1", "/openai/deployments/m/chat/completions?v=1", None),
        ("/v1beta/openai/", "/v1beta/openai/chat/completions", "/v1beta/openai/models"),
        ("/v1/openai", "/v1/openai/chat/completions", None),
        ("", "/chat/completions", "/models"),
        ("/team", "/team/v1/chat/completions", None),
        ("/api/chat/completions", "/api/chat/completions", "/api/models"),
        ("/v1/completions", "/v1/completions", "/v1/models"),
        ("/serving-endpoints/m/invocations", "/serving-endpoints/m/invocations", None),
    ],
)
@pytest.mark.parametrize("elsewhere", [404, 403])
def test_the_api_is_found_under_any_url(serve, play, monkeypatch, given, served, listing, elsewhere):
    def route(call):
        if call.path == listing:
            return call.respond(200, {"data": [{"id": "m"}]})
        return answer(call) if call.path == served and call.method == "POST" else call.respond(elsewhere)

    monkeypatch.setenv("REPLAYER_API_KEY", "a-key")
    server, azure = serve(routes={"/v1/models": route, "": route}), "deployments" in given
    played = play(server.url + given, **{} if listing or azure else {"model": "m"})
    assert played.outcomes == ["ok", "ok"]
    assert {call.headers.get("api-key") for call in server.load} == {"a-key" if azure else None}


def test_ollama_is_not_said_to_pin_lengths_nor_is_any_server_that_stops_early(serve, play):
    server = serve(routes={"/api/version": {"version": "0.9"}, "/api/ps": {"models": []}})
    manifest = play(server.url).result.manifest
    assert (manifest.server.dialect, manifest.client.pins_output_length) == ("ollama", False)
    early = serve(lambda call: call.stream(delta("stop", content="a"), usage(20, 1), DONE))
    assert not play(early.url).result.manifest.client.pins_output_length


@pytest.mark.parametrize("stream", [True, False])
def test_tgi_is_stopped_at_the_planned_length_and_not_at_the_end_of_its_round(serve, play, transport, stream):
    def in_rounds(call):
        if call.tokens <= 1024:
            return answer(call)
        words = [delta(content="" if i % 100 == 7 else "a") for i in range(call.tokens)]
        return call.stream(*words, 10.0, *words[: -call.tokens % 1024], delta("length", content="a"), DONE)

    server = serve(in_rounds, DIALECTS["tgi"][0] | {"/info": {"router": "r"}})
    rows = [(0, 20, 1100, {"stream": stream}), (1, 20, 1024, {"stream": stream})]
    played = play(server.url, rows, transport=transport, timeout="8s")
    assert (played.outcomes, played.rows["completion_tokens"].tolist()) == (["ok", "ok"], [1100, 1024])
    assert played.rows["first_token_s"].notna().tolist() == [stream] * 2


@pytest.mark.parametrize(
    ("settings", "context", "priorities"),
    [
        ({"max_req_len": 300, "max_req_input_len": 294, "enable_priority_scheduling": True}, 300, [-1, -5]),
        ({"max_req_input_len": 294, "schedule_low_priority_values_first": True}, 299, [1, 5]),
        ({"enable_priority_scheduling": False}, 500, [None, None]),
    ],
)
def test_sglang_says_its_real_limit_and_its_order_of_priorities(serve, play, settings, context, priorities):
    server = serve(routes=DIALECTS["sglang"][0] | {"/server_info": settings})
    played = play(server.url, [(0, 20, 2, {"priority": 1}), (50, 20, 3, {"priority": 5})])
    assert played.result.manifest.server.context_tokens == context
    assert [call.json.get("priority") for call in sorted(server.load, key=lambda call: call.tokens)] == priorities
    assert ("ignores priorities" in played.notes) == (None in priorities)


def test_several_urls_must_be_alike(serve, play):
    with pytest.raises(InputError, match="replicas of one server"):
        play([serve().url, serve(routes=models("other")).url])


@pytest.mark.parametrize("url", ["ftp://a", "http://", "http://a:0", "http://a:x", "http://a:70000", "http://u:p@a"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(InputError, match="--url"):
        parse_address(url)


def test_a_server_that_fails_its_trial_is_still_measured(serve, play):
    played = play(serve(by_tokens({1: lambda call: call.stream(DONE)})).url)
    assert played.outcomes == ["ok", "ok"] and "A trial request failed" in played.notes


def test_no_two_prompts_open_alike_even_with_one_seed(serve, play):
    server = serve()
    for _ in range(2):
        play(server.url, [(i / 2, 40, 2) for i in range(300)], seed=1)
    assert len({tuple(call.prompt.split()[:4]) for call in server.load}) == 600


def test_a_run_with_a_tokenizer_loads_no_large_library(serve, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.enable_truncation(1)  # as many are saved with, and which would make every word seem free
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    server, trace = serve(), write_trace(tmp_path / "trace.jsonl", ROWS)
    words = "run", trace, "--url", server.url, "--tokenizer", tmp_path, "--out", tmp_path / "out", "--json"
    environment = {name: value for name, value in os.environ.items() if name != "REPLAYER_NO_CHARTS"}
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "replayer", *words], capture_output=True, text=True, env=environment
    )
    assert json.loads(done.stdout)["manifest"]["client"]["prompt_method"] == "tokenizer and usage"
    assert sorted(count_words(call.prompt) + TEMPLATE_TOKENS for call in server.load) == [row[1] for row in ROWS]
    loaded = {line.rpartition(" ")[2].partition(".")[0] for line in done.stderr.splitlines()}
    assert "tokenizers" in loaded and not loaded & {"transformers", "scipy", "altair", "vl_convert"}
    assert (tmp_path / "out/report.html").exists()
