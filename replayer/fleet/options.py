"""The options of `size`."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from msgspec import Meta, field

from replayer.core.errors import InputError
from replayer.core.options import Argument, Command, Option, Parser, Settings, option, options_of, pick, without
from replayer.core.settings import Count, Router
from replayer.core.units import DAY_S, HOUR_S, parse_duration, parse_share, positive_duration
from replayer.runners.options import CURRENCY, LOAD, OUT, SIMULATOR, SLO

MONTH_S = 30 * DAY_S
MOST_REPLICAS = 1_000_000
MOST_REPLAYED = 4096

Amount = Annotated[float, Meta(ge=1e-9, le=1e12)]
Pools = Literal["tenant", "length", "hybrid-tenant", "hybrid-length"]


def _duration(name: str, help_text: str, parse: Parser = parse_duration) -> Meta:
    return option("DURATION", help_text, name=name, parse=parse)


def _duration_up_to(longest_s: float, limit: str) -> Parser:
    def parse(text: str, flag: str) -> float:
        if (seconds := parse_duration(text, flag)) > longest_s:
            raise InputError(f"{flag} {text} is too long: {limit}.")
        return seconds

    return parse


def _peak_window(text: str, flag: str) -> float:
    if (seconds := parse_duration(text, flag)) < 1:
        raise InputError(f"{flag} must be 1s or more.")
    return seconds


def _growth(value: str | float, flag: str) -> float:
    if (share := parse_share(value, flag)) > 5:
        raise InputError(f"{flag} can be at most 500% a month.")
    return share


def _quotas(values: list[Any], flag: str) -> dict[str, float]:
    quotas_rps = {}
    for value in values:
        for text in [f"{name}={rate}" for name, rate in value.items()] if isinstance(value, Mapping) else [str(value)]:
            name, _, rate = text.rpartition("=")
            try:
                quotas_rps[name] = float(rate)
            except ValueError:
                quotas_rps[name] = math.nan
            if not name or not 1e-9 <= quotas_rps[name] <= 1e12:
                raise InputError(f"{flag} takes a tenant and a rate above zero, such as batch=2.5, not {text!r}.")
    return quotas_rps


def _kubernetes_name(longest: int) -> Parser:
    def parse(value: Any, flag: str) -> str:
        if len(name := str(value)) > longest or not re.fullmatch(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?", name):
            raise InputError(
                f"{flag}: {name!r} is not a valid Kubernetes name. "
                f"Use up to {longest} lowercase letters, digits and inner hyphens."
            )
        return name

    return parse


def _import_path(value: Any, flag: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*[:.]\w+", path := str(value)):
        raise InputError(f"{flag}: {path!r} is not an import path. Write it as module:app.")
    return path


def _address(value: Any, flag: str) -> str:
    """No message repeats the address, which may hold a password."""
    if not re.fullmatch(r"https?://[\w\[][!-~]*", address := str(value)):
        raise InputError(f"{flag} is not an address. Write it as http://prometheus.monitoring:9090.")
    try:
        parts = urlsplit(address)
    except ValueError as error:
        raise InputError(f"{flag} is not an address: {error}.") from None
    if "@" in parts.netloc or parts.query:
        raise InputError(
            f"{flag} is written into the plan, so it cannot have a password or a query. "
            "Give those to KEDA in a TriggerAuthentication."
        )
    return address


class SizeSettings(Settings, frozen=True, kw_only=True):
    """The demand, the replica and the prices."""

    peak_rps: Annotated[Amount | None, option("R", "The peak rate, if there is no --demand.")] = None
    peak_tasks_per_s: Annotated[Amount | None, option("R", "The peak in tasks a second, for a RESULT of agents.")] = (
        None
    )
    peak_agents: Annotated[Amount | None, option("N", "The peak in agents at work at once, likewise.")] = None
    peak_sessions: Annotated[Amount | None, option("N", "The peak in live audio sessions at once, likewise.")] = None
    mean_rps: Annotated[Amount | None, option("R", "The mean rate, for the cost of a request.")] = None
    burst_rps: Annotated[Amount | None, option("R", "The rate in a short burst.")] = None
    input_tokens: Annotated[Amount | None, option("N", "The mean length of a prompt.")] = None
    output_tokens: Annotated[Amount | None, option("N", "The mean length of an answer.")] = None
    peak_window_s: Annotated[
        float | None,
        _duration(
            "peak_window",
            "The peak is the highest mean rate over this long. Default: as long as the measured workload, or 5m.",
            _peak_window,
        ),
    ] = None
    growth: Annotated[float, option("SHARE", "How much the demand grows in a month, such as 5%.", parse=_growth)] = 0
    lead_time_s: Annotated[
        float,
        _duration(
            "lead_time",
            "How long it takes to get more hardware; the plan covers that much growth. Default: 90d.",
            _duration_up_to(120 * MONTH_S, "it can be ten years at most"),
        ),
    ] = 3 * MONTH_S

    capacity_rps: Annotated[Amount | None, option("R", "What one replica can take, if there is no RESULT.")] = None
    utilization: Annotated[
        Annotated[float, Meta(ge=0.001, le=1)] | None,
        option("SHARE", "The share of its capacity that a replica uses at the peak. Default: its watermark, or 83%."),
    ] = None
    spare: Annotated[
        Annotated[int, Meta(ge=0, le=100_000)], option("N", "Extra replicas, in case some fail. Default: 1.")
    ] = 1
    mean_e2e_s: Annotated[
        float | None,
        _duration(
            "mean_e2e", "The mean time that a request takes, for Little's law. Default: as measured.", positive_duration
        ),
    ] = None
    slots: Annotated[Count | None, option("N", "The most requests that a replica serves at once.")] = None
    model_config: Annotated[
        str | None, option("FILE", "The model's config.json, preset or hub name, for the check of KV memory.")
    ] = None
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8"], option("auto|fp8", "The format of the KV cache. Default: auto, which is BF16.")
    ] = "auto"
    kv_memory_gib: Annotated[Amount | None, option("GIB", "The memory that a replica has for its KV cache.")] = None
    safety: Annotated[
        Annotated[float, Meta(ge=1, le=100)], option("F", "The safety factor in the check of tokens/s. Default: 1.2.")
    ] = 1.2
    watts: Annotated[Amount | None, option("W", "The power that one replica draws. Default: its label.")] = None
    power_kw: Annotated[Amount | None, option("KW", "The most power that the fleet may draw.")] = None

    price: Annotated[Amount | None, option("P", "One replica's hourly price on demand. Default: its label.")] = None
    price_reserved: Annotated[Amount | None, option("P", "Its hourly price when reserved.")] = None
    price_spot: Annotated[Amount | None, option("P", "Its hourly price on the spot market.")] = None
    spot_share: Annotated[
        Annotated[float, Meta(ge=0, le=1)],
        option("SHARE", "The largest share of the running replicas that may be spot. Default: 30%."),
    ] = 0.3
    attempts: Annotated[
        Annotated[float, Meta(ge=1, le=100)] | None,
        option("N", "Requests sent for each success. Default: as measured, or 1."),
    ] = None
    revenue_per_million_tokens: Annotated[Amount | None, option("P", "What a million tokens earn.")] = None
    revenue_per_request: Annotated[Amount | None, option("P", "What a successful request earns.")] = None


class VerifySettings(Settings, frozen=True, kw_only=True):
    router: Annotated[
        tuple[Literal[Router, "all"], ...],
        option(
            "NAME",
            "least-loaded (the default), round-robin, session-hash, prefix-aware, central-queue, random or all. The "
            "first is the fleet's, and the others are compared with it.",
            repeatable=True,
        ),
    ] = ()
    pools: Annotated[
        tuple[Literal[Pools, "all"], ...],
        option("KIND", "Compare separate pools: tenant, length, hybrid-tenant, hybrid-length or all.", repeatable=True),
    ] = ()
    long_prompt: Annotated[
        Count | None, option("TOKENS", "Longer prompts go to the pool for long ones. Default: the p90 prompt.")
    ] = None
    disaggregate: Annotated[bool, option(None, "Compare separate prefill and decode pools.")] = False
    transfer_gbps: Annotated[
        Annotated[float, Meta(ge=0.001, le=1e6)],
        option("GBIT/S", "The speed of a KV transfer between those pools. Default: 100."),
    ] = 100
    transfer_latency_s: Annotated[float, _duration("transfer_latency", "Added to each KV transfer. Default: 5ms.")] = (
        0.005
    )
    kv_token_bytes: Annotated[
        Annotated[int, Meta(gt=0, le=2**30)] | None,
        option("N", "The bytes of KV cache to transfer for each token. Default: the simulated model's."),
    ] = None
    queue_limit: Annotated[
        Count | None, option("N", "Compare refusing a request when this many wait at its replica.")
    ] = None
    quotas_rps: Annotated[
        dict[str, float],
        option(
            "TENANT=RPS",
            "Compare refusing a tenant's requests past this rate.",
            name="quota",
            repeatable=True,
            parse=_quotas,
        ),
    ] = field(default_factory=dict)
    token_cap: Annotated[
        Count | None, option("TOKENS", "Compare refusing requests whose prompt and answer are longer than this.")
    ] = None
    lost_requests: Annotated[
        Literal["fail", "retry"], option("fail|retry", "What happens to a lost replica's open requests. Default: fail.")
    ] = "fail"
    replace_after_s: Annotated[
        float | None, _duration("replace_after", "When the lost replica is back. Default: never.")
    ] = None
    no_lost_replica: Annotated[bool, option(None, "Do not replay the loss of a replica.")] = False
    timeout_s: Annotated[
        float, _duration("timeout", "The time for each replayed request. Default: 10m.", positive_duration)
    ] = 600.0
    search_limit: Annotated[
        Annotated[int, Meta(gt=0, le=MOST_REPLAYED)] | None,
        option("N", "The most replicas to try. Default: 8 times the formula's, and at least 64."),
    ] = None


class AutoscaleSettings(Settings, frozen=True, kw_only=True):
    """What is left out is derived."""

    cold_start_s: Annotated[
        float | None,
        _duration(
            "cold_start",
            "The time from asking for a replica until it serves. Default: as measured, or 5m.",
            _duration_up_to(DAY_S, "no autoscaler can make up for a start of over a day"),
        ),
    ] = None
    cool_down_s: Annotated[
        float | None,
        _duration(
            "cool_down",
            "How long load must stay low before replicas are removed. Default: 10m to 30m.",
            _duration_up_to(HOUR_S, "Kubernetes allows an hour at most, and 10m to 30m is usual"),
        ),
    ] = None
    warm_pool: Annotated[
        Annotated[int, Meta(ge=0, le=MOST_REPLICAS)] | None,
        option("N", "Replicas kept running ahead of the load. Default: from how fast demand rises."),
    ] = None
    min_replicas: Annotated[
        Count | None, option("N", "The fewest replicas. Default: one, plus the spare and the warm pool.")
    ] = None
    max_replicas: Annotated[
        Annotated[int, Meta(gt=0, le=MOST_REPLICAS)] | None, option("N", "The most replicas. Default: the plan's.")
    ] = None
    # KEDA puts nine characters before the name of its HPA, which may have 63.
    deployment: Annotated[str, option("NAME", "The Deployment to scale. Default: llm.", parse=_kubernetes_name(54))] = (
        "llm"
    )
    namespace: Annotated[
        str, option("NAME", "Its Kubernetes namespace. Default: default.", parse=_kubernetes_name(63))
    ] = "default"
    prometheus_address: Annotated[
        str, option("URL", "Where KEDA finds Prometheus. It is only written into KEDA's file.", parse=_address)
    ] = "http://prometheus-operated.monitoring.svc:9090"
    selector: Annotated[
        str | None, option("MATCHERS", "The labels of the fleet's series, such as job=vllm. Default: its pods'.")
    ] = None
    dialect: Annotated[
        Literal["vllm", "sglang", "tgi", "llamacpp"] | None,
        option("vllm|sglang|tgi|llamacpp", "Which server's metric names to use. Default: the measured server's."),
    ] = None
    ray_app: Annotated[
        str, option("MODULE:APP", "The import path in Ray Serve's file. Default: serve_llm:app.", parse=_import_path)
    ] = "serve_llm:app"


DEMAND_OPTIONS = without(LOAD, "concurrency")
SIZE = Command(
    "size",
    """How many replicas, at what cost, scaled how?

    Example: replayer size results/h100 --demand week.csv --price 6 --growth 5% --verify
    """,
    (Argument("result", "A result of capacity; with --check, a plan.", required=False),),
    (
        Option("TRAFFIC", "The traffic to plan for: a trace, a scenario, or a result of profile.", "demand", True),
        Option("TRAFFIC", "Test a saved plan against this new trace or profile. Exits with 1 if stale.", "check", True),
        *options_of(SizeSettings),
        CURRENCY,
        Option(None, "Replay the demand on a simulated fleet, to test the plan.", "verify"),
        Option(None, "Replay the scaling policy on a simulated fleet, beside a fixed one.", "autoscale"),
        SLO,
        SIMULATOR,
        *options_of(VerifySettings),
        *options_of(AutoscaleSettings),
        *DEMAND_OPTIONS,
        OUT,
    ),
    "fleet.command:size_or_check",
)
# In Python the one command is two functions, since they give different results.
PLAN = replace(SIZE, options=without(SIZE.options, "check"))
CHECK = replace(SIZE, options=(*pick(SizeSettings, "attempts"), *DEMAND_OPTIONS))
