"""What servers put on the wire, read through real sockets by both transports."""

import itertools
import time

import pandas as pd
import pytest

from tests.protocols.shapes import ASKED, LAST, ONE, PLAIN, ROLE, SHAPES, TOOL, USAGE, WHOLE
from tests.scripted import DONE, answer, by_tokens, delta, encode, sse

CLOSING = {"connection": "close"}


@pytest.fixture
def cases(serve, play, transport):
    """Play named scripts in one run. Gives each name's row and call, and the run."""

    def run(scripts, **options):
        lengths = dict(zip(scripts, itertools.count(ASKED)))
        server = serve(by_tokens({lengths[name]: script for name, script in scripts.items()}))
        played = play(
            server.url,
            [(2 * i, 20, n) for i, n in enumerate(lengths.values())],
            transport=transport,
            check_answers=0,
            **options,
        )
        calls = sorted(server.load, key=lambda call: call.tokens)
        assert [call.tokens for call in calls] == list(lengths.values())
        rows = [{k: None if pd.isna(v) else v for k, v in row.items()} for row in played.rows.to_dict("records")]
        return dict(zip(scripts, rows, strict=True)), dict(zip(scripts, calls, strict=True)), played

    return run


def then_close(status, headers, *steps, reset=False):
    return lambda call: (call.start(status, headers), call.write(*steps), call.close(reset))


def for_ever(*steps, status=200, first=()):
    def script(call):
        call.start(status)
        call.write(*first)
        until = time.time() + 30
        while time.time() < until:
            call.write(*steps)

    return script


FRAMINGS = {
    "chunked": lambda shape: (
        lambda call: (call.start(shape.status), call.write(*filter(None, [shape.body])), call.end())
    ),
    "with a length": lambda shape: lambda call: call.respond(shape.status, shape.body),
    "ended by closing": lambda shape: then_close(shape.status, CLOSING, shape.body),
}


@pytest.mark.parametrize("api", ["chat", "generate"])
def test_every_shape_in_every_framing(cases, api):
    shapes = {name: shape for name, shape in SHAPES.items() if shape.api == api}
    scripts = {(name, how): frame(shape) for name, shape in shapes.items() for how, frame in FRAMINGS.items()}
    rows, _, played = cases(scripts, slo="e2e:p90=1m", api=api)
    for key, row in rows.items():
        shape = SHAPES[key[0]]
        assert (row["outcome"], row["status"]) == (shape.outcome, shape.status), key
        if shape.error:
            assert shape.error in row["error"], key
        else:
            read = [row[name] for name in ("chunks", "prompt_tokens", "completion_tokens", "cached_tokens", "queue_s")]
            assert read == [shape.chunks, *shape.counts, shape.cached_tokens, shape.queue_s], key
            assert row["error"] is None and (row["first_token_s"] is None) == (shape.chunks == 0), key
    failures = len(FRAMINGS) * sum(shape.outcome != "ok" for shape in shapes.values())
    assert (played.result.requests.failed, played.result.checks[0].misses) == (failures, failures)
    assert played.result.verdict == "fail", played.result.reasons


def test_times_are_those_of_the_right_writes(cases):
    def slow(first):
        return lambda call: call.stream(ROLE, b": ping\n\n", 0.2, first, 0.7, LAST, 0.7, USAGE, DONE)

    firsts = {"text": ONE, "tool": delta(tool_calls=TOOL)} | {
        k: delta(**{k: "a"}) for k in ("reasoning", "reasoning_content")
    }
    rows, calls, played = cases({name: slow(first) for name, first in firsts.items()})
    for name, row in rows.items():
        writes = [at - played.started_at for at in calls[name].writes]
        for column, write in ("first_token_s", 2), ("first_answer_s", 2 if name == "text" else 3), ("end_s", 3):
            assert writes[write] - 0.002 <= row[column] < writes[write + 1], (name, column)
        assert row["first_token_s"] - row["sent_s"] >= 0.2
        assert row["max_gap_s"] == pytest.approx(row["end_s"] - row["first_token_s"], abs=1e-5)
    gaps_ms = [1000 * row["max_gap_s"] for row in rows.values()]
    assert played.result.itl_ms.max == pytest.approx(max(gaps_ms), abs=0.01)
    assert played.result.tpot_ms.mean == pytest.approx(sum(gaps_ms) / len(gaps_ms), abs=0.01)


def test_a_reply_that_comes_a_byte_at_a_time(cases):
    def script(call):
        body = SHAPES["line separators in text"].body.replace(b"\n", b"\r\n")
        for byte in b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(body), body):
            call.sock.sendall(bytes([byte]))
            time.sleep(0.0002)

    row = cases({"bytes": script, "whole": answer})[0]["bytes"]
    assert (row["outcome"], row["chunks"], row["completion_tokens"]) == ("ok", 2, 2)


def test_broken_and_odd_http(cases):
    def raw(data):
        return lambda call: (call.sock.sendall(data), call.pause(30.0))

    expected = {
        "closed before answering": ("cut", lambda call: call.close()),
        "reset before answering": ("cut", lambda call: call.close(reset=True)),
        "closed in a stream": ("cut", then_close(200, None, ONE)),
        "reset in a stream": ("cut", then_close(200, None, ONE, 0.05, reset=True)),
        "short of its length": ("cut", then_close(200, {"content-length": 999}, encode(WHOLE)[:30])),
        "closed in an error": ("http_error", then_close(500, {"content-length": 999}, b"oops")),
        "closed after the finish": ("ok", then_close(200, None, ONE, LAST, USAGE)),
        "not HTTP": ("malformed", raw(b"SSH-2.0-other\r\n\r\n")),
        "a bad chunk size": ("malformed", raw(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\nzz\r\n")),
        "a bad length": ("malformed", raw(b"HTTP/1.1 200 OK\r\ncontent-length: some\r\n\r\n")),
        "early hints": ("ok", lambda call: (call.sock.sendall(b"HTTP/1.1 103 Hints\r\n\r\n"), call.stream(PLAIN))),
        "left open after [DONE]": ("ok", for_ever(0.1, b":\n\n", first=[PLAIN])),
        "an endless line": ("too_large", for_ever(b"x" * 65_536, first=[b"data: "])),
        "an endless event": ("too_large", for_ever((b"data: " + b"x" * 1000 + b"\n") * 64)),
        "an endless body": ("too_large", for_ever(b"x" * 65_536, first=[b'{"a": "'])),
        "endless tokens": ("too_large", for_ever(sse(ONE) * 1000)),
        "an endless error": ("http_error", for_ever(b"x" * 65_536, status=500)),
        "an endless header": ("too_large", raw(b"HTTP/1.1 200 OK\r\na: " + b"x" * (2 << 20))),
    }
    rows, _, _ = cases({name: script for name, (_, script) in expected.items()})
    assert {name: row["outcome"] for name, row in rows.items()} == {name: want for name, (want, _) in expected.items()}
    assert "8 MiB" in rows["an endless line"]["error"]


def test_streams_that_never_end_time_out_and_are_closed(cases):
    scripts = {
        "silent": lambda call: call.pause(30.0),
        "stalled": for_ever(30.0, first=[ONE]),
        "comments": for_ever(0.02, b": ping\n\n"),
        "tokens": for_ever(0.02, ONE),
    }
    rows, calls, _ = cases(scripts, timeout="800ms")
    for name, row in rows.items():
        assert (row["outcome"], row["error"]) == ("timeout", "not finished within 800 ms"), name
        assert row["end_s"] - row["due_s"] >= 0.8
    until = time.time() + 10
    while not all(call.hung_up_at for call in calls.values()):
        assert time.time() < until
        time.sleep(0.01)
