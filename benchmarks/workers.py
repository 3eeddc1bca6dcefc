"""python -m benchmarks.workers: what workers and their driver cost.

Needs Linux, a C compiler, the [ray] extra, two idle cores and about twenty minutes.
"""

import math
import os
from statistics import median

from benchmarks import tools
from benchmarks.client import measure
from benchmarks.publish import publish, table
from benchmarks.referee import Load, Score
from replayer.core.units import format_number as number
from replayer.runners.shards import TOKENS_PER_S

_SHORT, _LONG = Load(300, 1), Load(300, 20)
_ROUNDS = 9
_WAYS = {
    "One process": [],
    "`--workers 2`": ["--workers", "2"],
    "`--workers 2 --ray local`": ["--workers", "2", "--ray", "local"],
}
_REPLICAS, _REPLICA_RPS, _FLEET_S = 1000, 20, 600

Pairs = list[tuple[Score, Score]]


def during_us(pairs: Pairs, *, driver_only: bool) -> list[float]:
    """CPU for each request, while the load is on."""
    return [(long.own_loaded_cpu_s if driver_only else long.loaded_cpu_s) * 1e6 / _LONG.requests for _, long in pairs]


def around_us(pairs: Pairs) -> float:
    """The command's own, before and after. The long run less the short one leaves out start-up."""
    more_s = median(long.own_other_cpu_s - short.own_other_cpu_s for short, long in pairs)
    return more_s * 1e6 / (_LONG.requests - _SHORT.requests)


def tokens_us(pairs: Pairs) -> list[float]:
    return [(us + around_us(pairs)) / _LONG.output_tokens for us in during_us(pairs, driver_only=False)]


def costs(pairs: dict[str, Pairs]) -> str:
    alone_us, rows = tokens_us(pairs["One process"]), []
    for way, its in pairs.items():
        ratios = sorted(us / alone for us, alone in zip(tokens_us(its), alone_us, strict=True))
        ratio = f"{median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})" if _WAYS[way] else "1"
        exactness = (median(getattr(long, name) for _, long in its) for name in ("late_p99_ms", "ttft_error_ms"))
        rows.append([way, ratio, *map(number, exactness)])
    head = ["", "CPU ratio (range)", "p99 lateness, ms", "p99 TTFT error, ms"]
    return table(head, rows)


def driver_us(pairs: Pairs) -> tuple[float, float]:
    """For each request: while the load is on, and before and after."""
    return median(during_us(pairs, driver_only=True)), around_us(pairs)


def driver(pairs: dict[str, Pairs]) -> str:
    rows = [[way, *map(number, driver_us(its))] for way, its in pairs.items() if _WAYS[way]]
    return table(["Driver's CPU, µs a request", "During the load", "To plan, save and judge"], rows)


def fleet(pairs: Pairs) -> str:
    rate_rps, (live_us, other_us) = _REPLICAS * _REPLICA_RPS, driver_us(pairs)
    tokens_per_s, requests = rate_rps * _LONG.output_tokens, rate_rps * _FLEET_S
    token_us = median(tokens_us(pairs))
    rows = [
        ["Load", f"{rate_rps:,} requests/s, {tokens_per_s:,} tokens/s"],
        ["Cores kept busy", number(tokens_per_s * token_us / 1e6)],
        [f"Workers, at {TOKENS_PER_S:,} tokens/s each", f"{math.ceil(tokens_per_s / TOKENS_PER_S):,}"],
        ["The driver's cores during the load", number(rate_rps * live_us / 1e6)],
        [f"Its time to plan, save and judge {requests:,} requests", f"{number(requests * other_us / 60e6)} min"],
    ]
    return table(["On paper", ""], rows)


if __name__ == "__main__":
    os.environ["REPLAYER_NO_CHARTS"] = "1"  # a fixed cost, which would only add its noise
    measured: dict[str, Pairs] = {way: [] for way in _WAYS}
    for _ in range(_ROUNDS):
        for name, flags in _WAYS.items():
            measured[name].append((measure(tools.ours(*flags), _SHORT), measure(tools.ours(*flags), _LONG)))
            if not all(run.complete for run in measured[name][-1]):
                raise SystemExit(f"{name}: the metronome did not get the whole load")
    publish("costs", costs(measured))
    publish("driver", driver(measured))
    publish("large_fleet", fleet(measured["`--workers 2 --ray local`"]))
