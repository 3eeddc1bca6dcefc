"""A scaling policy played against the demand in virtual time, beside the fixed fleet."""

from collections.abc import Callable, Sequence

import numpy as np

from replayer.analysis.results import Check, Verdict
from replayer.core.errors import InputError
from replayer.core.records import Record
from replayer.core.slo import Slo
from replayer.core.tables import Floats, Plan
from replayer.core.units import format_duration, format_number
from replayer.fleet.autoscale.hpa import Hpa, prewarmed
from replayer.fleet.autoscale.policy import SYNC_S, WINDOW_S, Policy, Signal
from replayer.fleet.sizing import replicas_text, round_up
from replayer.runners.fleet.layout import Controller, Fleet, FleetLoad, ScaleTarget
from replayer.runners.fleet.simulate import Simulation, simulate
from replayer.simulator.hardware import EngineConfig

_TIMELINE_POINTS = 240
_MOST_REPLICAS = 10_000
_LONGEST_S = 92 * 86_400


class FleetOutcome(Record, frozen=True, kw_only=True):
    """How one fleet did."""

    verdict: Verdict
    checks: tuple[Check, ...]
    attainment: float | None  # the share of requests that met every bound
    replica_hours: float
    gpu_hours: float
    fewest_replicas: int
    most_replicas: int


class TimelinePoint(Record, frozen=True, kw_only=True):
    """Means, from this time until the next point's."""

    time_s: float
    demand_rps: float
    replicas: float  # paid for
    serving: float
    missed_share: float | None


class PolicyReplay(Record, frozen=True, kw_only=True):
    answer: str
    simulated: bool = True
    requests: int
    duration_s: float
    autoscaled: FleetOutcome
    fixed: FleetOutcome
    cold_starts: int
    timeline: tuple[TimelinePoint, ...]
    notes: tuple[str, ...] = ()


def replay_policy(
    policy: Policy, plan: Plan, config: EngineConfig, slos: Sequence[Slo], note: Callable[[str], None]
) -> PolicyReplay:
    """The plan must start when the policy's demand does, or pre-warming comes at the wrong times."""
    if max(policy.max_replicas, policy.fixed_replicas) > _MOST_REPLICAS:
        raise InputError(f"--autoscale replays at most {_MOST_REPLICAS:,} replicas. Size one region at a time.")
    if plan.duration_s > _LONGEST_S:
        raise InputError(
            f"--autoscale replays at most {format_duration(_LONGEST_S)}. Choose a part of the demand with --window."
        )
    gpus = policy.gpus or config.gpus
    initial = _initial_replicas(policy, plan)
    note(f"Replaying the scaling policy against {len(plan.rows):,} requests, starting with {replicas_text(initial)}.")
    simulation = simulate(plan, config, Fleet((initial,)), _controller(policy, initial))
    autoscaled, good_s, missed_s = _judged(simulation, slos, gpus)
    timeline = _timeline(simulation, good_s, missed_s)
    cold_starts = int(np.diff([size.ready for size in simulation.sizes]).clip(min=0).sum())
    duration_s = simulation.duration_s
    del simulation  # two runs' rows need not be held at once

    note(f"Replaying the same requests against a fixed fleet of {policy.fixed_replicas:,}.")
    fixed, _, _ = _judged(simulate(plan, config, Fleet((policy.fixed_replicas,))), slos, gpus)
    notes = []
    if autoscaled.verdict == "fail" and fixed.verdict != "fail":
        notes.append("To meet the SLO, raise --warm-pool or --min-replicas, or shorten the cold start.")
    if policy.replicas_needed < policy.fixed_replicas:
        notes.append(
            f"A fixed fleet of {policy.replicas_needed:,} would hold this demand's peak before growth, so any "
            "saving is partly capacity that is not needed yet."
        )
    if duration_s < 3 * (policy.cool_down_s + policy.lead_s):
        notes.append(
            f"The demand lasts {format_duration(duration_s)}, which is too short to test a policy with a "
            f"cool-down of {format_duration(policy.cool_down_s)}. Give it a day or more."
        )
    return PolicyReplay(
        answer=_answer(autoscaled, fixed, judged=bool(slos)),
        requests=len(plan.rows),
        duration_s=duration_s,
        autoscaled=autoscaled,
        fixed=fixed,
        cold_starts=cold_starts,
        timeline=timeline,
        notes=tuple(notes),
    )


def _initial_replicas(policy: Policy, plan: Plan) -> int:
    """As if the first window's load had always been there."""
    window_s = min(WINDOW_S, plan.duration_s) or WINDOW_S
    rate_rps = int((plan.column("due_s") < window_s).sum()) / window_s
    wanted = max(round_up(rate_rps / policy.watermark_rps) + policy.reserve, prewarmed(policy, 0))
    return min(max(wanted, policy.min_replicas), policy.max_replicas)


def _controller(policy: Policy, initial: int) -> Controller:
    hpa = Hpa(policy, initial)

    def decide(load: FleetLoad) -> ScaleTarget:
        totals: dict[Signal, float] = {
            "ongoing": sum(load.running) + sum(load.waiting),
            "waiting": sum(load.waiting),
            "kv_usage": sum(load.kv_usage),
            "rate": load.finished / SYNC_S,
        }
        return ScaleTarget(hpa.sync(load.time_s, totals), (policy.cold_start_s,))

    return Controller(SYNC_S, decide)


def _judged(simulation: Simulation, slos: Sequence[Slo], gpus: float) -> tuple[FleetOutcome, Floats, Floats]:
    """Also gives the due times of the requests that met every bound, and of those that did not."""
    columns, judgement = simulation.judged(slos)
    counted = columns.ok | columns.failed
    hours, sizes = simulation.replica_seconds / 3600, [size.paid for size in simulation.sizes]
    outcome = FleetOutcome(
        verdict=judgement.verdict,
        checks=tuple(judgement.checks),
        attainment=int(judgement.good.sum()) / int(counted.sum()) if counted.any() else None,
        replica_hours=hours,
        gpu_hours=hours * gpus,
        fewest_replicas=min(sizes),
        most_replicas=max(sizes),
    )
    return outcome, columns.due_s[judgement.good], columns.due_s[counted & ~judgement.good]


def _timeline(simulation: Simulation, good_s: Floats, missed_s: Floats) -> tuple[TimelinePoint, ...]:
    end_s = simulation.duration_s or 1.0
    edges_s = np.linspace(0, end_s, min(_TIMELINE_POINTS, max(1, int(end_s / SYNC_S))) + 1)
    step_s = float(edges_s[1])
    times_s, ready, paid = np.array(simulation.sizes, float).T
    times_s = np.append(times_s, end_s)

    def means(levels: Floats) -> list[float]:
        areas = np.interp(edges_s, times_s, np.append(0, np.cumsum(levels * np.diff(times_s))))
        return [round(float(area) / step_s, 3) for area in np.diff(areas)]

    dues, goods, misses = (
        np.histogram(due_s, edges_s)[0].tolist() for due_s in (simulation.run.rows["due_s"], good_s, missed_s)
    )
    return tuple(
        TimelinePoint(
            time_s=round(i * step_s, 3),
            demand_rps=round(due / step_s, 6),
            replicas=replicas,
            serving=serving,
            missed_share=round(missed / (good + missed), 6) if good + missed else None,
        )
        for i, (due, good, missed, replicas, serving) in enumerate(
            zip(dues, goods, misses, means(paid), means(ready), strict=True)
        )
    )


def _answer(autoscaled: FleetOutcome, fixed: FleetOutcome, *, judged: bool) -> str:
    def summary(fleet: FleetOutcome) -> str:
        # Rounded down, so that nearly all never reads as all.
        share = "no" if fleet.attainment is None else f"{int(fleet.attainment * 1e4 + 1e-9) / 100:g}% of"
        used = f"{format_number(fleet.gpu_hours)} GPU-hours"
        if not judged:
            return f"answers {share} requests on {used}"
        verdict = {"pass": "meets", "fail": "misses"}.get(fleet.verdict, "cannot be judged against")
        return f"{verdict} the SLO ({share} requests within it) on {used}"

    saved = round(100 * (1 - autoscaled.gpu_hours / fixed.gpu_hours)) if fixed.gpu_hours else 0
    change = f"{abs(saved)}% {'fewer' if saved > 0 else 'more'} than" if saved else "as many as"
    return (
        f"In simulation, the autoscaled fleet {summary(autoscaled)}, {change} a fixed fleet of "
        f"{fixed.most_replicas:,}, which {summary(fixed)}."
    )
