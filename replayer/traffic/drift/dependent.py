"""The confidence of a change in a series whose neighbouring points are alike.

The series is cut into at most 200 blocks. Its CUSUM range is measured against the differences between neighbouring
stretches, which a few shifts hardly touch. That ratio is compared with the same in simulated AR(1) series that have no
change, had the same cycle taken out, and look as autocorrelated as this one does.
"""

from functools import lru_cache

import numpy as np
import pandas as pd

from replayer.core.tables import Floats
from replayer.traffic.drift.taylor import Confidence, cusum_range

_MOST_BLOCKS = 200
_SIMULATED, _KEPT = 10_000, 1100


def looks_dependent(values: Floats) -> bool:
    """In AR(1), points two apart differ by 1 + φ times as much in square as neighbours do."""
    near, far = (np.mean((values[lag:] - values[:-lag]) ** 2) for lag in (1, 2))
    return bool(far > near * (1 + 1.3 / np.sqrt(len(values))))


def despiked(values: Floats) -> Floats:
    """With each lone point that is six deviations from its neighbours put in their midst: a spike is no shift."""
    around = pd.Series(values).rolling(7, center=True, min_periods=1).median().to_numpy()
    deviation = np.median(np.abs(np.diff(values)))
    return np.where(np.abs(values - around) > 6 * deviation, around, values) if deviation else values


def block_length(size: int, period: int) -> int:
    """One that divides the cycle, if any near the shortest does."""
    shortest = -(-size // _MOST_BLOCKS)
    return next((length for length in range(shortest, 2 * shortest + 1) if period % length == 0), shortest)


def _noise(rows: Floats, width: int) -> Floats:
    """The deviation that a sum's terms seem to have, from the means of adjacent stretches of that width."""
    sums = np.cumsum(np.insert(rows, 0, 0, axis=-1), axis=-1)
    squares = (sums[..., 2 * width :] - 2 * sums[..., width:-width] + sums[..., : -2 * width]) ** 2 / (2 * width)
    # Two deviations at most, so that large shifts cannot hide each other.
    middle, high = np.quantile(squares, [0.5, 0.85], axis=-1, keepdims=True)  # sparse counts have no median
    capped = np.minimum(squares, 8 * np.maximum(middle, high / 4.6))
    return np.asarray(np.sqrt(capped.mean(axis=-1)))


def _widths(blocks: int) -> tuple[int, int]:
    return 1, max(2, blocks // 28)


@lru_cache(maxsize=4)
def _unchanging(blocks: int, period: int) -> tuple[Floats, Floats]:
    """Simulated series, each in units of its own noise; and how autocorrelated each looks."""
    random = np.random.default_rng(0)
    # Half of them lie ever nearer a random walk, where a little more of φ makes a great difference.
    phi = np.append(random.uniform(-0.2, 0.8, _SIMULATED // 2), 1 - np.geomspace(0.3, 0.01, _SIMULATED // 2))
    rows = random.standard_normal((blocks, _SIMULATED))
    rows[0] /= np.sqrt(1 - phi**2)
    for i in range(1, blocks):
        rows[i] += phi * rows[i - 1]
    for phase in range(period if period > 1 else 0):
        rows[phase::period] -= rows[phase::period].mean(axis=0)
    near, far = (_noise(rows.T, width) for width in _widths(blocks))
    return rows.T / far[:, None], np.log(far / near)


def _without_jumps(values: Floats) -> Floats:
    """With every step of nine deviations closed up. No wander moves so, and it would pass for one."""
    steps = np.diff(values, prepend=values[0])
    usual = np.median(np.abs(steps[1:]))
    return np.cumsum(np.where(np.abs(steps) > 9 * usual, 0, steps)) if usual else values


def by_simulation(values: Floats, period: int) -> Confidence:
    """`values` have had their cycle of that period taken out."""
    length = block_length(len(values), period)
    blocks, smooth = (
        each[: len(each) // length * length].reshape(-1, length).mean(axis=1)
        for each in (values, _without_jumps(values))
    )
    floor = 0.003 * (np.ptp(blocks) or 1)  # a series may have no noise at all
    near, far = min(
        (
            [max(float(_noise(each - each.mean(), width)), floor) for width in _widths(len(each))]
            for each in (blocks, smooth)
        ),
        key=lambda pair: pair[1],
    )
    typical = float(np.median(blocks)) if blocks.min() > 0 else np.inf
    simulated, looks = _unchanging(len(blocks), max(1, round(period / length)))
    alike = simulated[np.argsort(np.abs(looks - np.log(far / near)))[:_KEPT]]

    def confidence(start: int, end: int) -> float:
        whole = slice(-(-start // length), end // length)
        if len(blocks[whole]) < 3:
            return 0.0
        part, width = blocks[whole] - blocks[whole].mean(), min(_widths(len(blocks))[1], len(blocks[whole]) // 6)
        # A shift often brings more noise with it, which is then the measure for the time after.
        own = min(float(_noise(each, width)) for each in (part, smooth[whole] - smooth[whole].mean())) if width else 0.0
        noise = own if own > 1.5 * far and len(part) < len(blocks) else far
        if len(part) < len(blocks) / 2:
            noise = max(noise, far * min(blocks[whole].mean() / typical, 3))
        return float(np.sum(cusum_range(alike[:, whole]) < cusum_range(part) / noise) / (_KEPT + 1))

    return confidence
