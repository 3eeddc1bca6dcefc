"""When each token of a simulated run came."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from replayer.core.tables import Floats, Gaps, Ints

_BATCH_GAPS = 1_000_000


class TokenTimes:
    """When every token came, without a number for each: the engine's spans, and the steps that each request was in."""

    def __init__(self, spans: Floats, stints: Ints, stint_counts: Ints, owners: Ints) -> None:
        """`stints` has two columns. Its first `stint_counts[0]` rows are those of request `owners[0]`, and so on."""
        self._start_s, steps, self._first_s, self._growth_s = spans.T
        self._span_steps = steps.astype(np.int64)
        self._span_offsets = _offsets(self._span_steps)
        order = np.argsort(owners)
        self._stint_counts = stint_counts[order]
        self._stint_offsets = _offsets(self._stint_counts)
        self._begins, self._ends = stints[_ranges(_offsets(stint_counts)[order], self._stint_counts)].T
        self.counts: Ints = np.diff(_offsets(self._ends - self._begins)[self._stint_offsets])

    def last_s(self) -> Floats:
        """Each request's last token; NaN if it got none."""
        last_s = np.full(len(self.counts), np.nan)
        some = self.counts > 0
        last_s[some] = self._end_s(self._ends[self._stint_offsets[1:][some] - 1] - 1)
        return last_s

    def max_gap_s(self) -> Floats:
        """Each request's longest gap; NaN if it has none."""
        # A stint opens with a span of one step and goes on through whole spans, each of which ends on its longest step.
        longest_s = np.append(self._first_s + self._growth_s * (self._span_steps - 1), np.nan)
        bounds = np.searchsorted(self._span_offsets, np.column_stack([self._begins + 1, self._ends]))
        # reduceat also goes through the spans between one stint and the next: unsorted, those of other replicas.
        order, within_s = np.argsort(self._begins), np.empty(len(bounds))
        within_s[order] = np.maximum.reduceat(longest_s, bounds[order].ravel())[::2]
        within_s[self._ends - self._begins == 1] = np.nan
        owners = np.repeat(np.arange(len(self.counts)), self._stint_counts)
        resumed = np.flatnonzero(owners[1:] == owners[:-1]) + 1
        max_gap_s = np.full(len(self.counts), np.nan)
        np.fmax.at(max_gap_s, owners, within_s)
        preempted_s = self._end_s(self._begins[resumed]) - self._end_s(self._ends[resumed - 1] - 1)
        np.fmax.at(max_gap_s, owners[resumed], preempted_s)
        return max_gap_s

    def gaps(self, request_ids: Ints) -> Iterator[Gaps]:
        """The gaps of these requests, each of which has a token."""
        batches = _offsets(self.counts[request_ids])[:-1] // _BATCH_GAPS
        for low, high in pairwise([*np.flatnonzero(np.diff(batches, prepend=-1)), len(request_ids)]):
            ids = request_ids[low:high]
            stints = _ranges(self._stint_offsets[ids], self._stint_counts[ids])
            begins, ends = self._begins[stints], self._ends[stints]
            # A batch shares its steps, so each is timed once.
            steps = _union(begins, ends)
            lengths_us = _microseconds(np.diff(self._end_s(steps), prepend=0))
            opens = np.zeros(len(stints), bool)  # a request's first token ends no gap
            opens[_offsets(self._stint_counts[ids])[:-1]] = True
            sizes, resumed = ends - begins - opens, np.flatnonzero(~opens)
            gaps_us = lengths_us[_ranges(np.searchsorted(steps, begins) + opens, sizes)]
            preempted_s = self._end_s(begins[resumed]) - self._end_s(ends[resumed - 1] - 1)
            gaps_us[_offsets(sizes)[resumed]] = _microseconds(preempted_s)
            yield Gaps(ids, _offsets(self.counts[ids] - 1), gaps_us)

    def _end_s(self, steps: Ints) -> Floats:
        spans = np.searchsorted(self._span_offsets, steps, side="right") - 1
        taken = steps - self._span_offsets[spans] + 1
        end_s: Floats = self._start_s[spans] + taken * (self._first_s[spans] + self._growth_s[spans] * (taken - 1) / 2)
        return end_s


def _microseconds(seconds: Floats) -> NDArray[np.uint32]:
    return np.rint(seconds * 1e6).clip(0, np.iinfo(np.uint32).max).astype(np.uint32)


def _union(begins: Ints, ends: Ints) -> Ints:
    """Each number in any of these ranges, in order."""
    order = np.argsort(begins)
    reached = np.maximum.accumulate(ends[order])
    fresh = np.maximum(begins[order], np.append(0, reached[:-1]))
    return _ranges(fresh, reached - fresh)


def _offsets(counts: Ints) -> Ints:
    return np.concatenate([[0], np.cumsum(counts)])


def _ranges(starts: Ints, counts: Ints) -> Ints:
    """The ranges of these starts and lengths, joined."""
    offsets = _offsets(counts)
    joined: Ints = np.repeat(starts - offsets[:-1], counts)
    joined += np.arange(offsets[-1])
    return joined
