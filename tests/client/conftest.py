import itertools
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

import replayer
from replayer.results.store import load_run
from tests.helpers import write_trace


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name in ("REPLAYER_API_KEY", "OPENAI_API_KEY", "OPENAI_BASE_URL"):
            monkeypatch.delenv(name)


@pytest.fixture(params=["fast", "httpx"])
def transport(request):
    return request.param


@pytest.fixture
def play(tmp_path):
    """`replayer.run` of `write_trace` rows, without the reports, which are slow to draw."""
    numbers = itertools.count()

    def run(url, rows=((0, 20, 2), (5, 30, 3)), *, progress=None, **options):
        out, notes, listener = tmp_path / f"out-{next(numbers)}", [], replayer.Listener()
        listener.note, listener.progress = notes.append, progress or listener.progress
        trace = write_trace(out.with_suffix(".jsonl"), rows)
        result = replayer.run(trace, url=url, out=out, listener=listener, **{"timeout": "20s"} | options)
        saved = load_run(out)
        return SimpleNamespace(
            result=result,
            rows=saved.rows,
            outcomes=saved.rows["outcome"].tolist(),
            started_at=saved.info.started_unix_s,
            notes="\n".join(notes),
            out=out,
        )

    return run


@pytest.fixture
def launch(tmp_path):
    """Start `replayer run --json` as a process, with its result in `tmp_path / "out"`. `limits` are rlimits."""
    processes = []

    def start(url, rows, *flags, reports=False, **limits):
        lines = ["import os, resource, replayer.cli"]
        lines += [f"resource.setrlimit(resource.{name}, {pair})" for name, pair in limits.items()]
        lines += ["del os.environ['REPLAYER_NO_CHARTS']"] * reports
        words = ["run", write_trace(tmp_path / "trace.jsonl", rows), "--url", url, "--out", tmp_path / "out", *flags]
        program = [sys.executable, "-B", "-c", "\n".join([*lines, "replayer.cli.main()"]), *words, "--json"]
        processes.append(subprocess.Popen(program, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()
