"""What a Prometheus holds of one metric: when it has samples, how far apart they are, and whether they only rise."""

import math
from dataclasses import dataclass

import numpy as np

from replayer.core.selector import quoted
from replayer.traces.prometheus.api import Prometheus
from replayer.traces.prometheus.period import QueryRange

_PIECES = 400
_MOST_JOBS = 8


@dataclass(frozen=True)
class Survey:
    first_s: float  # no sample is earlier
    last_s: float
    scrape_s: float  # of the slowest job
    rising: bool


def survey(server: Prometheus, selector: str, period: QueryRange) -> Survey | None:
    """None if no series has two samples."""
    piece_s = max(600, math.ceil((period.end_s - period.start_s) / _PIECES))
    ends = range(math.floor(period.start_s) + piece_s, math.ceil(period.end_s) + piece_s, piece_s)
    counted = f"count_over_time({selector}[{piece_s}s])"
    counts = next(iter(server.over(f"max({counted})", ends).values()), np.zeros(1))
    seen = np.flatnonzero(counts > 0)
    if not len(seen):
        return None
    intervals_s, changes = [], []
    # The interval may have been changed, and may differ between jobs.
    for piece in {seen[0], seen[np.argmax(counts[seen])], seen[-1]}:
        for labels in sorted(server.over(f"topk by (job) (1, {counted})", ends[piece : piece + 1]))[:_MOST_JOBS]:
            one = narrowed(
                selector, ",".join(f"{name}={quoted(value)}" for name, value in labels if name.isidentifier())
            )
            for rows in server.samples(one, 4 * piece_s, ends[piece] + piece_s):
                if len(rows) > 1:
                    intervals_s.append(float(np.median(np.diff(rows[:, 0]))))
                    changes.append(np.diff(rows[:, 1]))
    if not intervals_s:
        return None
    steps = np.concatenate(changes)
    scrape_s = round(max(intervals_s), 0 if max(intervals_s) > 1 else 3)
    first_s, last_s = (
        _span(server, selector, ends[seen[0]], piece_s)[0],
        _span(server, selector, ends[seen[-1]], piece_s)[1],
    )
    return Survey(first_s, last_s, scrape_s, bool((steps > 0).sum() > 20 * (steps < 0).sum()))


def _span(server: Prometheus, selector: str, end_s: int, piece_s: int) -> tuple[int, int]:
    """Close bounds on the samples in one piece."""
    part_s = math.ceil(piece_s / _PIECES)
    ends = range(end_s - piece_s, end_s + part_s, part_s)
    for counts in server.over(f"count(count_over_time({selector}[{part_s}s]))", ends).values():
        seen = np.flatnonzero(counts > 0)
        return ends[seen[0]] - part_s, ends[seen[-1]]
    return end_s - piece_s, end_s


def narrowed(selector: str, matchers: str) -> str:
    if not matchers:
        return selector
    name, _, own = selector.partition("{")
    return f"{name}{{{matchers},{own}" if own else f"{name}{{{matchers}}}"
