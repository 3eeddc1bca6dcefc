"""Settings that a scenario file and the command line share. Kept light, since `--help` imports this."""

from typing import Annotated, Any, Literal

import msgspec

HEADROOM = 0.2
# The flags of `capacity` that a gate of two servers sets itself, or has no use for.
NOT_FOR_A_GATE = ("url", "virtual", "simulator", "metrics_url", "dcgm_url", "effort", "rates", "label")

Count = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
Cost = Annotated[float, msgspec.Meta(ge=1e-6, le=1e9)]


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a user wrote. Unknown keys are errors."""


class Timing(Settings, frozen=True, kw_only=True):
    """What a step costs, as `replayer calibrate` measured it. It stands in for the model and the GPU."""

    front_end_ms: Cost
    overhead_ms: Cost
    weights_ms: Cost  # the least that the matrix products take
    chunk_ms: Cost  # for each prompt in the step, whatever its length
    token_us: Cost
    request_us: Cost
    pair_ns: Cost  # one token attending to one other
    kv_read_ns: Cost  # for each stored token of each request


class Replica(Settings, frozen=True, kw_only=True):
    """The simulated replica. What is left out takes vLLM's default for that GPU."""

    model: str = "llama-3.1-8b"
    gpu: str = "h100"
    gpus: Count = 1
    quantization: Literal["bf16", "fp8", "int4"] | None = None
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    max_model_len: Count | None = None
    max_num_seqs: Count | None = None
    max_num_batched_tokens: Count | None = None
    gpu_memory_utilization: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    kv_blocks: Count | None = None
    enable_prefix_caching: bool = True
    scheduling_policy: Literal["fcfs", "priority"] = "fcfs"
    max_num_queued_reqs: Annotated[int, msgspec.Meta(ge=0)] | None = None
    timing: Timing | None = None


class Search(Settings, frozen=True, kw_only=True):
    """How `capacity` spends its time. What is left out follows from the SLOs."""

    scale_by: Literal["time", "amplify", "peak", "input", "output", "length", "concurrency"] = "time"
    effort: Literal["quick", "standard", "thorough"] = "standard"
    budget: str | None = None
    rates: tuple[Positive, ...] = ()
    warm_up: str | None = None
    step_duration: str | None = None
    step_requests: Count | None = None
    whole: bool = False
    max_rate: Positive | None = None
    headroom: Annotated[float, msgspec.Meta(ge=0)] = HEADROOM


Case = Literal["baseline", "low", "normal", "peak", "growth", "spike", "long-tail", "mixed"]


class Stress(Settings, frozen=True, kw_only=True):
    """The matrix of `stress`. Factors multiply the workload's mean rate."""

    cases: tuple[Case, ...] | None = None
    repeats: Annotated[int, msgspec.Meta(ge=1, le=100)] = 3
    low_factor: Positive = 0.3
    peak_factor: Positive | None = None
    growth_factor: Positive = 1.5  # on top of the peak
    spike_factor: Annotated[float, msgspec.Meta(ge=1, le=1000)] = 5
    soak: str | None = None


class LatencyBudget(Settings, frozen=True, kw_only=True):
    """The most that the p99 of each part of a request's time should be."""

    queue: str | None = None
    prefill: str | None = None
    decode: str | None = None
    network: str | None = None


class Candidate(Settings, frozen=True, kw_only=True):
    """One entry of a bake-off: a server at `url`, or else a simulated replica."""

    name: str
    url: tuple[str, ...] = ()
    model: str | None = None
    tokenizer: str | None = None
    api_key_env: str | None = None
    dcgm_url: tuple[str, ...] = ()
    simulator: dict[str, str] = {}
    labels: dict[str, str] = {}


class Target(Settings, frozen=True, kw_only=True):
    """The server, and how to talk to it. With no URL it is the simulated replica."""

    urls: tuple[str, ...] = ()
    virtual: bool = False
    model: str | None = None
    tokenizer: str | None = None
    api: Literal["chat", "completions", "generate"] = "chat"
    dialect: Literal["auto", "vllm", "tgi", "sglang", "llamacpp", "ollama", "openai"] = "auto"
    transport: Literal["fast", "httpx"] = "fast"
    context_tokens: Count | None = None
    timeout: str = "10m"
    wait: str = "0"
    api_key_env: str | None = None
    headers: tuple[str, ...] = ()
    extra_body: dict[str, Any] = {}
    ca_file: str | None = None
    traceparent: bool = False
    metrics_interval: str = "1s"
    metrics_urls: tuple[str, ...] = ()
    workers: Annotated[int, msgspec.Meta(ge=1, le=1000)] | Literal["auto"] | None = None
    ray: str | None = None
    serve_metrics: str | int | None = None
    dcgm_urls: tuple[str, ...] = ()
    labels: dict[str, str] = {}
