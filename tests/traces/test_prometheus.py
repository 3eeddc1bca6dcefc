"""What needs no real Prometheus: times, access, failures and synthesis. The rest is in tests/real."""

import base64
import json
import math
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pandas as pd
import pytest

from replayer.core.errors import InputError, NoAnswerError
from replayer.core.history import History, Scrapes
from replayer.traces.prometheus.period import QueryRange, moments, parse_period
from replayer.traffic.profile.synthesis import synthesised_scenario
from replayer.workload import draws
from replayer.workload.load import load_scenario
from tests.inputs import load_history

MARCH = 1772323200  # date -ud 2026-03-01 +%s
DAY = {"query": "time()", "start": "2026-03-01", "end": "2026-03-02"}


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            web.seen.append((urlsplit(self.path).path, self.headers))
            status, body = web.answer(dict(parse_qsl(urlsplit(self.path).query)), self.headers)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as web:
        web.seen, web.answer, web.host = [], clock, f"127.0.0.1:{web.server_port}"
        threading.Thread(target=web.serve_forever, args=(0.01,)).start()
        yield web
        web.shutdown()


def clock(form, _):
    values = [[t, str(t)] for t in range(int(form["start"]), int(form["end"]) + 1, int(form["step"]))]
    if len(values) > 500:
        return 422, {"status": "error", "error": "query processing would load too many samples into memory"}
    return 200, {"status": "success", "data": {"result": [{"metric": {}, "values": values}]}, "warnings": ["partial"]}


@pytest.mark.parametrize("text", ["2026-03-01", "2026-03-01T01:00+01:00", str(MARCH), "2d", "now-48h", "2d ago"])
def test_ways_to_write_a_time(text):
    assert parse_period(text, "now", None, MARCH + 2 * 86400) == QueryRange(MARCH, MARCH + 2 * 86400)


def test_points_are_the_ends_of_whole_aligned_steps():
    for start, length, step in np.random.default_rng(0).uniform((0, 2000, 1), (1e9, 1e5, 900), (200, 3)):
        ends = moments(QueryRange(start, start + length), int(step))
        assert ends[0] % ends.step == 0 and ends[0] - 2 * ends.step < start <= ends[0] - ends.step
        assert ends[-1] <= start + length < ends[-1] + ends.step


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"start": "01/02/2026"}, "is not a time"),
        ({"end": str(MARCH * 1000)}, "is not a time"),
        ({"start": "2026-03-05"}, "must come before"),
        ({"step": "500ms"}, "whole seconds"),
        ({"step": "1s", "start": "2025-01-01"}, "limit is 1,000,000"),
        ({"by": "a) or (b"}, "one label"),
        ({"query": None, "selector": 'a="b"} or c{'}, "label matchers"),
        ({"query": None, "dialect": "vlm"}, "Did you mean 'vllm'"),
        ({"selector": 'a="b"'}, "in --query itself"),
        ({"prometheus_key_env": "NO_SUCH_VARIABLE"}, "holds the key"),
        ({"prometheus_header": "A: b\nC: d"}, "Name: value"),
        ({"prometheus_ca_file": "missing.pem"}, "cannot read"),
    ],
)
def test_bad_options_are_refused_before_any_query(server, options, said):
    with pytest.raises(InputError, match=said):
        load_history(prometheus=server.host, **DAY | options)
    assert not server.seen


def test_pages_shrink_when_they_are_too_heavy(server):
    history = load_history(prometheus=f"http://{server.host}/mimir/api/v1/", **DAY)
    assert history.rates["requests"]["all"].tolist() == list(range(MARCH + 60, MARCH + 86401, 60))
    assert {path for path, _ in server.seen} == {"/mimir/api/v1/query_range"}
    assert "Prometheus warns: partial" in history.notes


@pytest.mark.parametrize(
    ("user", "sent"), [("", "Bearer s3cret"), ("me@", f"Basic {base64.b64encode(b'me:s3cret').decode()}")]
)
def test_a_key_is_sent_and_never_shown(server, monkeypatch, user, sent):
    monkeypatch.setenv("KEY", "s3cret")
    server.answer = lambda _, headers: (400, {"status": "error", "error": f"bad \x1b[2J{headers['authorization']}"})
    with pytest.raises(InputError, match=r"bad \?\[2J\w+ \*\*\*\."):
        load_history(prometheus=user + server.host, prometheus_key_env="KEY", prometheus_header="X-Org: 7", **DAY)
    assert (server.seen[0][1]["authorization"], server.seen[0][1]["x-org"]) == (sent, "7")
    with pytest.raises(InputError, match="holds a password"):
        load_history(prometheus=f"http://me:s3cret@{server.host}", **DAY)


@pytest.mark.parametrize(
    ("status", "body", "error", "said"),
    [
        (200, b"<html>", InputError, "does not answer as Prometheus"),
        (401, b"", InputError, "--prometheus-key-env"),
        (502, b"<html>", NoAnswerError, "answered 502"),
        (503, {"status": "error", "error": "query timed out"}, NoAnswerError, "timed out"),
    ],
)
def test_failures_are_named(server, status, body, error, said):
    server.answer = lambda *_: (status, body)
    with pytest.raises(error, match=said):
        load_history(prometheus=server.host, **DAY)


def test_a_prometheus_that_is_down():
    with socket.socket() as deaf, pytest.raises(NoAnswerError, match="Cannot reach"):
        deaf.bind(("127.0.0.1", 0))
        load_history(prometheus=f"127.0.0.1:{deaf.getsockname()[1]}", **DAY)


def scenario_of(history, folder):
    (folder / "s.yaml").write_text(synthesised_scenario(history))
    return load_scenario(folder / "s.yaml")


def test_the_scenario_is_the_busiest_whole_hour_and_admits_placeholders(tmp_path):
    requests = pd.DataFrame({"all": [1, 1, 9, math.nan, 9, math.nan, 2, 4, 1]})
    scenario = scenario_of(History("p", MARCH, 1800, {"requests": requests}), tmp_path)
    (client,) = scenario.clients
    assert (scenario.duration, client.rate, client.curve.times) == ("3600s", 5, (0.2, 1.8))
    assert "from 2026-03-01 00:00 UTC" in scenario.assumptions[1] and "placeholder" in scenario.assumptions[-1]
    with pytest.raises(InputError, match="no requests"):
        synthesised_scenario(History("p", MARCH, 1800, {"requests": requests * 0}))


def test_any_histogram_gives_a_valid_scenario_with_the_counted_mean(tmp_path):
    random, edges = np.random.default_rng(0), np.array([1, 10, 100, 200, 1000, 5000, math.inf])
    requests = pd.DataFrame({name: [1.0, 2.0] for name in ["007", "no", "a: b", "\x1b", *"abcdefghijkl"]})
    for _ in range(12):
        tokens = random.choice([1, 7, 150, 160, 900, 30_000], random.integers(1, 4)).repeat(2)
        counts = np.bincount(np.searchsorted(edges, tokens), minlength=len(edges)).astype(float)
        rates = {"requests": requests, "input_tokens": requests * tokens.mean()}
        lengths = dict.fromkeys(["input_tokens", "output_tokens"], (edges, counts))
        clients = scenario_of(History("p", MARCH, 60, rates, "team", lengths), tmp_path).clients
        assert [client.name for client in clients[:3]] == ["007", "no", "a: b"]
        assert sum(client.rate for client in clients) == pytest.approx(16 * 1.5)
        assert draws.lengths(clients[0].input_tokens, 400_000, random).mean() == pytest.approx(tokens.mean(), rel=0.1)


def test_a_large_fleets_wandering_rate_is_not_taken_for_bursts(tmp_path):
    random = np.random.default_rng(0)
    counts = random.poisson(500 * 15 * np.exp(random.normal(0, 0.05, 240).cumsum())).astype(float)
    rates = {"requests": pd.DataFrame({"all": counts.reshape(60, 4).mean(axis=1) / 15})}
    history = History("p", MARCH, 60, rates, scrapes=Scrapes(15, np.zeros(1), counts[None], None, None))
    (client,) = scenario_of(history, tmp_path).clients
    assert client.cv <= 2 and client.curve.times == pytest.approx(counts / counts.mean(), rel=1e-3)


def test_rates_without_scrapes_are_taken_to_be_bursty(tmp_path):
    (client,) = scenario_of(History("p", MARCH, 60, {"requests": pd.DataFrame({"all": [5.0] * 60})}), tmp_path).clients
    assert (client.arrivals, client.cv) == ("gamma", 2)
