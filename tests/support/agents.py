"""Agent traffic, and simulated fleets that serve it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from replayer.analysis.samples import Columns
from replayer.capacity.conclusion import Conclusion
from replayer.core.settings import Replica, Router, Timing
from replayer.core.slo import parse_slo
from replayer.core.tables import Plan, Run
from replayer.runners.fleet.layout import Fleet
from replayer.runners.fleet.simulate import simulate
from replayer.simulator.hardware import configure
from replayer.workload.validate import validate
from tests.support.simulated import simulated_search

# Slow steps keep three replicas of vLLM within two cores, and a small cache makes them thrash.
DEVICE = {"floor_ms": 25, "token_ms": 0.2, "context_us": 0.2, "kv_tokens": 40_000}
REPLICA = Replica(
    max_model_len=32_768,
    kv_blocks=2500,
    max_num_batched_tokens=2048,
    timing=Timing(
        front_end_ms=5, overhead_ms=1, weights_ms=25, chunk_ms=1, token_us=200, request_us=1, pair_ns=3, kv_read_ns=200
    ),
)
SLO = "task:p95=30s"


def scenario(tasks_per_s: float = 0.5, duration: str = "10m", **keys: Any) -> dict[str, Any]:
    def uniform(low: int, high: int) -> dict[str, Any]:
        return {"distribution": "uniform", "min": low, "max": high}

    agent = {
        "steps": uniform(3, 7),
        "first_input_tokens": uniform(2000, 3000),
        "tool_time": "1s",
        "tool_cv": 0.5,
        "sub_agents": {"chance": 0.15, "fan_out": 2, "steps": 2, "context": "shared"},
    }
    lengths = {"input_tokens": uniform(200, 800), "output_tokens": uniform(10, 40), "system_prompt_tokens": 1000}
    client = {"name": "agents", "rate": tasks_per_s, **lengths, "agent": agent}
    return {"name": "small-agents", "duration": duration, "slo": [SLO], "clients": [client], **keys}


def served(plan: Plan, router: Router, slowdowns: Sequence[float] = (1, 1, 1), **fleet: Any) -> Run:
    """As a client sees it that has the reply header, and no metrics."""
    run = simulate(plan, configure(REPLICA), Fleet((len(slowdowns),), router, slowdowns=slowdowns, **fleet)).run
    return replace(run, rows=run.rows.assign(queue_s=pd.Series(dtype="float32")), metrics=None)


FLEETS: dict[str, tuple[Router, tuple[float, ...]]] = {
    "One replica": ("round-robin", (1,)),
    "Three, round-robin": ("round-robin", (1, 1, 1)),
    "Three, hashed by session": ("session-hash", (1, 1, 1)),
    "Three, hashed, one 30% slower": ("session-hash", (1, 1.3, 1)),
}


def limit_rps(fleet: str, at: Callable[[float], Plan]) -> float:
    """The rate from which a workload fails, by bisection."""
    slo, low, high = parse_slo(SLO), 1.0, 12.0
    while high / low > 1.02:
        plan = at(rate := (low * high) ** 0.5)
        p95_s = Columns(served(plan, *FLEETS[fleet]), plan.measured).samples("task").quantile(1 - slo.allowed)
        low, high = (rate, high) if p95_s <= slo.bound_s else (low, rate)
    return float((low * high) ** 0.5)


def search(fleet: str, seed: int, budget: str = "10m") -> Conclusion:
    stated = validate(scenario(seed=seed, search={"budget": budget}))
    return simulated_search(stated, lambda plan, _: served(plan, *FLEETS[fleet]))[0]
