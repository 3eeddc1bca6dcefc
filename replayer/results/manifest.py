"""What `manifest.json` holds: all that is known of a result before its first request."""

from typing import Any, Literal

from msgspec import field

from replayer.core.records import Origin, Record

Kind = Literal["run", "capacity", "stress"]
Role = Literal["warm-up", "probe", "busy", "random", "scout", "search", "refine", "confirm", "curve", "case"]
# A scenario's keys that do not change what is asked of the server, and those that only set the pace.
NOT_TRAFFIC = (
    *("format", "name", "description", "assumptions", "seed", "slo", "latency_budget", "too_long", "models"),
    *("simulator", "search", "stress", "candidates", "rate", "time_scale", "text", "prompts"),
)
OUTLINE = "outline"  # the trait that is all of an older result's `traffic`


class ColdStart(Record, frozen=True, kw_only=True):
    """From the one-token requests that come before any load."""

    ready_s: float | None  # how long --wait or --start waited
    first_request_ms: float
    warm_request_ms: float


class SimulatorError(Record, frozen=True, kw_only=True):
    """Nine in ten mean latencies that were measured on real GPUs lay within these factors of a preset's."""

    ttft: float
    tpot: float


class ServerFacts(Record, frozen=True, kw_only=True):
    mode: Literal["remote", "embedded", "virtual", "imported"]
    model: str
    context_tokens: int | None
    max_input_tokens: int | None = None  # if prompts have a limit of their own, below the context
    urls: list[str] = field(default_factory=list)
    dialect: str | None = None
    version: str | None = None
    simulator: dict[str, Any] | None = None
    simulator_error: SimulatorError | None = None  # unless it was calibrated
    slots: int | None = None
    cold_start: ColdStart | None = None
    replicas_seen: int | None = None  # behind a router
    command: str | None = None  # of --start, without its secrets

    @property
    def replicas(self) -> int:
        return max(len(self.urls), self.replicas_seen or 1)


class ClientFacts(Record, frozen=True, kw_only=True):
    api: str
    transport: str
    timeout_s: float
    tokenizer: str | None
    prompt_method: str
    template_tokens: float
    pins_output_length: bool
    trial_requests: int
    header_names: list[str]
    extra_body: dict[str, Any]
    added_fields: list[str] = field(default_factory=list)  # what was added to users' own requests, or changed in them
    text: str = "random"  # of generated prompts, as sent: random, prose, code, or `own` and a hash of the user's text


class WorkloadFacts(Record, frozen=True, kw_only=True):
    name: str
    fingerprint: str  # of the plan
    traffic: str  # of what it was made from, whatever the seed, the pace and the context limit
    requests: int
    duration_s: float
    rate_rps: float | None
    speedup: float | None
    adjusted: dict[str, int]
    traits: dict[str, str] = field(default_factory=dict)  # the hashes that make up `traffic`; none in older results


class Axis(Record, frozen=True, kw_only=True):
    """What a search raises. Its values are called levels."""

    name: str = "time"
    title: str = "Offered load"
    unit: str = "requests/s"
    is_rate: bool = True  # whether a level is the whole offered rate

    @property
    def raises_rate(self) -> bool:
        """Whether the capacity's rate is a limit on arrivals. On other axes it is only the rate that they ran at."""
        return self.name in ("time", "amplify")


class Manifest(Origin, frozen=True, kw_only=True):
    """All that a report needs besides the rows. Written before the first request."""

    format: int
    kind: Kind
    simulated: bool
    scenario: dict[str, Any]
    seed: int
    slo: list[str]
    workload: WorkloadFacts
    server: ServerFacts
    client: ClientFacts | None
    notes: list[str]
    axis: Axis = Axis()
    labels: dict[str, str] = field(default_factory=dict)
