"""The columns that tie requests together: block ids, and the links between a conversation's turns."""

import json
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from replayer.core.prefixes import Prefixes, from_blocks
from replayer.core.tables import Ints
from replayer.traces.cells import Column, shown

BLOCKS_TYPE = pa.list_(pa.uint64())
_BLOCK_SIZES = (512, 16, 64, 32, 128, 256, 1024, 2048, 8, 4, 2, 1)  # the usual ones first, for a tie
NOT_IDS = "is not a list of whole numbers of up to 64 bits."


def as_ids(values: Iterable[object]) -> list[int]:
    """Signed hashes are taken as their unsigned twins. Raises ValueError."""
    ids = [int(str(value).removesuffix(".0")) for value in values]
    if any(not -(2**63) <= each < 2**64 for each in ids):
        raise ValueError
    return [each % 2**64 for each in ids]


class Blocks(NamedTuple):
    name: str  # of the column
    ids: NDArray[np.uint64]  # of every row, end to end
    counts: Ints
    size: int


def read_blocks(column: Column, input_tokens: Ints) -> tuple[Blocks | None, list[str]]:
    """Publishers differ in block size, so it is found from the counts."""
    lists = _lists(column).combine_chunks()
    sizes = np.asarray(lists.value_lengths().fill_null(0), np.int64)
    tokens, blocks = input_tokens[sizes > 0], sizes[sizes > 0]
    fits = {
        size: ((blocks == tokens // size) | (blocks == -(-tokens // size))).sum() / max(len(blocks), 1)
        for size in _BLOCK_SIZES
    }
    size = max(fits, key=fits.__getitem__)
    if fits[size] < 0.9:
        return None, [
            f"Column {shown(column.name)} is ignored: no block size fits its numbers of ids to the prompt lengths."
        ]
    return Blocks(column.name, np.asarray(lists.flatten().fill_null(0), np.uint64), sizes, size), []


def prefix_tree(files: list[Blocks | int], scopes: Ints) -> tuple[Prefixes | None, Ints, str]:
    """The tree, each row's node and a note. A file with no ids is given as its count of rows."""
    given = [each for each in files if isinstance(each, Blocks)]
    counts = np.concatenate([each.counts if isinstance(each, Blocks) else np.zeros(each, np.int64) for each in files])
    sizes = [
        np.full(len(each.counts), each.size) if isinstance(each, Blocks) else np.ones(each, np.int64) for each in files
    ]
    ids = np.concatenate([each.ids for each in given])
    tree, nodes = from_blocks(ids, np.append(0, np.cumsum(counts)), np.concatenate(sizes), scopes)
    name, size = shown(given[0].name), " and ".join(dict.fromkeys(str(each.size) for each in given))
    if not len(tree):
        return None, nodes, f"According to column {name}, no two prompts share a block."
    return tree, nodes, f"Prompts share the prefixes that column {name} gives, in blocks of {size} tokens."


def _lists(column: Column) -> pa.ChunkedArray:
    if column.cells.type == BLOCKS_TYPE:
        return column.cells
    lists, good = [], np.ones(len(column.cells), bool)
    for row, cell in enumerate(column.cells.to_pylist()):
        try:
            if isinstance(cell, str):
                cell = json.loads(cell) if "," in cell else cell.strip("[] ").split()
            lists.append(as_ids(cell or ()))
        except (ValueError, TypeError, RecursionError):
            good[row] = False
    column.require(good, NOT_IDS)
    return pa.chunked_array([pa.array(lists, BLOCKS_TYPE)])


def linked_sessions(ids: "pd.Categorical[str]", parents: "pd.Categorical[str]") -> "pd.Categorical[str]":
    """Each row's first ancestor among the rows, by id."""
    above = np.arange(len(ids.categories) + 1)  # the last stands for a missing id
    found = np.append(ids.categories.get_indexer(parents.categories), -1)[parents.codes]
    above[ids.codes[found >= 0]] = found[found >= 0]
    for _ in range(20):  # each round doubles the reach
        above = above[above]
    return pd.Categorical.from_codes(np.where(ids.codes < 0, -1, above[ids.codes]), ids.categories)
