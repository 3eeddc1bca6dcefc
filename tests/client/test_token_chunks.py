"""The fast path for token chunks must never give another reply than the full parser does."""

import asyncio
import errno
import json
import os
import random
import shutil
import socket
import struct
import sys
import time
from contextlib import ExitStack, closing
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from replayer.client import connection, kernel, token_chunks
from replayer.client.transport import Exchange, clock
from replayer.protocols import APIS
from replayer.protocols.reply import Reply
from tests.protocols.named_events import EVENTS_OF, Said, event
from tests.scripted import DONE, delta, sse, text, usage
from tests.support.metronome import metronome

HEAD = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
TEXTS = ["a", " the", "é", "\u2028", "x" * 200, ":", ": ", "index", "", "\n", 'a"', "\\", '"},"finish_reason":"abort']
TEXTS += ["a\tb\r\n", "\\n", '\\\\"', "\x1b", '"sequence_number":1,']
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


@pytest.fixture(autouse=True, params=["python", "compiled"])
def inner_loop(request, monkeypatch):
    module = token_chunks
    if request.param == "compiled":
        name = "replayer.client._token_chunks"
        module = import_module(name) if os.environ.get("CI") else pytest.importorskip(name)
    for name in "TokenChunks", "read_ready":
        monkeypatch.setattr(kernel, name, getattr(module, name))
    return module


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
    # Bytes that are no UTF-8 count as they came on the fast path, and as their replacement on the other.
    counts = reply.completion_tokens, any(b"\xff" in piece for piece in pieces) or reply.text_bytes
    return reply.outcome, reply.error, list(reply.stamps), reply.first_answer_at, counts, said


def stream(rng, api):
    form, pieces = rng.choice(FORMS_OF[api]), []
    for _ in range(12):
        form = rng.choice(FORMS_OF[api]) if rng.random() < 0.1 else form
        piece = bytearray(chunk(sse(form(rng.choice(TEXTS[: rng.choice([3, 99])])))))
        if rng.random() < 0.05:
            at = rng.randrange(len(piece))
            piece[at : at + rng.randrange(2)] = rng.choice([b"", b'"', b"\\", b"\n", b"\xff", b"1"])
        cut = rng.randrange(1, len(piece)) if rng.random() < 0.1 else len(piece)
        head = pieces.pop() if pieces and rng.random() < 0.2 else b""  # several chunks in one read
        pieces += filter(None, [head + bytes(piece[:cut]), bytes(piece[cut:])])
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
        return read(
            [
                *(chunk(sse(FORMS_OF[api][0]("a" * n + '\n"é'[: n % 4 * (n > 1)]))) for n in range(1, 50)),
                chunk(sse(*ENDS[api])),
            ],
            api,
        )

    assert (len(asyncio.run(one())[2]), len(fed)) == (49, 2)


@pytest.fixture
def streams():
    """`open(chunks)` gives the far end of a connection, and a list of what its receiver gets."""
    if not kernel.stamps_packets():
        pytest.skip("needs Linux's receive timestamps")
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:
        reader = stack.enter_context(closing(kernel.StampedReader()))

        def open_one(chunks=None):
            sock, got = stack.enter_context(socket.create_connection(listener.getsockname())), []
            sock.setblocking(False)
            lost = lambda error: (got.append(error and error.errno), reader.remove(sock.fileno(), receiver))  # noqa: E731
            receiver = SimpleNamespace(receive=lambda data, at: got.append(data), connection_lost=lost)
            reader.add(sock, chunks, receiver)
            return stack.enter_context(listener.accept()[0]), got

        def read_until(done):
            deadline = time.monotonic() + 10
            while not done():
                assert time.monotonic() < deadline
                reader.read(lambda: None)

        yield SimpleNamespace(open=open_one, read_until=read_until)


def test_a_read_takes_tokens_with_their_arrival_and_leaves_all_else(inner_loop, streams):
    token, chunks = chunk(sse(delta(content="a"))), inner_loop.TokenChunks()
    chunks.expect(*token_chunks.chunk_template(token, token.partition(b"\r\n")[2][:-2], "a"), 5, 0.0, True)
    (tokens, untaken), (other, parsed), (_, silent), (reset, error) = map(streams.open, (chunks, None, None, None))
    time.sleep(0.1)  # the kernel starts to stamp a moment after it is asked
    before = clock()
    tokens.send(chunk(sse(delta(content="b\n"))))
    other.send(b"0\r\n\r\n")
    reset.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    reset.close()
    time.sleep(0.2)
    read_at = clock()
    streams.read_until(lambda: parsed and error)
    assert (untaken, parsed, silent, error) == ([], [b"0\r\n\r\n"], [], [errno.ECONNRESET])
    stamps, text_bytes, texts = chunks.collect()
    assert (text_bytes, texts) == (2, [b"b\\n"])
    assert before - 1e-3 <= struct.unpack("d", stamps)[0] < read_at - 0.1


@pytest.mark.parametrize("size", [1, 2**15 - 1, 2**15, 2**15 + 1, 2**16])
@pytest.mark.parametrize("closes", [False, True])
def test_all_that_waits_is_read_though_nothing_more_arrives(streams, size, closes):
    opened, data = [streams.open() for _ in range(40)], random.Random(0).randbytes(size)
    for far, _ in opened:
        far.sendall(data)
        if closes:
            far.close()
    streams.read_until(
        lambda: all(b"".join(filter(None, got)) == data and (got[-1] is None) == closes for _, got in opened)
    )


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="the metronome needs Linux and cc")
@pytest.mark.parametrize("api", ["chat", "completions", "responses", "messages"])
def test_streams_like_vllms_are_counted_whole(api, play, tmp_path):
    with metronome(tmp_path, 5, 2, like_vllm=True) as url:
        rows = play(url, [(3 * i, 20, 20 + i) for i in range(20)], api=api).rows
    assert rows["chunks"].tolist() == rows["completion_tokens"].tolist() == list(range(20, 40))
    assert (rows["end_s"] - rows["sent_s"] >= 0.005 + 0.002 * (rows["chunks"] - 1) - 1e-3).all()
