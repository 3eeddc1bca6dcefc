"""Seeded series of traffic, with and without a shift."""

import numpy as np
from scipy.signal import lfilter

from replayer.core.history import Series

WEEK = 168


def traffic(seed: int, weeks: int = 8, noise: float = 0.05, shifted: range = range(0), *, dated: bool = True) -> Series:
    """Hourly, with a daily swing of 40%, weekends 30% lower, and AR(1) noise at 0.8 with that deviation."""
    hours, random = np.arange(weeks * WEEK), np.random.default_rng(seed)
    wander = lfilter([noise * 0.6], [1, -0.8], random.standard_normal(len(hours) + 100))[100:]
    values = 100 * (1 + 0.4 * np.sin(2 * np.pi * hours / 24)) * np.where(hours % WEEK >= 120, 0.7, 1) * (1 + wander)
    values[shifted] *= 1.1
    return Series("traffic", values, 1.8e9 + 3600.0 * hours if dated else None)
