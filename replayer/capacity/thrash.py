"""The load at which the prefix cache starts to evict what will be needed again."""

from collections.abc import Sequence

from replayer.analysis.results import CurvePoint

FALL = 0.05  # of the prompt tokens


def thrash_level(curve: Sequence[CurvePoint]) -> float | None:
    """Where the cached share has fallen by FALL from its best at any lower load. None if it never does."""
    best, last = 0.0, None
    for point in curve:
        if (share := point.cached_share) is None:
            continue
        if last and share < best - FALL:
            low, high = last[0], point.level
            return float(f"{low * (high / low) ** ((last[1] - best + FALL) / (last[1] - share)):.4g}")
        best, last = max(best, share), (point.level, share)
    return None
