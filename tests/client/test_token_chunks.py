"""The fast path for token chunks must never give another reply than the full parser does."""

import asyncio
import json
import random
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from replayer.client import connection
from replayer.client.transport import Exchange
from replayer.protocols import APIS
from replayer.protocols.reply import Reply
from tests.protocols.named_events import EVENTS_OF, Said, event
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


def numbered(piece, kind="output_text"):
    """As vLLM writes it, with a number that differs from one event to the next."""
    fields = {"delta": piece, "sequence_number": len(piece) ** 2, "type": f"response.{kind}.delta"}
    data = json.dumps(fields, separators=(",", ":"), ensure_ascii=False)
    return f"event: {fields['type']}\ndata: {data}\n\n".encode()


FORMS_OF = {
    "chat": FORMS,
    "responses": [
        numbered,
        lambda piece: numbered(piece, "reasoning_text"),
        lambda piece: numbered(piece, "function_call_arguments"),
        lambda piece: event("response.output_text.delta", delta=piece),
    ],
    "messages": [
        lambda piece, key=key: event("content_block_delta", index=0, delta={key: piece})
        for key in ("text", "thinking", "partial_json")
    ],
}
ENDS = {"chat": [delta("length"), usage(3, 5), DONE]} | {api: of(Said(cut=True))[-2:] for api, of in EVENTS_OF.items()}


def chunk(body):
    return b"%x\r\n%b\r\n" % (len(body), body)


def read(pieces, api):
    exchange = Exchange(0, 0.0, 0, "/", b"", Reply(APIS[api].decoder, 5, keep_text=True))
    wire = connection.Connection(Mock(reader=None), SimpleNamespace(fileno=lambda: -1))
    wire.connection_made(Mock(get_write_buffer_size=lambda: 0))
    wire.send(exchange, b"", was_idle=False)
    for at, piece in enumerate([HEAD, *pieces], 10**9):
        wire.receive(piece, at)
    wire.close()
    reply = exchange.reply
    said = reply.text, reply.reasoning, reply.tool_calls
    return reply.outcome, reply.error, list(reply.stamps), reply.first_answer_at, reply.completion_tokens, said


def stream(rng, api):
    form, pieces = rng.choice(FORMS_OF[api]), []
    for _ in range(12):
        form = rng.choice(FORMS_OF[api]) if rng.random() < 0.1 else form
        piece = bytearray(chunk(sse(form(rng.choice(TEXTS[: rng.choice([3, 99])])))))
        if rng.random() < 0.05:
            at = rng.randrange(len(piece))
            piece[at : at + rng.randrange(2)] = rng.choice([b"", b'"', b"\\", b"\n", b"\xff", b"1"])
        cut = rng.randrange(1, len(piece)) if rng.random() < 0.1 else len(piece)
        pieces += filter(None, [bytes(piece[:cut]), bytes(piece[cut:])])
    return [*pieces, chunk(sse(*ENDS[api])), b"0\r\n\r\n"]


@pytest.mark.parametrize("api", FORMS_OF)
def test_the_fast_path_changes_nothing(api, monkeypatch):
    rng = random.Random(0)
    streams = [stream(rng, api) for _ in range(300)]

    async def all_read():
        return [read(pieces, api) for pieces in streams]

    quick = asyncio.run(all_read())
    monkeypatch.setattr(connection, "chunk_template", lambda *_: None)
    assert quick == asyncio.run(all_read())


@pytest.mark.parametrize("api", FORMS_OF)
def test_a_plain_stream_is_parsed_only_at_its_ends(api, monkeypatch):
    fed, feed = [], Reply.feed
    monkeypatch.setattr(Reply, "feed", lambda reply, data, at: fed.append(data) or feed(reply, data, at))

    async def one():
        return read([*(chunk(sse(FORMS_OF[api][0]("a" * n))) for n in range(1, 50)), chunk(sse(*ENDS[api]))], api)

    assert (len(asyncio.run(one())[2]), len(fed)) == (49, 2)
