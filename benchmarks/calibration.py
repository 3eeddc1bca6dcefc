"""python -m benchmarks.calibration [SEARCHES [CASE...]]: how good the capacity search is.

The servers are simulated. The search is a real server's, and its own CPU time counts against its budget.
Each row is kept in .cache/calibration, and the tables have all that are there.
"""

import math
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from benchmarks.publish import publish, table
from replayer.core.units import format_duration, format_number as number
from tests.support.environments import CACHE
from tests.support.searches import ARRIVALS, CASES, LONGER, search, true_rps

_KEPT = CACHE / "calibration"


_UNMODELLED = list(CASES)[-3:]


def _summary(job: tuple[str, str, int]) -> tuple[float, ...]:
    name, arrivals, seed = job
    found, runner = search(CASES[name], arrivals, seed, cpu=True, budget="1h" if arrivals == LONGER else None)
    requests = sum(each.columns.size for each in runner.recordings)
    return (
        found.level or 0,
        *(found.interval or (0, 0)),
        found.knee[0] if found.knee else math.nan,
        requests,
        runner.spent_s,
    )


def _kinds(name: str) -> list[str]:
    return ["Poisson"] if name in _UNMODELLED else list(ARRIVALS)[: 2 if "Batching" in name else 3]


def _rows(name: str, arrivals: str) -> tuple[list[str], list[str]]:
    """For the table of errors, and that of knees."""
    capacity, low, high, knee, requests, seconds = np.loadtxt(_KEPT / f"{name}, {arrivals}.txt", ndmin=2).T
    if not (kept := _KEPT / f"{name}, {arrivals.partition(',')[0]}.truth").exists():
        kept.write_text(str(true_rps(CASES[name], arrivals, float(np.median(capacity)))))
    truth = float(kept.read_text())
    error, title = capacity / truth - 1, [f"{name}, {arrivals}", str(len(capacity))]
    shares = np.mean(error > 0.05), np.mean((low <= truth) & (truth <= high)), np.median(high - low) / truth
    spent = f"{np.median(requests):,.0f}", format_duration(float(np.median(seconds)))
    known = knee[~np.isnan(knee)]
    middle = np.percentile(known, [10, 50, 90]).tolist() if len(known) else [math.nan] * 3
    return (
        [*title, number(truth), f"{np.median(abs(error)):.1%}", *(f"{share:.0%}" for share in shares), *spent],
        [title[0], f"{len(known) / len(knee):.0%}", *map(number, [*middle, middle[2] / middle[0]])],
    )


def main(searches: int, names: list[str]) -> None:
    _KEPT.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor() as pool:
        for name, arrivals in [(each, kind) for each in names for kind in _kinds(each)]:
            found = list(pool.map(_summary, [(name, arrivals, seed) for seed in range(searches)]))
            np.savetxt(_KEPT / f"{name}, {arrivals}.txt", found)
            print(*_rows(name, arrivals), flush=True)
    rows = [_rows(name, kind) for name in CASES for kind in _kinds(name) if (_KEPT / f"{name}, {kind}.txt").exists()]
    head = ["Server and arrivals", "Searches", "Truth", "Median error", "Over 5% too high", "Interval holds it"]
    publish("calibration", table([*head, "Its width", "Requests", "Time"], [row for row, _ in rows]))
    head = ["Server and arrivals", "Found", "10th percentile", "Median", "90th", "90th over 10th"]
    publish("knee", table(head, [row for _, row in rows]))


if __name__ == "__main__":
    words = sys.argv[2:] or [""]
    main(int(sys.argv[1]) if sys.argv[1:] else 100, [name for word in words for name in CASES if word in name])
