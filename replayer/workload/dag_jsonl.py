"""AIPerf's `dag_jsonl`: sessions that fork and spawn others. One that none starts is a task, with all below it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import msgspec

from replayer.core.errors import InputError
from replayer.traces.cells import shown
from replayer.traces.task_graph import Call, GraphError, check_edges, find, in_order, places_of
from replayer.workload.messages import Body

MAX_REPEATED_CALLS = 1_000_000  # beyond the file's own turns, from sessions that are started more than once
_LIVE, _DELTAS, _WHOLE = "deltas_without_responses", "deltas_with_responses", "message_array_with_responses"
_Ms = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
_Objects = list[dict[str, Any]]


class _Fork(msgspec.Struct, forbid_unknown_fields=True):
    child: str
    background: bool = False


class _Spawn(msgspec.Struct, forbid_unknown_fields=True):
    children: list[str]
    join_at: int | None = None


class _Turn(msgspec.Struct, forbid_unknown_fields=True):
    messages: Annotated[_Objects, msgspec.Meta(min_length=1)]
    model: str | None = None
    max_tokens: int | None = None
    tools: _Objects | None = None
    extra: dict[str, Any] | None = None
    forks: list[str | _Fork] = []
    spawns: list[str | _Spawn] = []
    delay: _Ms = 0


class _Round(msgspec.Struct, forbid_unknown_fields=True):
    spawns: Annotated[list[str], msgspec.Meta(min_length=1)]
    think_time_ms: _Ms | None = None


class _Session(msgspec.Struct, forbid_unknown_fields=True):
    session_id: str
    turns: list[_Turn] = []
    pre_session_spawns: list[str] = []
    context_mode: str | None = None
    orchestrator: bool = False  # it sends nothing, and only spawns
    spawns: list[str] = []
    rounds: Annotated[int, msgspec.Meta(ge=1)] | Annotated[list[_Round], msgspec.Meta(min_length=1)] | None = None
    think_time_ms: _Ms | None = None
    think_time_sigma: float | None = None
    think_time_min_ms: _Ms | None = None
    think_time_max_ms: _Ms | None = None


class _Child(NamedTuple):
    name: str
    forked: bool = False
    join_at: int | None = None  # the step that waits for it


class _Step(NamedTuple):
    """A turn, or a moment at which a session only starts or awaits others."""

    turn: _Turn | None
    delay_s: float
    children: list[_Child]


class Request(NamedTuple):
    """A turn as it is sent. The calls of a session that is started twice have the same ones."""

    body: bytes  # as JSON
    carries: bool
    line: int


@dataclass
class _Running:
    """One start of a session, while its calls are being listed."""

    place: int
    name: str
    last: list[int]  # the calls that its next step waits for
    waited_s: float  # in steps that made no call
    tools: _Objects | None
    forked: bool
    joins_to: list[int]  # gets its last calls
    step: int = 0
    to_start: list[_Child] = field(default_factory=list)
    joins: dict[int | None, list[int]] = field(default_factory=dict)


def has_graph(row: Any) -> bool:
    """Whether it says more than a plain conversation does."""
    if type(row) is not dict or type(turns := row.get("turns", [])) is not list:
        return False
    if any(type(turn) is dict and (turn.get("forks") or turn.get("spawns")) for turn in turns):
        return True
    marks = ("pre_session_spawns", "context_mode", "spawns") if turns else ()
    return "session_id" in row and (row.get("orchestrator") is True or any(map(row.get, marks)))


class Dag:
    """A call's `row` is its place in `requests`."""

    def __init__(self, rows: Iterable[tuple[int, Any]], source: str, counted_in: str) -> None:
        self._source, self._sessions, self._lines = source, list[_Session](), list[int]()
        self._steps: list[list[_Step]] = []
        self.requests, self._made = list[Request](), dict[tuple[int, int, bool], int]()
        for line, row in rows:
            try:
                self._sessions.append(session := msgspec.convert(row, _Session, strict=False))
                self._steps.append(_steps(session))
            except (msgspec.ValidationError, GraphError) as error:
                raise InputError(f"{source}, {counted_in} {line} is no session of dag_jsonl: {error}.") from None
            self._lines.append(line)

    @property
    def notes(self) -> list[str]:
        drawn = any(session.think_time_sigma for session in self._sessions)
        return [f"The rounds of {self._source} each wait their median time, without think_time_sigma."] * drawn

    def tasks(self) -> Iterator[list[Call]]:
        try:
            ids = [session.session_id for session in self._sessions]
            places = places_of(ids, "session")
            for root in self._roots(ids, places):
                yield self._calls(root, places)
        except GraphError as error:
            raise InputError(f"In {self._source}, {error}. Correct the file.") from None

    def _roots(self, ids: list[str], places: dict[str, int]) -> list[int]:
        children = [
            [find(places, child.name, f"the session {shown(name)} starts") for step in steps for child in step.children]
            for name, steps in zip(ids, self._steps, strict=True)
        ]
        # Counted before anything is listed, since spawning twice at each level doubles the calls.
        sizes, most = [0] * len(ids), MAX_REPEATED_CALLS + sum(map(len, self._steps))
        for place in in_order(children, ids, "session"):
            below = sum(sizes[child] for child in children[place]) * _repeats(self._sessions[place])
            sizes[place] = min(len(self._steps[place]) + below, most + 1)
        started = {child for own in children for child in own}
        roots = [place for place in range(len(ids)) if place not in started]
        if sum(sizes[root] for root in roots) > most:
            raise GraphError(
                f"sessions that are started more than once add over {MAX_REPEATED_CALLS:,} calls, which is the limit. "
                f"The largest task is {shown(ids[max(roots, key=sizes.__getitem__)])}"
            )
        return roots

    def _calls(self, root: int, places: dict[str, int]) -> list[Call]:
        calls, started, edges = list[Call](), 1, 0
        stack = [_Running(root, "0", [], 0.0, None, False, [])]
        while stack:
            at = stack[-1]
            steps, repeats = self._steps[at.place], _repeats(self._sessions[at.place])
            if at.to_start:
                name, forked, join_at = at.to_start.pop()
                if forked and _mode(self._sessions[places[name]]) != _LIVE:
                    raise GraphError(f"the session {shown(name)} is forked, so its context_mode must be {_LIVE}")
                joined = at.joins.setdefault(at.step if repeats > 1 else join_at, [])
                tools = at.tools if forked else None
                stack.append(_Running(places[name], str(started), at.last, at.waited_s, tools, forked, joined))
                started += 1
                continue
            if awaited := at.joins.pop(at.step, None):
                # Those calls all came after the step that started them, so an orchestrator need keep no others.
                at.last, at.waited_s = at.last * bool(self._sessions[at.place].turns) + awaited, 0.0
            if at.step == len(steps) * repeats:
                stack.pop().joins_to.extend(at.last)
                check_edges(edges := edges + len(at.last), len(calls))
                continue
            turn, delay_s, children = steps[at.step % len(steps)]
            at.waited_s += delay_s
            if turn:
                calls.append(Call(self._request(at, turn), at.name, at.last, at.waited_s))
                check_edges(edges := edges + len(at.last), len(calls))
                at.last, at.waited_s = [len(calls) - 1], 0.0
            at.step, at.to_start = at.step + 1, children[::-1]
        return calls

    def _request(self, at: _Running, turn: _Turn) -> int:
        session = self._sessions[at.place]
        mode, number = _mode(session), at.step - 1
        if turn.tools is not None or mode == _WHOLE:
            at.tools = turn.tools
        carries = mode == _LIVE and (number > 0 or at.forked)
        if (key := (id(turn), id(at.tools), carries)) not in self._made:
            earlier = session.turns[:number] if mode == _DELTAS else []
            body: Body = {"messages": [message for each in (*earlier, turn) for message in each.messages]}
            stated = {"model": turn.model, "max_tokens": turn.max_tokens, "tools": at.tools or None}
            body |= {name: value for name, value in stated.items() if value is not None} | (turn.extra or {})
            self._made[key] = len(self.requests)
            try:
                self.requests.append(Request(msgspec.json.encode(body), carries, self._lines[at.place]))
            except (UnicodeError, RecursionError):
                raise GraphError(f"a turn of {shown(session.session_id)} cannot be written as JSON") from None
        return self._made[key]


def _mode(session: _Session) -> str:
    return (session.context_mode or _LIVE).lower()


def _repeats(session: _Session) -> int:
    return session.rounds if isinstance(session.rounds, int) else 1


def _steps(session: _Session) -> list[_Step]:
    if _mode(session) not in (_LIVE, _DELTAS, _WHOLE):
        raise GraphError(f"its context_mode must be {_LIVE}, {_DELTAS} or {_WHOLE}")
    if session.orchestrator:
        return _rounds(session)
    if not session.turns or session.spawns or session.rounds:
        raise GraphError("only an orchestrator may have no turns, or 'spawns' or 'rounds' of its own")
    # The first step is for what starts before the first turn, so turn n is step n + 1.
    steps, count = [_Step(None, 0, list(map(_Child, session.pre_session_spawns)))], len(session.turns)
    for number, turn in enumerate(session.turns):
        children = []
        for fork in (_Fork(each) if isinstance(each, str) else each for each in turn.forks):
            if not fork.background and number < count - 1:
                raise GraphError(f"turn {number} forks {shown(fork.child)}, which ends the session, yet turns follow")
            children.append(_Child(fork.child, forked=True))
        for spawn in (_Spawn([each]) if isinstance(each, str) else each for each in turn.spawns):
            if spawn.join_at is not None and not number < spawn.join_at < count:
                raise GraphError(f"turn {number} has join_at {spawn.join_at}, which is no later turn")
            join_at = spawn.join_at or number + 1
            children += [_Child(name, join_at=join_at + 1 if join_at < count else None) for name in spawn.children]
        steps.append(_Step(turn, turn.delay / 1000, children))
    return steps


def _rounds(session: _Session) -> list[_Step]:
    rounds = session.rounds if isinstance(session.rounds, list) else [_Round(session.spawns)]
    if session.turns or session.pre_session_spawns or bool(session.spawns) == isinstance(session.rounds, list):
        raise GraphError("an orchestrator has either 'spawns' or a list of 'rounds', and no turns or other spawns")
    steps = []
    for number, each in enumerate(rounds):
        think_ms = (session.think_time_ms or 0) if each.think_time_ms is None else each.think_time_ms
        join_at = number + 1 if session.rounds else None
        steps.append(_Step(None, think_ms / 1000, [_Child(name, join_at=join_at) for name in each.spawns]))
    return steps
