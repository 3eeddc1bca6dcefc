"""Settings that a scenario file and the command line share. Kept light, since `--help` imports this."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from replayer.core.errors import InputError
from replayer.core.kinds import ApiName
from replayer.core.labels import parse_labels
from replayer.core.options import Settings, option, verbatim
from replayer.core.server_command import parse_command
from replayer.core.units import parse_duration, parse_share, positive_duration

HEADROOM = 0.2

Count = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
Router = Literal["round-robin", "least-loaded", "prefix-aware", "central-queue", "session-hash", "random"]
Cost = Annotated[float, msgspec.Meta(ge=1e-6, le=1e9)]


def _split(values: list[Any], _: str) -> list[Any]:
    return [part for value in values for part in (value.split(",") if isinstance(value, str) else [value])]


def _json_object(value: Any, flag: str) -> dict[str, Any]:
    example = """Write it as '{"temperature": 0}'."""
    try:
        fields = json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise InputError(f"{flag} is not JSON ({error}). {example}") from None
    if not isinstance(fields, Mapping):
        raise InputError(f"{flag} takes keys with values. {example}")
    return dict(fields)


def _labels(values: list[Any], _: str) -> dict[str, str]:
    return {key: value for each in values for key, value in parse_labels(each).items()}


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

    model: Annotated[str, option("NAME", "A preset, a config.json or a name on the hub. Default: llama-3.1-8b.")] = (
        "llama-3.1-8b"
    )
    gpu: Annotated[str, option("NAME", "A GPU preset. Default: h100.")] = "h100"
    gpus: Annotated[Count, option("N", "The tensor-parallel size.")] = 1
    quantization: Annotated[
        Literal["bf16", "fp8", "fp4", "int4"] | None,
        option("bf16|fp8|fp4|int4", "The format of the weights. Default: the model's own."),
    ] = None
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8"], option("auto|fp8", "The format of the KV cache. Default: auto, the checkpoint's own.")
    ] = "auto"
    max_model_len: Annotated[Count | None, option("N", "The context limit.")] = None
    max_num_seqs: Annotated[Count | None, option("N", "The most requests in a batch.")] = None
    max_num_batched_tokens: Annotated[Count | None, option("N", "The most tokens in a step.")] = None
    gpu_memory_utilization: Annotated[
        Annotated[float, msgspec.Meta(gt=0, le=1)],
        option("SHARE", "The share of GPU memory for weights and KV cache. Default: 1."),
    ] = 1.0
    kv_blocks: Annotated[Count | None, option("N", "The size of the KV pool, in blocks of 16 tokens.")] = None
    enable_prefix_caching: bool = True
    async_scheduling: bool = False
    scheduling_policy: Annotated[
        Literal["fcfs", "priority"], option("fcfs|priority", "The order of the queue. Default: fcfs.")
    ] = "fcfs"
    max_num_queued_reqs: Annotated[
        Annotated[int, msgspec.Meta(ge=0)] | None, option("N", "Answer 503 while this many are waiting or running.")
    ] = None
    num_speculative_tokens: Annotated[
        Annotated[int, msgspec.Meta(ge=1, le=256)] | None, option("N", "Speculative decoding: the tokens in a draft.")
    ] = None
    synthetic_acceptance_length: Annotated[
        Annotated[float, msgspec.Meta(ge=1)] | None,
        option("TOKENS", "The mean tokens of a step that has a draft, from 1 to one more than the draft's."),
    ] = None
    draft_share: Annotated[
        Annotated[float, msgspec.Meta(gt=0, le=1)],
        option("SHARE", "The share of steps that have a draft, which is below 1 for n-gram drafts. Default: 1."),
    ] = 1.0
    draft_seed: Annotated[Annotated[int, msgspec.Meta(ge=0)], option("N", "Seeds which drafts are accepted.")] = 0
    timing: Timing | None = None


class Search(Settings, frozen=True, kw_only=True):
    """How `capacity` spends its time. What is left out follows from the SLOs."""

    scale_by: Annotated[
        Literal["time", "amplify", "peak", "input", "output", "length", "concurrency"],
        option("AXIS", "What to raise: time (the default), amplify, peak, input, output, length or concurrency."),
    ] = "time"
    effort: Annotated[
        Literal["quick", "standard", "thorough"],
        option("quick|standard|thorough", "Sets the default budget: 5m, 10m or 1h."),
    ] = "standard"
    budget: Annotated[
        str | None, option("DURATION", "End within this long, with the best answer so far. Default: 10m.")
    ] = None
    rates: Annotated[
        tuple[Positive, ...], option("R,R,...", "Try only these loads.", repeatable=True, parse=_split)
    ] = ()
    warm_up: Annotated[
        str | None, option("DURATION", "Warm a real server up for at least this long; 0 for not at all.")
    ] = None
    step_duration: Annotated[
        str | None, option("DURATION", "How long a step lasts. Default: from the budget or the SLO.")
    ] = None
    step_requests: Annotated[Count | None, option("N", "The fewest requests that a step measures.")] = None
    whole: Annotated[bool, option(None, "Replay the whole workload in each step, where the budget allows.")] = False
    max_rate: Annotated[Positive | None, option("R", "Never offer more than R requests/s.")] = None
    headroom: Annotated[
        Annotated[float, msgspec.Meta(ge=0)],
        option("SHARE", "How much growth the watermark leaves room for. Default: 20%.", parse=parse_share),
    ] = HEADROOM


Case = Literal["baseline", "low", "normal", "peak", "growth", "spike", "long-tail", "mixed"]


class Stress(Settings, frozen=True, kw_only=True):
    """The matrix of `stress`. Factors multiply the workload's mean rate."""

    cases: Annotated[
        tuple[Case, ...] | None,
        option(
            "NAME", "Only baseline, low, normal, peak, growth, spike, long-tail or mixed.", name="case", repeatable=True
        ),
    ] = None
    repeats: Annotated[
        Annotated[int, msgspec.Meta(ge=1, le=100)], option("N", "How often to play each case. Default: 3.")
    ] = 3
    low_factor: Annotated[Positive, option("F", "The low load, as a multiple of the mean rate. Default: 0.3.")] = 0.3
    peak_factor: Annotated[
        Positive | None,
        option("F", "The peak, as a multiple of the mean rate. Default: the workload's own, or 2 if it is steady."),
    ] = None
    growth_factor: Annotated[
        Positive, option("F", "The load after growth, as a multiple of the peak. Default: 1.5.")
    ] = 1.5
    spike_factor: Annotated[
        Annotated[float, msgspec.Meta(ge=1, le=1000)],
        option("F", "The spike, as a multiple of the mean rate. Default: 5."),
    ] = 5
    soak: Annotated[
        str | None, option("DURATION", "Hold the normal load this long and look for drift; add --case for others too.")
    ] = None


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
    simulator: dict[str, str] = msgspec.field(default_factory=dict)
    labels: dict[str, str] = msgspec.field(default_factory=dict)


class Target(Settings, frozen=True, kw_only=True):
    """The server, and how to talk to it. With no URL or command it is the simulated replica."""

    urls: Annotated[
        tuple[str, ...],
        option(
            "URL",
            "The server. Several take the requests in turn. Default: a simulated replica.",
            name="url",
            repeatable=True,
            parse=verbatim,
        ),
    ] = ()
    start: Annotated[
        tuple[str, ...],
        option(
            "'COMMAND {port}'",
            "In place of a URL: start this server, wait for it, and stop it at the end.",
            parse=parse_command,
        ),
    ] = ()
    virtual: Annotated[bool, option(None, "Drive the simulated replica in virtual time.")] = False
    model: Annotated[
        str | None,
        option("NAME", "Default: the server's only model. With no --url, the model to simulate.", parse=verbatim),
    ] = None
    tokenizer: str | None = None
    api: Annotated[
        ApiName,
        option(
            "NAME",
            "chat (the default), completions, responses, messages, TGI's generate; or embeddings, rerank, "
            "transcriptions, realtime.",
        ),
    ] = "chat"
    dialect: Annotated[
        Literal["auto", "vllm", "tgi", "sglang", "llamacpp", "ollama", "openai"],
        option("NAME", "vllm, tgi, sglang, llamacpp, ollama or openai. Default: what the server says it is."),
    ] = "auto"
    transport: Annotated[
        Literal["fast", "httpx"],
        option("fast|httpx", "httpx is slower, but speaks HTTP/2 and uses the environment's proxy."),
    ] = "fast"
    context_tokens: Annotated[Count | None, option("N", "The context limit. Default: what the server says.")] = None
    timeout_s: Annotated[
        float,
        option(
            "DURATION",
            "The time for each request, from when it is due. Default: 10m.",
            name="timeout",
            parse=positive_duration,
        ),
    ] = 600.0
    wait_s: Annotated[
        float,
        option(
            "DURATION",
            "How long to wait for the server to be ready. With --start, the default is 15m.",
            name="wait",
            parse=parse_duration,
        ),
    ] = 0.0
    api_key_env: Annotated[
        str | None, option("NAME", "The environment variable that holds the key. Default: REPLAYER_API_KEY.")
    ] = None
    headers: Annotated[
        tuple[str, ...],
        option(
            "'NAME: VALUE'",
            "Sent with every request, and never stored.",
            name="header",
            repeatable=True,
            parse=verbatim,
        ),
    ] = ()
    session_header: Annotated[
        str,
        option("NAME|none", "The header that names each task or session to a router. Default: X-Session-ID."),
    ] = "X-Session-ID"
    replica_header: Annotated[
        str | None, option("NAME", "The reply header that names the replica behind a router.")
    ] = None
    extra_body: Annotated[
        dict[str, Any], option("JSON", "Fields to add to every request; null leaves one out.", parse=_json_object)
    ] = msgspec.field(default_factory=dict)
    check_answers: Annotated[
        Annotated[int, msgspec.Meta(ge=0, le=100_000)],
        option("N", "How many answers of each run to check for broken text; 0 for none. Default: 256."),
    ] = 256
    keep_answers: Annotated[bool, option(None, "Store the text of the checked answers, in answers.parquet.")] = False
    ca_file: Annotated[str | None, option("FILE", "A private certificate authority to trust.", parse=verbatim)] = None
    traceparent: Annotated[bool, option(None, "Send a W3C traceparent, whose trace id is the request's id.")] = False
    metrics_interval_s: Annotated[
        float,
        option(
            "DURATION",
            "How often to read the server's /metrics; 0 for never. Default: 1s.",
            name="metrics_interval",
            parse=parse_duration,
        ),
    ] = 1.0
    metrics_urls: Annotated[
        tuple[str, ...],
        option(
            "URL",
            "The server's metrics, if they are at another address. Behind a router, give each replica's.",
            name="metrics_url",
            repeatable=True,
            parse=verbatim,
        ),
    ] = ()
    workers: Annotated[
        Annotated[int, msgspec.Meta(ge=1, le=1000)] | Literal["auto"] | None,
        option("N|auto", "How many processes share the load. Default: auto, as many as it needs."),
    ] = None
    ray: Annotated[
        str | None, option("ADDRESS|local", "Run the workers on this Ray cluster: auto, HOST:6379 or ray://HOST:10001.")
    ] = None
    serve_metrics: Annotated[
        str | int | None, option("[HOST:]PORT", "Serve replayer's own live metrics for Prometheus while it runs.")
    ] = None
    dcgm_urls: Annotated[
        tuple[str, ...],
        option(
            "URL",
            "A DCGM exporter, for the GPUs' power and activity.",
            name="dcgm_url",
            repeatable=True,
            parse=verbatim,
        ),
    ] = ()
    labels: Annotated[
        dict[str, str],
        option(
            "KEY=VALUE",
            "Describes the replica, for compare and size: name, hardware, gpus, price (an hour), watts.",
            name="label",
            repeatable=True,
            parse=_labels,
        ),
    ] = msgspec.field(default_factory=dict)
