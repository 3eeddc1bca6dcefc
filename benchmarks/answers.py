"""python -m benchmarks.answers [MODEL...]: the check of answers on llama-server, with a whole and with damaged models.

Each run is gated against a run of the whole model on other prompts, which is harder than on the same ones. Runs are
kept in .cache/answers, so that the benchmark can be stopped and started again. It takes about 90 minutes of one core.
"""

import json
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import replayer
from benchmarks.publish import publish, table
from replayer.gate.answers import answers_check
from replayer.gate.options import Rules
from replayer.replay.reread import steps_of
from tests.support.environments import CACHE
from tests.support.servers import llama_server

_KEPT = CACHE / "answers"
RUNS = 20
_FIRST_SEED = 100  # the limits of the faults were chosen on lower ones
_USERS = 36  # from a batch of 32, llama.cpp uses BLAS, which is several times as fast
_CLIENT = {"name": "a", "rate": 1, "arrivals": "constant", "input_tokens": 64, "output_tokens": 56}


class Model(NamedTuple):
    title: str
    layers: int = 30
    flags: tuple[object, ...] = ()


MODELS = {
    "whole": Model("The whole model"),
    "two": Model("Only its first 2 layers", 2),
    "most": Model("Its last 6 layers of 30 missing", 24),
    "rope": Model("A RoPE base of 100 for 100,000", flags=("--rope-freq-base", 100)),
}


def measure(name: str) -> None:
    model, scenario = MODELS[name], _KEPT / "scenario.yaml"
    (_KEPT / name).mkdir(parents=True, exist_ok=True)
    scenario.write_text(json.dumps({"duration": f"{_USERS}s", "clients": [_CLIENT]}))
    if not (weights := _KEPT / f"{model.layers}.gguf").exists():
        subprocess.run([sys.executable, "tests/real/make_gguf.py", weights, str(model.layers)], check=True)
    flags = "--parallel", _USERS, "-c", 256 * _USERS, "--cache-ram", 0, *model.flags
    with llama_server(_KEPT / name, *flags, model=weights) as url:
        for seed, out in enumerate(folders(name), _FIRST_SEED):
            if not (out / "result.json").exists():
                shutil.rmtree(out, ignore_errors=True)
                result = replayer.run(scenario, url=url, concurrency=_USERS, seed=seed, keep_answers=True, out=out)
                print(name, seed, result.answers, flush=True)


def folders(name: str) -> list[Path]:
    return [_KEPT / name / str(seed) for seed in range(RUNS)]


def row(name: str) -> list[str]:
    verdicts, blamed = Counter[str](), 0
    for seed, folder in enumerate(folders(name)):
        before, after = (steps_of(replayer.report(each)) for each in (folders("whole")[seed - 1], folder))
        verdicts[answers_check(before, after, Rules().tolerance("answers")).verdict] += 1
        blamed += any(step.answers and step.answers.breakage for step in after)
    return [MODELS[name].title, *(str(verdicts[each]) for each in ("pass", "inconclusive", "fail")), str(blamed)]


if __name__ == "__main__":
    for each in sys.argv[1:] or MODELS:
        measure(each)
    if all((folders(each)[-1] / "result.json").exists() for each in MODELS):
        head = ["Candidate", "Passes", "Inconclusive", "Fails", "Runs that blame the load"]
        publish("answers", table(head, [row(each) for each in MODELS]))
