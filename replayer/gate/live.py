"""The gate of two live servers, from a scenario and their targets to a result."""

import time
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from replayer.analysis.results import Step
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
from replayer.compare.comparable import text_warnings
from replayer.core.errors import InputError, NoAnswerError
from replayer.core.records import Progress
from replayer.core.settings import Target
from replayer.core.units import format_duration
from replayer.gate.curves import USUAL_LOAD, highest_pass
from replayer.gate.options import Rules
from replayer.gate.paired_runs import SEARCH_SHARE, PairedRuns, PlayPeriod, first_effort
from replayer.gate.result import ROLES, GateResult, gate_result
from replayer.gate.statistics import StepRows
from replayer.results.folder import claim, is_finished, mark_finished
from replayer.runners.listener import Listener
from replayer.runners.manifest import describe_server, make_manifest, slos_or_default
from replayer.runners.session import open_sessions
from replayer.workload.clients import read_files
from replayer.workload.compose import compose
from replayer.workload.scenario import Scenario


def gate_servers(
    scenario: Scenario, targets: Sequence[Target], rules: Rules, folder: Path, listener: Listener
) -> GateResult:
    began, allowed_s, files = time.monotonic(), budget_s(scenario.search), read_files(scenario)
    plan = compose(scenario, files)
    slos, stated = slos_or_default(scenario, plan)
    with open_sessions(targets, scenario, plan, folder, listener, max(allowed_s / 10, 5), ROLES) as sessions:
        if sessions[0].simulated != sessions[1].simulated:
            raise InputError("One of the servers is simulated and the other is not, so they cannot be compared.")
        started_s = sum(each.started.ready_s for each in sessions if each.started)
        limits = map(least_count, sessions[0].limits, sessions[1].limits)
        loads, until = Loads(scenario, files, *limits), deadline(began, allowed_s, started_s)
        notes = (
            f"{name.capitalize()}: {describe_server(session)}" for name, session in zip(ROLES, sessions, strict=True)
        )
        for note in (*notes, *loads.workload.notes, stated):
            listener.note(note)
        listener.note(f"The gate stops as soon as it can decide, and at the latest after {format_duration(allowed_s)}.")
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
                raise _stopped(runner, ROLES[0])
            found = capacity_result(manifest, slos, runner.trials, concluded, finished=True)
            listener.note(found.answer)
            level = USUAL_LOAD * highest_pass(found) or level  # in case it found no capacity
        manifests, players = [], []
        for name, session in zip(ROLES, sessions, strict=True):
            manifests.append(
                claim(folder / name, make_manifest("stress", scenario, slos, files, loads.workload, session))
            )
            runner = LiveStepRunner(session.subfolder(name, _RoleListener(listener, name)), slos, loads, until)
            if not (found and name == "baseline"):
                try:
                    warm_up(loads, scenario.search, runner, needed=not session.simulated)
                except StoppedError:
                    raise _stopped(runner, name) from None
            players.append(_player(runner, name))
        runs = PairedRuns(search, found, level, players, manifests, rules, runner.left_s)
        checks = runs.run()
        for name in ROLES:
            mark_finished(folder / name)
    warnings = text_warnings(manifests)
    if runs.discarded:
        warnings.append(f"The load generator fell behind in {runs.discarded} of the pairs of runs, which are left out.")
    names = [session.server.command or ", ".join(session.server.urls) for session in sessions]
    return gate_result(runs.servers, names, checks, [str(slo) for slo in slos], warnings)


def _stopped(runner: LiveStepRunner, role: str) -> BaseException:
    ending = "server_lost" if runner.outage else runner.trials[-1].step.ending if runner.trials else "complete"
    if ending not in ("server_lost", "worker_lost", "disk_full"):
        return KeyboardInterrupt()
    if ending == "worker_lost":
        return NoAnswerError(f"The gate has no answer. {runner.trials[-1].step.reasons[0]}")
    return NoAnswerError(f"The gate has no answer. A run of the {role} is partial: {ENDINGS[ending]}.")


def _player(runner: LiveStepRunner, role: str) -> PlayPeriod:
    def play(case: str, level: float, period: Period) -> StepRows:
        try:
            run = runner.play("case", level, period.plan, period.limit_s, case).run
        except StoppedError:
            raise _stopped(runner, role) from None
        if run.info.ending == "server_lost" and role == ROLES[0]:
            raise _stopped(runner, role)
        return StepRows(runner.trials[-1].step, run)

    return play


class _RoleListener(Listener):
    """Labels each step as the baseline's or the candidate's."""

    def __init__(self, listener: Listener, role: str) -> None:
        self._listener, self._role = listener, role

    def progress(self, progress: Progress) -> None:
        self._listener.progress(progress)

    def step_begins(self, number: int, role: str, level: float) -> None:
        self._listener.step_begins(number, self._role, level)

    def step_ends(self, step: Step) -> None:
        self._listener.step_ends(replace(step, case=self._role))
