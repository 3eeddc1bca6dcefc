"""python -m benchmarks.sockets [CASE...]: searches over real sockets, each beside an independent figure.

Rewrites docs/capacity.md and gate.md. Needs two idle cores and, for `llama`, what `make test-real` installs.
"""

import json
import sys
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import replayer
from benchmarks.calibration import Case, true_rps
from benchmarks.metronome import metronome
from benchmarks.publish import publish, table
from benchmarks.queues import equal_servers
from benchmarks.servers import llama_server
from replayer.core.units import format_duration, format_number as number


def _scenario(folder: Path, **client: Any) -> Path:
    (folder / "scenario.yaml").write_text(json.dumps({"duration": "5m", "clients": [{"name": "a", **client}]}))
    return folder / "scenario.yaml"


def _told(result: replayer.CapacityResult, other_rps: float | None) -> str:
    assert result.capacity_rps and other_rps, result.answer
    took = format_duration(sum(step.timeline.length_s for step in result.steps))
    error = result.capacity_rps / other_rps - 1
    return f"{number(result.capacity_rps)} requests/s in {took}, against {number(other_rps)} ({error:+.1%})."


def slots(folder: Path) -> str:
    """Each answer holds one of 8 slots for 100 ms, and its first token comes 10 ms in."""
    truth_rps = true_rps(Case(equal_servers(8, 0.1), "ttft:p99=200ms"), "Poisson", 70)
    with metronome(folder, ttft_ms=10, itl_ms=10, slots=8) as url:
        scenario = _scenario(folder, rate=20, input_tokens=20, output_tokens=10)
        return _told(replayer.capacity(scenario, url=url, slo="ttft:p99=200ms", out=folder / "out"), truth_rps)


def http(folder: Path) -> str:
    """The same requests at each step, so that only the way of driving the engine differs."""
    replayer.compose("short-qa", duration="20s", rate=25, out=folder / "trace.csv")
    options: dict[str, Any] = {"simulator": {"gpu": "a100"}, "whole": True, "slo": "ttft:p99=300ms", "rate": 30}
    virtual = replayer.capacity(folder / "trace.csv", virtual=True, out=folder / "virtual", **options)
    return _told(replayer.capacity(folder / "trace.csv", out=folder / "http", **options), virtual.capacity_rps)


def llama(folder: Path) -> str:
    lengths = {"input_tokens": (40, 120), "output_tokens": (4, 12)}
    uniform = {name: {"distribution": "uniform", "min": low, "max": high} for name, (low, high) in lengths.items()}
    with llama_server(folder) as url:
        result = replayer.capacity(_scenario(folder, rate=4, **uniform), url=url, budget="9m", out=folder / "out")
    return f"{result.answer} {replayer.calibrate(folder / 'out').answer}"


def gates(folder: Path) -> str:
    rows: list[list[str]] = []

    def add(name: str, servers: list[AbstractContextManager[str]], **options: Any) -> None:
        with servers[0] as baseline, servers[1] as candidate:
            result = replayer.gate(baseline, candidate, out=folder / str(len(rows)), **options)
        rows.append([name, result.answer])

    places = [Path(tempfile.mkdtemp(dir=folder)) for _ in range(2)]
    scenario = _scenario(folder, rate=400, input_tokens=20, output_tokens=3)
    timing: dict[str, Any] = {"slo": "ttft:p99=100ms", "step_duration": "3s", "budget": "5m"}
    for name, seats in ("The metronome with 30 slots, against itself", 30), ("Against 27 slots", 27):
        add(name, [metronome(places[0], 20, 10, 30), metronome(places[1], 20, 10, seats)], workload=scenario, **timing)
    scenario = _scenario(folder, rate=8, arrivals="constant", input_tokens=60, output_tokens=3)
    timing = {"slo": "ttft:p90=2s", "step_duration": "13s", "rate": 8, "budget": "3m", "workload": scenario}
    for name, flags in ("`llama-server` against itself", []), ("Against `--ubatch-size 8`", ["--ubatch-size", 8]):
        add(name, [llama_server(places[0]), llama_server(places[1], *flags)], **timing)
    return table(["Servers", "Answer"], rows).replace("--:", "---")


CASES: dict[str, Callable[[Path], str]] = {case.__name__: case for case in (slots, http, llama, gates)}

if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory(prefix="sockets-") as scratch:
            publish("gate.md" if name == "gates" else "capacity.md", name, CASES[name](Path(scratch)))
