"""Play the steps that the search asks for."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from replayer.analysis.conclude import capacity_result
from replayer.analysis.manifest import Manifest
from replayer.analysis.results import CapacityResult
from replayer.analysis.trial import Trial
from replayer.core.errors import InputError
from replayer.core.settings import Target
from replayer.core.slo import Slo
from replayer.core.tables import Plan
from replayer.experiments.bench import open_bench
from replayer.experiments.folder import claim, is_finished, make_manifest, mark_finished, rejoin
from replayer.experiments.listener import Listener
from replayer.experiments.replay import describe_plan, describe_server, slos_for
from replayer.experiments.steps import Steps
from replayer.experiments.trials import Player, saved_trials, step_player
from replayer.workload.clients import read_files
from replayer.workload.compose import compose
from replayer.workload.scenario import Scenario

DEFAULT_SLOS = ("ttft:p99=800ms", "e2e:p99=12s")


def slos_or_default(scenario: Scenario, plan: Plan) -> tuple[tuple[Slo, ...], str]:
    """The SLOs, and the sentence that states them."""
    if not plan.rate_rps:
        raise InputError("The workload's requests all arrive at once, so it has no rate to vary. Use a longer one.")
    # A workload that streams nothing has no TTFT.
    slos = slos_for(scenario.slo_texts or DEFAULT_SLOS[not plan.rows["stream"].any() :], plan.rows)
    default = "" if scenario.slo_texts else " (the default; set your own with --slo)"
    return slos, f"SLO: {', '.join(map(str, slos))}{default}."


def find_capacity(
    scenario: Scenario, target: Target, folder: Path, listener: Listener, *, resume: bool = False
) -> CapacityResult:
    files = read_files(scenario)
    plan = compose(scenario, files)
    slos, stated = slos_or_default(scenario, plan)
    with open_bench(target, scenario, plan, listener) as bench:
        steps = Steps(scenario, files, bench.server.context_tokens, slos, virtual=target.virtual)
        plan = steps.workload
        manifest = make_manifest("capacity", scenario, slos, files, plan, bench, [stated, steps.describe()], steps.axis)
        manifest = rejoin(folder, manifest) if resume else claim(folder, manifest)
        trials = saved_trials(folder, slos)
        resumed = [f"Going on from {len(trials)} saved steps."] if resume else []
        unbounded = ["Virtual time has no use for --budget: --effort sets the work."] * bool(scenario.search.budget)
        forecast = unbounded if target.virtual else [steps.forecast()]
        for note in (describe_server(bench), f"Workload: {describe_plan(plan)}.", *manifest.notes, *forecast, *resumed):
            listener.note(note)

        play = step_player(bench, folder, slos, listener, trials, is_rate=manifest.axis.is_rate)
        # What was measured before a Ctrl-C between steps is still a result.
        with suppress(KeyboardInterrupt):
            if play_search(steps, play, trials, warm=bench.simulated):
                mark_finished(folder)
    return capacity_result(manifest, slos, trials, finished=is_finished(folder))


def play_search(steps: Steps, play: Player, saved: Sequence[Trial] = (), *, warm: bool = True) -> bool:
    """Whether the search got to its end. It depends only on what it is told, so `saved` steps resume it."""
    search = steps.search(warm=warm)
    # A server that was warm then need not be now.
    unused = [trial for trial in saved if trial.whole and trial.step.role != "warm-up"]
    probes = search.probes()
    with suppress(StopIteration):
        probe = next(probes)
        while True:
            if unused and (unused[0].step.role, unused[0].step.level) == (probe.role, probe.level):
                trial = unused.pop(0)
            else:
                plan, repeats = steps.plan(probe, search.trials)
                trial = play(probe, plan, repeats, steps.give_up(plan))
            if not trial.whole:
                return False
            probe = probes.send(trial)
    return True


def reread_capacity(folder: Path, manifest: Manifest, slos: Sequence[Slo]) -> CapacityResult:
    return capacity_result(manifest, slos, saved_trials(folder, slos), finished=is_finished(folder))
