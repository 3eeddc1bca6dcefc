"""python -m benchmarks.agent_searches [SEEDS]: searches of simulated fleets on agent traffic, against the truth.

The search is told nothing of the router, the slow replica or the size of the caches, and has no server metrics.
"""

import sys
from functools import partial

import numpy as np

from benchmarks.publish import publish, table
from replayer.capacity.budget import effort_within
from replayer.capacity.loads import Loads, at_rate
from replayer.core.slo import parse_slos
from replayer.core.units import format_number as number
from replayer.workload.compose import compose
from replayer.workload.validate import validate
from tests.support.agents import FLEETS, limit_rps, scenario, search


def own_limit_rps(name: str, seed: int) -> float:
    """The fleet's limit on the very sample from which that search's twin takes its answer."""
    stated = validate(scenario(seed=seed))
    loads = Loads(stated, {}, None)
    requests = effort_within(600, loads, parse_slos(stated.slo_texts), stated.search).large
    return limit_rps(name, lambda rate: loads.sample(loads.snap(rate), requests).plan)


def row(name: str, seeds: int) -> list[str]:
    others = (compose(validate(scenario(1, "1000s", seed=10**6 + seed)), {}) for seed in range(9))
    limits = np.array([limit_rps(name, partial(at_rate, each)) for each in others])
    found = [search(name, seed) for seed in range(seeds)]
    levels = np.array([each.level or 0 for each in found])
    cells = [
        name,
        ", ".join(map(number, levels)),
        ", ".join(f"{level / own_limit_rps(name, seed) - 1:+.1%}" for seed, level in enumerate(levels)),
        f"{number(float(np.median(limits)))} ({number(limits.min())} to {number(limits.max())})",
        f"{(levels[:, None] <= limits).mean():.0%}",
        ", ".join(sorted({f"`{each.diagnosis.limit}`" if each.diagnosis else "none" for each in found})),
    ]
    print(cells, flush=True)
    return cells


if __name__ == "__main__":
    head = ["Fleet", "Capacities found", "Errors", "Limits of other workloads", "Those that pass", "Limit named"]
    publish("agent-searches", table(head, [row(name, int(sys.argv[1]) if sys.argv[1:] else 3) for name in FLEETS]))
