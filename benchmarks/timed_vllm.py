"""python -m benchmarks.timed_vllm [truth] [CASE...]: searches of vLLM with a timed device, against its true capacity.

Each takes ten minutes, and is kept in .cache/timed-vllm. The table in docs/benchmarks.md has all that are there.
The truth is from vLLM's own engine, which plays the whole trace on a virtual clock. `truth` computes only that.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.publish import publish, table
from replayer.core.units import format_duration, format_number as number
from tests.support.environments import CACHE
from tests.support.servers import timed_vllm_server
from tests.support.timed_vllm import CASES, Case, vllm_rps

_KEPT = CACHE / "timed-vllm"


def true_rps(case: Case, folder: Path) -> float:
    if not (kept := folder / "truth.json").exists():
        kept.write_text(
            json.dumps(vllm_rps(case.trace(folder), case.ttft_ms, case.tpot_ms, case.between_rps, *case.flags))
        )
    return float(json.loads(kept.read_text()))


def search(case: Case, folder: Path) -> None:
    shutil.rmtree(folder / "search", ignore_errors=True)
    slos = "--slo", f"ttft:p99={case.ttft_ms}ms", "--slo", f"tpot:p99={case.tpot_ms}ms"
    with timed_vllm_server(folder, *case.flags) as url:
        words = "-m", "replayer", "capacity", case.trace(folder), "--url", url, *slos, "--out", folder / "search"
        subprocess.run([sys.executable, *map(str, words)], check=False)


def row(case: Case, folder: Path) -> list[str]:
    result, truth = json.loads((folder / "search/result.json").read_text()), true_rps(case, folder)
    found, interval = result["capacity_rps"], " to ".join(map(number, result["capacity_interval_rps"]))
    figures = number(truth), number(found), f"{found / truth - 1:+.1%}", interval
    named = (result["diagnosis"] or {}).get("limit", "-")
    return [case.title, f"`{result['binding_slo']}`", f"`{named}`", *figures, format_duration(result["server_time_s"])]


if __name__ == "__main__":
    for name in [word for word in sys.argv[1:] if word != "truth"] or CASES:
        (_KEPT / name).mkdir(parents=True, exist_ok=True)
        if "truth" in sys.argv:
            print(name, true_rps(CASES[name], _KEPT / name))
        else:
            search(CASES[name], _KEPT / name)
    if rows := [row(case, _KEPT / n) for n, case in CASES.items() if (_KEPT / n / "search/result.json").exists()]:
        head = ["Trace or device", "Binding SLO", "Limit named", "Truth", "Found", "Error", "Interval", "Server time"]
        publish("vllm", table(head, rows))
