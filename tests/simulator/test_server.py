"""The server, through real sockets. Waits are bounded generously, and nothing asserts that the machine is fast."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from replayer.core.errors import InputError
from replayer.core.settings import Replica
from replayer.runners.virtual import play_virtual
from replayer.simulator.embedded import embedded
from replayer.simulator.hardware import configure
from replayer.simulator.server import BODY_LIMIT_BYTES, serve
from tests.simulator.reference import plan_of

REPLICA = Replica(model="llama-3.2-1b", max_num_seqs=1, max_model_len=100_000, enable_prefix_caching=False)
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "one two three"}]
ENDLESS = {"prompt": "a", "max_tokens": 90_000}


@pytest.fixture(scope="module")
def client():
    with embedded(REPLICA) as url, httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
        yield client


def stream(client, path, **body):
    reply = client.post(path, json={"stream": True, **body})
    assert reply.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = reply.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


def scrape(client):
    totals = {}
    for family in text_string_to_metric_families(client.get("/metrics").text):
        for sample in family.samples:
            name = sample.name.removeprefix("vllm:")
            totals[name] = totals.get(name, 0) + sample.value
    return totals


def eventually(condition):
    deadline_s = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.01)


def refuses_connections(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", httpx.URL(url).port)) != 0


def test_it_describes_itself_as_a_simulated_vllm(client):
    (model,) = client.get("/v1/models").json()["data"]
    assert {
        "id": "llama-3.2-1b",
        "owned_by": "vllm",
        "max_model_len": 100_000,
        "simulated": True,
    }.items() <= model.items()
    assert client.get("/health").status_code == 200


def test_a_chat_stream(client):
    options = {"include_usage": True}
    role, *chunks, usage = stream(
        client, CHAT, messages=HELLO, max_tokens=99, max_completion_tokens=7, stream_options=options
    )
    assert role["object"] == "chat.completion.chunk"
    assert role["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert len("".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks).split()) == 7
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert usage["choices"] == []
    assert usage["usage"].items() >= {"prompt_tokens": 11, "completion_tokens": 7, "total_tokens": 18}.items()
    assert usage["metrics"]["queue_time_ms"] >= 0


def test_a_completion_stream_has_usage_only_on_request(client):
    chunks = stream(client, COMPLETIONS, prompt="a b")
    assert len("".join(chunk["choices"][0]["text"] for chunk in chunks).split()) == 16
    assert not any("usage" in chunk for chunk in chunks)
    options = {"include_usage": True, "continuous_usage_stats": True}
    words = 0
    for chunk in stream(client, COMPLETIONS, prompt="a b", stream_options=options)[:-1]:
        words += len(chunk["choices"][0]["text"].split())
        assert chunk["usage"]["completion_tokens"] == words


def test_a_chat_without_a_limit_stops_by_itself(client):
    reply = client.post(
        CHAT, json={"messages": [{"role": "user", "content": [{"type": "text", "text": "a b"}]}]}
    ).json()
    (choice,) = reply["choices"]
    assert (reply["object"], choice["finish_reason"], reply["usage"]["prompt_tokens"]) == (
        "chat.completion",
        "stop",
        10,
    )
    assert len(choice["message"]["content"].split()) == reply["usage"]["completion_tokens"] == 128


@pytest.mark.parametrize("prompt", ["a  b\nc", ["a b c"], [5, 6, 7], [[5, 6, 7]]])
def test_prompts_count_as_tokenize_counts_them(client, prompt):
    assert client.post(COMPLETIONS, json={"prompt": prompt, "max_tokens": 1}).json()["usage"]["prompt_tokens"] == 3
    tokenized = client.post("/tokenize", json={"prompt": prompt}).json()
    assert tokenized["count"] == len(tokenized["tokens"]) == 3


@pytest.mark.parametrize(
    ("path", "body", "status", "says"),
    [
        (COMPLETIONS, b'{"prompt": "a", "max_tokens": 100000, "stream": true}', 400, "context length is 100000"),
        (COMPLETIONS, b'{"prompt": "a", "max_tokens": 0}', 400, "at least 1"),
        (COMPLETIONS, b'{"prompt": "a", "max_tokens": "5"}', 400, "max_tokens"),
        (COMPLETIONS, b'{"prompt": "a", "n": 2}', 400, "n must be 1"),
        (COMPLETIONS, b'{"prompt": "a", "stream_options": {}}', 400, "needs stream"),
        (COMPLETIONS, b'{"prompt": ["a", "b"]}', 400, "one text"),
        (COMPLETIONS, b'{"prompt": ""}', 400, "empty"),
        (COMPLETIONS, b'{"prompt": "\xff"}', 400, "not a valid request"),
        (COMPLETIONS, b'{"prompt": "a", "model": "other"}', 404, "`other` does not exist"),
        (CHAT, b'{"prompt": "a"}', 400, "messages"),
        (CHAT, b"{", 400, "not a valid request"),
        ("/v1/embeddings", b"{}", 404, "/v1/models"),
        ("/health", b"", 405, "GET"),
    ],
)
def test_errors(client, path, body, status, says):
    reply = client.post(path, content=body)
    assert reply.status_code == reply.json()["error"]["code"] == status
    assert says in reply.json()["error"]["message"]


def test_the_body_limit(client):
    assert client.post(CHAT, content=b" " * (BODY_LIMIT_BYTES + 1)).status_code == 413


def test_http_and_virtual_time_agree(client):
    """With one seat, a request's service does not depend on when the others happened to arrive."""
    sizes = [(9000, 30), (40, 1), (500, 60), (3, 10)]
    before, start_s = scrape(client), time.perf_counter()
    with ThreadPoolExecutor(len(sizes)) as pool:
        bodies = [{"prompt": [1] * prompt, "max_tokens": output} for prompt, output in sizes]
        timings = list(pool.map(lambda body: client.post(COMPLETIONS, json=body).json()["metrics"], bodies))
    elapsed_s, after = time.perf_counter() - start_s, scrape(client)

    config = configure(REPLICA)
    rows = play_virtual(plan_of([0.0] * len(sizes), *zip(*sizes, strict=True)), config, 60).rows
    for row, timing in zip(rows.itertuples(), timings, strict=True):
        prefill_s = row.first_token_s - row.queue_s - config.front_end_s
        assert timing["time_to_first_token_ms"] == pytest.approx(prefill_s * 1000, abs=1e-3)
        assert timing["generation_time_ms"] == pytest.approx((row.end_s - row.first_token_s) * 1000, abs=1e-3)
    assert elapsed_s >= rows.end_s.max()
    for name, change in {
        "prompt_tokens_total": 9543,
        "generation_tokens_total": 101,
        "request_success_total": 4,
        "time_to_first_token_seconds_count": 4,
        "inter_token_latency_seconds_count": 97,
        "request_queue_time_seconds_sum": sum(timing["queue_time_ms"] for timing in timings) / 1000,
    }.items():
        assert after[name] - before[name] == pytest.approx(change, abs=1e-6)


@pytest.mark.parametrize("streamed", [True, False])
def test_a_client_that_leaves_gives_up_its_place(client, streamed):
    def load():
        metrics = scrape(client)
        return metrics["num_requests_running"], metrics["num_requests_waiting"], metrics["kv_cache_usage_perc"] > 0

    body = json.dumps({**ENDLESS, "stream": streamed})
    request = f"POST {COMPLETIONS} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
    address = ("127.0.0.1", client.base_url.port)
    with socket.create_connection(address) as running:
        running.sendall(request)
        eventually(lambda: load() == (1, 0, True))
        with socket.create_connection(address) as queued:
            queued.sendall(request)
            eventually(lambda: load() == (1, 1, True))
        eventually(lambda: load() == (1, 0, True))
    eventually(lambda: load() == (0, 0, False))


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="in use"):
        serve(REPLICA, "127.0.0.1", taken.getsockname()[1], print)


def test_a_bad_replica_starts_no_child():
    with pytest.raises(InputError, match="does not fit"), embedded(Replica(model="llama-3.3-70b")):
        pass


def test_the_child_ends_with_the_block():
    with embedded(REPLICA) as url:
        assert not refuses_connections(url)
    assert refuses_connections(url)


def test_the_child_outlives_ctrl_c_but_not_its_parent():
    script = """
import signal, sys
from replayer.simulator.embedded import Replica, embedded
with embedded(Replica()) as url:
    signal.signal(signal.SIGINT, lambda *_: print("interrupted", flush=True))
    print(url, flush=True)
    sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], start_new_session=True, **pipes) as parent:
        url = parent.stdout.readline().strip()
        os.killpg(parent.pid, signal.SIGINT)
        reply = httpx.post(url + COMPLETIONS, json={"prompt": "a", "max_tokens": 30}, timeout=60, trust_env=False)
        assert reply.status_code == 200
        parent.kill()
    eventually(lambda: refuses_connections(url))


def test_a_signal_stops_it_quietly_despite_open_streams():
    command = [sys.executable, "-m", "replayer.simulator", "{}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as server:
        url = server.stdout.readline().strip()
        with httpx.stream("POST", url + COMPLETIONS, json={**ENDLESS, "stream": True}, timeout=60, trust_env=False):
            server.terminate()
            server.wait(30)
        assert server.stderr.read() == ""


def test_the_server_starts_without_the_table_libraries():
    script = "import sys, replayer.simulator.server; sys.exit(bool({'numpy', 'pandas'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
