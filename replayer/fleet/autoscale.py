"""A scaling policy from one replica's curve and the demand's history. Each figure comes with its arithmetic."""

import math
import re
from typing import Annotated, Literal
from urllib.parse import urlsplit

import msgspec
import numpy as np

from replayer.capacity.supply import Supply
from replayer.core.errors import InputError
from replayer.core.options import Settings
from replayer.core.records import Record
from replayer.core.selector import parse_selector
from replayer.core.settings import Count
from replayer.core.slo import parse_slos
from replayer.core.units import format_duration, format_number, parse_duration
from replayer.fleet.foresight import Prewarm, prewarms, replicas_for, rises_rps, why_no_prewarm
from replayer.fleet.metric_names import METRIC_NAMES, MetricNames
from replayer.fleet.terms import Demand

SYNC_S = 15  # how often HPA acts
WINDOW_S = 60  # that each signal is a mean over
BREACH_WINDOWS = 3
KV_LIMIT = 0.85
_COLD_START_S = 300
_COOL_DOWN_S = (600, 1800)
_LONGEST_COOL_DOWN_S = 3600  # Kubernetes refuses more
# The SRE Workbook's alerts for a 30-day budget: the factor, the long and the short window, and what to do.
_BURNS = ((14.4, 3600, 300, "page"), (6, 21_600, 1800, "page"), (1, 259_200, 21_600, "ticket"))

Signal = Literal["ongoing", "waiting", "kv_usage", "rate"]


class AutoscaleSettings(Settings, frozen=True, kw_only=True):
    """What is left out is derived."""

    cold_start: str | None = None
    cool_down: str | None = None
    warm_pool: Annotated[int, msgspec.Meta(ge=0, le=1_000_000)] | None = None
    min_replicas: Count | None = None
    max_replicas: Annotated[int, msgspec.Meta(gt=0, le=1_000_000)] | None = None
    deployment: str = "llm"
    namespace: str = "default"
    prometheus_address: str = "http://prometheus-operated.monitoring.svc:9090"
    selector: str | None = None
    dialect: Literal["vllm", "sglang", "tgi", "llamacpp"] | None = None
    ray_app: str = "serve_llm:app"


class Threshold(Record, frozen=True, kw_only=True):
    """The most of a signal that one replica should have."""

    signal: Signal
    value: float
    arithmetic: str


class Burn(Record, frozen=True, kw_only=True):
    factor: float
    long_s: int
    short_s: int
    miss_share: float
    severity: str


class Watch(Record, frozen=True, kw_only=True):
    """How an SLO is watched."""

    slo: str
    edge_s: float | None  # the histogram's bucket that stands for its bound; None for errors
    burns: tuple[Burn, ...]


class Policy(Record, frozen=True, kw_only=True):
    """The replicas wanted are ceil(the fleet's total / threshold) + reserve, by whichever signal wants most."""

    thresholds: tuple[Threshold, ...]
    min_replicas: int
    max_replicas: int
    fixed_replicas: int
    replicas_needed: int  # of those, for the peak before any growth, with the spare
    spare: int
    warm_pool: int | None  # None where the demand cannot tell
    cold_start_s: float
    lead_s: float
    cool_down_s: int
    prewarm: tuple[Prewarm, ...]
    watches: tuple[Watch, ...]
    arithmetic: dict[str, str]  # by the name of the field
    left_out: dict[str, str]  # what, and why
    notes: tuple[str, ...]
    watermark_rps: float
    gpus: float | None  # of one replica
    start_unix_s: float | None  # of the demand
    dialect: str
    deployment: str
    namespace: str
    prometheus_address: str
    selector: str  # PromQL matchers that pick the fleet's series
    ray_app: str

    @property
    def reserve(self) -> int:
        return self.spare + (self.warm_pool or 0)

    @property
    def targets(self) -> dict[Signal, float]:
        return {threshold.signal: threshold.value for threshold in self.thresholds}


def derive_policy(demand: Demand, supply: Supply, replicas: int, spare: int, settings: AutoscaleSettings) -> Policy:
    """`replicas` is the fixed fleet's size, with its spare."""
    _check_names(settings)
    how: dict[str, str] = {}
    left_out: dict[str, str] = {}
    notes = []
    dialect = settings.dialect or supply.dialect or ""
    if dialect not in METRIC_NAMES:
        dialect = "vllm"
        notes.append("The kind of server is not known, so the files use vLLM's metrics. --dialect changes that.")
    thresholds = _thresholds(supply, METRIC_NAMES[dialect], left_out, notes)
    watches = _watches(supply, METRIC_NAMES[dialect], left_out, notes)

    cold_start_s, how["cold_start_s"] = _cold_start(supply, settings)
    lead_s = cold_start_s + WINDOW_S + SYNC_S
    how["lead_s"] = f"{format_duration(cold_start_s)} to start + {WINDOW_S} s to see the load + {SYNC_S} s to act"
    cool_down_s, how["cool_down_s"] = _cool_down(lead_s, settings)

    most = settings.max_replicas or max(replicas, settings.min_replicas or 1)
    how["max_replicas"] = "the fixed fleet, with its spare" if most == replicas else "given"
    if (settings.min_replicas or 1) > most:
        raise InputError(f"--min-replicas {settings.min_replicas} is above --max-replicas {most}. Lower it.")
    if most < replicas:
        notes.append(f"--max-replicas {most} is below the {replicas} that the peak needs.")

    why = why_no_prewarm(demand)
    prewarm = () if why else prewarms(demand, supply.watermark_rps, lead_s, spare, most)
    if not prewarm:
        left_out["Pre-warming"] = why or "no hour usually needs more replicas than the quiet ones"

    warm_pool = settings.warm_pool
    if warm_pool is not None:
        how["warm_pool"] = "given"
    elif len(rises := rises_rps(demand, lead_s, prewarm)):
        rise_rps = float(np.quantile(rises, 0.99, method="higher"))
        warm_pool = min(replicas_for(rise_rps, supply.watermark_rps), most)
        how["warm_pool"] = (
            f"ceil({format_number(rise_rps)} / {format_number(supply.watermark_rps)} requests/s)"
            f"{', up to the most replicas' * (warm_pool == most)}: the p99 rise in a lead time"
            f"{', beyond what is pre-warmed' * bool(prewarm)} (the steepest was {format_number(rises.max())})"
        )
        if demand.step_s and demand.step_s > lead_s:
            how["warm_pool"] += f", taking each step of {format_duration(demand.step_s)} to rise evenly"
    else:
        history = "too short a" if demand.rates_rps else "no"
        left_out["Warm pool"] = f"the demand has {history} history to show how fast it rises; --warm-pool sets one"

    least = settings.min_replicas or min(1 + spare + (warm_pool or 0), most)
    how["min_replicas"] = f"1 + {spare} spare + {warm_pool or 0} warm{', up to the most' * (least == most)}"
    if settings.min_replicas:
        how["min_replicas"] = "given"
    if least == most:
        notes.append("The fewest replicas are also the most, so this policy never scales.")
    return Policy(
        thresholds=thresholds,
        min_replicas=least,
        max_replicas=most,
        fixed_replicas=replicas,
        replicas_needed=replicas_for(demand.peak_rps, supply.watermark_rps) + spare,
        spare=spare,
        warm_pool=warm_pool,
        cold_start_s=cold_start_s,
        lead_s=lead_s,
        cool_down_s=cool_down_s,
        prewarm=prewarm,
        watches=watches,
        arithmetic=how,
        left_out=left_out,
        notes=tuple(notes),
        watermark_rps=supply.watermark_rps,
        gpus=supply.gpus,
        start_unix_s=demand.start_unix_s,
        dialect=dialect,
        deployment=settings.deployment,
        namespace=settings.namespace,
        prometheus_address=settings.prometheus_address,
        selector=_selector(settings),
        ray_app=settings.ray_app,
    )


def _check_names(settings: AutoscaleSettings) -> None:
    for flag, name in (("--deployment", settings.deployment), ("--namespace", settings.namespace)):
        # KEDA puts nine characters before the name of its HPA, which may have 63.
        longest = 54 if flag == "--deployment" else 63
        if len(name) > longest or not re.fullmatch(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?", name):
            raise InputError(
                f"{flag}: {name!r} will not do in Kubernetes. Use up to {longest} of a-z, 0-9 and inner -."
            )
    if not re.fullmatch(r"\w+(\.\w+)*[:.]\w+", settings.ray_app):
        raise InputError(f"--ray-app: {settings.ray_app!r} is not an import path. Write it as module:app.")
    if not re.fullmatch(r"https?://[\w\[][!-~]*", settings.prometheus_address):
        raise InputError("--prometheus-address is not an address. Write it as http://prometheus.monitoring:9090.")
    try:
        address = urlsplit(settings.prometheus_address)
    except ValueError as error:
        raise InputError(f"--prometheus-address is not an address: {error}.") from None
    if "@" in address.netloc or address.query:
        raise InputError(
            "--prometheus-address is written into the plan, so it takes no password and no query. "
            "Give those to KEDA in a TriggerAuthentication."
        )


def _selector(settings: AutoscaleSettings) -> str:
    given = parse_selector(settings.selector or "")
    if taken := [label for label, _ in given if label == "le" or label.startswith("__")]:
        raise InputError(f"--selector cannot use {taken[0]}, which Prometheus reserves. Try job or namespace.")
    pods = f'namespace="{settings.namespace}", pod=~"{settings.deployment}-[a-z0-9]+-[a-z0-9]+"'
    return ", ".join(matcher for _, matcher in given) or pods


def _cold_start(supply: Supply, settings: AutoscaleSettings) -> tuple[float, str]:
    if settings.cold_start is not None:
        if (given_s := parse_duration(settings.cold_start, "--cold-start")) > 86_400:
            raise InputError(f"--cold-start {settings.cold_start} is over a day, which no autoscaler can make up for.")
        return given_s, "given"
    if supply.cold_start_s:
        return supply.cold_start_s, "measured; if a node or an image must be fetched first, give --cold-start"
    return _COLD_START_S, "assumed: time a new replica until it serves, and give --cold-start"


def _cool_down(lead_s: float, settings: AutoscaleSettings) -> tuple[int, str]:
    low_s, high_s = _COOL_DOWN_S
    if settings.cool_down is None:
        return min(max(60 * math.ceil(3 * lead_s / 60), low_s), high_s), "3 lead times, kept within 10 to 30 min"
    given_s = math.ceil(parse_duration(settings.cool_down, "--cool-down"))
    if given_s > _LONGEST_COOL_DOWN_S:
        raise InputError(f"--cool-down {settings.cool_down} is over the hour that Kubernetes allows. Use 10m to 30m.")
    return given_s, "given" if low_s <= given_s <= high_s else "given; 10 to 30 min is usual"


def _thresholds(
    supply: Supply, names: MetricNames, left_out: dict[str, str], notes: list[str]
) -> tuple[Threshold, ...]:
    found = []

    def add(signal: Signal, value: float, arithmetic: str) -> None:
        # Kubernetes counts in thousandths.
        found.append(Threshold(signal=signal, value=max(round(value, 3), 0.001), arithmetic=arithmetic))

    load = f"{format_number(supply.watermark_rps)} requests/s"
    if supply.in_flight:
        add("ongoing", supply.in_flight, f"the mean in flight at {load}, the load to run at")
    elif supply.latency_s:
        add("ongoing", supply.watermark_rps * supply.latency_s, f"{load} x {format_duration(supply.latency_s)} each")
    else:
        left_out["Ongoing requests, and Ray Serve's file"] = "they need a capacity result or --mean-e2e"
        if names.finished:
            product = f"{format_number(supply.capacity_rps)} requests/s x {format_number(supply.utilization)}"
            add("rate", supply.watermark_rps, f"{product} utilisation")
    if supply.waiting is None:
        add("waiting", 1, "the queue was not measured, so a standing queue of one")
    else:
        add(
            "waiting",
            max(1, math.ceil(supply.waiting)),
            f"{format_number(supply.waiting)} at {load}, up to a whole one",
        )
    if names.kv_usage is None:
        left_out["KV usage"] = f"{names.server} has no gauge of it"
    else:
        seen = "" if supply.kv_usage is None else f"; it is {format_number(supply.kv_usage)} at {load}"
        add("kv_usage", KV_LIMIT, f"a fixed margin below preemption{seen}")
        if (supply.kv_usage or 0) > KV_LIMIT:
            notes.append(f"KV usage passes {KV_LIMIT} below the load to run at, so it will add replicas first.")
    return tuple(found)


def _watches(supply: Supply, names: MetricNames, left_out: dict[str, str], notes: list[str]) -> tuple[Watch, ...]:
    found = []
    if not supply.slo:
        left_out["Latency and burn rate alerts"] = "there is no SLO"
    for slo in parse_slos(supply.slo):
        histogram, edge_s = names.latencies.get(slo.metric), None
        if slo.scope:
            left_out[f"Alerts on {slo}"] = "the server's metrics do not tell tenants apart"
            continue
        if not (names.failed if slo.metric == "errors" else histogram):
            left_out[f"Alerts on {slo}"] = f"{names.server} has no metric for it; take it from your gateway"
            continue
        if histogram:
            edge_s = max((edge for edge in histogram.edges_s if edge <= slo.bound_s), default=histogram.edges_s[0])
            if edge_s != slo.bound_s:
                notes.append(
                    f"The bound of {slo} is not an edge of {names.server}'s default buckets. Its alerts count what is "
                    f"over {format_duration(edge_s)}, so they fire {'early' if edge_s < slo.bound_s else 'late'}."
                )
        burns = tuple(
            Burn(factor=factor, long_s=long_s, short_s=short_s, miss_share=share, severity=severity)
            for factor, long_s, short_s, severity in _BURNS
            if (share := round(factor * slo.allowed, 12)) < 1  # or it could never fire
        )
        found.append(Watch(slo=str(slo), edge_s=edge_s, burns=burns))
    return tuple(found)
