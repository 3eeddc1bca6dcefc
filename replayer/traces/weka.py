"""WEKA's conversations. Each is a task, whose waits are inferred from the recorded times."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from replayer.traces.task_graph import Call, Task, rows_by_label, texts_of

Record = dict[str, Any]
_TICK_S = 1.0  # the published times of calls are whole seconds


def is_conversation(entries: list[Record]) -> bool:
    return any({"in", "out"} <= each.keys() or each.get("type") == "subagent" for each in entries[:1] + entries[-1:])


def conversation_rows(conversation: Record, entries: list[Record], name: str) -> Iterator[Record]:
    """Every call, on the conversation's clock. `agent_path` is `0` for the main agent, and `0.2` for a sub-agent."""
    scope = "global" if conversation.get("hash_id_scope") == "global" else name
    shared = {"id": str(conversation.get("id", name)), "hash_scope": scope, "conversation_key": name}
    agents = [("0", entries, 0.0)]
    for path, own, zero_s in agents:
        count = 0
        for entry in own:
            time_s = _seconds(entry.get("t"))
            if entry.get("type") != "subagent" and not isinstance(entry.get("requests"), list):
                moved = {"t": zero_s + time_s} if zero_s and time_s is not None else {}
                yield entry | moved | shared | {"agent_path": path}
            elif inner := entry.get("requests"):
                count += 1
                agents.append((f"{path}.{count}", inner, _zero_s(inner, time_s or 0.0, zero_s)))


def _seconds(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        return float(value)
    return None


def _zero_s(inner: list[Record], spawned_s: float, outer_zero_s: float) -> float:
    """Where a sub-agent's times count from: the conversation's start, its parent's zero, or its own start."""
    first_s = min((time_s for each in inner if (time_s := _seconds(each.get("t"))) is not None), default=0.0)
    for zero_s in (0.0, outer_zero_s) if first_s else ():
        if zero_s + first_s >= outer_zero_s + spawned_s - _TICK_S:
            return zero_s
    return outer_zero_s + spawned_s


def weka_tasks(values: dict[str, Any]) -> Iterator[Task]:
    paths, ids, starts_s = texts_of(values, "agent"), texts_of(values, "session"), values["arrival_s"].tolist()
    took_s, paused_s = (values.get(role, np.full(len(ids), np.nan)).tolist() for role in ("took_s", "think_s"))

    def calls(rows: list[int]) -> list[Call]:
        rows = sorted(rows, key=starts_s.__getitem__)
        start_s, end_s = [starts_s[row] for row in rows], [starts_s[row] + took_s[row] for row in rows]
        agents = rows_by_label(paths[row] for row in rows)
        for own in agents.values():
            for one, later in pairwise(own):
                if math.isnan(end_s[one]):
                    end_s[one] = start_s[later] - paused_s[rows[later]]
        end_s = [round(end, 6) if end > start else start for start, end in zip(start_s, end_s, strict=True)]
        agents = _without_overlaps(agents, start_s, end_s)
        parents = _parents(agents, start_s, end_s)
        sessions = {place: path[2:] for path, own in agents.items() for place in own}
        found = []
        for place, row in enumerate(rows):
            gap_s = start_s[place] - max((end_s[parent] for parent in parents[place]), default=math.nan)
            think_s = 0.0 if gap_s < 0 else round(gap_s, 6)
            found.append(Call(row, sessions[place], parents[place], think_s))
        return found

    for name, rows in rows_by_label(texts_of(values, "conversation")).items():
        yield Task(ids[rows[0]] or name, rows, partial(calls, rows))


def _without_overlaps(agents: dict[str, list[int]], start_s: list[float], end_s: list[float]) -> dict[str, list[int]]:
    """A call that began while its agent's last one still ran was made beside it, as a sub-agent's is."""
    chains: dict[str, list[int]] = {}
    for path, own in agents.items():
        chain = chains[path] = []
        for place in own:
            if chain and start_s[place] < end_s[chain[-1]] - _TICK_S:
                chains[f"{path}.call{place}"] = [place]
            else:
                chain.append(place)
    return chains


def _parents(agents: dict[str, list[int]], start_s: list[float], end_s: list[float]) -> list[list[int]]:
    """Places are in order of start, and every edge leads to a later one."""
    parents: list[list[int]] = [[] for _ in start_s]
    for own in agents.values():
        for one, later in pairwise(own):
            parents[later].append(one)
    joins = []
    for path, own in agents.items():
        outers = []
        while path := path.rpartition(".")[0]:
            outers += [agents[path]] if path in agents else []
        for outer in outers:
            ended = bisect_right(outer, own[0])
            while ended and end_s[outer[ended - 1]] > start_s[own[0]]:
                ended -= 1
            if ended:
                parents[own[0]].append(outer[ended - 1])
                break
        for outer in outers[:1]:
            waiting = bisect_left(outer, end_s[own[-1]], lo=bisect_right(outer, own[-1]), key=start_s.__getitem__)
            joins += [(place, own[-1]) for place in outer[waiting : waiting + 1]]
    for place, parent in joins:
        parents[place].append(parent)
    return parents
