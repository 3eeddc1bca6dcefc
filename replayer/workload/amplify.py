"""More or fewer requests in the same time."""

from dataclasses import replace

import numpy as np

from replayer.core.tables import Floats
from replayer.workload.columns import Requests

_NEIGHBOURS = 3
_LEAST_REACH_S = 0.01  # parts the copies of requests that share a timestamp
_MOST_REACH_S = 1.0  # keeps the copies of a lone request out of a long silence


def amplify(requests: Requests, factor: float, random: np.random.Generator) -> Requests:
    """round(factor * n) requests: a sample of the n, or all of them followed by their jittered copies."""
    count, wanted = len(requests), round(factor * len(requests))
    if wanted == count:
        return requests
    rounds, remainder = divmod(wanted, count)
    sample = np.sort(random.choice(count, remainder, replace=False, shuffle=False))
    if not rounds:
        return requests.take(sample)
    rows = np.concatenate([np.tile(np.arange(count), rounds), sample])
    copies = requests.take(rows)
    moved_s = copies.due_s[count:] + random.uniform(-1, 1, wanted - count) * _reach_s(requests)[rows[count:]]
    # Mirrored at both ends: clipping would pile copies up on the first and last instant.
    end_s = requests.duration_s
    return replace(copies, due_s=np.concatenate([requests.due_s, end_s - np.abs(end_s - np.abs(moved_s))]))


def _reach_s(requests: Requests) -> Floats:
    """How far a copy may move from each request: the mean gap on its denser side.

    That is enough for copies to mingle with their neighbours' and not arrive as a volley. At the edge of a burst the
    denser side is the inside, so the burst grows by one of its own gaps at most.
    """
    due_s = requests.due_s
    padded = np.pad(due_s, _NEIGHBOURS, constant_values=(-np.inf, np.inf))
    gap_s = np.minimum(due_s - padded[: len(due_s)], padded[-len(due_s) :] - due_s) / _NEIGHBOURS
    usual_gap_s = float(np.median(np.diff(due_s))) if len(due_s) > 1 else 0.0
    reach_s: Floats = gap_s.clip(_LEAST_REACH_S, max(_MOST_REACH_S, usual_gap_s))
    return reach_s.clip(max=requests.duration_s)
