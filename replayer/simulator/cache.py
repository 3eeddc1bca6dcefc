"""vLLM's prefix cache, kept by runs of blocks and not by single ones.

A block that no request holds is free, but can still be hit until it is handed out again, oldest first. The engine
only counts its free blocks, so the evictions are caught up with whenever the cache is used.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

# The runs of blocks that open a prompt: each one's key, and the number of blocks up to its end.
Path = Sequence[tuple[Hashable, int]]


@dataclass(slots=True, eq=False)
class _Freed:
    """Blocks that were let go together."""

    key: Hashable | None  # of their run; None if nobody can hit them
    blocks: int


@dataclass(slots=True)
class _BlockRun:
    cached: int = 0  # its leading blocks that are stored
    held: int = 0  # of those, the ones in use
    holders: dict[int, int] = field(default_factory=dict)  # by how many blocks they hold
    freed: list[_Freed] = field(default_factory=list)  # the rest, from the run's end back


class PrefixCache:
    def __init__(self) -> None:
        self.runs: dict[Hashable, _BlockRun] = {}
        self._free: OrderedDict[_Freed, None] = OrderedDict()  # oldest first
        self._free_blocks = 0

    def settle(self, free_blocks: int) -> None:
        """Bring the queue of free blocks to the engine's count: drop the oldest, or add nameless ones."""
        if free_blocks > self._free_blocks:
            self._push(None, free_blocks - self._free_blocks)
        while self._free_blocks > free_blocks:
            oldest = next(iter(self._free))
            taken = self._take(oldest, self._free_blocks - free_blocks)
            if oldest.key is not None:
                run = self.runs[oldest.key]
                run.cached -= taken
                if not run.cached:
                    del self.runs[oldest.key]

    def match(self, path: Path, blocks: int) -> tuple[int, int]:
        """How many of the path's first `blocks` are cached, and how many of those are free now."""
        hit = free = 0
        for key, wanted in _within(path, blocks):
            if (run := self.runs.get(key)) is None:
                break
            found = wanted if wanted < run.cached else run.cached
            hit += found
            if found > run.held:
                free += found - run.held
            if found < wanted:
                break
        return hit, free

    def move(self, path: Path, before: int, after: int) -> int:
        """A request that held the path's first `before` blocks holds `after`. Gives the change in blocks in use."""
        old, new, same = _within(path, before), _within(path, after), 0
        while same < len(old) and same < len(new) and old[same] == new[same]:
            same += 1
        change, runs = 0, self.runs
        for key, blocks in new[same:]:
            run = runs.get(key) or runs.setdefault(key, _BlockRun())
            run.holders[blocks] = run.holders.get(blocks, 0) + 1
            if blocks > run.held:
                revived = (blocks if blocks < run.cached else run.cached) - run.held
                while revived > 0:
                    revived -= self._take(run.freed[-1], revived)
                change, run.held = change + blocks - run.held, blocks
                if blocks > run.cached:
                    run.cached = blocks
        # From the end, so that a prompt's start is evicted last.
        for key, blocks in reversed(old[same:]):
            run = runs[key]
            if others := run.holders.pop(blocks) - 1:
                run.holders[blocks] = others
            elif blocks == run.held:
                held = max(run.holders) if run.holders else 0
                run.freed.append(self._push(key, blocks - held))
                change, run.held = change + held - blocks, held
        return change

    def _push(self, key: Hashable | None, blocks: int) -> _Freed:
        self._free[freed := _Freed(key, blocks)] = None
        self._free_blocks += blocks
        return freed

    def _take(self, freed: _Freed, most: int) -> int:
        taken = min(freed.blocks, most)
        freed.blocks -= taken
        self._free_blocks -= taken
        if not freed.blocks:
            del self._free[freed]
            if freed.key is not None:
                self.runs[freed.key].freed.remove(freed)
        return taken


def _within(path: Path, blocks: int) -> list[tuple[Hashable, int]]:
    """Each run among the path's first `blocks`, with how many of them it has."""
    found, start = [], 0
    for key, end in path:
        if end >= blocks:
            if blocks > start:
                found.append((key, blocks - start))
            break
        if end > start:
            found.append((key, end - start))
            start = end
    return found
