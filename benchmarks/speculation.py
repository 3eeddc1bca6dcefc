"""python -m benchmarks.speculation [RUNS]: n-gram drafts on llama-server, with random words, prose and code.

Runs are kept in .cache/speculation, and RUNS limits how many more are made. All take about 20 minutes of one core.
"""

import json
import shutil
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import bootstrap

import replayer
from benchmarks.publish import publish, table
from replayer.core.tables import Floats
from tests.support.environments import CACHE
from tests.support.servers import llama_server

_KEPT = CACHE / "speculation"
_CLIENT = {"name": "a", "rate": 1, "arrivals": "constant", "input_tokens": 256, "output_tokens": 96}
_REQUESTS = 12
_DRAFTS = "--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 3, "--spec-ngram-simple-size-m", 4
TEXTS, TEMPERATURES, SEEDS = ("random", "prose", "code"), (0, 0.8), range(2)


def folder(seed: int, temperature: float, text: str) -> Path:
    return _KEPT / f"{text}-{temperature}-{seed}"


def measure(seed: int, temperature: float, text: str) -> None:
    shutil.rmtree(out := folder(seed, temperature, text), ignore_errors=True)
    (scenario := _KEPT / "scenario.yaml").write_text(json.dumps({"duration": f"{_REQUESTS}s", "clients": [_CLIENT]}))
    with llama_server(_KEPT, *_DRAFTS, model=CACHE / "whole.gguf") as url:
        body = {"temperature": temperature}
        result = replayer.run(
            scenario, url=url, concurrency=4, seed=seed, text=text, extra_body=body, check_answers=0, out=out
        )
    print(out.name, result.speculation, flush=True)


def _ratio(above: Floats, below: Floats, form: str) -> str:
    """With a 95% interval, from resampling the requests."""
    found = bootstrap((above, below), lambda a, b: a.sum() / b.sum(), paired=True, rng=np.random.default_rng(0))
    low, high = found.confidence_interval
    return f"{above.sum() / below.sum():{form}} ({low:{form}} to {high:{form}})"


def row(temperature: float, text: str) -> list[str]:
    rows = pd.concat(pd.read_parquet(folder(seed, temperature, text) / "requests.parquet") for seed in SEEDS)
    drafted, accepted, tokens = (
        rows[name].fillna(0).to_numpy(float) for name in ("draft_tokens", "accepted_tokens", "completion_tokens")
    )
    figures = _ratio(accepted, drafted, ".0%"), _ratio(tokens - 1, tokens - 1 - accepted, ".2f")
    return [f"`{text}`", str(temperature), *figures]


def _is_done(out: Path) -> bool:
    """A run that was stopped has only its quickest answers, which are those with the best drafts."""
    saved = out / "result.json"
    return saved.exists() and json.loads(saved.read_text())["requests"]["ok"] == _REQUESTS


def missing() -> list[tuple[int, float, str]]:
    return [each for each in product(SEEDS, TEMPERATURES, TEXTS) if not _is_done(folder(*each))]


if __name__ == "__main__":
    _KEPT.mkdir(parents=True, exist_ok=True)
    for run in missing()[: int(sys.argv[1]) if sys.argv[1:] else None]:
        measure(*run)
    if not missing():
        head = ["`--text`", "Temperature", "Drafted tokens accepted", "Tokens a step"]
        publish("speculation", table(head, [row(*each) for each in product(TEMPERATURES, TEXTS)]))
