"""From the columns that a file offers for each role, to the one column that fills it."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from replayer.core.errors import InputError
from replayer.core.tables import Flags
from replayer.traces.cells import Column, Columns, RawTable, as_flags, as_text, blank, shown
from replayer.traces.kinds import answered, of_kinds
from replayer.traces.layouts import COUNTS, REQUIRED, TEXT_OF, Layout
from replayer.traces.reading import AUDIO_KINDS
from replayer.traces.roles import key


class NoCallsError(InputError):
    """A gateway's log has rows, but none is a request."""


def settle(table: RawTable, layout: Layout, kind: str | None = None) -> tuple[Columns, list[str]]:
    """Takes the table's columns. The notes say which were chosen, and which rows are not requests."""
    candidates: dict[str, list[Column]] = {}
    objects: dict[str, list[Any]] = {}
    for slot in list(table.columns):
        column = table.columns.pop(slot)
        if slot.inside or slot.role == "usage":
            if column.name not in objects:
                objects[column.name] = [parsed(text) for text in column.cells.to_pylist()]
            cells = _text_cells(dig(each, slot.inside) for each in objects[column.name])
            column = Column(f"{column.name}.{slot.inside}".rstrip("."), cells, column.origin)
        elif slot.form == "value" and pa.types.is_dictionary(column.cells.type):
            column = replace(column, cells=as_text(column.cells))
        candidates.setdefault(slot.role, []).append(column)
    columns = {role: _first(role, each) for role, each in candidates.items()}
    if (usage := columns.pop("usage", None)) is not None:
        for role in columns.keys() & COUNTS:
            sums = (_all_kinds(each, role.removesuffix("_tokens")) for each in objects[usage.name])
            columns[role] = replace(columns[role], cells=_text_cells(sums))
    if (date := columns.pop("date", None)) is not None:
        columns["time"] = with_date(columns["time"], date)
    notes = []
    counts = [found for role in COUNTS if (found := columns.get(role) or columns.get(TEXT_OF[role]))]
    if layout.name == "table" and "text" not in columns and len(counts) == len(COUNTS):
        inputs, outputs = (shown(each.name) for each in counts)
        notes.append(f"Input tokens are from column {inputs}, and output tokens from column {outputs}.")
    if layout.gateway:
        columns = _requests_only(columns, kind, notes)
        columns = {role: each for role, each in columns.items() if role in REQUIRED or not blank(each.cells).all()}
    notes += _settle_stream(columns, layout)
    if "tenant" in columns and key(columns["tenant"].name) != "tenant":
        notes.append(f"Tenants are from column {shown(columns['tenant'].name)}. For another, add --column tenant=NAME.")
    if layout.name == "weka" and (types := columns.pop("kind", None)) is not None:
        columns.setdefault("stream", replace(types, cells=pc.not_equal(as_text(types.cells), "n").cast(pa.string())))
    return columns, notes


def _settle_stream(columns: Columns, layout: Layout) -> list[str]:
    """Gateways and request bodies give the flag only where it is true. A footprint leaves it out where it is true."""
    first_token, end, flag = (columns.pop(role, None) for role in ("first_token", "end", "stream"))
    if flag and not blank(flag.cells).all():
        if (layout.gateway or "." in flag.name) and (unstated := blank(flag.cells) | _dashed(flag)).any():
            columns["stream"] = replace(flag, cells=pc.if_else(pa.array(unstated), "false", as_text(flag.cells)))
            return [f"{unstated.sum():,} rows have no {shown(flag.name)}, so they are read as not streamed."]
        columns["stream"] = flag
        return []
    if first_token and end:
        # For an answer that comes whole, LiteLLM writes its end as its start, and Langfuse writes nothing.
        early = as_flags(pc.not_equal(as_text(first_token.cells), as_text(end.cells))) & ~blank(first_token.cells)
        columns["stream"] = replace(first_token, cells=as_text(pa.chunked_array([early])))
        return [
            f"{early.sum():,} rows are read as streamed, since their {shown(first_token.name)} is before their end."
        ]
    if not layout.streams:
        time = columns["time"]
        columns["stream"] = replace(time, cells=pa.chunked_array([pa.repeat("false", len(time.cells))]))
        return [f"No row is read as streamed: {layout.name} marks streamed ones, and none is marked."]
    return []


def _dashed(column: Column) -> Flags:
    """Envoy writes a dash for a value that it does not have."""
    return as_flags(pc.equal(as_text(column.cells), "-"))


def with_date(time: Column, date: Column) -> Column:
    """Some tables have the day in one column and the time of day in another."""
    clock = as_text(time.cells)
    if as_flags(pc.match_substring_regex(clock.slice(0, 25), r"^\s*\d\d?:\d\d")).sum() * 2 <= min(len(clock), 25):
        return time
    days = pc.replace_substring_regex(as_text(date.cells), r"[ T]00:00:00(\.0*)?$", "")
    return replace(time, cells=pc.binary_join_element_wise(days, clock, " "))


def parsed(text: Any) -> Any:
    """The object or list in a cell, or else its text. Exports may encode it twice."""
    value: Any = text
    for _ in range(2) if isinstance(text, str) else ():
        if isinstance(value, str) and value.lstrip().startswith(("{", "[", '"{', '"[')):
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
    return value


def dig(value: Any, path: str) -> Any:
    if not path or not isinstance(value, dict):
        return None
    if path in value:
        return value[path]
    head, _, rest = path.partition(".")
    return dig(parsed(value.get(head)), rest) if rest else None


def _all_kinds(usage: Any, side: str) -> Any:
    """Langfuse keeps cached and reasoning tokens apart from `input` and `output`, unless the total says otherwise."""
    if not isinstance(usage, dict):
        return None
    try:
        counts = {name: float(count) for name, count in usage.items() if count is not None}
    except (TypeError, ValueError, OverflowError):
        return usage.get(side)
    if counts.get("total") == counts.get("input", 0) + counts.get("output", 0):
        return counts.get(side, 0) if counts["total"] else counts.get(side)
    parts = [count for name, count in counts.items() if side in name]
    return sum(parts) if parts else None


def _text_cells(values: Iterator[Any]) -> pa.ChunkedArray:
    texts = (None if value is None else str(value).encode(errors="replace") for value in values)
    return pa.chunked_array([pa.array(texts, pa.string())])


def _first(role: str, candidates: list[Column]) -> Column:
    """Counts, flags and texts may come from another column in each row. Labels may not: a team is not a user."""
    if len(candidates) == 1:
        return candidates[0]
    candidates = [column for column in candidates if not blank(column.cells).all()] or candidates
    best = candidates[0]
    for other in candidates[1:] if role in (*COUNTS, "stream", *TEXT_OF.values()) else ():
        best = replace(best, cells=pc.if_else(blank(best.cells), as_text(other.cells), as_text(best.cells)))
    return best


def _requests_only(columns: Columns, kind: str | None, notes: list[str]) -> Columns:
    """A gateway's log also has tools, agents, embeddings and calls that never reached a model."""
    reasons = {}
    kinds = columns.pop("kind", None)
    if kinds is not None and not blank(kinds.cells).all():
        reasons[f"are not {kind or 'calls that generate text'}"] = ~of_kinds(kinds, kind or "")
    elif kind and kind not in AUDIO_KINDS:
        reasons[f"have output tokens, so are not {kind}"] = answered(columns)
    if "cached" in columns:
        cells = as_text(columns.pop("cached").cells).fill_null("")
        hits = [text for text in cells.unique().to_pylist() if key(text) in ("true", "t", "1")]
        reasons["were answered from the gateway's cache"] = as_flags(pc.is_in(cells, pa.array(hits, pa.string())))
    uncounted = {role: blank(columns[role].cells) | _dashed(columns[role]) for role in COUNTS if role in columns}
    if not kind:
        inputs, outputs = uncounted.values()
        reasons["have no token counts, as with failed calls and tools"] = inputs & outputs
        reasons["have only one of the two token counts, as with embeddings and broken streams"] = inputs | outputs
    elif kind not in AUDIO_KINDS:
        reasons["have no token counts, as with failed calls"] = uncounted["input_tokens"]
    first = next(iter(columns.values()))
    kept = np.ones(len(first.cells), bool)
    for reason, rows in reasons.items():
        if count := int((rows & kept).sum()):
            notes.append(f"Left out {count:,} of {len(kept):,} rows, which {reason}.")
            kept &= ~rows
    if len(kept) and not kept.any():
        wanted = f"for {kind}" if kind else "with token counts"
        raise NoCallsError(f"{first.origin.source} has no request {wanted}. {' '.join(notes)}")
    return {role: column.keep(kept) for role, column in columns.items()}
