"""Traffic before and after a date, and whether the fleet still holds it."""

import math
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from msgspec import Struct

from replayer.core.errors import InputError
from replayer.core.tables import Flags, Floats, Trace
from replayer.core.units import DAY_S, HOUR_S, format_duration
from replayer.traffic.drift.binned import Binned
from replayer.traffic.drift.changes import Change, Segmentation
from replayer.traffic.profile.flow import heaviest


class PeriodTraffic(Struct, frozen=True, kw_only=True):
    duration_s: float
    rate_rps: float
    total_tokens_per_s: float | None
    tenant_request_share: float | None
    tenant_token_share: float | None
    peak_rps: float
    peak_multiplier: float | None  # the busiest hour over the mean; None for less than a day
    gap_cv: float | None


class FleetCapacity(NamedTuple):
    replicas: int
    watermark_rps: float  # of one replica
    tokens: tuple[float, float] | None = None  # of a mean prompt and answer, when that was measured
    simulated: bool = False


class Since(Struct, frozen=True, kw_only=True):
    date: str
    tenant: str | None
    before: PeriodTraffic
    after: PeriodTraffic
    change: Change | None  # the one nearest the date
    growth: float | None  # of the rate, like with like
    growth_interval: tuple[float, float] | None
    peak_window_s: float
    projected_peak_rps: float
    replicas: int | None
    fleet_watermark_rps: float | None  # for requests as long as they are now
    replicas_needed: int | None
    decision: Literal["resize", "hold"] | None


def _busiest(rates: Floats, width: int) -> float:
    known = rates[~np.isnan(rates)]
    width = min(max(width, 1), len(known))
    sums = np.cumsum(np.append(0, known))
    return float((sums[width:] - sums[:-width]).max() / width)


def _period(binned: Binned, part: slice, trace: Trace | None, window_s: float) -> PeriodTraffic:
    rates, times_s, step_s = binned.rates.iloc[part], binned.times_s[part], binned.step_s
    means, requests = rates.mean().to_dict(), rates["requests"].to_numpy()
    tokens = means.get("input_tokens", math.nan) + means.get("output_tokens", math.nan)
    peak_rps, gap_cv = _busiest(requests, round(window_s / step_s)), math.nan
    if trace:
        arrivals_s = trace.rows["arrival_s"].to_numpy() + (trace.start_unix_s or 0)
        arrivals_s = arrivals_s[(arrivals_s >= times_s[0]) & (arrivals_s < times_s[-1] + step_s)]
        if (gaps_s := np.diff(arrivals_s)).any():
            length_s = min(window_s, len(rates) * step_s)
            first, last = heaviest(np.rint((arrivals_s - arrivals_s[0]) * 1e6), length_s * 1e6)
            peak_rps = (last - first) / length_s
            gap_cv = gaps_s.std() / gaps_s.mean()

    def figure(above: float, below: float = 1) -> float | None:
        return float(f"{above / below:.6g}") if below and math.isfinite(above / below) else None

    daily = len(rates) * step_s >= DAY_S and step_s <= HOUR_S
    return PeriodTraffic(
        duration_s=len(rates) * step_s,
        rate_rps=figure(means["requests"]) or 0.0,
        total_tokens_per_s=figure(tokens),
        tenant_request_share=figure(means.get("tenant_requests", math.nan), means["requests"]),
        tenant_token_share=figure(means.get("tenant_tokens", math.nan), tokens),
        peak_rps=figure(peak_rps) or 0.0,
        peak_multiplier=figure(_busiest(requests, round(HOUR_S / step_s)), means["requests"]) if daily else None,
        gap_cv=figure(gap_cv),
    )


def _like_with_like(values: Floats, rate: Segmentation, early: Flags) -> tuple[Floats, Floats]:
    """Each side at the hours of the week, or else of the day, that both have; less what those hours had before."""
    for cycle_s in 7 * DAY_S, DAY_S:
        phases = rate.places % max(1, round(cycle_s / (rate.step_s or cycle_s)))
        shared = np.isin(phases, np.intersect1d(phases[early], phases[~early]))
        if min((shared & early).sum(), (shared & ~early).sum()) >= 5:
            usual = pd.Series(np.where(early, values, np.nan)).groupby(phases).transform("mean").to_numpy()
            evened = values - usual + usual[shared & ~early].mean()
            return evened[shared & early], evened[shared & ~early]
    return values[early], values[~early]


def _growth(before: Floats, after: Floats) -> tuple[float | None, tuple[float, float] | None]:
    """With a 95% interval from the means of five stretches on each side, which are nearly independent."""
    from scipy.stats import t

    if before.mean() <= 0 or after.mean() <= 0:
        return None, None
    errors = [
        np.var([each.mean() for each in np.array_split(side, 5)], ddof=1) / 5 / side.mean() ** 2
        for side in (before, after)
    ]
    freedom = 4 * sum(errors) ** 2 / sum(each**2 for each in errors) if any(errors) else 8
    ratio, margin = float(after.mean() / before.mean()), float(np.exp(t.ppf(0.975, freedom) * np.sqrt(sum(errors))))
    return round(ratio - 1, 4), (round(ratio / margin - 1, 4), round(ratio * margin - 1, 4))


def before_and_after(
    binned: Binned,
    trace: Trace | None,
    rate: Segmentation,
    date: str,
    since_s: float,
    window_s: float,
    fleet: FleetCapacity | None,
) -> Since:
    """`rate` is what was found in the rate of all requests."""
    cut = int(np.searchsorted(binned.times_s, since_s - binned.step_s / 2))
    early = rate.rows < cut
    if min(early.sum(), (~early).sum()) < 5:
        labels = binned.series("rate").labels
        raise InputError(
            f"--since {date} needs five steps of {format_duration(binned.step_s)} on each side, and the traffic runs "
            f"from {labels[0]} to {labels[-1]}."
        )
    window_s = window_s if trace else max(window_s, binned.step_s)
    before, after = (_period(binned, part, trace, window_s) for part in (slice(cut), slice(cut, None)))
    growth, interval = _growth(*_like_with_like(binned.rates["requests"].to_numpy()[rate.rows], rate, early))
    # The time since may not have met the usual worst day yet.
    peak_rps = max(after.peak_rps, before.peak_rps * (1 + (growth if growth and interval and interval[0] > 0 else 0)))
    each_rps = needed = None
    if fleet:
        lately = binned.rates.iloc[cut:].mean().to_dict()
        now = (lately.get(f"{side}_tokens", 0) / (lately["requests"] or 1) for side in ("input", "output"))
        shares = [measured / mean for measured, mean in zip(fleet.tokens or (), now, strict=False) if mean > 0]
        each_rps = fleet.watermark_rps * min([1, *shares])
        needed = math.ceil(peak_rps / each_rps - 1e-9)
    near = [
        change for change in rate.changes if abs(change.index - cut) <= max(np.ptp(change.interval), len(early) / 10)
    ]
    return Since(
        date=date,
        tenant=binned.tenant,
        before=before,
        after=after,
        change=min(near, key=lambda change: abs(change.index - cut), default=None),
        growth=growth,
        growth_interval=interval,
        peak_window_s=window_s,
        projected_peak_rps=float(f"{peak_rps:.6g}"),
        replicas=fleet.replicas if fleet else None,
        fleet_watermark_rps=float(f"{each_rps * fleet.replicas:.6g}") if fleet and each_rps else None,
        replicas_needed=needed,
        decision=None if not fleet or needed is None else "resize" if needed > fleet.replicas else "hold",
    )
