"""Histograms of prompt and answer lengths, from Prometheus."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from replayer.core.tables import Floats
from replayer.traces.prometheus.api import Labels, Prometheus

Buckets = dict[float, float]  # the requests up to each edge

_PIECE_S = 6 * 3600


def read_buckets(server: Prometheus, selector: str, start_s: int, end_s: int) -> dict[Labels, Buckets]:
    """For each job and model that has requests, since edges depend on the server and on the model's context."""
    piece_s = (end_s - start_s) // math.ceil((end_s - start_s) / _PIECE_S)
    ends = range(start_s + piece_s, end_s + 1, piece_s)
    layouts: dict[Labels, Buckets] = defaultdict(lambda: defaultdict(float))
    for labels, counts in server.over(f"sum by (le, job, model_name) (increase({selector}[{piece_s}s]))", ends).items():
        if edge := dict(labels).get("le"):
            layouts[tuple(pair for pair in labels if pair[0] != "le")][float(edge)] += float(np.nansum(counts))
    return {labels: upto for labels, upto in layouts.items() if upto.get(math.inf) and len(upto) > 1}


def added_buckets(layouts: Sequence[Buckets]) -> tuple[Floats, Floats]:
    """Upper edges and counts. Cumulative counts with different edges cannot simply be added."""
    edges = np.array(sorted({edge for upto in layouts for edge in upto}))
    total = np.zeros(len(edges))
    for upto in layouts:
        own = sorted(upto)[:-1]
        cumulative = np.maximum.accumulate([upto[edge] for edge in own])
        # What is past a layout's last edge goes in the next bucket of any layout.
        total += np.interp(edges, own, cumulative, left=0, right=max(upto[math.inf], cumulative[-1]))
    return edges, np.diff(total, prepend=0)
