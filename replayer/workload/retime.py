"""Changes to when a recorded client's requests arrive."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd

from replayer.core.tables import Floats
from replayer.workload.columns import ClientRequests, check_size

_COARSE_S = 0.1


def clock_tick_s(due_s: Floats) -> float | None:
    """The step of a clock so coarse that requests share timestamps; None for a fine one."""
    gaps_s = np.diff(due_s[:200_000])
    steps_s = gaps_s[gaps_s > 0.005]  # one tick's requests may straddle a millisecond
    if len(steps_s) < 5 or len(steps_s) > 0.8 * len(gaps_s):
        return None
    tick_s = float(np.percentile(steps_s, 10))
    ticks = steps_s / tick_s
    regular = np.mean(np.abs(ticks - np.rint(ticks)) < 0.05) > 0.8
    return float(f"{tick_s:.2g}") if regular and tick_s >= _COARSE_S else None


def spread(requests: ClientRequests, tick_s: float, random: np.random.Generator) -> ClientRequests:
    """Each arrival at a random moment within a tick after its stamp. Their order stays."""
    due_s = np.sort(requests.due_s + random.uniform(0, tick_s, len(requests)))
    return replace(requests, due_s=due_s, duration_s=requests.duration_s + tick_s)


def cap_gaps(requests: ClientRequests, longest_s: float) -> ClientRequests:
    """A turn that waits for an answer is due after its think time, so that is capped too."""
    if "think_s" in requests.extras:
        think_s, sessions = requests.extras["think_s"], requests.extras["session"]
        gaps_s = pd.Series(requests.due_s).groupby(sessions).diff().to_numpy()
        saved_s = (
            pd.Series(np.nan_to_num(np.minimum(think_s - longest_s, gaps_s)).clip(min=0)).groupby(sessions).cumsum()
        )
        due_s = pd.Series(requests.due_s - saved_s.to_numpy()).groupby(sessions).cummax().to_numpy()
        duration_s = requests.duration_s - (requests.due_s.max() - due_s.max())
        requests = replace(requests, due_s=due_s, duration_s=duration_s).having(think_s=think_s.clip(max=longest_s))
        requests = requests.in_order()
    gaps_s = np.diff(requests.due_s, prepend=0, append=requests.duration_s).clip(max=longest_s)
    due_s = np.cumsum(gaps_s)
    return replace(requests, due_s=due_s[:-1], duration_s=float(due_s[-1]))


def scale_time(requests: ClientRequests, factor: float) -> ClientRequests:
    scaled = replace(requests, due_s=requests.due_s * factor, duration_s=requests.duration_s * factor)
    return scaled.having(think_s=scaled.extras["think_s"] * factor) if "think_s" in scaled.extras else scaled


def period_s(due_s: Floats, duration_s: float) -> float:
    """From one lap to the next. A trace starts and ends on a request, and those two must not fire together."""
    return duration_s * (1 + 1 / (len(due_s) - 1)) if len(due_s) > 1 and np.ptp(due_s) == duration_s else duration_s


def loop(requests: ClientRequests, duration_s: float) -> ClientRequests:
    """Laps share neither sessions nor text."""
    lap_s = period_s(requests.due_s, requests.duration_s)
    check_size(len(requests) * duration_s / lap_s, "Shorten the loop.")
    laps, rows = np.divmod(np.arange(math.ceil(duration_s / lap_s) * len(requests)), len(requests))
    looped = requests.take(rows).as_copies(laps)
    looped = replace(looped, due_s=looped.due_s + laps * lap_s, duration_s=duration_s)
    return looped.take(looped.due_s < duration_s)
