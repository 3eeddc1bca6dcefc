"""A sweep of configurations on servers that it starts, one at a time, within one budget."""

import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from replayer.analysis.results import CapacityResult
from replayer.capacity.budget import EFFORTS, budget_s, effort_within
from replayer.capacity.conclusion import POOR_FIT
from replayer.capacity.find import find_capacity
from replayer.capacity.loads import Loads
from replayer.capacity.stored import centred, load_replica
from replayer.compare.comparable import SAME_SHARE, adjusted_share
from replayer.compare.configurations import Configuration
from replayer.compare.entry import Entry
from replayer.compare.progress import Ticking, open_progress, places
from replayer.compare.ranking import rank
from replayer.compare.result import CompareResult, RankedCandidate
from replayer.compare.sweep import Measured, Sweep, Turn
from replayer.compare.twin_limits import TwinLimits
from replayer.core.errors import InputError, NoAnswerError
from replayer.core.server_command import PORT, filled, shown
from replayer.core.settings import Target
from replayer.core.units import format_duration, format_number, four_digits
from replayer.replay.reread import open_search
from replayer.report.files import save_result
from replayer.results.folder import has_manifest, is_finished
from replayer.runners.listener import Listener
from replayer.runners.manifest import slos_or_default
from replayer.runners.start import SERVER_LOG, ServerFailedError
from replayer.workload.clients import read_files
from replayer.workload.compose import compose
from replayer.workload.fingerprint import fingerprint
from replayer.workload.scenario import Scenario

_BUDGETS = {"quick": 900.0, "standard": 1800.0, "thorough": 3 * 3600.0}


class Tuning:
    def __init__(
        self,
        scenario: Scenario,
        target: Target,
        configurations: Sequence[Configuration],
        folder: Path,
        listener: Listener,
        *,
        resume: bool,
    ) -> None:
        began, search = time.monotonic(), scenario.search
        self._scenario, self._target, self._folder, self._listener = scenario, target, folder, listener
        self._files = read_files(scenario)
        plan = compose(scenario, self._files)
        self._slos = slos_or_default(scenario, plan)[0]
        identity = (*(shown(each.words) for each in configurations), fingerprint(plan), *map(str, self._slos))
        self._progress = open_progress(folder, identity, resume=resume)
        self._began = began - self._progress.spent_s
        self._places = places(folder, (each.name for each in configurations))
        self._results, self._failures = dict[Configuration, CapacityResult](), dict[Configuration, Exception]()
        seconds = budget_s(search) if search.budget else _BUDGETS[search.effort]
        self._sweep = Sweep(configurations, seconds, lambda replica, guess: self._limits.limit(replica, guess))
        for each in configurations:
            if is_finished(place := self._places[each.name]):
                self._record(each, open_search(place))

    @cached_property
    def _limits(self) -> TwinLimits:
        """For the workload as it fits the longest context so far."""
        server = min((each.manifest for each in self._results.values()), key=adjusted_share).server
        loads = Loads(self._scenario, self._files, server.context_tokens, server.max_input_tokens)
        requests = effort_within(self._sweep.budget_s / 12, loads, self._slos, self._scenario.search).small
        return TwinLimits(loads, self._slos, requests, self._target.timeout_s)

    def _left_s(self) -> float:
        """Less what the last predictions and the page will take."""
        self._progress.spent_s = round(time.monotonic() - self._began, 3)
        self._progress.save(self._folder)
        return 0.98 * self._sweep.budget_s - min(0.05 * self._sweep.budget_s, 5) - self._progress.spent_s

    def run(self, currency: str) -> CompareResult:
        sweep, partial = self._sweep, False
        self._listener.note(
            f"Comparing {len(sweep.configurations)} configurations within {format_duration(sweep.budget_s)}"
            + (f", of which {format_duration(self._progress.spent_s)} are spent" if self._results else "")
            + ". Ctrl-C ends it with the answer so far."
        )
        try:
            while turn := sweep.next_turn(self._left_s):
                self._measure(turn)
        except KeyboardInterrupt:
            partial = True
            if not self._results:
                raise
        finally:
            self._left_s()
        if not self._results:
            each, error = next(iter(self._failures.items()), (None, "--budget is too short to start a server."))
            raise NoAnswerError(f"No configuration could be measured. {f'{each.name}: ' if each else ''}{error}")
        return self._ranking(currency, partial=partial)

    def _measure(self, turn: Turn) -> None:
        each, sweep, scenario = turn.configuration, self._sweep, self._scenario
        place, began, left_s = self._places[each.name], time.monotonic(), self._left_s()
        seconds = min(turn.seconds, sweep.start_s + EFFORTS[scenario.search.effort].budget_s)
        expected = f", predicted at {format_number(turn.predicted.level)}" if turn.predicted else ""
        self._listener.note(f"Configuration {each.name}{expected}:")
        if turn.predicted:
            self._progress.predicted[each.name] = turn.predicted.level, turn.predicted.error
        # One that hangs must not take the others' time.
        wait_s = self._target.wait_s or (max(5 * sweep.start_s, 120) if sweep.start_s else left_s / 2)
        labels = self._target.labels | {"name": each.name}
        try:
            result = find_capacity(
                replace(scenario, search=replace(scenario.search, budget=f"{seconds:.3f}s")),
                replace(self._target, start=each.words, wait_s=min(wait_s, left_s), labels=labels),
                place,
                Ticking(self._listener, self._left_s),
                resume=has_manifest(place),
                prior=turn.prior,
                deadlines=(began + seconds, began + left_s),
            )
        except (InputError, NoAnswerError) as error:
            self._fail(each, error)
            return
        save_result(result, place, self._listener)
        if result.steps and result.steps[-1].ending in ("worker_lost", "disk_full"):
            raise NoAnswerError(f"{each.name}: {result.warnings[0]} Add --resume to go on.")
        if result.outage:
            self._fail(
                each, ServerFailedError("The server crashed or stopped answering under load.", place / SERVER_LOG)
            )
        elif result.partial:
            raise KeyboardInterrupt
        else:
            self._listener.note(result.answer)
            self._record(each, result)

    def _fail(self, configuration: Configuration, error: Exception) -> None:
        self._listener.note(f"{configuration.name} is not ranked. {error}")
        self._failures[configuration] = error
        self._sweep.failed.add(configuration)

    def _record(self, configuration: Configuration, result: CapacityResult) -> None:
        self._results[configuration], sweep = centred(result, self._places[configuration.name]), self._sweep
        if cold := result.manifest.server.cold_start:
            sweep.start_s = cold.ready_s or 0
        sweep.record(configuration, self._measured(configuration), self._progress.predicted.get(configuration.name))
        for each in self._shortened():  # their capacity is of an easier load
            sweep.measured[each] = Measured(0, (0, 0))

    def _measured(self, configuration: Configuration) -> Measured:
        result = self._results[configuration]
        evidence, found = result.evidence, Measured(result.levels["capacity"] or 0, result.capacity_interval or (0, 0))
        misfit = evidence.e2e_error if evidence and evidence.twin == "engine" else None
        is_one_engine = result.manifest.server.replicas == 1 and not any(step.kinds for step in result.steps)
        # llama-server divides its context among its slots, so fewer may take requests that these could not.
        is_cut = result.manifest.server.slots and adjusted_share(result.manifest) > SAME_SHARE
        if misfit is None or misfit > POOR_FIT or is_cut or not is_one_engine:
            return found
        return found._replace(twin=load_replica(self._places[configuration.name]), misfit=misfit)

    def _shortened(self) -> dict[Configuration, float]:
        """Those whose context cannot hold requests that another's can, each with the share of such requests."""
        shares = {each: adjusted_share(result.manifest) for each, result in self._results.items()}
        return {each: share for each, share in shares.items() if share > min(shares.values()) + SAME_SHARE}

    def _ranking(self, currency: str, *, partial: bool) -> CompareResult:
        sweep, shortened, entries = self._sweep, self._shortened(), []
        for each, result in self._results.items():
            share = shortened.get(each)
            why = f"Its context is too short for {share:.1%} of the requests." if share else None
            entries.append(Entry(each.name, result, why))
        others, open_names = [], []
        for each in sweep.untried:
            if predicted := sweep.predict(each):
                curve = self._limits.curve(sweep.twin_of(each, predicted.reference), predicted.level)
                others.append((each.name, predicted._replace(curve=curve)))
            if sweep.could_win(predicted):
                open_names.append(each.name)
        ranking = rank(entries, currency, predicted=sorted(others, key=lambda pair: -pair[1].level))
        listed = {each.name for each in ranking.candidates}
        rows = [*ranking.candidates, *(self._unmeasured(c) for c in sweep.configurations if c.name not in listed)]
        commands = {each.name: shown(filled(each.words, {PORT: 8000})) for each in sweep.configurations}
        before = {name: four_digits(level) for name, (level, _) in self._progress.predicted.items()}
        rows = [
            replace(row, command=commands[row.name], predicted_before=before.get(row.name) if row.rank else None)
            for row in rows
        ]
        warnings = ["This comparison was interrupted. Add --resume to go on."] if partial else []
        if open_names and not partial:
            warnings.append(
                f"The budget ended before {', '.join(open_names)} could be measured, which might be better. "
                "To go on, add --resume and a larger --budget."
            )
        if (share := min(adjusted_share(each.manifest) for each in self._results.values())) > SAME_SHARE:
            warnings.append(f"{share:.1%} of the requests were too long for every configuration that was measured.")
        warnings += [f"{row.name} is not ranked. {row.remark}" for row in rows if row.source == "failed"]
        return replace(
            ranking,
            candidates=rows,
            command=rows[0].command if rows[0].rank else None,
            partial=partial,
            server_time_s=self._progress.spent_s,
            warnings=warnings + ranking.warnings,
        )

    def _unmeasured(self, configuration: Configuration) -> RankedCandidate:
        simulated = any(each.simulated for each in self._results.values())
        row = RankedCandidate(name=configuration.name, simulated=simulated, labels={}, source="failed")
        if isinstance(error := self._failures.get(configuration), ServerFailedError):
            return replace(row, remark=error.cause, log=error.last_lines)
        if error:
            return replace(row, remark=str(error))
        return replace(row, source="untried", remark="It was not measured, and no twin predicts it.")
