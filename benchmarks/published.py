"""python -m benchmarks.published: the simulator beside published measurements."""

from typing import Any

import numpy as np

from benchmarks.publish import publish, table
from replayer.analysis.results import Summary
from replayer.analysis.summary import analyse
from replayer.core.settings import Replica
from replayer.core.units import format_number as number
from replayer.runners.virtual import play_virtual
from replayer.simulator.hardware import configure
from replayer.workload.compose import compose
from replayer.workload.validate import validate

_FIGURES = {
    "median TTFT, ms": lambda run: run.ttft_ms.p50,
    "mean TTFT, ms": lambda run: run.ttft_ms.mean,
    "median ITL, ms": lambda run: run.itl_ms.p50,
    "mean ITL, ms": lambda run: run.itl_ms.mean,
    "output tokens/s": lambda run: run.tokens_per_s.output,
    "time for all, s": lambda run: run.duration_s,
}
_SMALL: dict[str, Any] = {"model": "qwen3-8b"}
_LARGE: dict[str, Any] = {"model": "llama-3.3-70b", "gpus": 2, "quantization": "fp8", "kv_cache_dtype": "fp8"}
_H100, _A100 = ({"model": "qwen3-14b", "gpu": gpu} for gpu in ("h100", "a100"))
# The source, the replica, tokens in and out, users, requests, and figures. A star marks those used for fitting.
ROWS: list[tuple[str, dict[str, Any], int, int, int, int, dict[str, float]]] = [
    ("A", _SMALL, 233, 221, 1, 20, {"median ITL, ms*": 7.23, "median TTFT, ms": 60}),
    ("A", _SMALL, 233, 221, 4, 80, {"output tokens/s": 497}),
    ("A", _SMALL, 233, 221, 8, 160, {"median ITL, ms": 7.63, "output tokens/s": 917}),
    ("A", _H100, 2000, 100, 500, 500, {"time for all, s": 98.9}),
    ("A", _A100, 2000, 100, 500, 500, {"time for all, s": 175.7, "median ITL, ms": 334}),
    ("A", _H100, 32_000, 100, 100, 100, {"time for all, s": 386.8}),
    ("A", _A100, 32_000, 100, 100, 100, {"time for all, s": 724.6}),
    ("B", {"gpu": "a100-40gb"}, 1024, 128, 1, 20, {"output tokens/s": 75}),
    ("B", {"gpu": "a100-40gb"}, 1024, 128, 8, 160, {"output tokens/s": 495}),
    ("C", _LARGE, 5000, 500, 1, 10, {"mean TTFT, ms": 407, "mean ITL, ms": 18.6}),
    ("C", _LARGE, 5000, 500, 50, 500, {"mean ITL, ms": 59.7, "output tokens/s": 814}),
    ("C", _LARGE, 5000, 500, 200, 2000, {"mean TTFT, ms": 61_680, "mean ITL, ms": 93.1, "output tokens/s": 921}),
]


def simulated(replica: Replica, inputs: int, outputs: int, users: int, requests: int) -> Summary:
    client = {"name": "a", "rate": 1, "arrivals": "constant", "input_tokens": inputs, "output_tokens": outputs}
    plan = compose(validate({"duration": f"{requests}s", "concurrency": users, "clients": [client]}), {})
    return analyse(play_virtual(plan, configure(replica), 1e6), ()).summary


if __name__ == "__main__":
    rows, errors = [], []
    for source, keys, *load, figures in ROWS:
        replica = Replica(**keys, gpu_memory_utilization=0.92)  # these servers are older than the default of 1
        run, setup = simulated(replica, *load), f"{replica.model}, {replica.gpus} x {replica.gpu} ({source})"
        for name, published in figures.items():
            found = _FIGURES[name.rstrip("*")](run)
            errors += [abs(found / published - 1)] * (not name.endswith("*"))
            shown = number(published), number(found), f"{found / published - 1:+.0%}"
            rows.append([setup, f"{load[0]:,} / {load[1]}", str(load[2]), name.replace("*", " †"), *shown])
    head = ["Replica", "Tokens in / out", "Users", "Figure", "Published", "Simulated", "Error"]
    summary = f"Without the fitted figure, the median error is {np.median(errors):.0%} and the worst {max(errors):.0%}."
    publish("published", f"{table(head, rows)}\n\n{summary}")
