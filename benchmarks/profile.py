"""python -m benchmarks.profile [ROWS]: the time and memory of `replayer profile`, page included, on made-up traffic.

The docs are filled in only at the default size, ten million rows.
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks.publish import publish, table

_ROWS = 10_000_000
_DAY_S = 86400


def write(rows: int, stem: Path) -> None:
    """A week with a daily cycle, 500 tenants and 4 regions."""
    random = np.random.default_rng(0)
    knots_s = np.arange(0, 7 * _DAY_S + 1, 60)
    due = np.cumsum(1 + 0.6 * np.sin(2 * np.pi * knots_s / _DAY_S))
    times_s = np.interp(np.sort(random.uniform(due[0], due[-1], rows)), due, knots_s)
    columns = {
        "timestamp_ms": (1_740_000_000_000 + 1000 * times_s).astype(np.int64),
        "tenant": pa.array([f"tenant-{n}" for n in range(500)]).take(random.zipf(1.6, rows) % 500),
        "region": pa.array(["us", "eu", "asia", "other"]).take(random.integers(0, 4, rows)),
        "input_tokens": random.lognormal(7, 1.1, rows).astype(np.int64),
        "output_tokens": random.lognormal(5, 0.8, rows).astype(np.int64),
    }
    pyarrow.parquet.write_table(pa.table(columns), stem.with_suffix(".parquet"))
    pyarrow.csv.write_csv(pa.table(columns), stem.with_suffix(".csv"), pyarrow.csv.WriteOptions(quoting_style="none"))


def measure(file: Path) -> list[str]:
    began = time.perf_counter()
    command = [sys.executable, "-m", "replayer", "profile", str(file), "--out", f"{file}.out"]
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status or not Path(f"{file}.out", "report.html").exists():
        raise RuntimeError(f"{' '.join(command)} failed")
    wall_s, cpu_s = time.perf_counter() - began, usage.ru_utime + usage.ru_stime
    return [f"{wall_s:.1f} s", f"{cpu_s:.1f} s", f"{usage.ru_maxrss * 1024 / 1e9:.2f} GB"]


if __name__ == "__main__":
    most = int(sys.argv[1]) if sys.argv[1:] else _ROWS
    lines = []
    for rows in most // 10, most // 2, most:
        with tempfile.TemporaryDirectory() as scratch:
            # In another process, since a child's peak memory starts at its parent's.
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                pool.submit(write, rows, Path(scratch, "trace")).result()
            for name in "CSV", "Parquet":
                lines.append([name, f"{rows:,}", *measure(Path(scratch, f"trace.{name.lower()}"))])
    text = table(["File", "Rows", "Time", "CPU time", "Peak memory"], sorted(lines, key=lambda line: line[0]))
    publish("profile", text) if most == _ROWS else print(text)
