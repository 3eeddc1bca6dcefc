"""What a reply's bytes, headers and timing mean for a run's figures."""

import json
import time
from email.utils import formatdate

import pytest

import replayer
from replayer.protocols.chat import Chat
from replayer.protocols.reply import Reply
from tests.scripted import DONE, answer, by_tokens, delta, sse, usage


def words(count, field="content"):
    return delta(**{field: " word" * count})


def reasoned(tokens, reasoning):
    return usage(9, tokens, completion_tokens_details={"reasoning_tokens": reasoning})


def counted(event, tokens):
    return event | {"usage": {"completion_tokens": tokens}}


ONE_BY_ONE = [words(1)] * 10
# The events of an answer, and how many of its tokens had been made when the first one came.
FIRSTS = {
    "a token a chunk": ([delta(content="Extraordinarily"), *ONE_BY_ONE, usage(9, 11)], 1),
    "hidden reasoning": ([*ONE_BY_ONE, reasoned(40, 30)], 31),
    "hidden reasoning, as SGLang counts it": ([*ONE_BY_ONE, usage(9, 40, reasoning_tokens=30)], 31),
    "reasoning that is counted apart": ([*ONE_BY_ONE, reasoned(10, 30)], 1),
    "streamed reasoning": ([*[words(1, "reasoning")] * 30, *ONE_BY_ONE, reasoned(40, 30)], 1),
    "a running count": ([counted(delta(content="a"), 20), *ONE_BY_ONE, usage(9, 30)], 20),
    "the final count on every chunk": ([counted(words(1), 10)] * 10, 1),
    "a long first chunk": ([words(20), *ONE_BY_ONE, usage(9, 30)], 20),
    "long chunks throughout": ([*[words(8)] * 5, usage(9, 40)], 8),
    "long chunks after the first": ([words(1), *[words(8)] * 5, usage(9, 41)], 1),
    "hidden reasoning and long chunks": ([*[words(8)] * 5, reasoned(70, 30)], 38),
    "tokens with no text": ([delta(content="Hi"), words(1), *[delta(content="")] * 98, usage(9, 100)], 1),
}


def test_tpot_counts_only_the_tokens_that_came_after_the_first_chunk(serve, play, transport):
    def script(events):
        return lambda call: call.stream(*(step for each in events for step in (each, 0.002)), delta("length"), DONE)

    scripts = {2 + i: script(events) for i, (events, _) in enumerate(FIRSTS.values())}
    played = play(serve(by_tokens(scripts)).url, [(i, 20, i) for i in scripts], transport=transport)
    rows = played.rows
    assert dict(zip(FIRSTS, rows["tokens_at_first"], strict=True)) == {name: at for name, (_, at) in FIRSTS.items()}
    paces_s = (rows["end_s"] - rows["first_token_s"]) / (rows["completion_tokens"] - rows["tokens_at_first"])
    assert played.result.tpot_ms.mean == pytest.approx(1000 * paces_s.mean(), abs=1e-3)


@pytest.mark.parametrize(
    ("events", "outcome"),
    [
        ([{"error": {"message": "Model is overloaded", "http_status_code": 422}}], "rejected"),
        ([{"error": "Model is overloaded", "error_type": "overloaded"}], "rejected"),
        ([{"error": {"message": "Request waiting timeout reached.", "code": 503}}], "rejected"),
        ([{"error": {"message": "Input validation error", "http_status_code": 422}}], "stream_error"),
        ([words(1), {"error": {"message": "The engine died", "code": 503}}], "stream_error"),
    ],
)
def test_a_refusal_inside_a_stream_is_a_refusal(events, outcome):
    reply = Reply(Chat.decoder, 5)
    reply.begin(200, [])
    reply.feed(sse(*events), 0)
    assert reply.outcome == outcome


def test_a_compressed_reply_is_named(serve, play, transport):
    def compressed(status):
        return lambda call: call.respond(status, b"\x1f\x8b", **{"Content-Encoding": "gzip"})

    played = play(serve(by_tokens({2: compressed(200), 3: compressed(429)})).url, transport=transport)
    assert played.outcomes == ["malformed", "rejected"] and played.rows["error"].str.contains("with gzip").all()


def test_a_retry_waits_as_long_as_the_server_asks(serve, transport, tmp_path):
    delays = {2: lambda: "0.7", 3: lambda: formatdate(time.time() + 1.7, usegmt=True), 4: lambda: "3600"}

    def refuse_once(call):
        first = call.tokens in delays and sum(each.tokens == call.tokens for each in server.calls) == 1
        return call.respond(429, **{"Retry-After": delays[call.tokens]()}) if first else answer(call)

    server = serve(refuse_once)
    common = {"rate": 2, "arrivals": "constant", "input_tokens": 20, "retry": {"attempts": 2, "backoff": "10ms"}}
    clients = [{"name": f"c{tokens}", "output_tokens": tokens, **common} for tokens in delays]
    (tmp_path / "s.yaml").write_text(json.dumps({"duration": "500ms", "clients": clients}))
    result = replayer.run(tmp_path / "s.yaml", url=server.url, transport=transport, out=tmp_path / "out")
    assert (result.requests.ok, result.requests.failed) == (2, 1)
    for tokens in 2, 3:
        first, second = (call.at for call in server.load if call.tokens == tokens)
        assert second - first > 0.6


@pytest.mark.parametrize("slo", ["errors=1%", "errors=90%"])
def test_requests_that_a_stalled_client_let_expire_are_not_the_servers_timeouts(serve, play, transport, slo):
    stalled = []

    def stall(progress):
        if progress.ok and not stalled:
            stalled.append(time.sleep(1.2))

    rows = [(50 * i, 20, 2) for i in range(32)] * 4
    played = play(serve().url, rows, transport=transport, progress=stall, timeout="500ms", slo=slo)
    assert played.result.verdict == "invalid" and "stalled" in played.result.reasons[0]
    assert played.outcomes.count("client_stall") >= 30
