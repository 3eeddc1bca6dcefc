"""Which configurations a sweep measures, and the whole command on servers that it starts."""

import json
import shlex
import signal
import subprocess
import sys
import time

import psutil
import pytest

import replayer
from replayer.compare.configurations import configurations
from replayer.compare.sweep import Measured, Sweep
from replayer.core.server_command import parse_command
from replayer.core.settings import Replica
from tests.helpers import command
from tests.starting import SERVE, launcher

VLLM = "vllm serve m --port {port} --max-num-seqs {seqs} --max-num-batched-tokens={batch}"
GRID = {"seqs": [32, 64, 128, 256], "batch": [512, 2048, 8192]}


def expanded(text, varied):
    return configurations([parse_command(text, "--start")], varied)


def test_the_twin_takes_the_flags_that_it_models_and_the_others_part_families():
    found = expanded(
        VLLM + " --dtype {d} {cache}",
        GRID | {"d": ["a", "b"], "cache": ["--enable-prefix-caching", "--no-enable-prefix-caching"]},
    )
    assert len(found) == 48 and len({each.family for each in found}) == 2
    assert found[1].settings == {"max_num_seqs": 32, "max_num_batched_tokens": 512, "enable_prefix_caching": False}
    assert [each.settings for each in expanded("s {port} -np {n}", {"n": [4, -1]})] == [{"max_num_seqs": 4}, {}]


def swept(truth, twin=None, text=VLLM, varied=GRID, budget_s=1800):
    """A sweep of servers whose capacities are `truth` of the two flags, where the twin believes `twin`."""
    twin, left_s, order = twin or truth, [budget_s], []
    sweep = Sweep(expanded(text, varied), budget_s, lambda r, _: twin(r.max_num_seqs, r.max_num_batched_tokens))
    while turn := sweep.next_turn(lambda: left_s[0]):
        settings, predicted = turn.configuration.settings, turn.predicted
        level = truth(settings.get("max_num_seqs"), settings.get("max_num_batched_tokens"))
        found = Measured(level, (0.98 * level, 1.02 * level), Replica(), 0.03)
        sweep.record(turn.configuration, found, predicted and (predicted.level, predicted.error))
        left_s[0], sweep.start_s = left_s[0] - turn.seconds, 40
        order.append(turn.configuration.name)
    assert left_s[0] > -1e-6
    return order, sweep


def test_only_the_middle_and_the_contenders_are_measured():
    order, sweep = swept(lambda seqs, batch: min(seqs, 128) * {512: 1.3, 2048: 1, 8192: 0.8}[batch])
    assert order[0] == "seqs=128 batch=2048" and set(order[1:]) <= {"seqs=128 batch=512", "seqs=256 batch=512"}
    assert sweep.best.level == 128 * 1.3 and not any(sweep.could_win(sweep.predict(each)) for each in sweep.untried[:6])


def test_a_twin_that_proves_wrong_no_longer_drops_configurations():
    def believed(seqs, batch):
        return {512: 0.7, 2048: 1, 8192: 1.3}[batch] * 100

    order, sweep = swept(lambda seqs, batch: {512: 140, 2048: 100, 8192: 70}[batch], believed)
    assert order[1].endswith("8192") and sweep.best.level == 140


def test_flags_that_no_twin_models_share_the_budget():
    order, _ = swept(lambda *_: 1, text="s {port} --graphs {g}", varied={"g": list(range(12))})
    assert len(order) == 12
    assert len(swept(lambda *_: 1, text="s {port} --graphs {g}", varied={"g": list(range(12))}, budget_s=200)[0]) < 12


@pytest.fixture
def workload(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    client = {"name": "a", "rate": 10, "input_tokens": 50, "output_tokens": 16}
    (path := tmp_path / "w.yaml").write_text(
        json.dumps({"duration": "60s", "clients": [client], "slo": ["ttft:p90=300ms"]})
    )
    return path


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"start": VLLM, "vary": "seqs=1,2"}, "has {batch}, which nothing fills"),
        ({"start": VLLM, "vary": GRID | {"sqes": [1, 2]}}, "--vary sqes changes nothing"),
        ({"start": SERVE, "vary": "seqs=1,2"}, "--start has no {seqs} either"),
        ({"start": VLLM, "vary": {"seqs": range(9), "batch": range(9)}}, "over 64 configurations"),
        ({"start": "s {port} --api-key {k}", "vary": "k=a,b"}, "cannot fill a key"),
        ({"start": VLLM, "vary": GRID, "resume": True}, "--resume needs --out"),
        ({"start": VLLM, "vary": GRID, "resume": True, "out": "none"}, "no comparison to resume"),
    ],
)
def test_a_mistake_is_refused_before_any_server_starts(workload, tmp_path, options, cause):
    with pytest.raises(replayer.InputError, match=cause):
        replayer.compare(workload, **options)
    assert list(tmp_path.iterdir()) == [workload]


def test_a_sweep_in_which_nothing_starts_gives_a_log(workload, tmp_path):
    with pytest.raises(replayer.NoAnswerError, match=r"No configuration could be measured.*no such model"):
        replayer.compare(workload, start=launcher(tmp_path, "sys.exit('no such model')") + " {m}", vary="m=a,b")


def test_a_bake_off_resumes_without_searching_again(workload, tmp_path):
    options = {"vary": "gpu=l4,a10g", "rates": [1, 2], "out": "out"}
    first = replayer.compare(workload, **options)
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/candidates/*/result.json")}
    assert replayer.compare(workload, resume=True, **options).candidates == first.candidates
    assert len(written) == 2 and all(path.stat().st_mtime_ns == at for path, at in written.items())
    with pytest.raises(replayer.InputError, match="was of something else"):
        replayer.compare(workload, resume=True, **options | {"vary": "gpu=l4,h100"})


# With 64 seats it does not start, and with 32 it crashes under load. Of the rest, more seats take more.
_FAULTS = """
if sys.argv[-1] == "64":
    sys.exit("torch.OutOfMemoryError")
if sys.argv[-1] == "32":
    from replayer.simulator.live import LiveEngine
    submit = LiveEngine.submit
    def crashing(self, parsed):
        if len(self._open) > 3:
            print("EngineDeadError", flush=True)
            os._exit(1)
        return submit(self, parsed)
    LiveEngine.submit = crashing
"""


@pytest.mark.slow
def test_a_sweep_survives_failures_and_ctrl_c_and_prints_the_best_command(workload, tmp_path, charts):
    start = launcher(tmp_path, _FAULTS) + " --max-num-seqs {seqs}"
    words = ["compare", workload, "--start", start, "--vary", "seqs=1,2,4,8,32,64", "--budget", "150s", "--out", "out"]
    with subprocess.Popen([sys.executable, "-m", "replayer", *words], stderr=subprocess.PIPE, text=True) as first:
        while "Configuration seqs=" not in (line := first.stderr.readline()) or "predicted at" not in line:
            assert line
        time.sleep(0.2)
        first.send_signal(signal.SIGINT)
        first.communicate()
    assert first.returncode == 130 and json.loads((tmp_path / "out/result.json").read_text())["partial"]
    measured = (tmp_path / "out/candidates/seqs=8/result.json").read_text()

    done = command(*words, "--resume")
    result = json.loads((tmp_path / "out/result.json").read_text())
    rows = {row["name"]: row for row in result["candidates"]}
    assert (done.returncode, result["winner"], result["partial"]) == (0, "seqs=8", False), done.stderr
    assert (tmp_path / "out/candidates/seqs=8/result.json").read_text() == measured
    assert [rows[f"seqs={n}"]["source"] for n in (1, 2, 8, 32, 64)] == ["predicted"] * 2 + ["measured"] + ["failed"] * 2
    assert (rows["seqs=64"]["log"][-1], rows["seqs=32"]["log"][-1]) == ("torch.OutOfMemoryError", "EngineDeadError")
    assert (
        shlex.split(result["command"])[2:] == ["--port", "8000", "--max-num-seqs", "8"]
        and result["command"] in done.stdout
    )
    assert 0 < rows["seqs=2"]["capacity_rps"] < rows["seqs=8"]["capacity_rps"] / 3
    assert result["server_time_s"] < 150 and "dashed lines are predicted" in (tmp_path / "out/report.html").read_text()
    assert not any(psutil.pid_exists(int(pid)) for pid in (tmp_path / "pids").read_text().split())
