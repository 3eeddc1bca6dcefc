"""Which part of the workload to replay on the real server, and the plan that plays it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from replayer.capacity.prediction import TwinRun
from replayer.core.slo import Slo, covered
from replayer.core.tables import Flags, Floats, Plan
from replayer.workload.stretch import uncached

SOFTNESS = 0.25  # in log latency: how near its bound a request must be to count as nearly missing
_MOST_REQUESTS = 30_000
# The real server may be slower than its twin, and must still be idle where idle time is skipped.
_SPARE_SHARE, _SPARE_S = 0.3, 0.02


class Period(NamedTuple):
    plan: Plan
    rows: tuple[int, int]  # of the sample, with the lead-in and the tail
    limit_s: float  # when to stop it, if it has not ended


def nearness(played: TwinRun, slos: Sequence[Slo]) -> Floats:
    """For each row of the plan, from 0 for a request far within every bound to 1 for one far beyond some."""
    columns, worst = played.columns, np.zeros(played.columns.size)
    for slo in slos:
        values = columns["max_gap_s"] if slo.metric == "itl" else columns.judged(slo.metric)
        if slo.metric == "task":
            values = columns.of_task(lambda tasks: tasks.time_s, every_call=True)
        ratios = np.where(
            columns.failed, 1e3, 0 if slo.metric == "errors" else np.nan_to_num(values, posinf=0) / slo.bound_s
        )
        worst = np.maximum(worst, ratios.clip(0, 1e3) * covered(slo, slos, columns.rows))
    odds = worst[np.argsort(played.ids)] ** (1 / SOFTNESS)
    return odds / (1 + odds)


def usual_latency_s(played: TwinRun) -> float:
    """Of a request, or of a task where there are tasks: how long the load takes to build up."""
    metric = "task" if "task" in played.plan.rows else "e2e"
    latencies_s = played.columns.measured(metric)[played.columns.succeeded(metric)]
    return float(np.percentile(latencies_s, 90)) if len(latencies_s) else 0.0


def _clock_s(played: TwinRun) -> tuple[Floats, Flags]:
    """Each row's time once the twin's idle time is skipped, and whether it finds the server idle."""
    plan, order = played.plan, np.argsort(played.ids)
    due_s, latencies_s = played.columns.due_s[order], played.columns.measured("e2e")[order]
    if plan.concurrency:
        return np.maximum.accumulate(due_s), np.zeros(len(due_s), bool)
    if "think_s" in plan.rows:  # later turns are due when the server lets them be
        return plan.column("due_s"), np.zeros(len(due_s), bool)
    busy_until_s = np.maximum.accumulate(due_s + np.nan_to_num(latencies_s) * (1 + _SPARE_SHARE) + _SPARE_S)
    idle_s = np.append(0, due_s[1:] - busy_until_s[:-1]).clip(min=0)
    return due_s - np.cumsum(idle_s), idle_s > 0


def choose(
    played: TwinRun, scores: Floats | None, length_s: float, random: np.random.Generator, *, skip_idle: bool = True
) -> Period:
    """The period of that length with the highest total score or, with no scores, one at random."""
    clock_s, idle = _clock_s(played)
    if not skip_idle and not played.plan.concurrency:
        clock_s, idle = played.plan.column("due_s"), np.zeros_like(idle)
    latency_s = usual_latency_s(played)
    lead_s, tail_s = min(1.5 * latency_s, length_s / 3), min(latency_s, length_s / 4)
    starts = np.arange(len(clock_s))
    ends = np.searchsorted(clock_s, clock_s + length_s - lead_s - tail_s, "right").clip(max=starts + _MOST_REQUESTS)
    fitting = max(int(np.count_nonzero(ends < len(clock_s))), 1)
    if scores is None:
        start = int(random.integers(fitting))
    else:
        sums = np.append(0, np.cumsum(scores))
        totals = (sums[ends] - sums[starts])[: fitting + 1]
        # A queue takes time to build, so of equal windows the earliest is taken.
        start = int(np.argmax(totals >= 0.97 * totals.max()))
    first = int(np.searchsorted(clock_s, clock_s[start] - lead_s))
    first += int(np.flatnonzero(idle[first : start + 1]).max(initial=0))
    end = int(ends[start])
    last = int(np.searchsorted(clock_s, clock_s[end - 1] + 2 * tail_s, "right"))
    last = max(end, min(last, end + _MOST_REQUESTS // 2))
    return _cut(played.plan, clock_s, (first, start, end, last), 1.1 * length_s + tail_s)


def at_random(plan: Plan, length_s: float, random: np.random.Generator, requests: int = 0) -> Period:
    """For when there is no twin to say where the server is busy. It has at least that many `requests`."""
    due_s = plan.column("due_s")
    start = int(random.integers(max(np.searchsorted(due_s, due_s[-1] - length_s) - requests, 1)))
    end = min(int(np.searchsorted(due_s, due_s[start] + 0.8 * length_s, "right")), start + _MOST_REQUESTS)
    end = max(end, min(start + requests, len(due_s)))
    if plan.concurrency:  # its times give only the order
        start, end = (start, min(start + requests, len(due_s))) if requests else (0, len(due_s))
    return _cut(plan, due_s, (start, start, end, end), 1.1 * length_s)


def _cut(plan: Plan, clock_s: Floats, edges: tuple[int, int, int, int], limit_s: float) -> Period:
    first, start, end, last = edges
    if "task" in plan.rows:  # whole ones
        tasks = plan.column("task")
        heads = np.flatnonzero((np.diff(tasks, prepend=-2, append=-2) != 0) | (np.append(tasks, -1) < 0))
        first, start = heads[np.searchsorted(heads, [first, start], "right") - 1].tolist()
        end, last = heads[np.searchsorted(heads, [end, last])].tolist()
    due_s = clock_s - clock_s[first]
    rows = plan.rows.iloc[first:last].assign(due_s=due_s[first:last]).reset_index(drop=True)
    last_s, next_s = float(due_s[end - 1]), float(due_s[min(end, len(due_s) - 1)])
    end_s = last_s + max(min(next_s - last_s, last_s / (end - first)), 1e-6)
    cut = replace(plan, rows=rows, duration_s=end_s, measured_s=(float(due_s[start]), end_s), peak_s=None)
    return Period(uncached(cut), (first, last), limit_s)
