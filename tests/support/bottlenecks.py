"""Simulated scenarios with a known bottleneck, and what a search names in them."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from replayer.analysis.summary import analyse
from replayer.capacity.find import find_capacity
from replayer.core.settings import Target
from replayer.core.slo import parse_slos
from replayer.results.store import load_run
from replayer.runners.listener import Listener
from replayer.workload.validate import validate

Keys = dict[str, Any]


def client(name: str, inputs: int, outputs: int, rate: float = 5, **more: Any) -> Keys:
    lengths = {"input_tokens": inputs, "output_tokens": outputs}
    drawn = {side: {"distribution": "lognormal", "median": n, "sigma": 0.3} for side, n in lengths.items()}
    return {"name": name, "rate": rate, **drawn, **more}


def scenario(slo: str, *clients: Keys, **simulator: Any) -> Keys:
    return {"duration": "4m", "slo": [slo], "clients": list(clients), "simulator": simulator}


def bottlenecks(size: int) -> list[tuple[str, Keys]]:
    """Scenarios in which one thing is built to give way first, for a size from 1 to 3."""
    ttft, gpu = "ttft:p99=800ms", ["h100", "a100", "l40s"][size - 1]
    bursts = {"shape": "steps", "times": ([0.02] * 9 + [25] + [0.02] * 10) * 6}
    shared = {"hit_rate": 0.85, "prefix_groups": 150 * size}
    return [
        ("admission", scenario(ttft, client("a", 200, 100), max_num_seqs=4 * size**2, gpu=gpu)),
        (
            "admission",
            scenario("errors=1%", client("a", 200, 100), max_num_seqs=8 * size, max_num_queued_reqs=8 * size + 2),
        ),
        ("prefill", scenario(ttft, client("a", 1000, 10 * size), gpu=gpu)),
        ("prefill", scenario("tpot:p99=40ms", client("a", 1500 * size, 60))),
        ("decode", scenario(f"tpot:p99={15 * size}ms", client("a", 60, 200), gpu=gpu)),
        ("decode", scenario(f"e2e:p99={12 * size}s", client("a", 100, 500), gpu=gpu)),
        ("kv_cache", scenario(ttft, client("a", 300, 300), kv_blocks=1000 * size)),
        ("kv_cache", scenario(ttft, client("a", 1000 * size, 400), kv_blocks=3000 * size)),
        ("noisy_tenant", scenario(ttft, client("calm", 500, 50), client("loud", 500, 50, size, curve=bursts))),
        ("long_requests", scenario(ttft, client("short", 200, 30), client("long", 16_000 + 3000 * size, 30, 0.01))),
        ("cold_cache", scenario(ttft, client("a", 2000, 10, **shared), kv_blocks=3000)),
    ]


def named(keys: Keys, seed: int = 0) -> tuple[str, str]:
    """What a search names; and what it would with no metrics and no timings from the server."""
    search = {"effort": "quick"}
    with tempfile.TemporaryDirectory() as scratch:
        settings = validate(json.loads(json.dumps(keys)) | {"seed": seed, "search": search})
        result = find_capacity(settings, Target(virtual=True), Path(scratch), Listener())
        run = load_run(Path(scratch, "steps", f"{result.diagnosed_step:02d}"))
        rows = run.rows.assign(**dict.fromkeys(("queue_s", "prefill_s", "decode_s", "cached_tokens"), np.nan))
        blind = analyse(replace(run, rows=rows, metrics=None), parse_slos(result.slo)).summary.diagnosis
    assert result.diagnosis and blind
    return result.diagnosis.limit, blind.limit
