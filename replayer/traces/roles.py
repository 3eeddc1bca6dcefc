"""From a file's column names to the role of each."""

import difflib
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from replayer.core.errors import InputError, suggest
from replayer.core.tables import LABELS
from replayer.traces.cells import MissingColumnsError, Picker, Slot, shown
from replayer.traces.layouts import (
    COUNTS,
    LAYOUTS,
    OF_TASKS,
    REQUIRED,
    SIZES,
    SPAN_TEXTS,
    TABLE,
    TEXT_OF,
    USUAL,
    Layout,
)
from replayer.traces.reading import AUDIO_KINDS, Reading
from replayer.traces.sources import Source

_CODED = ("stream", *LABELS, "region", "session", "turn_id", "parent_id", "think_s")
_ROLES: tuple[str, ...] = (
    *REQUIRED,
    *TEXT_OF.values(),
    "stream",
    *LABELS,
    "region",
    "session",
    "think_s",
    "blocks",
    *OF_TASKS,
)
_OF_KINDS = ("kind", *SIZES)
_ROLES += _OF_KINDS
_VALUES = (*REQUIRED, "date", "first_token", "end")
_ALSO = {"input": "input_tokens", "output": "output_tokens", "prompt": "input_text", "completion": "output_text"}
_ALSO |= dict.fromkeys(("conversations", "turns", "body"), "input_text")
_NONE = "-"
_LATE_FLAGS = 6  # each name that is looked for slows the reading of JSON Lines
_LOOKS_LIKE = {
    "time": r"time|date|arriv|stamp|\b(ts|when|at)\b",
    "input_tokens": r"\b(in|input|prompt|prefill|ctx|context)\b",
    "output_tokens": r"\b(out|output|completion|decode|gen|generated)\b",
    "stream": r"\b(is|non?)?stream|\bsse\b",
    "tenant": r"tenant|customer|\b(team|org|organi[sz]ation|account|workspace)\b|^(end )?user( ?name)?$",
    "model": r"\bmodel|deployment",
    "session": r"session|conversation|\b(conv|thread) id",
    "priority": r"\bprio",
    "region": r"region",
    "scenario": r"scenario|use ?case",
    "think_s": r"\bthink (time|m?s)",
    "blocks": r"hash ids|block (ids|hashes)|prefix hashes",
}


@lru_cache(maxsize=4096)
def key(name: str) -> str:
    """What two spellings of one column name share: `Input Tokens` is `input_tokens`."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold()))


def listing(names: Sequence[str]) -> str:
    return ", ".join(map(shown, names[:20])) + (", ..." if len(names) > 20 else "") or "no columns"


def first_spellings(names: Iterable[str]) -> list[str]:
    """One name for each key."""
    spellings: dict[str, str] = {}
    for name in dict.fromkeys(names):
        spellings.setdefault(key(name), name)
    return list(spellings.values())


def name_words(name: str) -> list[str]:
    """`timeMs` and `Time (ms)` are both `time` and `ms`."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def locate(name: str, keys: set[str]) -> tuple[str, str] | None:
    """The key of the column that holds it, and the path within that column's objects."""
    parts = name.split(".")
    heads = ((key(".".join(parts[:cut])), ".".join(parts[cut:])) for cut in range(len(parts), 0, -1))
    return next((found for found in heads if found[0] in keys), None)


@lru_cache(maxsize=256)
def _by_column(choices: str) -> dict[str, list[tuple[int, str]]]:
    """For a column's key, the names that it could hold, with their ranks."""
    index: dict[str, list[tuple[int, str]]] = {}
    for rank, name in enumerate(choices.split()):
        parts = name.split(".")
        for cut in range(len(parts)):
            index.setdefault(key(".".join(parts[: cut + 1])), []).append((rank, name))
    return index


def _places(choices: str, keys: set[str]) -> list[tuple[str, str]]:
    """Where the file has them, the best first. There are hundreds of choices, so the search starts from the keys."""
    index = _by_column(choices)
    ranked = sorted({each for column in keys & index.keys() for each in index[column]})
    return list(dict.fromkeys(place for _, name in ranked if (place := locate(name, keys))))


def _lookalike(role: str, names: Iterable[str]) -> str | None:
    """A column whose name has the role's words, or nearly its spelling."""
    for name in names:
        words = " ".join(name_words(name[:100]))
        if re.search(_LOOKS_LIKE[role], words) or difflib.get_close_matches(key(words), [key(role)], cutoff=0.9):
            return name
    return None


def spelled(column_key: str, names: Sequence[str], source: Source) -> str:
    first, *twins = (name for name in names if key(name) == column_key)
    if twins:
        raise InputError(
            f"{source} has a duplicate column: {shown(first)} and {shown(twins[0])}. Remove or rename one."
        )
    return first


def _role(word: str) -> str:
    roles = {key(name): role for role in _ROLES for name in USUAL[role].split()} | _ALSO
    if role := (roles | {key(role): role for role in _ROLES}).get(key(word)):
        return role
    raise InputError(f"--column: unknown role {word!r}. {suggest(word, _ROLES)}")


def _missing(lacking: Sequence[str], names: Sequence[str], source: Source) -> MissingColumnsError:
    lack = "has none of a trace's columns" if len(lacking) == 3 else f"has no column {' or '.join(lacking)}"
    guesses = {role: _lookalike(role, names) for role in lacking}
    flags = " ".join(f"--column {role}=NAME" for role in lacking)
    hints = "".join(f" Is {shown(name)} the {role}?" for role, name in guesses.items() if name)
    other = " To send a column of prompts, name it with --column prompt=NAME." if len(lacking) == 3 else ""
    if list(lacking) == ["output_tokens"] and _places(USUAL["items"], set(map(key, names))):
        other = " If the rows are embeddings or rerank, say so in a column called kind, or with --api."
    return MissingColumnsError(
        f"{source} {lack}. It has {listing(names)}.{hints} Say which is which with {flags}.{other}",
        lacking,
        names,
    )


@dataclass(frozen=True)
class TraceColumns(Picker):
    """Picks the columns of a trace."""

    stated: Mapping[str, str]
    counts_text: bool = False
    timed: bool = True
    kind: str | None = None

    @staticmethod
    def of(reading: Reading) -> "TraceColumns":
        stated = {_role(role): name for role, name in reading.columns.items()}
        return TraceColumns(stated, reading.tokenizer is not None, kind=reading.kind)

    @staticmethod
    def parted(reading: Reading) -> tuple[Reading, Reading]:
        """For a trace, and for the file that gives it its prompts."""
        texts = {role: name for role, name in reading.columns.items() if _role(role) in TEXT_OF.values()}
        others = {role: name for role, name in reading.columns.items() if role not in texts}
        return replace(reading, columns=others), replace(reading, columns=texts)

    def late_keys(self, names: Sequence[str]) -> dict[Slot, str]:
        late = {Slot(role, form="label"): USUAL[role].split()[0] for role in _CODED}
        # Many logs write the flag only where it is true.
        flags = self.layout(names).names["stream"].split()[:_LATE_FLAGS]
        late |= {Slot("stream", rank, "label"): name for rank, name in enumerate(flags)}
        if {"task", "call"} <= self._found(self.layout(names), set(map(key, names)), OF_TASKS).keys():
            late[Slot("after", form="object")] = "after"
        if not (layout := self.layout(names)).gateway and layout.name != "weka":
            late |= {Slot(role, form="loose"): role for role in _OF_KINDS}
            # The first rows may all be of a kind that needs no counts.
            found = self._found(layout, set(map(key, names)), (*COUNTS, *TEXT_OF.values()))
            late |= {Slot(role): role for role in COUNTS if found.keys().isdisjoint((role, TEXT_OF[role]))}
        return {slot: name for slot, name in late.items() if slot.role not in self.stated}

    def unused_notes(self, names: Sequence[str], used: Mapping[str, str]) -> list[str]:
        """Names the columns that look as if they could fill an empty role. `used` has the column of each role."""
        known = {key(name) for choices in self.layout(names).names.values() for name in choices.split()}
        others = [name for name in names if name not in used.values() and key(name) not in known]
        return [
            f"Column {shown(name)} is not used. If it gives the {role}, add --column {role}={shown(name)}."
            for role in _LOOKS_LIKE
            if role not in (*REQUIRED, *used, *self.stated) and (name := _lookalike(role, others))
        ]

    def layout(self, names: Iterable[str]) -> Layout:
        keys = set(map(key, names))
        for layout in LAYOUTS:
            own = dict(zip(REQUIRED, layout.required.split(), strict=True))
            if self.kind and layout.gateway:  # a log of embeddings alone may have no such field
                del own["output_tokens"]
            needs = [choices.split("|") for role, choices in own.items() if role not in self.stated]
            marked = not layout.marks or not keys.isdisjoint(map(key, layout.marks.split()))
            # A layout speaks for the unit of its own time column only.
            timed = key(self.stated.get("time", "")) in ("", *map(key, layout.names["time"].split()))
            if len(needs) > 1 and marked and timed and all(any(locate(n, keys) for n in need) for need in needs):
                return layout
        return TABLE

    def count_missing(self, names: Sequence[str]) -> int:
        return len(self._lacking(names))

    def pick(self, names: Sequence[str], source: Source) -> dict[Slot, str]:
        keys, layout = set(map(key, names)), self.layout(names)
        for role, name in self.stated.items():
            if name != _NONE and not locate(name, keys):
                raise InputError(f"{source} has no column {shown(name)} for {role}. It has {listing(names)}.")
        if lacking := self._lacking(names):
            raise _missing(lacking, names, source)
        found = self._found(layout, keys)
        for count, text in TEXT_OF.items():
            # Prompts are most of a file, so they are read only if they may be needed.
            counted = layout.gateway or any(not inside for _, inside in found.get(count, ()))
            if count in self._optional() or (
                counted and (layout.gateway or not (self.counts_text or layout.name == "aiperf"))
            ):
                found.pop(text, None)
        if found.get("time") == [("time", "")] and "date" in keys:
            found["date"] = [("date", "")]
        slots = {}
        for role, places in found.items():
            for rank, (column, inside) in enumerate(places):
                exact = self.stated.get(role)
                loose = role in SIZES or (role == "kind" and not layout.gateway)
                if loose and not exact and sum(key(name) == column for name in names) > 1:
                    continue
                name = exact if exact and names.count(exact) == 1 else spelled(column, names, source)
                if inside or role in (*TEXT_OF.values(), *SPAN_TEXTS, "usage", "after"):
                    slots[Slot(role, rank, "object", inside)] = name
                else:
                    form = "ids" if role == "blocks" else "value" if role in _VALUES else "label"
                    slots[Slot(role, rank, "loose" if loose else form)] = name
        return slots

    def require_counts(self, roles: Collection[str], names: Sequence[str], source: Source) -> None:
        """For when the rows have shown that they need the counts that `pick` went without."""
        if lacking := [role for role in COUNTS if role not in roles]:
            raise _missing(lacking, names, source)

    def places(self, names: Sequence[str], roles: Sequence[str]) -> dict[Slot, str]:
        """The columns of these roles, in their order. None is required."""
        spellings = {key(name): name for name in names}
        found = self._found(self.layout(names), set(spellings))
        if found.get("time") == [("time", "")] and "date" in spellings:
            found["date"] = [("date", "")]
        return {
            Slot(role, rank, inside=inside): spellings[column]
            for role in roles
            for rank, (column, inside) in enumerate(found.get(role, ()))
        }

    def _optional(self, found: Collection[str] = ()) -> Sequence[str]:
        """The counts that the stated kind does without, or that the kinds in these columns may."""
        if self.kind in AUDIO_KINDS or "audio_s" in found:
            return COUNTS
        return ("output_tokens",) if self.kind or ("kind" in found and "input_tokens" in found) else ()

    def _lacking(self, names: Sequence[str]) -> list[str]:
        layout = self.layout(names)
        found = self._found(layout, set(map(key, names)), (*REQUIRED, *TEXT_OF.values(), "kind", "audio_s"))
        optional = self._optional(() if layout.gateway else found)
        return [
            role
            for role in (REQUIRED if self.timed else COUNTS)
            if role not in found and TEXT_OF.get(role) not in found and role not in optional
        ]

    def _found(self, layout: Layout, keys: set[str], roles: Sequence[str] = ()) -> dict[str, list[tuple[str, str]]]:
        choices = dict(layout.names)
        if layout.name == "aiperf":
            choices |= {"input_tokens": "input_length", "delay_ms": "delay"}
        for count in COUNTS:
            if self.stated.get(TEXT_OF[count], _NONE) != _NONE:
                choices[count] = ""
        if "stream" in self.stated:
            choices.pop("first_token", None)
        if self.stated.keys() & COUNTS:
            choices.pop("usage", None)
        taken = set(map(key, self.stated.values()))
        for role in SIZES:
            # A gateway's own fields may have any name, and its calls are plain text unless another kind is asked for.
            free = [name for name in choices[role].split() if key(name) not in taken]
            choices[role] = "" if layout.gateway and not self.kind else " ".join(free)
        found = {}
        for role in roles or choices:
            if (name := self.stated.get(role)) is None:
                places = _places(choices[role], keys)
            else:
                places = [place] if name != _NONE and (place := locate(name, keys)) else []
            if not layout.gateway and role != "input_text":
                places = [place for place in places if not place[1]][:1] or places
            if places:
                found[role] = places
        # One of these names by itself is some other column, such as a benchmark's `task`.
        unwanted = list(OF_TASKS) if len(found.keys() & OF_TASKS) < 2 or layout.gateway else []
        if self.stated.get("task") == _NONE:
            unwanted = [*OF_TASKS, "span_trace", "conversation"]
        for role in unwanted:
            found.pop(role, None)
        return found
