import asyncio
import base64
import io
import json
import os
import random
import socket
import struct
import subprocess
import sys
import threading
import tracemalloc
import wave
from contextlib import contextmanager

import httpx
import pytest
import uvicorn

import replayer
from replayer import middleware
from replayer.core.settings import Replica
from replayer.middleware import Footprints
from replayer.simulator.hardware import configure
from replayer.simulator.server import App
from replayer.traffic.inputs import load_trace
from tests.helpers import write_trace

CHAT = "/v1/chat/completions"
USAGE = {"usage": {"prompt_tokens": 9, "completion_tokens": 2}}
SSE = [(b"Content-Type", b"text/event-stream")]


@contextmanager
def serving(app):
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", interface="asgi3", ws="none", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()
            app.flush()


def simulator(file, **settings):
    return Footprints(App(configure(Replica())), file, **settings)


def ask(**more):
    model = configure(Replica()).name
    return {"model": model, "messages": [{"role": "user", "content": "private words"}], "max_tokens": 3} | more


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def exchange(file, pieces, headers=SSE, body=b"{}", path=CHAT, error=None):
    """One request straight through the middleware, which must pass each message on before the next is made."""
    seen = []

    async def app(scope, receive, send):
        assert (await receive())["body"] is body
        messages = [{"type": "http.response.start", "status": 200, "headers": headers}]
        messages += [{"type": "http.response.body", "body": piece, "more_body": True} for piece in pieces]
        for message in messages if error else [*messages, {"type": "http.response.body"}]:
            before = dict(message)
            await send(message)
            assert seen[-1] is message and message == before
        if error:
            raise error

    async def receive():
        return {"type": "http.request", "body": body}

    async def send(message):
        seen.append(message)

    recorder = file if isinstance(file, Footprints) else Footprints(app, file)
    recorder.app = app
    try:
        asyncio.run(recorder({"type": "http", "method": "POST", "path": path, "headers": []}, receive, send))
    finally:
        recorder.flush()
    return recorder


def event(fields):
    return b"data: " + json.dumps(fields).encode() + b"\n\n"


def test_a_replayed_plan_is_recorded_as_it_was_sent(tmp_path):
    plan = [(30 * i, 20 + 7 * i, 2 + i % 5, {"stream": i % 3 > 0}) for i in range(24)]
    app = simulator(tmp_path / "f.jsonl", region="eu")
    with serving(app) as client:
        trace = write_trace(tmp_path / "plan.jsonl", plan)
        replayer.run(trace, url=str(client.base_url), header="X-Tenant: Zoe", out=tmp_path / "out")
    recorded = load_trace(tmp_path / "f.jsonl").rows.tail(len(plan))  # the client's own probes come first
    found = recorded.sort_values("input_tokens")[["input_tokens", "output_tokens", "stream"]].to_numpy().tolist()
    assert found == [[inputs, outputs, more["stream"]] for _, inputs, outputs, more in plan]
    assert set(recorded["tenant"]) == {"Zoe"} and set(recorded["region"]) == {"eu"}
    assert set(recorded["model"]) == {ask()["model"]}


def test_requests_without_counts_are_left_out_and_counted(tmp_path, caplog):
    app = simulator(tmp_path / "f.jsonl")
    running = {"include_usage": True, "continuous_usage_stats": True}
    with serving(app) as client:
        assert client.post(CHAT, json=ask(stream=True)).text.endswith("[DONE]\n\n")
        assert client.post(CHAT, content=b"\xff{").status_code == 400
        assert client.get("/health").status_code == 200
        for options in {"include_usage": True}, running:
            with client.stream("POST", CHAT, json=ask(stream=True, max_tokens=4000, stream_options=options)) as reply:
                next(reply.iter_raw())
    assert app.counts == {"recorded": 1, "no_usage": 1, "status_400": 1, "unfinished": 1}
    (row,) = rows(tmp_path / "f.jsonl")
    assert row["cut_short"] and 1 <= row["output_tokens"] < 4000
    assert len(rows(tmp_path / "f.jsonl.left-out")) == 3 and "1 for no_usage" in caplog.text


@pytest.mark.parametrize("salt", ["", "pepper"])
def test_no_text_or_key_is_stored(tmp_path, monkeypatch, salt):
    for name, value in {"FILE": tmp_path / "%Y" / "f.jsonl", "TENANT_HEADER": "Authorization", "SALT": salt}.items():
        monkeypatch.setenv(f"REPLAYER_FOOTPRINTS_{name}", str(value))
    with serving(Footprints(app=App(configure(Replica())))) as client:  # as Starlette, and so vLLM, builds it
        for key in "aab":
            client.post(CHAT, json=ask(priority=2, user="private"), headers={"Authorization": f"Bearer private-{key}"})
    (path,) = tmp_path.glob("2*/f.jsonl")
    assert "private" not in path.read_text() and rows(path)[0]["priority"] == "2"
    first, again, other = (row["tenant"] for row in rows(path))
    assert first == again != other if salt else first is other is None


def test_usage_is_found_however_a_stream_is_cut(tmp_path):
    decoy = event({"choices": [{"delta": {"content": json.dumps(USAGE).replace("9", "77")}}], "usage": None})
    stream, chance = decoy + b": ping\n\n" + event(USAGE) + decoy + b"data: [DONE]\n\n", random.Random(0)
    recorder = Footprints(None, tmp_path / "f.jsonl")
    for _ in range(100):
        data = chance.choice([stream, stream.replace(b"\n", b"\r\n"), stream.replace(b"data: ", b"data:")])
        cuts = sorted(chance.sample(range(len(data)), chance.choice([0, 2, 20, len(data)])))
        exchange(recorder, [data[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)])
    assert [(row["input_tokens"], row["output_tokens"]) for row in rows(tmp_path / "f.jsonl")] == [(9, 2)] * 100


@pytest.mark.parametrize(
    ("given", "outcome"),
    [
        ({"pieces": [event(USAGE)], "body": b"[" * 100_000}, "recorded"),
        ({"pieces": [event(USAGE)], "body": b'{"model": {"a": 1}}'}, "recorded"),
        ({"pieces": [event({"response": {"usage": {"input_tokens": 9, "output_tokens": 2}}})]}, "recorded"),
        ({"pieces": [json.dumps(USAGE, indent=1).encode()], "headers": ()}, "recorded"),
        ({"pieces": [event({"usage": {"prompt_tokens": -1, "completion_tokens": 2}})]}, "no_usage"),
        ({"pieces": [event({"usage": {"completion_tokens": 2}})]}, "no_usage"),
        ({"pieces": ["not bytes"]}, "unreadable"),
        ({"pieces": [b"\x1f\x8b"], "headers": [(b"content-encoding", b"gzip")]}, "compressed"),
        ({"pieces": [b"x" * 2**20] * 17}, "too_large"),
        ({"pieces": [event(USAGE)], "body": b'{"messages": [{"content": [{"type": "image"}, 1]}, 2]}'}, "recorded"),
        ({"pieces": [b'[{"index": 0, "score": 1}]'], "path": "/v1/rerank"}, "no_usage"),
    ],
)
def test_odd_bodies_pass_untouched(tmp_path, given, outcome):
    assert exchange(tmp_path / "f.jsonl", **given).counts == {outcome: 1}


def footprint(tmp_path, path, body, answer, headers=()):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    answer = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
    pieces = [answer[at : at + 5000] for at in range(0, len(answer), 5000)]
    exchange(tmp_path / "f.jsonl", pieces, headers, body, path)
    assert "private" not in (tmp_path / "f.jsonl").read_text()
    return load_trace(tmp_path / "f.jsonl").rows.iloc[-1]


@pytest.mark.parametrize(
    ("path", "body", "kind", "items"),
    [
        ("/v1/embeddings", {"input": "private"}, "embeddings", 1),
        ("/v1/embeddings", {"input": ["private, a", "b", "c"]}, "embeddings", 3),
        ("/v1/embeddings", {"input": [5, 6, 7]}, "embeddings", 1),
        ("/v1/embeddings", {"input": [[5, 6, 7], [8]]}, "embeddings", 2),
        ("/v2/rerank", {"query": "private", "documents": [{"text": "private"}] * 4}, "rerank", 4),
    ],
)
@pytest.mark.parametrize("usage_first", [False, True])
def test_embeddings_and_rerank_have_their_items(tmp_path, path, body, kind, items, usage_first):
    fields = [("data", [0.5] * 20_000 + ['"usage": {"prompt_tokens": 1}']), ("usage", {"total_tokens": 31})]
    row = footprint(tmp_path, path, body | {"model": "m"}, dict(fields[::-1] if usage_first else fields))
    assert row[["kind", "items", "input_tokens", "output_tokens", "model"]].tolist() == [kind, items, 31, 0, "m"]


def png(width, height):
    return b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", width, height)


def data_url(head):
    return "data:image/x;base64," + base64.b64encode(head + b"\xff" * 999).decode()


@pytest.mark.parametrize(
    "head",
    [
        png(640, 480),
        b"GIF89a\x80\x02\xe0\x01",
        b"\xff\xd8\xff\xe1\xff\xff" + b"\xff\xc0" * 32766 + b"\0\xff\xc2\0\x11\x08\x01\xe0\x02\x80",
        b"RIFF\0\0\0\0WEBPVP8 \0\0\0\0\0\0\0\x9d\x01\x2a\x80\x02\xe0\x01",
        b"RIFF\0\0\0\0WEBPVP8L\0\0\0\0\x2f" + struct.pack("<I", 639 | 479 << 14),
        b"RIFF\0\0\0\0WEBPVP8X\0\0\0\0\0\0\0\0\x7f\x02\0\xdf\x01\0",
    ],
    ids=["png", "gif", "jpeg", "webp", "lossless webp", "extended webp"],
)
def test_an_images_size_is_read_from_its_head(tmp_path, head):
    body = {"messages": [{"content": [{"type": "image_url", "image_url": {"url": data_url(head)}}]}]}
    row = footprint(tmp_path, CHAT, json.dumps(body).replace("/", "\\/").encode(), USAGE)
    assert row[["images", "image_width", "image_height"]].tolist() == [1, 640, 480]


def test_images_are_counted_in_each_api_and_keep_their_pixels(tmp_path):
    urls = [data_url(png(100, 100)), data_url(png(700, 700)), "https://private.example/a.png", "data:;base64,!"]
    usage = {"usage": {"input_tokens": 9, "output_tokens": 2}}
    sources = [{"type": "image", "source": {"type": "base64", "data": url.partition(",")[2]}} for url in urls]
    bodies = {
        CHAT: {"messages": [{"content": [{"type": "image_url", "image_url": {"url": url}}]} for url in urls]},
        "/v1/responses": {"input": [{"content": [{"type": "input_image", "image_url": url} for url in urls]}]},
        "/v1/messages": {"messages": [{"content": [{"type": "tool_result", "content": sources}]}]},
    }
    for path, body in bodies.items():
        assert footprint(tmp_path, path, body, usage)[["images", "image_width", "image_height"]].tolist() == [
            4,
            500,
            500,
        ]
    footprint(tmp_path, CHAT, {"messages": [{"content": json.dumps(bodies[CHAT])}]}, USAGE)
    assert "images" not in rows(tmp_path / "f.jsonl")[-1]


def test_a_messages_stream_counts_its_input_first(tmp_path):
    opening = {"model": "m", "usage": {"input_tokens": 9, "cache_read_input_tokens": 30, "output_tokens": 1}}
    pieces = [b"event: message_start\n" + event({"message": opening}), event({"usage": {"output_tokens": 7}})]
    exchange(tmp_path / "f.jsonl", pieces, path="/v1/messages")
    assert [(row["model"], row["input_tokens"], row["output_tokens"]) for row in rows(tmp_path / "f.jsonl")] == [
        ("m", 39, 7)
    ]


def wav(seconds):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((2, 2, 22_050, 0, "NONE", ""))
        sound.writeframes(bytes(int(seconds * 22_050) * 4))
    return file.getvalue()


def upload(audio):
    files = {"file": ("private.wav", audio), "model": (None, "whisper")}
    return httpx.Request("POST", "http://127.0.0.1", files=files).read()


@pytest.mark.parametrize(
    ("audio", "answer", "expected"),
    [
        (wav(2.5), {"text": "private", "usage": {"type": "duration", "seconds": 3}}, [2.5, 0, 0]),
        (wav(2.5)[:40] + b"\xff" * 4 + wav(2.5)[44:], {"text": "private"}, [2.5, 0, 0]),
        (b"ID3", {"text": "private", "usage": {"type": "duration", "seconds": 3}}, [3, 0, 0]),
        (b"ID3", {"duration": "7.25", "text": "private " * 9999}, [7.25, 0, 0]),
        (wav(1), event({"usage": None}) + event(USAGE) + b"data: [DONE]\n\n", [1, 9, 2]),
    ],
    ids=["wav", "wav of no stated length", "seconds", "duration", "stream"],
)
def test_a_transcription_has_its_seconds(tmp_path, audio, answer, expected):
    row = footprint(tmp_path, "/v1/audio/transcriptions", upload(audio), answer)
    assert row[["audio_s", "input_tokens", "output_tokens"]].tolist() == pytest.approx(expected, abs=0.01)
    assert row[["kind", "model"]].tolist() == ["transcriptions", "whisper"]


def test_large_uploads_and_answers_are_not_held(tmp_path):
    body, vectors = upload(wav(300)), [b"0.5," * 2**18] * 40
    tracemalloc.start()
    exchange(tmp_path / "f.jsonl", [b"{}"], (), body, "/v1/audio/transcriptions")
    exchange(tmp_path / "f.jsonl", [*vectors, json.dumps(USAGE).encode()], (), b"{}", "/v1/embeddings")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    transcription, embeddings = rows(tmp_path / "f.jsonl")
    assert (transcription["audio_s"], embeddings["input_tokens"]) == (300, 9) and peak_bytes < 2**20


def test_a_realtime_session_has_the_audio_that_was_appended(tmp_path):
    append = {"type": "input_audio_buffer.append", "audio": base64.b64encode(b"\xff" * 3200).decode()}
    texts = [json.dumps({"type": "session.update", "model": "m"}), "{", *[json.dumps(append)] * 25]
    done = {"type": "websocket.send", "text": json.dumps({"type": "transcription.done", "text": "private"} | USAGE)}
    waiting, passed = [{"type": "websocket.receive", "text": text} for text in texts], []

    async def app(scope, receive, send):
        while waiting:
            expected = waiting[0]
            assert await receive() is expected
        await send(done)

    async def receive():
        return waiting.pop(0)

    async def send(message):
        passed.append(message)

    recorder = Footprints(app, tmp_path / "f.jsonl")
    for _ in range(2):
        asyncio.run(recorder({"type": "websocket", "path": "/v1/realtime"}, receive, send))
    recorder.flush()
    assert passed == [done, done] and recorder.counts == {"recorded": 1, "no_audio": 1}
    row = load_trace(tmp_path / "f.jsonl").rows.iloc[0]
    assert row[["kind", "model", "audio_s", "input_tokens", "output_tokens"]].tolist() == ["realtime", "m", 2.5, 9, 2]


def test_the_applications_own_error_is_not_swallowed(tmp_path):
    with pytest.raises(KeyError):
        exchange(tmp_path / "f.jsonl", [b"data: "], error=KeyError())
    assert rows(tmp_path / "f.jsonl.left-out")[0]["left_out"] == "unfinished"


def test_a_client_that_hangs_up_at_done_had_its_whole_answer(tmp_path):
    with pytest.raises(OSError):
        exchange(tmp_path / "f.jsonl", [event(USAGE), b"data: [DONE]\n\n"], error=OSError())
    assert rows(tmp_path / "f.jsonl")[0]["cut_short"] is False


@pytest.mark.parametrize("name", ["file/f.jsonl", "", "nul\0"])
def test_a_bad_path_fails_no_request(tmp_path, caplog, name):
    (tmp_path / "file").touch()
    assert exchange(f"{tmp_path}/{name}", [event(USAGE)]).counts == {"not_written": 1}
    assert "1 for not_written (" in caplog.text


def test_a_stuck_disk_holds_up_no_request(tmp_path, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    monkeypatch.setattr(middleware, "MOST_WAITING_ROWS", 2)
    app = simulator(tmp_path / "f.jsonl")
    with serving(app) as client, (tmp_path / "f.jsonl").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert all(client.post(CHAT, json=ask()).is_success for _ in range(8))
    assert app.counts["disk_too_slow"] == 8 - len(rows(tmp_path / "f.jsonl")) > 0


WORKERS = """
import asyncio, os, resource, sys
from replayer.middleware import Footprints
assert not {"numpy", "pandas", "httpx", "yaml"} & set(sys.modules)

async def app(scope, receive, send):
    if scope["type"] == "lifespan":
        return await send({"type": "lifespan.shutdown.complete"})
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": b'{"usage": {"prompt_tokens": 9, "completion_tokens": 2}}'})

async def work(tenant):
    for i in range(500):
        scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": [(b"x-tenant", tenant)]}
        await recorder(scope, None, lambda message: asyncio.sleep(0))
        if i % 50 == 0:
            recorder.flush()
    await recorder({"type": "lifespan"}, None, lambda message: asyncio.sleep(0))

recorder = Footprints(app, sys.argv[1])
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
for tenant in b"a", b"b", b"c":
    if not os.fork():
        asyncio.run(work(tenant))
        os.write(1, b"%d " % recorder.counts.get("recorded", 0))
        os._exit(0)
assert [os.wait()[1] for _ in range(3)] == [0, 0, 0]
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(("room_bytes", "all_fit"), [(10**7, True), (50_001, False)])
def test_workers_share_a_file_and_a_full_disk_leaves_whole_lines(tmp_path, room_bytes, all_fit):
    words = [sys.executable, "-B", "-c", WORKERS, tmp_path / "f.jsonl", str(room_bytes)]
    done = subprocess.run(words, capture_output=True, text=True, check=True, timeout=60)
    recorded = len(load_trace(tmp_path / "f.jsonl").rows)
    assert recorded == sum(map(int, done.stdout.split()))
    assert recorded == 1500 if all_fit else 0 < recorded < 1500 and "not_written" in done.stderr
