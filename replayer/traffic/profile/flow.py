"""Traffic over time, asked the same questions whether it was recorded as requests or as rates."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Protocol

import numpy as np
import pandas as pd

from replayer.core.tables import UNLABELLED, Floats, Ints
from replayer.traffic.profile.mix import tally
from replayer.traffic.profile.result import Window

SIDES = ("input_tokens", "output_tokens")
_FEWEST_BLOCK_ROWS, _SEARCHED_AT_ONCE = 16, 2048


class Flow(Protocol):
    @property
    def from_s(self) -> float: ...

    @property
    def to_s(self) -> float: ...

    @property
    def step_s(self) -> float:
        """Between samples; 0 if every request is known."""

    def rates(self, edges_s: Floats, of: str = "requests") -> Floats:
        """Per second, between each two edges. NaN where it is not known."""

    def split(self, label: str, from_s: float, to_s: float) -> Floats:
        """Requests/s, for each of the label's `names`."""

    def names(self, label: str) -> list[str]: ...

    def only(self, label: str, names: list[str]) -> "Flow": ...

    def busiest(self, length_s: float, *, by_tokens: bool = False) -> Window | None: ...


def fitted(flow: Flow, length_s: float) -> float:
    """The shortest window of at least this length that holds whole samples."""
    return math.ceil(length_s / flow.step_s - 1e-9) * flow.step_s if flow.step_s else length_s


def grid(flow: Flow, step_s: float, skip_s: float = 0) -> Floats:
    """The edges of the whole windows. A last part of one would look like a lull."""
    count = max(0, int((flow.to_s - flow.from_s - skip_s) / step_s + 1e-9))
    return flow.from_s + skip_s + step_s * np.arange(count + 1, dtype=np.float64)


def running_sum(*columns: Ints | Floats) -> Floats:
    """Of the columns together, from 0."""
    sums = np.zeros(len(columns[0]) + 1)
    for column in columns:
        sums[1:] += column
    return np.cumsum(sums, out=sums)


def rows_at(at_us: Floats, sorted_us: Floats) -> Ints:
    """`searchsorted`, a stretch at a time, so that each search stays within the processor's cache."""
    rows = np.empty(len(sorted_us), np.int64)
    bounds = [*np.searchsorted(at_us, sorted_us[::_SEARCHED_AT_ONCE]).tolist(), len(at_us)]
    for i, (first, last) in enumerate(pairwise(bounds)):
        part = slice(i * _SEARCHED_AT_ONCE, (i + 1) * _SEARCHED_AT_ONCE)
        rows[part] = first + np.searchsorted(at_us[first:last], sorted_us[part])
    return rows


def heaviest(at_us: Floats, length_us: float, sums: Floats | None = None) -> tuple[int, int]:
    """The rows [first, last) of the earliest window from an arrival with the most rows, or the most of `sums`.

    It is exact, but searches only the blocks of rows that could beat the best of the blocks' first rows.
    """

    def ends(firsts: Ints) -> Ints:
        return rows_at(at_us, at_us[firsts] + length_us)

    def weight(firsts: Ints, lasts: Ints) -> Ints | Floats:
        return lasts - firsts if sums is None else sums[lasts] - sums[firsts]

    # About the noise of a window's count: with larger blocks, few could be ruled out.
    block = max(_FEWEST_BLOCK_ROWS, int(math.sqrt(len(at_us) * length_us / max(at_us[-1] - at_us[0], length_us)) / 2))
    firsts = np.arange(0, len(at_us), block)
    lasts = ends(firsts)
    hopeful = firsts[weight(firsts, np.append(lasts[1:], len(at_us))) >= weight(firsts, lasts).max()]
    firsts = (hopeful[:, None] + np.arange(block)).ravel().clip(max=len(at_us) - 1)
    lasts = ends(firsts)
    best = weight(firsts, lasts).argmax()
    return int(firsts[best]), int(lasts[best])


@dataclass(frozen=True)
class Arrivals:
    """Requests, one by one."""

    from_s: float
    to_s: float
    at_us: Floats  # whole, so that an arrival on an edge falls on the right side of it
    tokens: Mapping[str, Ints]  # for each of the SIDES
    labels: Mapping[str, "pd.Categorical[str]"]
    step_s: float = 0

    def rates(self, edges_s: Floats, of: str = "requests") -> Floats:
        rows = rows_at(self.at_us, np.rint(edges_s * 1e6))
        amounts = np.diff(rows) if of == "requests" else [self.tokens[of][a:b].sum() for a, b in pairwise(rows)]
        rates: Floats = amounts / np.diff(edges_s)
        return rates

    def split(self, label: str, from_s: float, to_s: float) -> Floats:
        first, last = np.searchsorted(self.at_us, np.rint(np.array([from_s, to_s]) * 1e6))
        values = self.labels[label]
        counts = tally(values.codes[first:last], len(values.categories))[0]
        rates: Floats = counts / (to_s - from_s)
        return rates

    def names(self, label: str) -> list[str]:
        return [UNLABELLED, *map(str, self.labels[label].categories.tolist())]

    def only(self, label: str, names: list[str]) -> "Arrivals":
        codes, wanted = self.labels[label].codes, np.flatnonzero(pd.Index(self.names(label)).isin(names)) - 1
        kept = codes == int(wanted[0]) if len(wanted) == 1 else np.isin(codes, wanted)
        return replace(self, at_us=self.at_us[np.flatnonzero(kept)], tokens={}, labels={})

    def busiest(self, length_s: float, *, by_tokens: bool = False) -> Window | None:
        if not len(self.at_us):
            return None
        weights = running_sum(*self.tokens.values()) if by_tokens else None
        first, last = heaviest(self.at_us, round(length_s * 1e6), weights)
        tokens = sum(int(each[first:last].sum()) for each in self.tokens.values()) if self.tokens else None
        rate_rps = (last - first) / length_s if length_s <= self.to_s - self.from_s else None
        return Window(float(self.at_us[first]) / 1e6, length_s, last - first, tokens, rate_rps)


@dataclass(frozen=True)
class SampledRates:
    """Mean rates over equal steps, with a column for each value of one label. A row of NaN is a gap."""

    from_s: float
    step_s: float
    frames: Mapping[str, pd.DataFrame]

    @property
    def to_s(self) -> float:
        return self.from_s + self.step_s * len(self.frames["requests"])

    @cached_property
    def totals(self) -> dict[str, Floats]:
        return {of: frame.sum(axis=1, min_count=1).to_numpy(np.float64) for of, frame in self.frames.items()}

    def rates(self, edges_s: Floats, of: str = "requests") -> Floats:
        if of not in self.totals:
            return np.full(len(edges_s) - 1, np.nan)
        values, places = self.totals[of], (edges_s - self.from_s) / self.step_s
        amount, known = (
            np.diff(np.interp(places, np.arange(len(values) + 1), running_sum(each)))
            for each in (np.nan_to_num(values), np.isfinite(values).astype(np.float64))
        )
        return np.where(known >= np.diff(places) - 1e-6, amount / np.diff(places), np.nan)

    def split(self, label: str, from_s: float, to_s: float) -> Floats:
        first = max(0, round((from_s - self.from_s) / self.step_s))
        rows = self.frames["requests"].iloc[first : max(first + 1, round((to_s - self.from_s) / self.step_s))]
        return rows.dropna(how="all").fillna(0).mean().to_numpy(np.float64)

    def names(self, label: str) -> list[str]:
        return [str(name) for name in self.frames["requests"].columns]

    def only(self, label: str, names: list[str]) -> "SampledRates":
        part = self.frames["requests"].loc[:, pd.Index(self.names(label)).isin(names)].fillna(0)
        part.loc[np.isnan(self.totals["requests"])] = np.nan
        return replace(self, frames={"requests": part})

    def busiest(self, length_s: float, *, by_tokens: bool = False) -> Window | None:
        if length_s < self.step_s:
            return None
        length_s = fitted(self, length_s)
        steps = round(length_s / self.step_s)
        sums = {of: pd.Series(each).rolling(steps).sum().to_numpy() * self.step_s for of, each in self.totals.items()}
        tokens = sums.get(SIDES[0], np.nan) + sums.get(SIDES[1], np.nan) + 0 * sums["requests"]
        weights = tokens if by_tokens else sums["requests"]
        if np.isnan(weights).all():
            return None
        last = int(np.nanargmax(weights))
        requests, start_s = float(sums["requests"][last]), self.from_s + (last + 1 - steps) * self.step_s
        known = None if np.isnan(tokens[last]) else round(float(tokens[last]))
        return Window(start_s, length_s, round(requests), known, requests / length_s)
