"""The demand on a fleet, from a plan or from a profile."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from replayer.analysis.flow import peak_rps
from replayer.capacity.supply import Supply, counted_ratio
from replayer.core.errors import InputError
from replayer.core.tables import UNLABELLED, Floats, Plan, Trace
from replayer.core.units import parse_duration
from replayer.fleet.terms import Demand, Tenant
from replayer.traffic.profile.result import Peaks, ProfileResult

USUAL_WINDOW_S = 300.0
BURST_S = 10.0
_MOST_STEPS = 2016
_MOST_TENANTS = 50


def burstier(demand: Demand, peaks_rps: Mapping[float, float], bursts: Sequence[tuple[float, float]]) -> Demand:
    """The demand by a shorter window, if over that one it peaks far more than the measured workload did."""
    lengths_s, ratios = np.log([each[0] for each in bursts]), [each[1] for each in bursts]
    found = demand
    for window_s, rate_rps in peaks_rps.items():
        if bursts and bursts[0][0] / 2 <= window_s < (demand.window_s or 0):
            ratio = round(float(np.interp(np.log(window_s), lengths_s, ratios)), 4)
            if rate_rps / ratio > max(1.15 * demand.peak_rps, found.peak_rps):
                found = replace(demand, peak_rps=rate_rps / ratio, window_s=window_s, counted_ratio=ratio)
    return found


def less_counted(demand: Demand, supply: Supply) -> Demand:
    """So that no peak counts twice. A demand no longer than its window has only a mean, which stands."""
    window_s = demand.window_s or USUAL_WINDOW_S
    ratio = counted_ratio(supply, window_s)
    if ratio == 1 or demand.counted_ratio > 1 or (demand.duration_s and window_s > demand.duration_s / 1.05):
        return demand
    peak_rps = max(demand.peak_rps / ratio, demand.mean_rps or 0)
    return replace(demand, peak_rps=peak_rps, window_s=window_s, counted_ratio=demand.peak_rps / peak_rps)


def of_plan(plan: Plan, source: str, window_s: float | None, recorded: Trace | None) -> Demand:
    """`recorded` is the trace, if the plan keeps its clock."""
    if not plan.duration_s:
        raise InputError(f"The requests of {source} all arrive at once, so it has no rate. Use a longer trace.")
    rows, duration_s = plan.rows, plan.duration_s
    due_s, inputs, outputs = (plan.column(name) for name in ("due_s", "input_tokens", "output_tokens"))
    window_s = min(window_s or USUAL_WINDOW_S, duration_s)

    def rates(step_s: float, weights: Floats | None = None) -> Floats:
        count = max(1, int(duration_s / step_s + 1e-9))
        return np.bincount((due_s / step_s).astype(np.int64), weights, count)[:count] / step_s

    step_s = max(min(window_s, 60.0, duration_s / 10), duration_s / _MOST_STEPS)
    regions = None
    if recorded is not None and "region" in recorded.rows and recorded.rows["region"].notna().any():
        sent = recorded.rows[recorded.rows["output_tokens"] > 0]
        times = sent["arrival_s"].groupby(sent["region"].astype("string").fillna(UNLABELLED))
        regions = {str(name): peak_rps(each.to_numpy(), window_s) * len(rows) / len(sent) for name, each in times}
    sums = rows.assign(tokens=inputs + outputs).groupby("tenant", observed=True)["tokens"].agg(["size", "sum"])
    shares = (sums / sums.sum()).sort_values("sum", ascending=False)
    tenants = [Tenant(name=str(name), request_share=n, token_share=t) for name, n, t in shares.itertuples()]
    if rest := tenants[_MOST_TENANTS:]:
        together = sum(each.request_share for each in rest), sum(each.token_share or 0 for each in rest)
        tenants[_MOST_TENANTS:] = [Tenant(name="(others)", request_share=together[0], token_share=together[1])]
    shared = plan.prefixes is not None or "history" in rows
    return Demand(
        source=source,
        peak_rps=max(peak_rps(due_s, window_s), len(rows) / duration_s),
        window_s=window_s,
        mean_rps=len(rows) / duration_s,
        burst_rps=peak_rps(due_s, BURST_S) if window_s > BURST_S else None,
        duration_s=duration_s,
        start_unix_s=recorded.start_unix_s if recorded else None,
        step_s=step_s,
        rates_rps=tuple(rates(step_s).round(6).tolist()),
        region_peaks_rps=regions,
        tenants=tuple(tenants),
        input_tokens=float(inputs.mean()),
        output_tokens=float(outputs.mean()),
        input_tokens_p95=float(np.percentile(inputs, 95)),
        output_tokens_p95=float(np.percentile(outputs, 95)),
        prefill_tokens_per_s=float(np.percentile(rates(window_s, inputs), 95)),
        decode_tokens_per_s=float(np.percentile(rates(window_s, outputs), 95)),
        prefix_hit_rate=float(plan.shared_tokens.sum() / inputs.sum()) if shared else None,
    )


def of_profile(profile: ProfileResult, window_s: float | None) -> Demand:
    """A profile has peaks for a few windows only. The next shorter one errs high."""
    known = {parse_duration(name): name for name, rate in profile.peak_rps.items() if rate}
    if not known:
        raise InputError(f"The profile of {profile.source} has no peak rate. Profile a longer stretch.")
    length_s = max((each for each in known if each <= 1.05 * (window_s or USUAL_WINDOW_S)), default=min(known))
    series = profile.series

    def peak(peaks: Peaks | None) -> float:
        return (peaks or {}).get(known[length_s]) or 0.0

    def p95(values: Iterable[float | None] | None) -> float | None:
        rates = np.array([value for value in values or () if value is not None])
        if not series or not len(rates):
            return None
        width = int(np.clip(math.floor(length_s / series.step_s), 1, len(rates)))
        return float(np.percentile(rates[: len(rates) // width * width].reshape(-1, width).mean(axis=1), 95))

    tenants = profile.groups.get("tenant", [])
    return Demand(
        source=profile.source,
        peak_rps=peak(profile.peak_rps),
        window_s=length_s,
        mean_rps=profile.rate_rps,
        burst_rps=profile.peak_rps.get("10s") if length_s > BURST_S else None,
        duration_s=profile.duration_s,
        start_unix_s=profile.start_unix_s and profile.start_unix_s + (series.start_s if series else 0),
        step_s=series.step_s if series else None,
        rates_rps=tuple(series.rate_rps) if series else (),
        region_peaks_rps={group.name: peak(group.peak_rps) for group in profile.groups.get("region", [])} or None,
        tenants=tuple(Tenant(name=g.name, request_share=g.request_share, token_share=g.token_share) for g in tenants),
        input_tokens=profile.input_tokens.mean,
        output_tokens=profile.output_tokens.mean,
        input_tokens_p95=profile.input_tokens.p95,
        output_tokens_p95=profile.output_tokens.p95,
        prefill_tokens_per_s=p95(series.input_tokens_per_s if series else None),
        decode_tokens_per_s=p95(series.output_tokens_per_s if series else None),
        prefix_hit_rate=profile.prefix_hit_rate,
    )
