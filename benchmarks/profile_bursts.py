"""python -m benchmarks.profile_bursts: how often `profile` sees a burst that is not there, and one that is."""

from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from benchmarks.publish import publish, table
from replayer.core.tables import Floats
from replayer.core.units import DAY_S
from replayer.traffic.profile.clock import Clock
from replayer.traffic.profile.flow import SampledRates
from replayer.traffic.profile.seasons import seasons

_SERIES, _STEP_S = 200, 300


def bursts_s(counts: Floats) -> list[float]:
    flow = SampledRates(0, _STEP_S, {"requests": pd.DataFrame(counts / _STEP_S)})
    found = seasons(flow, Clock(0, ZoneInfo("UTC")), None, {})[0]
    assert found
    return [burst.start_s for burst in found.bursts]


def row(days: int, rate_rps: float, noise: float) -> list[str]:
    times_s, alarms, hits = np.arange(0, days * DAY_S, _STEP_S), 0, 0
    usual = rate_rps * _STEP_S * (1 + 0.5 * np.sin(2 * np.pi * times_s / DAY_S))
    for seed in range(_SERIES):
        random = np.random.default_rng(seed)
        means = usual * random.lognormal(0, noise, len(usual))
        alarms += bool(bursts_s(random.poisson(means).astype(np.float64)))
        at = random.integers(len(means) - 2)
        means[at : at + 2] *= 2
        hits += any(abs(start_s - times_s[at]) <= 900 for start_s in bursts_s(random.poisson(means).astype(np.float64)))
    return [str(days), f"{rate_rps:g}", f"{noise:.0%}", f"{alarms / _SERIES:.1%}", f"{hits / _SERIES:.1%}"]


if __name__ == "__main__":
    rows = [row(days, *traffic) for days in (3, 7, 28) for traffic in ((1, 0), (20, 0.1))]
    head = ["Days", "Requests/s", "Noise", "Series with a false burst", "Doublings found"]
    publish("bursts", table(head, rows))
