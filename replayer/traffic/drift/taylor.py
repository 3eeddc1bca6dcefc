"""Wayne Taylor's change-point analysis: split where the CUSUM says so, re-estimate, and drop what is unsure."""

from collections.abc import Callable
from functools import cache
from itertools import pairwise

import numpy as np

from replayer.core.tables import Floats

# For the points in [start, end): how sure it is that their level changed.
Confidence = Callable[[int, int], float]

_SHORTEST = 5  # fewer points cannot give a sure change
_SHUFFLED_VALUES = 4_000_000
_MOST_CHANGES = 60
_REACH = 2000  # points on each side that the timing's interval looks at


def cusum_range(rows: Floats) -> Floats:
    sums = np.cumsum(rows - rows.mean(axis=-1, keepdims=True), axis=-1)
    return np.asarray(np.ptp(sums, axis=-1))


def best_split(rows: Floats) -> Floats:
    """For each row, the first point after the split that leaves the least squared error."""
    size = rows.shape[-1]
    sums, before = np.cumsum(rows - rows.mean(axis=-1, keepdims=True), axis=-1)[..., :-1], np.arange(1, size)
    return np.asarray(np.argmax(sums**2 / (before * (size - before)), axis=-1) + 1)


def by_shuffling(values: Floats, random: np.random.Generator) -> Confidence:
    """The share of reorderings whose CUSUM has a smaller range, with ties counting half. For independent points."""

    def confidence(start: int, end: int) -> float:
        part = values[start:end]
        shuffles = int(np.clip(_SHUFFLED_VALUES // len(part), 200, 20_000))
        ranges, seen = cusum_range(random.permuted(np.tile(part, (shuffles, 1)), axis=1)), cusum_range(part)
        return float(np.mean(np.where(np.isclose(ranges, seen, rtol=1e-9, atol=0), 0.5, ranges < seen)))

    return confidence


def segment(values: Floats, confidence: Confidence, wanted: float, candidate: float) -> dict[int, float]:
    """Each change's index, and its confidence between its neighbours. Splits as sure as `candidate` are tried."""

    @cache
    def sure(start: int, end: int) -> float:
        return confidence(start, end) if end - start >= _SHORTEST and np.ptp(values[start:end]) else 0.0

    def split(start: int, end: int) -> int:
        return start + int(best_split(values[start:end]))

    edges, pending = [0, len(values)], [(0, len(values))]
    while pending and len(edges) < _MOST_CHANGES + 2:
        start, end = pending.pop(0)
        if sure(start, end) >= candidate:
            edges.append(index := split(start, end))
            pending += [(start, index), (index, end)]
    edges.sort()
    while len(edges) > 2:
        for _ in range(10):
            before = edges.copy()
            for i in range(1, len(edges) - 1):
                edges[i] = split(edges[i - 1], edges[i + 1])
            if edges == before:
                break
        found = {index: sure(start, end) for start, index, end in zip(edges, edges[1:], edges[2:], strict=False)}
        weakest = min(found, key=lambda index: found[index])
        if found[weakest] >= wanted:
            return found
        edges.remove(weakest)
    return {}


def levels(values: Floats, changes: list[int]) -> Floats:
    """For each point, the mean of its segment."""
    edges = [0, *changes, len(values)]
    return np.repeat([values[start:end].mean() for start, end in pairwise(edges)], np.diff(edges))


def timing(
    values: Floats, start: int, index: int, end: int, block: int, random: np.random.Generator
) -> tuple[int, int]:
    """A 95% interval: where the split lands when each side's noise is drawn again, in blocks of that length."""
    sides = values[max(start, index - _REACH) : index], values[index : min(end, index + _REACH)]
    draws, again = int(np.clip(_SHUFFLED_VALUES // 4 // sum(map(len, sides)), 300, 2000)), []
    for side in sides:
        if block == 1:
            again.append(random.permuted(np.tile(side, (draws, 1)), axis=1))
            continue
        length = max(1, min(block, len(side) // 4))
        firsts = random.integers(len(side), size=(draws, -(-len(side) // length), 1))
        again.append(side[(firsts + np.arange(length)).reshape(draws, -1)[:, : len(side)] % len(side)])
    moves = best_split(np.hstack(again)) - len(sides[0])
    low, high = (int(np.quantile(moves, share, method="nearest")) for share in (0.025, 0.975))
    if block > 1:  # the split was drawn to wherever the noise favoured it, and that noise is not in the draws
        low, high = -(reach := max(-low, high, 0)), reach
    return max(index + min(low, 0), start + 1), min(index + max(high, 0), end - 1)
