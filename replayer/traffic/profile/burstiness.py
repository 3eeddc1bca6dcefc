"""How uneven the arrivals are, from seconds to weeks."""

import numpy as np

from replayer.core.tables import Floats
from replayer.core.units import DAY_S, HOUR_S, format_duration
from replayer.traffic.profile.flow import Arrivals, Flow, fitted, grid
from replayer.traffic.profile.levels import WINDOW_S, too_coarse, too_short
from replayer.traffic.profile.result import Autocorrelation, Burstiness, Dispersion, Doublings, LeftOut

_SCALES_S = (1, 3, 10, 30, 60, 300, 900, HOUR_S)
_LAGS_S = (1, 10, 60, 300, HOUR_S, DAY_S, 7 * DAY_S)
_FEWEST_WINDOWS = 20
_MOST_WINDOWS = 3_000_000  # held at once
_HURST_WINDOWS, _HURST_OCTAVES, _HURST_LONGEST_S, _HURST_REQUESTS = 32, 4, 2048, 500


def burstiness(flow: Flow, requests: int, tick_s: float, left_out: LeftOut) -> Burstiness:
    """`tick_s` is the step of a coarse clock, or 0."""
    # Windows of a few ticks hold uneven numbers of them, and a monitor's rate smooths over several samples.
    finest_s = 4 * flow.step_s or (1 if tick_s <= 1 else 10 * tick_s)
    scales_s = sorted({fitted(flow, scale_s) for scale_s in _SCALES_S if scale_s >= finest_s})
    moments = {scale_s: found for scale_s in scales_s if (found := _moments(flow, scale_s))}
    lags = [lag for lag_s in _LAGS_S if lag_s >= finest_s and (lag := _lag(flow, lag_s))]
    few = f"needs {_FEWEST_WINDOWS} windows of {format_duration(finest_s)} or more"
    cv = poisson_cv = None
    if 1 in moments:
        mean, variance = moments[1]
        cv, poisson_cv = variance**0.5 / mean, mean**-0.5
    else:
        ticks = f"the trace's clock ticks every {format_duration(tick_s)}"
        left_out["Per-second fluctuation"] = too_coarse(flow) if flow.step_s else ticks if tick_s > 1 else few
    if not moments:
        left_out["Index of dispersion"] = few
    if not lags:
        left_out["Autocorrelation"] = f"{few}, whose counts vary"
    return Burstiness(
        cv,
        poisson_cv,
        _doublings(flow, left_out),
        [Dispersion(scale_s, variance / mean) for scale_s, (mean, variance) in moments.items()],
        lags,
        *_hurst(flow, requests, finest_s, left_out),
    )


def _moments(flow: Flow, step_s: float) -> tuple[float, float] | None:
    """The mean and variance of the windows' counts."""
    windows = int((flow.to_s - flow.from_s) / step_s)
    if isinstance(flow, Arrivals) and windows > min(len(flow.at_us), _MOST_WINDOWS):
        # Only the windows that hold a request, so that the cost follows the rows and not the span.
        places = np.floor((flow.at_us - round(flow.from_s * 1e6)) / (step_s * 1e6))
        places = places[: np.searchsorted(places, windows)]
        counts = np.diff(np.flatnonzero(np.diff(places, prepend=-1, append=windows))).astype(np.float64)
    else:
        counts = flow.rates(grid(flow, step_s)) * step_s
        counts = counts[np.isfinite(counts)]
        windows = len(counts)
    if windows < _FEWEST_WINDOWS or not counts.any():
        return None
    mean = float(counts.sum()) / windows
    return mean, (float(np.square(counts - mean).sum()) + (windows - len(counts)) * mean**2) / windows


def _lag(flow: Flow, lag_s: float) -> Autocorrelation | None:
    step_s, duration_s = fitted(flow, min(lag_s, WINDOW_S)), flow.to_s - flow.from_s
    if duration_s < 1.98 * lag_s or duration_s / step_s > _MOST_WINDOWS:
        return None
    rates, steps = flow.rates(grid(flow, step_s)), max(1, round(lag_s / step_s))
    known = np.isfinite(rates[steps:] + rates[:-steps])
    earlier, later = rates[:-steps][known], rates[steps:][known]
    if len(later) < _FEWEST_WINDOWS or not (_varies(earlier) and _varies(later)):
        return None
    return Autocorrelation(steps * step_s, step_s, float(np.corrcoef(earlier, later)[0, 1]))


def _varies(rates: Floats) -> bool:
    return bool(rates.std() > 1e-6 * rates.mean())


def _doublings(flow: Flow, left_out: LeftOut) -> Doublings | None:
    if flow.step_s > WINDOW_S:
        left_out["Doublings"] = too_coarse(flow)
        return None
    rates = flow.rates(grid(flow, WINDOW_S))
    pairs = int(np.isfinite(rates[1:] + rates[:-1]).sum())
    if not pairs:
        left_out["Doublings"] = (
            too_short(flow, 2 * WINDOW_S) if len(rates) < 2 else "no two consecutive windows are fully recorded"
        )
        return None
    busy = (rates[:-1] > 0) & np.isfinite(rates[1:])
    ratios = rates[1:][busy] / rates[:-1][busy]
    return Doublings(int((ratios >= 2 - 1e-9).sum()), pairs, float(ratios.max()) if len(ratios) else None)


def _hurst(
    flow: Flow, requests: int, finest_s: float, left_out: LeftOut
) -> tuple[float | None, tuple[float, float] | None]:
    """The mean square of a rate's second differences goes as the window to the power 2H - 2.

    The plain variance does too, but it reads a daily cycle or a trend as long memory.
    """
    duration_s = flow.to_s - flow.from_s
    step_s = finest_s * 2 ** int(np.ceil(np.log2(max(1, duration_s / finest_s / _MOST_WINDOWS))))
    needed_s = step_s * 2 ** (_HURST_OCTAVES - 1) * _HURST_WINDOWS
    rates, powers = flow.rates(grid(flow, step_s)), {}
    while step_s <= _HURST_LONGEST_S and np.isfinite(bends := np.diff(rates, 2)).sum() >= _HURST_WINDOWS - 2:
        powers[step_s] = float(np.nanmean(np.square(bends)))
        rates, step_s = (rates[:-1:2] + rates[1::2]) / 2, 2 * step_s
    if flow.step_s and needed_s > _HURST_LONGEST_S * _HURST_WINDOWS:
        reason = too_coarse(flow)
    elif len(powers) < _HURST_OCTAVES:
        reason = too_short(flow, needed_s) if duration_s < needed_s else "too few windows are fully recorded"
    elif requests < _HURST_REQUESTS:
        reason = f"needs {_HURST_REQUESTS} requests"
    elif min(powers.values()) < 1e-12 * (requests / duration_s) ** 2:
        reason = "the rate does not vary"
    else:
        hurst = 1 + float(np.polyfit(np.log(list(powers)), np.log(list(powers.values())), 1)[0]) / 2
        if -0.1 <= hurst <= 1.1:  # its range, and the estimate's noise
            return hurst, (min(powers), max(powers))
        reason = f"the fit gives {hurst:.2f}, outside 0 to 1, so the rate does not vary as self-similar noise does"
    left_out["Hurst exponent"] = reason
    return None, None
