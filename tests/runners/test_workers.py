"""Workers as processes on this machine. Those on Ray are in tests/real."""

import json
import os
import signal
import threading
import time
from dataclasses import replace

import pandas as pd
import pytest
import trustme

import replayer
from replayer.client.tally import GiveUp
from replayer.core.settings import Target
from replayer.results.store import load_run
from replayer.runners.session import open_session
from replayer.workload.clients import read_files
from replayer.workload.compose import compose
from replayer.workload.load import load_scenario
from tests.helpers import command, write_trace
from tests.runners import drills
from tests.scripted import answer, by_tokens


@pytest.mark.slow
def test_the_server_sees_the_same_requests_from_one_two_or_four_workers(serve, tmp_path):
    server = serve()
    logs = {n: drills.mixed_log(server, tmp_path / str(n), "--workers", n) for n in (1, 2, 4)}
    assert logs[1][0] == logs[2][0] == logs[4][0]
    assert [len(result["workers"]) for _, result in logs.values()] == [1, 2, 4]
    assert logs[1][0][0][2] == f"Bearer {drills.KEY}"


def test_a_closed_loop_has_its_users_in_all_and_a_private_authority_is_trusted(serve, tmp_path):
    three, authority = threading.Barrier(3, timeout=30), trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    server = serve(lambda call: (call.tokens > 1 and three.wait(), answer(call)), authority=authority)
    trace = write_trace(tmp_path / "t.jsonl", [(i, 20, 2) for i in range(30)])
    replayer.run(trace, url=server.url, ca_file=str(tmp_path / "ca.pem"), concurrency=3, workers=2, out=tmp_path / "o")
    rows = load_run(tmp_path / "o").rows
    assert rows.outcome.tolist() == ["ok"] * 30 and sorted(rows.worker.value_counts()) == [10, 20]
    assert (rows.due_s == 0).sum() == 3


@pytest.mark.slow
def test_a_closed_loop_whose_workers_run_out_unevenly_is_invalid(serve, tmp_path):
    server = serve(by_tokens({9: lambda call: answer(call, gap_s=0.2)}))
    # One long answer holds up its user, whose other requests no other worker can take.
    trace = write_trace(tmp_path / "t.jsonl", [(i, 20, 2 if i else 9) for i in range(8)])
    result = replayer.run(trace, url=server.url, concurrency=2, workers=2, out=tmp_path / "out")
    assert result.verdict == "invalid" and "short of its users" in result.reasons[0]


def test_a_lost_workers_unknown_rows_are_no_offered_load(serve, tmp_path):
    class Kill(replayer.Listener):
        def progress(self, progress):
            if progress.ok > 5 and len(workers := drills.workers_under(os.getpid())) == 2:
                workers[0].kill()

    server = serve(lambda call: answer(call, gap_s=0.05))
    trace = write_trace(tmp_path / "t.jsonl", [(i, 20, 2) for i in range(4000)])
    result = replayer.run(trace, url=server.url, concurrency=2, workers=2, out=tmp_path / "out", listener=Kill())
    # Two users of answers that take 0.1 s make 20 requests/s at most.
    assert result.ending == "worker_lost" and result.requests.unfinished > 1000 and result.offered_rps < 30


def test_a_gate_that_loses_a_worker_while_warming_up_says_so(serve, tmp_path):
    class Kill(replayer.Listener):
        def step_begins(self, *_):
            drills.workers_under(os.getpid())[0].kill()

    options = {"workload": "short-qa", "rate": 30, "warm_up": "2s", "workers": 2, "listener": Kill()}
    with pytest.raises(replayer.NoAnswerError, match=r"Worker \d \(local\) was lost: its process died"):
        replayer.gate(serve().url, serve().url, out=tmp_path / "out", **options)


def test_workers_stay_up_between_runs_and_stop_on_what_they_see_together(serve, tmp_path):
    server = serve(by_tokens({3: lambda call: call.pause(200.0), 4: lambda call: answer(call, gap_s=0.2)}))

    def plan_of(*first_tokens):
        rows = [(50 * i, 20, tokens) for i, tokens in enumerate([*first_tokens, *[2] * 2000])]
        scenario = load_scenario(write_trace(tmp_path / "t.jsonl", rows))
        return compose(scenario, read_files(scenario))

    hanging, slow = plan_of(3, 3, 3, 3), replace(plan_of(4), measured_s=(0.0, 0.01))
    with open_session(
        Target(urls=(server.url,), workers=2), load_scenario("short-qa"), slow, tmp_path, replayer.Listener()
    ) as session:
        workers = drills.workers_under(os.getpid())
        # Each worker has two of the four misses, and three are allowed.
        assert session.subfolder("a").play(hanging, GiveUp(0.0, 3, first_token_s=0.2)).info.ending == "gave_up"
        run = session.subfolder("b").play(slow)
        assert len(workers) == 2 and drills.workers_under(os.getpid()) == workers
    # The second worker has nothing measured, yet keeps its load on until the first one's request has ended.
    rows = run.rows
    assert run.info.ending == "complete" and rows.outcome[0] == "ok" and rows.outcome.iloc[-1] == "not_sent"
    assert rows.due_s[(rows.worker == 1) & rows.sent_s.notna()].max() > 0.7 and drills.gone(workers)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_workers_are_added_by_default_when_the_plan_needs_them(serve, tmp_path):
    server = serve(lambda call: answer(call) if call.tokens == 1 else call.respond(429))
    for tokens, expected in (10, 1), (4_000, 2):  # 100 and 40,000 tokens/s
        trace = write_trace(tmp_path / f"{tokens}.jsonl", [(10 * i, 20, tokens) for i in range(10)])
        result = replayer.run(trace, url=server.url, out=tmp_path / str(tokens))
        assert len(result.workers) == expected


@pytest.mark.slow
def test_auto_doubles_the_workers_after_a_busy_run(serve, tmp_path, monkeypatch):
    monkeypatch.setattr("replayer.runners.pool._TOO_BUSY", 0)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 2})
    scenario = load_scenario(write_trace(tmp_path / "t.jsonl", [(30 * i, 20, 2) for i in range(20)]))
    plan, target = compose(scenario, read_files(scenario)), Target(urls=(serve().url,), workers="auto")
    with open_session(target, scenario, plan, tmp_path, replayer.Listener()) as session:
        runs = [session.subfolder(name).play(plan) for name in "abc"]
    assert [len(run.info.workers) for run in runs] == [1, 2, 3]
    assert all(run.rows.outcome.tolist() == ["ok"] * 20 for run in runs)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [2, "auto"])
def test_workers_carry_a_live_gate_to_its_verdict(serve, tmp_path, workers):
    usual, slower = (serve(lambda call, s=s: (time.sleep(s), answer(call))) for s in (0.5, 1.5))
    trace = write_trace(tmp_path / "t.jsonl", [(20 * i, 20, 2) for i in range(200)])
    flags = "--workload", trace, "--rate", 50, "--step-duration", "3s", "--warm-up", "0s", "--slo", "ttft:p90=5s"
    done = command("gate", usual.url, slower.url, *flags, "--workers", workers, "--out", tmp_path / "out", "--json")
    ttft = next(check for check in json.loads(done.stdout)["checks"] if check["name"] == "ttft")
    assert (done.returncode, ttft["verdict"]) == (1, "fail") and ttft["baseline"] >= 500 and ttft["candidate"] >= 1500
    for name, server in ("baseline", usual), ("candidate", slower):
        rows = pd.concat(map(pd.read_parquet, (tmp_path / "out" / name).rglob("requests.parquet")))
        assert (rows.outcome == "ok").sum() <= len(server.load) <= rows.sent_s.notna().sum()
        assert workers == "auto" or rows.worker.nunique() == 2


@pytest.mark.parametrize(
    ("number", "how"),
    [
        (signal.SIGKILL, "its process died"),
        pytest.param(signal.SIGSTOP, "it stopped answering", marks=pytest.mark.slow),
    ],
)
def test_a_lost_worker_makes_the_run_invalid_and_hangs_nothing(serve, tmp_path, number, how):
    server = serve(drills.hang_or_answer)
    with drills.under_way(server, tmp_path, "--workers", 2) as process:
        workers, delivered = drills.workers_under(process.pid), load_run(tmp_path / "out").rows
        workers[1].send_signal(number)
        assert drills.ends_invalid(process, server, tmp_path, delivered)["lost"] == how
    assert drills.gone(workers)
    again = replayer.report(tmp_path / "out")
    assert again.occupancy.mean > 0.5  # a stream was open throughout the seconds that it lasted
    assert again.verdict == "invalid" and how in again.reasons[0]


@pytest.mark.slow
def test_ctrl_c_keeps_the_rows_and_leaves_no_load(serve, tmp_path):
    server = serve(drills.hang_or_answer)
    with drills.under_way(server, tmp_path, "--workers", 2) as process:
        workers = drills.workers_under(process.pid)
        os.killpg(process.pid, signal.SIGINT)
        result = drills.finished(process)
    assert (process.returncode, result["ending"]) == (130, "interrupted") and drills.gone(workers)
    assert result["requests"]["unfinished"] >= 2
    assert len(server.load) <= result["requests"]["ok"] + result["requests"]["unfinished"]
    drills.load_stops(server)


@pytest.mark.slow
def test_a_killed_driver_leaves_no_load(serve, tmp_path):
    server = serve(drills.hang_or_answer)
    with drills.under_way(server, tmp_path, "--workers", 2) as process:
        workers = drills.workers_under(process.pid)
        process.kill()
        drills.until(lambda: drills.gone(workers))
    drills.load_stops(server)
    assert replayer.report(tmp_path / "out").requests.ok > 0


@pytest.mark.slow
def test_a_frozen_driver_leaves_no_load_and_says_so_when_it_wakes(serve, tmp_path):
    server = serve(drills.hang_or_answer)
    with drills.under_way(server, tmp_path, "--workers", 2) as process:
        process.send_signal(signal.SIGSTOP)
        drills.load_stops(server)
        process.send_signal(signal.SIGCONT)
        result = drills.finished(process)
    assert (process.returncode, result["verdict"]) == (3, "invalid") and "from the driver" in result["reasons"][0]
    assert result["requests"]["ok"] >= len(server.load) - 4


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"workers": 0}, "workers"),
        ({"workers": "many"}, "workers"),
        ({"workers": 1_001}, "workers"),
        ({"serve_metrics": "nowhere"}, "PORT"),
        ({"serve_metrics": 70_000}, "PORT"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_saved(tmp_path, options, said):
    with pytest.raises(replayer.InputError, match=said):
        replayer.run("short-qa", out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_far_more_workers_than_cores_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0})
    with pytest.raises(replayer.InputError, match="use --ray"):
        replayer.run("short-qa", out=tmp_path / "out", workers=9)


def test_without_ray_the_flag_names_the_extra(tmp_path):
    (tmp_path / "ray.py").write_text("raise ImportError")
    done = command("run", "short-qa", "--ray", "local", "--json", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "") and "[ray]" in done.stderr


def test_virtual_time_says_that_it_needs_no_workers(tmp_path):
    done = command("run", "short-qa", "--duration", "5s", "--virtual", "--workers", 4, "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["workers"] == [] and "--workers" in done.stderr
