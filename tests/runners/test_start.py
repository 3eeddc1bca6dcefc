"""--start, through real processes."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import replayer
from replayer.core.server_command import filled, parse_command, secrets, shown
from tests.helpers import command, write_trace
from tests.starting import SERVE, launcher

pytestmark = pytest.mark.skipif(os.name == "nt", reason="--start needs process groups")


@pytest.fixture
def trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_trace(tmp_path / "trace.jsonl", [(20 * i, 30, 4) for i in range(20)])


def started(folder):
    """The processes of the launcher: the server, and a child that ignores SIGTERM if it is told to."""
    return [int(pid) for pid in (folder / "pids").read_text().split()]


def gone(pids, within_s=0):
    until = time.monotonic() + within_s
    while any(map(psutil.pid_exists, pids)) and time.monotonic() < until:
        time.sleep(0.05)
    return not any(map(psutil.pid_exists, pids))


def test_a_run_waits_for_its_server_records_the_start_and_stops_the_group(trace, tmp_path):
    result = replayer.run(trace, start=launcher(tmp_path, "time.sleep(1); print('loaded', flush=True)"), out="out")
    assert result.requests.ok == 20 and gone(started(tmp_path))
    assert result.manifest.server.cold_start.ready_s > 1 and result.manifest.server.command.endswith("--port 8000")
    assert (tmp_path / "out/server.log").read_text().startswith("loaded\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_group_is_stopped_however_we_end(trace, tmp_path, number):
    start = launcher(tmp_path, "print('loading', flush=True); time.sleep(100)")
    with subprocess.Popen([sys.executable, "-m", "replayer", "run", trace, "--start", start, "--out", "out"]) as ours:
        while not ((log := tmp_path / "out/server.log").exists() and log.read_text()):
            assert ours.poll() is None
            time.sleep(0.05)
        ours.send_signal(number)
    assert gone(started(tmp_path), 0 if number == signal.SIGINT else 20)


@pytest.mark.slow
def test_a_process_that_ignores_sigterm_is_killed(trace, tmp_path):
    replayer.run(trace, start=launcher(tmp_path, stubborn=True))
    assert gone(started(tmp_path))


@pytest.mark.parametrize(
    ("before", "cause"),
    [
        (
            "sys.exit('\\x1b[31mCUDA out of memory\\x1b[0m')",
            r"exited with code 1 before it was ready.*with: CUDA out of memory$",
        ),
        (
            "print('ValueError: no room', *range(99), sep='\\n'); sys.exit(1)",
            r"ValueError: no room \| \.\.\. \| 91 .* 98$",
        ),
        ("os.kill(os.getpid(), 9)", "ended by SIGKILL before it was ready. It wrote no log"),
        ("print('downloading', flush=True); time.sleep(100)", "not ready within 3 s.*downloading"),
    ],
)
def test_a_server_that_does_not_start_is_explained_by_its_log(trace, tmp_path, before, cause):
    with pytest.raises(replayer.NoAnswerError, match=cause):
        replayer.run(trace, start=launcher(tmp_path, before), wait="3s", out="out")
    assert gone(started(tmp_path))


def test_a_missing_program_is_named(trace):
    with pytest.raises(replayer.NoAnswerError, match=r"could not be run.*no-such-server"):
        replayer.run(trace, start="no-such-server --port {port}")


def test_no_shell_reads_the_command_and_no_key_is_kept(trace, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_from_the_environment")
    before = "print(sys.argv, os.environ['HF_TOKEN'], os.environ['MODE'], flush=True); del sys.argv[3:]"
    done = command(
        "run",
        trace,
        "--out",
        "out",
        "--start",
        f"MODE=fast {launcher(tmp_path, before)} '$(touch x)' --api-key sk-1234",
    )
    assert done.returncode == 0 and not (tmp_path / "x").exists()
    assert "'$(touch x)', '--api-key', '***'] *** fast" in (tmp_path / "out/server.log").read_text()
    kept = b"".join(path.read_bytes() for path in (tmp_path / "out").iterdir()) + done.stderr.encode()
    assert b"sk-1234" not in kept and b"hf_from" not in kept


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"start": "vllm serve m"}, "needs {port}"),
        ({"start": "vllm serve 'm --port {port}"}, "no closing quotation"),
        ({"start": "cd x && vllm --port {port}"}, "cannot use '&&'"),
        ({"start": "vllm --port {port} 2>&1"}, "cannot use '2>&1'"),
        ({"start": ["vllm", "{port}"]}, "as one text"),
        ({"start": "vllm --port {port} -n {seqs}"}, "has {seqs}, which nothing fills"),
        ({"start": SERVE, "url": "http://127.0.0.1:1"}, "--url cannot go with --start"),
        ({"start": SERVE, "virtual": True}, "--virtual cannot go with --start"),
        ({"start": SERVE, "ray": "auto"}, "--ray cannot go with --start"),
    ],
)
def test_a_mistake_is_refused_before_anything_starts(trace, tmp_path, options, cause):
    with pytest.raises(replayer.InputError, match=cause):
        replayer.capacity(trace, **options)
    assert list(tmp_path.iterdir()) == [trace]


@pytest.mark.parametrize("seed", range(20))
def test_any_value_stays_one_argument(seed):
    value = "".join(np.random.default_rng(seed).choice(list("ab '\"\\$;|&*{}\n`é"), 12))
    words = parse_command("""s --port {port} -a {v} --json '{"k": {n}}' {switch}""", "--start")
    found = filled(words, {"v": value, "n": 3, "switch": "", "port": 1})
    assert list(found) == ["s", "--port", "1", "-a", value, "--json", '{"k": 3}'] == shlex.split(shown(found))


def test_keys_are_told_from_settings():
    words = ["env", "HF_TOKEN=a", "s", "--api-key", "b", "c", "--max-num-batched-tokens", "5", "--hf-token=d", "m"]
    assert secrets(words) == ["a", "b", "c", "d"] and "--max-num-batched-tokens 5" in shown(words)


@pytest.mark.slow
def test_a_gate_starts_both_sides(trace, tmp_path):
    workload = write_trace(tmp_path / "long.jsonl", [(25 * i, 30, 16) for i in range(800)])
    sides = "--start", SERVE, "--start", f"{SERVE} --gpu l4"
    done = command("gate", *sides, "--workload", workload, "--rate", 40, "--budget", "40s", "--json", "--out", "out")
    assert json.loads(done.stdout)["verdict"] == "fail", done.stderr
    assert all("serving" in (tmp_path / "out" / side / "server.log").read_text() for side in ("baseline", "candidate"))


def test_a_gate_needs_exactly_two_servers(trace):
    with pytest.raises(replayer.InputError, match="needs two servers, and got 1"):
        replayer.gate(SERVE, workload=trace)
    with pytest.raises(replayer.InputError, match="Name two saved results"):
        replayer.gate()
