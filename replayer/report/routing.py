"""The tables of a fleet behind a router."""

from collections.abc import Sequence

from replayer.analysis.results import ReplicaFigures, Summary
from replayer.core.units import format_number
from replayer.report.document import Bullets, Table
from replayer.report.wording import latency, percent

POLICIES = {
    "round-robin": "takes the replicas in turn",
    "least-loaded": "chooses the least loaded replica",
    "random": "chooses a replica at random",
    "session-hash": "hashes each session, or each lone request, to a replica",
    "prefix-aware": "keeps each session on one replica, and evens out the load",
}


def _table(title: str, replicas: Sequence[ReplicaFigures], note: str) -> Table:
    columns = {
        "Requests": [f"{each.requests:,}" if each.requests is not None else "-" for each in replicas],
        "In flight": [format_number(each.in_flight) for each in replicas],
        "Cached": [percent(each.cached_share) for each in replicas],
        "Queue": [latency(each.queue_ms) for each in replicas],
        "TTFT": [latency(each.ttft_ms) for each in replicas],
        "ITL": [latency(each.itl_ms) for each in replicas],
        "E2E": [latency(each.e2e_ms) for each in replicas],
        "KV in use": [percent(each.kv_usage) for each in replicas],
        "Preempted": [format_number(each.preemptions) for each in replicas],
        "Step": [f"{each.slowdown:.2f}x" if each.slowdown else "-" for each in replicas],
    }
    known = {name: cells for name, cells in columns.items() if set(cells) - {"-"}}
    rows = [[each.name, *cells] for each, *cells in zip(replicas, *known.values(), strict=True)]
    step = " Step is its time for a step against the others', at the same load." if "Step" in known else ""
    return Table(title, ["", *known], rows, note=f"Times are means.{step} {note}".strip())


def replica_tables(summary: Summary, where: str = "") -> list[Table]:
    if not (found := summary.routing):
        return []
    note = f"The spread is that of a router that {POLICIES[found.policy]}." if found.policy else ""
    by_metrics = f"Replicas, by their own metrics{where}"
    first = _table(by_metrics if found.source == "metrics" else f"Replicas{where}", found.replicas, note)
    return [first, *([_table(by_metrics, found.reported, "")] if found.reported else [])]


def routing_faults(summary: Summary) -> Bullets:
    faults = summary.routing.faults if summary.routing else []
    return Bullets("What the routing costs", [fault.finding for fault in faults], "Routing")
