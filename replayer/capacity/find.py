"""`capacity`, from a scenario and a target to a saved result."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from replayer.analysis.results import CapacityResult
from replayer.capacity import conclusion, limit, stored
from replayer.capacity.budget import EFFORTS, budget_s, deadline, effort_within, sized
from replayer.capacity.conclusion import Conclusion
from replayer.capacity.live import LiveStepRunner
from replayer.capacity.loads import Loads
from replayer.capacity.measurer import StoppedError
from replayer.capacity.prediction import Prediction
from replayer.capacity.recording import Recording
from replayer.capacity.result import capacity_result
from replayer.capacity.search import CapacitySearch, Prior
from replayer.capacity.twin import EngineTwin, slowed
from replayer.capacity.twins import KnownServer
from replayer.core.records import SEARCH_FORMAT
from replayer.core.settings import Replica, Target
from replayer.core.slo import Slo
from replayer.core.units import format_duration
from replayer.results.folder import claim, is_finished, mark_finished, rejoin, saved_steps
from replayer.results.manifest import Manifest, Role, ServerFacts
from replayer.results.store import load_run
from replayer.runners.listener import Listener
from replayer.runners.manifest import describe_plan, describe_server, make_manifest, slos_or_default
from replayer.runners.session import Session, open_session
from replayer.runners.steps import Probe, saved_trials
from replayer.workload.clients import Files, read_files
from replayer.workload.compose import compose
from replayer.workload.scenario import Scenario

_MANY_REQUESTS = 200_000  # from which each step in virtual time takes many seconds


def stated_by(server: ServerFacts, *, simulated: bool) -> dict[str, Any]:
    """The twin's settings that need not be guessed."""
    settings = {"model": server.model, "max_model_len": server.context_tokens, "max_num_seqs": server.slots}
    return settings | {"async_scheduling": server.dialect == "vllm" and not simulated}


def known_of(session: Session, target: Target, stated: Mapping[str, Any] | None = None) -> KnownServer:
    server = session.server
    known = Replica(**stated_by(server, simulated=session.simulated) | dict(stated or {}))
    return KnownServer(known, target.timeout_s, server.replicas, not session.simulated, len(server.urls))


def search_manifest(
    scenario: Scenario, slos: Sequence[Slo], files: Files, loads: Loads, session: Session, *notes: str
) -> Manifest:
    manifest = make_manifest("capacity", scenario, slos, files, loads.workload, session, notes, loads.axis)
    return replace(manifest, format=SEARCH_FORMAT)


def find_capacity(
    scenario: Scenario,
    target: Target,
    folder: Path,
    listener: Listener,
    *,
    resume: bool = False,
    prior: Prior | None = None,
    deadlines: tuple[float, float] | None = None,
) -> CapacityResult:
    """A sweep gives a `prior`, and `deadlines` that count the server's start: one to aim at, and one to keep."""
    began, allowed_s, prior = time.monotonic(), budget_s(scenario.search), prior or Prior()
    files = read_files(scenario)
    plan = compose(scenario, files)
    slos, stated = slos_or_default(scenario, plan)
    with open_session(target, scenario, plan, folder, listener, max(allowed_s / 5, 5)) as session:
        loads = Loads(scenario, files, *session.limits)
        manifest = search_manifest(scenario, slos, files, loads, session, stated)
        manifest = rejoin(folder, manifest) if resume else claim(folder, manifest)
        trials = session.trials = saved_trials(folder, slos)
        for note in (describe_server(session), f"Workload: {describe_plan(loads.workload)}.", *manifest.notes):
            listener.note(note)
        if trials:
            listener.note(f"Going on from {len(trials)} saved steps.")
        if is_finished(folder):
            found = stored.load_conclusion(folder)
        elif target.virtual:
            found = _simulate(scenario, target, loads, slos, session)
        else:
            if deadlines:
                began = time.monotonic()
                allowed_s = max(min(max(deadlines[0] - began, allowed_s / 2), deadlines[1] - began), 1)
            listener.note(f"It will end within {format_duration(allowed_s)}. Ctrl-C ends it with the answer so far.")
            cold = None if deadlines else session.server.cold_start
            until = deadline(began, allowed_s, cold.ready_s or 0 if cold else 0)
            runner = LiveStepRunner(session, slos, loads, until)
            effort = effort_within(allowed_s, loads, slos, scenario.search)
            search = CapacitySearch(
                loads,
                slos,
                scenario.search,
                effort,
                known_of(session, target, prior.settings),
                runner,
                scenario.seed,
                prior,
            )
            found = measure(search, runner, folder, explain=not deadlines)
            if search.prediction and session.server.simulator_error and is_finished(folder):
                stored.save_conclusion(
                    folder, found := conclusion.on_real_gpu(found, search.prediction, session.server)
                )
    return capacity_result(manifest, slos, trials, found, finished=is_finished(folder))


def measure(search: CapacitySearch, runner: LiveStepRunner, folder: Path, *, explain: bool = True) -> Conclusion:
    """Runs the search, going on from the sound steps that `folder` has, and saves what it concludes."""
    earlier = stored.load_conclusion(folder)
    for place, facts in saved_steps(folder):
        if facts.number in earlier.replayed_rows:
            search.recordings.append(
                Recording(facts.number, facts.role, facts.level, load_run(place), search.loads.workload)
            )
    search.replayed_rows |= earlier.replayed_rows
    runner.spoiled |= earlier.spoiled
    if not search.replays:  # the probes are quick to play again, and may have been cut short
        search.recordings.clear()

    def saved(found: Conclusion) -> Conclusion:
        rows = {each.number: search.replayed_rows.get(each.number, (0, 0)) for each in search.recordings}
        server_time_s = round((earlier.server_time_s or 0) + runner.server_time_s, 3)
        found = replace(
            found, spoiled=runner.spoiled, replayed_rows=rows, outage=runner.outage, server_time_s=server_time_s
        )
        stored.save_conclusion(folder, found)
        return found

    def so_far() -> Conclusion:
        return saved(conclusion.brief(limit.of_search(search, precise=False), search.loads, search.slos))

    runner.on_progress, finished = so_far, False
    with suppress(KeyboardInterrupt, StoppedError):
        search.run()
        finished = True
    try:
        if not finished and not search.prediction:
            search.refit()
        found = limit.of_search(search, precise=finished)
        concluded = saved(conclusion.of_search(search, found, explain=explain and finished))
        if search.prediction and search.prediction.twin.replica.timing:
            replica = slowed(search.prediction.twin.replica, min(max(conclusion.slowdown(search, found), 0.5), 2))
            stored.save_replica(
                folder,
                replica,
                "Fitted by `replayer capacity`. It holds near the lengths and loads that were measured.",
            )
    except KeyboardInterrupt:
        return so_far()
    if finished:
        mark_finished(folder)
    return concluded


def _simulate(scenario: Scenario, target: Target, loads: Loads, slos: Sequence[Slo], session: Session) -> Conclusion:
    """In virtual time the server is its own twin, and every step plays the whole workload."""
    settings = scenario.search
    session.listener.note("--budget does not apply in virtual time. --effort sets how much is simulated.")
    effort = EFFORTS[settings.effort]
    # The deciding steps are saved, and those of a random workload would be large.
    effort = sized(effort._replace(large=min(effort.large, 5 * effort.small)), loads, slos, settings)
    twin = EngineTwin.of(scenario.simulator, target.timeout_s)
    small, found = Prediction(twin, loads, slos, partial(loads.sample, requests=effort.small)), Conclusion()
    with suppress(KeyboardInterrupt):
        at, large = limit.of_twin(small, effort.large, settings.rates)
        found = conclusion.brief(at, loads, slos)
        for role, level in _virtual_steps(at, large, settings.rates)[len(session.trials) :]:
            requests = effort.small if role == "curve" else effort.large
            plan = loads.sample(level, requests, whole=True).plan
            session.play_step(Probe(role, level), plan, slos, is_rate=loads.axis.is_rate)
        found = conclusion.on_real_gpu(conclusion.in_full(at, small, slos), small, session.server)
        stored.save_replica(session.folder, scenario.simulator, "The simulated replica of this search.")
        mark_finished(session.folder)
    stored.save_conclusion(session.folder, found)
    return found


def _virtual_steps(at: limit.Limit, prediction: Prediction, rates: Sequence[float]) -> list[tuple[Role, float]]:
    loads = prediction.loads
    if rates:
        return [("confirm" if rate == at.level else "search", rate) for rate in sorted(set(rates))]
    if not at.level:
        return [("search", loads.highest if at.finding == "nothing_failed" else loads.snap(loads.given / 16))]
    # These levels are the same in any search, so that a gate finds pairs.
    top = math.floor(2 * math.log2(0.85 * at.level))
    lower = sorted({loads.snap(2 ** (power / 2)) for power in (top - 3, top - 1, top)} - {at.level})
    failing = min(level for level, excesses in prediction.known.items() if level > at.level and excesses.max() > 0)
    beyond = [("curve", level) for level in {loads.snap(1.4 * at.level)} if level > failing]
    if len(loads.workload.rows) > _MANY_REQUESTS:
        lower, beyond = lower[-1:], []
    return [*(("curve", level) for level in lower), ("confirm", at.level), ("search", failing), *beyond]  # type: ignore[list-item]


def reread_capacity(folder: Path, manifest: Manifest, slos: Sequence[Slo]) -> CapacityResult:
    trials, finished = saved_trials(folder, slos), is_finished(folder)
    if manifest.format < SEARCH_FORMAT:
        return stored.format_1_result(folder, manifest, slos, trials, finished=finished)
    return capacity_result(manifest, slos, trials, stored.load_conclusion(folder), finished=finished)
