"""Histograms of prompt and answer lengths, from Prometheus."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from replayer.core.tables import Floats
from replayer.traces.prometheus_api import Labels, Prometheus

_PIECE_S = 6 * 3600


def read_lengths(server: Prometheus, buckets: Sequence[str], start_s: int, end_s: int) -> tuple[Floats, Floats] | None:
    """Upper edges and counts, over all that these `_bucket` selectors match. None if one of them has no requests."""
    piece_s = (end_s - start_s) // math.ceil((end_s - start_s) / _PIECE_S)
    ends = range(start_s + piece_s, end_s + 1, piece_s)
    # Edges depend on the server and on the model's context, so cumulative counts cannot simply be added.
    layouts: dict[tuple[str, Labels], dict[float, float]] = defaultdict(lambda: defaultdict(float))
    for selector in buckets:
        query = f"sum by (le, job, model_name) (increase({selector}[{piece_s}s]))"
        for labels, counts in server.over(query, ends).items():
            if edge := dict(labels).get("le"):
                others = tuple(pair for pair in labels if pair[0] != "le")
                layouts[selector, others][float(edge)] += float(np.nansum(counts))
    layouts = {key: upto for key, upto in layouts.items() if upto.get(math.inf) and len(upto) > 1}
    if {selector for selector, _ in layouts} != set(buckets):
        return None
    edges = np.array(sorted({edge for upto in layouts.values() for edge in upto}))
    total = np.zeros(len(edges))
    for upto in layouts.values():
        own = sorted(upto)[:-1]
        cumulative = np.maximum.accumulate([upto[edge] for edge in own])
        # What is past a layout's last edge goes in the next bucket of any layout.
        total += np.interp(edges, own, cumulative, left=0, right=max(upto[math.inf], cumulative[-1]))
    return edges, np.diff(total, prepend=0)
