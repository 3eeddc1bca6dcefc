"""python -m benchmarks.agents: what task graphs cost the load generator, against the metronome."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import psutil

from benchmarks.publish import publish, table
from replayer.core import graph
from tests.support.metronome import metronome

_SUB_AGENTS = {"chance": 0.2, "fan_out": 3, "steps": 2, "context": "shared"}


class Played(NamedTuple):
    result: dict[str, Any]
    rows: pd.DataFrame
    cpu_s: float
    peak_mb: float


def play(tasks: int, tasks_per_s: float, agent: dict[str, Any], added_tokens: int, *flags: str) -> Played:
    client = {"name": "a", "rate": tasks_per_s, "input_tokens": added_tokens, "output_tokens": 20, "agent": agent}
    with tempfile.TemporaryDirectory() as scratch, metronome(folder := Path(scratch), 50, 10) as url:
        (path := folder / "a.yaml").write_text(json.dumps({"duration": f"{tasks / tasks_per_s}s", "clients": [client]}))
        target = flags or ("--url", url, "--workers", "1")
        words = "-m", "replayer", "run", path, *target, "--context-tokens", 131_072, "--out", folder / "out"
        before, peak = resource.getrusage(resource.RUSAGE_CHILDREN), 0
        with psutil.Popen([sys.executable, *map(str, words)], stdout=subprocess.DEVNULL) as child:
            while child.poll() is None:
                peak = max(peak, child.memory_info().rss)
                time.sleep(0.05)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        result = json.loads((folder / "out/result.json").read_text())
        return Played(result, pd.read_parquet(folder / "out/requests.parquet"), cpu_s, peak / 1e6)


def row(title: str, played: Played) -> list[str]:
    rows, tasks = played.rows, played.result["tasks"]
    lags_ms = 1000 * (rows["sent_s"] - rows["due_s"]).to_numpy()[np.unique(graph.edges(rows).children)]
    lag = f"{np.percentile(lags_ms, 99):.2f} ms" if played.result["timestamps"] != "virtual" else "-"
    counts = (f"{count:,}" for count in (tasks["ok"], len(rows), tasks["concurrent_peak"]))
    return [title, *counts, lag, f"{played.cpu_s:.1f} s", f"{played.peak_mb:,.0f} MB"]


def main() -> None:
    small = {"steps": 8, "first_input_tokens": 4000, "tool_time": "200ms", "tool_cv": 1, "sub_agents": _SUB_AGENTS}
    long = {"steps": 4, "first_input_tokens": 100_000, "tool_time": "10s"}
    grown = {"steps": 11, "first_input_tokens": 10_000, "tool_time": "5s"}
    rows = [
        row("Tools and sub-agents, 5 tasks/s", play(150, 5, small, 500)),
        row("Contexts of 100,000 tokens", play(1200, 40, long, 500)),
        row("Contexts that grow to 100,000 tokens", play(1100, 22, grown, 9000)),
        *(row("In virtual time", play(tasks, 1, small, 500, "--virtual")) for tasks in (2000, 20_000)),
    ]
    head = ["", "Tasks", "Calls", "Agents at once", "Ready to sent, p99", "CPU time", "Peak memory"]
    publish("agents", table(head, rows))


if __name__ == "__main__":
    main()
