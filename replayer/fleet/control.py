"""What a controller of a simulated fleet sees, and what it may ask for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from replayer.core.slo import Slo, covered
from replayer.core.tables import Floats, Plan
from replayer.runners.clients import Clients


@dataclass(frozen=True)
class Observation:
    """The first pool now, and the whole fleet's requests since the last call."""

    time_s: float
    waiting: list[int]  # for each ready replica, as are the next two
    running: list[int]
    kv_usage: list[float]
    starting: int  # ordered, and not yet ready
    draining: int
    unrouted: int  # held by the router, as when no replica is ready
    arrivals: int  # attempts, so retries count
    finished: int  # failures too
    misses: int  # of those, the ones that failed or passed a bound
    ttfts_s: Floats  # of those that showed a token


class Wanted(NamedTuple):
    """Replicas that are ready or starting. Those still starting are given up first; then the idlest drain."""

    replicas: int
    ready_after_s: Sequence[float] = (0.0,)  # for each one added; the last holds for the rest


@dataclass(frozen=True)
class Controller:
    interval_s: float
    decide: Callable[[Observation], Wanted]
    slos: Sequence[Slo] = ()  # what counts as a miss. An ITL bound is held against a request's mean gap.


class Monitor:
    def __init__(self, plan: Plan, clients: Clients, slos: Sequence[Slo], front_end_s: float) -> None:
        self._clients, self._front_end_s = clients, front_end_s
        self._bounds = [(slo, covered(slo, slos, plan.rows)) for slo in slos if slo.metric != "errors"]
        self._stream, self._outputs = plan.column("stream"), plan.column("output_tokens")
        self._sent = self._closed = 0

    def read(self) -> tuple[int, int, int, Floats]:
        """The last four fields of an Observation."""
        clients = self._clients
        seen, arrivals = clients.ledger(self._closed), clients.sent - self._sent
        self._sent, self._closed = clients.sent, clients.closed
        rows, missed = seen["row"], seen["failed"]
        first_s = np.where(self._stream[rows], seen["first_token_s"], np.nan)
        with np.errstate(invalid="ignore"):
            values_s = {
                "ttft": first_s - seen["due_s"],
                "e2e": seen["end_s"] - seen["due_s"],
                "queue": seen["scheduled_s"] - seen["sent_s"] - self._front_end_s,
                **dict.fromkeys(("tpot", "itl"), (seen["end_s"] - first_s) / np.maximum(self._outputs[rows] - 1, 1)),
            }
        for slo, judged in self._bounds:
            missed |= judged[rows] & (values_s[slo.metric] > slo.bound_s)
        return arrivals, len(rows), int(missed.sum()), values_s["ttft"][np.isfinite(first_s)]
