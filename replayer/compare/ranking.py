"""Rank candidates on one workload, by what each gives for its price."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import astuple, replace

from replayer.analysis.conclude import FORMAT_1, marked
from replayer.analysis.curve import by_level, value_at
from replayer.analysis.results import CapacityResult, Range, RunResult, Summary
from replayer.analysis.samples import Columns, tidy
from replayer.compare.comparable import SAME_SHARE, adjusted_share, differences, text_warnings
from replayer.compare.entry import Entry
from replayer.compare.merit import divisor_of, leaders_of, merit_of, with_tie_interval
from replayer.compare.result import Basis, CompareResult, LoadPoint, RankedCandidate
from replayer.compare.sweep import Predicted
from replayer.compare.tightening import under_tighter_slos
from replayer.core.labels import figure
from replayer.core.slo import parse_slos
from replayer.core.units import HOUR_S, format_number, four_digits
from replayer.report.wording import latency, money
from replayer.results.manifest import Axis
from replayer.results.store import load_run


class _OperatingPoint(NamedTuple):
    """One replica at its capacity, or at the load of its run."""

    rate_rps: float
    good_rps: float
    input_tokens: float  # of each request
    output_tokens: float
    steps: Sequence[Summary]  # those nearest to it


def rank(
    entries: Sequence[Entry],
    currency: str,
    warnings: Sequence[str] = (),
    predicted: Sequence[tuple[str, Predicted]] = (),
) -> CompareResult:
    """What is only `predicted` is listed and drawn, and has no rank."""
    results, first, basis = [entry.result for entry in entries], entries[0].result, _basis(entries)
    streamed = all(any(trial.step.ttft_ms.p99 for trial in entry.trials) for entry in entries)
    usual = "final" if all(trial.step.only_kind == "realtime" for trial in entries[0].trials) else "e2e"
    metric = _binding_metric(results) if streamed and first.kind == "capacity" else usual
    some_pass = any(result.kind == "run" and result.verdict == "pass" for result in results)
    candidates = [_candidate(entry, metric, basis, some_pass=some_pass) for entry in entries]
    candidates = [with_tie_interval(each, entry, entries) for each, entry in zip(candidates, entries, strict=True)]
    candidates = _with_frontier(candidates + [_predicted(*each, entries[0], metric, basis) for each in predicted])
    candidates, unmeasured = candidates[: len(entries)], candidates[len(entries) :]
    unranked = [each for each in candidates if each.remark]
    ranked = sorted((each for each in candidates if not each.remark), key=lambda each: -merit_of(each, basis).value)
    leaders = leaders_of({each.name: merit_of(each, basis) for each in ranked})
    simulated = any(result.simulated for result in results)
    return CompareResult(
        format=first.format,
        simulated=simulated,
        answer=marked(simulated, _answer(ranked, leaders, basis, entries[0].axis, currency, metric)),
        workload=first.manifest.workload.name,
        of=first.kind,
        slo=first.slo,
        basis=basis,
        currency=currency,
        axis=entries[0].axis,
        metric=metric,
        all_failed=all(
            each.finding == "everything_failed" if each.kind == "capacity" else each.verdict == "fail"
            for each in results
        ),
        winner=leaders[0] if len(leaders) == 1 else None,
        too_close_to_call=leaders if len(leaders) > 1 else [],
        candidates=[replace(each, rank=i + 1) for i, each in enumerate(ranked)] + unmeasured + unranked,
        tightening=list(under_tighter_slos(entries, ranked, basis)) if first.kind == "capacity" else [],
        differences=differences({entry.name: entry.result.manifest for entry in entries}),
        warnings=[*warnings, *(f"{each.name} is not ranked. {each.remark}" for each in unranked), *_warnings(entries)],
        notes=list(first.manifest.scenario.get("assumptions", ())),
    )


def _scales_with_replicas(axis: Axis | None) -> bool:
    """Twice the replicas take twice the users, but not prompts of twice the length."""
    return axis is None or axis.name == "concurrency"


def _basis(entries: Sequence[Entry]) -> Basis:
    if entries[0].result.kind == "run":
        return "latency"
    if not _scales_with_replicas(entries[0].axis):
        return "replica"
    if all(figure(entry.labels, "price") for entry in entries):
        return "price"
    return "gpu" if all(figure(entry.labels, "gpus") for entry in entries) else "replica"


def _binding_metric(results: Sequence[CapacityResult | RunResult]) -> str:
    """The one that came nearest its bound at any candidate's capacity."""
    searches = [each for each in results if each.kind == "capacity"]
    for slo in parse_slos(each.binding_slo for each in searches if each.binding_slo):
        if slo.metric not in ("queue", "errors"):
            return slo.metric
    used = [
        (check.observed_ms / check.bound_ms, check.metric)
        for search in searches
        for step in search.steps
        if step.level == search.levels["capacity"]
        for check in step.checks
        if check.observed_ms and check.bound_ms and check.metric != "queue"
    ]
    return max(used, default=(0, "ttft"))[1]


def _candidate(entry: Entry, metric: str, basis: Basis, *, some_pass: bool) -> RankedCandidate:
    result = entry.result
    candidate = RankedCandidate(name=entry.name, simulated=result.simulated, labels=entry.labels)
    if entry.excluded:
        return replace(candidate, remark=entry.excluded)
    if result.kind == "capacity":
        candidate = replace(candidate, curve=_load_points(entry, result, metric, divisor_of(entry.labels, basis)))
        return _at_capacity(candidate, entry, result, metric)
    invalid = result.verdict == "invalid" or result.partial
    # Latencies are of successes, so a server that turns work away would look quick.
    failed = entry.trials[0].failed_share > 0.01 or (result.slo and result.verdict == "fail" and some_pass)
    if invalid or failed or not result.goodput_rps or not result.throughput_rps:
        return replace(candidate, remark=result.answer)
    rate_rps, good_rps = result.throughput_rps / entry.replicas, result.goodput_rps / entry.replicas
    candidate = replace(candidate, capacity_rps=tidy(good_rps), p99_interval_ms=_p99_interval_ms(result, metric))
    return _with_costs(candidate, entry, _OperatingPoint(rate_rps, good_rps, *_mean_tokens(result), [result]), metric)


def _predicted(name: str, predicted: Predicted, like: Entry, metric: str, basis: Basis) -> RankedCandidate:
    level, interval, curve = four_digits(predicted.level), tuple(map(four_digits, predicted.interval)), predicted.curve
    row = RankedCandidate(name=name, simulated=like.result.simulated, labels={}, source="predicted")
    if not level:
        return replace(row, remark="It is predicted to miss the SLO at any load.")
    assert like.result.kind == "capacity"
    figures = {"level": level, "level_interval": interval} if like.axis else {"capacity_interval_rps": interval}
    rate_rps = level if like.result.axis.is_rate else value_at(curve, level, lambda point: point.rate_rps) or 0
    tokens = value_at(curve, level, lambda point: point.input_tokens + point.output_tokens) or 0
    return replace(
        row,
        capacity_rps=tidy(rate_rps),
        total_tokens_per_s=tidy(rate_rps * tokens) or None,
        p99_ms=value_at(curve, level, lambda point: point.p99_ms.get(metric)),
        curve=_load_points(
            like, replace(like.result, estimated_curve=list(curve)), metric, divisor_of(like.labels, basis)
        ),
        **figures,
    )


def _at_capacity(candidate: RankedCandidate, entry: Entry, search: CapacityResult, metric: str) -> RankedCandidate:
    if search.capacity_rps is None or search.partial:
        return replace(candidate, remark=search.answer)
    level, levels, curve = search.levels["capacity"] or 1, by_level(entry.trials), search.estimated_curve
    steps = [trial.step for trial in levels[min(levels, key=lambda each: abs(each - level))]] if levels else []
    rate_rps = search.capacity_rps / entry.replicas
    good = value_at(curve, level, lambda point: point.goodput_rps / point.rate_rps)
    good_rps = rate_rps * (good or float(np.mean([step.attainment or 0 for step in steps])))
    inputs, outputs = ((each or 0) / search.capacity_rps for each in astuple(search.tokens_per_s["capacity"]))
    p99_ms = value_at(curve, level, lambda point: point.p99_ms.get(metric))
    candidate = replace(candidate, capacity_rps=tidy(rate_rps), p99_ms=p99_ms)
    if entry.axis:
        low, high = (entry.replica_level(each) or 0 for each in search.capacity_interval or (level, level))
        candidate = replace(candidate, level=entry.replica_level(level), level_interval=(low, high))
    else:
        low, high = (each / entry.replicas for each in search.capacity_interval_rps or (0, 0))
        candidate = replace(candidate, capacity_interval_rps=(low, high))
    return _with_costs(candidate, entry, _OperatingPoint(rate_rps, good_rps, inputs, outputs, steps), metric)


def _with_costs(candidate: RankedCandidate, entry: Entry, at: _OperatingPoint, metric: str) -> RankedCandidate:
    price, gpus, watts = (figure(entry.labels, key) for key in ("price", "gpus", "watts"))
    tokens_per_s = at.rate_rps * (at.input_tokens + at.output_tokens)
    measured_w = [s.server.gpu_power_w / entry.replicas for s in at.steps if s.server and s.server.gpu_power_w]
    watts = float(np.mean(measured_w)) if measured_w else watts
    p99s_ms = [ms for step in at.steps if (ms := getattr(step, f"{metric}_ms").p99) is not None]

    def cost(count: float, per_s: float) -> float | None:
        return tidy(price * count / (HOUR_S * per_s)) if price and per_s else None

    result = entry.result
    if result.kind == "run":
        amounts = result.items_per_s, result.audio_s_per_s
    else:
        amounts = result.capacity_items_per_s, result.capacity_audio_s_per_s or result.capacity_sessions
    items_per_s, audio_s_per_s = ((each or 0) / entry.replicas for each in amounts)
    return replace(
        candidate,
        items_per_s=tidy(items_per_s) or None,
        audio_s_per_s=tidy(audio_s_per_s) or None,
        cost_per_audio_hour=cost(HOUR_S, audio_s_per_s),
        capacity_per_gpu_rps=tidy((candidate.capacity_rps or 0) / gpus) if gpus and not candidate.level else None,
        total_tokens_per_s=tidy(tokens_per_s) or None,
        cost_per_million_tokens=cost(1e6, tokens_per_s),
        cost_per_million_output_tokens=cost(1e6, at.rate_rps * at.output_tokens),
        cost_per_thousand_good_requests=cost(1e3, at.good_rps),
        tokens_per_joule=tidy(tokens_per_s / watts) if watts and tokens_per_s else None,
        energy="measured" if measured_w else "estimated" if watts else None,
        p99_ms=candidate.p99_ms or (tidy(np.mean(p99s_ms)) if p99s_ms else None),
    )


def _mean_tokens(step: Summary) -> tuple[float, float]:
    if step.audio_s_per_s:  # its tokens are only estimated
        return 0.0, 0.0
    return step.lengths.mean.input or 0.0, step.lengths.mean.output or 0.0


def _load_points(entry: Entry, search: CapacityResult, metric: str, divisor: float) -> list[LoadPoint]:
    """A load that the server does not keep up with has no cost."""
    points, levels = [], by_level(entry.trials)
    has_tokens = not any(trial.step.audio_s_per_s for trial in entry.trials)

    def add(level: float, rate_rps: float, p99_ms: float | None, tokens: float, *, sustained: bool) -> None:
        if p99_ms:
            replica_rps, on_axis = rate_rps / entry.replicas, entry.replica_level(level)
            cost = tidy(1e6 * divisor / (HOUR_S * replica_rps * tokens)) if sustained and has_tokens else None
            points.append(LoadPoint(rate_rps=tidy(replica_rps) or 0, level=on_axis, p99_ms=p99_ms, cost=cost))

    for p in search.estimated_curve:
        sustained = p.throughput_rps > 0.98 * p.rate_rps
        add(p.level, p.rate_rps, p.p99_ms.get(metric), p.input_tokens + p.output_tokens, sustained=sustained)
    for measured in () if search.estimated_curve else search.curve:
        if trials := levels.get(measured.level):
            sustained = measured.failed_share < 0.01 and not any(t.saturated or t.step.partial for t in trials)
            p99_ms, tokens = getattr(measured, f"{metric}_p99_ms"), sum(_mean_tokens(trials[0].step))
            add(measured.level, measured.rate_rps, p99_ms, tokens, sustained=sustained)
    return points


def _p99_interval_ms(result: RunResult, metric: str) -> Range | None:
    """About 90%, from ten consecutive sections, since neighbouring latencies are correlated."""
    run = load_run(Path(result))
    samples = Columns(run, run.rows["measured"].to_numpy(bool)).samples(metric)
    samples = samples.where(np.isfinite(samples.values))
    p99, parts = samples.quantile(0.99), [samples.where((samples.place * 10).astype(int) == i) for i in range(10)]
    logs = np.log([part.quantile(0.99) / p99 for part in parts if len(part.values)]) if p99 > 0 else np.empty(0)
    if len(logs) < 2:
        return None
    margin = float(np.exp(1.833 * np.sqrt((logs**2).sum() / (len(logs) - 1) / len(logs))))
    return round(1000 * p99 / margin, 3), round(1000 * p99 * margin, 3)


def _with_frontier(candidates: list[RankedCandidate]) -> list[RankedCandidate]:
    priced = [(point.cost, point.p99_ms) for each in candidates for point in each.curve if point.cost]

    def placed(point: LoadPoint) -> LoadPoint:
        own = point.cost or np.inf, point.p99_ms
        beaten = any(other != own and other[0] <= own[0] and other[1] <= own[1] for other in priced)
        return replace(point, on_frontier=bool(point.cost) and not beaten)

    return [replace(each, curve=list(map(placed, each.curve))) for each in candidates]


def _warnings(entries: Sequence[Entry]) -> Iterator[str]:
    first, unpriced = entries[0], [entry.name for entry in entries if not figure(entry.labels, "price")]
    if len(unpriced) < len(entries):
        if first.axis and not _scales_with_replicas(first.axis):
            yield f"Prices play no part in the ranking, since the searches raised {first.axis.name} and not the rate."
        elif unpriced:
            yield f"Prices play no part in the ranking, since there is none for {', '.join(unpriced)}."
    if len({entry.result.simulated for entry in entries}) > 1:
        yield "Some candidates are simulated and others measured. Measure them all before you buy."
    yield from text_warnings(entry.result.manifest for entry in entries)
    least_share = min(adjusted_share(entry.result.manifest) for entry in entries)
    for entry in entries:
        if (share := adjusted_share(entry.result.manifest)) > least_share + SAME_SHARE and not entry.excluded:
            yield f"{entry.name} had an easier load: {share:.1%} of the requests did not fit its context limit."
        if entry.trials and abs((entry.trials[-1].step.lengths.ratio.output or 1) - 1) > 0.05:
            yield f"{entry.name} did not write the planned number of tokens, so its load was not the same."
    if first.result.kind == "capacity" and first.result.meaning == "format_1":
        yield FORMAT_1


def _answer(
    ranked: Sequence[RankedCandidate],
    leaders: Sequence[str],
    basis: Basis,
    axis: Axis | None,
    currency: str,
    metric: str,
) -> str:
    def score(each: RankedCandidate) -> str:
        if axis:
            per = {"price": f" per {currency} an hour", "gpu": " per GPU"}.get(basis, "")
            return f"{format_number(merit_of(each, basis).value)} {axis.unit}{per}"
        cost, unit = each.cost_per_million_tokens, "million tokens"
        if each.cost_per_audio_hour:
            cost, unit = each.cost_per_audio_hour, "hour of audio"
        return {
            "price": f"{money(cost, currency)} per {unit}",
            "gpu": f"{format_number(each.capacity_per_gpu_rps)} requests/s per GPU",
            "replica": f"{format_number(each.capacity_rps)} requests/s",
            "latency": f"a p99 {'E2E' if metric == 'e2e' else 'time to the final text'} of {latency(each.p99_ms)}",
        }[basis]

    if not ranked:
        return "No candidate could be ranked. The warnings give the reason for each."
    if len(leaders) > 1:
        named = [f"{each.name} ({score(each)})" for each in ranked if each.name in leaders]
        is_wide = any(low * 1.2 < high for each in ranked for low, high in [each.tie_interval or (1, 1)])
        why = " The gap is within the simulator's error, so measure them." if is_wide else ""
        return f"It is too close to call between {', '.join(named[:-1])} and {named[-1]}.{why}"
    runner_up = f" Next is {ranked[1].name}, at {score(ranked[1])}." if len(ranked) > 1 else ""
    return f"The best is {ranked[0].name}, at {score(ranked[0])}.{runner_up}"
