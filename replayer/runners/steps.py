"""The steps of an experiment that has several: what each was for, and its analysis."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import asdict

from replayer.analysis.results import Step
from replayer.analysis.summary import analyse
from replayer.analysis.trial import Trial
from replayer.core.slo import Slo
from replayer.core.tables import Run
from replayer.results.folder import StepFacts, find_result, saved_steps
from replayer.results.manifest import Role
from replayer.results.store import load_run


@dataclass(frozen=True)
class Probe:
    role: Role
    level: float
    sample: int = 0  # which of the workload's samples it plays
    case: str | None = None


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
