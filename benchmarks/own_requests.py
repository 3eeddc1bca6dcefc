"""How long a million requests take to read and plan. Give a smaller count to try it without publishing."""

import json
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarks.publish import publish, table
from replayer.workload.clients import read_files
from replayer.workload.compose import compose
from replayer.workload.load import load_scenario
from replayer.workload.words import WORDS

ROWS = 1_000_000
_SYSTEM = {"role": "system", "content": " ".join(WORDS[:60])}


def _chat(text: str) -> dict[str, object]:
    return {"model": "m", "messages": [_SYSTEM, {"role": "user", "content": text}], "max_tokens": len(text) // 2}


LAYOUTS: dict[str, Callable[[int, str], object]] = {
    "Chat, with a system prompt": lambda _, text: _chat(text),
    "OpenAI batch": lambda i, text: {"custom_id": str(i), "url": "/v1/chat/completions", "body": _chat(text)},
    "ShareGPT": lambda _, text: {"conversations": [{"from": who, "value": text} for who in ("human", "gpt")]},
    "Gateway log": lambda i, text: {"timestamp_ms": 50 * i, "request": _chat(text), "completion_tokens": 99},
}


def _write(path: Path, layout: str, count: int) -> None:
    chance = random.Random(0)
    words = " ".join(chance.choices(WORDS, k=count + 1000))
    with path.open("w") as file:
        for i in range(count):
            start = chance.randrange(len(words) - 1000)
            print(json.dumps(LAYOUTS[layout](i, words[start : start + chance.randrange(50, 1000)])), file=file)


def _read(path: Path) -> list[str]:
    start_s, start_cpu_s = time.perf_counter(), time.process_time()
    scenario = load_scenario(path)
    count = len(compose(scenario, read_files(scenario)).rows)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    times = (f"{seconds:.1f} s" for seconds in (time.perf_counter() - start_s, time.process_time() - start_cpu_s))
    return [f"{count:,}", f"{path.stat().st_size / 1e9:.2f} GB", *times, f"{peak_bytes / 1e9:.2f} GB"]


def main(count: int) -> None:
    rows = []
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        for layout in LAYOUTS:
            with tempfile.TemporaryDirectory() as folder:
                _write(path := Path(folder) / "requests.jsonl", layout, count)
                rows.append([layout, *fresh.submit(_read, path).result()])
    text = table(["Layout", "Requests", "File", "Time", "CPU time", "Peak memory"], rows)
    if count == ROWS:
        publish("own-requests", text)
    else:
        print(text)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else ROWS)
