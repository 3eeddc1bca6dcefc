"""Play the steps that the search asks for."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import asdict

from replayer.analysis.conclude import capacity_result
from replayer.analysis.curve import Trial
from replayer.analysis.results import CapacityResult, Manifest, Step
from replayer.analysis.search import Search
from replayer.analysis.summary import analyse
from replayer.core.errors import InputError
from replayer.core.settings import Target
from replayer.core.slo import Slo, parse_slos
from replayer.core.store import FORMAT, load_run
from replayer.core.tables import Run
from replayer.experiments.bench import Bench, Listener, open_bench
from replayer.experiments.folder import StepFacts, begin_step, claim, is_finished, mark_finished, saved_steps
from replayer.experiments.replay import describe_plan, describe_server
from replayer.experiments.steps import Steps
from replayer.workload.compose import compose, read_traces
from replayer.workload.scenario import Scenario

DEFAULT_SLOS = ("ttft:p99=800ms", "e2e:p99=12s")
_MAX_RPS = 20_000.0
_SLOWEST_START_RPS = 1.0


def find_capacity(scenario: Scenario, target: Target, folder: Path, listener: Listener) -> CapacityResult:
    traces = read_traces(scenario)
    plan = compose(scenario, traces)
    if not plan.rate_rps:
        raise InputError("The workload's requests all arrive at once, so it has no rate to vary. Use a longer one.")
    # A workload that streams nothing has no TTFT.
    slos = parse_slos(scenario.slo or DEFAULT_SLOS[not plan.rows["stream"].any() :])
    stated = f"SLO: {', '.join(map(str, slos))}{'' if scenario.slo else ' (the default; set your own with --slo)'}."
    with open_bench(target, scenario.simulator, listener) as bench:
        steps = Steps(scenario, traces, bench.server.context_tokens, slos, virtual=target.virtual)
        plan = steps.workload
        manifest = claim(
            folder, "capacity", scenario, slos, plan, bench, [*plan.notes, *bench.notes, stated, steps.describe()]
        )
        for note in (describe_server(bench), f"Workload: {describe_plan(plan)}.", *manifest.notes):
            listener.note(note)
        start_rps = scenario.rate or max(plan.rate_rps or 0, _SLOWEST_START_RPS)
        search = Search(slos, start_rps, scenario.search.max_rate or _MAX_RPS, steps.scout_below_rps)
        trials: list[Trial] = []
        # What was measured before a Ctrl-C between steps is still a result.
        with suppress(KeyboardInterrupt):
            _play_search(search, steps, bench, folder, slos, listener, trials)
    return capacity_result(manifest, slos, trials, finished=is_finished(folder))


def _play_search(
    search: Search,
    steps: Steps,
    bench: Bench,
    folder: Path,
    slos: Sequence[Slo],
    listener: Listener,
    trials: list[Trial],
) -> None:
    probes = search.probes()
    probe = next(probes)
    while True:
        plan, repeats = steps.plan(probe, trials)
        facts = StepFacts(FORMAT, len(trials) + 1, probe.role, probe.rate_rps, repeats)
        listener.step_begins(facts.number, probe.role, plan)
        if trials:
            bench.drain()
        trials.append(trial := _trial(bench.play(plan, begin_step(folder, facts), steps.give_up(plan)), facts, slos))
        listener.step_ends(trial.step)
        if trial.step.ending not in ("complete", "gave_up"):
            return
        try:
            probe = probes.send(trial)
        except StopIteration:
            mark_finished(folder)
            return


def reread_capacity(folder: Path, manifest: Manifest, slos: Sequence[Slo]) -> CapacityResult:
    trials = [_trial(load_run(place), facts, slos) for place, facts in saved_steps(folder)]
    return capacity_result(manifest, slos, trials, finished=is_finished(folder))


def _trial(run: Run, facts: StepFacts, slos: Sequence[Slo]) -> Trial:
    analysis = analyse(run, slos)
    step = Step(**asdict(analysis.summary), number=facts.number, role=facts.role, rate_rps=facts.rate_rps)
    return Trial(step, analysis.samples, facts.repeats)
