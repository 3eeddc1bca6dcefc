"""python -m benchmarks.timed_vllm [truth] [CASE...]: searches of vLLM with a timed device, against its true capacity.

Each takes ten minutes, and is kept in .cache/timed-vllm. The table in docs/benchmarks.md has all that are there.
The truth is from vLLM's own engine, which plays the whole trace on a virtual clock. `truth` computes only that.
"""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import replayer
from benchmarks.publish import publish, table
from benchmarks.servers import TIMED_VLLM, TRACES, timed_vllm_environment, timed_vllm_server
from benchmarks.tools import CACHE
from replayer.core.units import format_duration, format_number as number

_KEPT = CACHE / "timed-vllm"


@dataclass(frozen=True)
class Case:
    title: str
    ttft_ms: int
    tpot_ms: int
    between_rps: tuple[float, float]
    recorded: str | None = None
    median_tokens: tuple[int, int] = (0, 0)
    device: dict[str, Any] = field(default_factory=dict)
    context_tokens: int = 131_072

    @property
    def flags(self) -> list[object]:
        flags = ["--additional-config", json.dumps(self.device), "--max-model-len", self.context_tokens]
        # The truth is computed with no prefix cache. With one, a preempted request resumes sooner.
        return [*flags, "--no-enable-prefix-caching"] if "kv_tokens" in self.device else flags

    def trace(self, folder: Path) -> Path:
        """A generated one has bursts, and a rise and fall."""
        trace, source = folder / "trace.csv", TRACES / "azure-2023" / str(self.recorded)
        if not self.recorded:
            lengths = {
                side: {"distribution": "lognormal", "median": median, "sigma": 0.5, "max": 5 * median}
                for side, median in zip(("input_tokens", "output_tokens"), self.median_tokens, strict=True)
            }
            curve = {"shape": "daily", "peak": 1.4, "peak_at": "10m", "period": "30m"}
            client = {"name": "a", "rate": 4, "arrivals": "gamma", "cv": 1.5, "curve": curve, **lengths}
            (source := folder / "scenario.yaml").write_text(json.dumps({"duration": "30m", "clients": [client]}))
        if not trace.exists():
            replayer.compose(source, out=trace)
        return trace


CASES = {
    "conversation": Case("Azure conversation", 2000, 100, (3, 4.5), "AzureLLMInferenceTrace_conv.csv"),
    "code": Case("Azure code", 2000, 200, (0.18, 0.3), "AzureLLMInferenceTrace_code.csv"),
    "prefill": Case("Bound by prefill", 2500, 400, (0.8, 3), None, (1500, 20), {"floor_ms": 8, "token_ms": 0.12}),
    "decode": Case("Bound by decode", 2000, 50, (2, 10), None, (300, 120), {"floor_ms": 20, "context_us": 1.2}),
    "kv": Case("Bound by KV cache", 2000, 100, (2, 10), None, (600, 150), {"kv_tokens": 20_000}, 8192),
}


def true_rps(case: Case, folder: Path) -> float:
    if not (kept := folder / "truth.txt").exists():
        bounds = "--ttft-ms", case.ttft_ms, "--tpot-ms", case.tpot_ms, "--between", *case.between_rps
        words = timed_vllm_environment() / "bin/python", TIMED_VLLM / "truth.py", case.trace(folder), *bounds
        kept.write_bytes(subprocess.check_output(list(map(str, (*words, *case.flags)))))
    return float(re.findall(r"capacity ([\d.]+) requests/s", kept.read_text())[0])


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
