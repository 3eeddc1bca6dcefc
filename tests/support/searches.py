"""Capacity searches of simulated servers, and those servers' true capacities."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from replayer.analysis.samples import Columns
from replayer.capacity.conclusion import Conclusion
from replayer.capacity.split_twin import joined
from replayer.core.settings import Replica
from replayer.core.slo import parse_slo
from replayer.core.tables import Plan, Run
from replayer.runners.shards import shards
from replayer.runners.virtual import play_virtual
from replayer.simulator.hardware import configure
from replayer.workload.compose import compose
from replayer.workload.scenario import Scenario
from replayer.workload.validate import validate
from tests.support.queues import Runner, equal_servers, exponential_server, shared_processor
from tests.support.simulated import SimulatedStepRunner, simulated_search

LONGER = "bursty, budget of an hour"
_BURSTY = {"arrivals": "gamma", "cv": 2}
ARRIVALS: dict[str, dict[str, Any]] = {"Poisson": {}, "bursty": _BURSTY, LONGER: _BURSTY}


def _lengths(inputs: int, outputs: int) -> dict[str, Any]:
    medians = {"input_tokens": inputs, "output_tokens": outputs}
    return {side: {"distribution": "lognormal", "median": median, "sigma": 0.4} for side, median in medians.items()}


@dataclass(frozen=True)
class Case:
    runner: Runner
    slo: str
    lengths: dict[str, Any] = field(default_factory=lambda: {"input_tokens": 10, "output_tokens": 10})
    truth_requests: int = 2_000_000
    poisson_rps: float | None = None  # in closed form
    at_first: Runner | None = None  # what the server is for the first four minutes
    speed_noise: float = 0  # from step to step

    def scenario(self, arrivals: str, rps: float, requests: float, seed: int, **keys: Any) -> Scenario:
        client = {"name": "a", "rate": rps, **self.lengths, **ARRIVALS[arrivals]}
        return validate({"duration": f"{requests / rps:f}s", "seed": seed, "clients": [client], **keys})


def slowed(runner: Runner, factor: float) -> Runner:
    """A slower server is the same server with a faster clock outside it."""

    def play(plan: Plan, random: np.random.Generator) -> Run:
        run = runner(replace(plan, rows=plan.rows.assign(due_s=plan.rows["due_s"] / factor)), random)
        times = {name: run.rows[name] * factor for name in ("sent_s", "first_token_s", "end_s", "max_gap_s")}
        rows = run.rows.assign(**times, due_s=plan.column("due_s"), measured=plan.measured)
        return replace(run, rows=rows, metrics=None)

    return play


def engine(**replica: Any) -> Runner:
    config = configure(Replica(**replica))
    return lambda plan, _: play_virtual(plan, config, 600)


def router(*replicas: Runner) -> Runner:
    """Round-robin, with no metrics."""

    def play(plan: Plan, random: np.random.Generator) -> Run:
        parts = shards(plan, len(replicas))
        own = (replace(part, rows=part.rows.drop(columns="request_id")) for part in parts)
        runs = [runner(part, random) for runner, part in zip(replicas, own, strict=False)]
        return joined(plan, [part.column("request_id") for part in parts], runs)

    return play


_TTFT, _A100 = "ttft:p99=800ms", engine(gpu="a100")
CASES = {
    # The time in an M/M/1 queue is exponential with the rate μ - λ.
    "One exponential server": Case(exponential_server(20), "e2e:p99=1s", poisson_rps=20 - math.log(100)),
    "Eight equal servers": Case(equal_servers(8, 0.5), _TTFT),
    "Batching, limited by prefill": Case(engine(), _TTFT, _lengths(2000, 20), 1_000_000),
    "Batching, limited by decode": Case(engine(), "tpot:p99=15ms", _lengths(100, 200), 1_000_000),
    "Batching, limited by KV cache": Case(engine(kv_blocks=2000), _TTFT, _lengths(400, 200), 1_000_000),
    "Router, three replicas, one 30% slower": Case(
        router(_A100, _A100, slowed(_A100, 1.3)), _TTFT, _lengths(1000, 60), 500_000
    ),
    "Shared processor, speed varying by 3%": Case(
        shared_processor(0.05), "e2e:p99=1.5s", _lengths(100, 10), speed_noise=0.03
    ),
    "Batching, 10% slower after four minutes": Case(
        slowed(_A100, 1.1), _TTFT, _lengths(1000, 60), 500_000, at_first=_A100
    ),
}


def search(
    case: Case, arrivals: str, seed: int, start_rps: float | None = None, *, cpu: bool = False, **settings: Any
) -> tuple[Conclusion, SimulatedStepRunner]:
    """From a start that differs by seed."""
    random = np.random.default_rng(seed)
    scenario = case.scenario(arrivals, start_rps or random.uniform(2, 8), 4000, seed, search=settings, slo=[case.slo])

    def server(plan: Plan, spent_s: float) -> Run:
        runner = case.at_first if case.at_first and spent_s < 240 else case.runner
        return (slowed(runner, random.lognormal(0, case.speed_noise)) if case.speed_noise else runner)(plan, random)

    return simulated_search(scenario, server, cpu=cpu)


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
