"""A profile, as it is stored. Times count from the trace's first arrival; what is unknown is None."""

from typing import ClassVar, Literal

from msgspec import Struct, field

from replayer.core.records import FORMAT, Origin, Result

Values = list[float | None]
Peaks = dict[str, float | None]  # requests/s, by the window's length
LeftOut = dict[str, str]  # the reason, by the figure's name
TEXT, WITH_IMAGES = "text", "text with images"  # the names of text generation among the kinds


class Spread(Struct, frozen=True):
    p50: float | None = None
    p95: float | None = None
    p99: float | None = None
    mean: float | None = None
    max: float | None = None


class Window(Struct, frozen=True):
    start_s: float
    length_s: float
    requests: int
    tokens: int | None  # input and output
    rate_rps: float | None  # None if the window outlasts the trace


class TrafficGroup(Struct, frozen=True):
    name: str
    requests: int
    request_share: float
    rate_rps: float | None
    input_token_share: float | None = None
    output_token_share: float | None = None
    token_share: float | None = None
    mean_input_tokens: float | None = None
    mean_output_tokens: float | None = None
    members: int = 1  # how many values of the label it stands for
    peak_rps: Peaks | None = None  # for regions


class KindShare(Struct, frozen=True):
    """The requests of one kind. A mean is over those that have the size."""

    name: str
    requests: int
    request_share: float
    mean_input_tokens: float | None
    mean_items: float | None
    mean_images: float | None
    mean_audio_s: float | None


class LengthHistogram(Struct, frozen=True):
    up_to_tokens: Values  # None for no limit
    shares: list[float]


class RateSeries(Struct, frozen=True):
    """Whole windows from `start_s` on. None is a gap."""

    start_s: float
    step_s: float
    rate_rps: Values
    input_tokens_per_s: Values | None
    output_tokens_per_s: Values | None
    forecast_rps: Values | None
    forecast_high_rps: Values | None


class Dispersion(Struct, frozen=True):
    window_s: float
    index: float


class Autocorrelation(Struct, frozen=True):
    lag_s: float
    window_s: float
    correlation: float


class Doublings(Struct, frozen=True):
    count: int
    pairs: int
    largest_ratio: float | None


class Burstiness(Struct, frozen=True):
    per_second_cv: float | None
    poisson_per_second_cv: float | None
    doublings: Doublings | None
    dispersion: list[Dispersion]
    autocorrelation: list[Autocorrelation]
    hurst: float | None
    hurst_windows_s: tuple[float, float] | None


class Contributor(Struct, frozen=True):
    name: str
    share: float  # of the requests above the usual


class RecurringPeak(Struct, frozen=True):
    days: str
    from_time: str
    to_time: str
    rate_rps: float
    multiplier: float  # over the mean rate
    causes: list[Contributor]


class Burst(Struct, frozen=True):
    start_s: float
    length_s: float
    rate_rps: float  # in the window that is furthest above its forecast
    forecast_rps: float
    extra_requests: int
    causes: list[Contributor]


class Seasons(Struct, frozen=True):
    cycle: str
    window_s: float
    peaks: list[RecurringPeak]
    burst_count: int
    bursts: list[Burst]  # the largest


class RegionalRise(Struct, frozen=True):
    """What an event did in one region."""

    name: str
    share: float  # of the extra requests
    multiplier: float | None
    delay_s: float | None  # after the first region to be half-way up


class Event(Struct, frozen=True):
    name: str
    start_s: float
    end_s: float
    window_s: float
    before_rps: float | None
    peak_rps: float | None
    multiplier: float | None
    ramp_s: float | None  # from 10% to 90% of the rise
    ramp_rps_per_min: float | None
    regions: list[RegionalRise]
    causes: list[Contributor]
    scenario: str | None = None


class ProfileManifest(Origin, frozen=True, kw_only=True):
    settings: dict[str, str] = field(default_factory=dict)


class ProfileResult(Result, frozen=True, kw_only=True):
    described_by: ClassVar[str] = "traffic.profile.page:describe_profile"

    format: int = FORMAT
    kind: Literal["profile"] = "profile"
    simulated: bool = False
    answer: str = ""
    next_command: str | None = None
    source: str
    start_unix_s: float | None
    time_zone: str | None  # None without dates
    requests: int
    duration_s: float
    rate_rps: float | None
    input_tokens_per_s: float | None
    output_tokens_per_s: float | None
    missing_share: float | None = None  # of a history's time
    input_tokens: Spread
    output_tokens: Spread
    gap_ms: Spread = Spread()
    gap_cv: float | None = None
    busiest: Window | None
    busiest_by_tokens: Window | None
    peak_rps: Peaks
    peak_multiplier: float | None = None
    peak_over_valley: float | None = None
    hour_of_day_rps: Values | None = None
    hour_of_week_rps: list[Values] | None = None  # from Monday, or from the first day of a trace with no dates
    baseline_rps: float | None
    baseline_window_s: float | None
    groups: dict[str, list[TrafficGroup]]  # by label
    kinds: list[KindShare] = field(default_factory=list)  # empty where all is plain text
    streaming_share: float | None = None
    token_buckets: list[TrafficGroup] = field(default_factory=list)
    long_prompts: TrafficGroup | None = None
    prefix_hit_rate: float | None = None
    burstiness: Burstiness
    causes_by: str | None  # the label that causes are values of
    seasons: Seasons | None
    events: list[Event]
    histograms: dict[str, LengthHistogram]
    series: RateSeries | None
    left_out: LeftOut
    notes: list[str]
    manifest: ProfileManifest = field(default_factory=ProfileManifest)

    @property
    def generates_text(self) -> bool:
        return not self.kinds or any(kind.name in (TEXT, WITH_IMAGES) for kind in self.kinds)
