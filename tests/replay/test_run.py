import json
import shutil
import sys

import numpy as np
import pandas as pd
import pytest

from tests.helpers import command, write_trace
from tests.support.metronome import metronome, seen

DISTRIBUTION = {"p50", "p90", "p95", "p99", "mean", "max"}


@pytest.fixture
def trace(tmp_path):
    return write_trace(tmp_path / "trace.jsonl", [(10 * i, 30 + i % 50, 2 + i % 9) for i in range(150)])


def test_a_run_over_http_gives_the_promised_files_and_keys(trace, tmp_path):
    done = command("run", trace, "--slo", "e2e:p99=30s", "--out", tmp_path / "out", "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["verdict"], result["simulated"], result["format"]) == (0, "pass", True, 1)
    assert result == json.loads((tmp_path / "out" / "result.json").read_text())
    assert all(set(result[f"{name}_ms"]) == DISTRIBUTION for name in ("ttft", "itl", "tpot", "e2e", "send_lag"))
    assert "150 requests over 1.49 s, 101 requests/s, at the recorded speed" in done.stderr
    rows = pd.read_parquet(tmp_path / "out" / "requests.parquet")
    assert rows["request_id"].tolist() == list(range(150))
    assert rows["prompt_tokens"].tolist() == rows["input_tokens"].tolist() == [30 + i % 50 for i in range(150)]
    assert rows["completion_tokens"].tolist() == [2 + i % 9 for i in range(150)]
    assert (np.diff(rows[["due_s", "sent_s", "first_token_s", "end_s"]]) >= 0).all()

    (tmp_path / "out" / "result.json").unlink()
    assert json.loads(command("report", tmp_path / "out", "--json").stdout) == result


def test_report_judges_again_and_keeps_the_original(trace, tmp_path):
    assert command("run", trace, "--virtual", "--out", tmp_path / "out").returncode == 0
    original = (tmp_path / "out" / "result.json").read_bytes()
    assert command("report", tmp_path / "out", "--slo", "ttft:p99=1ms").returncode == 1
    assert command("report", tmp_path / "out", "--slo", "ttft:p99.9=10s").returncode == 3
    assert (tmp_path / "out" / "result.json").read_bytes() == original


@pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="the metronome needs Linux and a C compiler"
)
def test_the_metronomes_log_agrees_with_our_rows(trace, tmp_path):
    with metronome(tmp_path, ttft_ms=50, itl_ms=10) as url:
        done = command("run", trace, "--url", url, "--time-scale", 0.5, "--out", tmp_path / "out", "--json")
    log, rows, result = seen(tmp_path), pd.read_parquet(tmp_path / "out" / "requests.parquet"), json.loads(done.stdout)
    assert (len(log), log["sent_tokens"].sum()) == (150, sum(2 + i % 9 for i in range(150)))
    assert sorted(log["prompt_words"]) == sorted(rows["input_tokens"])
    assert rows["due_s"].tolist() == pytest.approx(np.arange(150) * 0.005)
    assert (rows["first_token_s"] - rows["due_s"]).min() >= 0.05
    assert result["itl_ms"]["p50"] == pytest.approx(10, abs=3)
    assert result["simulated"] is False


@pytest.mark.parametrize(
    ("flags", "code", "cause"),
    [
        (["--rate", "0"], 2, "--rate"),
        (["--slo", "ttft:p99=800"], 2, "unit"),
        (["--api", "chatt"], 2, "--api"),
        (["--timeout", "30"], 2, "--timeout"),
        (["--simulator", "gpu=h1000"], 2, "'h100'"),
        (["--virtual", "--url", "http://127.0.0.1:1"], 2, "--virtual"),
        (["--url", "http://127.0.0.1:1"], 3, "Cannot reach"),
    ],
)
def test_a_mistake_is_one_clear_message_and_leaves_no_folder(trace, tmp_path, flags, code, cause):
    done = command("run", trace, *flags, "--out", tmp_path / "out")
    assert (done.returncode, done.stdout) == (code, "")
    assert cause in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "out").exists()


def test_a_result_is_never_overwritten(trace, tmp_path):
    (tmp_path / "result.json").write_text("mine")
    done = command("run", trace, "--virtual", "--out", tmp_path)
    assert (done.returncode, (tmp_path / "result.json").read_text()) == (2, "mine")


def test_compose_writes_what_run_sends(trace, tmp_path):
    load = ["--amplify", 2, "--window", "busiest:500ms", "--seed", 4]
    assert command("compose", trace, *load, "--out", tmp_path / "plan.csv").returncode == 0
    command("run", trace, *load, "--virtual", "--out", tmp_path / "out")
    plan, rows = pd.read_csv(tmp_path / "plan.csv"), pd.read_parquet(tmp_path / "out" / "requests.parquet")
    assert len(plan) == 100
    assert plan["timestamp_ms"].tolist() == pytest.approx(rows["due_s"] * 1000, abs=1e-3)


def test_help_loads_nothing_heavy():
    done = command("run", "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "--time-scale" in done.stdout
    assert " typer" in done.stderr and "numpy" not in done.stderr
