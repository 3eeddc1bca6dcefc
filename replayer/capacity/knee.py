"""Where p99 leaves its low-load trend."""

from collections.abc import Sequence

import numpy as np

DEPARTURE = 1.5
_LEAST_RISE_MS = 10.0  # below this, a busy host's jitter would pass for a knee


def find_knee(
    rates_rps: Sequence[float], p99_ms: Sequence[float], weights: Sequence[float] | None = None
) -> float | None:
    """The lowest rate from which p99 stays half as much again above the line that it followed up to half that rate.

    Tying the line to the rate under test makes the answer independent of the SLO and of the rates that were tried.
    """
    from scipy.optimize import isotonic_regression

    if len(rates_rps) < 3:
        return None
    order = np.argsort(rates_rps)
    rates = np.asarray(rates_rps, float)[order]
    logs = np.log(np.maximum(np.asarray(p99_ms, float)[order], 1e-3))
    # More load never lowers the true p99, so a dip is noise.
    logs = isotonic_regression(logs, weights=None if weights is None else np.asarray(weights, float)[order]).x
    if rates[-1] < 2 * rates[0]:
        return None
    smooth = np.exp(logs)
    for rate in np.geomspace(2 * rates[0], rates[-1], 400):
        low = np.linspace(max(rate / 8, rates[0]), max(rate / 2, 1.5 * rates[0]), 8)
        # Straight between points on a linear scale for the trend, so that a straight line stays one.
        seen = np.interp(low, rates, smooth)
        slope = np.cov(low, seen, bias=True)[0, 1] / low.var()
        beyond = np.append(rate, rates[rates > rate])
        trend = seen.mean() + slope * (beyond - low.mean())
        actual = np.exp(np.interp(beyond, rates, logs))
        if (actual > np.maximum(DEPARTURE * trend, trend + _LEAST_RISE_MS)).all():
            return float(rate)
    return None
