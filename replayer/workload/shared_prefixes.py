"""What users' own prompts share, and how a prompt is made new to a prefix cache without losing that.

A prompt that is sent again gets a few new words after its common opening. The words are the same throughout one copy
of the file, so a copy shares with itself all that the file does, and with other copies only the common openings.
"""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise, takewhile

import numpy as np
import pandas as pd

from replayer.core.prefixes import Prefixes
from replayer.core.tables import Ints
from replayer.workload.messages import Prompt, estimated_tokens, pieces, plain_text

# An opening that this many prompts have is a hit 19 times in 20, so in production it is as good as always cached.
_MANY = 20
_BLOCK_CHARS = 64  # about the least that a server caches


def find_sharing(prompts: Sequence[Prompt]) -> tuple[Ints, Prefixes, Ints]:
    """The characters of each prompt's common opening, the tree of all that is shared, and each prompt's node."""
    texts = [plain_text(prompt) for prompt in prompts]
    openings = np.maximum(_widely_shared(texts, prompts), _system_prompts(prompts))
    common = {text[:chars] for text, chars in zip(texts, openings.tolist(), strict=True) if chars >= _BLOCK_CHARS}
    return openings, *_tree(texts, openings.tolist(), common)


def _common_chars(one: str, other: str) -> int:
    return bisect_left(range(min(len(one), len(other))), True, key=lambda last: not one.startswith(other[: last + 1]))


def _widely_shared(texts: Sequence[str], prompts: Sequence[Prompt]) -> Ints:
    """The opening that each has in common with many prompts, or with most."""
    chars, others = np.zeros(len(texts), np.int64), min(_MANY - 1, len(texts) // 2)
    if not others:
        return chars
    order = sorted(range(len(texts)), key=texts.__getitem__)
    neighbours = pd.Series([0, *(_common_chars(texts[a], texts[b]) for a, b in pairwise(order))])
    # In sorted order, what a run of texts shares is the least that two neighbours in it do.
    runs = neighbours.rolling(others).min().fillna(0)
    chars[order] = runs[::-1].rolling(others + 1, min_periods=1).max()[::-1]
    return np.array([_at_a_break(*each) for each in zip(prompts, texts, chars.tolist(), strict=True)])


def _at_a_break(prompt: Prompt, text: str, chars: int) -> int:
    """Back to the start of a message that has barely begun, or else of the word."""
    starts = np.cumsum([0, *(len(piece.text) + 1 for piece in pieces(prompt))])
    if chars - (start := int(starts[starts <= chars][-1])) < _BLOCK_CHARS:
        return start
    word = re.search(r"(?<=\s)\S*\Z", text[chars - _BLOCK_CHARS // 2 : chars])
    return chars - len(word[0]) if word and chars < len(text) else chars


def _system_prompts(prompts: Sequence[Prompt]) -> Ints:
    """The system messages of each, unless they are one request's own, as with retrieved documents."""
    systems = [
        "".join(f"{piece.text}\n" for piece in takewhile(lambda piece: piece.is_system, pieces(prompt)))
        for prompt in prompts
    ]
    counts = Counter(filter(None, systems))
    fewest = min(counts.total(), max(2, counts.total() / _MANY))
    return np.array([len(each) if counts[each] >= fewest or len(each) < _BLOCK_CHARS else 0 for each in systems])


def _tree(texts: Sequence[str], openings: Sequence[int], common: set[str]) -> tuple[Prefixes, Ints]:
    """A node ends wherever texts part ways. Each common opening is entered twice, so that one ends there too."""
    entries = sorted([*zip(texts, range(len(texts)), strict=True), *((text, -1) for text in [*common, *common])])
    shared = [0, *(_common_chars(one[0], other[0]) for one, other in pairwise(entries)), 0]
    shared = [chars if chars >= _BLOCK_CHARS else 0 for chars in shared]
    parents, ends, tokens = list[int](), list[int](), list[int]()
    nodes, stack = np.full(len(texts), -1), list[int]()
    for place, (text, row) in enumerate(entries):
        deepest, closed, chars = stack[-1] if stack else -1, None, shared[place + 1]
        while stack and ends[stack[-1]] > chars:
            closed = stack.pop()
        if chars > (ends[stack[-1]] if stack else 0):
            parents.append(stack[-1] if stack else -1)
            ends.append(chars)
            tokens.append(estimated_tokens(text[:chars]))
            stack.append(len(ends) - 1)
            if closed is None:
                deepest = stack[-1]
            else:
                parents[closed] = stack[-1]
        if row >= 0:
            nodes[row] = deepest
    is_common = np.zeros(len(ends), bool)
    for node, opening in set(zip(nodes.tolist(), openings, strict=True)):
        while node >= 0:
            is_common[node] |= ends[node] <= opening
            node = parents[node]
    return Prefixes(np.array(parents, np.int64), np.array(tokens, np.int64), is_common), nodes
