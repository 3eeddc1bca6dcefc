"""python -m benchmarks.sockets [CASE...]: searches over real sockets, each beside an independent figure.

Needs two idle cores and, for `llama`, what `make test-real` installs.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import replayer
from benchmarks.publish import publish, table
from replayer.core.units import format_duration, format_number as number
from tests.support.metronome import metronome
from tests.support.queues import equal_servers
from tests.support.searches import Case, true_rps
from tests.support.servers import llama_server


def _scenario(folder: Path, **client: Any) -> Path:
    (folder / "scenario.yaml").write_text(json.dumps({"duration": "5m", "clients": [{"name": "a", **client}]}))
    return folder / "scenario.yaml"


def _told(result: replayer.CapacityResult, other_rps: float | None) -> str:
    assert result.capacity_rps and other_rps, result.answer
    took = format_duration(result.server_time_s or 0)
    error = result.capacity_rps / other_rps - 1
    return f"{number(result.capacity_rps)} requests/s in {took}, against {number(other_rps)} ({error:+.1%})."


def slots(folder: Path) -> str:
    """Each answer holds one of 8 slots for 100 ms, and its first token comes 10 ms in."""
    truth_rps = true_rps(Case(equal_servers(8, 0.1), "ttft:p99=200ms"), "Poisson", 70)
    with metronome(folder, ttft_ms=10, itl_ms=10, slots=8) as url:
        scenario = _scenario(folder, rate=20, input_tokens=20, output_tokens=10)
        return _told(replayer.capacity(scenario, url=url, slo="ttft:p99=200ms", out=folder / "out"), truth_rps)


def demo(folder: Path) -> str:
    """What `make demo` runs, twice, beside the same in virtual time."""
    virtual = replayer.capacity("quickstart", virtual=True, out=folder / "virtual").capacity_rps
    found = []
    for name in "first", "second":
        words, began = ("-m", "replayer", "capacity", "quickstart", "--json", "--out", folder / name), time.monotonic()
        rate_rps = json.loads(subprocess.check_output([sys.executable, *words]))["capacity_rps"]
        found.append(f"{number(rate_rps)} requests/s in {format_duration(time.monotonic() - began)}")
    return f"{' and '.join(found)}, against {number(virtual)} in virtual time."


def llama(folder: Path) -> str:
    """Five searches of one trace. Each answer is then replayed whole, as it is and a quarter faster."""
    lengths = {"input_tokens": (40, 120), "output_tokens": (4, 12)}
    uniform = {name: {"distribution": "uniform", "min": low, "max": high} for name, (low, high) in lengths.items()}
    replayer.compose(
        _scenario(folder, rate=3, arrivals="gamma", cv=1.5, **uniform), out=(trace := folder / "trace.csv")
    )
    rows = []
    with llama_server(folder) as url:
        options: dict[str, Any] = {"url": url, "slo": "ttft:p99=1.5s"}
        for n in range(1, 6):
            found = replayer.capacity(trace, seed=n, budget="5m", out=folder / f"search-{n}", **options)
            assert found.capacity_rps and found.capacity_interval_rps and found.evidence, found.answer
            runs = (
                replayer.run(trace, rate=times * found.capacity_rps, out=folder / f"{n}-{times}", **options)
                for times in (1, 1.25)
            )
            replays = [f"{run.verdict}, {format_duration((run.ttft_ms.p99 or 0) / 1000)}" for run in runs]
            interval = " to ".join(map(number, found.capacity_interval_rps))
            rows.append([str(n), number(found.capacity_rps), interval, f"{found.evidence.e2e_error:.0%}", *replays])
            print(rows[-1], found.evidence, flush=True)
    return table(["Search", "Capacity", "Interval", "The twin's E2E error", "Replayed whole", "At 1.25 times"], rows)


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


CASES: dict[str, Callable[[Path], str]] = {case.__name__: case for case in (slots, demo, llama, gates)}

if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory(prefix="sockets-") as scratch:
            publish(name, CASES[name](Path(scratch)))
