"""What `compare` gives."""

from collections.abc import Sequence
from typing import Literal

from msgspec import field

from replayer.analysis.results import Range
from replayer.core.records import FORMAT, Origin, Record, Result
from replayer.results.manifest import Axis

Basis = Literal["price", "gpu", "replica", "latency"]


class LoadPoint(Record, frozen=True, kw_only=True):
    """A load that a candidate sustained."""

    rate_rps: float  # for one replica, as are all these figures
    level: float | None = None  # on the axis, where that is not a rate
    p99_ms: float
    cost: float | None  # of a million tokens: money, or else hours of a GPU or of a replica
    on_frontier: bool = False


class RankedCandidate(Record, frozen=True, kw_only=True):
    name: str
    rank: int | None = None
    simulated: bool
    labels: dict[str, str]
    source: Literal["measured", "predicted", "failed", "untried"] = "measured"  # a simulated search counts as measured
    remark: str | None = None  # why it is not ranked
    log: Sequence[str] = ()  # the last lines, of a server that failed
    command: str | None = None  # that starts it
    predicted_before: float | None = None  # its capacity, before it was measured
    level: float | None = None  # the capacity on the result's axis, where that is not a rate
    level_interval: Range | None = None
    capacity_rps: float | None = None  # for a run: its goodput; with a `level`: the rate at that level
    capacity_interval_rps: Range | None = None
    capacity_per_gpu_rps: float | None = None
    total_tokens_per_s: float | None = None
    items_per_s: float | None = None
    audio_s_per_s: float | None = None
    cost_per_audio_hour: float | None = None
    cost_per_million_tokens: float | None = None
    cost_per_million_output_tokens: float | None = None
    cost_per_thousand_good_requests: float | None = None
    tokens_per_joule: float | None = None
    energy: Literal["measured", "estimated"] | None = None
    p99_ms: float | None = None  # at that load
    p99_interval_ms: Range | None = None  # for a run
    tie_interval: Range | None = None  # what must overlap the best one's for a tie, if it is not the interval
    curve: Sequence[LoadPoint] = ()

    @property
    def capacity(self) -> float | None:
        """In the unit of the result's axis."""
        return self.level or self.capacity_rps

    @property
    def interval(self) -> Range | None:
        return self.level_interval or self.capacity_interval_rps


class Tightening(Record, frozen=True, kw_only=True):
    """Read off the saved steps, and so not confirmed."""

    factor: float  # on every latency bound
    capacity_rps: dict[str, float | None]
    winners: list[str]
    levels: dict[str, float | None] = field(default_factory=dict)  # in place of the rates, on an axis that is no rate


class CompareResult(Result, frozen=True, kw_only=True):
    described_by = "compare.page:describe_ranking"

    format: int = FORMAT
    kind: Literal["compare"] = "compare"
    simulated: bool
    answer: str
    workload: str
    of: Literal["capacity", "run"]
    slo: list[str]
    basis: Basis
    currency: str  # of prices and costs
    axis: Axis | None = None  # what the searches raised, if not the rate
    metric: str  # of `p99_ms`
    winner: str | None
    too_close_to_call: list[str]
    command: str | None = None  # that starts the highest ranked, in a sweep
    partial: bool = False
    server_time_s: float | None = None  # of a sweep, with the servers' starts
    all_failed: bool  # every candidate missed the SLO at every load
    candidates: list[RankedCandidate]
    tightening: list[Tightening]
    differences: dict[str, dict[str, str]]
    warnings: list[str]
    notes: list[str]  # what the figures assume
    manifest: Origin = field(default_factory=Origin)
