"""The demand on a fleet, from a plan or from a profile."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from replayer.analysis.flow import peak_rps
from replayer.capacity.supply import Supply, counted_ratio
from replayer.core.errors import InputError
from replayer.core.records import Record
from replayer.core.tables import UNLABELLED, Floats, Plan, Trace
from replayer.core.units import parse_duration
from replayer.traffic.profile.result import Peaks, ProfileResult

USUAL_WINDOW_S = 300.0
BURST_S = 10.0
_MOST_STEPS = 2016
_MOST_TENANTS = 50
Bursts = Sequence[tuple[float, float]]  # as in Supply


class Tenant(Record, frozen=True, kw_only=True):
    name: str
    request_share: float
    token_share: float | None


class Demand(Record, frozen=True, kw_only=True):
    """From plain numbers, only the peak is known."""

    source: str
    peak_rps: float
    window_s: float | None = None  # that the peaks are means over
    counted_ratio: float = 1  # what the peak was divided by, as the capacity has such bursts in it already
    amplify: float = 1  # how many times the source's requests it has
    mean_rps: float | None = None
    burst_rps: float | None = None
    duration_s: float | None = None
    start_unix_s: float | None = None
    step_s: float | None = None
    rates_rps: tuple[float | None, ...] = ()  # the mean of each step; None is a gap
    region_peaks_rps: dict[str, float] | None = None
    tenants: tuple[Tenant, ...] = ()
    input_tokens: float | None = None  # a mean, as is the next
    output_tokens: float | None = None
    input_tokens_p95: float | None = None
    output_tokens_p95: float | None = None
    prefill_tokens_per_s: float | None = None  # the p95 over time, as is the next
    decode_tokens_per_s: float | None = None
    prefix_hit_rate: float | None = None  # with an unlimited cache
    audio_s: float | None = None  # of a mean request

    def lengths(self, supply: Supply) -> tuple[float | None, float | None]:
        """The mean prompt and answer: its own, or else those that the capacity was measured on."""
        return self.input_tokens or supply.input_tokens, self.output_tokens or supply.output_tokens


def _by_shorter_window(demand: Demand, peaks_rps: Mapping[float, float], bursts: Bursts) -> Demand:
    """The demand by a shorter window, if over that one it peaks far more than the measured workload did."""
    lengths_s, ratios = np.log([each[0] for each in bursts]), [each[1] for each in bursts]
    found = demand
    for window_s, rate_rps in peaks_rps.items():
        if bursts and bursts[0][0] / 2 <= window_s < (demand.window_s or 0):
            ratio = round(float(np.interp(np.log(window_s), lengths_s, ratios)), 4)
            if rate_rps / ratio > max(1.15 * demand.peak_rps, found.peak_rps):
                found = replace(demand, peak_rps=rate_rps / ratio, window_s=window_s, counted_ratio=ratio)
    return found


def discount_bursts(demand: Demand, supply: Supply) -> Demand:
    """So that no peak counts twice. A demand no longer than its window has only a mean, which stands."""
    window_s = demand.window_s or USUAL_WINDOW_S
    ratio = counted_ratio(supply, window_s)
    if ratio == 1 or demand.counted_ratio > 1 or (demand.duration_s and window_s > demand.duration_s / 1.05):
        return demand
    rate_rps = max(demand.peak_rps / ratio, demand.mean_rps or 0)
    return replace(demand, peak_rps=rate_rps, window_s=window_s, counted_ratio=demand.peak_rps / rate_rps)


def of_plan(plan: Plan, source: str, window_s: float | None, bursts: Bursts, recorded: Trace | None) -> Demand:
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
    shared = plan.prefixes is not None or "history" in rows
    demand = Demand(
        source=source,
        peak_rps=max(peak_rps(due_s, window_s), len(rows) / duration_s),
        window_s=window_s,
        mean_rps=len(rows) / duration_s,
        burst_rps=peak_rps(due_s, BURST_S) if window_s > BURST_S else None,
        duration_s=duration_s,
        start_unix_s=recorded.start_unix_s if recorded else None,
        step_s=step_s,
        rates_rps=tuple(rates(step_s).round(6).tolist()),
        region_peaks_rps=_region_peaks_rps(recorded, window_s, len(rows)) if recorded else None,
        tenants=_tenants(plan),
        input_tokens=float(inputs.mean()),
        output_tokens=float(outputs.mean()),
        input_tokens_p95=float(np.percentile(inputs, 95)),
        output_tokens_p95=float(np.percentile(outputs, 95)),
        prefill_tokens_per_s=float(np.percentile(rates(window_s, inputs), 95)),
        decode_tokens_per_s=float(np.percentile(rates(window_s, outputs), 95)),
        prefix_hit_rate=float(plan.shared_tokens.sum() / inputs.sum()) if shared else None,
    )
    if "kind" in rows and not outputs.any():
        demand = replace(demand, output_tokens=None, output_tokens_p95=None, decode_tokens_per_s=None)
    if (audio_s := plan.column("audio_s")).any():  # its tokens are only estimated
        unknown = dict.fromkeys(("input_tokens", "input_tokens_p95", "prefill_tokens_per_s"))
        demand = replace(demand, audio_s=float(audio_s.mean()), **unknown)
    return _by_shorter_window(demand, {length_s: peak_rps(due_s, length_s) for length_s, _ in bursts}, bursts)


def _region_peaks_rps(trace: Trace, window_s: float, requests: int) -> dict[str, float] | None:
    """Scaled to that many requests, since the plan may amplify the trace."""
    if "region" not in trace.rows or not trace.rows["region"].notna().any():
        return None
    sent = trace.rows[
        (trace.rows["output_tokens"] > 0) | (trace.rows["kind"].notna() if "kind" in trace.rows else False)
    ]
    times_s = sent["arrival_s"].groupby(sent["region"].astype("string").fillna(UNLABELLED))
    return {str(name): peak_rps(each.to_numpy(), window_s) * requests / len(sent) for name, each in times_s}


def _tenants(plan: Plan) -> tuple[Tenant, ...]:
    tokens = plan.rows["input_tokens"] + plan.rows["output_tokens"]
    sums = tokens.groupby(plan.rows["tenant"], observed=True).agg(["size", "sum"])
    shares = (sums / sums.sum()).sort_values("sum", ascending=False)
    tenants = [Tenant(name=str(name), request_share=n, token_share=t) for name, n, t in shares.itertuples()]
    if rest := tenants[_MOST_TENANTS:]:
        together = sum(each.request_share for each in rest), sum(each.token_share or 0 for each in rest)
        tenants[_MOST_TENANTS:] = [Tenant(name="(others)", request_share=together[0], token_share=together[1])]
    return tuple(tenants)


def of_profile(profile: ProfileResult, window_s: float | None, bursts: Bursts) -> Demand:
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
    demand = Demand(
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
    return _by_shorter_window(demand, {each_s: profile.peak_rps[name] or 0 for each_s, name in known.items()}, bursts)
