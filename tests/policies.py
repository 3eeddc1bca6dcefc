"""Demand, supply and traffic whose right scaling is known."""

import numpy as np

from replayer.capacity.supply import Supply
from replayer.fleet.autoscale.policy import derive_policy
from replayer.fleet.demand import Demand
from replayer.fleet.options import SIZE, AutoscaleSettings

MONDAY = 1_767_571_200  # 2026-01-05 00:00 UTC
MEASURED = {"slo": ("ttft:p99=1s",), "in_flight": 20, "waiting": 0.2, "kv_usage": 0.4, "dialect": "vllm"}


def history(rates_rps, step_s=60, start_unix_s=MONDAY):
    peak_rps = max(rate or 0 for rate in rates_rps)
    fields = {"window_s": step_s, "step_s": step_s, "rates_rps": tuple(rates_rps), "start_unix_s": start_unix_s}
    return Demand(source="made", peak_rps=peak_rps, **fields)


def office(days, busy_rps=50.0, quiet_rps=10.0, weekends=True):
    """A rate for each minute from a Monday: busy from 09:00 to 17:00."""
    hours = np.arange(days * 1440) / 60
    busy = (hours % 24 >= 9) & (hours % 24 < 17) & (weekends | (hours // 24 % 7 < 5))
    return np.where(busy, busy_rps, quiet_rps).tolist()


def policy_for(demand=None, supply=MEASURED, replicas=6, spare=1, **settings):
    """One replica runs at 10 requests/s, unless `supply` says otherwise."""
    replica = Supply(**{"source": "made", "capacity_rps": 12.5, "utilization": 0.8} | supply)
    demand = demand or Demand(source="numbers", peak_rps=50)
    return derive_policy(demand, replica, replicas, spare, SIZE.given(settings).read(AutoscaleSettings))
