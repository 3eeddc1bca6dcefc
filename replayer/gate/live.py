"""The gate of two live servers, from a scenario and their targets to a result."""

import time
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from replayer.analysis.results import CapacityResult, Step
from replayer.analysis.summary import ENDINGS
from replayer.capacity.budget import budget_s, deadline
from replayer.capacity.find import known_of, measure, search_manifest
from replayer.capacity.live import LiveStepRunner
from replayer.capacity.loads import Loads
from replayer.capacity.measurer import StoppedError
from replayer.capacity.periods import Period
from replayer.capacity.probes import warm_up
from replayer.capacity.result import capacity_result
from replayer.capacity.search import CapacitySearch
from replayer.client.discover import least_count
from replayer.core.errors import InputError, NoAnswerError
from replayer.core.records import Progress
from replayer.core.settings import Target
from replayer.core.units import format_duration
from replayer.gate.curves import USUAL
from replayer.gate.figures import Played
from replayer.gate.paired_runs import SEARCH_SHARE, Contest, PairedRuns, first_effort
from replayer.gate.result import GateResult, gate_result
from replayer.gate.rules import Rules
from replayer.results.folder import claim, is_finished, mark_finished
from replayer.runners.listener import Listener
from replayer.runners.manifest import describe_server, make_manifest, slos_or_default
from replayer.runners.session import open_sessions
from replayer.workload.clients import read_files
from replayer.workload.compose import compose
from replayer.workload.scenario import Scenario

_NAMES = ("baseline", "candidate")


def gate_servers(
    scenario: Scenario, targets: Sequence[Target], rules: Rules, folder: Path, listener: Listener
) -> GateResult:
    began, allowed_s, files = time.monotonic(), budget_s(scenario.search), read_files(scenario)
    plan = compose(scenario, files)
    slos, stated = slos_or_default(scenario, plan)
    with open_sessions(targets, scenario, plan, folder, listener, max(allowed_s / 10, 5)) as sessions:
        if sessions[0].simulated != sessions[1].simulated:
            raise InputError("One of the servers is simulated and the other is not, so they cannot be compared.")
        limits = map(least_count, sessions[0].limits, sessions[1].limits)
        loads, until = Loads(scenario, files, *limits), deadline(began, allowed_s, 0)
        notes = (
            f"{name.capitalize()}: {describe_server(session)}" for name, session in zip(_NAMES, sessions, strict=True)
        )
        for note in (*notes, *loads.workload.notes, stated):
            listener.note(note)
        listener.note(f"It stops when it can decide, and within {format_duration(allowed_s)}.")
        search_s, place = SEARCH_SHARE * allowed_s, folder / "search"
        runner = LiveStepRunner(sessions[0].subfolder(place.name), slos, loads, min(time.monotonic() + search_s, until))
        effort = first_effort(allowed_s, loads, slos, scenario.search)
        search = CapacitySearch(
            loads, slos, scenario.search, effort, known_of(sessions[0], targets[0]), runner, scenario.seed
        )
        found, level = None, loads.given
        if not (scenario.rate or scenario.time_scale or scenario.concurrency):
            listener.note("First, a short search of the baseline finds the loads to compare at.")
            manifest = claim(place, search_manifest(scenario, slos, files, loads, sessions[0]))
            concluded = measure(search, runner, place, explain=False)
            if not is_finished(place):
                raise _stopped(runner, _NAMES[0])
            found = capacity_result(manifest, slos, runner.trials, concluded, finished=True)
            listener.note(found.answer)
            level = _level_without_a_capacity(found) or level
        manifests, contests = [], []
        for name, session in zip(_NAMES, sessions, strict=True):
            manifests.append(
                claim(folder / name, make_manifest("stress", scenario, slos, files, loads.workload, session))
            )
            runner = LiveStepRunner(session.subfolder(name, _Naming(listener, name)), slos, loads, until)
            if not (found and name == "baseline"):
                try:
                    warm_up(loads, scenario.search, runner, needed=not session.simulated)
                except StoppedError:
                    raise _stopped(runner, name) from None
            contests.append(_contest(runner, name))
        runs = PairedRuns(search, found, level, contests, manifests, rules, runner.left_s)
        checks = runs.run()
        for name in _NAMES:
            mark_finished(folder / name)
    warnings = (
        [f"{runs.spoiled} pairs of runs were left out because of the generator's own lag."] if runs.spoiled else []
    )
    names = [", ".join(session.server.urls) for session in sessions]
    return gate_result(runs.sides, names, checks, [str(slo) for slo in slos], warnings)


def _level_without_a_capacity(found: CapacityResult) -> float:
    return USUAL * max((point.level for point in found.curve if point.verdict == "pass"), default=0)


def _stopped(runner: LiveStepRunner, side: str) -> BaseException:
    ending = "server_lost" if runner.outage else runner.trials[-1].step.ending if runner.trials else "complete"
    if ending not in ("server_lost", "worker_lost", "disk_full"):
        return KeyboardInterrupt()
    why = (
        runner.trials[-1].step.reasons[0]
        if ending == "worker_lost"
        else f"A run of the {side} is partial: {ENDINGS[ending]}."
    )
    return NoAnswerError(f"The gate has no answer. {why}")


def _contest(runner: LiveStepRunner, side: str) -> Contest:
    def contest(case: str, level: float, period: Period) -> Played:
        try:
            run = runner.play("case", level, period.plan, period.limit_s, case).run
        except StoppedError:
            raise _stopped(runner, side) from None
        if run.info.ending == "server_lost" and side == _NAMES[0]:
            raise _stopped(runner, side)
        return Played(runner.trials[-1].step, run)

    return contest


class _Naming(Listener):
    """Says which side a step is of."""

    def __init__(self, listener: Listener, side: str) -> None:
        self._listener, self._side = listener, side

    def progress(self, progress: Progress) -> None:
        self._listener.progress(progress)

    def step_begins(self, number: int, role: str, level: float) -> None:
        self._listener.step_begins(number, self._side, level)

    def step_ends(self, step: Step) -> None:
        self._listener.step_ends(replace(step, case=self._side))
