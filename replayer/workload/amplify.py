"""More or fewer requests in the same time: throughout, or only at the peak."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from replayer.core import graph
from replayer.core.errors import InputError
from replayer.core.tables import Floats, Ints
from replayer.core.units import format_duration, parse_duration
from replayer.workload.columns import ClientRequests
from replayer.workload.scenario import Peak
from replayer.workload.window import busiest

_NEIGHBOURS = 3
_LEAST_REACH_S = 0.01  # parts the copies of requests that share a timestamp
_MOST_REACH_S = 1.0  # keeps the copies of a lone request out of a long silence
_LONGEST_HOLD_S = 300.0


def amplify(
    requests: ClientRequests, factor: float | Floats, random: np.random.Generator, start_s: float = 0
) -> ClientRequests:
    """A sample of the requests, or all of them and their jittered copies. Sessions and tasks stay whole.

    `factor` is one for all, or one for each request; a session takes that of its first turn.
    """
    if not len(requests) or np.all(factor == 1):
        return requests
    heads, members = _sessions(requests)
    counts = _counts(len(heads), factor[heads] if isinstance(factor, np.ndarray) else factor, random)
    rows, numbers = _repeated(counts[members])
    first_copies = np.cumsum(counts) - counts
    owners, copy_numbers = _repeated(counts)
    due_s, end_s = requests.due_s[heads], requests.duration_s
    moved_s = due_s[owners] + random.uniform(-1, 1, len(owners)) * _reach_s(due_s, end_s - start_s)[owners]
    # Mirrored at both ends: clipping would pile copies up on the first and last instant.
    moved_s = np.where(copy_numbers == 0, due_s[owners], end_s - np.abs(end_s - start_s - np.abs(moved_s - start_s)))
    copies = requests.take(rows).as_copies(numbers)
    if len(heads) < len(requests):
        moved_s = copies.due_s + (moved_s - due_s[owners])[first_copies[members[rows]] + numbers]
    return replace(copies, due_s=moved_s)


def _sessions(requests: ClientRequests) -> tuple[Ints, Ints]:
    """The first row of each task or session, and each row's. A request with neither is one of its own."""
    rows = np.arange(len(requests))
    if "session" not in requests.extras:
        return rows, rows
    members = pd.factorize(graph.openers(requests.table))[0]
    return np.unique(members, return_index=True)[1], members


def _counts(size: int, factor: float | Floats, random: np.random.Generator) -> Ints:
    """How often each is sent: its factor, rounded up or down so that the total is right."""
    if isinstance(factor, np.ndarray):
        whole = np.floor(factor)
        return (whole + np.diff(np.floor(np.cumsum(factor - whole) + random.random()), prepend=0)).astype(np.int64)
    rounds, remainder = divmod(round(factor * size), size)
    counts = np.full(size, rounds)
    counts[random.choice(size, remainder, replace=False, shuffle=False)] += 1
    return counts


def _repeated(counts: Ints) -> tuple[Ints, Ints]:
    """Each position as often as its count says, and which of those times each is."""
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]


def _reach_s(due_s: Floats, duration_s: float) -> Floats:
    """How far a copy may move from each request: the mean gap on its denser side.

    That is enough for copies to mingle with their neighbours' and not arrive all at once. At the edge of a burst the
    denser side is the inside, so the burst grows by one of its own gaps at most.
    """
    padded = np.pad(due_s, _NEIGHBOURS, constant_values=(-np.inf, np.inf))
    gap_s = np.minimum(due_s - padded[: len(due_s)], padded[-len(due_s) :] - due_s) / _NEIGHBOURS
    usual_gap_s = float(np.median(np.diff(due_s))) if len(due_s) > 1 else 0.0
    reach_s: Floats = gap_s.clip(_LEAST_REACH_S, max(_MOST_REACH_S, usual_gap_s))
    return reach_s.clip(max=duration_s)


class PlacedPeak(NamedTuple):
    factor: float
    start_s: float
    top_s: float
    fall_s: float
    end_s: float

    def factors(self, due_s: Floats) -> Floats:
        with np.errstate(divide="ignore", invalid="ignore"):
            rising = (due_s - self.start_s) / (self.top_s - self.start_s)
            falling = (self.end_s - due_s) / (self.end_s - self.fall_s)
        height = np.where(due_s < self.top_s, rising, np.where(due_s < self.fall_s, 1.0, falling))
        return 1 + (self.factor - 1) * np.where((due_s >= self.start_s) & (due_s < self.end_s), height, 0.0)


def place_peak(peak: Peak, due_s: Floats, duration_s: float) -> PlacedPeak:
    """`due_s` are the sorted times of the requests that the peak applies to."""
    ramp_s, decay_s = parse_duration(peak.ramp), parse_duration(peak.decay)
    hold_s = parse_duration(peak.hold) if peak.hold else min(duration_s / 10, _LONGEST_HOLD_S)
    if not hold_s:
        raise InputError("the workload's requests all arrive at once, so it has no peak. Use --amplify.")
    start_s = parse_duration(peak.start) if peak.start else busiest(due_s, hold_s).start_s - ramp_s
    if start_s >= duration_s:
        raise InputError(f"peak.start: {peak.start} is past the end; the workload lasts {format_duration(duration_s)}.")
    return PlacedPeak(
        peak.factor, start_s, start_s + ramp_s, start_s + ramp_s + hold_s, start_s + ramp_s + hold_s + decay_s
    )
