"""How a simulated fleet is laid out: its pools, its router, what it refuses, what fails and what scales it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from replayer.core.settings import Router
from replayer.core.tables import Ints


@dataclass(frozen=True)
class Admission:
    """What the router refuses with a 429."""

    queue_limit: int | None = None  # requests waiting at the replica that it would go to
    quotas_rps: Mapping[str, float] = field(default_factory=dict)  # by tenant
    token_cap: int | None = None  # prompt and answer together


@dataclass(frozen=True)
class Loss:
    """The busiest replica of the first pool stops."""

    at_s: float
    retried: bool = False  # the router resumes its requests elsewhere, computing their text again; or else they fail
    replaced_after_s: float | None = None


@dataclass(frozen=True)
class Transfer:
    """What it takes to send a prompt's keys and values from a prefill replica to a decode replica."""

    fixed_s: float
    token_s: float


@dataclass(frozen=True)
class Fleet:
    replicas: tuple[int, ...]  # in each pool, ready at the start
    router: Router = "least-loaded"
    pool_of: Ints | None = None  # for each request; all go to the first pool otherwise
    spill_at: int | None = None  # with this many open on each replica of its pool, a request goes to the last pool
    transfer: Transfer | None = None  # makes the last pool decode what the others prefill
    admission: Admission | None = None
    loss: Loss | None = None
    timeout_s: float = 600
    placed: Ints | None = None  # each request's replica in the first pool, in place of the router's choice
    slowdowns: Sequence[float] = ()  # for the first replicas, a factor on every step


@dataclass(frozen=True)
class FleetLoad:
    """The first pool now, and the whole fleet's requests since the last call."""

    time_s: float
    waiting: list[int]  # for each ready replica, as are the next two
    running: list[int]
    kv_usage: list[float]
    finished: int  # failures too


class ScaleTarget(NamedTuple):
    """Replicas that are ready or starting. Those still starting are given up first; then the idlest drain."""

    replicas: int
    ready_after_s: Sequence[float] = (0.0,)  # for each one added; the last holds for the rest


@dataclass(frozen=True)
class Controller:
    interval_s: float
    decide: Callable[[FleetLoad], ScaleTarget]
