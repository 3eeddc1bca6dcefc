"""How bursty arrivals are, from what a server's counters and gauges show of them.

The measure is the dispersion: a count's variance over its mean. It is 1 for Poisson arrivals, and the square of the CV
for gamma gaps. Requests that arrive together raise it at every time scale, and a rate that wanders raises it only at
long ones. What decides a replica's latency is the dispersion over a few requests, which no scrape shows, so it is
extrapolated. The counts' estimates are moved by a standard error towards the burstier side.
"""

import math
from typing import NamedTuple

import numpy as np

from replayer.core.history import Scrapes
from replayer.core.tables import Floats
from replayer.core.units import format_duration

# Times the mean rate. Large bursts at one instant would miss every SLO at any load, which no scrape can prove.
BURST_LIMIT = 50

_FEW_REQUESTS = 10
_FEWEST_INTERVALS = 8
_UNSEEN_EXCESS = 3.0  # a CV of 2
_WANDER = 1 / 3  # the most, as a share of the rate, that is taken for a slow change
_RULE_WINDOW_S = 300  # what a recorded rate is usually a mean over
_GAUGE_SHARE = 0.5  # of a burst's excess that a gauge shows, if latencies are exponential; equal ones show all of it


class ArrivalCv(NamedTuple):
    cv: float
    arrivals: Floats | None  # in each scrape interval
    basis: str


class _Estimate(NamedTuple):
    value: float
    low: float  # by a standard error
    high: float


def estimate_cv(scrapes: Scrapes | None, rates_rps: Floats, step_s: float) -> ArrivalCv:
    """The scrapes are used if they count the same requests as the rates, which a query's arithmetic may change."""
    if scrapes is None or not _agree(scrapes, rates_rps):
        steps = math.ceil(_RULE_WINDOW_S / step_s)
        counts = step_s * rates_rps[: len(rates_rps) // steps * steps].reshape(1, -1, steps).sum(axis=2)
        excess = _UNSEEN_EXCESS
        if counts.size >= _FEWEST_INTERVALS and counts.any():
            excess = max(excess, _from_counts(counts, np.zeros(1)))
        return _described(
            excess,
            None,
            f"each {format_duration(step_s)}",
            "assumed to be on the safe side, since the individual scrapes are not available",
        )
    arrivals = scrapes.finished if scrapes.in_flight is None else scrapes.finished + np.diff(scrapes.in_flight)
    excess = max(_from_counts(arrivals, scrapes.phases), _from_gauges(scrapes, arrivals))
    source = "the request counter alone" if scrapes.in_flight is None else "the request counter and the gauges"
    within = f"each {format_duration(scrapes.interval_s)}"
    return _described(excess, arrivals.sum(axis=0).clip(min=0), within, f"as estimated on the safe side from {source}")


def _agree(scrapes: Scrapes, rates_rps: Floats) -> bool:
    if scrapes.finished.shape[1] < _FEWEST_INTERVALS:
        return False
    return math.isclose(scrapes.finished.sum(axis=0).mean() / scrapes.interval_s, rates_rps.mean(), rel_tol=0.25)


def _described(excess: float, arrivals: Floats | None, within: str, why: str) -> ArrivalCv:
    cv = min(round(math.sqrt(1 + max(excess, 0)), 2), 100)
    kind = f"have gamma gaps with a CV of {cv:g}" if cv > 1 else "are Poisson"
    return ArrivalCv(cv, arrivals, f"Within {within}, arrivals {kind}, {why}.")


def _dispersion(residuals: Floats, mean: float, overlaps: Floats) -> _Estimate:
    """Of the fleet's total. Replicas that are scraped at different moments see only `overlaps` of a common burst."""
    replicas = len(residuals)
    overlap = (overlaps.sum() - replicas) / (replicas * (replicas - 1)) if replicas > 1 else 1
    own = (residuals**2).sum(axis=0)
    terms = (own + (residuals.sum(axis=0) ** 2 - own) / max(overlap, 0.1)) / mean
    # Neighbouring residuals share counts, so only about half of them are independent.
    value, error = float(terms.mean()), float(terms.std() * math.sqrt(2 / len(terms)))
    return _Estimate(value, value - error, value + error)


def _count_dispersion(arrivals: Floats, phases: Floats, intervals: int = 1) -> _Estimate:
    """Second differences leave out a trend."""
    sums = np.lib.stride_tricks.sliding_window_view(arrivals, intervals, axis=1).sum(axis=2)
    bends = sums[:, 2 * intervals :] - 2 * sums[:, intervals:-intervals] + sums[:, : -2 * intervals]
    overlaps = 1 - 5 / 3 * abs(phases - phases[:, None]) / intervals
    return _dispersion(bends / math.sqrt(6), max(sums.sum(axis=0).mean(), 1e-9), overlaps)


def _from_counts(arrivals: Floats, phases: Floats) -> float:
    """The excess over Poisson, taken to go on falling below one interval as it surely does from two to one."""
    one, two = (_count_dispersion(arrivals, phases, intervals) for intervals in (1, 2))
    excess, total = one.high - 1, arrivals.sum(axis=0).clip(min=0)
    # Traffic that comes and goes between intervals may as well do so within one.
    if excess <= _UNSEEN_EXCESS or excess > _WANDER**2 * total.mean():
        return excess
    slope = min(math.log2(max((two.low - 1) / excess, 1)), 1)
    few = _FEW_REQUESTS / total.mean()  # as a share of an interval
    return max(float(excess * few**slope), _UNSEEN_EXCESS)


def _from_gauges(scrapes: Scrapes, arrivals: Floats) -> float:
    """The requests in flight are those of the last latency, so they give the excess at that shorter scale."""
    if scrapes.in_flight is None or scrapes.latency_s is None or not scrapes.latency_s.any():
        return 0
    # By Little's law, latencies add up to the time in flight, also between the scrapes.
    expected = (scrapes.latency_s[:, 1:] + scrapes.latency_s[:, :-1]) / (2 * scrapes.interval_s)
    seen, counted = scrapes.in_flight[:, 1:-1], _count_dispersion(arrivals, scrapes.phases)
    if seen.sum() < expected.sum() / 2 - math.sqrt(expected.sum()):
        # Even counts, of requests that are seldom seen in flight, are a burst that recurs between the scrapes.
        return float(arrivals.sum(axis=0).mean()) if counted.value < 0.5 else 0
    latency_s = scrapes.latency_s.sum() / scrapes.finished.sum()
    if (latency := latency_s / scrapes.interval_s) > 0.5:
        return 0
    overlaps = (1 - abs(scrapes.phases - scrapes.phases[:, None]) / latency).clip(min=0)
    gauged = _dispersion((seen - expected) / math.sqrt(1 - latency / 2), expected.sum(axis=0).mean(), overlaps)
    excess = (gauged.value - 1) / _GAUGE_SHARE
    # A busy server slows down, which scatters its gauges and its latencies alike. Only periodic bursts, which
    # leave the intervals' totals even, scatter the gauges far more.
    if gauged.low > 2 * max(counted.high, _count_dispersion(scrapes.latency_s / latency_s, scrapes.phases).high):
        return excess
    return min(excess, counted.high - 1)
