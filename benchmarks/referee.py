"""Judge any load generator from outside: its CPU time, its memory, and what the metronome saw of it."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from replayer.core.tables import Ints
from tests.support.metronome import metronome, seen

_BLOCK_TOKENS = 512


@dataclass(frozen=True)
class Load:
    rate_rps: float
    seconds: float
    input_tokens: int = 512
    output_tokens: int = 128
    ttft_ms: float = 50
    itl_ms: float = 10
    like_vllm: bool = False
    tls: bool = False

    @property
    def requests(self) -> int:
        return round(self.rate_rps * self.seconds)


@dataclass(frozen=True)
class Places:
    url: str
    trace_ms: Path
    trace_s: Path
    out: Path
    requests: int
    ca_file: Path | None = None


@dataclass(frozen=True)
class Tool:
    name: str
    command: Callable[[Places], list[object]]
    reported_ttft_ms: Callable[[Places], tuple[float, float]]  # the mean and the p99


@dataclass(frozen=True)
class Score:
    """A figure is NaN where the tool did not get that far."""

    exit_code: int
    complete: bool
    cpu_us_per_token: float
    peak_mb: float
    first_request_s: float
    late_p99_ms: float
    ttft_error_ms: float  # the p99 that it reported, less the server's own
    most_open: int
    loaded_cpu_s: float  # between the first request and the last token
    own_loaded_cpu_s: float  # likewise, without its children
    own_other_cpu_s: float  # before and after

    def exact_within(self, limit_ms: float) -> bool:
        return self.complete and self.late_p99_ms < limit_ms and abs(self.ttft_error_ms) < limit_ms


def score(tool: Tool, load: Load, timeout_s: float = 600) -> Score:
    with tempfile.TemporaryDirectory(prefix="referee-") as scratch:
        folder = Path(scratch)
        due_ms = write_traces(folder, load)
        with metronome(folder, load.ttft_ms, load.itl_ms, like_vllm=load.like_vllm, tls=load.tls) as url:
            places = places_in(folder, url, load)
            started = time.time()
            exit_code, cpu_s, peak_mb, spent = _watch([str(word) for word in tool.command(places)], folder, timeout_s)
        log = seen(folder)
        log = log[log["max_tokens"] == load.output_tokens]
        reported_ms = late_ms = np.nan
        try:
            reported_ms = tool.reported_ttft_ms(places)[1]
        except (OSError, KeyError):
            print((folder / "command.log").read_text()[-2000:])
    arrived_us = log["arrived_us"].to_numpy()
    if len(log) == len(due_ms):
        # The run's own start is unknown, so its most punctual requests define it.
        offsets_ms = (arrived_us - arrived_us[0]) / 1000 - due_ms
        late_ms = float(np.percentile(offsets_ms, 99) - np.percentile(offsets_ms, 1))
    tokens = int(log["sent_tokens"].sum())
    still_open = np.arange(1, len(log) + 1) - np.searchsorted(np.sort(log["last_us"]), arrived_us)
    times_s, tree_s, own_s = np.transpose(spent)
    loaded = log["arrived_us"].min() / 1e6, log["last_us"].max() / 1e6
    tree_loaded_s, own_loaded_s = (float(np.ptp(np.interp(loaded, times_s, each))) for each in (tree_s, own_s))
    return Score(
        exit_code=exit_code,
        complete=tokens == load.requests * load.output_tokens,
        cpu_us_per_token=cpu_s * 1e6 / tokens if tokens else np.nan,
        peak_mb=peak_mb,
        first_request_s=float(log["arrived_us"].min() / 1e6 - started),
        late_p99_ms=late_ms,
        ttft_error_ms=reported_ms - float((log["first_us"] - log["arrived_us"]).quantile(0.99)) / 1000,
        most_open=int(still_open.max(initial=0)),
        loaded_cpu_s=tree_loaded_s,
        own_loaded_cpu_s=own_loaded_s,
        own_other_cpu_s=float(own_s[-1]) - own_loaded_s,
    )


def places_in(folder: Path, url: str, load: Load) -> Places:
    traces = folder / "trace_ms.jsonl", folder / "trace_s.jsonl"
    return Places(url, *traces, folder / "out", load.requests, folder / "ca.pem" if load.tls else None)


def write_traces(folder: Path, load: Load) -> Ints:
    """Seeded Poisson arrivals in Mooncake's layout, no block shared; in ms and in seconds, as tools differ."""
    due_ms = np.sort(np.random.default_rng(1).integers(0, round(load.seconds * 1000), load.requests))
    due_ms -= due_ms[0]
    blocks = -(-load.input_tokens // _BLOCK_TOKENS)
    lengths = {"input_length": load.input_tokens, "output_length": load.output_tokens}
    for name, stamps in ("trace_ms", due_ms), ("trace_s", due_ms / 1000):
        with (folder / f"{name}.jsonl").open("w") as file:
            for i, stamp in enumerate(stamps.tolist()):
                ids = list(range(i * blocks, (i + 1) * blocks))
                print(json.dumps({"timestamp": stamp, **lengths, "hash_ids": ids}), file=file)
    return due_ms


def _watch(command: list[str], folder: Path, timeout_s: float) -> tuple[int, float, float, list[list[float]]]:
    """The exit code; the process tree's CPU seconds and peak megabytes; and rows of time, its CPU and its root's."""
    spent = [[time.time(), 0.0, 0.0]]
    with (folder / "command.log").open("w") as out:
        root = subprocess.Popen(command, stdout=out, stderr=out, cwd=folder, start_new_session=True)
    deadline, cpu_s, peak_bytes, own_peak_bytes = time.monotonic() + timeout_s, {}, 0, 0
    while not (ended := os.wait4(root.pid, os.WNOHANG))[0]:
        memory = 0
        with suppress(psutil.Error, OSError, IndexError):
            status = Path(f"/proc/{root.pid}/status").read_text()
            own_peak_bytes = int(status.split("VmHWM:")[1].split()[0]) * 1024
            for process in _tree(root.pid):
                cpu_s[process.pid] = sum(process.cpu_times()[:2])
                memory += process.memory_info().rss
            spent.append([time.time(), sum(cpu_s.values()), cpu_s[root.pid]])
        peak_bytes = max(peak_bytes, memory, own_peak_bytes)
        if time.monotonic() > deadline:
            os.killpg(root.pid, 9)
        time.sleep(0.1)
    root.returncode = os.waitstatus_to_exitcode(ended[1])
    # The kernel's total is exact, but misses children that nobody waited for; polling misses only the last moment.
    total_s = max(ended[2].ru_utime + ended[2].ru_stime, sum(cpu_s.values()))
    return root.returncode, total_s, peak_bytes / 1e6, spent


def _tree(pid: int) -> list[psutil.Process]:
    """psutil finds children by reading every process on the machine, which would disturb what is being timed."""
    children = (
        int(child) for task in Path(f"/proc/{pid}/task").iterdir() for child in (task / "children").read_text().split()
    )
    return [psutil.Process(pid), *(process for child in children for process in _tree(child))]
