"""How high and how low the rate goes, and at which hours."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from replayer.core.tables import Floats
from replayer.core.units import DAY_S, HOUR_S, format_duration, parse_duration
from replayer.traffic.profile.clock import Clock
from replayer.traffic.profile.flow import SIDES, Flow, SampledRates, fitted, grid
from replayer.traffic.profile.result import LeftOut, Peaks, RateSeries, Values

PEAK_WINDOWS = ("10s", "1m", "5m", "15m", "1h")
ROUND_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, DAY_S)
WINDOW_S = 300
_MOST_POINTS = 2016  # a week of five-minute windows
_DAILY = "Peak multiplier, peak over valley and hour-of-week map"


def too_short(flow: Flow, needed_s: float) -> str:
    return f"needs {format_duration(needed_s)} of traffic, and there is {format_duration(flow.to_s - flow.from_s)}"


def too_coarse(flow: Flow) -> str:
    return f"the samples are {format_duration(flow.step_s)} apart"


def listed(values: NDArray[np.floating[Any]]) -> Values:
    return [None if np.isnan(value) else float(f"{value:.6g}") for value in values.tolist()]


def peaks(flow: Flow, left_out: LeftOut) -> Peaks:
    found: Peaks = dict.fromkeys(PEAK_WINDOWS)
    for name in PEAK_WINDOWS:
        if (length_s := parse_duration(name)) > flow.to_s - flow.from_s:
            reason = too_short(flow, length_s)
        elif fitted(flow, length_s) > 1.25 * length_s or length_s < flow.step_s:
            reason = too_coarse(flow)
        elif window := flow.busiest(length_s):
            found[name] = window.rate_rps
            continue
        else:
            reason = "every window of that length has missing samples"
        left_out[f"Peak over {format_duration(length_s)}"] = reason
    return found


def baseline(flow: Flow, left_out: LeftOut) -> tuple[float | None, float | None]:
    """The median rate, and the length of the windows that it is the median of."""
    step_s = fitted(flow, WINDOW_S if flow.to_s - flow.from_s >= 2 * HOUR_S else 60)
    rates = flow.rates(grid(flow, step_s))
    if np.isfinite(rates).sum() < 5:
        left_out["Baseline"] = f"needs five whole windows of {format_duration(step_s)}"
        return None, None
    return float(np.nanmedian(rates)), step_s


def wall_grid(flow: Flow, clock: Clock) -> Floats:
    """Windows of about five minutes. Those of a trace begin on the wall's five minutes, so none straddles an hour."""
    skip_s = 0 if flow.step_s else -((clock.start_unix_s or 0) + flow.from_s) % WINDOW_S
    return grid(flow, fitted(flow, WINDOW_S), skip_s)


def days(flow: Flow, clock: Clock, peak_hour_rps: float | None, left_out: LeftOut) -> dict[str, Any]:
    """The fields of a profile that need a whole day."""
    if flow.to_s - flow.from_s < 0.99 * DAY_S or flow.step_s > HOUR_S:
        left_out[_DAILY] = too_coarse(flow) if flow.step_s > HOUR_S else too_short(flow, DAY_S)
        return {}
    edges_s = wall_grid(flow, clock)
    rates = pd.Series(flow.rates(edges_s))
    hours = (clock.local_s((edges_s[1:] + edges_s[:-1]) / 2) // HOUR_S).astype(np.int64)
    day, week = (rates.groupby(hours % count).mean().reindex(range(count)).to_numpy() for count in (24, 168))
    # Over the hours of the day, so that a part of a day does not tilt the mean.
    mean_rps = float(day.mean())
    valley_rps = float(rates.rolling(round(HOUR_S / (edges_s[1] - edges_s[0]))).mean().min())
    multiplier = peak_hour_rps / mean_rps if peak_hour_rps and mean_rps > 0 else None
    over_valley = peak_hour_rps / valley_rps if peak_hour_rps and valley_rps > 1e-9 else None
    if multiplier is None:
        left_out["Peak multiplier"] = "needs a busiest hour, and samples from every hour of the day"
    if over_valley is None:
        left_out["Peak over valley"] = (
            "the quietest hour has no request" if peak_hour_rps else "no hour is fully recorded"
        )
    return {
        "peak_multiplier": multiplier,
        "peak_over_valley": over_valley,
        "hour_of_day_rps": listed(day),
        "hour_of_week_rps": [listed(row) for row in week.reshape(7, 24)],
    }


def series(flow: Flow, forecast: Mapping[str, SampledRates]) -> RateSeries | None:
    least_s = (flow.to_s - flow.from_s) / _MOST_POINTS
    step_s = fitted(flow, next((step_s for step_s in ROUND_STEPS_S if step_s >= least_s), least_s))
    edges_s = grid(flow, step_s)
    if len(edges_s) < 2:
        return None
    tokens = [None if np.isnan(rates := flow.rates(edges_s, side)).all() else listed(rates) for side in SIDES]
    usual, high = (listed(forecast[name].rates(edges_s)) if forecast else None for name in ("usual", "high"))
    return RateSeries(flow.from_s, step_s, listed(flow.rates(edges_s)), tokens[0], tokens[1], usual, high)
