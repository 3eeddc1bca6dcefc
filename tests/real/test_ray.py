"""Workers on real Ray clusters, whose nodes are in network namespaces of their own."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from replayer.results.store import load_run
from tests.helpers import write_trace
from tests.real.hosts import hosts
from tests.runners import drills
from tests.scripted import Scripted

pytestmark = pytest.mark.real

AHEAD_S = 7.5
# Linux has one wall clock for all namespaces, so a wrong one is imitated in the worker. Its monotonic clock is real.
WRONG_CLOCK = f"""
import sys, time
if "replayer.runners.worker" in sys.orig_argv:
    time.time = lambda true=time.time: true() + {AHEAD_S}
"""
# Each file in `doomed` ends one process that the head forks for a ray:// driver, as Ray's own race does by chance.
DYING_FORKS = """
import os, pathlib, sys
def die():
    for file in pathlib.Path(__file__).with_name("doomed").iterdir():
        file.unlink()
        os._exit(1)
if "--mode=proxy" in sys.orig_argv:
    os.register_at_fork(after_in_child=die)
"""


def kill(processes):
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


@contextmanager
def node(host, folder, *flags, before=(), **variables):
    words = [*host.enter, *before, Path(sys.executable).with_name("ray"), "start", "--block", *flags]
    words += ["--node-ip-address", host.address, "--object-store-memory", "100000000", "--disable-usage-stats"]
    log = folder / f"{host.address}.log"
    env = os.environ | {"HOME": str(folder), "RAY_TMPDIR": str(folder), "PYTHONUNBUFFERED": "1"} | variables
    with log.open("w") as out, subprocess.Popen(words, env=env, stdout=out, stderr=out, cwd=folder) as process:

        def is_up():
            assert process.poll() is None, log.read_text()
            return "Ray runtime started" in log.read_text()

        try:
            drills.until(is_up, 180)
            yield process
        finally:
            with suppress(psutil.Error):
                kill([*psutil.Process(process.pid).children(recursive=True), process])


@pytest.fixture(scope="module")
def token():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
        yield


@pytest.fixture(scope="module")
def cluster(token):
    """A head with no CPU, where the driver runs; two nodes, the second with its clocks wrong; and a server's host."""
    with ExitStack() as stack:
        head, first, second, apart = stack.enter_context(hosts(4))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ray")))  # a socket's path must be short
        (folder / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks which cloud it is in
        for name, program in ("wrong", WRONG_CLOCK), ("frail", DYING_FORKS):
            (folder / name).mkdir()
            (folder / name / "sitecustomize.py").write_text(program)
        (doomed := folder / "frail" / "doomed").mkdir()
        address = f"{head.address}:6379"
        leading = "--head", "--num-cpus=0", "--include-dashboard=false", "--ray-client-server-port=10001"
        # Without gRPC's fork hooks, no fork dies but the doomed ones.
        stack.enter_context(
            node(head, folder, *leading, PYTHONPATH=str(folder / "frail"), GRPC_ENABLE_FORK_SUPPORT="0")
        )
        joining, later = ("--address", address, "--num-cpus=2"), ("unshare", "--time", "--monotonic=1000", "--fork")
        nodes = [
            stack.enter_context(node(first, folder, *joining)),
            stack.enter_context(node(second, folder, *joining, before=later, PYTHONPATH=str(folder / "wrong"))),
        ]
        yield SimpleNamespace(
            head=head,
            first=first,
            second=second,
            apart=apart,
            folder=folder,
            doomed=doomed,
            flags=("--ray", address, "--workers", 2),
            before=[*head.enter, "env", f"RAY_TMPDIR={folder}", f"HOME={folder}"],
            workers=lambda: [worker for each in nodes for worker in drills.workers_under(each.pid)],
        )


@pytest.fixture
def server(cluster):
    server = cluster.apart.make(lambda: Scripted(drills.hang_or_answer, host=cluster.apart.address))
    yield server
    server.stop()


def holding_the_key(folder):
    files = [file for file in folder.rglob("*") if file.is_file()]
    assert any(file.name.startswith("raylet") for file in files)
    return [file for file in files if drills.KEY.encode() in file.read_bytes()]


@pytest.fixture
def answering(cluster):
    server = cluster.apart.make(lambda: Scripted(host=cluster.apart.address))
    yield server
    server.stop()


def test_the_same_requests_come_from_one_start_time_whatever_the_nodes_clocks(cluster, answering, tmp_path):
    alone, _ = drills.mixed_log(answering, tmp_path / "alone", before=cluster.before)
    for count in 1, 2, 4:
        flags = *cluster.flags[:2], "--workers", count
        log, result = drills.mixed_log(answering, tmp_path / str(count), *flags, before=cluster.before)
        assert log == alone and len(result["workers"]) == count
    assert {worker["host"] for worker in result["workers"]} == {cluster.first.address, cluster.second.address}
    for worker in result["workers"]:
        ahead_ms = 1000 * AHEAD_S * (worker["host"] == cluster.second.address)
        assert worker["clock_offset_ms"] == pytest.approx(ahead_ms, abs=worker["clock_error_ms"] + 1)
    assert 0 < result["ttft_ms"]["p50"] < 1000 * AHEAD_S / 2
    assert not holding_the_key(cluster.folder)


def test_a_driver_outside_the_cluster_joins_it_though_the_head_fails_it_once(cluster, answering, tmp_path):
    (cluster.doomed / "first").touch()
    flags = "--ray", f"ray://{cluster.head.address}:10001", "--workers", 2
    _, result = drills.mixed_log(answering, tmp_path / "run", *flags, before=cluster.apart.enter)
    assert len(result["workers"]) == 2 and not holding_the_key(cluster.folder)
    assert not any(cluster.doomed.iterdir())


def test_a_head_that_keeps_failing_is_given_up_with_its_reason(cluster, answering, tmp_path):
    for name in "abc":
        (cluster.doomed / name).touch()
    trace = write_trace(tmp_path / "trace.jsonl", [(0, 20, 2), (10, 20, 2)])
    flags = "--ray", f"ray://{cluster.head.address}:10001"
    with drills.started(trace, answering.url, tmp_path / "out", *flags, before=cluster.apart.enter) as process:
        err = process.communicate(timeout=300)[1]
    assert (process.returncode, answering.load, err.count("asked again")) == (3, [], 2), err
    assert "Cannot join Ray" in err and "Traceback" not in err, err
    assert "ray_client_server_" in err or "psutil" in err, err  # which depends on when the head sees the death


def test_a_local_cluster_plays_the_plan_and_goes_with_its_driver(serve, tmp_path):
    with tempfile.TemporaryDirectory(prefix="ray") as folder:
        before, server = ["env", f"RAY_TMPDIR={folder}"], serve(drills.hang_or_answer)
        _, result = drills.mixed_log(serve(), tmp_path / "run", "--ray", "local", "--workers", 4, before=before)
        assert [worker["host"] for worker in result["workers"]] == ["local"] * 4
        with drills.under_way(server, tmp_path, "--ray", "local", "--workers", 2, before=before) as process:
            workers, everything = drills.workers_under(process.pid), psutil.Process(process.pid).children(True)
            process.kill()
            drills.load_stops(server)
            drills.until(lambda: drills.gone(workers))
            kill(everything)  # Ray's idle agents would stay another minute
        assert not holding_the_key(Path(folder))


def test_a_program_keeps_its_stdout_and_can_start_a_local_cluster_twice(serve, tmp_path):
    program = f"""
import replayer
class Printing(replayer.Listener):
    def note(self, text):
        print(text)
for out in "ab":
    run = replayer.run("short-qa", duration="1s", url="{serve().url}", ray="local", out=out, listener=Printing())
    print(run.ending)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=tmp_path, timeout=240)
    assert done.stdout.count("Plan: ") == done.stdout.count("complete\n") == 2, done.stderr


@pytest.mark.parametrize(
    ("ray", "code", "said"),
    [
        ("10.77.0.1:6379", 2, "is not this server"),
        ("10.77.0.1:6380", 3, "No Ray cluster answers"),
        ("http://10.77.0.1:8265", 2, "--ray takes"),
    ],
)
def test_a_wrong_address_is_said_before_any_load(cluster, tmp_path, ray, code, said):
    server = cluster.head.make(Scripted)
    trace = write_trace(tmp_path / "trace.jsonl", [(0, 20, 2), (10, 20, 2)])
    with drills.started(trace, server.url, tmp_path / "out", "--ray", ray, before=cluster.before) as process:
        err = process.communicate(timeout=120)[1]
    server.stop()
    assert (process.returncode, server.load) == (code, []) and said in err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_load_outlives_its_driver(cluster, server, tmp_path, number):
    with drills.under_way(server, tmp_path, *cluster.flags, before=cluster.before) as process:
        workers = cluster.workers()
        os.killpg(process.pid, number)
        if number == signal.SIGINT:
            assert (drills.finished(process)["ending"], process.returncode) == ("interrupted", 130)
        drills.load_stops(server)
    assert len(workers) == 2
    drills.until(lambda: drills.gone(workers))


def test_a_killed_actor_makes_the_run_invalid(cluster, server, tmp_path):
    with drills.under_way(server, tmp_path, *cluster.flags, before=cluster.before) as process:
        delivered = load_run(tmp_path / "out").rows
        cluster.workers()[0].parent().kill()
        assert drills.ends_invalid(process, server, tmp_path, delivered)["lost"].startswith("Ray says")
    assert not holding_the_key(cluster.folder)


def test_a_node_that_cannot_reach_the_server_is_named(cluster, server, tmp_path):
    trace = write_trace(tmp_path / "trace.jsonl", [(0, 20, 2), (10, 20, 2)])
    with (
        cluster.first.cut_off_from(cluster.apart),
        cluster.second.cut_off_from(cluster.apart),
        drills.started(trace, server.url, tmp_path / "out", *cluster.flags[:2], before=cluster.before) as process,
    ):
        err = process.communicate(timeout=120)[1]
    assert process.returncode == 3 and "cannot reach the server" in err and not server.load


def test_a_driver_that_is_cut_off_from_its_cluster_ends_and_so_does_the_load(cluster, server, tmp_path):
    flags = "--ray", f"ray://{cluster.head.address}:10001", "--workers", 2
    before = *cluster.apart.enter, "env", "RAY_CLIENT_RECONNECT_GRACE_PERIOD=10"
    with (
        drills.under_way(server, tmp_path, *flags, before=before) as process,
        cluster.apart.cut_off_from(cluster.head),
    ):
        result = drills.finished(process, 60)
        drills.load_stops(server)
    assert (process.returncode, result["verdict"]) == (3, "invalid") and result["requests"]["ok"] > 0
    drills.until(lambda: not cluster.workers(), 180)


def test_a_node_that_is_cut_off_stops_its_load_and_makes_the_run_invalid(cluster, server, tmp_path):
    """Last, since the cluster need not recover. The node can still reach the server."""
    with drills.under_way(server, tmp_path, *cluster.flags, before=cluster.before) as process:
        delivered = load_run(tmp_path / "out").rows
        with cluster.second.cut_off_from(cluster.head):
            lost = drills.ends_invalid(process, server, tmp_path, delivered)
    assert lost["host"] == cluster.second.address and not holding_the_key(cluster.folder)
