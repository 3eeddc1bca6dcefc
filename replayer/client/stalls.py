"""The generator's watch on itself: when it was not looking at its sockets, and what that may have blurred."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from heapq import nlargest

from hdrh.histogram import HdrHistogram

_STALL_S = 0.002  # the event loop's own timers are only good to a millisecond
_TURNS_A_DIAL = 6
_HOUR_US = 3_600_000_000


def _histogram() -> HdrHistogram:
    return HdrHistogram(1, _HOUR_US, 2)


def loop_lag_ms(packed: Iterable[bytes]) -> dict[str, float]:
    """Over every turn of all these loops."""
    lags = _histogram()
    for each in packed:
        lags.decode_and_add(each)
    figures = {f"p{p}": lags.get_value_at_percentile(p) for p in (50, 90, 95, 99)}
    figures |= {"mean": lags.get_mean_value(), "max": lags.get_max_value()}
    return {name: round(value / 1000, 3) for name, value in figures.items()}


class Stalls:
    def __init__(self) -> None:
        self._lags_us = _histogram()
        self._starts: list[float] = []
        self._ends: list[float] = []
        self._lengths: list[float] = []

    def note_turn(self, start: float, end: float, meant_s: float) -> None:
        """One turn of the loop took from `start` to `end`, of which `meant_s` was waiting on purpose."""
        lag_s = max(0.0, end - start - meant_s)
        self._lags_us.record_value(min(int(lag_s * 1e6), _HOUR_US))
        if lag_s > _STALL_S:
            self._starts.append(start)
            self._ends.append(end)
            self._lengths.append(end - start)

    def blur_s(self, stamp: float) -> float:
        """How much earlier than `stamp` the bytes may really have come."""
        i = bisect_left(self._ends, stamp)
        if i == len(self._ends) or self._starts[i] > stamp:
            return 0.0
        # A socket that was passed over early in the stalled turn before has waited through that one too.
        joined = i > 0 and self._ends[i - 1] == self._starts[i]
        return stamp - self._starts[i - joined]

    def during(self, start: float, end: float) -> tuple[int, float]:
        """How many stalls overlap this time, and the longest."""
        lengths = self._lengths[self._overlapping(start, end)]
        return len(lengths), max(lengths, default=0.0)

    def longest_within_s(self, start: float, end: float) -> float:
        return max(self._within_s(start, end), default=0.0)

    def of_dial_s(self, start: float, end: float) -> float:
        """How much of this wait for a connection can be our own doing: each step of a dial waits for a turn."""
        return sum(nlargest(_TURNS_A_DIAL, self._within_s(start, end)))

    def _within_s(self, start: float, end: float) -> Iterable[float]:
        stalls = self._overlapping(start, end)
        spans = zip(self._starts[stalls], self._ends[stalls], strict=True)
        return (min(ended, end) - max(began, start) for began, ended in spans)

    def _overlapping(self, start: float, end: float) -> slice:
        return slice(bisect_left(self._ends, start), bisect_right(self._starts, end))

    def packed_lags(self) -> bytes:
        return bytes(self._lags_us.encode())
