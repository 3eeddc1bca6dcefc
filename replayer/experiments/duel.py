"""Play the same plans at a baseline and a candidate, in turn, until the gate can decide."""

from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from replayer.analysis.conclude import capacity_result
from replayer.analysis.gate import figures
from replayer.analysis.gate.checks import USUAL, Checks, Side, limit_of
from replayer.analysis.gate.figures import Played
from replayer.analysis.gate.result import GateResult, gate_result, verdict_of
from replayer.analysis.gate.rules import GateCheck, Rules
from replayer.analysis.manifest import Manifest
from replayer.analysis.results import CapacityResult, Step
from replayer.analysis.search import Probe
from replayer.analysis.summary import ENDINGS
from replayer.analysis.trial import Trial
from replayer.analysis.validity import REMEDY
from replayer.client.tally import GiveUp
from replayer.core.errors import InputError, NoAnswerError
from replayer.core.records import Progress
from replayer.core.settings import Target
from replayer.core.slo import Slo
from replayer.core.store import load_run
from replayer.core.tables import PLANNED_ENDINGS, Plan
from replayer.core.units import format_duration, format_number, parse_duration
from replayer.experiments.bench import open_benches
from replayer.experiments.capacity import play_search, slos_or_default
from replayer.experiments.folder import claim, make_manifest, mark_finished, step_folder
from replayer.experiments.listener import Listener
from replayer.experiments.replay import describe_server
from replayer.experiments.steps import Steps
from replayer.experiments.stress import warmed
from replayer.experiments.trials import Player, step_player
from replayer.workload.clients import read_files
from replayer.workload.compose import compose
from replayer.workload.scenario import Scenario

Contest = Callable[[Probe, Plan, GiveUp | None], Played]

DEFAULT_BUDGET = "1h"
_FIRST_SAMPLE = 1000  # beyond those that the search played
_FEWEST_ROUNDS, _MOST_ROUNDS = 2, 200
_NAMES = ("baseline", "candidate")


def _round(search: CapacityResult | None, level: float, undecided: set[str], *, first: bool) -> dict[str, float]:
    """The loads to play, by name: only those that an open check needs."""
    if not (search and (limit := limit_of(search))):
        return {"usual": level}
    knee = min(search.levels["knee"] or limit, limit)
    loads = {"usual": USUAL * limit} if first or undecided - {"capacity", "knee"} else {}
    if first or "capacity" in undecided or ("knee" in undecided and knee > 0.8 * limit):
        loads |= {"under": 0.9 * limit, "over": 1.05 * limit}
    if (first or "knee" in undecided) and knee <= 0.8 * limit:
        loads |= {"knee": min(0.8 * knee, 0.55 * limit), "usual": USUAL * limit}
    return loads


def duel(
    steps: Steps,
    contests: Sequence[Contest],
    manifests: Sequence[Manifest],
    slos: Sequence[Slo],
    rules: Rules,
    search: CapacityResult | None,
    earlier: Sequence[Trial],
    level: float,
    budget_s: float,
) -> tuple[list[Side], list[GateCheck], list[str]]:
    """`search` and its `earlier` steps were of the baseline. With no capacity from it, only `level` is played."""
    played: tuple[list[Played], list[Played]] = [], []
    sides, strain = [Side(manifests[0], played[0], search), Side(manifests[1], played[1])], figures.strain(slos)
    checks, spent_s, spoiled, turns = list[GateCheck](), 0.0, 0, count()
    for number in range(_MOST_ROUNDS):
        undecided, began_s = {check.name for check in checks if check.verdict == "inconclusive" and check.more}, spent_s
        loads = _round(search, level, undecided, first=number < _FEWEST_ROUNDS)
        if not number and search and search.saturation_rps and search.axis.is_rate and "overload" not in rules.skipped:
            loads["overload"] = 1.5 * max(search.saturation_rps, loads.get("over", 0))
        for name, load in loads.items():
            if spent_s > budget_s and played[0]:
                break
            probe = Probe("case", steps.snap(load), _FIRST_SAMPLE + number, case=name)
            plan = steps.plan(probe, earlier)[0]
            pair = {}
            # Each goes first in turn, so that a trend in the machine favours neither.
            for side in (0, 1) if next(turns) % 2 else (1, 0):
                pair[side] = contests[side](probe, plan, steps.give_up(plan))
                spent_s += pair[side].step.timeline.length_s
                if side and pair[side].step.ending == "server_lost":
                    why = f"It stopped taking connections at a load of {format_number(probe.level)}."
                    return sides, [GateCheck(name="errors", title="Staying up", verdict="fail", detail=why)], []
                if pair[side].step.ending not in PLANNED_ENDINGS:
                    raise _stopped(pair[side].step, _NAMES[side])
            if any(each.step.verdict == "invalid" for each in pair.values()):
                spoiled += 1
                continue
            for side, each in pair.items():
                played[side].append(each)
        if any(each.step.case == "usual" for each in played[0]):
            checks = Checks(sides, slos, rules, strain).all()
        curable = not checks or any(check.verdict == "inconclusive" and check.more for check in checks)
        decided = number + 1 >= _FEWEST_ROUNDS and (verdict_of(checks) == "fail" or not curable)
        if decided or 2 * spent_s - began_s > budget_s:
            break
    if not checks:
        raise NoAnswerError(f"The generator's own lag spoiled every run. {REMEDY}.")
    return sides, checks, [f"{spoiled} pairs of runs were left out because of the generator's own lag."] * bool(spoiled)


def run_duel(
    scenario: Scenario, targets: Sequence[Target], rules: Rules, folder: Path, listener: Listener
) -> GateResult:
    files, budget = read_files(scenario), scenario.search.budget or DEFAULT_BUDGET
    plan, budget_s = compose(scenario, files), parse_duration(budget, "--budget")
    slos, stated = slos_or_default(scenario, plan)
    # A third of the time at most goes to finding where to look.
    scenario = replace(scenario, search=replace(scenario.search, effort="quick", budget=f"{budget_s / 3:f}s"))
    with open_benches(targets, scenario, plan, listener) as benches:
        if benches[0].simulated != benches[1].simulated:
            raise InputError("One of the servers is simulated and the other is not, so they cannot be compared.")
        context_tokens = min((b.server.context_tokens for b in benches if b.server.context_tokens), default=None)
        steps, warm = Steps(scenario, files, context_tokens, slos, virtual=False), benches[0].simulated
        level = scenario.concurrency or steps.workload.rate_rps or 1.0
        notes = (f"{name.capitalize()}: {describe_server(bench)}" for name, bench in zip(_NAMES, benches, strict=True))
        for note in (
            *notes,
            *steps.workload.notes,
            stated,
            f"It stops when it can decide, or after about {format_duration(budget_s)}.",
        ):
            listener.note(note)
        search, earlier = None, list[Trial]()
        if not (scenario.rate or scenario.time_scale or scenario.concurrency):
            place = folder / "search"
            manifest = claim(
                place, make_manifest("capacity", scenario, slos, files, steps.workload, benches[0], axis=steps.axis)
            )
            listener.note("First, a quick search of the baseline finds the loads to compare at.")
            if not play_search(
                steps, step_player(benches[0], place, slos, listener, earlier, is_rate=steps.axis.is_rate), warm=warm
            ):
                raise _stopped(earlier[-1].step, _NAMES[0])
            mark_finished(place)
            search = capacity_result(manifest, slos, earlier, finished=True)
            listener.note(search.answer)
            passed = [point.level for point in search.curve if point.verdict == "pass"]
            level = USUAL * max(passed) if passed else steps.search().start
        manifests, contests = [], []
        for name, bench in zip(_NAMES, benches, strict=True):
            manifests.append(
                claim(folder / name, make_manifest("stress", scenario, slos, files, steps.workload, bench))
            )
            trials: list[Trial] = []
            play = step_player(bench, folder / name, slos, _Naming(listener, name), trials)
            if not (search and name == "baseline") and not warmed(
                steps, steps.snap(USUAL * (limit_of(search) or level)), play, warm=warm
            ):
                raise _stopped(trials[-1].step, name)
            contests.append(_contest(play, folder / name))
        left_s = budget_s - sum(trial.step.timeline.length_s for trial in earlier)
        sides, checks, warnings = duel(steps, contests, manifests, slos, rules, search, earlier, level, left_s)
        for name in _NAMES:
            mark_finished(folder / name)
    names = [", ".join(bench.server.urls) for bench in benches]
    return gate_result(sides, names, checks, [str(slo) for slo in slos], warnings)


def _stopped(step: Step, side: str) -> BaseException:
    """For a step that ended early."""
    if step.ending == "interrupted":
        return KeyboardInterrupt()
    why = (
        step.reasons[0] if step.ending == "worker_lost" else f"A run of the {side} is partial: {ENDINGS[step.ending]}."
    )
    return NoAnswerError(f"The gate has no answer. {why}")


def _contest(play: Player, folder: Path) -> Contest:
    def contest(probe: Probe, plan: Plan, give_up: GiveUp | None) -> Played:
        step = play(probe, plan, "sample", give_up).step
        return Played(step, load_run(step_folder(folder, step.number)))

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
