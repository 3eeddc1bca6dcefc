"""Build and run `metronome.c`, an endpoint whose true timings are known."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd


@contextmanager
def metronome(folder: Path, ttft_ms: float, itl_ms: float, slots: int = 0) -> Iterator[str]:
    """Yields its URL. Afterwards, `seen(folder)` is what it saw."""
    binary = folder / "metronome"
    source = Path(__file__).with_suffix(".c")
    subprocess.run([os.environ.get("CC", "cc"), "-O2", "-o", binary, source], check=True)
    command = [str(word) for word in (binary, 0, ttft_ms, itl_ms, slots, folder / "server.csv")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


def seen(folder: Path) -> pd.DataFrame:
    """The log in order of arrival, without the one-token trials that come before a run."""
    log = pd.read_csv(folder / "server.csv")
    return log[log["max_tokens"] > 1].sort_values("arrived_us", ignore_index=True)
