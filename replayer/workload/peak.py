"""Where a peak is amplified, and by how much at each moment."""

from typing import NamedTuple

import numpy as np

from replayer.core.errors import InputError
from replayer.core.tables import Floats
from replayer.core.units import format_duration, parse_duration
from replayer.workload.scenario import Peak
from replayer.workload.window import busiest

_LONGEST_HOLD_S = 300.0


class Surge(NamedTuple):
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


def place(peak: Peak, due_s: Floats, duration_s: float) -> Surge:
    """`due_s` are the sorted times of the requests that the peak applies to."""
    ramp_s, decay_s = parse_duration(peak.ramp), parse_duration(peak.decay)
    hold_s = parse_duration(peak.hold) if peak.hold else min(duration_s / 10, _LONGEST_HOLD_S)
    if not hold_s:
        raise InputError("the workload's requests all arrive at once, so it has no peak. Use --amplify.")
    start_s = parse_duration(peak.start) if peak.start else busiest(due_s, hold_s).start_s - ramp_s
    if start_s >= duration_s:
        raise InputError(f"peak.start: {peak.start} is past the end; the workload lasts {format_duration(duration_s)}.")
    return Surge(peak.factor, start_s, start_s + ramp_s, start_s + ramp_s + hold_s, start_s + ramp_s + hold_s + decay_s)
