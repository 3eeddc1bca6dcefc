"""python -m benchmarks.media [uploads|KIND ...]: what uploads cost the generator, and searches of real servers.

A search and its two replays take about ten minutes for each kind.
"""

import json
import sys
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import replayer
from benchmarks.publish import publish, table
from replayer.core.units import format_number as number
from tests.support import media_servers as servers
from tests.support.metronome import metronome, seen

_TEXT = {"name": "text", "rate": 100, "input_tokens": 500, "output_tokens": 20}
_IMAGES = {"name": "images", "input_tokens": 50, "output_tokens": 20}
_TTFT_MS, _REPLAYED_S = 50, 150


def _uniform(low: int, high: int) -> dict[str, Any]:
    return {"distribution": "uniform", "min": low, "max": high}


class Case(NamedTuple):
    server: Callable[[Path], AbstractContextManager[str]]
    client: dict[str, Any]
    slo: str
    budget: str


CASES = {
    "embeddings": Case(
        servers.embedding_server, {"input_tokens": _uniform(10, 40), "batch": _uniform(1, 3)}, "e2e:p90=500ms", "4m"
    ),
    "transcriptions": Case(servers.whisper_server, {"audio": {"seconds": _uniform(2, 8)}}, "e2e:p90=8s", "8m"),
    "realtime": Case(servers.realtime_server, {"audio": {"seconds": _uniform(3, 6)}}, "final:p90=1s", "4m"),
}


def _scenario(folder: Path, seconds: float, *clients: dict[str, Any], **keys: Any) -> Path:
    (path := folder / "scenario.yaml").write_text(json.dumps({"duration": f"{seconds}s", "clients": clients, **keys}))
    return path


def upload_row(title: str, *clients: dict[str, Any]) -> list[str]:
    """Images go to a metronome of their own, since one that searches a large body is late with its other streams."""
    with tempfile.TemporaryDirectory() as scratch:
        (apart := (folder := Path(scratch)) / "images").mkdir()
        with metronome(folder, _TTFT_MS, 10) as url, metronome(apart, _TTFT_MS, 10) as own_url:
            workload = _scenario(
                folder, 30, *(each | {"url": own_url} if "images" in each else each for each in clients)
            )
            replayer.run(workload, url=url, workers=1, check_answers=0, out=folder / "out")
        rows, uploads = pd.read_parquet(folder / "out/requests.parquet"), seen(apart)["body_bytes"]
    text = rows[rows["client"] == "text"]
    return [
        title,
        f"{uploads.mean() / 1e6:.1f} MB" if len(uploads) else "-",
        f"{1000 * np.percentile(rows['sent_s'] - rows['due_s'], 99):.2f} ms",
        f"{np.percentile(text['ttft_ms'] - _TTFT_MS, 99):.2f} ms" if len(text) else "-",
    ]


def uploads() -> None:
    many = _IMAGES | {"rate": 50, "images": {"size": "1760x1760"}}
    large = _IMAGES | {"rate": 0.5, "arrivals": "constant", "images": {"size": "2048x2048", "count": 16}}
    rows = [
        upload_row("50 images a second", many),
        upload_row("100 text requests a second", _TEXT),
        upload_row("The same, beside 50 images a second", _TEXT, many),
        upload_row("The same, beside 16 large images every 2 s", _TEXT, large),
    ]
    publish("uploads", table(["", "An upload", "Lateness, p99", "TTFT of text over the server's, p99"], rows))


def search(kind: str) -> None:
    case, replays = CASES[kind], []
    client = {"name": kind, "api": kind, "rate": 1, **case.client}
    with tempfile.TemporaryDirectory() as scratch, case.server(folder := Path(scratch)) as url:
        found = replayer.capacity(
            _scenario(folder, 60, client), url=url, slo=case.slo, budget=case.budget, out=folder / "c"
        )
        assert found.capacity_rps and found.capacity_interval_rps, found.answer
        for times in 1, 1.25:
            rate = times * found.capacity_rps
            workload = _scenario(folder, max(_REPLAYED_S, 100 / rate), client | {"rate": rate}, seed=1)
            run = replayer.run(workload, url=url, slo=case.slo, out=folder / f"{times}")
            replays.append(f"{run.verdict}, {number((run.checks[0].observed_ms or np.inf) / 1000)} s")
    held = found.capacity_items_per_s, found.capacity_audio_s_per_s, found.capacity_sessions
    amount = next(
        f"{number(each)} {unit}" for each, unit in zip(held, ("items/s", "s/s", "sessions"), strict=True) if each
    )
    interval = " to ".join(map(number, found.capacity_interval_rps))
    row = [f"`{case.slo}`", f"{number(found.capacity_rps)} ({interval})", amount, number(found.knee_rps), *replays]
    publish(kind, table(["SLO", "Capacity, requests/s", "That is", "Knee", "Replayed", "At 1.25 times"], [row]))


if __name__ == "__main__":
    for name in sys.argv[1:] or ["uploads", *CASES]:
        uploads() if name == "uploads" else search(name)
