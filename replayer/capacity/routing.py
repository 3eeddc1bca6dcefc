"""The fleet that a twin stands for: how many replicas, how requests reach them, and which are slow."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import heappop, heappush

import numpy as np
import pandas as pd

from replayer.analysis.replicas import placement
from replayer.analysis.routing import SLOW
from replayer.capacity.recording import Recording
from replayer.core import graph
from replayer.core.settings import Router
from replayer.core.tables import Ints, Plan
from replayer.runners.fleet.layout import Fleet


@dataclass(frozen=True)
class Layout:
    replicas: int = 1
    router: Router | None = None  # None where the requests and sessions take several --url in turn
    names: tuple[str, ...] = ()
    slowdowns: tuple[float, ...] = ()
    shares: tuple[float, ...] = ()  # of the requests, where the router is uneven for good

    @property
    def slow_names(self) -> list[str]:
        return [name for name, factor in zip(self.names, self.slowdowns, strict=False) if factor > 1]

    def fleet(self, plan: Plan, timeout_s: float, placed: Ints | None = None) -> Fleet:
        if placed is None and (self.router is None or self.shares):
            placed = self._dealt(plan)
        router = self.router or "round-robin"
        return Fleet((self.replicas,), router, timeout_s=timeout_s, placed=placed, slowdowns=self.slowdowns)

    def _dealt(self, plan: Plan) -> Ints:
        """Where no choice depends on the moment."""
        groups, places = graph.groups(plan.rows), np.arange(len(plan.rows))
        if self.router is None:
            return np.where(groups < 0, places, groups // 2) % self.replicas
        owners = graph.openers(plan.rows) if self.router in ("session-hash", "prefix-aware") else places
        chosen = np.random.default_rng(0).choice(self.replicas, len(places), p=self.shares or None)
        return chosen[owners]

    def known_placement(self, recording: Recording) -> Ints | None:
        """Each of its requests' replica, if the replies or the URLs told."""
        if (placed := placement(recording.columns)) is None:
            return None
        names = pd.Index(self.names if set(placed.categories) <= set(self.names) else placed.categories)
        numbers: Ints = np.append(names.get_indexer(placed.categories), 0) % self.replicas
        return numbers.take(placed.codes)

    def placement(self, recording: Recording) -> Ints:
        """The same, or else as such a router may have chosen."""
        columns = recording.columns
        if self.replicas == 1:
            return np.zeros(columns.size, np.int64)
        if (known := self.known_placement(recording)) is not None:
            return known
        if self.shares or self.router not in ("round-robin", "least-loaded", "prefix-aware"):
            return self._dealt(recording.plan)
        if self.router == "round-robin":
            return np.arange(columns.size) % self.replicas
        owners = graph.openers(recording.plan.rows) if self.router == "prefix-aware" else np.arange(columns.size)
        placed, loads, ends = np.zeros(columns.size, np.int64), [0] * self.replicas, list[tuple[float, int]]()
        for i, (due_s, end_s) in enumerate(zip(columns.due_s.tolist(), columns["end_s"].tolist(), strict=True)):
            while ends and ends[0][0] <= due_s:
                loads[heappop(ends)[1]] -= 1
            placed[i] = replica = int(placed[owners[i]]) if owners[i] < i else loads.index(min(loads))
            loads[replica] += 1
            heappush(ends, (end_s, replica))
        return placed


ONE_REPLICA = Layout()


def layout_of(recordings: Sequence[Recording], urls: int, replicas: int) -> Layout:
    """`replicas` are those that were named beforehand. Longer steps count for more, and probes only if alone."""
    seen = [(each.routing, each.columns.size) for each in recordings if each.routing]
    replays = [(each.routing, each.columns.size) for each in recordings if each.routing and each.role != "probe"]
    names = tuple(sorted({each.name for found, _ in seen for each in found.replicas}))
    if len(names) < 2:
        return Layout(replicas, None if urls > 1 or replicas == 1 else "round-robin")
    votes, uneven, counts = Counter[Router](), 0, Counter[str]()
    factors: dict[str, list[tuple[float, int]]] = {name: [] for name in names}
    for found, size in replays or seen:
        votes.update({found.policy: size} if found.policy else {})
        uneven += size * any(fault.kind == "imbalance" for fault in found.faults)
        for each in found.replicas:
            counts[each.name] += each.requests or 0
            factors[each.name] += [(each.slowdown, size)] if each.slowdown else []
    slowdowns = [_weighted_median(factors[name]) for name in names]
    is_uneven = 2 * uneven > sum(size for _, size in replays or seen)
    return Layout(
        replicas=len(names),
        router=None if urls == len(names) else max(votes, key=votes.__getitem__, default="round-robin"),
        names=names,
        slowdowns=tuple(round(factor, 2) if factor > SLOW**0.5 else 1.0 for factor in slowdowns),
        shares=tuple(counts[name] / counts.total() for name in names) if is_uneven else (),
    )


def _weighted_median(pairs: list[tuple[float, int]]) -> float:
    values, weights = zip(*pairs or [(1.0, 1)], strict=True)
    return float(np.quantile(values, 0.5, method="inverted_cdf", weights=weights))
