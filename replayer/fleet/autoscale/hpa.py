"""What Kubernetes' Horizontal Pod Autoscaler does with a policy. It does no I/O and reads no clock."""

from collections import deque
from collections.abc import Mapping

import numpy as np

from replayer.fleet.autoscale.policy import SYNC_S, WINDOW_S, Policy, Signal
from replayer.fleet.sizing import round_up

STEP_PODS = 4  # each step may add this many, or double the fleet
_TOLERANCE = 0.1


class Hpa:
    def __init__(self, policy: Policy, replicas: int) -> None:
        self.replicas = replicas  # with those that are still starting
        self._policy = policy
        self._samples: deque[Mapping[Signal, float]] = deque(maxlen=WINDOW_S // SYNC_S)
        self._recent = deque([(0.0, replicas)])  # the last cool-down's desired sizes, each below the one before

    def sync(self, now_s: float, totals: Mapping[Signal, float]) -> int:
        """Call it every SYNC_S with each signal's sum over the fleet."""
        policy, current, recent = self._policy, self.replicas, self._recent
        self._samples.append(totals)
        needs = [
            sum(sample[signal] for sample in self._samples) / len(self._samples) / target + policy.reserve
            for signal, target in policy.targets.items()
        ]
        needs.append(prewarmed(policy, now_s))
        desired = max(current if abs(need / current - 1) <= _TOLERANCE else round_up(need) for need in needs)
        while recent and recent[0][0] <= now_s - policy.cool_down_s:
            recent.popleft()
        while recent and recent[-1][1] <= desired:
            recent.pop()
        recent.append((now_s, desired))
        wanted = (
            min(desired, max(2 * current, current + STEP_PODS)) if desired > current else min(current, recent[0][1])
        )
        self.replicas = min(max(wanted, policy.min_replicas), policy.max_replicas)
        return self.replicas


def prewarmed(policy: Policy, now_s: float) -> int:
    """The schedule's floor, this long after the demand's start."""
    unix_s = np.array(now_s + (policy.start_unix_s or 0))
    return max((peak.replicas for peak in policy.prewarm if peak.holds(unix_s)), default=0)
