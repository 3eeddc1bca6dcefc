"""python -m benchmarks.calibration [SEARCHES [CASE...]]: how good the capacity search is. Rewrites docs/capacity.md.

Everything is simulated, with steps as long as those that a real server gets at the default effort.
"""

import math
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np

from benchmarks.publish import publish, table
from benchmarks.queues import Runner, equal_servers, exponential_server, straight_line
from replayer.analysis.conclude import capacity_result
from replayer.analysis.manifest import ServerFacts
from replayer.analysis.results import CapacityResult
from replayer.analysis.samples import Columns
from replayer.analysis.search import Probe
from replayer.analysis.trial import Trial
from replayer.core.settings import Replica
from replayer.core.slo import parse_slo
from replayer.core.tables import Plan
from replayer.core.units import format_duration, format_number as number
from replayer.experiments.bench import Bench
from replayer.experiments.capacity import play_search
from replayer.experiments.folder import StepFacts, make_manifest
from replayer.experiments.steps import Steps
from replayer.experiments.trials import as_trial
from replayer.runners.virtual import play_virtual
from replayer.simulator.hardware import configure
from replayer.workload.compose import compose
from replayer.workload.scenario import Scenario
from replayer.workload.validate import validate

UNCAPPED = "bursty, no time cap"
_BURSTY = {"arrivals": "gamma", "cv": 2}
ARRIVALS: dict[str, dict[str, Any]] = {"Poisson": {}, "bursty": _BURSTY, UNCAPPED: _BURSTY}


@dataclass(frozen=True)
class Case:
    runner: Runner
    slo: str
    lengths: dict[str, Any] = field(default_factory=lambda: {"input_tokens": 10, "output_tokens": 10})
    truth_requests: int = 2_000_000
    poisson_rps: float | None = None  # in closed form

    def scenario(self, arrivals: str, rps: float, requests: float, seed: int, **keys: Any) -> Scenario:
        client = {"name": "a", "rate": rps, **self.lengths, **ARRIVALS[arrivals]}
        return validate({"duration": f"{requests / rps:f}s", "seed": seed, "clients": [client], **keys})


def batching(slo: str, inputs: int, outputs: int, **replica: Any) -> Case:
    config = configure(Replica(**replica))
    lengths = {
        side: {"distribution": "lognormal", "median": median, "sigma": 0.4}
        for side, median in (("input_tokens", inputs), ("output_tokens", outputs))
    }
    return Case(lambda plan, _: play_virtual(plan, config, 600), slo, lengths, 250_000)


CASES = {
    # The time in an M/M/1 queue is exponential with the rate μ - λ.
    "One exponential server": Case(exponential_server(20), "e2e:p99=1s", poisson_rps=20 - math.log(100)),
    "Eight equal servers": Case(equal_servers(8, 0.5), "ttft:p99=800ms"),
    "Batching, limited by prefill": batching("ttft:p99=800ms", 2000, 20),
    "Batching, limited by decode": batching("tpot:p99=15ms", 100, 200),
    "Batching, limited by KV cache": batching("ttft:p99=800ms", 400, 200, kv_blocks=2000),
}
LINE = Case(straight_line(0.05, 0.02), "ttft:p99=800ms")


def search(case: Case, arrivals: str, seed: int, start_rps: float | None = None, **settings: Any) -> CapacityResult:
    """From a start that differs by seed, so that each search has its own grid."""
    random, slos = np.random.default_rng(seed), [parse_slo(case.slo)]
    scenario = case.scenario(arrivals, start_rps or random.uniform(2, 8), 4000, seed, search=settings)
    steps, trials = Steps(scenario, {}, None, slos, virtual=False), list[Trial]()

    def play(probe: Probe, plan: Plan, repeats: str, _: object) -> Trial:
        facts = StepFacts(1, len(trials) + 1, probe.role, probe.level, repeats)
        trials.append(as_trial(case.runner(plan, random), facts, slos))
        return trials[-1]

    finished = play_search(steps, play)
    bench = Bench(ServerFacts(mode="virtual", model="queue", context_tokens=None), None, True, (), NotImplemented)
    manifest = make_manifest("capacity", scenario, slos, {}, steps.workload, bench)
    return capacity_result(manifest, slos, trials, finished=finished)


def _summary(job: tuple[str, str, int]) -> tuple[float, ...]:
    name, arrivals, seed = job
    budget = "1000h" if arrivals == UNCAPPED else None
    result = search(CASES.get(name, LINE), arrivals, seed, budget=budget)
    spent = sum(step.requests.planned for step in result.steps), sum(step.timeline.length_s for step in result.steps)
    return result.capacity_rps or 0, *(result.capacity_interval_rps or (0, 0)), result.knee_rps or math.nan, *spent


def _truth_rps(job: tuple[str, str, float]) -> float:
    return true_rps(CASES[job[0]], *job[1:])


def true_rps(case: Case, arrivals: str, guess_rps: float) -> float:
    """Where the percentile crosses its bound, by the secant method on runs that share their random numbers."""
    slo = parse_slo(case.slo)
    if case.poisson_rps and arrivals == "Poisson":
        return case.poisson_rps

    def excess(rate: float) -> float:
        plan = compose(case.scenario(arrivals, 1, case.truth_requests, 10**6, rate=rate), {})
        run = case.runner(plan, np.random.default_rng(10**6))
        return math.log(Columns(run, plan.measured).samples(slo.metric).quantile(1 - slo.allowed) / slo.bound_s)

    rates = [guess_rps, 1.03 * guess_rps]
    excesses = list(map(excess, rates))
    while True:
        rates.append(rates[-1] - excesses[-1] * (rates[-1] - rates[-2]) / (excesses[-1] - excesses[-2]))
        if abs(rates[-1] / rates[-2] - 1) < 0.01:
            return rates[-1]
        excesses.append(excess(rates[-1]))


def main(searches: int, names: list[str]) -> None:
    rows, knees = [], []
    with ProcessPoolExecutor() as pool:
        pairs = [pair for pair in product(names, ARRIVALS) if pair[1] != UNCAPPED or "Batching" not in pair[0]]
        found = [np.array(list(pool.map(_summary, [(*pair, seed) for seed in range(searches)]))).T for pair in pairs]
        truths = pool.map(_truth_rps, [(*pair, np.median(each[0])) for pair, each in zip(pairs, found, strict=True)])
        for pair, truth, (capacity, low, high, knee, requests, seconds) in zip(pairs, truths, found, strict=True):
            error = capacity / truth - 1
            shares = np.median(abs(error)), np.mean(error > 0.05), np.mean((low <= truth) & (truth <= high))
            spent = f"{np.median(requests):,.0f}", format_duration(float(np.median(seconds)))
            width = f"{np.median(high - low) / truth:.0%}"
            rows.append(
                [", ".join(pair), number(truth), f"{shares[0]:.1%}", *(f"{s:.0%}" for s in shares[1:]), width, *spent]
            )
            known = knee[~np.isnan(knee)]
            middle = np.percentile(known, [10, 50, 90]).tolist() if len(known) else [math.nan] * 3
            knees.append([", ".join(pair), f"{len(known) / searches:.0%}", *map(number, middle)])
        line = np.array(list(pool.map(_summary, [("line", "Poisson", seed) for seed in range(searches)])))[:, 3]
        knees.append(["A straight line", f"{np.mean(~np.isnan(line)):.0%}", "-", "-", "-"])
    head = ["Server and arrivals", "Truth", "Median error", "Over 5% too high", "Interval holds it", "Its width"]
    publish("capacity.md", "calibration", table([*head, "Requests", "Time"], rows))
    publish("capacity.md", "knee", table(["Server and arrivals", "Found", "10th percentile", "Median", "90th"], knees))


if __name__ == "__main__":
    chosen = [name for name in CASES if any(word in name for word in sys.argv[2:] or [""])]
    main(int(sys.argv[1]) if sys.argv[1:] else 100, chosen)
