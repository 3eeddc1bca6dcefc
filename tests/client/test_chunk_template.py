"""The fast path for token chunks must never give another reply than the full parser does."""

import asyncio
import random
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from replayer.client import connection
from replayer.client.transport import Exchange
from replayer.protocols.chat import Chat
from replayer.protocols.reply import Reply
from tests.scripted import DONE, delta, sse, text, usage

HEAD = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
TEXTS = ["a", " the", "é", "\u2028", "x" * 200, ":", ": ", "index", "", "\n", 'a"', "\\", '"},"finish_reason":"abort']
FORMS = [
    lambda piece: delta(content=piece),
    lambda piece: delta(reasoning=piece),
    lambda piece: delta(content="", reasoning_content=piece),
    lambda piece: delta(content=piece) | {"usage": {"completion_tokens": len(piece)}},
    lambda piece: {"decoy": {"text": piece}} | delta(content="a"),
    text,
]


def chunk(body):
    return b"%x\r\n%b\r\n" % (len(body), body)


def read(pieces):
    exchange = Exchange(0, 0.0, 0, "/", b"", Reply(Chat.decoder, 5))
    wire = connection.Connection(Mock(reader=None), SimpleNamespace(fileno=lambda: -1))
    wire.connection_made(Mock(get_write_buffer_size=lambda: 0))
    wire.send(exchange, b"", was_idle=False)
    for at, piece in enumerate([HEAD, *pieces], 10**9):
        wire.receive(piece, at)
    wire.close()
    reply = exchange.reply
    return reply.outcome, reply.error, list(reply.stamps), reply.first_answer_at, reply.completion_tokens


def stream(rng):
    form, pieces = rng.choice(FORMS), []
    for _ in range(12):
        form = rng.choice(FORMS) if rng.random() < 0.1 else form
        piece = bytearray(chunk(sse(form(rng.choice(TEXTS[: rng.choice([3, 99])])))))
        if rng.random() < 0.05:
            at = rng.randrange(len(piece))
            piece[at : at + rng.randrange(2)] = rng.choice([b"", b'"', b"\\", b"\n", b"\xff", b"1"])
        cut = rng.randrange(1, len(piece)) if rng.random() < 0.1 else len(piece)
        pieces += filter(None, [bytes(piece[:cut]), bytes(piece[cut:])])
    return [*pieces, chunk(sse(delta("length"), usage(3, 5), DONE)), b"0\r\n\r\n"]


@pytest.mark.parametrize("seed", range(3))
def test_the_fast_path_changes_nothing(seed, monkeypatch):
    rng = random.Random(seed)
    streams = [stream(rng) for _ in range(150)]

    async def all_read():
        return [read(pieces) for pieces in streams]

    quick = asyncio.run(all_read())
    monkeypatch.setattr(connection, "chunk_template", lambda *_: None)
    assert quick == asyncio.run(all_read())


def test_a_plain_stream_is_parsed_only_at_its_ends(monkeypatch):
    fed, feed = [], Reply.feed
    monkeypatch.setattr(Reply, "feed", lambda reply, data, at: fed.append(data) or feed(reply, data, at))

    async def one():
        return read([*(chunk(sse(delta(content="a" * n))) for n in range(1, 50)), chunk(sse(delta("length")))])

    assert (len(asyncio.run(one())[2]), len(fed)) == (49, 2)
