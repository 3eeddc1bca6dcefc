"""What went on inside the server: its own metrics, and where each request's time went."""

from collections.abc import Mapping

import numpy as np

from replayer.analysis.results import Allowance, Occupancy, Part, ServerLoad, SlowRequest
from replayer.analysis.samples import Columns, floats, tidy
from replayer.core.tables import Floats, Run, trace_id
from replayer.core.units import parse_duration

_SLOWEST = 5


def gauge(run: Run, name: str) -> tuple[Floats, Floats]:
    """Times and values; none if the server did not give it."""
    if run.metrics is None or name not in run.metrics:
        return np.empty(0), np.empty(0)
    times_s, values = floats(run.metrics, "time_s"), floats(run.metrics, name)
    return times_s[~np.isnan(values)], values[~np.isnan(values)]


def counter_rise(run: Run, name: str, start_s: float, end_s: float) -> float | None:
    """Between the samples that enclose the window."""
    times_s, values = gauge(run, name)
    if len(values) < 2:
        return None
    first = max(int(np.searchsorted(times_s, start_s, "right")) - 1, 0)
    return float(values[min(int(np.searchsorted(times_s, end_s)), len(values) - 1)] - values[first])


def server_load(run: Run, start_s: float, end_s: float) -> ServerLoad | None:
    if run.metrics is None:
        return None

    def level(name: str) -> tuple[float | None, float | None]:
        times_s, values = gauge(run, name)
        inside = values[(times_s >= start_s) & (times_s <= end_s)]
        return (tidy(inside.mean()), tidy(inside.max())) if len(inside) else (None, None)

    def rise(name: str) -> float | None:
        return counter_rise(run, name, start_s, end_s)

    def ratio(above: str, below: str, unit: float = 1) -> float | None:
        top, bottom = rise(above), rise(below)
        return tidy(unit * top / bottom) if top is not None and bottom else None

    waiting, running, kv_usage, preemptions = level("waiting"), level("running"), level("kv_usage"), rise("preemptions")
    return ServerLoad(
        samples=len(run.metrics),
        restarts=round(rise("restarts") or 0),
        waiting_mean=waiting[0],
        waiting_max=waiting[1],
        running_mean=running[0],
        running_max=running[1],
        kv_usage_mean=kv_usage[0],
        kv_usage_max=kv_usage[1],
        preemptions=None if preemptions is None else round(preemptions),
        cache_hit_rate=ratio("cache_hits", "cache_queries"),
        queue_mean_ms=ratio("queue_s", "queued", 1000),
        prefill_mean_ms=ratio("prefill_s", "prefilled", 1000),
        output_tokens_per_s=ratio("output_tokens", "time_s"),
        gpu_power_w=level("gpu_power_w")[0],
        gpu_busy=(percent := level("gpu_busy_percent")[0]) and tidy(percent / 100),
        gpu_tensor_active=level("gpu_tensor_active")[0],
        gpu_memory_active=level("gpu_memory_active")[0],
    )


def split(columns: Columns, server: ServerLoad | None) -> list[Part]:
    """The successes' E2E, in parts. `network` is the rest: the wire, the server's front end, and our own lag."""
    if not columns.of_kind("").all():
        return []
    decode_s = np.where(np.isnan(columns["decode_s"]), columns["end_s"] - columns["first_token_s"], columns["decode_s"])
    reported = {"queue": columns["queue_s"], "prefill": columns["prefill_s"], "decode": decode_s}
    reported = {name: seconds for name, seconds in reported.items() if not np.isnan(seconds[columns.ok]).all()}
    kept = np.logical_and.reduce([columns.ok, *(~np.isnan(seconds) for seconds in reported.values())])
    if not reported or not kept.any():
        return []
    whole_s = columns.measured("e2e")[kept]
    slowest = whole_s >= np.percentile(whole_s, 99)

    def part(name: str, seconds: Floats) -> Part:
        figures = np.round(1000 * np.array([seconds.mean(), np.percentile(seconds, 99), seconds[slowest].mean()]), 3)
        return Part(name=name, **dict(zip(("mean_ms", "p99_ms", "slowest_ms"), figures.tolist(), strict=True)))

    parts = {name: part(name, seconds[kept]) for name, seconds in reported.items()}
    untold = [name for name in ("queue", "prefill", "decode") if name not in reported]
    rest = part(
        "+".join([*untold, "network"]), (whole_s - sum(seconds[kept] for seconds in reported.values())).clip(min=0)
    )
    # Without timings for each request, the server's metrics may still give means.
    means = {name: ms for name in untold if (ms := getattr(server, f"{name}_mean_ms", None)) is not None}
    if means and sum(means.values()) <= rest.mean_ms:
        name = "+".join([*(name for name in untold if name not in means), "network"])
        rest = Part(name=name, mean_ms=round(rest.mean_ms - sum(means.values()), 3), p99_ms=None, slowest_ms=None)
        parts = {n: Part(name=n, mean_ms=ms, p99_ms=None, slowest_ms=None) for n, ms in means.items()} | parts
    return [*parts.values(), rest]


def against_budget(parts: list[Part], budget: Mapping[str, str | None] | None) -> list[Allowance]:
    p99s = {part.name: part.p99_ms for part in parts}
    bounds = {name: 1000 * parse_duration(text) for name, text in (budget or {}).items() if text}
    return [
        Allowance(part=name, budget_ms=ms, p99_ms=(p99 := p99s.get(name)), within=None if p99 is None else p99 <= ms)
        for name, ms in bounds.items()
    ]


def occupancy(columns: Columns, everything: Columns, start_s: float, end_s: float) -> Occupancy | None:
    """In a steady state the mean is what Little's law gives. It falls short while a backlog grows."""
    sent, measured = everything.played, columns.played
    if columns.run.info.ending != "complete":
        end_s = min(end_s, np.nanmax(everything["end_s"], initial=0))
    if end_s <= start_s or not measured.any():
        return None
    due_s, ends_s = everything.due_s[sent], np.fmax(everything["end_s"], everything.due_s)[sent]
    open_then = np.arange(1, len(due_s) + 1) - np.searchsorted(np.sort(ends_s), due_s, "right")
    return Occupancy(
        mean=round(float((ends_s.clip(start_s, end_s) - due_s.clip(start_s, end_s)).sum() / (end_s - start_s)), 4),
        peak=int(open_then[(due_s >= start_s) & (due_s <= end_s)].max(initial=0)),
        littles_law=round(float(np.nansum(columns.measured("e2e")[measured]) / (end_s - start_s)), 4),
    )


def slowest(columns: Columns) -> list[SlowRequest]:
    """By TTFT and by E2E, so that they can be looked up in the server's own traces."""
    waits_s = [columns.measured(metric) for metric in ("ttft", "e2e")]
    places = [i for each in waits_s for i in np.argsort(-each, kind="stable")[:_SLOWEST] if not np.isnan(each[i])]
    places = list(dict.fromkeys(places))
    run_id, rows = columns.run.info.run_id, columns.rows
    names = "request_id", "tenant", "input_tokens", "output_tokens", "outcome"
    cells = zip(*(rows[name].iloc[places].tolist() for name in names), strict=True)
    return [
        SlowRequest(
            **dict(zip(names, row, strict=True)),
            trace_id=run_id and trace_id(run_id, row[0]),
            ttft_ms=tidy(1000 * waits_s[0][i]),
            e2e_ms=tidy(1000 * waits_s[1][i]),
        )
        for i, row in zip(places, cells, strict=True)
    ]
