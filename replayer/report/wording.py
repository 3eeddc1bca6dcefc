"""Figures and names, written the same way in every report."""

from collections.abc import Sequence

from replayer.analysis.results import Summary
from replayer.core.units import format_duration, format_number
from replayer.results.manifest import Manifest

NOT_FOUND = "not found"
METRICS = {
    "ttft": "TTFT",
    "itl": "ITL",
    "tpot": "TPOT",
    "e2e": "E2E",
    "queue": "Queue",
    "task": "Task",
    "final": "Final text",
    "lag": "Lag",
}


def first_name(summaries: Sequence[Summary]) -> str:
    """Of `ttft`, which for live audio is the time to the first text."""
    return "first text" if summaries and all(each.only_kind == "realtime" for each in summaries) else "TTFT"


def latency(value_ms: float | None, *, at_least: bool = False) -> str:
    if value_ms is None:
        return "-"
    return f">= {format_duration(value_ms / 1000)}" if at_least else format_duration(value_ms / 1000)


def percent(share: float | None) -> str:
    """Rounding never turns some into none, or most into all."""
    if share is None:
        return "-"
    if 0 < share < 0.0001:
        return "<0.01%"
    return ">99.9%" if 0.999 < share < 1 else f"{format_number(100 * share)}%"


def money(amount: float | None, currency: str) -> str:
    """To the cent, so that a table's amounts add up; or to three digits, where cents are too coarse."""
    if amount is None:
        return "-"
    if 0 < abs(amount) < 1 and round(amount, 2) != round(amount, 9):
        return f"{format_number(amount)} {currency}"
    return f"{amount:,.2f}".removesuffix(".00") + f" {currency}"


def span(low: float | None, high: float | None) -> str:
    if low is None:
        return "-"
    if high is None:
        return f"from {format_number(low)}"
    return f"{format_number(low)} to {format_number(high)}" if low else f"up to {format_number(high)}"


def labelled(title: str, *, simulated: bool) -> str:
    """Tables and pictures get copied out of their report, so each must carry the label itself."""
    return f"{title} (simulated)" if simulated and not title.endswith("(simulated)") else title


def subject(manifest: Manifest) -> str:
    """Which traffic met which server."""
    server = manifest.server
    where = server.model
    if server.simulator:
        where = f"simulated {server.model} on {server.simulator['gpus']} x {server.simulator['gpu']}"
    elif manifest.simulated:
        where = f"simulated {server.model}"
    return f"{manifest.workload.name}{' (imported)' if server.mode == 'imported' else ''}, sent to {where}"
