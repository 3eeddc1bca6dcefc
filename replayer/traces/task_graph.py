"""What every reader of task graphs shares: checking a graph, numbering its calls, and the columns that hold it."""

from collections.abc import Callable, Iterable, Sequence
from heapq import heappop, heappush
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from replayer.core.errors import InputError
from replayer.core.tables import Flags
from replayer.traces.cells import shown

_NAMED = 10
_SPARE_EDGES, _EDGES_A_CALL = 1_000_000, 10


class GraphError(InputError):
    """A fault of one task. Its message is a clause, for the caller to say where it is."""


class Call(NamedTuple):
    """In a task's list, which has parents before their children."""

    row: int
    session: str  # its name within the task
    parents: Sequence[int]  # places in that list. A fork's source is the first
    think_s: float


class Task(NamedTuple):
    name: str
    rows: list[int]
    calls: Callable[[], list[Call]]  # may raise GraphError, and may leave rows out
    noun: str = "task"


def places_of(ids: Sequence[str], noun: str) -> dict[str, int]:
    places: dict[str, int] = {}
    for place, name in enumerate(ids):
        if places.setdefault(name, place) != place:
            raise GraphError(f"two {noun}s have the id {shown(name)}")
    return places


def find(places: dict[str, int], name: str, named_by: str) -> int:
    if name not in places:
        raise GraphError(f"{named_by} {shown(name)}, which is missing")
    return places[name]


def in_order(parents: Sequence[Sequence[int]], ids: Sequence[str], noun: str) -> list[int]:
    """Places, with parents before their children and otherwise as they stand."""
    children: list[list[int]] = [[] for _ in parents]
    for child, own in enumerate(parents):
        for parent in own:
            children[parent].append(child)
    left, order = list(map(len, parents)), []
    ready = [place for place, count in enumerate(left) if not count]
    while ready:
        order.append(place := heappop(ready))
        for child in children[place]:
            left[child] -= 1
            if not left[child]:
                heappush(ready, child)
    if len(order) == len(parents):
        return order
    # Whatever is left has a parent that is left, so following those comes round to a cycle.
    seen: dict[int, int] = {}
    place = next(place for place, count in enumerate(left) if count)
    while place not in seen:
        seen[place] = len(seen)
        place = next(parent for parent in parents[place] if left[parent])
    names = [shown(ids[each]) for each in list(seen)[seen[place] :]]
    listed = " -> ".join([*names[:_NAMED], *["..."] * (len(names) > _NAMED), names[0]])
    raise GraphError(f"the {noun}s {listed} form a cycle")


def check_edges(edges: int, calls: int) -> None:
    """Where many calls all wait for many others, the edges grow as the square of the calls."""
    if edges > (most := _SPARE_EDGES + _EDGES_A_CALL * calls):
        raise GraphError(f"its calls wait for one another in over {most:,} pairs, which is the limit")


def after_texts(calls: Sequence[Call]) -> list[str]:
    """Each call's `after`, which leaves out its session's previous turn."""
    texts, latest = [], dict[str, int]()
    for place, call in enumerate(calls):
        previous, latest[call.session] = latest.get(call.session), place
        texts.append(" ".join(str(parent) for parent in dict.fromkeys(call.parents) if parent != previous))
    return texts


def add_columns(values: dict[str, Any], tasks: Iterable[Task], source: str, *, skip: bool) -> tuple[Flags, list[str]]:
    """Gives `values` the columns of these tasks. Returns the rows to keep, and notes."""
    size = len(values["arrival_s"])
    kept, numbers, codes = np.ones(size, bool), np.zeros(size, np.int64), np.full(size, -1)
    after, think_s = np.full(size, "", object), np.array(values.get("think_s", np.full(size, np.nan)))
    sessions = np.array(values["session"], object) if "session" in values else np.full(size, None)
    names, faults = dict[str, None](), list[str]()
    for task in tasks:
        kept[task.rows] = False
        try:
            calls = task.calls()
        except GraphError as error:
            faults.append(f"In {task.noun} {shown(task.name)} of {source}, {error}.")
            if not skip:
                raise InputError(
                    f"{faults[0]} To leave out such tasks, add --skip-bad-rows. To read every call as a request by "
                    "itself, add --column task=-."
                ) from None
            continue
        name, rows = task.name, [call.row for call in calls]
        while name in names:
            name = f"{name}#{len(names)}"
        kept[rows], numbers[rows], codes[rows], names[name] = True, range(len(rows)), len(names), None
        after[rows], think_s[rows] = after_texts(calls), [call.think_s for call in calls]
        sessions[rows] = [f"{name}/{call.session}" if call.session else name for call in calls]
    if len(faults) > len(names):
        raise InputError(f"{faults[0]} Most tasks are bad ({len(faults):,}), which is too many to skip.")
    values |= {
        "session": pd.Categorical(sessions),
        "think_s": think_s,
        "task": pd.Categorical.from_codes(codes, pd.Index(list(names), dtype=str)),
        "call": numbers,
        "after": pd.Categorical(after),
    }
    notes = [f"{fault} That task is left out." for fault in faults[:_NAMED]]
    return kept, notes + [f"{len(faults) - _NAMED:,} more bad tasks are left out."] * (len(faults) > _NAMED)


def rows_by_label(labels: Iterable[str | None]) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = {}
    for row, label in enumerate(labels):
        if label is not None:
            groups.setdefault(label, []).append(row)
    return groups


def texts_of(values: dict[str, Any], role: str) -> list[Any]:
    """A column of labels as a list, with None for an empty cell."""
    if role not in values:
        return [None] * len(values["arrival_s"])
    texts: list[Any] = np.array([*values[role].categories, None], object)[values[role].codes].tolist()
    return texts
