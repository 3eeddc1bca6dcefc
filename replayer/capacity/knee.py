"""Where p99 leaves its low-load trend."""

from collections.abc import Sequence

import numpy as np

DEPARTURE = 2.0
# A smaller rise than this is a busy host's jitter. A larger one matters however long a request takes.
_LEAST_RISE_MS = 10.0, 300.0


def find_knee(rates_rps: Sequence[float], p99_ms: Sequence[float], request_ms: float = 0) -> float | None:
    """The lowest rate from which p99 stays twice as high as the line that it followed up to half that rate.

    Tying the line to the rate under test makes the answer independent of the SLO and of the rates that were tried.
    The rise must also be half of `request_ms`, a request's time at low load: the first small wait is no knee.
    """
    from scipy.optimize import isotonic_regression

    order = np.argsort(rates_rps)
    rates = np.asarray(rates_rps, float)[order]
    if len(rates) < 3 or rates[-1] < 2.5 * rates[0]:
        return None
    # More load never lowers the true p99, so a dip is noise.
    logs = isotonic_regression(np.log(np.maximum(np.asarray(p99_ms, float)[order], 1e-3))).x
    smooth, least_ms = np.exp(logs), float(np.clip(request_ms / 2, *_LEAST_RISE_MS))
    for rate in np.geomspace(2.5 * rates[0], rates[-1], 400):
        low = np.linspace(max(rate / 4, 1.2 * rates[0]), rate / 2, 6)
        # Straight between points on a linear scale for the trend, so that a straight line stays one.
        slope = (np.interp(low, rates, smooth) - smooth[0]).sum() / (low - rates[0]).sum()
        beyond = np.append(rate, rates[rates > rate])
        trend = smooth[0] + slope * (beyond - rates[0])
        if (np.exp(np.interp(beyond, rates, logs)) > np.maximum(DEPARTURE * trend, trend + least_ms)).all():
            return float(rate)
    return None
