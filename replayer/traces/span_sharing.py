"""What the prompts of spans share: by their cached tokens, or their messages, or else by assumption."""

from itertools import accumulate
from typing import Any

import numpy as np

from replayer.core.prefixes import Prefixes
from replayer.core.tables import Ints
from replayer.traces.spans import Span
from replayer.traces.task_graph import Call

_OUTSIDE = -1  # in place of a row: text that was cached before a task began, such as a system prompt


def add_sharing(
    values: dict[str, Any], tasks: list[list[Call]], spans: list[Span]
) -> tuple[Prefixes | None, list[str]]:
    """Gives `values` its `carries_history` and, if there is a tree, its `prefix`."""
    inputs, outputs, of_row = values["input_tokens"], values["output_tokens"], {span.row: span for span in spans}
    carries = values.setdefault("carries_history", np.zeros(len(inputs), bool))
    sources, grown, assumed = dict[int, int](), 0, 0
    for calls in tasks:
        own = [of_row[call.row] for call in calls]
        if any((span.cached_tokens or 0) > inputs[span.row] for span in own):
            grown += 1
            inputs[[span.row for span in own]] += [(s.cached_tokens or 0) + s.cache_written_tokens for s in own]
        recorded, latest = any(span.cached_tokens is not None or span.messages for span in own), dict[str, int]()
        for call in calls:
            previous, latest[call.session] = latest.get(call.session), call.row
            if recorded:
                parent = calls[call.parents[0]].row if call.parents else _OUTSIDE
                sources[call.row] = parent if previous is None else previous
            elif previous is not None and inputs[call.row] > inputs[previous] + outputs[previous]:
                carries[call.row], assumed = True, assumed + 1
    notes = []
    if grown:
        notes.append(f"In {grown:,} tasks the input counts leave out the cached tokens, so those were added.")
    if assumed:
        notes.append(
            f"It is assumed that {assumed:,} calls open with their session's last prompt and answer, since they are "
            "long enough and their spans have neither cached tokens nor messages."
        )
    if not sources:
        return None, notes
    in_time = sorted(sources, key=values["arrival_s"].__getitem__)
    prefixes, values["prefix"] = _tree(_shares([of_row[row] for row in in_time], sources, inputs), inputs)
    notes.append("Prompts share the prefixes that the spans' cached tokens give, or else their messages.")
    return prefixes if len(prefixes) else None, notes


def _shares(spans: list[Span], sources: dict[int, int], inputs: Ints) -> dict[int, tuple[int, int]]:
    """For each row in order of time, the earlier row whose prompt it opens with, and for how many tokens."""
    # For a run of opening messages: its number, the first row that had it, and its tokens there.
    runs: dict[tuple[int, bytes], tuple[int, int, int]] = {}
    shares = {}
    for span in spans:
        run, source, tokens, known, size = -1, sources[span.row], 0, 0, int(inputs[span.row])
        while known < len(span.messages) and (found := runs.get((run, span.messages[known][0]))):
            (run, source, tokens), known = found, known + 1
        tokens, new = min(tokens, size), span.messages[known:]
        ends = list(accumulate(chars for _, chars in new))
        for (digest, _), chars in zip(new, ends, strict=True):
            runs[run, digest] = len(runs), span.row, tokens + (size - tokens) * chars // ends[-1]
            run = len(runs) - 1
        if span.cached_tokens is not None:
            tokens = span.cached_tokens
        shares[span.row] = source, min(tokens, size, size if source == _OUTSIDE else int(inputs[source]))
    return shares


def _tree(shares: dict[int, tuple[int, int]], inputs: Ints) -> tuple[Prefixes, Ints]:
    """Each row's own text starts where its sharing ends, and is cut into nodes wherever another row leaves it."""
    cuts: dict[int, set[int]] = {_OUTSIDE: set()} | {row: set() for row in shares}
    leaves: dict[int, tuple[int, int]] = {}
    for row, (source, tokens) in shares.items():
        while source in leaves and leaves[source][1] >= tokens > 0:
            source = leaves[source][0]
        if tokens:
            leaves[row] = source, tokens
            cuts[source].add(tokens)
    nodes: dict[tuple[int, int], int] = {}
    parents, deepest = list[int](), np.full(len(inputs), -1)
    for row, ends in cuts.items():
        node = nodes[leaves[row]] if row in leaves else -1
        for end in sorted(ends):
            parents.append(node)
            node = nodes[row, end] = len(nodes)
        if row != _OUTSIDE:
            deepest[row] = node
    owners, tokens_at = np.array(list(nodes), np.int64).reshape(-1, 2).T
    return Prefixes(np.array(parents, np.int64), tokens_at.copy(), owners == _OUTSIDE), deepest
