"""From the spans of a trace id to a task. Parentage is only nesting, so what waits for what comes from the times.

Among the spans under one parent, each follows those that had ended when it began. Calls under different parents are
ordered only through those parents, which keeps parallel branches apart.
"""

import math
from collections import Counter, deque
from collections.abc import Iterator
from functools import partial
from heapq import heappop, heappush
from typing import Any

from replayer.traces.cells import shown
from replayer.traces.spans import Span
from replayer.traces.task_graph import Call, Task, check_edges, find, in_order, places_of

_NOTES = {
    "wrappers": "Left out {:,} spans that repeat the token counts of a span above or below them.",
    "twice": "Left out {:,} spans that were exported twice.",
    "endless": "{:,} calls have no end time, so the wait after each is the whole gap from its start.",
}


class SpanTasks:
    """`made` has the calls of each task that has been built."""

    def __init__(self, spans: list[Span], values: dict[str, Any], start_us: float) -> None:
        self._traces: dict[str, list[Span]] = {}
        for span in spans:
            self._traces.setdefault(span.trace, []).append(span)
        self._starts_us, self._zero_us = (values["arrival_s"] * 1e6).round().tolist(), start_us
        self._inputs, self._outputs = values["input_tokens"].tolist(), values["output_tokens"].tolist()
        self._counts = Counter[str]()
        self.made: list[list[Call]] = []

    @property
    def notes(self) -> list[str]:
        return [_NOTES[reason].format(count) for reason, count in self._counts.items() if count]

    def tasks(self) -> Iterator[Task]:
        for name, spans in self._traces.items():
            if rows := [span.row for span in spans if span.row >= 0]:
                yield Task(name, rows, partial(self._calls, spans), "trace")

    def _calls(self, spans: list[Span]) -> list[Call]:
        once = {(span.id or place, span.start_us): span for place, span in enumerate(spans)}
        self._counts["twice"] += len(spans) - len(once)
        spans, above = _tree(list(once.values()))
        rows = self._replayed(spans, above)
        self._counts["endless"] += sum(spans[place].took_us is None for place in rows)
        times = {
            place: (self._starts_us[row], self._starts_us[row] + (spans[place].took_us or 0))
            for place, row in rows.items()
        }
        waits = _waits(above, times, [self._interval(span) for span in spans])
        # For each span, the agent's span that it lies within, and how many agents deep that is.
        agents: list[tuple[int, int]] = []
        for place, span in enumerate(spans):
            outer = agents[above[place]] if above[place] >= 0 else (-1, 0)
            agents.append((place, outer[1] + 1) if span.operation == "invoke_agent" else outer)
        places = sorted(waits, key=times.__getitem__)  # stable, and `waits` has parents first
        numbers = {place: number for number, place in enumerate(places)}
        parents = [sorted((numbers[each] for each in waits[place]), reverse=True) for place in places]
        sessions = self._sessions([rows[place] for place in places], parents, [agents[place] for place in places])
        calls = []
        for place, session, own in zip(places, sessions, parents, strict=True):
            ready_us = max((times[each][1] for each in waits[place]), default=math.nan)
            calls.append(Call(rows[place], str(session or ""), own, (times[place][0] - ready_us) / 1e6))
        self.made.append(calls)
        return calls

    def _interval(self, span: Span) -> tuple[float, float]:
        if span.start_us is None or span.row >= 0:
            return math.inf, -math.inf
        return span.start_us - self._zero_us, span.start_us - self._zero_us + (span.took_us or 0)

    def _replayed(self, spans: list[Span], above: list[int]) -> dict[int, int]:
        """The row of each span that is a call. A framework, a gateway and a server may each record the same one."""
        rows: dict[int, int] = {}
        # Of the calls within each span: their count, their two sums of tokens, and one of them.
        within = [[0, 0, 0, -1] for _ in range(len(spans) + 1)]
        for place in reversed(range(len(spans))):
            span, (count, inputs, outputs, inner) = spans[place], within[place]
            if span.row >= 0:
                usage = self._inputs[span.row], self._outputs[span.row]
                repeats = count and (usage == (inputs, outputs) or not span.operation)
                self._counts["wrappers"] += bool(repeats)
                if not repeats:
                    rows[place] = span.row
                    count, inputs, outputs, inner = count + 1, inputs + usage[0], outputs + usage[1], place
                elif count == 1 and span.operation:  # the caller's span has the labels and the messages
                    del rows[inner]
                    rows[place], inner = span.row, place
            if count:
                outer = within[above[place]]
                outer[:] = outer[0] + count, outer[1] + inputs, outer[2] + outputs, inner
        return rows

    def _sessions(self, rows: list[int], parents: list[list[int]], agents: list[tuple[int, int]]) -> list[int]:
        """A call continues an earlier one of its agent that it waits for, directly or through sub-agents."""
        sessions, callers, open_ends, count = list[int](), list[int](), set[int](), 0

        def outward(call: int, depth: int) -> int:
            while call >= 0 and agents[call][1] > depth:
                call = callers[call]
            return call

        def fit(call: int, tokens: int) -> tuple[bool, int]:
            total = self._inputs[rows[call]] + self._outputs[rows[call]]
            return total < tokens, total

        for call, (own, agent) in enumerate(zip(parents, agents, strict=True)):
            callers.append(max((outward(parent, agent[1] - 1) for parent in own), default=-1))
            earlier = (outward(parent, agent[1]) for parent in own)
            if ends := [each for each in earlier if each in open_ends and agents[each] == agent]:
                open_ends.remove(previous := max(ends, key=partial(fit, tokens=self._inputs[rows[call]])))
                sessions.append(sessions[previous])
            else:
                sessions.append(count)
                count += 1
            open_ends.add(call)
        return sessions


def _tree(spans: list[Span]) -> tuple[list[Span], list[int]]:
    """The spans with parents first, and the place of each one's parent, or -1."""
    ids = [span.id or f"(span {place + 1})" for place, span in enumerate(spans)]
    places = places_of(ids, "span")
    # An export of one service lacks the span of its caller, and one of model calls alone lacks every parent.
    outermost = [span for span in spans if span.parent not in places]
    remote = len(outermost) == 1 or (len(outermost) == len(spans) and all(span.parent for span in spans))
    parents = [
        [find(places, span.parent, f"the span {shown(name)} has the parent")]
        if span.parent and (span.parent in places or not remote)
        else []
        for span, name in zip(spans, ids, strict=True)
    ]
    numbers = {place: number for number, place in enumerate(in_order(parents, ids, "span"))}
    return [spans[place] for place in numbers], [numbers[parents[at][0]] if parents[at] else -1 for at in numbers]


def _waits(
    above: list[int], calls: dict[int, tuple[float, float]], intervals: list[tuple[float, float]]
) -> dict[int, list[int]]:
    """The calls that each call waits for, with none that is implied. Parents come first."""
    # A span's members are the spans below it that hold calls, and, as ~place, itself if it is a call.
    members: dict[int, list[tuple[float, float, int]]] = {}
    for place in reversed(range(len(above))):
        if place in calls:
            members.setdefault(place, []).append((*calls[place], ~place))
        if own := members.get(place):
            start, end = intervals[place]
            whole = min(start, *(each[0] for each in own)), max(end, *(each[1] for each in own)), place
            members.setdefault(above[place], []).append(whole)

    follows, lasts, edges = dict[int, list[int]](), dict[int, list[int]](), 0
    for place in reversed(range(-1, len(above))):
        lasts |= {~place: [place]} if place in calls else {}
        if place in members:
            members[place].sort()
            for member, ended in _sweep(members[place]):
                if member is not None:
                    follows[member] = [call for each in ended for call in lasts[each]]
                    check_edges(edges := edges + len(follows[member]), len(calls))
                else:  # Extending the longest list keeps deep nesting from costing its square.
                    lasts[place], *others = sorted((lasts[each] for each in ended), key=len, reverse=True)
                    lasts[place] += [call for other in others for call in other]

    waits, edges = dict[int, list[int]](), 0
    stack = [(member, follows[member]) for _, _, member in reversed(members[-1])]
    while stack:
        member, before = stack.pop()
        if member < 0:
            waits[~member] = before
            check_edges(edges := edges + len(before), len(calls))
        else:
            stack += [(each, follows[each] or before) for _, _, each in reversed(members[member])]
    return waits


def _sweep(members: list[tuple[float, float, int]]) -> Iterator[tuple[int | None, list[int]]]:
    """Each member in order of start, with those that it directly follows. Then None, with those that none follows."""
    running: list[tuple[float, int]] = []
    ended = deque[tuple[float, int]]()
    for number, (start, end, member) in enumerate([*members, (math.inf, math.inf, 0)]):
        while running and running[0][0] <= start:
            began, finished, other = members[heappop(running)[1]]
            while ended and ended[0][0] <= began:
                ended.popleft()
            ended.append((finished, other))
        yield member if number < len(members) else None, [other for _, other in ended]
        heappush(running, (end, number))
