"""The parser, with no sockets: exact times, any split, any bytes."""

import random

import pytest

from replayer.protocols import APIS
from replayer.protocols.reply import MAX_EVENT_BYTES, Reply
from tests.protocols.shapes import ASKED, LAST, ONE, ROLE, SHAPES, TOOL, USAGE, WHOLE
from tests.scripted import DONE, delta, encode, sse, usage


def read(pieces, status=200, broken=False, api="chat"):
    """Piece i arrives at time i + 1, and the end at 99."""
    reply = Reply(APIS[api].decoder, ASKED)
    reply.status = status
    for at, piece in enumerate(pieces, 1):
        reply.feed(sse(piece), at)
    reply.end(99, broken=broken)
    return reply


def facts(reply):
    counts = reply.prompt_tokens, reply.completion_tokens, reply.cached_tokens, reply.queue_s
    return reply.outcome, reply.error, len(reply.stamps), reply.first_answer_at is None, counts


def split(body, rng):
    cuts = sorted(rng.randint(0, len(body)) for _ in range(rng.choice([1, 3, 40])))
    return [body[start:end] for start, end in zip([0, *cuts], [*cuts, len(body)], strict=True)]


@pytest.mark.parametrize(
    ("pieces", "stamps", "first_answer_at", "end_at"),
    [
        ([ROLE, b": ping\n\n", ONE, LAST, USAGE, DONE], [3, 4], 3, 4),
        ([delta(reasoning="a"), LAST, USAGE], [1, 2], 2, 2),
        ([delta(reasoning_content="a", content=""), LAST, USAGE], [1, 2], 2, 2),
        ([delta(content=None, tool_calls=[]), delta(tool_calls=TOOL), delta("tool_calls")], [2], None, 2),
        ([ONE, ONE, delta("length"), USAGE, DONE], [1, 2], 1, 2),
        ([sse(ONE)[:9], sse(ONE)[9:], sse(ONE, LAST)], [2, 3, 3], 2, 3),
        ([encode(WHOLE)[:9], encode(WHOLE)[9:]], [2], 2, 2),
        # Usage shows tokens that had no text: the reply lasted until they were made.
        ([ONE, delta(content=""), delta("length", content=""), usage(9, 3), DONE], [1], 1, 3),
        ([ONE, delta("length"), usage(9, 50), DONE], [1], 1, 2),
        ([ROLE, delta("length"), USAGE], [], None, 2),
    ],
)
def test_times(pieces, stamps, first_answer_at, end_at):
    reply = read(pieces)
    assert (reply.outcome, list(reply.stamps)) == ("ok", stamps)
    assert (reply.first_answer_at, reply.end_at) == (first_answer_at, end_at)


def test_a_broken_connection_fails_only_an_answer_that_was_not_complete():
    assert read([encode(WHOLE)[:-5]], broken=True).outcome == "cut"
    assert read([b"<html>"], broken=True).outcome == "malformed"
    assert read([ONE, LAST], broken=True).outcome == "ok"


def test_any_split_gives_the_same_reply():
    rng = random.Random(1)
    for name, shape in SHAPES.items():
        body = shape.body
        whole = facts(read([body], shape.status, api=shape.api))
        splits = [split(body, rng) for _ in range(30)]
        if len(body) < 2000:
            splits += [[body[:i], body[i:]] for i in range(len(body))] + [[bytes([byte]) for byte in body]]
        assert whole[0] == shape.outcome, name
        for pieces in splits:
            assert facts(read(pieces, shape.status, api=shape.api)) == whole, (name, pieces)


def test_mutated_replies_never_raise_and_split_alike():
    rng = random.Random(2)
    bodies = [shape.body for shape in SHAPES.values() if len(shape.body) < 2000]
    parts = [b"\r", b"\n", b"\n\n", b"data:", b"null", b"[]", b"{}", b"1e999", b"-1", b"NaN", b'"', b"\xff", b"\\ud800"]
    for _ in range(6000):
        body = bytearray(rng.choice(bodies))
        for _ in range(rng.randint(1, 4)):
            at = rng.randint(0, len(body))
            new = rng.choice([b"", rng.randbytes(2), rng.choice(parts), rng.choice(bodies)[rng.randrange(80) :]])
            body[at : at + rng.choice([0, 1, 4, 30])] = new
        status, broken = rng.choice([200, 200, 200, 500]), rng.random() < 0.3
        api = rng.choice(list(APIS))
        reply = read([bytes(body)], status, broken, api)
        assert reply.outcome is not None and reply.end_at is not None
        assert facts(read(split(bytes(body), rng), status, broken, api)) == facts(reply), body


@pytest.mark.parametrize("status", [200, 500])
@pytest.mark.parametrize("api", ["chat", "generate"])
def test_extreme_json_never_raises(status, api):
    values = [b"9" * 5000, b"1e999", *(b"[" * n + b"]" * n for n in (*range(850, 1000, 3), 100_000))]
    for value in values:
        for form in b'{"error":%b}', b'{"generated_text":"","details":{"finish_reason":%b}}', b'{"usage":%b,"a":NaN}':
            assert read([form % value], status, api=api).outcome
            assert read([b"data: %b\n\n" % (form % value)], status, api=api).outcome


def test_an_event_of_endless_lines_is_refused_in_linear_time(monkeypatch):
    decoded, decoder = [], APIS["chat"].decoder
    counting = decoder._replace(parse=lambda payload: decoded.append(len(payload)) or decoder.parse(payload))
    monkeypatch.setattr(APIS["chat"], "decoder", counting)
    assert read([b"data: " + b"x" * 65_536 + b"\n"] * 200).outcome == "too_large"
    assert sum(decoded) < 2 * MAX_EVENT_BYTES
