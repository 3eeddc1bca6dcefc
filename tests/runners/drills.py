"""What must hold wherever workers run. Each drill takes the flags that choose them."""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress

import psutil

from replayer.results.store import load_run
from tests.helpers import write_trace
from tests.protocols.shapes import ONE
from tests.scripted import answer

KEY = "sk-never-in-a-log-5d1f0c"
_PREFIX_WORDS = 20
_MIXED = {
    "duration": "1s",
    "clients": [
        {
            "name": "singles",
            "rate": 60,
            "input_tokens": {"distribution": "uniform", "min": 50, "max": 3000},
            "output_tokens": {"distribution": "uniform", "min": 2, "max": 40},
            "system_prompt_tokens": 30,
            "headers": {"x-team": "${TEAM_KEY}"},
        },
        {
            "name": "chats",
            "rate": 8,
            "input_tokens": 30,
            "output_tokens": 5,
            "session": {"turns": 3, "think_time": "20ms"},
        },
    ],
}


def until(happened, most_s=90):
    deadline = time.monotonic() + most_s
    while not (value := happened()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


@contextmanager
def started(workload, url, out, *flags, before=(), verb="run"):
    """The real command, in a process group of its own, as a shell would start it."""
    words = [*before, sys.executable, "-m", "replayer", verb, workload, "--url", url, "--out", out, "--json", *flags]
    keys = {"REPLAYER_API_KEY": KEY, "TEAM_KEY": f"team-{KEY}"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, words)), env=os.environ | keys, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def finished(process, most_s=120):
    out, err = process.communicate(timeout=most_s)
    assert "Traceback" not in err and KEY not in out + err, err
    assert out, err
    return json.loads(out)


def workers_under(pid):
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            found += [process] * ("replayer.runners.worker" in process.cmdline())
    return found


def gone(processes):
    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(ended, processes))


def mixed_log(server, folder, *flags, before=()):
    """Play sessions, shared prefixes and headers. Gives what the server saw, in a form that no run's salt changes."""
    folder.mkdir()
    (folder / "mixed.yaml").write_text(json.dumps(_MIXED))
    server.calls.clear()
    with started(folder / "mixed.yaml", server.url, folder / "out", *flags, before=before) as process:
        result = finished(process)
    run, calls = load_run(folder / "out"), sorted(server.load, key=lambda call: call.headers["x-request-id"])
    rows = run.rows
    assert rows.outcome.tolist() == ["ok"] * len(calls) and len(calls) > 50
    assert [call.headers["x-request-id"] for call in calls] == [f"{run.info.run_id}{i:016x}" for i in rows.request_id]
    assert [call.tokens for call in calls] == rows.completion_tokens.tolist()
    assert Counter(rows.worker) == {number: worker["requests"] for number, worker in enumerate(result["workers"])}
    assert sum(len(gaps.gaps_us) for gaps in run.gaps()) == (rows.output_tokens - 1).sum()
    assert (rows[rows.session >= 0].groupby("session").worker.nunique() == 1).all()
    # One start time: by the server's clock no request is early, and each worker has one that is nearly on time.
    late_s = [call.at - run.info.started_unix_s for call in calls] - rows.due_s
    slack_s = max(worker["clock_error_ms"] or 0 for worker in result["workers"]) / 1000 + 0.005
    assert late_s.min() > -slack_s and late_s.groupby(rows.worker).min().max() < 0.1 + slack_s
    singles = [call.prompt.split() for call in calls if "x-team" in call.headers]
    assert len({tuple(words[:_PREFIX_WORDS]) for words in singles}) == 1
    assert len(set(map(tuple, singles))) == len(singles)
    assert not any(KEY.encode() in file.read_bytes() for file in (folder / "out").iterdir())
    log = [
        (
            [len(message["content"].split()) for message in call.json["messages"]],
            call.tokens,
            call.headers["authorization"],
            call.headers.get("x-team"),
        )
        for call in calls
    ]
    return log, result


def hang_or_answer(call):
    return call.stream(ONE, 200.0) if call.tokens == 3 else answer(call)


@contextmanager
def under_way(server, folder, *flags, before=()):
    """A run of two minutes at `hang_or_answer`, once each of two workers has delivered rows and has a stream open."""
    trace = write_trace(folder / "trace.jsonl", [(50 * i, 20, 3 if i < 2 else 2) for i in range(2400)])

    def delivered():
        assert process.poll() is None, process.communicate()[1]
        if len(server.load) > 10:
            rows = load_run(folder / "out").rows
            return rows[rows.outcome == "ok"].worker.nunique() == 2
        return False

    with started(trace, server.url, folder / "out", *flags, before=before) as process:
        until(delivered)
        yield process


def load_stops(server):
    until(lambda: all(call.hung_up_at for call in server.load if call.tokens == 3), 40)
    time.sleep(0.3)
    count = len(server.load)
    time.sleep(0.5)
    assert len(server.load) == count


def ends_invalid(process, server, folder, delivered):
    """After a worker was lost. `delivered` are the rows that were on disk before."""
    result = finished(process, 60)
    assert (process.returncode, result["verdict"], result["ending"]) == (3, "invalid", "worker_lost")
    (number,) = (number for number, worker in enumerate(result["workers"]) if worker["lost"])
    assert result["reasons"][0].startswith(f"Worker {number} (") and result["requests"]["failed"] == 0
    load_stops(server)
    rows = load_run(folder / "out").rows
    assert len(rows) == 2400 and (rows.outcome[delivered.outcome == "ok"] == "ok").all()
    seen = [int(call.headers["x-request-id"][-16:], 16) for call in server.load]
    assert "not_sent" not in set(rows.outcome[seen]) and rows.outcome.iloc[-1] == "not_sent"
    assert set(rows.request_id[rows.outcome == "ok"]) <= set(seen)
    return result["workers"][number]
