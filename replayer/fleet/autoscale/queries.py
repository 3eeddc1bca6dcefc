"""A scaling policy in PromQL: its signals, and the rules that record them and raise alerts."""

from typing import Any

from replayer.core.slo import parse_slo
from replayer.core.units import format_duration, format_number
from replayer.fleet.autoscale.metric_names import METRIC_NAMES
from replayer.fleet.autoscale.policy import BREACH_WINDOWS, SYNC_S, WINDOW_S, Policy, Signal, SloAlerts

SIGNALS: dict[Signal, str] = {
    "ongoing": "Ongoing requests",
    "waiting": "Waiting requests",
    "kv_usage": "KV usage",
    "rate": "Finished requests/s",
}
Rule = dict[str, Any]


def number(value: float) -> str:
    return f"{value:.12g}"


def recorded(signal: str) -> str:
    return f"replayer_{signal}"


def _span(seconds: int) -> str:
    unit, size = next(pair for pair in (("d", 86_400), ("h", 3600), ("m", 60), ("s", 1)) if seconds % pair[1] == 0)
    return f"{seconds // size}{unit}"


def _series(policy: Policy, name: str | None, *more: str) -> str:
    return f"{name}{{{', '.join([policy.selector, *more])}}}"


def _gauge(policy: Policy, name: str | None) -> str:
    series = _series(policy, name)
    # Each rank that shares a batch repeats its gauges, and the total stands beside a part for each priority.
    repeats = "tp_rank, pp_rank, moe_ep_rank, priority"
    return f"max without ({repeats}) ({series})" if policy.dialect == "sglang" else series


def _rate(policy: Policy, name: str | None, window_s: int, *more: str) -> str:
    return f"sum(rate({_series(policy, name, *more)}[{_span(window_s)}]))"


def _total(policy: Policy, signal: Signal) -> str:
    """Over the fleet, as a mean over the window."""
    names = METRIC_NAMES[policy.dialect]
    if signal == "rate":
        return _rate(policy, names.finished, WINDOW_S)
    now = f"sum({_gauge(policy, names.waiting)})"
    if signal == "ongoing":
        now = f"(sum({_gauge(policy, names.running)}) + {now})"
    elif signal == "kv_usage":
        now = f"sum(max by (instance, pod) ({_series(policy, names.kv_usage)}))"
    return f"avg_over_time({now}[{_span(WINDOW_S)}:{SYNC_S}s])"


def scaling_query(policy: Policy, signal: Signal) -> str:
    """HPA divides this by the threshold. It cannot add replicas to the answer, so the reserve is added as load."""
    reserve = f" + {policy.reserve} * {number(policy.targets[signal])}" if policy.reserve else ""
    return _total(policy, signal) + reserve


def _prewarm_query(policy: Policy) -> str:
    floors = [
        f"(vector({peak.replicas}) and "
        f"vector((time() + {peak.period_s - peak.start_s}) % {peak.period_s}) < {peak.duration_s})"
        for peak in sorted(policy.prewarm, key=lambda peak: -peak.replicas)  # `or` keeps the first that holds
    ]
    return " or ".join([*floors, "vector(0)"])


def _miss_share(policy: Policy, watch: SloAlerts, window_s: int) -> str:
    names = METRIC_NAMES[policy.dialect]
    if watch.edge_s is None:
        failed = _rate(policy, names.failed, window_s)
        return f"{failed} / ({failed} + ({_rate(policy, names.finished, window_s)} or vector(0)))"
    name = names.latencies[parse_slo(watch.slo).metric].name
    # Whether a whole number ends in .0 depends on the server and on Prometheus's version.
    edge = f'le=~"{watch.edge_s:.0f}([.]0)?"' if watch.edge_s.is_integer() else f'le="{watch.edge_s!r}"'
    within, every = (_rate(policy, f"{name}_bucket", window_s, le) for le in (edge, 'le="+Inf"'))
    return f"1 - {within} / {every}"


def rule_groups(policy: Policy) -> list[Rule]:
    owner = {"namespace": policy.namespace, "deployment": policy.deployment}
    queries = {str(signal): scaling_query(policy, signal) for signal in policy.targets}
    queries |= {"prewarm": _prewarm_query(policy)} if policy.prewarm else {}
    records = [{"record": recorded(name), "expr": query, "labels": owner} for name, query in queries.items()]
    alerts = []

    def alert(name: str, query: str, for_s: int, severity: str, summary: str, **labels: str) -> None:
        rule: Rule = {"alert": f"Llm{name}", "expr": query} | ({"for": _span(for_s)} if for_s else {})
        alerts.append(rule | {"labels": owner | {"severity": severity} | labels, "annotations": {"summary": summary}})

    names = METRIC_NAMES[policy.dialect]
    breach_s = BREACH_WINDOWS * WINDOW_S
    replicas = f"count(count by (instance, pod) ({_series(policy, names.running)}))"
    for signal, target in policy.targets.items():
        # The autoscaler has a lead time in which to answer these, and stays within a tenth of its target.
        limit, for_s = (target, breach_s) if signal == "kv_usage" else (1.1 * target, 60 * -int(-policy.lead_s // 60))
        summary = f"{SIGNALS[signal]}: over {format_number(limit)} a replica for {format_duration(for_s)}."
        name = f"{signal.title().replace('_', '')}High"
        alert(name, f"{_total(policy, signal)} / {replicas} > {number(limit)}", for_s, "ticket", summary)
    absent = f"absent({_series(policy, names.running)})"
    alert("MetricsAbsent", absent, 300, "page", "No replica's metrics match, so scaling and alerts are blind.")
    for watch in policy.watches:
        slo = parse_slo(watch.slo)
        if watch.edge_s is not None:
            histogram = names.latencies[slo.metric].name
            blind = f"{_rate(policy, f'{histogram}_count', 300)} unless {_miss_share(policy, watch, 300)}"
            alert("BucketAbsent", blind, 300, "ticket", f"No bucket ends at {watch.edge_s:g} s.", slo=watch.slo)
        query = f"{_miss_share(policy, watch, WINDOW_S)} > {number(slo.allowed)}"
        alert("SloMissed", query, breach_s, "page", f"Missed for {BREACH_WINDOWS} windows in a row.", slo=watch.slo)
        for burn in watch.burns:
            shares = (_miss_share(policy, watch, window_s) for window_s in (burn.long_s, burn.short_s))
            query = " and ".join(f"{share} > {number(burn.miss_share)}" for share in shares)
            summary = f"The error budget is burning at over {burn.factor:g} times its rate."
            alert("SloBurn", query, 0, burn.severity, summary, slo=watch.slo, window=_span(burn.long_s))
    name = f"{policy.namespace}-{policy.deployment}"
    return [
        {"name": f"{name}-scaling", "interval": f"{SYNC_S}s", "rules": records},
        {"name": f"{name}-alerts", "rules": alerts},
    ]
