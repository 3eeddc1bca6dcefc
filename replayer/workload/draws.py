"""Random arrivals and lengths."""

import math

import numpy as np

from replayer.core.tables import Floats, Ints
from replayer.core.units import parse_duration
from replayer.workload.scenario import Daily, Lengths, LogNormal, Normal, ParetoLogNormal, Ramp, Steps, Uniform, Zipf

Random = np.random.Generator
Curve = Ramp | Steps | Daily


def arrivals(kind: str, rate_rps: float, cv: float, duration_s: float, random: Random) -> Floats:
    """Times in [0, duration_s). Gamma gaps with a CV of 1 are Poisson."""
    if kind == "constant":
        # Rounded first, or 0.07 a second for 100 s would come to a hair over 7 and gain an eighth request.
        return np.arange(math.ceil(round(rate_rps * duration_s, 6))) / rate_rps
    # A Weibull gap is an exponential one raised to a power, so both kinds are powers of Gamma draws.
    shape, power = (1.0, 1 / weibull_shape(cv)) if kind == "weibull" else (cv**-2, 1.0)
    scale_s = math.exp(math.lgamma(shape) - math.lgamma(shape + power)) / rate_rps
    # Time 0 falls inside a gap, and more likely a long one. Starting on an arrival instead would open every
    # bursty client with a burst, and add (cv² - 1) / 2 requests to its mean count.
    batches = [np.array([random.random() * scale_s * random.gamma(shape + power) ** power])]
    while (last_s := batches[-1][-1]) < duration_s:
        expected = (duration_s - last_s) * rate_rps
        gaps_s = scale_s * random.gamma(shape, 1, int(expected + 4 * cv * math.sqrt(expected)) + 16) ** power
        gaps_s[0] += last_s
        batches.append(np.cumsum(gaps_s))
    due_s = np.concatenate(batches)
    return due_s[: np.searchsorted(due_s, duration_s)]


def pauses(mean_s: float, cv: float, count: int, random: Random) -> Floats:
    return mean_s * (random.gamma(cv**-2, cv**2, count) if cv else np.ones(count))


def spaced(due_s: Floats, least_gap_s: float, duration_s: float) -> Floats:
    """Each arrival is put off until that long after the last."""
    waits_s = least_gap_s * np.arange(len(due_s))
    later_s: Floats = np.maximum.accumulate(due_s - waits_s) + waits_s
    return later_s[later_s < duration_s]


def weibull_shape(cv: float) -> float:
    low, high = 0.02, 500.0
    for _ in range(50):
        shape = math.sqrt(low * high)
        too_even = math.lgamma(1 + 2 / shape) - 2 * math.lgamma(1 + 1 / shape) < math.log1p(cv * cv)
        low, high = (low, shape) if too_even else (shape, high)
    return shape


def curve_clock(curve: Curve | None, duration_s: float) -> tuple[Floats, Floats]:
    """Moments, and for each how long the plain rate would take to send as much as the curve has by then."""
    if curve is None:
        return np.array([0, duration_s]), np.array([0, duration_s])
    edges_s = np.linspace(0, duration_s, (len(curve.times) if isinstance(curve, Steps) else 20_000) + 1)
    middles_s = (edges_s[1:] + edges_s[:-1]) / 2
    if isinstance(curve, Steps):
        times = np.array(curve.times)
    elif isinstance(curve, Ramp):
        times = curve.start + (curve.end - curve.start) * middles_s / duration_s
    else:
        turns = (middles_s - parse_duration(curve.peak_at)) / parse_duration(curve.period)
        times = 1 + (curve.peak - 1) * np.cos(2 * np.pi * turns)
    return edges_s, np.append(0, np.cumsum(times * np.diff(edges_s)))


def lengths(spec: Lengths, count: int, random: Random) -> Ints:
    if isinstance(spec, int):
        return np.full(count, spec, np.int64)
    if isinstance(spec, Uniform):
        return random.integers(spec.min, spec.max, count, endpoint=True)
    if isinstance(spec, Zipf):
        weights = np.arange(1.0, spec.max - spec.min + 2) ** -spec.exponent
        return spec.min + random.choice(len(weights), count, p=weights / weights.sum())
    if isinstance(spec, Normal):
        drawn = random.normal(spec.mean, spec.sigma, count)
    else:
        assert isinstance(spec, LogNormal | ParetoLogNormal)
        drawn = random.lognormal(math.log(spec.median), spec.sigma, count)
    if isinstance(spec, ParetoLogNormal):
        tail = random.random(count) < spec.tail_share
        drawn[tail] = spec.tail_from * (1 + random.pareto(spec.alpha, int(tail.sum())))
    return np.asarray(drawn.clip(spec.min, spec.max).round(), np.int64)
