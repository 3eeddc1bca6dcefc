"""Try to prove a fleet's size wrong, by replaying the whole demand against simulated replicas."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from replayer.core.errors import InputError
from replayer.core.records import Record
from replayer.core.slo import Slo
from replayer.core.tables import Plan
from replayer.core.units import parse_duration
from replayer.fleet.designs import MOST_REPLAYED, Design, Kind, VerifySettings, designs
from replayer.fleet.layout import Loss
from replayer.fleet.replays import Replay, densest_s, replay, smallest, split
from replayer.simulator.hardware import EngineConfig

_PEAK_S = 60
_E2E_MARGIN = 1.25


class LostReplica(Record, frozen=True, kw_only=True):
    at_s: float
    retried: bool
    replaced_after_s: float | None
    replicas: int | None  # the fewest that meet the SLO in spite of it
    tried: list[Replay]  # the first is the verified fleet


class Alternative(Record, frozen=True, kw_only=True):
    name: str
    kind: Kind
    replicas: int | None
    pool_names: list[str]
    replay: Replay  # with `replicas`; if none is enough, with as many as the shared fleet needs
    short: Replay | None  # with one replica fewer than the shared fleet needs, where limits have work to do


class Verification(Record, frozen=True, kw_only=True):
    answer: str
    replicas: int | None  # the fewest that meet the SLO on the whole demand
    formula_replicas: int
    simulated: bool = True
    router: str
    slo: list[str]
    requests: int
    peak_s: tuple[float, float]
    tried: list[Replay]
    lost_replica: LostReplica | None
    alternatives: list[Alternative]  # if there are any, the shared fleet is the first
    replays: int
    notes: list[str]


def verify(
    plan: Plan,
    config: EngineConfig,
    slos: Sequence[Slo],
    formula_replicas: int,
    settings: VerifySettings,
    note: Callable[[str], None],
) -> Verification:
    if not slos:
        raise InputError("--verify needs an SLO to judge each fleet by. Add one, such as --slo ttft:p99=800ms.")
    if plan.concurrency:
        raise InputError("--verify needs arrival times, and this demand is a closed loop. Give a trace, or a rate.")
    if formula_replicas > MOST_REPLAYED:
        raise InputError(
            f"--verify simulates up to {MOST_REPLAYED:,} replicas, and the formula asks for {formula_replicas:,}. "
            "Verify one region or cell of the fleet."
        )
    (base, *others), notes = designs(plan, config, settings)
    replaced_s = None if settings.replace_after is None else parse_duration(settings.replace_after, "--replace-after")
    most = settings.search_limit or min(max(8 * formula_replicas, 64), MOST_REPLAYED)
    search = _Search(plan, config, slos, most, note)
    found = search.fewest(base, formula_replicas)
    lost, alternatives = None, []
    tried = search.tried(base)
    if found and not settings.no_lost_replica:
        # The most arrivals need not be the hardest: a short burst or long prompts may hurt more.
        hardest_s = next((each.worst_s for each in tried if each.replicas == found.replicas - 1), None)
        starts_s = [_rise_s(plan, start_s) for start_s in (hardest_s, search.peak_s[0]) if start_s is not None]
        loss = Loss(min(starts_s) if replaced_s is None else starts_s[0], settings.lost_requests == "retry", replaced_s)
        design = replace(base, name=f"{base.name}, one lost", fleet=replace(base.fleet, loss=loss))
        enough = search.fewest(design, found.replicas, least=found.replicas)
        lost = LostReplica(
            at_s=round(loss.at_s, 3),
            retried=loss.retried,
            replaced_after_s=replaced_s,
            replicas=enough.replicas if enough else None,
            tried=search.tried(design),
        )
    if others and all(each.verdict != "inconclusive" for each in tried):
        usual = found or min(tried, key=lambda each: abs(each.replicas - formula_replicas))
        others = [_guarded(design, slos, usual, notes) for design in others]
        limits = found is not None and any(design.kind == "admission" for design in others)
        alternatives = [
            search.alternative(design, usual, short=limits and (design is base or design.kind == "admission"))
            for design in (base, *others)
        ]
    return Verification(
        answer=_answer(found, formula_replicas, tried, lost),
        replicas=found.replicas if found else None,
        formula_replicas=formula_replicas,
        router=base.fleet.router,
        slo=[str(slo) for slo in slos],
        requests=int(plan.measured.sum()),
        peak_s=(round(search.peak_s[0], 3), round(search.peak_s[1], 3)),
        tried=tried,
        lost_replica=lost,
        alternatives=alternatives,
        replays=len(search.replays),
        notes=notes,
    )


class _Search:
    """No fleet is replayed twice."""

    def __init__(
        self, plan: Plan, config: EngineConfig, slos: Sequence[Slo], most: int, note: Callable[[str], None]
    ) -> None:
        self.peak_s = _peak_s(plan)
        self.replays: dict[tuple[str, tuple[int, ...]], Replay] = {}
        self._replay = partial(replay, plan, config, peak_s=self.peak_s)
        self._slos, self._most, self._note = slos, most, note

    def play(self, design: Design, pools: tuple[int, ...]) -> Replay:
        if (key := (design.name, pools)) not in self.replays:
            self.replays[key] = seen = self._replay(replace(design.fleet, replicas=pools), (*self._slos, *design.slos))
            self._note(f"Replayed on {' + '.join(map(str, pools))} ({design.name}): {seen.verdict}")
        return self.replays[key]

    def tried(self, design: Design) -> list[Replay]:
        found = [seen for (name, _), seen in self.replays.items() if name == design.name]
        return sorted(found, key=lambda seen: seen.replicas)

    def fewest(self, design: Design, guess: int, least: int = 1) -> Replay | None:
        """Grow all pools in step until the SLO is met, then shrink each in turn as far as it will go."""

        def stands(pools: tuple[int, ...]) -> bool:
            if (verdict := self.play(design, pools).verdict) == "inconclusive":
                raise _UnjudgedError
            return verdict == "pass"

        def stands_with(i: int, count: int) -> bool:
            return stands((*pools[:i], count, *pools[i + 1 :]))

        least = max(least, len(design.work))
        try:
            total = smallest(lambda n: stands(split(n, design.work)), guess, least, max(self._most, least))
            if total is None:
                return None
            pools = split(total, design.work)
            # The largest first: it gives up the most replicas for the misses that the SLO has left to spend.
            for i, count in sorted(enumerate(pools), key=lambda each: -each[1]) if len(pools) > 1 else ():
                fewer = smallest(partial(stands_with, i), count - 1, 1, count - 1) if count > 1 else None
                pools = (*pools[:i], fewer or count, *pools[i + 1 :])
        except _UnjudgedError:
            return None
        return self.play(design, pools)

    def alternative(self, design: Design, usual: Replay, short: bool) -> Alternative:
        if design.spills:
            spill_at = max(1, round(usual.peak_in_flight / usual.replicas))
            design = replace(design, fleet=replace(design.fleet, spill_at=spill_at))
        found = (
            usual if usual.verdict == "pass" and usual in self.tried(design) else self.fewest(design, usual.replicas)
        )
        return Alternative(
            name=design.name,
            kind=design.kind,
            replicas=found.replicas if found else None,
            pool_names=list(design.work),
            replay=found or self.play(design, split(usual.replicas, design.work)),
            short=self.play(design, (usual.replicas - 1,)) if short and usual.replicas > 1 else None,
        )


class _UnjudgedError(Exception):
    """The demand has too few samples for the SLO, which no other size of fleet would change."""


def _guarded(design: Design, slos: Sequence[Slo], usual: Replay, notes: list[str]) -> Design:
    """The wait for a decode replica comes after the first token, so TTFT alone would let that pool starve."""
    seen = any(slo.metric in ("tpot", "e2e") and not slo.scope for slo in slos)
    if not design.fleet.transfer or seen or usual.e2e_p99_ms is None:
        return design
    guard = Slo("e2e", 0.01, round(_E2E_MARGIN * usual.e2e_p99_ms) / 1000)
    notes.append(
        f"The SLO cannot see a wait for the decode pool, so that design is also held to {guard}, "
        f"{_E2E_MARGIN:g} times the shared fleet's."
    )
    return replace(design, slos=(guard,))


def _peak_s(plan: Plan) -> tuple[float, float]:
    """The minute with the most arrivals; a tenth of a shorter demand."""
    due_s, length_s = plan.column("due_s")[plan.measured], max(min(_PEAK_S, plan.duration_s / 10), 1e-3)
    start_s = densest_s(due_s, length_s)
    return start_s, start_s + length_s


def _answer(found: Replay | None, formula: int, tried: list[Replay], lost: LostReplica | None) -> str:
    if unjudged := next((each for each in tried if each.verdict == "inconclusive"), None):
        return f"The simulated replay cannot verify the fleet: {unjudged.reasons[0]}"
    if found is None:
        last = tried[-1]
        failures = f"; {last.failed:,} failed ({last.failure.rstrip('.')})" if last.failure else ""
        return (
            f"No fleet of up to {last.replicas:,} meets the SLO in the simulated replay: "
            f"with that many, {last.reasons[0].rstrip('.')}{failures}."
        )
    need = "1 replica meets" if found.replicas == 1 else f"{found.replicas:,} replicas are the fewest that meet"
    beside = "as the formula says" if found.replicas == formula else f"where the formula says {formula:,}"
    answer = f"In the simulated replay {need} the SLO, {beside}"
    if lost is None:
        return f"{answer}."
    if lost.replicas is None:
        return f"{answer}; no fleet of up to {lost.tried[-1].replicas:,} does if one is lost at the peak."
    if lost.replicas == found.replicas:
        return f"{answer}, even if one is lost at the peak."
    return f"{answer}; it takes {lost.replicas:,} if one is lost at the peak."


def _rise_s(plan: Plan, start_s: float) -> float:
    """The start of the busy stretch that this moment lies in, so that the loss lasts through all of it."""
    step_s = min(10.0, plan.duration_s / 20) or 1.0
    counts, at = np.bincount((plan.column("due_s") / step_s).astype(np.int64)), int(start_s / step_s)
    height, usual = counts[at : at + 6].max(initial=0), np.median(counts)
    quiet = np.flatnonzero(counts[:at] <= (height + usual) / 2)
    return min(start_s, step_s * float(quiet[-1] + 1)) if len(quiet) and height > 1.5 * usual else start_s
