"""How long a large trace takes to read. Give a smaller count of rows to try it without publishing."""

import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.publish import publish, table
from replayer.core.tables import LABELS
from replayer.traces import read_trace, write_footprints

ROWS = 10_000_000


def _write(path: Path, count: int) -> None:
    random = np.random.default_rng(0)
    names = pd.Index([f"name-{number}" for number in range(20)])
    rows = {
        "due_s": np.cumsum(random.exponential(0.06, count)),
        "input_tokens": random.integers(1, 9000, count),
        "output_tokens": random.integers(1, 900, count),
        "stream": random.random(count) < 0.5,
        **{label: pd.Categorical.from_codes(random.integers(20, size=count), names) for label in LABELS},
    }
    write_footprints(pd.DataFrame(rows), path)


def _read(path: Path) -> list[str]:
    start_s = time.perf_counter()
    count = len(read_trace(path).rows)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return [f"{count:,}", f"{time.perf_counter() - start_s:.1f} s", f"{peak_bytes / 1e9:.2f} GB"]


def main(count: int) -> None:
    rows = []
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        for name, ending in {"CSV": "csv", "JSON Lines": "jsonl", "Parquet": "parquet"}.items():
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / f"trace.{ending}"
                fresh.submit(_write, path, count).result()
                rows.append([name, *fresh.submit(_read, path).result()])
    text = table(["Container", "Rows", "Time", "Peak memory"], rows)
    if count == ROWS:
        publish("reading", text)
    else:
        print(text)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else ROWS)
