"""A scaling policy from one replica's curve and the demand's history. Each figure comes with its arithmetic."""

import math
from typing import Literal

import numpy as np

from replayer.capacity.supply import Supply
from replayer.core.errors import InputError
from replayer.core.records import Record
from replayer.core.selector import parse_selector
from replayer.core.slo import parse_slos
from replayer.core.units import format_duration, format_number
from replayer.fleet.autoscale.forecast import Prewarm, prewarms, rises_rps, why_no_prewarm
from replayer.fleet.autoscale.metric_names import METRIC_NAMES, MetricNames
from replayer.fleet.demand import Demand
from replayer.fleet.options import AutoscaleSettings
from replayer.fleet.sizing import KV_LIMIT, round_up

SYNC_S = 15  # how often HPA acts
WINDOW_S = 60  # that each signal is a mean over
BREACH_WINDOWS = 3
_GIVEN, _CAPPED = "As given", ", capped at the maximum"
_COLD_START_S = 300
_COOL_DOWN_S = (600, 1800)
# The SRE Workbook's alerts for a 30-day budget: the factor, the long and the short window, and what to do.
_BURNS = ((14.4, 3600, 300, "page"), (6, 21_600, 1800, "page"), (1, 259_200, 21_600, "ticket"))

Signal = Literal["ongoing", "waiting", "kv_usage", "rate"]


class Threshold(Record, frozen=True, kw_only=True):
    """The most of a signal that one replica should have."""

    signal: Signal
    value: float
    arithmetic: str


class BurnAlert(Record, frozen=True, kw_only=True):
    factor: float
    long_s: int
    short_s: int
    miss_share: float
    severity: str


class SloAlerts(Record, frozen=True, kw_only=True):
    """The alerts on one SLO."""

    slo: str
    edge_s: float | None  # the histogram's bucket that stands for its bound; None for errors
    burns: tuple[BurnAlert, ...]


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
    watches: tuple[SloAlerts, ...]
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
    arithmetic: dict[str, str] = {}
    left_out: dict[str, str] = {}
    notes = []
    dialect = settings.dialect or supply.dialect or ""
    if dialect not in METRIC_NAMES:
        dialect = "vllm"
        notes.append("The kind of server is not known, so the files use vLLM's metrics. --dialect changes that.")
    thresholds = _thresholds(supply, METRIC_NAMES[dialect], left_out, notes)
    watches = _slo_alerts(supply, METRIC_NAMES[dialect], left_out, notes)

    cold_start_s, arithmetic["cold_start_s"] = _cold_start(supply, settings.cold_start_s)
    lead_s = cold_start_s + WINDOW_S + SYNC_S
    arithmetic["lead_s"] = (
        f"{format_duration(cold_start_s)} to start + {WINDOW_S} s to see the load + {SYNC_S} s to act"
    )
    cool_down_s, arithmetic["cool_down_s"] = _cool_down(lead_s, settings.cool_down_s)

    most = settings.max_replicas or max(replicas, settings.min_replicas or 1)
    arithmetic["max_replicas"] = "The plan's replicas, with the spare" if most == replicas else _GIVEN
    if (settings.min_replicas or 1) > most:
        raise InputError(f"--min-replicas {settings.min_replicas} is above --max-replicas {most}. Lower it.")
    if most < replicas:
        notes.append(f"--max-replicas {most} is below the {replicas} that the peak needs.")

    why = why_no_prewarm(demand)
    prewarm = () if why else prewarms(demand, supply.watermark_rps, lead_s, spare, most)
    if not prewarm:
        left_out["Pre-warming"] = why or "No hour regularly needs more replicas than the quiet ones."

    warm_pool = settings.warm_pool
    if warm_pool is not None:
        arithmetic["warm_pool"] = _GIVEN
    elif derived := _warm_pool(demand, supply.watermark_rps, lead_s, prewarm, most):
        warm_pool, arithmetic["warm_pool"] = derived
    else:
        history = "too short a" if demand.rates_rps else "no"
        left_out["Warm pool"] = f"The demand has {history} history to show how fast it rises. --warm-pool sets one."

    least = settings.min_replicas or min(1 + spare + (warm_pool or 0), most)
    derivation = f"1 + {spare} spare + {warm_pool or 0} warm{_CAPPED if least == most else ''}"
    arithmetic["min_replicas"] = _GIVEN if settings.min_replicas else derivation
    if least == most:
        notes.append("The minimum and maximum replicas are the same, so this policy never scales.")
    return Policy(
        thresholds=thresholds,
        min_replicas=least,
        max_replicas=most,
        fixed_replicas=replicas,
        replicas_needed=round_up(demand.peak_rps / supply.watermark_rps) + spare,
        spare=spare,
        warm_pool=warm_pool,
        cold_start_s=cold_start_s,
        lead_s=lead_s,
        cool_down_s=cool_down_s,
        prewarm=prewarm,
        watches=watches,
        arithmetic=arithmetic,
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


def _warm_pool(
    demand: Demand, watermark_rps: float, lead_s: float, prewarm: tuple[Prewarm, ...], most: int
) -> tuple[int, str] | None:
    if not len(rises := rises_rps(demand, lead_s, prewarm)):
        return None
    rise_rps = float(np.quantile(rises, 0.99, method="higher"))
    replicas = min(round_up(rise_rps / watermark_rps), most)
    text = (
        f"ceil({format_number(rise_rps)} / {format_number(watermark_rps)} requests/s)"
        f"{_CAPPED if replicas == most else ''}: the p99 rise in demand over a lead time"
        f"{', beyond what is pre-warmed' if prewarm else ''} (the steepest was {format_number(rises.max())})"
    )
    if demand.step_s and demand.step_s > lead_s:
        text += f", assuming an even rise within each step of {format_duration(demand.step_s)}"
    return replicas, text


def _selector(settings: AutoscaleSettings) -> str:
    given = parse_selector(settings.selector or "")
    if taken := [label for label, _ in given if label == "le" or label.startswith("__")]:
        raise InputError(f"--selector cannot use {taken[0]}, which Prometheus reserves. Try job or namespace.")
    pods = f'namespace="{settings.namespace}", pod=~"{settings.deployment}-[a-z0-9]+-[a-z0-9]+"'
    return ", ".join(matcher for _, matcher in given) or pods


def _cold_start(supply: Supply, given_s: float | None) -> tuple[float, str]:
    if given_s is not None:
        return given_s, _GIVEN
    if supply.cold_start_s:
        return supply.cold_start_s, "Measured. If a node or an image must be fetched first, give --cold-start"
    return _COLD_START_S, "Assumed. Time a new replica until it serves, and give that as --cold-start"


def _cool_down(lead_s: float, given_s: float | None) -> tuple[int, str]:
    low_s, high_s = _COOL_DOWN_S
    if given_s is None:
        return min(max(60 * math.ceil(3 * lead_s / 60), low_s), high_s), "3 lead times, kept within 10 to 30 min"
    return math.ceil(given_s), _GIVEN if low_s <= given_s <= high_s else f"{_GIVEN}, though 10 to 30 min is usual"


def _thresholds(
    supply: Supply, names: MetricNames, left_out: dict[str, str], notes: list[str]
) -> tuple[Threshold, ...]:
    found = []

    def add(signal: Signal, value: float, arithmetic: str) -> None:
        # Kubernetes counts in thousandths.
        found.append(Threshold(signal=signal, value=max(round(value, 3), 0.001), arithmetic=arithmetic))

    load = f"{format_number(supply.watermark_rps)} requests/s"
    if supply.in_flight:
        add("ongoing", supply.in_flight, f"The mean number in flight at the planned load of {load}")
    elif supply.latency_s:
        add("ongoing", supply.watermark_rps * supply.latency_s, f"{load} x {format_duration(supply.latency_s)} each")
    else:
        left_out["Ongoing requests, and Ray Serve's file"] = "These need a capacity result or --mean-e2e."
        if names.finished:
            product = f"{format_number(supply.capacity_rps)} requests/s x {format_number(supply.utilization)}"
            add("rate", supply.watermark_rps, f"{product} utilization")
    if supply.waiting is None:
        add("waiting", 1, "Assumed, since the queue was not measured")
    else:
        add("waiting", max(1, math.ceil(supply.waiting)), f"{format_number(supply.waiting)} at {load}, rounded up")
    if names.kv_usage is None:
        left_out["KV usage"] = f"{names.server} has no metric for it."
    else:
        seen = "" if supply.kv_usage is None else f"; it is {format_number(supply.kv_usage)} at {load}"
        add("kv_usage", KV_LIMIT, f"A fixed margin below preemption{seen}")
        if (supply.kv_usage or 0) > KV_LIMIT:
            notes.append(
                f"KV usage passes {KV_LIMIT} before the planned load is reached, so it will add replicas first."
            )
    return tuple(found)


def _slo_alerts(
    supply: Supply, names: MetricNames, left_out: dict[str, str], notes: list[str]
) -> tuple[SloAlerts, ...]:
    found = []
    if not supply.slo:
        left_out["Latency and burn rate alerts"] = "There is no SLO."
    for slo in parse_slos(supply.slo):
        histogram, edge_s = names.latencies.get(slo.metric), None
        if slo.scope:
            left_out[f"Alerts on {slo}"] = "The server's metrics do not tell tenants apart."
            continue
        if not (names.failed if slo.metric == "errors" else histogram):
            left_out[f"Alerts on {slo}"] = f"{names.server} has no metric for it. Take it from your gateway."
            continue
        if histogram:
            edge_s = max((edge for edge in histogram.edges_s if edge <= slo.bound_s), default=histogram.edges_s[0])
            if edge_s != slo.bound_s:
                notes.append(
                    f"{names.server}'s default histogram has no bucket at the bound of {slo}. Its alerts count what is "
                    f"over {format_duration(edge_s)}, so they fire {'early' if edge_s < slo.bound_s else 'late'}."
                )
        burns = tuple(
            BurnAlert(factor=factor, long_s=long_s, short_s=short_s, miss_share=share, severity=severity)
            for factor, long_s, short_s, severity in _BURNS
            if (share := round(factor * slo.allowed, 12)) < 1  # or it could never fire
        )
        found.append(SloAlerts(slo=str(slo), edge_s=edge_s, burns=burns))
    return tuple(found)
