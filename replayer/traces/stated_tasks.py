"""Tasks whose rows name what they wait for, in the columns `task`, `call` and `after`."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from replayer.traces.task_graph import Call, GraphError, Task, find, in_order, places_of, rows_by_label, texts_of

_BETWEEN = re.compile(r"[\s,;]+")


def stated_tasks(values: dict[str, Any]) -> Iterator[Task]:
    """With no column `task`, the calls are all of one task."""
    ids, afters, sessions = (texts_of(values, role) for role in ("call", "after", "session"))
    size, times_s = len(ids), values["arrival_s"].tolist()
    stated_s = values.get("think_s", np.full(size, np.nan)).tolist()
    waits = values.get("waits_for_answer", np.ones(size, bool)).tolist()

    def rank(row: int) -> tuple[float, float]:
        name = ids[row] or ""
        return times_s[row], float(name) if name.isdecimal() else math.inf

    def calls(rows: list[int]) -> list[Call]:
        if any(afters[row] for row in rows) and not any(ids[row] for row in rows):
            raise GraphError("'after' names calls, but no row has an id in a column 'call'")
        rows = sorted(rows, key=rank)
        names = [ids[row] or f"(row {row + 1})" for row in rows]
        places = places_of(names, "call")
        parents = [
            [find(places, each, f"the call {name[:60]!r} waits for") for each in _named(afters[row], places)]
            for row, name in zip(rows, names, strict=True)
        ]
        found, numbers, latest = list[Call](), dict[int, int](), dict[str, int]()
        for place in in_order(parents, names, "call"):
            row, own = rows[place], [numbers[parent] for parent in parents[place]]
            session, think_s = sessions[row] or f"call {names[place]}", stated_s[row]
            own += [latest[session]] if session in latest and waits[row] else []
            if own and math.isnan(think_s):
                think_s = max(0.0, times_s[row] - max(times_s[found[parent].row] for parent in own))
            numbers[place] = latest[session] = len(found)
            found.append(Call(row, session, own, think_s))
        return found

    labels = texts_of(values, "task") if "task" in values else [name and "1" for name in ids]
    for name, rows in rows_by_label(labels).items():
        yield Task(name, rows, partial(calls, rows))
    if strays := [row for row in range(size) if labels[row] is None and _named(afters[row], {})]:
        yield Task("", strays, partial(_refuse, strays[0]))


def _refuse(row: int) -> list[Call]:
    raise GraphError(f"row {row + 1} has 'after' but belongs to no task")


def _named(text: str | None, places: dict[str, int]) -> list[str]:
    """One id, a JSON list, or ids with spaces or commas between them."""
    if not text or text in places:
        return [text] if text else []
    names = None
    if text.startswith("["):
        with suppress(ValueError, RecursionError):
            names = [str(name) for name in json.loads(text)]
    if names is None:
        names = [name.strip("'\"") for name in _BETWEEN.split(text.strip("[]")) if name]
    # pandas writes a column of numbers with gaps as floats.
    return [name if name in places else name.removesuffix(".0") for name in names]
