"""Embeddings, rerank, images and audio, through sockets."""

import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import replayer
from replayer.core.errors import InputError
from replayer.report.document import describe
from replayer.report.markdown import to_markdown
from replayer.results.store import load_run
from tests import kinds
from tests.helpers import command
from tests.kinds import ROUTES, SPECIAL_TOKENS, live_server, pictures, write_tone
from tests.scripted import count_words

UNIFORM = {"distribution": "uniform", "min": 20, "max": 60}


@pytest.fixture
def server(serve):
    return serve(kinds.chat, ROUTES)


@pytest.fixture
def run(tmp_path):
    """Of a scenario in which a client that follows none sends `count` requests."""

    def play(*clients, count=10, **options):
        arrivals = {"rate": 100, "arrivals": "constant"}
        stated = [{"name": "a"} | ({} if "after" in each else arrivals) | each for each in clients]
        (path := tmp_path / "scenario.yaml").write_text(json.dumps({"duration": f"{count / 100}s", "clients": stated}))
        result = replayer.run(path, out=tmp_path / "out", **options)
        return result, pd.read_parquet(tmp_path / "out/requests.parquet")

    return play


def load(server):
    calls = [call for call in server.calls if "x-request-id" in call.headers]
    return sorted(calls, key=lambda call: call.headers["x-request-id"])


def stored(folder):
    tables = (pd.read_parquet(path).to_csv().encode() for path in folder.rglob("*.parquet"))
    return b"".join([*tables, *(path.read_bytes() for path in folder.rglob("*") if path.is_file())])


def test_a_batch_has_the_planned_texts_and_tokens(server, run, transport):
    client = {"api": "embeddings", "input_tokens": UNIFORM, "batch": {"distribution": "uniform", "min": 1, "max": 9}}
    result, rows = run(client, url=server.url, transport=transport)
    batches = [call.json["input"] for call in load(server)]
    assert list(map(len, batches)) == rows["items"].tolist() and len(set(map(len, batches))) > 2
    assert [sum(count_words(text) + SPECIAL_TOKENS for text in each) for each in batches] == list(rows["input_tokens"])
    assert max(Counter(text for each in batches for text in each).values()) == 1
    assert (result.requests.ok, result.ttft_ms.p50, result.warnings) == (10, None, [])
    figures = result.kinds["embeddings"]
    assert result.items_per_s == pytest.approx(result.throughput_rps * rows["items"].mean(), rel=1e-3)
    assert figures.tokens_per_s == pytest.approx(result.throughput_rps * rows["input_tokens"].mean(), rel=1e-3)
    assert "TTFT" not in to_markdown(describe(result)) and "Items/s" in to_markdown(describe(result))


def test_rerank_counts_the_query_with_each_document(server, run):
    result, _ = run({"api": "rerank", "input_tokens": 50, "query_tokens": 12, "batch": 7}, url=server.url)
    for body in (call.json for call in load(server)):
        assert count_words(body["query"]) == 12
        assert [count_words(text) + SPECIAL_TOKENS for text in body["documents"]] == [50] * 7
    assert (result.requests.ok, result.lengths.ratio.input) == (10, 1)


@pytest.mark.parametrize(
    ("reply", "outcome", "why"),
    [
        ({"data": [{"embedding": [0.5, 0.5]}]}, "cut", "1 results for 3 inputs"),
        ({"data": [{"embedding": None}] * 3}, "cut", "0 results for 3 inputs"),
        ({"object": "list"}, "malformed", "no embeddings"),
    ],
)
def test_a_reply_that_lacks_vectors_is_a_failure(serve, run, reply, outcome, why):
    def script(call):
        return call.respond(200, reply) if len(call.json["input"]) > 1 else kinds.embed(call)

    _, rows = run({"api": "embeddings", "input_tokens": 20, "batch": 3}, url=serve(routes={"/embeddings": script}).url)
    assert set(rows["outcome"]) == {outcome} and why in rows["error"][0]


def test_a_file_of_texts_is_sent_as_it_is_and_not_stored(server, tmp_path):
    texts = [f'Zażółć "gęślą" jaźń number {i}' for i in range(6)]
    (path := tmp_path / "texts.txt").write_text("\n".join(texts))
    flags = "--url", f"{server.url}/v1/embeddings", "--batch", 2, "--rate", 50, "--out", tmp_path / "out"
    done = command("run", path, *flags)
    assert done.returncode == 0 and "TTFT" not in done.stdout + done.stderr, done.stderr
    assert [call.json["input"] for call in load(server)] == [texts[0:2], texts[2:4], texts[4:6]]
    assert "gęślą".encode() not in stored(tmp_path / "out")


def test_images_are_fresh_and_the_server_counts_their_tokens(server, run, transport):
    client = {"input_tokens": 30, "output_tokens": 4, "images": {"count": 2, "size": ["64x32", "128x128"]}}
    result, rows = run(client, url=server.url, transport=transport, count=20)
    sent = [pictures(call) for call in load(server)]
    assert [[each.size for each in images] for images in sent] == [
        [size] * 2 for size in zip(rows["image_width"], rows["image_height"], strict=True)
    ]
    assert len({image.tobytes() for images in sent for image in images}) == 40
    assert {each.name: each.image_tokens for each in result.breakdown["images"].groups} == {
        "2 of 64x32": 8,
        "2 of 128x128": 64,
    }
    assert result.requests.ok == 20 and not [each for each in result.warnings if "generator" not in each]


def test_reuse_has_its_share_and_its_skew(server, run):
    images = {"size": "32x32", "reuse": 0.5, "pool": 3, "skew": 2}
    run({"input_tokens": 30, "output_tokens": 2, "images": images, "rate": 2000}, url=server.url, count=20)
    counts = sorted(Counter(pictures(call)[0].tobytes() for call in load(server)).values(), reverse=True)
    expected = 200 * np.array([1, 1 / 4, 1 / 9]) / (1 + 1 / 4 + 1 / 9)
    assert np.all(np.abs(counts[:3] - expected) < 3 * np.sqrt(expected)) and set(counts[3:]) == {1}


def test_a_folder_of_images_is_sent_once_and_an_echo_is_not_stored(serve, tmp_path):
    def script(call):
        return call.respond(400, {"detail": f"Bad image: {call.prompt[0]}"}) if pictures(call) else kinds.chat(call)

    (folder := tmp_path / "photos").mkdir()
    for name, size in ("a.png", (40, 30)), ("b.jpg", (200, 100)):
        Image.effect_noise(size, 50).convert("RGB").save(folder / name)
    server = serve(script)
    result = replayer.run(folder, url=server.url, rate=50, out=tmp_path / "out")
    assert [pictures(call)[0].size for call in load(server)] == [(40, 30), (200, 100)] and result.requests.failed == 2
    everything = stored(tmp_path / "out")
    assert b"Bad image" in everything
    assert all(call.prompt[0]["image_url"]["url"][30:60].encode() not in everything for call in load(server))


def test_a_folder_of_audio_gives_the_real_time_factor(serve, tmp_path, transport):
    def script(call):
        call.pause(kinds.clip_s(call) / 10)
        kinds.transcribe(call)

    for name, seconds, rate in ("a", 2, 8000), ("b", 3, 44_100):
        write_tone(tmp_path / f"calls/{name}.wav", seconds, rate)
    server, options = serve(routes={"/transcriptions": script}), {"extra_body": {"language": "en"}, "rate": 10}
    result = replayer.run(tmp_path / "calls", url=server.url, out=tmp_path / "out", transport=transport, **options)
    assert [kinds.clip_s(call) for call in load(server)] == pytest.approx([2, 3], abs=1e-3)
    assert [(each["model"], each["language"]) for each in map(kinds.form, load(server))] == [(b"m", b"en")] * 2
    rows = pd.read_parquet(tmp_path / "out/requests.parquet")
    assert 0.1 <= result.real_time_factor.p50 == pytest.approx((rows["e2e_ms"] / [2000, 3000]).mean(), rel=0.5)
    assert result.audio_s_per_s == pytest.approx(2.5 * result.throughput_rps, rel=1e-3)
    assert b"lighthouse" not in stored(tmp_path / "out") and "TTFT" not in to_markdown(describe(result))


def test_clips_are_cut_to_their_durations_and_no_two_are_alike(server, run, tmp_path):
    audio = {"folder": str(write_tone(tmp_path / "a.wav", 3)), "seconds": UNIFORM | {"min": 1, "max": 5}}
    _, rows = run({"api": "transcriptions", "audio": audio}, url=server.url)
    assert [kinds.clip_s(call) for call in load(server)] == rows["audio_s"].tolist() and rows["audio_s"].nunique() > 2
    assert len({kinds.form(call)["file"] for call in load(server)}) == 10


def test_a_live_session_speaks_at_its_pace(run, tmp_path):
    audio = {"folder": str(write_tone(tmp_path / "a.wav", 1))}
    with live_server(delay_s=0.3, final_s=0.2) as (url, sessions):
        result, rows = run({"api": "realtime", "audio": audio}, url=url, count=3, slo=["final:p50=30s"])
    spoken = [frames for frames in sessions if any(frames[0][1])]
    assert [[len(pcm) for _, pcm in frames] for frames in spoken] == [[3200] * 10] * 3
    started = load_run(tmp_path / "out").info.started_unix_s
    assert all(at > started + number / 10 - 0.01 for frames in spoken for number, (at, _) in enumerate(frames, 1))
    assert (result.requests.ok, result.verdict, result.warnings) == (3, "pass", [])
    # A word comes 300 ms after its frame, the first of which takes 100 ms to speak.
    assert result.ttft_ms.p50 >= 400 and result.lag_ms.p50 >= 300 and result.final_ms.p50 >= 500
    assert result.final_ms.mean == pytest.approx(rows["e2e_ms"].mean() - 1000, abs=0.1)
    assert b"lighthouse" not in stored(tmp_path / "out") and "TTFT" not in to_markdown(describe(result))


@pytest.mark.parametrize(
    ("fault", "outcome"),
    [
        (lambda socket: socket.close(1011), "cut"),
        (lambda socket: socket.send('{"type": "transcription.done"}'), "cut"),
        (lambda socket: socket.send('{"type": "error", "error": "engine died"}'), "stream_error"),
        (lambda socket: socket.send("[]"), "malformed"),
        (list, "timeout"),
    ],
)
def test_a_live_session_that_breaks_has_an_outcome(run, tmp_path, fault, outcome):
    audio = {"folder": str(write_tone(tmp_path / "a.wav", 2))}
    with live_server(fault=fault) as (url, _):
        _, rows = run({"api": "realtime", "audio": audio}, url=url, count=2, timeout="2.5s")
    assert set(rows["outcome"]) == {outcome}


@pytest.mark.parametrize("workers", [1, 2])
def test_a_pipeline_goes_from_server_to_server_and_the_key_to_only_one(serve, run, monkeypatch, tmp_path, workers):
    monkeypatch.setenv("REPLAYER_API_KEY", "sk-for-the-chat-server")
    monkeypatch.setenv("RANKER", "sk-for-the-ranker")
    embedder, ranker, chat = (serve(kinds.chat, ROUTES) for _ in range(3))
    own = {"url": ranker.url, "model": "m", "headers": {"Authorization": "Bearer ${RANKER}"}}
    result, _ = run(
        {"name": "embed", "api": "embeddings", "url": embedder.url, "input_tokens": 20},
        {"name": "rank", "api": "rerank", "after": "embed", "input_tokens": 40, "batch": 5, **own},
        {"name": "answer", "after": "rank", "think_time": "50ms", "input_tokens": 200, "output_tokens": 5},
        url=chat.url,
        workers=workers,
        slo=["task:p50=30s", "e2e:p50=20s@rank"],
    )
    for first, second, third in zip(load(embedder), load(ranker), load(chat), strict=True):
        assert first.writes[0] < second.at and second.writes[0] + 0.05 < third.at
    keys = [{call.headers.get("authorization") for call in each.calls} for each in (embedder, chat)]
    assert keys == [{None}, {"Bearer sk-for-the-chat-server"}]
    assert {call.headers.get("authorization") for call in ranker.calls} == {"Bearer sk-for-the-ranker"}
    assert (result.tasks.ok, result.requests.ok, list(result.kinds), result.verdict) == (
        *(10, 30, ["embeddings", "rerank"], "pass"),
    )
    assert b"sk-for" not in stored(tmp_path / "out")


def test_a_trace_of_several_kinds_goes_to_each_route(server, tmp_path):
    rows = [
        {"input_tokens": 40, "output_tokens": 3},
        {"input_tokens": 90, "output_tokens": 0, "kind": "embeddings", "items": 3},
        {"input_tokens": 0, "output_tokens": 0, "kind": "transcriptions", "audio_s": 1.5},
        {"input_tokens": 100, "output_tokens": 3, "images": 1, "image_width": 56, "image_height": 84},
    ]
    (path := tmp_path / "t.jsonl").write_text(
        "\n".join(json.dumps({"timestamp_ms": i} | r) for i, r in enumerate(rows))
    )
    result = replayer.run(path, url=server.url, audio=write_tone(tmp_path / "a.wav", 1), out=tmp_path / "out")
    _, embedded, heard, seen = load(server)
    assert [count_words(text) + SPECIAL_TOKENS for text in embedded.json["input"]] == [30] * 3
    assert (kinds.clip_s(heard), pictures(seen)[0].size, result.requests.ok) == (1.5, (56, 84), 4)


@pytest.mark.parametrize("name", ["broken.wav", "broken.png", "cut.jpg"])
def test_a_corrupt_file_is_named_before_any_request(server, tmp_path, name):
    (folder := tmp_path / "media").mkdir()
    Image.effect_noise((300, 300), 50).save(folder / "whole.jpg")
    (folder / name).write_bytes((folder / "whole.jpg").read_bytes()[:9000] if name == "cut.jpg" else b"not media")
    if name.endswith(".wav"):
        (folder / "whole.jpg").unlink()
    done = command("run", folder, "--url", server.url, "--out", tmp_path / "out")
    assert (done.returncode, server.calls) == (2, []) and name in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("clients", "options", "message"),
    [
        ([{"api": "embeddings", "input_tokens": 9}], {}, "has no embeddings API"),
        ([{"api": "embeddings", "input_tokens": 9}], {"slo": "ttft:p99=1s", "virtual": True}, "for streamed text"),
        ([{"api": "embeddings", "input_tokens": 9}], {"slo": "lag:p99=1s", "virtual": True}, "for live audio"),
        ([{"api": "rerank", "input_tokens": 9, "images": {}}], {}, "images: the API rerank has no use"),
        ([{"input_tokens": 9, "output_tokens": 9}], {"batch": 4}, "--batch is for embeddings and rerank"),
        ([{"input_tokens": 9, "output_tokens": 9}], {"images": "size=big"}, "'big' is not an image size"),
        ([{"input_tokens": 9, "output_tokens": 9}], {"images": 1}, "takes no images"),
        ([{"api": "realtime"}], {"virtual": True}, "no live audio"),
        ([{"api": "realtime", "after": "b"}], {}, "after 'b', which is missing"),
        ([{"api": "realtime", "after": "b"}, {"name": "b", "api": "realtime", "after": "a"}], {}, "form a cycle"),
    ],
)
def test_bad_input_is_named(run, clients, options, message):
    with pytest.raises(InputError, match=message):
        run(*clients, **options)
