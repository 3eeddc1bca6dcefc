"""What a controller of a simulated fleet sees, and what it may ask for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Observation:
    """The first pool now, and the whole fleet's requests since the last call."""

    time_s: float
    waiting: list[int]  # for each ready replica, as are the next two
    running: list[int]
    kv_usage: list[float]
    finished: int  # failures too


class Wanted(NamedTuple):
    """Replicas that are ready or starting. Those still starting are given up first; then the idlest drain."""

    replicas: int
    ready_after_s: Sequence[float] = (0.0,)  # for each one added; the last holds for the rest


@dataclass(frozen=True)
class Controller:
    interval_s: float
    decide: Callable[[Observation], Wanted]
