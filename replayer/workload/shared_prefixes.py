"""What users' own prompts share, and how a prompt is made new to a prefix cache without losing that.

A prompt that is sent again gets a few new words after its common opening. The words are the same throughout one copy
of the file, so a copy shares with itself all that the file does, and with other copies only the common openings.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from replayer.core.prefixes import Prefixes
from replayer.core.tables import Ints
from replayer.workload.messages import BREAK, estimated_tokens, plain_text

# An opening that this many prompts have is a hit 19 times in 20, so in production it is as good as always cached.
_MANY = 20
_BLOCK_BYTES = 64  # about the least that a server caches
_STEP_BYTES = 16  # a finer tree would have a node for nearly every prompt
_BATCH_ROWS = 1024


def find_sharing(prompts: Sequence[bytes], *heads: Ints) -> tuple[Ints, Prefixes, Ints]:
    """The bytes of each packed prompt's common opening, the tree of all that is shared, and each prompt's node.

    `heads` say where each one's system prompt ends, and where its tools do.
    """
    order = np.array(sorted(range(len(prompts)), key=prompts.__getitem__))
    ordered = [prompts[i] for i in order.data]
    shared = _shared_with_last(ordered)
    openings = np.max([_widely_shared(ordered, shared), *(_usual(shared, ends[order]) for ends in heads)], axis=0)
    tree, nodes = _tree(ordered, shared, openings)
    back = np.argsort(order)
    return openings[back], tree, nodes[back]


def _shared_with_last(prompts: Sequence[bytes]) -> Ints:
    """The bytes at the start of each that the one before it has too."""
    sizes, shared = np.fromiter(map(len, prompts), np.int64), np.zeros(len(prompts), np.int64)
    most = np.minimum(sizes, np.roll(sizes, 1))
    for first in range(1, len(prompts), _BATCH_ROWS):
        rows, start = np.arange(first, min(first + _BATCH_ROWS, len(prompts))), 0
        while len(rows):
            width = min(2 * start + 512, 2**24 // len(rows))
            needed = np.union1d(rows - 1, rows)
            parts = [prompts[i][start : start + width] for i in needed.tolist()]
            codes = np.array(parts, f"S{width}").view(np.uint8).reshape(-1, width)
            differs = (codes[1:] != codes[:-1])[np.searchsorted(needed, rows) - 1]
            parted = differs.any(axis=1)
            shared[rows] = start + np.where(parted, differs.argmax(axis=1), width)
            start += width
            rows = rows[~parted & (most[rows] > start)]
    return np.minimum(shared, most)


def _widely_shared(ordered: Sequence[bytes], shared: Ints) -> Ints:
    """The opening that each has in common with many prompts, or with most."""
    if not (others := min(_MANY - 1, len(ordered) // 2)):
        return np.zeros(len(ordered), np.int64)
    # In sorted order, what a run of prompts shares is the least that two neighbours in it do.
    runs = pd.Series(shared).rolling(others).min().fillna(0)
    sizes = runs[::-1].rolling(others + 1, min_periods=1).max()[::-1].to_numpy(np.int64)
    # Neighbours that have the same opening have the same break in it.
    firsts = np.flatnonzero((np.diff(sizes, prepend=-1) != 0) | (shared <= sizes))
    breaks = [_at_a_break(ordered[i], size) for i, size in zip(firsts.tolist(), sizes[firsts].tolist(), strict=True)]
    return np.repeat(breaks, np.diff(firsts, append=len(ordered)))


def _at_a_break(prompt: bytes, size: int) -> int:
    """Back to the start of a message that has barely begun, or else of the word."""
    if size - (start := prompt.rfind(BREAK, 0, size) + 1) < _BLOCK_BYTES:
        return start
    near = size - _BLOCK_BYTES // 2
    return (size < len(prompt) and max(prompt.rfind(b" ", near, size), prompt.rfind(b"\n", near, size)) + 1) or size


def _usual(shared: Ints, ends: Ints) -> Ints:
    """These openings, unless they are one request's own, as a system prompt with retrieved documents is."""
    if not len(rows := np.flatnonzero(ends)):
        return ends
    # Those with the same opening are neighbours, so each run of them is one kind.
    is_new = (np.diff(ends, prepend=-1) != 0) | (shared < ends)
    kinds, usual = np.cumsum(is_new)[rows], ends < _BLOCK_BYTES
    usual[rows] |= np.bincount(kinds)[kinds] >= min(len(rows), max(2, len(rows) / _MANY))
    return np.where(usual, ends, 0)


def _tree(ordered: Sequence[bytes], shared: Ints, openings: Ints) -> tuple[Prefixes, Ints]:
    """A node ends wherever prompts part ways, and where a common opening does."""
    parents, ends, tokens, is_common = list[int](), list[int](), list[int](), list[bool]()
    stack = list[int]()

    def add_node(prompt: bytes, size: int) -> int:
        parents.append(-1)
        ends.append(size)
        tokens.append(estimated_tokens(plain_text(prompt[:size])))
        is_common.append(False)
        return len(ends) - 1

    sizes = np.stack([np.roll(shared, -1), openings])
    sizes = np.where(sizes < _BLOCK_BYTES, 0, sizes - sizes % _STEP_BYTES)
    # Most prompts only go where the last one left off.
    rows = np.flatnonzero(np.diff(sizes, prepend=-1).any(axis=0) | (sizes[1] > sizes[0]))
    nodes = np.full((2, len(rows)), -1)  # of each of those, and of the prompts that follow it
    # The stack holds the nodes on the way to this prompt. Each learns its parent when it leaves.
    for number, (row, with_next, opening) in enumerate(zip(rows.tolist(), *sizes[:, rows].tolist(), strict=True)):
        for size in with_next, opening:
            place = len(stack)
            while place and ends[stack[place - 1]] > size:
                place -= 1
            if size > (ends[stack[place - 1]] if place else 0):
                stack.insert(place, add_node(ordered[row], size))
        if stack:
            nodes[0, number] = stack[-1]
        for node in stack if opening else ():
            if ends[node] > opening:
                break
            is_common[node] = True
        while stack and ends[stack[-1]] > with_next:
            node = stack.pop()
            parents[node] = stack[-1] if stack else -1
        if stack:
            nodes[1, number] = stack[-1]
    deepest = np.repeat(nodes[1], np.diff(rows, append=len(ordered)))
    deepest[rows] = nodes[0]
    return Prefixes(np.array(parents, np.int64), np.array(tokens, np.int64), np.array(is_common, bool)), deepest
