"""python -m benchmarks.router: `capacity` and `size --verify` beside vllm-router and three timed vLLM replicas.

It takes an hour. Results are kept in .cache/router-fleet, and a run goes on from those that are there.
"""

import json
import math
import subprocess
import sys
from pathlib import Path
from typing import Any

import replayer
from benchmarks.publish import publish, table
from replayer.core.units import format_number as number
from tests.support.agents import DEVICE, scenario
from tests.support.environments import CACHE
from tests.support.servers import timed_vllm_replicas, vllm_router

_KEPT = CACHE / "router-fleet"
_POLICIES = {"round_robin": "round-robin", "consistent_hash": "session-hash"}
_REPLAYED_S = 300


def workload(duration_s: float = 60) -> Path:
    (path := _KEPT / f"agents-{duration_s:.0f}.yaml").write_text(json.dumps(scenario(0.8, f"{duration_s:.0f}s")))
    return path


def measured(name: str, *words: object) -> dict[str, Any]:
    if not (path := _KEPT / name / "result.json").exists():
        flags = "--check-answers", 0, "--out", path.parent
        subprocess.run([sys.executable, "-m", "replayer", *map(str, (*words, *flags))], check=False)
    result: dict[str, Any] = json.loads(path.read_text())
    return result


def verified_rps(router: str, demand: Path) -> float:
    """The highest rate of this demand for which `size --verify` finds three replicas enough."""
    low, high = 2.0, 12.0
    while high / low > 1.02:
        rate = math.sqrt(low * high)
        options: dict[str, Any] = {"verify": True, "router": [router], "no_lost_replica": True, "search_limit": 3}
        out = _KEPT / f"size-{router}-{demand.stem}-{rate:.4f}"
        if not out.exists():
            replayer.size(_KEPT / "one", demand=demand, rate=rate, out=out, **options)
        enough = json.loads((out / "result.json").read_text())["verification"]["replicas"]
        low, high = (rate, high) if enough else (low, rate)
    return math.sqrt(low * high)


def row(policy: str, url: str, replicas: list[str]) -> list[str]:
    metrics = [word for each in replicas for word in ("--metrics-url", each)]
    found = measured(policy, "capacity", workload(), "--url", url, *metrics)
    verified = verified_rps(_POLICIES[policy], workload(3000))
    short, replays = workload(_REPLAYED_S), []
    short_rps = verified_rps(_POLICIES[policy], short)
    for times in 0.9, 1.1:
        run = measured(f"{policy}-{times}", "run", short, "--rate", f"{times * short_rps:.3f}", "--url", url, *metrics)
        replays.append(f"{run['verdict']}, {number(run['task_ms']['p95'] / 1000)} s")
    figures = found["capacity_rps"], found["capacity_agents"], verified
    return [
        f"`{policy}`",
        *map(number, figures),
        f"{verified / found['capacity_rps'] - 1:+.1%}",
        number(short_rps),
        *replays,
    ]


if __name__ == "__main__":
    rows = []
    with timed_vllm_replicas(_KEPT, [DEVICE] * 3) as urls:
        measured("one", "capacity", workload(), "--url", urls[0])
        for name in _POLICIES:
            with vllm_router(_KEPT, name, urls) as router_url:
                rows.append(row(name, router_url, urls))
    head = ["Policy", "Search of the fleet", "Agents", "`--verify`", "Difference", "`--verify`, short demand"]
    publish("router", table([*head, "Replayed at 0.9 times that", "At 1.1 times"], rows))
