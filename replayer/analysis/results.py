"""What `result.json` holds. None is written as null, and means not measured or not found."""

from typing import Literal

from msgspec import field

from replayer.core.answers import Fault
from replayer.core.metrics import LATENCIES, LIVE
from replayer.core.records import Record, Result
from replayer.core.settings import Router
from replayer.core.tables import Ending, Worker
from replayer.results.manifest import Axis, Manifest, Role

Verdict = Literal["pass", "fail", "inconclusive", "invalid"]
Range = tuple[float, float]


class Distribution(Record, frozen=True, kw_only=True):
    p50: float | None = None
    p90: float | None = None
    p95: float | None = None
    p99: float | None = None
    mean: float | None = None
    max: float | None = None


class Requests(Record, frozen=True, kw_only=True):
    planned: int
    ok: int
    failed: int
    unfinished: int  # in flight when a partial run ended
    not_sent: int
    cancelled: int = 0  # as planned


class CriticalPath(Record, frozen=True, kw_only=True):
    """Means over some tasks. The times add up to the task's."""

    calls: float
    model_ms: float  # with the queue, where the server does not give that
    queue_ms: float | None
    tools_ms: float


class TaskFigures(Record, frozen=True, kw_only=True):
    planned: int
    ok: int
    failed: int  # some call failed, after any retries
    unfinished: int  # when a partial run ended
    calls: float  # in a task, on average
    concurrent_mean: float | None  # tasks in progress
    concurrent_peak: int
    cached_share: float | None  # of their prompt tokens, by the server's counts
    critical_path: CriticalPath | None
    slowest_critical_path: CriticalPath | None  # of the slowest 5%


class KindFigures(Record, frozen=True, kw_only=True):
    """Of the requests of one kind. Rates are of the successes."""

    requests: int
    throughput_rps: float | None
    items_per_s: float | None
    tokens_per_s: float | None
    audio_s_per_s: float | None  # for live audio, this is the mean number of sessions at once
    e2e_ms: Distribution


class Failure(Record, frozen=True, kw_only=True):
    outcome: str
    count: int
    message: str | None  # the commonest


class Check(Record, frozen=True, kw_only=True):
    slo: str
    metric: str
    percentile: float
    verdict: Verdict
    bound_ms: float | None
    observed_ms: float | None  # with failures ranked last; None where the percentile falls among them
    samples: int
    misses: int
    allowed_misses: int
    more_samples: int  # what an inconclusive check still needs


class Tokens(Record, frozen=True, kw_only=True):
    input: float | None
    output: float | None


class Lengths(Record, frozen=True, kw_only=True):
    """How near the server's counts came to the plan's, over the successes that had counts."""

    exact_share: Tokens
    ratio: Tokens  # counted over planned, in total
    mean: Tokens  # the server's, or else the plan's
    p95: Tokens | None = None  # the plan's


class Timeline(Record, frozen=True, kw_only=True):
    """Columns, a row for each slice of time. Latencies and failures belong to the slice in which they were due."""

    length_s: float
    start_s: list[float]
    offered_rps: list[float]
    throughput_rps: list[float]
    failed_rps: list[float]
    in_flight: list[int]
    running: list[float | None]  # by the server's metrics, as is the next
    waiting: list[float | None]
    ttft_p99_ms: list[float | None]
    e2e_p99_ms: list[float | None]


class Group(Record, frozen=True, kw_only=True):
    name: str
    requests: int
    failed: int
    token_share: float
    attainment: float | None
    ttft_p50_ms: float | None
    ttft_p99_ms: float | None
    tpot_p99_ms: float | None
    e2e_p50_ms: float | None
    e2e_p99_ms: float | None
    image_tokens: float | None = None  # for each image, as the server counted


class Breakdown(Record, frozen=True, kw_only=True):
    fairness: float | None  # Jain's index of the groups' attainment: 1 is even, 1/n is all to one
    groups: list[Group]


class PrefixHits(Record, frozen=True, kw_only=True):
    """Shares of the prompt tokens."""

    planned: float  # with an unlimited cache
    observed: float | None


class Speculation(Record, frozen=True, kw_only=True):
    """Of speculative decoding, by the server's own counts."""

    acceptance_rate: float | None = None  # the share of the drafted tokens that were kept
    tokens_per_step: float | None = None  # for one request, over all its steps after the first token


class FaultCounts(Record, frozen=True, kw_only=True):
    checked: int
    faults: dict[Fault, int]  # an answer may have several


class Breakage(Record, frozen=True, kw_only=True):
    """A fault that answers have under load, and not on the idle server."""

    fault: Fault
    rate_rps: float | None
    in_flight: int  # the requests in flight from which it appears
    share: float
    idle_share: float


class AnswerCheck(Record, frozen=True, kw_only=True):
    loaded: FaultCounts  # of a sample of the run's answers
    idle: FaultCounts  # of those requests, sent again one at a time if many had a fault
    breakage: Breakage | None


class Recovery(Record, frozen=True, kw_only=True):
    peak_s: tuple[float, float]
    metric: str
    normal_ms: float  # p90 before the peak
    worst_ms: float | None
    recovery_s: float | None  # from the peak's end; None if the run ended first


class ServerLoad(Record, frozen=True, kw_only=True):
    """From the server's own metrics, and DCGM's, over the measured window."""

    samples: int
    restarts: int
    waiting_mean: float | None
    waiting_max: float | None
    running_mean: float | None
    running_max: float | None
    kv_usage_mean: float | None
    kv_usage_max: float | None
    preemptions: int | None
    cache_hit_rate: float | None
    queue_mean_ms: float | None
    prefill_mean_ms: float | None
    output_tokens_per_s: float | None
    gpu_power_w: float | None  # summed over the exporters' GPUs
    gpu_busy: float | None  # a share of the time, as are the next two
    gpu_tensor_active: float | None
    gpu_memory_active: float | None


class ReplicaFigures(Record, frozen=True, kw_only=True):
    """Times and levels are means."""

    name: str
    requests: int | None
    in_flight: float | None
    cached_share: float | None
    queue_ms: float | None
    ttft_ms: float | None
    itl_ms: float | None
    e2e_ms: float | None
    kv_usage: float | None = None
    preemptions: int | None = None
    slowdown: float | None = None  # its step time over the typical replica's, at the same load


class RoutingFault(Record, frozen=True, kw_only=True):
    kind: Literal["imbalance", "slow_replica", "affinity"]
    replica: str | None
    cost: float  # an estimated share of the capacity; for affinity, the most that it can be
    finding: str


class Routing(Record, frozen=True, kw_only=True):
    source: Literal["requests", "metrics"]  # of `replicas`
    policy: Router | None  # that the spread looks like
    sticky_share: float | None  # of the later turns, those that reached the same replica as the turn before
    replicas: list[ReplicaFigures]
    reported: list[ReplicaFigures]  # by their metrics, where `replicas` is by the requests
    faults: list[RoutingFault]  # the costliest first


class Part(Record, frozen=True, kw_only=True):
    """A part of a request's time. Those that the server does not tell apart are one, such as `queue+network`."""

    name: str
    mean_ms: float
    p99_ms: float | None
    slowest_ms: float | None  # its mean over the slowest 1% of requests


class Occupancy(Record, frozen=True, kw_only=True):
    """Requests in flight."""

    mean: float
    peak: int
    littles_law: float  # the arrival rate times the mean time in flight


class SlowRequest(Record, frozen=True, kw_only=True):
    request_id: int
    trace_id: str | None  # its x-request-id, and the trace id of its traceparent
    tenant: str
    input_tokens: int
    output_tokens: int
    ttft_ms: float | None
    e2e_ms: float | None
    outcome: str


Limit = Literal[
    "admission",
    "prefill",
    "decode",
    "kv_cache",
    "noisy_tenant",
    "long_requests",
    "long_prompts",
    "cold_cache",
    "slow_start",
    "generator",
    "answers",
    "imbalance",
    "slow_replica",
    "affinity",
    "compute",
    "endpoint",
    "unknown",
]


class Diagnosis(Record, frozen=True, kw_only=True):
    limit: Limit
    finding: str
    evidence: list[str]
    advice: str


class Summary(Record, frozen=True, kw_only=True):
    """One run, over its measured requests."""

    verdict: Verdict
    reasons: list[str]  # why the verdict is not `pass`, each with its remedy
    warnings: list[str]
    checks: list[Check]
    partial: bool
    ending: Ending
    requests: Requests
    failures: list[Failure]
    duration_s: float
    measured_s: tuple[float, float] | None
    offered_rps: float | None
    throughput_rps: float | None
    goodput_rps: float | None
    attainment: float | None  # the share of requests that met every bound
    tokens_per_s: Tokens
    backlog_growing: bool
    ttft_ms: Distribution
    itl_ms: Distribution
    tpot_ms: Distribution
    e2e_ms: Distribution
    queue_ms: Distribution
    first_answer_ms: Distribution
    ttft_from_sent_ms: Distribution
    e2e_from_sent_ms: Distribution
    send_lag_ms: Distribution
    loop_lag_ms: Distribution
    timestamps: str
    lengths: Lengths
    timeline: Timeline
    concurrency: int | None  # set for a closed loop
    attempts_per_success: float | None
    prefix_hits: PrefixHits | None
    recovery: Recovery | None
    breakdown: dict[str, Breakdown]  # by tenant, client, model, scenario, replica, tokens and input, if several
    server: ServerLoad | None
    split: list[Part]
    occupancy: Occupancy | None
    slowest: list[SlowRequest]
    diagnosis: Diagnosis | None  # if it failed, or was invalid
    kinds: dict[str, KindFigures] = field(default_factory=dict)  # other than text generation
    items_per_s: float | None = None
    audio_s_per_s: float | None = None
    real_time_factor: Distribution = Distribution()  # of transcriptions
    final_ms: Distribution = Distribution()  # from a live session's last audio to its final text
    lag_ms: Distribution = Distribution()  # of its text behind the speaker
    image_tokens: float | None = None  # for each image, as the server counted
    routing: Routing | None = None
    tasks: TaskFigures | None = None
    task_ms: Distribution = Distribution()
    answers: AnswerCheck | None = None
    speculation: Speculation = Speculation()
    workers: tuple[Worker, ...] = ()  # none in virtual time

    @property
    def only_kind(self) -> str | None:
        """If every request was of the one kind, and that is not text generation."""
        return next((kind for kind, each in self.kinds.items() if each.requests == self.requests.planned), None)

    @property
    def has_ttft(self) -> bool:
        return not self.kinds or sum(each.requests for each in self.kinds.values()) < self.requests.planned

    @property
    def is_mixed(self) -> bool:
        return len(self.kinds) + self.has_ttft > 1

    @property
    def latencies(self) -> tuple[str, ...]:
        """Those that mean something for its requests. A live session's `ttft` is the time to its first text."""
        own = LATENCIES if self.has_ttft else ("ttft",) if self.only_kind == "realtime" else ("e2e",)
        return *own, *(("task",) if self.tasks else ()), *(LIVE if "realtime" in self.kinds else ())


class Allowance(Record, frozen=True, kw_only=True):
    """A part of the latency, beside the scenario's budget for it."""

    part: str
    budget_ms: float
    p99_ms: float | None
    within: bool | None


class RunResult(Summary, Result, frozen=True, kw_only=True):
    described_by = "replay.page:describe_run"

    format: int
    kind: Literal["run"]
    simulated: bool
    answer: str
    slo: list[str]
    latency_budget: list[Allowance]
    manifest: Manifest


# warm-up: in no figure. probe: to fit the twin. busy, random: a period of the workload, near the limit. curve: away
# from the limit. confirm, search: the whole workload in virtual time, at the capacity and above it. case: of a stress
# matrix or a gate. scout, refine: only in results of format 1.


class Step(Summary, frozen=True, kw_only=True):
    number: int
    role: Role
    level: float  # on the search's axis
    rate_rps: float
    case: str | None = None


class Point(Record, frozen=True, kw_only=True):
    """The whole workload at one load, from the sound steps there. Where `at_least`, latencies are lower bounds."""

    rate_rps: float
    level: float
    verdict: Verdict
    steps: list[int]
    requests: int
    at_least: bool
    ttft_p99_ms: float | None
    itl_p99_ms: float | None
    tpot_p99_ms: float | None
    e2e_p99_ms: float | None
    queue_p99_ms: float | None
    throughput_rps: float | None
    goodput_rps: float | None
    failed_share: float
    input_tokens_per_s: float | None
    output_tokens_per_s: float | None
    speculation: Speculation = Speculation()
    task_p99_ms: float | None = None
    final_p99_ms: float | None = None
    lag_p99_ms: float | None = None


class CurvePoint(Record, frozen=True, kw_only=True):
    """The whole workload at one load, as the twin predicts it, corrected by what was measured."""

    level: float
    rate_rps: float
    throughput_rps: float
    goodput_rps: float
    failed_share: float
    p99_ms: dict[str, float]  # of the successes, by metric
    p99_band_ms: dict[str, Range] = field(default_factory=dict)
    percentiles_ms: dict[str, list[float | None]]  # at `curve.PERCENTILES`; None falls among the failures
    slo_ms: dict[str, float | None]  # each SLO's own percentile, likewise
    e2e_mean_ms: float | None
    input_tokens: float  # a mean, as are the rest
    output_tokens: float
    running: float | None = None
    waiting: float | None = None
    kv_usage: float | None = None
    cached_share: float | None = None  # of the prompt tokens, where prompts share any
    task_mean_ms: float | None = None


class Cause(Record, frozen=True, kw_only=True):
    """A suspected limit, tested on the twin."""

    limit: Limit
    change: str
    gain: float  # in capacity, as a share
    at_least: bool


class IdleMiss(Record, frozen=True, kw_only=True):
    """An SLO that fails with one request at a time."""

    slo: str
    idle_ms: float  # its percentile then
    prompt_tokens: int | None  # the longest prompt that meets its bound


class Evidence(Record, frozen=True, kw_only=True):
    """How much of a capacity was measured, and how well the twin predicted."""

    twin: Literal["engine", "queue"]
    periods: int
    requests: int  # in those
    slow_share: float  # of the requests that the twin puts near or over a bound, those that were replayed
    ttft_error: float | None  # the median for a request, before the twin had seen its period; as is the next
    e2e_error: float | None
    correction: float | None  # the limit over the twin's own, less one
    router: Router | None = None  # that the twin of a fleet took it to have
    drift: float | None  # how far the limit moved during the search, if it surely did


class Zones(Record, frozen=True, kw_only=True):
    """Each is [from, to] on the search's axis; an open end is None."""

    stable: tuple[float, float] | None
    risk: tuple[float, float] | None
    unstable: tuple[float, None] | None


class Tier(Record, frozen=True, kw_only=True):
    """Input and output tokens/s of the whole workload, between which prompts of one length begin to miss."""

    input_tokens: str
    holds_to_tokens_per_s: float | None
    breaks_at_tokens_per_s: float | None


Finding = Literal["found", "nothing_failed", "everything_failed", "generator_limit", "unfinished"]


class CapacityResult(Result, frozen=True, kw_only=True):
    described_by = "capacity.page:describe_search"

    format: int
    kind: Literal["capacity"]
    simulated: bool
    answer: str
    finding: Finding
    partial: bool
    confirmed: bool  # False for a capacity read off steps that were run for another SLO
    slo: list[str]
    # A search of format 1 measured a typical stretch of a long trace, unless it was virtual or had --whole.
    meaning: Literal["whole_workload", "format_1"] = "format_1"
    capacity_rps: float | None
    capacity_interval_rps: tuple[float, float] | None
    capacity_times: float | None = None  # as a multiple of the workload as given
    binding_slo: str | None = None
    capacity_tasks_per_s: float | None = None
    capacity_agents: float | None = None  # the tasks in progress at the capacity, on average
    capacity_items_per_s: float | None = None
    capacity_audio_s_per_s: float | None = None  # of transcriptions
    capacity_sessions: float | None = None  # of live audio at once, on average
    cache_thrash_rps: float | None = None  # from which the cache evicts what will be needed again
    sustained_rps: float | None = None  # with the same requests arriving as a Poisson process
    server_time_s: float | None = None
    highest_pass_rps: float | None
    knee_rps: float | None
    knee_metric: str | None
    saturation_rps: float | None
    watermark_rps: float | None
    headroom: float
    axis: Axis
    levels: dict[str, float | None]  # capacity, knee, saturation and watermark, on the axis
    capacity_interval: tuple[float, float] | None  # likewise
    # Without the error of a simulator that was not calibrated, which the two other intervals include.
    simulation_interval: Range | None = None
    standard_errors: Range = (0, 0)  # as shares: of the measurement, and of the sample of a random workload
    zones: Zones
    tokens_per_s: dict[str, Tokens]  # at capacity, knee, saturation, watermark, and the start of risk and unstable
    diagnosis: Diagnosis | None
    causes: list[Cause] = field(default_factory=list)
    idle_miss: IdleMiss | None = None
    diagnosed_step: int | None  # the one near the capacity with the most misses
    latency_budget: list[Allowance]  # at that step
    tiers: list[Tier]
    evidence: Evidence | None = None
    # Windows in seconds, each with the workload's peak over its mean.
    peak_ratios: list[tuple[float, float]] = field(default_factory=list)
    warm_up_s: float | None
    outage: bool = False  # whether a lasting one ended the search
    warnings: list[str]
    curve: list[Point]
    estimated_curve: list[CurvePoint] = field(default_factory=list)
    steps: list[Step]
    manifest: Manifest

    @property
    def search_interval(self) -> Range | None:
        """For comparing with a search of the same simulated hardware, whose error is then the same."""
        return self.simulation_interval or self.capacity_interval


class StressCase(Record, frozen=True, kw_only=True):
    """Each range is the least and the most over the repeats."""

    name: str
    verdict: Verdict  # of its worst repeat
    steps: list[int]
    offered_rps: Range | None
    ttft_p99_ms: Range | None
    e2e_p99_ms: Range | None
    failed_share: Range | None
    attainment: Range | None
    slo_margin: Range | None  # the share of the tightest bound that was left; negative if it was missed
    recovery_s: Range | None
    tenants: dict[str, Range | None]  # attainment
    diagnosis: Diagnosis | None


class Trend(Record, frozen=True, kw_only=True):
    """A line through a soak."""

    metric: str
    start: float
    end: float
    drifts: bool


class StressResult(Result, frozen=True, kw_only=True):
    described_by = "replay.stress_page:describe_stress"

    format: int
    kind: Literal["stress"]
    simulated: bool
    answer: str
    verdict: Verdict
    partial: bool
    slo: list[str]
    cases: list[StressCase]
    drift: list[Trend]
    warnings: list[str]
    steps: list[Step]
    manifest: Manifest


Measurement = RunResult | CapacityResult | StressResult  # the results that have rows
