"""Searches through real sockets, of a server that misbehaves."""

import json
import signal
import subprocess
import sys
import threading
import time

import pytest

import replayer
from tests.helpers import command
from tests.scripted import answer, delta

SEATS, SERVICE_S = 4, 0.2
FLAGS = "--slo", "ttft:p90=600ms", "--step-duration", "2s", "--budget", "2m", "--effort", "quick", "--json"


@pytest.fixture
def steady(tmp_path):
    client = {"name": "a", "rate": 5, "arrivals": "constant", "input_tokens": 30, "output_tokens": 4}
    (tmp_path / "steady.yaml").write_text(json.dumps({"duration": "1m", "clients": [client]}))
    return tmp_path / "steady.yaml"


class Seats:
    """First come, first served. It is down while `down` says so of the count of requests so far."""

    def __init__(self, down=lambda count: False):
        self.down, self._count, self._free_at, self._lock = down, 0, [0.0] * SEATS, threading.Lock()

    def __call__(self, call):
        with self._lock:
            self._count += 1
            if down := self.down(self._count):
                end_at = 0
            else:
                end_at = max(call.at, self._free_at.pop(0)) + SERVICE_S * (call.tokens > 1)
                self._free_at = sorted([*self._free_at, end_at])
        time.sleep(max(end_at - time.time(), 0))
        return call.respond(503, {"error": {"message": "Unavailable"}}) if down else answer(call)


def near_the_service_rate(result):
    return 0.75 * SEATS / SERVICE_S < result["capacity_rps"] < 1.05 * SEATS / SERVICE_S


@pytest.mark.slow
def test_a_short_outage_sets_no_ceiling(steady, serve, tmp_path):
    url = serve(Seats(lambda count: 170 <= count < 200)).url
    done = command("capacity", steady, "--url", url, *FLAGS, "--out", tmp_path / "out")
    result = json.loads(done.stdout)
    assert done.returncode == 0 and near_the_service_rate(result)
    assert any("the server failed for a while" in text for text in result["warnings"])
    assert json.loads(command("report", tmp_path / "out", "--json").stdout) == result
    twin = replayer.capacity(steady, virtual=True, simulator=tmp_path / "out/replica.yaml", out=tmp_path / "twin")
    assert twin.capacity_rps == pytest.approx(SEATS / SERVICE_S, rel=0.25)


@pytest.mark.slow
def test_a_lasting_outage_is_exit_3_and_the_search_resumes(steady, serve, tmp_path):
    seats = Seats(lambda count: count >= 170)
    words = "capacity", steady, "--url", serve(seats).url, *FLAGS, "--out", tmp_path / "out"
    done = command(*words, "--budget", "40s")
    assert done.returncode == 3 and "--resume" in json.loads(done.stdout)["warnings"][0]
    seats.down = lambda count: False
    done = command(*words, "--resume")
    assert done.returncode == 0 and near_the_service_rate(json.loads(done.stdout))


@pytest.mark.slow
def test_a_stalled_client_sets_no_ceiling_and_ctrl_c_gives_the_answer_so_far(steady, serve, tmp_path):
    server, out = serve(Seats()), tmp_path / "o"
    words = "-m", "replayer", "capacity", steady, "--url", server.url, *FLAGS, "--out", out

    def steps():
        return len(list(out.glob("steps/*")))

    def wait_until(reached):
        while not reached():
            assert not (out / "steps/finished").exists() and search.poll() is None
            time.sleep(0.005)

    with subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.PIPE) as search:
        wait_until(lambda: len(server.load) >= 150)
        search.send_signal(signal.SIGSTOP)
        time.sleep(2)
        stalled = steps()
        search.send_signal(signal.SIGCONT)
        wait_until(lambda: steps() >= stalled + 3)
        search.send_signal(signal.SIGINT)
        result = json.loads(search.communicate(timeout=120)[0])
    low, high = result["capacity_interval_rps"]
    assert (search.returncode, result["partial"]) == (130, True) and near_the_service_rate(result) and low < high


def test_streams_that_never_end_do_not_outlast_the_budget(steady, serve, tmp_path):
    def endless(call):
        return answer(call) if call.tokens == 1 else call.stream(delta(content="a"), 200.0)

    result = replayer.capacity(steady, url=serve(endless).url, budget="6s", warm_up="0", out=tmp_path / "out")
    assert result.capacity_rps is None and {step.ending for step in result.steps} == {"deadline"}


@pytest.mark.slow
def test_a_share_of_streams_that_never_end_leaves_no_capacity(steady, serve, tmp_path):
    def some_endless(call):
        endless = call.tokens > 1 and len(server.load) % 4 == 3
        return call.stream(delta(content="a"), 200.0) if endless else answer(call, gap_s=0.005)

    server = serve(some_endless)
    options = {"slo": "ttft:p90=2s", "budget": "40s", "warm_up": "0", "max_rate": 20}
    result = replayer.capacity(steady, url=server.url, out=tmp_path / "out", **options)
    assert result.finding == "everything_failed" and "never ended" in result.answer


def test_a_cold_start_is_waited_out_and_kept_off_the_curve(steady, serve, tmp_path):
    def cold_at_first(call):
        is_first = sum(each.method == "POST" for each in server.calls) == 1
        time.sleep(0.5 if is_first else 0.4 if 0 < len(server.load) < 9 else 0)
        return answer(call)

    server = serve(cold_at_first)
    options = {"slo": "ttft:p50=300ms", "rates": [10], "step_duration": "500ms"}
    result = replayer.capacity(steady, url=server.url, out=tmp_path / "out", **options)
    cold = result.manifest.server.cold_start
    assert cold.first_request_ms >= 500 > cold.warm_request_ms
    assert [step.role for step in result.steps[:3]] == ["warm-up"] * 3 and result.warm_up_s > 3
    assert min(result.curve[0].steps) > 3


def test_a_system_prompt_stays_shared_and_no_prompt_is_sent_twice(serve, tmp_path):
    chats = [[{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Question {n}?"}] for n in "ab"]
    (tmp_path / "p.jsonl").write_text("".join(json.dumps({"messages": each, "max_tokens": 3}) + "\n" for each in chats))
    (tmp_path / "s.yaml").write_text("{duration: 5s, clients: [{name: c, rate: 4, prompts: p.jsonl}]}")
    options = {"slo": "ttft:p50=5s", "rates": [30], "step_duration": "400ms", "warm_up": "0"}
    replayer.capacity(tmp_path / "s.yaml", url=(server := serve()).url, out=tmp_path / "out", **options)
    sent = [call.json["messages"] for call in server.load]
    assert {each[0]["content"] for each in sent} == {"Be brief."}
    assert len({each[1]["content"] for each in sent}) == len(sent) > 10
