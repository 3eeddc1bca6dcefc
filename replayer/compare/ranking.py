"""Rank candidates on one workload, by what each gives for its price."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from msgspec import field
from msgspec.structs import astuple, replace

from replayer.analysis.conclude import FORMAT_1, marked
from replayer.analysis.curve import by_level, limit_on, value_at
from replayer.analysis.results import CapacityResult, Range, RunResult, Summary
from replayer.analysis.samples import pooled, tidy
from replayer.analysis.trial import Trial
from replayer.compare.alike import adjusted_share, differences
from replayer.core.labels import figure
from replayer.core.records import FORMAT, Origin, Record
from replayer.core.slo import Slo, parse_slos
from replayer.core.units import format_duration, format_number
from replayer.results.manifest import Axis

Basis = Literal["price", "gpu", "replica", "latency"]
_TIGHTER = (1.0, 0.75, 0.5, 0.35, 0.25)
_MILLION_A_SECOND = 3600 / 1e6


@dataclass(frozen=True)
class Entry:
    name: str
    result: CapacityResult | RunResult
    trials: Sequence[Trial]


class Spot(Record, frozen=True, kw_only=True):
    """A load that a candidate sustained."""

    rate_rps: float  # for one replica, as are all these figures
    level: float | None = None  # on the axis, where that is not a rate
    p99_ms: float
    cost: float | None  # of a million tokens: money, or else hours of a GPU or of a replica
    on_frontier: bool = False


class Contestant(Record, frozen=True, kw_only=True):
    name: str
    rank: int | None = None
    simulated: bool
    labels: dict[str, str]
    remark: str | None = None  # why it is not ranked
    level: float | None = None  # the capacity on the result's axis, where that is not a rate
    level_interval: Range | None = None
    capacity_rps: float | None = None  # for a run: its goodput; with a `level`: the rate at that level
    capacity_interval_rps: Range | None = None
    capacity_per_gpu_rps: float | None = None
    total_tokens_per_s: float | None = None
    cost_per_million_tokens: float | None = None
    cost_per_million_output_tokens: float | None = None
    cost_per_thousand_good_requests: float | None = None
    tokens_per_joule: float | None = None
    energy: Literal["measured", "estimated"] | None = None
    p99_ms: float | None = None  # at that load
    p99_interval_ms: Range | None = None  # for a run
    curve: Sequence[Spot] = ()


class Tightening(Record, frozen=True, kw_only=True):
    """Read off the saved steps, and so not confirmed."""

    factor: float  # on every latency bound
    capacity_rps: dict[str, float | None]
    winners: list[str]
    levels: dict[str, float | None] = field(default_factory=dict)  # in place of the rates, on an axis that is no rate


class CompareResult(Record, frozen=True, kw_only=True):
    format: int = FORMAT
    kind: Literal["compare"] = "compare"
    simulated: bool
    answer: str
    workload: str
    of: Literal["capacity", "run"]
    slo: list[str]
    basis: Basis
    axis: Axis | None = None  # what the searches raised, if not the rate
    metric: str  # of `p99_ms`
    winner: str | None
    too_close_to_call: list[str]
    all_failed: bool  # every candidate missed the SLO at every load
    candidates: list[Contestant]
    tightening: list[Tightening]
    differences: dict[str, dict[str, str]]
    warnings: list[str]
    notes: list[str]  # what the figures assume
    manifest: Origin = field(default_factory=Origin)


def _replicas(entry: Entry) -> int:
    return len(entry.result.manifest.server.urls) or 1


def _axis(result: CapacityResult | RunResult) -> Axis | None:
    return result.axis if result.kind == "capacity" and not result.axis.raises_rate else None


def _level(entry: Entry, level: float) -> float | None:
    """For one replica. Replicas divide users among them, but not a prompt's length."""
    axis = _axis(entry.result)
    return tidy(level / (_replicas(entry) if axis.name == "concurrency" else 1)) if axis else None


def _tokens(step: Summary) -> tuple[float, float]:
    """Input and output, for each request."""
    return step.lengths.mean.input or 0.0, step.lengths.mean.output or 0.0


def _spots(entry: Entry, result: CapacityResult, metric: str, divisor: float) -> list[Spot]:
    """A load that the server does not keep up with has no cost."""
    replicas, steps = _replicas(entry), by_level(entry.trials)
    loads = [
        (
            p.level,
            p.rate_rps,
            p.p99_ms.get(metric),
            p.input_tokens + p.output_tokens,
            p.throughput_rps > 0.98 * p.rate_rps,
        )
        for p in result.estimated_curve
    ] or [
        (
            p.level,
            p.rate_rps,
            getattr(p, f"{metric}_p99_ms"),
            sum(_tokens(runs[0].step)),
            p.failed_share < 0.01 and not any(t.saturated or t.step.partial for t in runs),
        )
        for p in result.curve
        if (runs := steps.get(p.level))
    ]
    return [
        Spot(
            rate_rps=tidy(rate_rps / replicas) or 0,
            level=_level(entry, level),
            p99_ms=p99_ms,
            cost=tidy(divisor * replicas / (rate_rps * tokens * _MILLION_A_SECOND)) if sustained else None,
        )
        for level, rate_rps, p99_ms, tokens, sustained in loads
        if p99_ms
    ]


def _candidate(entry: Entry, metric: str, basis: Basis, *, some_pass: bool) -> Contestant:
    result, replicas, labels = entry.result, _replicas(entry), entry.result.manifest.labels
    bare = Contestant(name=entry.name, simulated=result.simulated, labels=labels)
    price, gpus, watts = (figure(labels, key) for key in ("price", "gpus", "watts"))
    if result.kind == "capacity":
        bare = replace(bare, curve=_spots(entry, result, metric, _divisor(labels, basis)))
        if result.capacity_rps is None or result.partial:
            return replace(bare, remark=result.answer)
        level, steps = result.levels["capacity"] or 1, by_level(entry.trials)
        trials = steps[min(steps, key=lambda each: abs(each - level))] if steps else []
        rate_rps, line = result.capacity_rps / replicas, result.estimated_curve
        good = value_at(line, level, lambda point: point.goodput_rps / point.rate_rps)
        good_rps = rate_rps * (good or float(np.mean([trial.step.attainment or 0 for trial in trials])))
        inputs, outputs = ((each or 0) / result.capacity_rps for each in astuple(result.tokens_per_s["capacity"]))
        p99_ms = value_at(line, level, lambda point: point.p99_ms.get(metric))
        low, high = result.capacity_interval_rps or (0, 0)
        bare = replace(bare, capacity_rps=tidy(rate_rps), capacity_interval_rps=(low / replicas, high / replicas))
        if _axis(result):
            low, high = (_level(entry, each) or 0 for each in result.capacity_interval or (level, level))
            bare = replace(bare, level=_level(entry, level), level_interval=(low, high), capacity_interval_rps=None)
    else:
        if result.verdict == "invalid" or result.partial or not result.goodput_rps or not result.throughput_rps:
            return replace(bare, remark=result.answer)
        # Latencies are of successes, so a server that turns work away would look quick.
        if entry.trials[0].failed_share > 0.01 or (result.slo and result.verdict == "fail" and some_pass):
            return replace(bare, remark=result.answer)
        trials, rate_rps, good_rps = list(entry.trials), result.throughput_rps / replicas, result.goodput_rps / replicas
        bare = replace(bare, capacity_rps=tidy(good_rps), p99_interval_ms=_p99_interval_ms(trials[0], metric))
        (inputs, outputs), p99_ms = _tokens(trials[0].step), None
    tokens_per_s = rate_rps * (inputs + outputs)
    drawn = [t.step.server.gpu_power_w / replicas for t in trials if t.step.server and t.step.server.gpu_power_w]
    watts = float(np.mean(drawn)) if drawn else watts

    def cost(per_s: float, each: float) -> float | None:
        return tidy(price * each / (3600 * per_s)) if price and per_s else None

    p99s_ms = [ms for trial in trials if (ms := getattr(trial.step, f"{metric}_ms").p99) is not None]
    return replace(
        bare,
        capacity_per_gpu_rps=tidy((bare.capacity_rps or 0) / gpus) if gpus and not bare.level else None,
        total_tokens_per_s=tidy(tokens_per_s),
        cost_per_million_tokens=cost(tokens_per_s, 1e6),
        cost_per_million_output_tokens=cost(rate_rps * outputs, 1e6),
        cost_per_thousand_good_requests=cost(good_rps, 1e3),
        tokens_per_joule=tidy(tokens_per_s / watts) if watts else None,
        energy="measured" if drawn else "estimated" if watts else None,
        p99_ms=p99_ms or (tidy(np.mean(p99s_ms)) if p99s_ms else None),
    )


def _binding_metric(entries: Sequence[Entry]) -> str:
    """The one that came nearest its bound at any candidate's capacity."""
    stated = [each.result.binding_slo for each in entries if each.result.kind == "capacity"]
    binding = [slo.metric for slo in parse_slos(filter(None, stated)) if slo.metric not in ("queue", "errors")]
    if binding:
        return binding[0]
    used = [
        (check.observed_ms / check.bound_ms, check.metric)
        for result in (entry.result for entry in entries)
        if result.kind == "capacity"
        for step in result.steps
        if step.level == result.levels["capacity"]
        for check in step.checks
        if check.observed_ms and check.bound_ms and check.metric != "queue"
    ]
    return max(used, default=(0, "ttft"))[1]


def _p99_interval_ms(trial: Trial, metric: str) -> Range | None:
    """About 90%, from ten consecutive sections, since neighbouring latencies are correlated."""
    samples = trial.samples[metric].where(np.isfinite(trial.samples[metric].values))
    p99, parts = samples.quantile(0.99), [samples.where((samples.place * 10).astype(int) == i) for i in range(10)]
    logs = np.log([part.quantile(0.99) / p99 for part in parts if len(part.values)]) if p99 > 0 else np.empty(0)
    if len(logs) < 2:
        return None
    margin = float(np.exp(1.833 * np.sqrt((logs**2).sum() / (len(logs) - 1) / len(logs))))
    return round(1000 * p99 / margin, 3), round(1000 * p99 * margin, 3)


def _divisor(labels: dict[str, str], basis: Basis) -> float:
    return figure(labels, {"price": "price", "gpu": "gpus"}.get(basis, "")) or 1.0


def _merit(candidate: Contestant, basis: Basis) -> tuple[float, float, float]:
    """More is better: the figure, and its interval."""
    if basis == "latency":
        low, high = candidate.p99_interval_ms or (0, np.inf)
        return -(candidate.p99_ms or np.inf), -high, -low
    low, high = candidate.level_interval or candidate.capacity_interval_rps or (0, 0)
    divisor = _divisor(candidate.labels, basis)
    return (candidate.level or candidate.capacity_rps or 0) / divisor, low / divisor, high / divisor


def _leaders(merits: dict[str, tuple[float, float, float]]) -> list[str]:
    """The best, and those whose intervals overlap its own."""
    names = sorted(merits, key=lambda name: -merits[name][0])
    return [name for name in names if merits[name][2] >= merits[names[0]][1]]


def _tightened_rps(entry: Entry, slos: Sequence[Slo], factor: float, capacity_rps: float) -> float | None:
    from scipy.optimize import isotonic_regression

    result = entry.result
    if result.kind == "capacity" and (read := limit_on(result.estimated_curve, slos, factor)):
        rate_rps = read[0] and value_at(result.estimated_curve, min(read[0], 1e9), lambda point: point.rate_rps)
        return (
            float(f"{min(rate_rps / _replicas(entry), capacity_rps) if factor < 1 else capacity_rps:.4g}")
            if rate_rps
            else None
        )
    levels = list(by_level(t for t in entry.trials if t.step.role != "scout").values())
    rates = np.array([np.mean([trial.step.rate_rps for trial in runs]) for runs in levels]) / _replicas(entry)
    sizes = np.array([sum(trial.step.requests.planned for trial in runs) for runs in levels], float)
    for slo in (slo for slo in slos if slo.metric != "errors" and factor < 1):
        seen_s = [pooled([trial.samples[str(slo)] for trial in runs]).quantile(1 - slo.allowed) for runs in levels]
        logs = np.log(np.nan_to_num(seen_s, nan=1e-6).clip(1e-6, 1e6) / (factor * slo.bound_s))
        logs = isotonic_regression(logs, weights=sizes).x + 1e-9 * np.arange(len(logs))
        if logs[0] > 0:
            return None
        capacity_rps = min(capacity_rps, float(np.interp(0, logs, rates)))
    return float(f"{capacity_rps:.4g}")


def _tightened_level(entry: Entry, slos: Sequence[Slo], factor: float, level: float) -> float | None:
    assert entry.result.kind == "capacity"
    if factor == 1:
        return level
    read = limit_on(entry.result.estimated_curve, slos, factor)
    return min(_level(entry, min(read[0], 1e9)) or 0, level) or None if read else None


def _tightening(entries: Sequence[Entry], ranked: Sequence[Contestant], basis: Basis) -> list[Tightening]:
    by_name, slos, found = {entry.name: entry for entry in entries}, parse_slos(entries[0].result.slo), []
    for factor in _TIGHTER if any(slo.metric != "errors" for slo in slos) and ranked else ():
        figures = {c.name: c.level or c.capacity_rps or 0 for c in ranked}
        tightened = _tightened_level if ranked[0].level else _tightened_rps
        rates = {name: tightened(by_name[name], slos, factor, figure) for name, figure in figures.items()}
        shares = {name: (rates[name] or 0) / (figure or 1) for name, figure in figures.items()}
        doubt = np.array([1, factor**0.25, factor**-0.25])  # the curve is flatter there, and has fewer steps
        scaled = {c.name: (shares[c.name] * doubt * _merit(c, basis)).tolist() for c in ranked if rates[c.name]}
        rates, levels = ({}, rates) if ranked[0].level else (rates, {})
        found.append(Tightening(factor=factor, capacity_rps=rates, levels=levels, winners=_leaders(scaled)))
    return found


def _with_frontier(candidates: list[Contestant]) -> list[Contestant]:
    spots = [(spot.cost, spot.p99_ms) for each in candidates for spot in each.curve if spot.cost]

    def marked(spot: Spot) -> Spot:
        own = spot.cost or np.inf, spot.p99_ms
        beaten = any(other != own and other[0] <= own[0] and other[1] <= own[1] for other in spots)
        return replace(spot, on_frontier=bool(spot.cost) and not beaten)

    return [replace(each, curve=list(map(marked, each.curve))) for each in candidates]


def rank(entries: Sequence[Entry]) -> CompareResult:
    results, first = [entry.result for entry in entries], entries[0].result
    labels = [result.manifest.labels for result in results]
    had = {key: [bool(figure(each, key)) for each in labels] for key in ("price", "gpus")}
    basis: Basis = "price" if all(had["price"]) else "gpu" if all(had["gpus"]) else "replica"
    basis, axis = basis if first.kind == "capacity" else "latency", _axis(first)
    # Twice the replicas take twice the users, but not prompts of twice the length.
    unpriced = axis and axis.name != "concurrency"
    basis = "replica" if unpriced else basis
    streamed = all(any(trial.step.ttft_ms.p99 for trial in entry.trials) for entry in entries)
    metric = _binding_metric(entries) if streamed and first.kind == "capacity" else "e2e"
    some_pass = any(result.kind == "run" and result.verdict == "pass" for result in results)
    candidates = _with_frontier([_candidate(entry, metric, basis, some_pass=some_pass) for entry in entries])
    ranked = sorted((each for each in candidates if not each.remark), key=lambda each: -_merit(each, basis)[0])
    leaders = _leaders({each.name: _merit(each, basis) for each in ranked})
    warnings = [f"{each.name} is not ranked. {each.remark}" for each in candidates if each.remark]
    if axis and unpriced and any(had["price"]):
        warnings.append(f"Prices play no part in the ranking, since the searches raised {axis.name} and not the rate.")
    elif any(had["price"]) and not all(had["price"]):
        lacking = ", ".join(entry.name for entry, priced in zip(entries, had["price"], strict=True) if not priced)
        warnings.append(f"Prices play no part in the ranking, since there is none for {lacking}.")
    if len({result.simulated for result in results}) > 1:
        warnings.append("Simulated candidates stand beside measured ones. The simulator can be off by a third or more.")
    for entry in entries:
        if (share := adjusted_share(entry.result.manifest)) > min(adjusted_share(r.manifest) for r in results) + 0.002:
            warnings.append(f"{entry.name} was spared {share:.1%} of the workload, which did not fit its context.")
        if abs(((entry.trials[-1].step.lengths.ratio.output if entry.trials else None) or 1) - 1) > 0.05:
            warnings.append(f"{entry.name} did not write the planned number of tokens, so its load was not the same.")
    simulated = any(result.simulated for result in results)
    if first.kind == "capacity" and first.meaning == "format_1":
        warnings.append(FORMAT_1)
    return CompareResult(
        format=first.format,
        simulated=simulated,
        answer=marked(simulated, _answer(ranked, leaders, basis, axis)),
        workload=first.manifest.workload.name,
        of=first.kind,
        slo=first.slo,
        basis=basis,
        axis=axis,
        metric=metric,
        all_failed=all(
            each.finding == "everything_failed" if each.kind == "capacity" else each.verdict == "fail"
            for each in (entry.result for entry in entries)
        ),
        winner=leaders[0] if len(leaders) == 1 else None,
        too_close_to_call=leaders if len(leaders) > 1 else [],
        candidates=[replace(each, rank=i + 1) for i, each in enumerate(ranked)] + [c for c in candidates if c.remark],
        tightening=_tightening(entries, ranked, basis) if first.kind == "capacity" else [],
        differences={
            key: dict(zip((entry.name for entry in entries), values, strict=True))
            for key, values in differences([result.manifest for result in results]).items()
        },
        warnings=warnings,
        notes=list(first.manifest.scenario.get("assumptions", ())),
    )


def _answer(ranked: Sequence[Contestant], leaders: Sequence[str], basis: Basis, axis: Axis | None) -> str:
    def told(each: Contestant) -> str:
        if axis:
            per = {"price": " for each unit of its price", "gpu": " for each GPU"}.get(basis, "")
            return f"{format_number(_merit(each, basis)[0])} {axis.unit}{per}"
        return {
            "price": f"{format_number(each.cost_per_million_tokens)} for a million tokens",
            "gpu": f"{format_number(each.capacity_per_gpu_rps)} requests/s a GPU",
            "replica": f"{format_number(each.capacity_rps)} requests/s",
            "latency": f"a p99 E2E of {format_duration((each.p99_ms or 0) / 1000)}",
        }[basis]

    if not ranked:
        return "No candidate has a figure to rank."
    if len(leaders) > 1:
        named = [f"{each.name} ({told(each)})" for each in ranked if each.name in leaders]
        return f"It is too close to call between {', '.join(named[:-1])} and {named[-1]}."
    next_best = f"; next is {ranked[1].name}, at {told(ranked[1])}" if len(ranked) > 1 else ""
    return f"The best is {ranked[0].name}, at {told(ranked[0])}{next_best}."
