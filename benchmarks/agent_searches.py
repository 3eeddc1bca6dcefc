"""python -m benchmarks.agent_searches [SEEDS]: searches of simulated fleets on agent traffic, against the truth.

The search is told nothing of the router, the slow replica or the size of the caches, and has no server metrics.
"""

import sys

import numpy as np

from benchmarks.publish import publish, table
from replayer.core.units import format_number as number
from tests.support.agents import FLEETS, search, true_rps


def row(name: str, seeds: int) -> list[str]:
    truth, found = true_rps(name), [search(name, seed) for seed in range(seeds)]
    errors = [(each.level or 0) / truth - 1 for each in found]
    covered = sum(bool(each.interval and each.interval[0] <= truth <= each.interval[1]) for each in found)
    limits = ", ".join(sorted({f"`{each.diagnosis.limit}`" if each.diagnosis else "none" for each in found}))
    cells = [name, number(truth), f"{np.median(errors):+.1%}", f"{min(errors):+.1%} to {max(errors):+.1%}"]
    print(cells := [*cells, f"{covered} of {seeds}", limits], flush=True)
    return cells


if __name__ == "__main__":
    head = ["Fleet", "Truth, requests/s", "Median error", "Range", "Interval holds it", "Limit named"]
    publish("agent-searches", table(head, [row(name, int(sys.argv[1]) if sys.argv[1:] else 4) for name in FLEETS]))
