"""python -m benchmarks.gate [PAIRS]: how often the gate cries wolf, and how often it sleeps.

Everything is simulated, with the steps and the budget that real servers get by default.
"""

import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.publish import publish, table
from replayer.capacity import conclusion, limit
from replayer.capacity.budget import budget_s, reserve_s
from replayer.capacity.find import search_manifest
from replayer.capacity.loads import Loads
from replayer.capacity.periods import Period
from replayer.capacity.result import capacity_result
from replayer.capacity.search import CapacitySearch
from replayer.capacity.twins import KnownServer
from replayer.core.settings import Replica, Target
from replayer.core.slo import parse_slos
from replayer.core.tables import Plan, Run
from replayer.core.units import format_duration
from replayer.gate.options import Rules
from replayer.gate.paired_runs import SEARCH_SHARE, PairedRuns, PlayPeriod, first_effort
from replayer.gate.statistics import StepRows
from replayer.gate.verdicts import GateCheck, verdict_of
from replayer.replay.stress_steps import StressSteps
from replayer.results.folder import StepFacts
from replayer.runners.listener import Listener
from replayer.runners.session import open_session
from replayer.runners.steps import as_trial
from replayer.runners.virtual import play_virtual
from replayer.simulator.hardware import configure
from replayer.workload.policy import TokenLimits
from replayer.workload.validate import validate
from tests.support.bottlenecks import client
from tests.support.simulated import SimulatedStepRunner

SPEED_NOISE = 0.015
JITTER_S = 0.002
SLOS = parse_slos(["ttft:p99=800ms", "e2e:p99=12s"])
CLIENTS = [client("chat", 300, 60, 7), client("documents", 2000, 40, 1)]
_CONFIG = configure(Replica(gpu="a100"))
_COSTS = ("overhead_s", "weights_s", "token_s", "sample_s", "pair_s", "kv_read_s")
# Every step takes this much longer, which costs 10% of the capacity: `true_loss` checks it.
SLOWER = 1.055


def noisy_run(plan: Plan, slowness: float, random: np.random.Generator) -> Run:
    """Each run has a speed of its own, and each request is late by a little."""
    factor = slowness * random.lognormal(0, SPEED_NOISE)
    roofline = replace(_CONFIG.roofline, **{name: getattr(_CONFIG.roofline, name) * factor for name in _COSTS})
    due_s = plan.column("due_s")
    late = replace(
        plan, rows=plan.rows.assign(due_s=np.maximum.accumulate(due_s + random.exponential(JITTER_S, len(due_s))))
    )
    run = play_virtual(late, replace(_CONFIG, roofline=roofline), 600)
    return replace(run, rows=run.rows.assign(due_s=due_s, sent_s=due_s, measured=plan.measured))


def gated(seed: int, slowness: float) -> tuple[list[GateCheck], float]:
    """The checks, and the seconds that they took, with the gate's own CPU time."""
    random, scenario = np.random.default_rng(seed), validate({"duration": "10m", "seed": seed, "clients": CLIENTS})
    loads, seconds, slow = Loads(scenario, {}, None), budget_s(scenario.search), [1.0]
    runner = SimulatedStepRunner(
        lambda plan, _: noisy_run(plan, slow[0], random), loads.workload, SEARCH_SHARE * seconds
    )
    effort = first_effort(seconds, loads, SLOS, scenario.search)
    search = CapacitySearch(
        loads, SLOS, scenario.search, effort, KnownServer(Replica(), 600, needs_warming=False), runner, seed
    )
    search.run()
    with open_session(Target(virtual=True), scenario, loads.workload, Path(), Listener()) as session:
        manifest = search_manifest(scenario, SLOS, {}, loads, session)
    concluded = conclusion.of_search(search, limit.of_search(search, precise=False), explain=False)
    found = capacity_result(manifest, SLOS, [], concluded, finished=True)
    runner.deadline_s = seconds - reserve_s(seconds)

    def player(slowness: float) -> PlayPeriod:
        def play(case: str, level: float, period: Period) -> StepRows:
            slow[0] = slowness
            each = runner.play("case", level, period.plan, period.limit_s)
            return StepRows(as_trial(each.run, StepFacts(1, each.number, "case", level, case), SLOS).step, each.run)

        return play

    runs = PairedRuns(search, found, 1, [player(1), player(slowness)], [manifest] * 2, Rules(), runner.left_s)
    return runs.run(), runner.spent_s


def true_loss(requests: int = 150_000) -> float:
    """Of capacity, from long runs that share their random numbers."""
    steps = StressSteps(
        validate({"duration": "10h", "clients": CLIENTS}), {}, TokenLimits(None, None), SLOS, virtual=False
    )
    rates, capacities = np.log([8.5, 10, 11.5]), []
    for slowness in 1, SLOWER:
        roofline = replace(_CONFIG.roofline, **{name: getattr(_CONFIG.roofline, name) * slowness for name in _COSTS})
        runs = (
            play_virtual(steps.sample(rate, 0, requests, 0), replace(_CONFIG, roofline=roofline), 600)
            for rate in np.exp(rates)
        )
        p99s = [np.percentile(run.rows["first_token_s"] - run.rows["due_s"], 99) for run in runs]
        capacities.append(np.exp(np.polyval(np.polyfit(np.log(p99s), rates, 2), np.log(SLOS[0].bound_s))))
    return float(1 - capacities[1] / capacities[0])


if __name__ == "__main__":
    pairs, rows = int(sys.argv[1]) if sys.argv[1:] else 200, []
    with ProcessPoolExecutor() as pool:
        loss = pool.submit(true_loss)
        for slowness in 1, SLOWER:
            found = list(pool.map(gated, range(pairs), [slowness] * pairs))
            verdicts = Counter(verdict_of(checks) for checks, _ in found)
            print(
                Counter(
                    (c.name, c.verdict) for checks, _ in found for c in checks if c.verdict in ("fail", "inconclusive")
                )
            )
            name = "The baseline itself" if slowness == 1 else f"{loss.result():.1%} less capacity"
            shares = (f"{verdicts[verdict] / pairs:.1%}" for verdict in ("pass", "fail", "inconclusive"))
            rows.append([name, *shares, format_duration(float(np.median([seconds for _, seconds in found])))])
    publish("gate", table(["Candidate", "Passes", "Fails", "Inconclusive", "Median time"], rows))
