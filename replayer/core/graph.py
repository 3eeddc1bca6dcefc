"""Which requests wait for which.

A session is one agent's or one user's turns. A task is a graph of calls, in one session or several. A request with a
`think_s` waits for the turn before it in its session, and for the calls of its task that its `after` names. All of this
is read from the rows themselves, so any part of a table is a graph too. Parents always come before their children.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

_Ints = NDArray[np.int64]


class Edges(NamedTuple):
    """Positions of rows."""

    parents: _Ints
    children: _Ints


def _numbers(rows: pd.DataFrame, name: str) -> _Ints:
    return rows[name].to_numpy(np.int64) if name in rows else np.full(len(rows), -1)


def groups(rows: pd.DataFrame) -> _Ints:
    """A number for each task, and for each session outside one; -1 for a lone request. Half of it is their own."""
    tasks, sessions = _numbers(rows, "task"), _numbers(rows, "session")
    return np.where(tasks >= 0, 2 * tasks + 1, np.maximum(2 * sessions, -1))


def openers(rows: pd.DataFrame) -> _Ints:
    """For each request, the first of its task or session, or itself."""
    numbers, found = groups(rows), np.arange(len(rows))
    within = np.flatnonzero(numbers >= 0)
    _, firsts, which = np.unique(numbers[within], return_index=True, return_inverse=True)
    found[within] = within[firsts][which]
    return found


def earlier_turns(rows: pd.DataFrame) -> _Ints:
    """For each request, the one before it in its session, or -1."""
    sessions, earlier = _numbers(rows, "session"), np.full(len(rows), -1)
    turns = np.flatnonzero(sessions >= 0)
    turns = turns[np.argsort(sessions[turns], kind="stable")]
    follows = np.flatnonzero(np.diff(sessions[turns]) == 0)
    earlier[turns[follows + 1]] = turns[follows]
    return earlier


def _named(rows: pd.DataFrame) -> Edges:
    """Those that `after` names, in its order, as far as their parents are among the rows."""
    if "after" not in rows or not len(rows):
        return Edges(*np.empty((2, 0), np.int64))
    codes, texts = pd.factorize(rows["after"])
    lists = [[int(call) for call in text.split()] for text in texts]
    sizes, flat = np.array([len(each) for each in lists]), np.array([call for each in lists for call in each], np.int64)
    counts = sizes[codes]
    children = np.repeat(np.arange(len(rows)), counts)
    places = (np.cumsum(sizes) - sizes)[codes] - (np.cumsum(counts) - counts)
    named, calls = flat[places[children] + np.arange(len(children))], _numbers(rows, "call")
    tasks = pd.factorize(_numbers(rows, "task"))[0] * (max(calls.max(), flat.max(initial=0)) + 1)
    order = np.argsort(keys := tasks + calls, kind="stable")
    parents = order[np.searchsorted(keys[order], tasks[children] + named).clip(max=len(rows) - 1)]
    found = (keys[parents] == tasks[children] + named) & (parents < children)
    return Edges(parents[found], children[found])


def edges(rows: pd.DataFrame) -> Edges:
    """Each wait of one request for another, once, in order of the parents."""
    if "think_s" not in rows:
        return Edges(*np.empty((2, 0), np.int64))
    earlier, named = earlier_turns(rows), _named(rows)
    turns = np.flatnonzero(earlier >= 0)
    parents, children = np.append(earlier[turns], named.parents), np.append(turns, named.children)
    waits = rows["think_s"].notna().to_numpy()[children]
    return Edges(*np.divmod(np.unique(parents[waits] * len(rows) + children[waits]), max(len(rows), 1)))


def history_sources(rows: pd.DataFrame) -> _Ints:
    """The request whose prompt and answer open each prompt, or -1: the turn before, or else the call it forks from."""
    if "history" not in rows:
        return np.full(len(rows), -1)
    sources, named = earlier_turns(rows), _named(rows)
    inputs, outputs = _numbers(rows, "input_tokens"), _numbers(rows, "output_tokens")
    # A turn whose session was cut short names the calls that it joins, which are no part of its prompt.
    forks = (sources[named.children] < 0) & ((inputs + outputs)[named.parents] <= inputs[named.children])
    sources[named.children[forks][::-1]] = named.parents[forks][::-1]
    return np.where(rows["history"].to_numpy(bool), sources, -1)
