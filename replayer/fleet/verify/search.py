"""Try to prove a fleet's size wrong, by replaying the whole demand against simulated replicas."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from replayer.core.errors import InputError
from replayer.core.records import Record
from replayer.core.slo import Slo
from replayer.core.tables import Plan
from replayer.fleet.options import MOST_REPLAYED, VerifySettings
from replayer.fleet.sizing import replicas_text
from replayer.fleet.verify.designs import Design, Kind, designs
from replayer.fleet.verify.replays import Replay, densest_s, replay, smallest_passing, split_replicas
from replayer.runners.fleet.layout import Loss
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


def verify_fleet(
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
    most = settings.search_limit or min(max(8 * formula_replicas, 64), MOST_REPLAYED)
    search = _FleetSearch(plan, config, slos, most, note)
    found = search.fewest(base, formula_replicas)
    tried, alternatives = search.tried(base), []
    lost = None if settings.no_lost_replica or not found else _lose_a_replica(search, base, found, plan, settings)
    if others and all(each.verdict != "inconclusive" for each in tried):
        shared = found or min(tried, key=lambda each: abs(each.replicas - formula_replicas))
        others = [_with_decode_slo(design, slos, shared, notes) for design in others]
        limits = found is not None and any(design.kind == "admission" for design in others)
        alternatives = [
            search.alternative(design, shared, short=limits and (design is base or design.kind == "admission"))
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


class _FleetSearch:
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
            sizes = f" as {' + '.join(map(str, pools))}" if len(pools) > 1 else ""
            self._note(f"Replayed the demand on {replicas_text(sum(pools))}{sizes} ({design.name}): {seen.verdict}")
        return self.replays[key]

    def tried(self, design: Design) -> list[Replay]:
        found = [seen for (name, _), seen in self.replays.items() if name == design.name]
        return sorted(found, key=lambda seen: seen.replicas)

    def fewest(self, design: Design, guess: int, least: int = 1) -> Replay | None:
        """Grow all pools in step until the SLO is met, then shrink each in turn as far as it will go."""

        def passes(pools: tuple[int, ...]) -> bool:
            if (verdict := self.play(design, pools).verdict) == "inconclusive":
                raise _InconclusiveError
            return verdict == "pass"

        def passes_with(i: int, count: int) -> bool:
            return passes((*pools[:i], count, *pools[i + 1 :]))

        least = max(least, len(design.work))
        try:
            total = smallest_passing(
                lambda n: passes(split_replicas(n, design.work)), guess, least, max(self._most, least)
            )
            if total is None:
                return None
            pools = split_replicas(total, design.work)
            # The largest first: it gives up the most replicas for the misses that the SLO has left to spend.
            for i, count in sorted(enumerate(pools), key=lambda each: -each[1]) if len(pools) > 1 else ():
                fewer = smallest_passing(partial(passes_with, i), count - 1, 1, count - 1) if count > 1 else None
                pools = (*pools[:i], fewer or count, *pools[i + 1 :])
        except _InconclusiveError:
            return None
        return self.play(design, pools)

    def alternative(self, design: Design, shared: Replay, short: bool) -> Alternative:
        if design.spills:
            spill_at = max(1, round(shared.peak_in_flight / shared.replicas))
            design = replace(design, fleet=replace(design.fleet, spill_at=spill_at))
        found = (
            shared
            if shared.verdict == "pass" and shared in self.tried(design)
            else self.fewest(design, shared.replicas)
        )
        return Alternative(
            name=design.name,
            kind=design.kind,
            replicas=found.replicas if found else None,
            pool_names=list(design.work),
            replay=found or self.play(design, split_replicas(shared.replicas, design.work)),
            short=self.play(design, (shared.replicas - 1,)) if short and shared.replicas > 1 else None,
        )


class _InconclusiveError(Exception):
    """The demand has too few samples for the SLO, which no other size of fleet would change."""


def _lose_a_replica(
    search: _FleetSearch, base: Design, found: Replay, plan: Plan, settings: VerifySettings
) -> LostReplica:
    # The most arrivals need not be the hardest: a short burst or long prompts may hurt more.
    hardest_s = next((each.worst_s for each in search.tried(base) if each.replicas == found.replicas - 1), None)
    starts_s = [_rise_s(plan, start_s) for start_s in (hardest_s, search.peak_s[0]) if start_s is not None]
    at_s = min(starts_s) if settings.replace_after_s is None else starts_s[0]
    loss = Loss(at_s, settings.lost_requests == "retry", settings.replace_after_s)
    design = replace(base, name=f"{base.name}, one lost", fleet=replace(base.fleet, loss=loss))
    enough = search.fewest(design, found.replicas, least=found.replicas)
    return LostReplica(
        at_s=round(at_s, 3),
        retried=loss.retried,
        replaced_after_s=loss.replaced_after_s,
        replicas=enough.replicas if enough else None,
        tried=search.tried(design),
    )


def _with_decode_slo(design: Design, slos: Sequence[Slo], shared: Replay, notes: list[str]) -> Design:
    """The wait for a decode replica comes after the first token, so TTFT alone would let that pool starve."""
    seen = any(slo.metric in ("tpot", "e2e") and not slo.scope for slo in slos)
    if not design.fleet.transfer or seen or shared.e2e_p99_ms is None:
        return design
    guard = Slo("e2e", 0.01, round(_E2E_MARGIN * shared.e2e_p99_ms) / 1000)
    notes.append(
        f"No SLO covers the wait for the decode pool, so the disaggregated design must also meet {guard}, "
        f"which is {_E2E_MARGIN:g} times the shared fleet's p99 E2E."
    )
    return replace(design, slos=(guard,))


def _peak_s(plan: Plan) -> tuple[float, float]:
    """The minute with the most arrivals; a tenth of a shorter demand."""
    due_s, length_s = plan.column("due_s")[plan.measured], max(min(_PEAK_S, plan.duration_s / 10), 1e-3)
    start_s = densest_s(due_s, length_s)
    return start_s, start_s + length_s


def _answer(found: Replay | None, formula: int, tried: list[Replay], lost: LostReplica | None) -> str:
    if inconclusive := next((each for each in tried if each.verdict == "inconclusive"), None):
        return f"The simulated replay cannot verify the fleet: {inconclusive.reasons[0]}"
    if found is None:
        last = tried[-1]
        failures = f"; {last.failed:,} failed ({last.failure.rstrip('.')})" if last.failure else ""
        return (
            f"No fleet of up to {replicas_text(last.replicas)} meets the SLO in the simulated replay: "
            f"with that many, {last.reasons[0].rstrip('.')}{failures}."
        )
    beside = "as the formula does" if found.replicas == formula else f"where the formula gives {formula:,}"
    answer = f"With no spare and no growth, the simulated replay needs {replicas_text(found.replicas)}, {beside}"
    if lost is None:
        return f"{answer}."
    if lost.replicas is None:
        return f"{answer}. If one is lost at the peak, no fleet of up to {lost.tried[-1].replicas:,} meets the SLO."
    if lost.replicas == found.replicas:
        return f"{answer}. That is enough even if one is lost at the peak."
    return f"{answer}. If one is lost at the peak, it takes {lost.replicas:,}."


def _rise_s(plan: Plan, start_s: float) -> float:
    """The start of the busy stretch that this moment lies in, so that the loss lasts through all of it."""
    step_s = min(10.0, plan.duration_s / 20) or 1.0
    counts, at = np.bincount((plan.column("due_s") / step_s).astype(np.int64)), int(start_s / step_s)
    height, median = counts[at : at + 6].max(initial=0), np.median(counts)
    quiet = np.flatnonzero(counts[:at] <= (height + median) / 2)
    return min(start_s, step_s * float(quiet[-1] + 1)) if len(quiet) and height > 1.5 * median else start_s
