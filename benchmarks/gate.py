"""python -m benchmarks.gate [PAIRS]: how often the gate cries wolf, and how often it sleeps. Rewrites docs/gate.md.

Everything is simulated, with the steps and the budget that real servers get by default.
"""

import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np

from benchmarks.diagnosis import client
from benchmarks.publish import publish, table
from replayer.analysis.conclude import capacity_result
from replayer.analysis.gate.figures import Played
from replayer.analysis.gate.result import verdict_of
from replayer.analysis.gate.rules import GateCheck, Rules
from replayer.analysis.manifest import ServerFacts
from replayer.analysis.search import Probe
from replayer.analysis.trial import Trial
from replayer.core.settings import Replica
from replayer.core.slo import parse_slos
from replayer.core.tables import Plan, Run
from replayer.core.units import format_duration, parse_duration
from replayer.experiments.bench import Bench
from replayer.experiments.capacity import play_search
from replayer.experiments.duel import DEFAULT_BUDGET, Contest, duel
from replayer.experiments.folder import StepFacts, make_manifest
from replayer.experiments.steps import Steps
from replayer.experiments.trials import as_trial
from replayer.runners.virtual import play_virtual
from replayer.simulator.hardware import configure
from replayer.workload.validate import validate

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
    """The checks, and the seconds of load that they took."""
    random, budget_s, earlier = np.random.default_rng(seed), parse_duration(DEFAULT_BUDGET), list[Trial]()
    search = {"effort": "quick", "budget": f"{budget_s / 3}s"}
    scenario = validate({"duration": "10m", "seed": seed, "clients": CLIENTS, "search": search})
    steps = Steps(scenario, {}, None, SLOS, virtual=False)
    bench = Bench(ServerFacts(mode="virtual", model="replica", context_tokens=None), None, True, (), NotImplemented)
    manifest = make_manifest("capacity", scenario, SLOS, {}, steps.workload, bench)

    def trial(probe: Probe, run: Run) -> Trial:
        return as_trial(run, StepFacts(1, len(earlier) + 1, probe.role, probe.level, "sample", probe.case), SLOS)

    def searching(probe: Probe, plan: Plan, *_: object) -> Trial:
        earlier.append(trial(probe, noisy_run(plan, 1, random)))
        return earlier[-1]

    def contest(slowness: float) -> Contest:
        return lambda probe, plan, _: Played(trial(probe, run := noisy_run(plan, slowness, random)).step, run)

    found = capacity_result(manifest, SLOS, earlier, finished=play_search(steps, searching))
    spent_s = sum(step.timeline.length_s for step in found.steps)
    sides, checks, _ = duel(
        steps, [contest(1), contest(slowness)], [manifest] * 2, SLOS, Rules(), found, earlier, 1, budget_s - spent_s
    )
    return checks, spent_s + sum(played.step.timeline.length_s for side in sides for played in side.played)


def true_loss(requests: int = 150_000) -> float:
    """Of capacity, from long runs that share their random numbers."""
    steps = Steps(validate({"duration": "10h", "clients": CLIENTS}), {}, None, SLOS, virtual=False)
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
    publish("gate.md", "gate", table(["Candidate", "Passes", "Fails", "Inconclusive", "Median time"], rows))
