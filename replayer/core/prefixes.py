"""Which prompts begin alike: a tree whose every node is a stretch of text that continues its parent's."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

_Ints = NDArray[np.int64]

ENDLESS = 2**31 - 1  # the end of a prefix that the user stated, of which each request takes what it needs


@dataclass(frozen=True)
class Prefixes:
    parent: _Ints  # -1 at a root
    end: _Ints  # in tokens from the start of the prompt
    common: NDArray[np.bool_] | None = None  # the nodes that all copies share, as they do a system prompt

    def __len__(self) -> int:
        return len(self.parent)

    @cached_property
    def is_common(self) -> NDArray[np.bool_]:
        return np.zeros(len(self), bool) if self.common is None else self.common

    def path(self, node: int, tokens: int, copy: int = 0) -> list[tuple[int, int]]:
        """The first `tokens` of the text that leads to `node`, as (key, end) pairs. Each copy has its own keys."""
        steps = []
        parents, ends, common = self.parent.data, self.end.data, self.is_common.data
        while node >= 0:
            parent = parents[node]
            if parent < 0 or ends[parent] < tokens:
                steps.append((node if common[node] else copy * len(parents) + node, min(ends[node], tokens)))
            node = parent
        return steps[::-1]

    def chained(self) -> "tuple[Prefixes, _Ints]":
        """The same sharing in fewer nodes, and each node's number there: an only child is one with its parent.

        An agent adds a node with each step, and a simulated cache would otherwise visit them all at every step.
        """
        inner, heads = np.flatnonzero(self.parent >= 0), np.arange(len(self))
        parents = self.parent[inner]
        only = (np.bincount(parents)[parents] == 1) & (self.is_common[inner] == self.is_common[parents])
        heads[inner[only]] = parents[only]
        while ((higher := heads[heads]) != heads).any():
            heads = higher
        ends = self.end.copy()
        np.maximum.at(ends, heads, self.end)
        return Prefixes(np.where(self.parent < 0, -1, heads[self.parent]), ends, self.common), heads

    def hits(self, nodes: _Ints, tokens: _Ints, copies: _Ints) -> _Ints:
        """For requests in order, the leading tokens that an earlier one also had: what an unlimited cache would hit."""
        rows = np.flatnonzero(nodes >= 0)
        visits, at = [np.empty((2, 0), np.int64)], nodes[rows]
        while len(rows):
            visits.append(np.stack([rows, at]))
            at = self.parent[at]
            rows, at = rows[at >= 0], at[at >= 0]
        rows, at = (joined := np.concatenate(visits, axis=1))[:, np.argsort(joined[0], kind="stable")]
        starts = np.where(self.parent[at] < 0, 0, self.end[self.parent[at]])
        used = pd.Series((np.minimum(tokens[rows], self.end[at]) - starts).clip(min=0))
        keys = np.where(self.is_common[at], 0, copies[rows]) * len(self) + at
        before = used.groupby(keys).cummax().groupby(keys).shift(fill_value=0)
        return np.bincount(rows, np.minimum(used, before), len(nodes)).astype(np.int64)


def joined(trees: Sequence[Prefixes]) -> tuple[Prefixes, list[int]]:
    """One tree that holds these side by side, and what to add to the node numbers of each."""
    firsts = np.cumsum([0, *map(len, trees)]).tolist()
    parents = [np.where(tree.parent < 0, -1, tree.parent + first) for tree, first in zip(trees, firsts, strict=False)]
    ends, common = np.concatenate([tree.end for tree in trees]), np.concatenate([tree.is_common for tree in trees])
    return Prefixes(np.concatenate(parents), ends, common), firsts[:-1]


def from_blocks(ids: NDArray[np.uint64], offsets: _Ints, block_tokens: _Ints, scopes: _Ints) -> tuple[Prefixes, _Ints]:
    """The tree of a trace's block ids, and each request's deepest node (-1 if it shares nothing).

    Request i has `ids[offsets[i]:offsets[i + 1]]`, and shares only within its scope. Whole prefixes are matched, which
    is right whether an id stands for its block alone or for all before it too.
    """
    sizes = np.diff(offsets)
    rows = np.repeat(np.arange(len(sizes)), sizes)
    places = np.arange(len(ids)) - offsets[rows]
    sums = np.cumsum(_mixed(_mixed(ids) + places.astype(np.uint64)))
    hashes = sums - np.append(np.uint64(0), sums)[offsets[rows]] + _mixed(scopes.astype(np.uint64))[rows]
    codes = pd.factorize(hashes)[0]
    sharers = np.bincount(codes)[codes]
    # A node ends wherever some of the requests that came this far go another way.
    last = places == sizes[rows] - 1
    cuts = np.flatnonzero((sharers > 1) & (last | (sharers > np.roll(sharers, -1))))
    nodes, owners = pd.factorize(codes[cuts])[0], rows[cuts]
    parent, end = np.empty((2, nodes.max(initial=-1) + 1), np.int64)
    parent[nodes] = np.where(np.diff(owners, prepend=-1) == 0, np.roll(nodes, 1), -1)
    end[nodes] = (places[cuts] + 1) * block_tokens[owners]
    deepest, ends_row = np.full(len(sizes), -1), np.diff(owners, append=-1) != 0
    deepest[owners[ends_row]] = nodes[ends_row]
    return Prefixes(parent, end), deepest


def _mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    hashes: NDArray[np.uint64] = pd.util.hash_array(values)
    return hashes
