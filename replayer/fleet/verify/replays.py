"""One replay of the demand against one fleet, judged; and the search for the smallest fleet that passes."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd

from replayer.analysis.flow import backlog_growing
from replayer.analysis.groups import MOST_GROUPS, OTHERS
from replayer.analysis.results import Check, Verdict
from replayer.analysis.samples import distribution, tidy
from replayer.core.outcome import Outcome
from replayer.core.records import Record
from replayer.core.slo import Slo
from replayer.core.tables import Flags, Floats, Ints, Plan
from replayer.runners.fleet.layout import Fleet
from replayer.runners.fleet.simulate import simulate
from replayer.simulator.hardware import EngineConfig

_STRIDE = 0.15  # of the first step away from a guess


class TenantFigures(Record, frozen=True, kw_only=True):
    name: str
    requests: int
    rejected: int
    attainment: float | None


class Replay(Record, frozen=True, kw_only=True):
    replicas: int
    pools: tuple[int, ...]
    verdict: Verdict
    reasons: list[str]
    backlog_growing: bool = False  # whether that alone made it fail
    checks: list[Check]
    attainment: float | None  # the share of requests that met every bound
    worst_s: float | None  # the start of the stretch, as long as the peak, that had the most misses
    worst_attainment: float | None  # of the requests due in it
    peak_in_flight: float  # requests in flight during the peak, on average
    ttft_p99_ms: float | None  # of successes, as are the next two
    tpot_p99_ms: float | None
    e2e_p99_ms: float | None
    failed: int
    rejected: int  # of those, by admission control
    interrupted: int  # open on a replica when it was lost
    failure: str | None  # the commonest
    prefix_hit_rate: float | None
    tenants: list[TenantFigures]


def replay(plan: Plan, config: EngineConfig, fleet: Fleet, slos: Sequence[Slo], peak_s: tuple[float, float]) -> Replay:
    simulation = simulate(plan, config, fleet)
    columns, judgement = simulation.judged(slos)
    # A fleet that is falling behind passes only because the demand ends, or because no SLO looks at the wait.
    behind = judgement.verdict == "pass" and backlog_growing(columns)
    ok, rejected = columns.ok, columns.ended_as(Outcome.REJECTED)

    def attainment(chosen: Flags) -> float | None:
        counted = chosen & ~columns.cancelled
        return tidy(judgement.good[counted].mean()) if counted.any() else None

    def tenant(name: str, its: Flags) -> TenantFigures:
        return TenantFigures(
            name=name, requests=int(its.sum()), rejected=int(rejected[its].sum()), attainment=attainment(its)
        )

    codes, names = largest_groups(columns.rows["tenant"], MOST_GROUPS)
    ttft, tpot, e2e = (distribution(columns.measured(metric)[ok]).p99 for metric in ("ttft", "tpot", "e2e"))
    open_s = columns["end_s"].clip(*peak_s) - columns.due_s.clip(*peak_s)
    missed_s, length_s = columns.due_s[~judgement.good & ~columns.cancelled], peak_s[1] - peak_s[0]
    worst_s = densest_s(missed_s, length_s) if len(missed_s) else peak_s[0]
    hit_rate = None
    if ok.any() and "shared_tokens" in columns.rows:
        hit_rate = tidy(columns["cached_tokens"][ok].sum() / columns["input_tokens"][ok].sum())
    return Replay(
        replicas=sum(fleet.replicas),
        pools=fleet.replicas,
        verdict="fail" if behind else judgement.verdict,
        reasons=["the backlog kept growing."] if behind else judgement.reasons,
        backlog_growing=behind,
        checks=judgement.checks,
        attainment=attainment(np.ones_like(ok)),
        worst_s=round(worst_s, 3) if len(missed_s) else None,
        worst_attainment=attainment((columns.due_s >= worst_s) & (columns.due_s < worst_s + length_s)),
        peak_in_flight=round(float(open_s.sum() / length_s), 3),
        ttft_p99_ms=ttft,
        tpot_p99_ms=tpot,
        e2e_p99_ms=e2e,
        failed=int(columns.failed.sum()),
        rejected=int(rejected.sum()),
        interrupted=simulation.interrupted,
        failure=next(iter(columns.rows["error"].mode()), None),
        prefix_hit_rate=hit_rate,
        tenants=[tenant(name, codes == code) for code, name in enumerate(names)],
    )


def densest_s(times_s: Floats, length_s: float) -> float:
    """The start of the stretch that holds the most of these sorted times."""
    return float(times_s[np.argmax(np.searchsorted(times_s, times_s + length_s) - np.arange(len(times_s)))])


def largest_groups(labels: "pd.Series[str]", most: int) -> tuple[Ints, list[str]]:
    """Each row's group, and the groups' names from the largest. Past `most`, the smallest are taken together."""
    values = pd.Categorical(labels)
    sizes = np.bincount(values.codes, minlength=len(values.categories))
    order = np.argsort(-sizes, kind="stable")
    names = [str(values.categories[code]) for code in order[: min(np.count_nonzero(sizes), most + 1)]]
    if len(names) > most:
        names[most - 1 :] = [OTHERS]
    return np.argsort(order).clip(max=most - 1)[values.codes], names


def smallest_passing(passes: Callable[[int], bool], guess: int, least: int, most: int) -> int | None:
    """The least count that passes where the one below it fails, in few calls. None if `most` fails."""
    failed, passed = least - 1, None
    count, stride = min(max(guess, least), most), _STRIDE
    for tries in range(1, 2 * most.bit_length() + 8):
        if passes(count):
            passed = count
        else:
            failed = count
        if failed >= (most if passed is None else passed - 1):
            break
        step = max(1, round(count * stride))
        if passed is None:
            count = min(count + step if tries == 1 else 2 * count if tries == 2 else most, most)
        elif failed < least:
            count, stride = max(count - step, least), min(2 * stride, 0.5)
        else:
            count = min(max(round(math.sqrt(failed * passed)), failed + 1), passed - 1)
    return passed


def split_replicas(total: int, weights: Mapping[str, float]) -> tuple[int, ...]:
    """One for each pool, and each further replica to the pool with the most work for each that it has."""
    work, counts = list(weights.values()), [1] * len(weights)
    for _ in range(total - len(counts)):
        counts[max(range(len(counts)), key=lambda i: work[i] / counts[i])] += 1
    return tuple(counts)
