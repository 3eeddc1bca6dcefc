"""A twin: a model of the server that plays any plan in virtual time. This one is the simulator's batching engine."""

import math
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from msgspec import structs

from replayer.analysis.results import Limit
from replayer.capacity.recording import Recording
from replayer.capacity.routing import ONE_REPLICA, Layout
from replayer.core.settings import Replica
from replayer.core.tables import Ints, Plan, Run
from replayer.runners.fleet.simulate import simulate
from replayer.runners.virtual import play_virtual
from replayer.simulator.hardware import EngineConfig, configure

UNLIMITED = 2**30
_PREFILL = ("token_s", "pair_s", "chunk_s", "exchange_s", "expert_token_s", "window_pair_s", "launch_s")
_DECODE = ("overhead_s", "weights_s", "sample_s", "kv_read_s", "experts_s", "window_read_s", "state_s")


class Twin(Protocol):
    @property
    def replica(self) -> Replica:
        """The nearest that `--simulator` can come to it."""

    @property
    def misfit(self) -> float:
        """How much of what was measured it leaves unexplained, as a share of the latency."""

    def play(self, plan: Plan) -> Run: ...

    def replay(self, recording: Recording, slowdown: float) -> Run:
        """The recorded requests, with every cost multiplied by `slowdown`."""

    def without(self, limit: Limit) -> "Twin | None":
        """With that limit lifted or, for prefill and decode, twice as fast. None if it has no such part."""


@dataclass(frozen=True, eq=False)
class EngineTwin:
    replica: Replica
    config: EngineConfig
    timeout_s: float
    layout: Layout = ONE_REPLICA
    length_ratios: tuple[float, float] = (1.0, 1.0)  # the server's counts over the plan's, for prompts and answers
    misfit: float = 0.0

    @classmethod
    def of(cls, replica: Replica, timeout_s: float, replicas: int = 1) -> "EngineTwin":
        return cls(replica, configure(replica), timeout_s, Layout(replicas))

    def play(self, plan: Plan, placed: Ints | None = None) -> Run:
        if self.length_ratios != (1, 1):
            ratios = zip(("input_tokens", "output_tokens"), self.length_ratios, strict=True)
            counts = {name: np.rint(plan.column(name) * ratio).clip(min=1).astype(np.int64) for name, ratio in ratios}
            plan = replace(plan, rows=plan.rows.assign(**counts))
        if self.layout.replicas == 1:
            return play_virtual(plan, self.config, self.timeout_s)
        return simulate(plan, self.config, self.layout.fleet(plan, self.timeout_s, placed)).run

    def replay(self, recording: Recording, slowdown: float) -> Run:
        slower = replace(self, config=self.config.slowed(slowdown))._with(
            front_end_s=self.config.front_end_s * slowdown
        )
        return slower.play(recording.plan, self.layout.known_placement(recording) if self.layout.replicas > 1 else None)

    def without(self, limit: Limit) -> "EngineTwin | None":
        if limit in ("slow_replica", "affinity", "imbalance"):
            return self._better_routed(limit)
        if limit == "compute":
            return replace(self, config=self.config.slowed(0.5))
        if limit == "admission":
            return self._with(max_num_seqs=self.config.max_num_batched_tokens, max_num_queued_reqs=math.inf)
        if limit == "kv_cache":
            return self._with(kv_blocks=UNLIMITED)
        if limit == "cold_cache":
            return self._with(kv_blocks=UNLIMITED, prefix_caching=True)
        # A decoding request's token goes through the layers as a prompt's does, and only one of the two may gain.
        roofline = self.config.slowed(0.5, _PREFILL if limit == "prefill" else _DECODE).roofline
        half_s = self.config.roofline.token_s / 2
        roofline = replace(roofline, sample_s=roofline.sample_s + (half_s if limit == "prefill" else -half_s))
        return replace(self, config=replace(self.config, roofline=roofline))

    def _with(self, **changes: float) -> "EngineTwin":
        return replace(self, config=replace(self.config, **changes))  # type: ignore[arg-type]

    def _better_routed(self, limit: Limit) -> "EngineTwin | None":
        layout, sticky = self.layout, self.layout.router in (None, "session-hash", "prefix-aware")
        if limit == "slow_replica":
            return replace(self, layout=replace(layout, slowdowns=())) if layout.slow_names else None
        if limit == "affinity":
            return None if sticky else replace(self, layout=replace(layout, router="session-hash"))
        if layout.router in (None, "round-robin", "least-loaded", "prefix-aware") and not layout.shares:
            return None
        return replace(self, layout=replace(layout, router="prefix-aware" if sticky else "least-loaded", shares=()))


def slowed(replica: Replica, factor: float) -> Replica:
    """A fitted replica, with every cost multiplied."""
    assert replica.timing
    costs = {name: float(f"{max(cost * factor, 1e-6):.5g}") for name, cost in structs.asdict(replica.timing).items()}
    return structs.replace(replica, timing=structs.replace(replica.timing, **costs))
