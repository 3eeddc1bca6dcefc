"""What Kubernetes' Horizontal Pod Autoscaler does with a policy. It does no I/O and reads no clock."""

import math
from collections import deque
from collections.abc import Mapping

import numpy as np

from replayer.fleet.autoscale import SYNC_S, WINDOW_S, Policy, Signal

STEP_PODS = 4  # each step may add this many, or double the fleet
_TOLERANCE = 0.1


class Hpa:
    def __init__(self, policy: Policy, replicas: int) -> None:
        self.replicas = replicas  # with those that are still starting
        self._policy = policy
        self._samples: deque[Mapping[Signal, float]] = deque(maxlen=WINDOW_S // SYNC_S)
        self._wishes = deque([(0.0, replicas)])  # of the last cool-down, each smaller than the one before

    def sync(self, now_s: float, totals: Mapping[Signal, float]) -> int:
        """Call it every SYNC_S with each signal's sum over the fleet."""
        policy, current, wishes = self._policy, self.replicas, self._wishes
        self._samples.append(totals)
        needs = [
            sum(sample[signal] for sample in self._samples) / len(self._samples) / target + policy.reserve
            for signal, target in policy.targets.items()
        ]
        needs.append(prewarmed(policy, now_s))
        wish = max(current if abs(need / current - 1) <= _TOLERANCE else math.ceil(round(need, 9)) for need in needs)
        while wishes and wishes[0][0] <= now_s - policy.cool_down_s:
            wishes.popleft()
        while wishes and wishes[-1][1] <= wish:
            wishes.pop()
        wishes.append((now_s, wish))
        wanted = min(wish, max(2 * current, current + STEP_PODS)) if wish > current else min(current, wishes[0][1])
        self.replicas = min(max(wanted, policy.min_replicas), policy.max_replicas)
        return self.replicas


def prewarmed(policy: Policy, now_s: float) -> int:
    """The schedule's floor, this long after the demand's start."""
    unix_s = np.array(now_s + (policy.start_unix_s or 0))
    return max((peak.replicas for peak in policy.prewarm if peak.holds(unix_s)), default=0)
