"""What a fleet plan starts from: the demand, and what one replica can do."""

from replayer.analysis.results import Range
from replayer.core.records import Record


class Tenant(Record, frozen=True, kw_only=True):
    name: str
    request_share: float
    token_share: float | None


class Demand(Record, frozen=True, kw_only=True):
    """From plain numbers, only the peak is known."""

    source: str
    peak_rps: float
    window_s: float | None = None  # that the peaks are means over
    counted_ratio: float = 1  # what the peak was divided by, as the capacity has such bursts in it already
    mean_rps: float | None = None
    burst_rps: float | None = None
    duration_s: float | None = None
    start_unix_s: float | None = None
    step_s: float | None = None
    rates_rps: tuple[float | None, ...] = ()  # the mean of each step; None is a gap
    region_peaks_rps: dict[str, float] | None = None
    tenants: tuple[Tenant, ...] = ()
    input_tokens: float | None = None  # a mean, as is the next
    output_tokens: float | None = None
    input_tokens_p95: float | None = None
    output_tokens_p95: float | None = None
    prefill_tokens_per_s: float | None = None  # the p95 over time, as is the next
    decode_tokens_per_s: float | None = None
    prefix_hit_rate: float | None = None  # with an unlimited cache


class Supply(Record, frozen=True, kw_only=True):
    """One replica. From plain numbers, only its capacity is known."""

    source: str
    simulated: bool = False
    capacity_rps: float
    capacity_interval_rps: Range | None = None
    utilization: float  # capacity times this is the load to run at
    window_s: float | None = None  # that the capacity is a mean over
    whole: bool = False  # whether it is the mean of a whole workload, with its peaks
    bursts: tuple[tuple[float, float], ...] = ()  # shorter windows, each with the peak over the mean that it bore
    slo: tuple[str, ...] = ()
    model: str | None = None  # as the server names it
    dialect: str | None = None
    # At the load to run at:
    latency_s: float | None = None  # the mean E2E
    in_flight: float | None = None  # requests in flight, on average
    waiting: float | None = None  # likewise, of those that the server has queued
    kv_usage: float | None = None
    input_tokens: float | None = None  # a mean, as is the next
    output_tokens: float | None = None
    prefix_hit_rate: float | None = None
    attempts_per_success: float = 1
    kv_tokens: float | None = None  # what its cache holds
    slots: int | None = None  # the most requests that it serves at once
    cold_start_s: float | None = None
    gpus: float | None = None
    price: float | None = None  # for an hour
    watts: float | None = None

    @property
    def watermark_rps(self) -> float:
        return self.capacity_rps * self.utilization
