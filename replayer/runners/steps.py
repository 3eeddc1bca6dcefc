"""Play, save and read back the steps of an experiment that has several."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import asdict

from replayer.analysis.results import Step
from replayer.analysis.summary import analyse
from replayer.analysis.trial import Trial
from replayer.client.tally import GiveUp
from replayer.core.records import FORMAT
from replayer.core.slo import Slo
from replayer.core.tables import Plan, Run
from replayer.results.folder import StepFacts, begin_step, find_result, next_step_number, saved_steps
from replayer.results.manifest import Role
from replayer.results.store import load_run
from replayer.runners.listener import Listener
from replayer.runners.session import Bench

_DRAIN_S = 120.0


@dataclass(frozen=True)
class Probe:
    role: Role
    level: float
    sample: int = 0  # which of the workload's samples it plays
    case: str | None = None


Player = Callable[[Probe, Plan, GiveUp | None], Trial]


def step_player(
    bench: Bench,
    folder: Path,
    slos: Sequence[Slo],
    listener: Listener,
    trials: list[Trial],
    *,
    is_rate: bool = True,
    drain: bool = True,
) -> Player:
    """Each step that it plays is added to `trials`."""

    def play(probe: Probe, plan: Plan, give_up: GiveUp | None) -> Trial:
        facts = StepFacts(FORMAT, next_step_number(folder), probe.role, probe.level, probe.case)
        listener.step_begins(facts.number, probe.case or probe.role, probe.level)
        if trials and drain:
            bench.drain(_DRAIN_S)
        trials.append(as_trial(bench.play(plan, begin_step(folder, facts), give_up), facts, slos, is_rate=is_rate))
        listener.step_ends(trials[-1].step)
        return trials[-1]

    return play


def saved_trials(folder: Path, slos: Sequence[Slo]) -> list[Trial]:
    is_rate = find_result(folder)[1].axis.is_rate
    return [as_trial(load_run(place), facts, slos, is_rate=is_rate) for place, facts in saved_steps(folder)]


def as_trial(run: Run, facts: StepFacts, slos: Sequence[Slo], *, is_rate: bool = True) -> Trial:
    analysis = analyse(run, slos)
    # Later turns of a session wait for answers, so they come more slowly than planned.
    as_planned = is_rate and facts.level and not facts.case and "think_s" not in run.rows
    rate_rps = facts.level if as_planned else analysis.summary.offered_rps or 0.0
    place = {name: getattr(facts, name) for name in ("number", "role", "level", "case")}
    return Trial(Step(**asdict(analysis.summary), **place, rate_rps=rate_rps), analysis.samples)
