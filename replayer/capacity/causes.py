"""What limits the capacity, found by removing each suspect from the twin and searching again."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from replayer.analysis.diagnosis import named
from replayer.analysis.results import Cause, Diagnosis, IdleMiss, Limit
from replayer.capacity.loads import Sample
from replayer.capacity.prediction import Prediction, TwinRun, excess
from replayer.capacity.split_twin import SplitTwin
from replayer.capacity.twin import EngineTwin, Twin
from replayer.core.slo import Slo
from replayer.core.tables import Plan
from replayer.core.units import format_duration, format_number

_LONG = 8  # times the median prompt
_WORTH_NAMING = 0.2
_MOST_GAIN = 9.0
ROUTING: tuple[Limit, ...] = ("slow_replica", "imbalance", "affinity")
_COMPUTE: tuple[Limit, ...] = ("prefill", "decode", "compute")

Change = Callable[[Sample], Sample]


def causes(base: Prediction, limit: float) -> list[Cause]:
    """The largest gain first. Prefill and decode cannot be removed, so they lead only if nothing else gains much."""
    found = []
    for name, change, twin, alter in _suspects(base, base.played(base.loads.snap(limit))):
        if twin:
            tried = Prediction(twin, base.loads, base.slos, partial(_altered, base, alter))
            gain = min(tried.limit_near(base, limit, 0.08) / limit - 1, _MOST_GAIN)
            found.append(Cause(limit=name, change=change, gain=round(max(gain, 0), 3), at_least=gain == _MOST_GAIN))
    # A cause in the traffic that gains nothing is not worth a line.
    found = [each for each in found if each.gain >= 0.03 or each.limit not in ("long_requests", "noisy_tenant")]
    found.sort(key=lambda cause: (cause.limit in _COMPUTE or cause.gain < _WORTH_NAMING, -cause.gain))
    # A larger cache would hide a fault of the router, which costs nothing to mend.
    found.sort(key=lambda cause: cause.limit not in ROUTING or cause.gain < _WORTH_NAMING)
    return found


def _altered(base: Prediction, alter: Change, level: float) -> Sample:
    return alter(base.sample(level))


def _suspects(base: Prediction, played: TwinRun) -> Iterator[tuple[Limit, str, Twin | None, Change]]:
    twin, columns, plan = base.twin, played.columns, played.plan

    def same(sample: Sample) -> Sample:
        return sample

    if isinstance(twin, SplitTwin):
        endpoints, which = plan.by_endpoint()
        for number, endpoint in enumerate(endpoints):
            names = " and ".join(map(repr, plan.rows["client"][which == number].unique()))
            yield "endpoint", f"the server of {names} twice as fast", twin.faster(endpoint), same
        return
    if not columns.of_kind("").any():
        slow = ", ".join(twin.layout.slow_names if isinstance(twin, EngineTwin) else ())
        yield "slow_replica", f"replica {slow} as fast as the others", twin.without("slow_replica"), same
        yield "compute", "the model twice as fast", twin.without("compute"), same
        return
    yield "admission", "no limit on the requests served at once", twin.without("admission"), same
    # An unlimited KV cache also keeps every prefix, so the hit rate says which of the two is meant.
    shared, cached = plan.shared_tokens.sum(), np.nansum(columns["cached_tokens"])
    if shared - cached > 0.1 * columns["input_tokens"].sum():
        yield "cold_cache", "every shared prefix kept in the cache", twin.without("cold_cache"), same
    else:
        yield "kv_cache", "an unlimited KV cache", twin.without("kv_cache"), same
    slow = ", ".join(twin.layout.slow_names if isinstance(twin, EngineTwin) else ())
    yield "slow_replica", f"replica {slow} as fast as the others", twin.without("slow_replica"), same
    yield "imbalance", "a router that evens out the load", twin.without("imbalance"), same
    if "session" in plan.rows:
        yield "affinity", "each session kept on one replica", twin.without("affinity"), same
    yield "prefill", "prefill twice as fast", twin.without("prefill"), same
    yield "decode", "decode twice as fast", twin.without("decode"), same
    bound = round(_LONG * float(np.median(columns["input_tokens"])))
    if 0 < (share := float(np.mean(columns["input_tokens"] >= bound))) < 0.05:
        change = f"the {100 * share:.2g}% of prompts with {bound:,} tokens or more served elsewhere"
        yield "long_requests", change, twin, lambda sample: _shorter_than(sample, bound)
    if tenant := _burstiest(plan):
        yield "noisy_tenant", f"the requests of {tenant} spread evenly", twin, lambda sample: _spread(sample, tenant)


def _shorter_than(sample: Sample, tokens: int) -> Sample:
    kept = sample.plan.column("input_tokens") < tokens
    rows = sample.plan.rows[kept].reset_index(drop=True)
    return Sample(replace(sample.plan, rows=rows), None if sample.weights is None else sample.weights[kept])


def _burstiest(plan: Plan) -> str | None:
    """The tenant whose tokens vary most over time, beyond what a Poisson process would."""
    rows = plan.rows
    if rows["tenant"].nunique() < 2 or "session" in rows or plan.concurrency:
        return None
    slots = (plan.column("due_s") / plan.duration_s * len(rows) / 50).astype(int)
    tokens, worst = (plan.column("input_tokens") + plan.column("output_tokens")).astype(float), {}
    for tenant in rows["tenant"].value_counts().head(20).index:
        own = tokens * (rows["tenant"] == tenant).to_numpy()
        sums = np.bincount(slots, own)
        worst[str(tenant)] = sums.var() - 3 * (own**2).sum() / len(sums)
    return max(worst, key=lambda name: worst[name]) if max(worst.values()) > 0 else None


def _spread(sample: Sample, tenant: str) -> Sample:
    plan, own = sample.plan, (sample.plan.rows["tenant"] == tenant).to_numpy()
    due_s = np.where(own, np.random.default_rng(0).uniform(0, plan.duration_s, len(own)), plan.column("due_s"))
    order = np.argsort(due_s, kind="stable")
    rows = plan.rows.assign(due_s=due_s).iloc[order].reset_index(drop=True)
    return Sample(replace(plan, rows=rows), None if sample.weights is None else sample.weights[order])


def diagnosis(found: list[Cause]) -> Diagnosis:
    def gain(cause: Cause) -> str:
        if cause.gain < 0.03:
            return "no higher"
        times = f"{'at least ' if cause.at_least else ''}{format_number(round(1 + cause.gain, 1))} times as high"
        return times if cause.gain >= 1 else f"{cause.gain:.0%} higher"

    first, *others = found
    evidence = [f"The twin predicts that with {first.change}, capacity would be {gain(first)}."]
    evidence += [f"With {cause.change}, it would be {gain(cause)}." for cause in others[:1]]
    return named(first.limit, evidence)


def idle_miss(prediction: Prediction, slowdown: float) -> IdleMiss | None:
    """The SLO that fails even when each request has the server to itself."""
    loads = prediction.loads
    plan = loads.workload if loads.axis.is_rate else loads.lap(loads.lowest)
    rows = plan.rows.head(30_000)
    alone = TwinRun(prediction.twin, Sample(replace(plan, rows=rows, concurrency=1)), prediction.slos)
    excesses = {
        slo: excess(alone.samples(slo), slo) + math.log(slowdown) for slo in prediction.slos if slo.metric != "errors"
    }
    slo = max(excesses, key=lambda each: excesses[each], default=None)
    if slo is None or excesses[slo] <= 0 or not math.isfinite(seen_s := alone.samples(slo).quantile(1 - slo.allowed)):
        return None
    return IdleMiss(
        slo=str(slo), idle_ms=float(f"{1000 * seen_s * slowdown:.4g}"), prompt_tokens=_longest(alone, slo, slowdown)
    )


def _longest(alone: TwinRun, slo: Slo, slowdown: float) -> int | None:
    """The length below which no prompt misses the bound, if most of the misses are to be put down to length."""
    seconds, prompts = alone.columns.judged(slo.metric) * slowdown, alone.columns["input_tokens"]
    missed = seconds > slo.bound_s
    if slo.metric != "ttft" or not missed.any():
        return None
    within = prompts[prompts < prompts[missed].min()]
    return int(within.max()) if len(within) else None


def idle_diagnosis(miss: IdleMiss, *, is_text: bool = True) -> Diagnosis:
    limit: Limit = "long_prompts" if miss.prompt_tokens else "prefill" if miss.slo.startswith("ttft") else "decode"
    limit = limit if is_text else "compute"
    return named(
        limit, [f"One request at a time, the twin predicts {format_duration(miss.idle_ms / 1000)} for {miss.slo}."]
    )
