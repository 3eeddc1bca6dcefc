"""Each kind of request against a real server."""

import base64
import json
import os
import subprocess
from difflib import SequenceMatcher

import httpx
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.helpers import command
from tests.real.test_timed_vllm import totals
from tests.support import media_servers as media
from tests.support.servers import TIMED_VLLM

pytestmark = pytest.mark.real

LENGTHS = {"distribution": "uniform", "min": 10, "max": 40}
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Unbelievably, the naïve café's espressos were overpriced!",
]
REFERENCE = """
import json, sys, torch, transformers as hf
encoder, ranker, query, *documents = sys.argv[1:]
words, model = hf.AutoTokenizer.from_pretrained(encoder), hf.AutoModel.from_pretrained(encoder)
means = [model(**words(text, return_tensors="pt")).last_hidden_state[0].mean(0) for text in documents]
words, model = hf.AutoTokenizer.from_pretrained(ranker), hf.AutoModelForSequenceClassification.from_pretrained(ranker)
pairs = [words(query, text, return_tensors="pt").input_ids for text in documents]
print(json.dumps({
    "vectors": [(mean / mean.norm()).tolist() for mean in means],
    "scores": [model(ids).logits.item() for ids in pairs],  # without token types, as llama.cpp runs it
    "pair_tokens": sum(ids.numel() for ids in pairs),
}))
"""


def post(url, **request):
    return httpx.post(url, **request, timeout=120, trust_env=False)


def scenario(folder, count, *clients, rate=2):
    arrivals = {"rate": rate, "arrivals": "constant"}
    stated = [{"name": "a"} | ({} if "after" in each else arrivals) | each for each in clients]
    (path := folder / "scenario.yaml").write_text(json.dumps({"duration": f"{count / rate}s", "clients": stated}))
    return path


def run(workload, url, out, *flags):
    done = command("run", workload, "--url", url, "--out", out, "--json", *flags)
    assert done.stdout, done.stderr
    result = json.loads(done.stdout)
    assert result["requests"]["ok"] == result["requests"]["planned"], result["failures"]
    return result, pd.read_parquet(out / "requests.parquet")


def passing_on(serve, url, route):
    """A server that hands each request to the real one. Also gives the real one's answers."""
    answers = []

    def script(call):
        answers.append(
            reply := post(url + route, content=call.body, headers={"content-type": call.headers["content-type"]})
        )
        call.respond(reply.status_code, reply.content)

    return serve(routes={route: script}).url, answers


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    with media.embedding_server(tmp_path_factory.mktemp("embedder")) as url:
        yield url


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    with media.rerank_server(tmp_path_factory.mktemp("ranker")) as url:
        yield url


@pytest.fixture
def timed_device():
    if not TIMED_VLLM.is_dir() and not os.environ.get("CI"):
        pytest.skip("set REPLAYER_TIMED_VLLM to the folder of the timed device")


def test_own_texts_get_the_vectors_and_scores_of_transformers(serve, embedder, ranker, tmp_path):
    python = media.transformers_environment() / "python"
    words = python, "-c", REFERENCE, media.EMBEDDING_MODEL, media.RERANK_MODEL, QUERY, *DOCUMENTS
    reference, replies = json.loads(subprocess.check_output(words)), {}
    for name, url, body in (
        ("embeddings", embedder, {"input": DOCUMENTS}),
        ("rerank", ranker, {"query": QUERY, "documents": DOCUMENTS}),
    ):
        (path := tmp_path / f"{name}.jsonl").write_text(json.dumps(body))
        relay, answers = passing_on(serve, url, f"/v1/{name}")
        _, rows = run(path, relay, tmp_path / name, "--api", name)
        replies[name] = answers[-1].json()
    vectors = [np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in replies["embeddings"]["data"]]
    np.testing.assert_allclose(vectors, reference["vectors"], atol=2e-3)
    scores = {result["index"]: result["relevance_score"] for result in replies["rerank"]["results"]}
    assert scores == pytest.approx(dict(enumerate(reference["scores"])), abs=0.05)
    assert rows["prompt_tokens"].tolist() == [reference["pair_tokens"]]


def test_a_retrieval_pipeline_has_the_lengths_that_each_server_counts(embedder, ranker, llama, tmp_path):
    workload = scenario(
        tmp_path,
        8,
        {"name": "embed", "api": "embeddings", "url": embedder, "input_tokens": LENGTHS, "batch": 2},
        {"name": "rank", "after": "embed", "api": "rerank", "url": ranker, "input_tokens": LENGTHS, "batch": 4},
        {"name": "answer", "after": "rank", "input_tokens": 60, "output_tokens": 4},
    )
    result, rows = run(workload, llama, tmp_path / "out", "--check-answers", 0)
    assert result["tasks"]["ok"] == 8 and rows["prompt_tokens"].tolist() == rows["input_tokens"].tolist()


def test_a_text_beyond_the_encoders_context_is_clipped_to_it(embedder, tmp_path):
    workload = scenario(tmp_path, 1, {"api": "embeddings", "input_tokens": 600, "batch": 2})
    assert run(workload, embedder, tmp_path / "out", "--too-long", "clip")[1]["prompt_tokens"].tolist() == [1024]


def test_a_search_of_embeddings_finds_less_than_the_most_that_the_server_completes(embedder, tmp_path):
    client = {"api": "embeddings", "input_tokens": LENGTHS, "arrivals": "poisson"}
    flags = "--url", embedder, "--slo", "e2e:p90=500ms", "--budget", "50s", "--out", tmp_path / "search", "--json"
    found = json.loads(command("capacity", scenario(tmp_path, 60, client), *flags).stdout)
    most, _ = run(scenario(tmp_path, 200, client), embedder, tmp_path / "out", "--concurrency", 8)
    assert most["throughput_rps"] / 5 < found["capacity_rps"] < 2 * most["throughput_rps"]
    assert found["capacity_items_per_s"] == pytest.approx(found["capacity_rps"], rel=1e-3)


def test_whisper_understands_the_speech_that_it_is_sent(serve, tmp_path):
    def words(text):
        return [word.strip(".,?!") for word in text.lower().split()]

    clips = media.speech(tmp_path / "speech")
    with media.whisper_server(tmp_path) as url:
        relay, answers = passing_on(serve, url, "/v1/audio/transcriptions")
        run(tmp_path / "speech", relay, tmp_path / "relayed", "--model", media.WHISPER_MODEL, "--concurrency", 1)
        result, _ = run(
            scenario(tmp_path, 2, {"api": "transcriptions", "audio": {"seconds": 4}}), url, tmp_path / "out"
        )
    for answer, sentence in zip(answers[-len(clips) :], clips.values(), strict=True):
        assert SequenceMatcher(None, words(answer.json()["text"]), words(sentence)).ratio() > 0.6, answer.text
    assert result["real_time_factor"]["mean"] == pytest.approx(result["e2e_ms"]["mean"] / 4000, rel=0.01)


def test_a_vision_model_takes_an_image_from_a_folder(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    Image.new("RGB", (64, 64), "red").save(folder / "red.png")
    workload = scenario(tmp_path, 1, {"input_tokens": 20, "output_tokens": 4, "images": {"folder": str(folder)}})
    with media.vision_server(tmp_path) as url:
        result, _ = run(workload, url, tmp_path / "out", "--model", tmp_path / "smolvlm")
    assert result["image_tokens"] == pytest.approx(64, abs=6)  # one tile, as the model's card says, and a few marks


@pytest.mark.usefixtures("timed_device")
def test_vllm_counts_an_images_tokens_and_its_cache_hits_only_those_reused(tmp_path):
    def played(name, **images):
        before = totals(url)
        workload = scenario(tmp_path, 8, {"input_tokens": 30, "output_tokens": 4, "images": images}, rate=1)
        return run(workload, url, tmp_path / name)[0], totals(url)["mm_cache_hits_total"] - before[
            "mm_cache_hits_total"
        ]

    with media.timed_vision_server(tmp_path) as url:
        fresh, fresh_hits = played("fresh", size=["1024x256", "256x256"])
        _, reused_hits = played("reused", size="1024x256", reuse=1, pool=1)
    assert (fresh_hits, reused_hits) == (0, 7)
    # SmolVLM scales the longer side to four tiles and adds a thumbnail. Each is 64 tokens and a few marks.
    tiles = {each["name"]: each["image_tokens"] // 64 for each in fresh["breakdown"]["images"]["groups"]}
    assert tiles == {"1 of 1024x256": 4 + 1, "1 of 256x256": 16 + 1}


@pytest.mark.usefixtures("timed_device")
def test_live_sessions_fall_behind_once_they_outnumber_what_the_engine_keeps_up_with(tmp_path):
    def played(sessions):
        workload = scenario(tmp_path, sessions, {"api": "realtime", "audio": {"seconds": 4}}, rate=1000)
        return run(workload, url, tmp_path / str(sessions))[0]

    with media.realtime_server(tmp_path, cost=0.25) as url:
        few, many = played(2), played(8)
    # Eight sessions bring 8 s of work in 4 s, so the last text is 4 s late, and the mean word half as much.
    assert few["final_ms"]["p50"] < 1000 and 3500 < many["final_ms"]["p50"] < 6000
    assert many["lag_ms"]["mean"] == pytest.approx(many["final_ms"]["mean"] / 2, rel=0.25)
