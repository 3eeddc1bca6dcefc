"""Textbook queues as runners, so that a search can be held against a known limit."""

from collections.abc import Callable

import numpy as np

from replayer.core.tables import Floats, Plan, Run, planned_rows, run_info, run_rows

Runner = Callable[[Plan, np.random.Generator], Run]


def _waits_s(due_s: Floats, service_s: Floats) -> Floats:
    """Lindley's recursion for one first-come, first-served server."""
    walk = np.append(0, np.cumsum(service_s[:-1] - np.diff(due_s)))
    return np.asarray(walk - np.minimum.accumulate(walk))


def _run(plan: Plan, waits_s: Floats, service_s: Floats) -> Run:
    due_s = plan.column("due_s")
    times = {"sent_s": due_s, "first_token_s": due_s + waits_s + 0.01, "end_s": due_s + waits_s + service_s}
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


def straight_line(base_s: float, slope_s: float) -> Runner:
    """No queue: latency rises in proportion to the rate."""

    def play(plan: Plan, random: np.random.Generator) -> Run:
        waits_s = (base_s + slope_s * (plan.rate_rps or 0)) * random.lognormal(0, 0.1, len(plan.rows))
        return _run(plan, waits_s, np.full(len(waits_s), 0.05))

    return play
