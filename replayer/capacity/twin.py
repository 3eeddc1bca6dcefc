"""A twin: a model of the server that plays any plan in virtual time. This one is the simulator's batching engine."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import pandas as pd
from msgspec import structs

from replayer.analysis.results import Limit
from replayer.capacity.recording import Recording
from replayer.core.settings import Replica
from replayer.core.tables import Gaps, Plan, Run, run_info
from replayer.runners.shards import shards
from replayer.runners.virtual import play_virtual
from replayer.simulator.hardware import EngineConfig, configure

UNLIMITED = 2**30
_PREFILL = ("token_s", "pair_s", "chunk_s", "exchange_s")
_DECODE = ("overhead_s", "weights_s", "sample_s", "kv_read_s", "experts_s")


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
    replicas: int = 1  # which take the requests in turn, as several --url do
    length_ratios: tuple[float, float] = (1.0, 1.0)  # the server's counts over the plan's, for prompts and answers
    misfit: float = 0.0

    @classmethod
    def of(cls, replica: Replica, timeout_s: float, replicas: int = 1) -> "EngineTwin":
        return cls(replica, configure(replica), timeout_s, replicas)

    def play(self, plan: Plan) -> Run:
        if self.length_ratios != (1, 1):
            ratios = zip(("input_tokens", "output_tokens"), self.length_ratios, strict=True)
            counts = {name: np.rint(plan.column(name) * ratio).clip(min=1).astype(np.int64) for name, ratio in ratios}
            plan = replace(plan, rows=plan.rows.assign(**counts))
        if self.replicas == 1:
            return play_virtual(plan, self.config, self.timeout_s)
        parts = shards(plan, self.replicas)
        runs = [
            play_virtual(replace(p, rows=p.rows.drop(columns="request_id")), self.config, self.timeout_s) for p in parts
        ]
        return merged(plan, parts, runs)

    def replay(self, recording: Recording, slowdown: float) -> Run:
        slower = self._scaled((*_PREFILL, *_DECODE), slowdown)
        return slower._with(front_end_s=self.config.front_end_s * slowdown).play(recording.plan)

    def without(self, limit: Limit) -> "EngineTwin | None":
        if limit == "admission":
            return self._with(max_num_seqs=self.config.max_num_batched_tokens, max_num_queued_reqs=math.inf)
        if limit == "kv_cache":
            return self._with(kv_blocks=UNLIMITED)
        if limit == "cold_cache":
            return self._with(kv_blocks=UNLIMITED, prefix_caching=True)
        # A decoding request's token goes through the layers as a prompt's does, and only one of the two may gain.
        faster, half_s = (
            self._scaled(_PREFILL if limit == "prefill" else _DECODE, 0.5),
            self.config.roofline.token_s / 2,
        )
        roofline = faster.config.roofline
        roofline = replace(roofline, sample_s=roofline.sample_s + (half_s if limit == "prefill" else -half_s))
        return replace(self, config=replace(self.config, roofline=roofline))

    def _with(self, **changes: float) -> "EngineTwin":
        return replace(self, config=replace(self.config, **changes))  # type: ignore[arg-type]

    def _scaled(self, costs: tuple[str, ...], factor: float) -> "EngineTwin":
        roofline = self.config.roofline
        roofline = replace(roofline, **{name: getattr(roofline, name) * factor for name in costs})
        return replace(self, config=replace(self.config, roofline=roofline))


def slowed(replica: Replica, factor: float) -> Replica:
    """A fitted replica, with every cost multiplied."""
    assert replica.timing
    costs = {name: float(f"{max(cost * factor, 1e-6):.5g}") for name, cost in structs.asdict(replica.timing).items()}
    return structs.replace(replica, timing=structs.replace(replica.timing, **costs))


def merged(plan: Plan, parts: list[Plan], runs: list[Run]) -> Run:
    """One run of `plan`, from those of its shards."""
    ids = [part.column("request_id") for part in parts]
    rows = pd.concat([run.rows.assign(request_id=own) for run, own in zip(runs, ids, strict=True)])
    rows = rows.astype({"outcome": "category", "error": "category"}).sort_values("request_id", ignore_index=True)

    def gaps() -> Iterator[Gaps]:
        for run, own in zip(runs, ids, strict=True):
            yield from (batch._replace(request_id=own[batch.request_id]) for batch in run.gaps())

    return Run(rows, gaps, run_info(plan))
