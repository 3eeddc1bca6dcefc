"""python -m benchmarks.agent_searches [SEEDS]: searches of simulated fleets on agent traffic, against the truth.

The search is told nothing of the router, the slow replica or the size of the caches, and has no server metrics.
"""

import sys

import numpy as np

from benchmarks.publish import publish, table
from replayer.core.units import format_number as number
from tests.support.agents import FLEETS, limit_rps, search


def row(name: str, seeds: int) -> list[str]:
    limits, found = (
        np.array([limit_rps(name, seed) for seed in range(9)]),
        [search(name, seed) for seed in range(seeds)],
    )
    truth, levels = float(np.median(limits)), np.array([each.level or 0 for each in found])
    covered = sum(bool(each.interval and each.interval[0] <= truth <= each.interval[1]) for each in found)
    named = ", ".join(sorted({f"`{each.diagnosis.limit}`" if each.diagnosis else "none" for each in found}))
    cells = [
        name,
        f"{number(truth)} ({number(limits.min())} to {number(limits.max())})",
        ", ".join(f"{error:+.0%}" for error in sorted(levels / truth - 1)),
        f"{covered} of {seeds}",
        f"{(levels[:, None] <= limits).mean():.0%}",
        named,
    ]
    print(cells, flush=True)
    return cells


if __name__ == "__main__":
    head = ["Fleet", "Truth, requests/s", "Errors", "Interval holds it", "Replays that pass", "Limit named"]
    publish("agent-searches", table(head, [row(name, int(sys.argv[1]) if sys.argv[1:] else 3) for name in FLEETS]))
