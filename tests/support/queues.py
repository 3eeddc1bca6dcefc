"""Textbook queues as runners, so that a search can be held against a known limit."""

from collections.abc import Callable
from heapq import heappop, heappush

import numpy as np

from replayer.core.tables import Floats, Plan, Run, planned_rows, run_info, run_rows

Runner = Callable[[Plan, np.random.Generator], Run]


def _waits_s(due_s: Floats, service_s: Floats) -> Floats:
    """Lindley's recursion for one first-come, first-served server."""
    walk = np.append(0, np.cumsum(service_s[:-1] - np.diff(due_s)))
    return np.asarray(walk - np.minimum.accumulate(walk))


def _run(plan: Plan, waits_s: Floats, service_s: Floats) -> Run:
    due_s = plan.column("due_s")
    times = {
        "sent_s": due_s,
        "first_token_s": due_s + waits_s + np.minimum(service_s, 0.01),
        "end_s": due_s + waits_s + service_s,
    }
    return Run(run_rows(planned_rows(plan), times | {"outcome": "ok", "connect_s": 0}), list, run_info(plan))


def exponential_server(service_rps: float) -> Runner:
    def play(plan: Plan, random: np.random.Generator) -> Run:
        service_s = random.exponential(1 / service_rps, len(plan.rows))
        return _run(plan, _waits_s(plan.column("due_s"), service_s), service_s)

    return play


def equal_servers(count: int, each_s: float) -> Runner:
    """With equal service times, the servers simply take turns."""

    def play(plan: Plan, _: np.random.Generator) -> Run:
        due_s = plan.column("due_s")
        waits_s, service_s = np.empty(len(due_s)), np.full(len(due_s), each_s)
        for server in range(min(count, len(due_s))):
            waits_s[server::count] = _waits_s(due_s[server::count], service_s[server::count])
        return _run(plan, waits_s, service_s)

    return play


def shared_processor(work_s: float) -> Runner:
    """All requests share one processor equally, as on a CPU. The first token comes after a third of the work."""

    def play(plan: Plan, random: np.random.Generator) -> Run:
        due_s, size = plan.column("due_s"), len(plan.rows)
        needs_s = work_s * plan.column("input_tokens") / 100 * random.lognormal(0, 0.1, size)
        times_s, marks, open_, now_s, served_s = np.empty((2, size)), list[tuple[float, int, int]](), 0, 0.0, 0.0
        for i, (arrival_s, need_s) in enumerate(zip([*due_s.tolist(), 1e18], [*needs_s.tolist(), 0], strict=True)):
            # `served_s` is the work that a request present all along would have had.
            while marks and (at_s := now_s + (marks[0][0] - served_s) * open_) <= arrival_s:
                served_s, last, which = heappop(marks)
                times_s[last, which], now_s, open_ = at_s, at_s, open_ - last
            served_s, now_s, open_ = served_s + ((arrival_s - now_s) / open_ if open_ else 0), arrival_s, open_ + 1
            heappush(marks, (served_s + need_s / 3, 0, i))
            heappush(marks, (served_s + need_s, 1, i))
        times = {"sent_s": due_s, "first_token_s": times_s[0], "end_s": times_s[1]}
        return Run(run_rows(planned_rows(plan), times | {"outcome": "ok", "connect_s": 0}), list, run_info(plan))

    return play


def straight_line(base_s: float, slope_s: float) -> Runner:
    """No queue: latency rises in proportion to the rate."""

    def play(plan: Plan, random: np.random.Generator) -> Run:
        waits_s = (base_s + slope_s * (plan.rate_rps or 0)) * random.lognormal(0, 0.1, len(plan.rows))
        return _run(plan, waits_s, np.full(len(waits_s), 0.05))

    return play
