"""`capacity`, from a scenario and a target to a saved result."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from replayer.analysis.results import CapacityResult
from replayer.analysis.trial import Trial
from replayer.capacity import conclusion, limit, stored
from replayer.capacity.budget import EFFORTS, budget_s, deadline, effort_within, sized
from replayer.capacity.conclusion import Conclusion
from replayer.capacity.live import LiveSession
from replayer.capacity.loads import Loads
from replayer.capacity.prediction import Prediction
from replayer.capacity.recording import Recording
from replayer.capacity.result import capacity_result
from replayer.capacity.search import CapacitySearch, KnownServer
from replayer.capacity.session import StoppedError
from replayer.capacity.twin import EngineTwin, slowed
from replayer.core.records import SEARCH_FORMAT
from replayer.core.settings import Replica, Target
from replayer.core.slo import Slo
from replayer.core.units import format_duration
from replayer.results.folder import claim, is_finished, mark_finished, rejoin, saved_steps
from replayer.results.manifest import Manifest, Role
from replayer.results.store import load_run
from replayer.runners.listener import Listener
from replayer.runners.manifest import describe_plan, describe_server, make_manifest, slos_or_default
from replayer.runners.session import Bench, open_bench
from replayer.runners.steps import Probe, saved_trials, step_player
from replayer.workload.clients import Files, read_files
from replayer.workload.compose import compose
from replayer.workload.scenario import Scenario

_MANY_REQUESTS = 200_000  # from which each step in virtual time takes many seconds


def known_of(bench: Bench, target: Target) -> KnownServer:
    server = bench.server
    known = Replica(model=server.model, max_model_len=server.context_tokens, max_num_seqs=server.slots)
    return KnownServer(known, target.timeout_s, len(server.urls) or 1, not bench.simulated)


def search_manifest(
    scenario: Scenario, slos: Sequence[Slo], files: Files, loads: Loads, bench: Bench, *notes: str
) -> Manifest:
    manifest = make_manifest("capacity", scenario, slos, files, loads.workload, bench, notes, loads.axis)
    return replace(manifest, format=SEARCH_FORMAT)


def find_capacity(
    scenario: Scenario, target: Target, folder: Path, listener: Listener, *, resume: bool = False
) -> CapacityResult:
    began, allowed_s = time.monotonic(), budget_s(scenario.search)
    files = read_files(scenario)
    plan = compose(scenario, files)
    slos, stated = slos_or_default(scenario, plan)
    with open_bench(target, scenario, plan, listener, patience_s=max(allowed_s / 5, 5)) as bench:
        loads = Loads(scenario, files, bench.server.context_tokens)
        manifest = search_manifest(scenario, slos, files, loads, bench, stated)
        manifest = rejoin(folder, manifest) if resume else claim(folder, manifest)
        trials = saved_trials(folder, slos)
        for note in (describe_server(bench), f"Workload: {describe_plan(loads.workload)}.", *manifest.notes):
            listener.note(note)
        if trials:
            listener.note(f"Going on from {len(trials)} saved steps.")
        if is_finished(folder):
            found = stored.load_conclusion(folder)
        elif target.virtual:
            found = _simulate(scenario, target, loads, slos, bench, folder, listener, trials)
        else:
            listener.note(f"It will end within {format_duration(allowed_s)}. Ctrl-C ends it with the answer so far.")
            cold = bench.server.cold_start
            until = deadline(began, allowed_s, cold.ready_s or 0 if cold else 0)
            session = LiveSession(bench, folder, slos, listener, loads, until, trials)
            effort = effort_within(allowed_s, loads, slos, scenario.search)
            search = CapacitySearch(
                loads, slos, scenario.search, effort, known_of(bench, target), session, scenario.seed
            )
            found = measure(search, session, folder)
    return capacity_result(manifest, slos, trials, found, finished=is_finished(folder))


def measure(search: CapacitySearch, session: LiveSession, folder: Path, *, explain: bool = True) -> Conclusion:
    """Runs the search, going on from the sound steps that `folder` has, and saves what it concludes."""
    earlier = stored.load_conclusion(folder)
    for place, facts in saved_steps(folder):
        if facts.number in earlier.replayed_rows:
            search.recordings.append(
                Recording(facts.number, facts.role, facts.level, load_run(place), search.loads.workload)
            )
    search.replayed_rows |= earlier.replayed_rows
    session.spoiled |= earlier.spoiled
    if not search.replays:  # the probes are quick to play again, and may have been cut short
        search.recordings.clear()

    def saved(found: Conclusion) -> Conclusion:
        rows = {each.number: search.replayed_rows.get(each.number, (0, 0)) for each in search.recordings}
        server_time_s = round((earlier.server_time_s or 0) + session.server_time_s, 3)
        found = replace(
            found, spoiled=session.spoiled, replayed_rows=rows, outage=session.outage, server_time_s=server_time_s
        )
        stored.save_conclusion(folder, found)
        return found

    def so_far() -> Conclusion:
        return saved(conclusion.brief(limit.of_search(search, precise=False), search.loads, search.slos))

    session.on_progress, finished = so_far, False
    with suppress(KeyboardInterrupt, StoppedError):
        search.run()
        finished = True
    try:
        if not finished and not search.prediction:
            search.refit()
        found = limit.of_search(search, precise=finished)
        concluded = saved(conclusion.of_search(search, found, explain=explain and finished))
        if search.prediction:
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


def _simulate(
    scenario: Scenario,
    target: Target,
    loads: Loads,
    slos: Sequence[Slo],
    bench: Bench,
    folder: Path,
    listener: Listener,
    trials: list[Trial],
) -> Conclusion:
    """In virtual time the server is its own twin, and every step plays the whole workload."""
    settings = scenario.search
    listener.note("--budget does not apply in virtual time. --effort sets how much is simulated.")
    effort = EFFORTS[settings.effort]
    # The deciding steps are saved, and those of a random workload would be large.
    effort = sized(effort._replace(large=min(effort.large, 5 * effort.small)), loads, slos, settings)
    twin = EngineTwin.of(scenario.simulator, target.timeout_s)
    small, found = Prediction(twin, loads, slos, partial(loads.sample, requests=effort.small)), Conclusion()
    play = step_player(bench, folder, slos, listener, trials, is_rate=loads.axis.is_rate)
    with suppress(KeyboardInterrupt):
        at, large = limit.of_twin(small, effort.large, settings.rates)
        found = conclusion.brief(at, loads, slos)
        for role, level in _virtual_steps(at, large, settings.rates)[len(trials) :]:
            requests = effort.small if role == "curve" else effort.large
            play(Probe(role, level), loads.sample(level, requests, whole=True).plan, None)
        found = conclusion.in_full(at, small, slos)
        stored.save_replica(folder, scenario.simulator, "The simulated replica of this search.")
        mark_finished(folder)
    stored.save_conclusion(folder, found)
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
    failing = min(level for level in prediction.known if level > at.level)
    beyond = [("curve", level) for level in {loads.snap(1.4 * at.level)} if level > failing]
    if len(loads.workload.rows) > _MANY_REQUESTS:
        lower, beyond = lower[-1:], []
    return [*(("curve", level) for level in lower), ("confirm", at.level), ("search", failing), *beyond]  # type: ignore[list-item]


def reread_capacity(folder: Path, manifest: Manifest, slos: Sequence[Slo]) -> CapacityResult:
    trials, finished = saved_trials(folder, slos), is_finished(folder)
    if manifest.format < SEARCH_FORMAT:
        return stored.format_1_result(folder, manifest, slos, trials, finished=finished)
    return capacity_result(manifest, slos, trials, stored.load_conclusion(folder), finished=finished)
