"""What a fleet plan starts from: the demand, and what one replica can do."""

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
