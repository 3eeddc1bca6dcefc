"""The curve of the whole workload: the twin's, moved to pass through what was measured."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from replayer.analysis.curve import FEWEST_FOR_P99, PERCENTILES, value_at
from replayer.analysis.flow import throughput_rps
from replayer.analysis.groups import INPUT_BUCKETS, input_buckets
from replayer.analysis.results import CurvePoint, Point, Tier
from replayer.analysis.samples import tidy
from replayer.analysis.speculation import total
from replayer.capacity.comparison import Comparison
from replayer.capacity.knee import find_knee
from replayer.capacity.loads import Sample, at_rate
from replayer.capacity.periods import nearness
from replayer.capacity.prediction import Prediction, TwinRun, metrics_of, samples_of
from replayer.capacity.split_twin import SplitTwin, unstaged
from replayer.capacity.twin import Twin
from replayer.core.metrics import TIMES
from replayer.core.tables import Plan

_SHARES = (0.08, 0.16, 0.3, 0.45, 0.6, 0.73, 0.85, 0.93, 1.06, 1.15, 1.3, 1.5)
_REACH = 0.35  # in log level: how far a measured point bends the curve


def predicted_curve(
    prediction: Prediction, around: float, saturation: float | None
) -> list[tuple[CurvePoint, dict[str, float]]]:
    """It goes on past a tight SLO, since the knee does not depend on that."""
    passing = [level for level in prediction.known if 0.97 * around < level <= around]
    levels = [max(passing, default=around), *(around * share for share in _SHARES)]
    while saturation and levels[-1] < min(1.1 * saturation, 30 * around):
        levels.append(min(levels[-1] * (1.25 if levels[-1] > 0.4 * saturation else 1.7), 1.15 * saturation))
    found = {level: predicted_point(prediction, level) for level in set(map(prediction.loads.snap, levels))}
    for _ in range(2):  # a sharp knee needs close neighbours
        levels = sorted(found)
        if bend := knee([found[level][0] for level in levels]):
            high = min((level for level in levels if level >= bend[0]), default=levels[-1])
            low = levels[max(levels.index(high) - 1, 0)]
            if high > 1.03 * low and found[high][0].p99_ms[bend[1]] > 2 * found[low][0].p99_ms[bend[1]]:
                middle = prediction.loads.snap(math.sqrt(low * high))
                found[middle] = predicted_point(prediction, middle)
    return [found[level] for level in sorted(found)]


def _digits(value: float) -> float | None:
    return float(f"{value:.5g}") if math.isfinite(value) else None


def predicted_point(prediction: Prediction, level: float) -> tuple[CurvePoint, dict[str, float]]:
    """Also gives the share of requests that miss, for each length of prompt."""
    played = prediction.played(level)
    columns, weights, everyone = played.columns, played.weights, np.ones(played.columns.size, bool)
    percentiles, p99s = {}, {}
    for metric in metrics_of(columns):
        samples = samples_of(columns, metric, everyone, weights)
        if len((succeeded := samples.where(np.isfinite(samples.values))).values):
            shares = np.array(PERCENTILES) / 100 - 1e-12
            seconds = np.quantile(samples.values, shares, method="inverted_cdf", weights=samples.weights)
            percentiles[metric] = [_digits(1000 * each) for each in seconds]
            p99s[metric] = _digits(1000 * succeeded.quantile(0.99)) or 0.0
    missed = nearness(played, prediction.slos)[played.ids] > 0.5
    rate_rps, done = _rates(prediction, played, level)
    gauges = columns.run.metrics
    load = {} if gauges is None or not len(gauges) else gauges[["running", "waiting", "kv_usage"]].mean().to_dict()
    buckets = input_buckets(columns)
    point = CurvePoint(
        level=level,
        rate_rps=rate_rps,
        throughput_rps=rate_rps * done,
        goodput_rps=rate_rps * min(done, float(np.average(~missed, weights=weights))),
        failed_share=float(np.average(columns.failed, weights=weights)),
        p99_ms=p99s,
        percentiles_ms=percentiles,
        slo_ms={
            str(slo): _digits(1000 * played.samples(slo).quantile(1 - slo.allowed))
            for slo in prediction.slos
            if slo.metric != "errors"
        },
        e2e_mean_ms=_digits(1000 * columns.measured("e2e")[columns.ok].mean()) if columns.ok.any() else None,
        input_tokens=float(np.average(columns["input_tokens"], weights=weights)),
        output_tokens=float(np.average(columns["output_tokens"], weights=weights)),
        running=_digits(load.get("running", math.nan)),
        waiting=_digits(load.get("waiting", math.nan)),
        kv_usage=_digits(load.get("kv_usage", math.nan)),
        cached_share=_cached_share(played),
        task_mean_ms=_task_mean_ms(played),
    )
    tiers = {
        name: float(missed[own].mean()) for name in INPUT_BUCKETS if (own := np.asarray(buckets == name)).sum() >= 50
    }
    return point, tiers


def _cached_share(played: TwinRun) -> float | None:
    columns = played.columns
    if "shared_tokens" not in columns.rows or np.isnan(columns["cached_tokens"]).all():
        return None
    weights = columns.ok * (1 if played.weights is None else played.weights)
    return _digits(np.nansum(columns["cached_tokens"] * weights) / (columns["input_tokens"] @ weights))


def _task_mean_ms(played: TwinRun) -> float | None:
    if "task" not in played.plan.rows:
        return None
    done = samples_of(played.columns, "task", played.columns.succeeded("task"), played.weights)
    return _digits(1000 * float(np.average(done.values, weights=done.weights))) if len(done.values) else None


def _rates(prediction: Prediction, played: TwinRun, level: float) -> tuple[float, float]:
    """The offered rate, and the share of it that was completed meanwhile."""
    columns, plan = played.columns, played.plan
    if plan.concurrency:
        ends_s = np.sort(columns["end_s"])[: columns.size - plan.concurrency]
        return len(ends_s) / float(ends_s[-1]), float(columns.ok.mean())
    offered_rps = columns.size / plan.duration_s
    done = min((throughput_rps(columns, (0, plan.duration_s), overloaded=False) or 0) / offered_rps, 1)
    return level if prediction.loads.axis.is_rate else offered_rps, done


def steady(plan: Plan, rate_rps: float) -> Plan:
    """The same requests as a Poisson process."""
    random, rows = np.random.default_rng(0), plan.rows
    if "session" not in rows and plan.prefixes is None:  # their order would matter
        rows = rows.iloc[random.permutation(len(rows))].reset_index(drop=True)
    starts = np.ones(len(rows), bool)
    if "task" in rows:
        starts = (np.diff(rows["task"], prepend=-1) != 0) | (plan.column("task") < 0)
    due_s = np.sort(random.uniform(0, plan.duration_s, starts.sum()))[np.cumsum(starts) - 1]
    return at_rate(replace(plan, rows=rows.assign(due_s=due_s), peak_s=None), rate_rps)


def saturation_rps(prediction: Prediction, near: float) -> float | None:
    """What the twin completes when it has more than it can do."""
    twin, plan = prediction.twin, prediction.sample(prediction.loads.snap(near)).plan
    plan = replace(plan, rows=plan.rows.head(6_000), duration_s=float(plan.rows["due_s"].head(6_000).max()))
    if not isinstance(twin, SplitTwin):
        return _saturation_rps(twin, plan, near)
    (endpoints, which), rates_rps = plan.by_endpoint(), []
    for number, endpoint in enumerate(endpoints):
        own, share = (
            replace(plan, rows=unstaged(plan)[which == number].reset_index(drop=True)),
            np.mean(which == number),
        )
        rates_rps.append((_saturation_rps(twin.parts[endpoint], own, near * share) or 0) / share)
    return min(filter(None, rates_rps), default=None)


def _saturation_rps(twin: Twin, plan: Plan, near: float) -> float | None:
    best = 0.0
    for users in (16, 64, 256, 1024):
        columns = TwinRun(twin, Sample(replace(steady(plan, 1e6), concurrency=users)), ()).columns
        ends_s = np.sort(columns["end_s"][columns.ok])
        ends_s = ends_s[ends_s < columns.due_s.max()][users // 2 :]
        if columns.failed.mean() > 0.5:  # it refuses what it cannot hold, and a closed loop then only spins
            return _shedding_rps(twin, plan, best or near)
        if len(ends_s) < 100 or not np.ptp(ends_s):
            return None
        if (rate_rps := len(ends_s) / float(np.ptp(ends_s))) < 1.5 * best:
            return max(rate_rps, best)
        best = rate_rps
    return None


def _shedding_rps(twin: Twin, plan: Plan, near_rps: float) -> float | None:
    columns = TwinRun(twin, Sample(steady(replace(plan, concurrency=None), 6 * near_rps)), ()).columns
    return float(columns.ok.sum() / np.ptp(columns.due_s)) or None


def moved(point: CurvePoint, factor: float, *, is_rate: bool) -> CurvePoint:
    rates = {
        name: getattr(point, name) * (factor if is_rate else 1)
        for name in ("rate_rps", "throughput_rps", "goodput_rps")
    }
    return structs.replace(
        point, level=float(f"{point.level * factor:.5g}"), **{k: float(f"{v:.5g}") for k, v in rates.items()}
    )


def measured_points(
    raw: Sequence[CurvePoint], comparisons: Sequence[Comparison], limit: float, *, is_rate: bool
) -> list[Point]:
    """A period is busier or quieter than the whole. So its point is the twin's whole, times measured over predicted."""
    groups: list[list[Comparison]] = []
    for each in sorted(comparisons, key=lambda each: each.recording.level):
        if groups and each.recording.level < 1.03 * groups[-1][0].recording.level:
            groups[-1].append(each)
        else:
            groups.append([each])
    return [_measured_point(raw, group, limit, is_rate=is_rate) for group in groups]


def _measured_point(raw: Sequence[CurvePoint], group: Sequence[Comparison], limit: float, *, is_rate: bool) -> Point:
    sizes = np.array([each.recording.columns.size for each in group])
    level = float(f"{np.average([each.recording.level for each in group], weights=sizes):.4g}")
    ratios: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for each, size in zip(group, sizes.tolist(), strict=True):
        for metric, ratio in each.tail_ratios().items():
            ratios[metric].append((math.log(ratio), size))

    def p99_ms(metric: str) -> float | None:
        whole_ms = value_at(raw, level, lambda point: point.p99_ms.get(metric))
        if not whole_ms or metric not in ratios or sizes.sum() < FEWEST_FOR_P99:
            return None
        logs, weights = zip(*ratios[metric], strict=True)
        return _digits(whole_ms * math.exp(np.average(logs, weights=weights)))

    def share(name: str) -> float:
        return value_at(raw, level, lambda point: getattr(point, name) / point.rate_rps + 1e-9) or 0.0

    failed_share = float(sum(each.recording.columns.failed.sum() for each in group) / sizes.sum())
    rate_rps = level if is_rate else value_at(raw, level, lambda point: point.rate_rps) or 0.0
    done_rps = rate_rps * min(share("throughput_rps"), 1 - failed_share)
    return Point(
        rate_rps=tidy(rate_rps) or 0.0,
        level=level,
        verdict="pass" if level <= limit else "fail",
        steps=sorted(each.recording.number for each in group),
        requests=int(sizes.sum()),
        at_least=False,
        **{f"{metric}_p99_ms": p99_ms(metric) for metric in TIMES},
        throughput_rps=_digits(done_rps),
        goodput_rps=_digits(min(rate_rps * share("goodput_rps"), done_rps)),
        failed_share=failed_share,
        input_tokens_per_s=_digits(done_rps * (value_at(raw, level, lambda point: point.input_tokens) or 0)),
        output_tokens_per_s=_digits(done_rps * (value_at(raw, level, lambda point: point.output_tokens) or 0)),
        speculation=total(each.recording.drafts for each in group).figures,
    )


def through(
    curve: Sequence[CurvePoint], points: Sequence[Point], level_error: float, misfit: float
) -> list[CurvePoint]:
    """Bent towards the measured points, never falling, and with a band of two standard errors."""
    from scipy.optimize import isotonic_regression

    places = np.log([point.level for point in curve])
    found = [structs.replace(p, p99_ms={}, percentiles_ms={}, slo_ms=dict(p.slo_ms), p99_band_ms={}) for p in curve]
    for metric in (metric for metric in TIMES if all(metric in point.p99_ms for point in curve)):
        logs = np.log([max(point.p99_ms[metric], 1e-3) for point in curve])
        seen = [(math.log(p.level), math.log(ms), p.requests) for p in points if (ms := getattr(p, f"{metric}_p99_ms"))]
        bend, doubt = np.zeros(len(curve)), np.full(len(curve), misfit)
        if seen:
            at, values, sizes = np.array(seen).T
            errors = values - np.interp(at, places, logs)
            weights = np.exp(-0.5 * ((places[:, None] - at) / _REACH) ** 2) * np.sqrt(sizes / sizes.mean())
            bend = weights @ errors / (weights.sum(axis=1) + 0.3)
            scatter = float(np.std(errors - np.interp(at, places, bend)))
            doubt = np.hypot(scatter / np.sqrt(1 + weights.sum(axis=1)), misfit / (1 + 3 * weights.sum(axis=1)))
        smooth = isotonic_regression(logs + bend).x
        low, high = (np.interp(places + 2 * way * level_error, places, smooth) + 2 * way * doubt for way in (-1, 1))
        for i, (point, old) in enumerate(zip(found, curve, strict=True)):
            ratio = math.exp(smooth[i] - logs[i])
            point.p99_ms[metric] = _digits(math.exp(smooth[i])) or 0.0
            point.p99_band_ms[metric] = _digits(math.exp(low[i])) or 0.0, _digits(math.exp(high[i])) or 0.0
            point.percentiles_ms[metric] = [ms and _digits(ms * ratio) for ms in old.percentiles_ms[metric]]
    return found


def knee(curve: Sequence[CurvePoint]) -> tuple[float, str] | None:
    """The lower of the knees in TTFT and in E2E, and which it is. A live session's E2E is its speaker's doing."""
    found, known = [], set.intersection(*(set(point.p99_ms) for point in curve))
    live = "final" in known
    for metric in filter(known.__contains__, ("ttft", "final" if live else "e2e")):
        p99s_ms = [point.p99_ms[metric] for point in curve]
        usual_ms = p99s_ms[0] if live else curve[0].e2e_mean_ms or 0
        if level := find_knee([point.level for point in curve], p99s_ms, usual_ms):
            found.append((level, metric))
    return min(found, default=None)


def tiers(curve: Sequence[CurvePoint], misses: Sequence[Mapping[str, float]], allowed: float) -> list[Tier]:
    """For each length of prompt, the load from which more of its requests miss than the SLOs allow."""
    loads = [float(f"{point.rate_rps * (point.input_tokens + point.output_tokens):.4g}") for point in curve]
    found = []
    for name in (name for name in INPUT_BUCKETS if any(name in each for each in misses)):
        known = [(load, each[name] > allowed) for load, each in zip(loads, misses, strict=True) if name in each]
        breaks = min((load for load, broke in known if broke), default=None)
        holds = max((load for load, _ in known if load < (breaks or math.inf)), default=None)
        found.append(Tier(input_tokens=name, holds_to_tokens_per_s=holds, breaks_at_tokens_per_s=breaks))
    return found
