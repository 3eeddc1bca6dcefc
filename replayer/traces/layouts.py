"""The known layouts: which columns hold what. Any layout may come in any container."""

import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from replayer.core.errors import InputError
from replayer.core.tables import LABELS
from replayer.traces.cells import shown


class Layout(NamedTuple):
    name: str
    time: str
    input_tokens: str
    output_tokens: str
    unit: str | None = None  # of numeric times, where the layout fixes it
    whole_unit: str | None = None  # where it does not: what its writers mean by whole numbers

    @property
    def required(self) -> dict[str, str]:
        return {"time": self.time, "input_tokens": self.input_tokens, "output_tokens": self.output_tokens}


LAYOUTS = (
    Layout("footprint", "timestamp_ms", "input_tokens", "output_tokens", unit="ms"),
    Layout("azure", "TIMESTAMP", "ContextTokens", "GeneratedTokens"),
    Layout("mooncake", "timestamp", "input_length", "output_length", whole_unit="ms"),
    Layout("vidur", "arrived_at", "num_prefill_tokens", "num_decode_tokens", unit="s"),
    Layout("weka", "t", "in", "out", unit="s"),
)
# The optional roles that hold text, and the columns that fill them.
OPTIONAL = {
    **{name: (name,) for name in ("stream", *LABELS, "region")},
    "session": ("session", "session_id"),
    "turn_id": ("chat_id",),
    "parent_id": ("parent_chat_id",),
    "think_s": ("think_s",),
}
BLOCKS = "hash_ids"


@lru_cache(maxsize=1024)
def key(name: str) -> str:
    """What two spellings of one column name share: `Input Tokens` is `input_tokens`."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold()))


def nearest_layout(names: Iterable[str]) -> tuple[Layout, list[str]]:
    """The layout that lacks the fewest required columns, and those it lacks."""
    keys = set(map(key, names))
    lacking = [(layout, [name for name in layout.required.values() if key(name) not in keys]) for layout in LAYOUTS]
    return min(lacking, key=lambda pair: len(pair[1]))


def wanted_columns(names: Sequence[str], path: Path) -> dict[str, str]:
    """For each role that the file fills, the name of its column."""
    layout, missing = nearest_layout(names)
    if missing:
        found = ", ".join(map(shown, names[:12])) + (", ..." if len(names) > 12 else "")
        known = "; ".join(f"{', '.join(each.required.values())} ({each.name})" for each in LAYOUTS)
        lack = "has none of a trace's columns" if len(missing) == 3 else f"has no column {' or '.join(missing)}"
        raise InputError(f"{path} {lack}. It has {found or 'no columns'}. A trace needs one of these sets: {known}.")
    wanted = {}
    present = set(map(key, names))
    optional = {role: next((n for n in choices if key(n) in present), "") for role, choices in OPTIONAL.items()}
    for role, expected in (layout.required | optional | {"blocks": BLOCKS}).items():
        matches = [name for name in names if expected and key(name) == key(expected)]
        if len(matches) > 1:
            raise InputError(
                f"{path} has a duplicate column: {shown(matches[0])} and {shown(matches[1])}. Remove or rename one."
            )
        if matches:
            wanted[role] = matches[0]
    return wanted
