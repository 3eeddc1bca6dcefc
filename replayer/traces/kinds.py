"""Rows that are more than text generation: their kind, and their items, images and seconds of audio.

These columns have common names, so one that the user has not named is used only if its values fit.
"""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from replayer.core.errors import InputError
from replayer.core.tables import Flags, Floats, Ints
from replayer.traces.cells import BadRows, Column, Columns, as_flags, as_text, blank, by_value, shown
from replayer.traces.labels import read_labels
from replayer.traces.layouts import COUNTS, SIZES
from replayer.traces.numbers import read_counts, read_numbers
from replayer.traces.reading import AUDIO_KINDS, ITEM_KINDS, KINDS
from replayer.traces.roles import TraceColumns, key

_MOST_AUDIO_S = 7 * 86_400
_UNITS = {"items": "item", "images": "image", "image_width": "pixel", "image_height": "pixel", "media_tokens": "token"}
# What gateways and routes call each kind. Text generation is "".
_WORDS = {
    "": "generation generate chat generatecontent generatecontentstream anthropicmessages messages "
    "completion completions textcompletion chatcompletion chatcompletions responses",
    "embeddings": "embeddings embedding embed",
    "rerank": "rerank reranking",
    "transcriptions": "transcriptions transcription transcribe audiotranscriptions",
    "realtime": "realtime",
}
_KIND_OF = {word: kind for kind, words in _WORDS.items() for word in words.split()} | {"": ""}


def _kind_named(text: str) -> str | None:
    """LiteLLM puts an "a" before the asynchronous calls."""
    word = key(re.sub(r"^\s*/?v\d/", "", text))
    return _KIND_OF.get(word, _KIND_OF.get(word.removeprefix("a")))


def of_kinds(column: Column, *kinds: str) -> Flags:
    cells = as_text(column.cells).fill_null("")
    chosen = [text for text in cells.unique().to_pylist() if _kind_named(text) in kinds]
    return as_flags(pc.is_in(cells, pa.array(chosen, pa.string())))


def answered(columns: Columns) -> Flags:
    """The rows that have output tokens."""
    if "output_tokens" not in columns:
        return np.zeros(_length(columns), bool)
    return _above_zero(columns["output_tokens"])


def _above_zero(column: Column) -> Flags:
    return as_flags(pc.match_substring_regex(as_text(column.cells), "[1-9]"))


def _length(columns: Columns) -> int:
    return len(next(iter(columns.values())).cells)


def _uncounted(columns: Columns, role: str) -> Flags:
    return blank(columns[role].cells) if role in columns else np.ones(_length(columns), bool)


def _zeroed(column: Column, rows: Flags) -> Column:
    return replace(column, cells=pc.if_else(pa.array(rows), "0", as_text(column.cells))) if rows.any() else column


def settle_kinds(columns: Columns, picker: TraceColumns) -> list[str]:
    """Leaves the rows and columns that apply, with a zero for each count or size that a row does not need."""
    notes: list[str] = []
    if not _length(columns) or not (picker.kind or columns.keys() & {"kind", *SIZES}):
        return notes
    if "kind" in columns and not _gives_kinds(columns, picker, notes):
        del columns["kind"]
    if picker.kind:
        _keep_kind(columns, picker.kind, notes)
    elif "audio_s" in columns:
        _find_transcriptions(columns, "audio_s" in picker.stated, notes)
    none = np.zeros(_length(columns), bool)
    batched, heard = (of_kinds(columns["kind"], *k) if "kind" in columns else none for k in (ITEM_KINDS, AUDIO_KINDS))
    # A row of an unknown kind is refused for that, and not for the counts that it lacks.
    text = of_kinds(columns["kind"], "") if "kind" in columns else ~none
    if count := int((batched & answered(columns)).sum()):
        notes.append(f"The output tokens of {count:,} rows are ignored, since embeddings and rerank have none.")
    for role, optional in zip(COUNTS, (~text & ~batched, ~text), strict=True):
        if role not in columns and optional.all():
            columns[role] = replace(columns["kind"], name=role, cells=pa.chunked_array([none.astype(np.int64)]))
        elif role in columns:
            unused = batched if role == "output_tokens" else none
            columns[role] = _zeroed(columns[role], unused | (optional & blank(columns[role].cells)))
    applies = {"items": batched, "audio_s": heard, "images": text}
    for role in SIZES:
        pictured = _above_zero(columns["images"]) if "images" in columns else none
        rows = applies.get(role, pictured | heard if role == "media_tokens" else pictured)
        if (column := columns.pop(role, None)) is not None and rows.any():
            column = _zeroed(column, ~rows | blank(column.cells))
            if role in picker.stated or "kind" in columns or _holds_sizes(role, column, notes):
                columns[role] = column
    return notes


def _gives_kinds(columns: Columns, picker: TraceColumns, notes: list[str]) -> bool:
    if "kind" in picker.stated:
        return True
    column = columns["kind"]
    if not (named := of_kinds(column, *KINDS)).any() or picker.kind:
        return bool(named.any())
    # A transcript has tokens too, so only its audio tells it from text generation.
    silent = of_kinds(column, *ITEM_KINDS) if "audio_s" in columns else named
    if (silent & answered(columns)).any():
        reason = "rows of those kinds have output tokens"
    elif not of_kinds(column, "", *KINDS).all() and not (named & _uncounted(columns, "output_tokens")).any():
        reason = "some of its values name no API"
    else:
        return True
    name = shown(column.name)
    notes.append(f"Column {name} is not used, since {reason}. If it gives the kind, add --column kind={name}.")
    return False


def _keep_kind(columns: Columns, kind: str, notes: list[str]) -> None:
    if (column := columns.get("kind")) is None:
        time = next(iter(columns.values()))
        columns["kind"] = Column("kind", pa.chunked_array([pa.repeat(kind, len(time.cells))]), time.origin)
    elif (others := of_kinds(column, "", *(each for each in KINDS if each != kind))).all():
        raise InputError(
            f"{column.origin.source} has no row of {kind} in column {shown(column.name)}. "
            f"To read every row as {kind}, add --column kind=-."
        )
    elif others.any():
        notes.append(f"Left out {others.sum():,} of {len(others):,} rows, which are not {kind}.")
        columns |= {role: each.keep(~others) for role, each in columns.items()}


def _find_transcriptions(columns: Columns, vouched: bool, notes: list[str]) -> None:
    """Among the rows that have audio and no kind. One with an answer may be a chat about its audio."""
    audio = columns["audio_s"]
    kinds = columns.get("kind") or replace(audio, cells=pa.chunked_array([pa.repeat("", len(audio.cells))]))
    rows = ~blank(audio.cells) & blank(kinds.cells)
    uncounted = rows & _uncounted(columns, "output_tokens")
    rows &= _above_zero(audio) | uncounted
    if not vouched and (chats := rows & answered(columns)).any():
        rows, name = uncounted, shown(audio.name)
        notes.append(
            f"Column {name} is not used on {chats.sum():,} rows that have output tokens. "
            f"If they are transcriptions, add --column audio_s={name}."
        )
    if rows.any() and (vouched or uncounted.any() or _holds_sizes("audio_s", _zeroed(audio, ~rows), notes)):
        notes.append(f"{rows.sum():,} rows have audio and no kind, so they are read as transcriptions.")
        columns["kind"] = replace(kinds, cells=pc.if_else(pa.array(rows), "transcriptions", as_text(kinds.cells)))


def _holds_sizes(role: str, column: Column, notes: list[str]) -> bool:
    try:
        _read_size(role, column)
    except InputError as error:
        # A column with no size at all is about something else, and needs no remark.
        if not isinstance(error, BadRows) or len(error.positions) < (as_text(column.cells).to_numpy() != "0").sum():
            name = shown(column.name)
            notes.append(
                f"Column {name} is not used, since some of its values are not sizes. "
                f"To be told which, add --column {role}={name}."
            )
        return False
    return True


def _read_size(role: str, column: Column) -> Ints | Floats:
    if role != "audio_s":
        return read_counts(column, _UNITS[role])
    seconds = read_numbers(column)
    column.require(seconds >= 0, "is negative, which a length of audio cannot be. Correct or remove the row.")
    column.require(seconds <= _MOST_AUDIO_S, "is over a week of audio. Give the length in seconds.")
    return seconds


def read_kinds(columns: Columns, input_tokens: Ints) -> dict[str, Any]:
    """Takes the settled columns of kinds and sizes, and gives those that some row has."""
    values: dict[str, Any] = {}
    if (column := columns.pop("kind", None)) is not None:
        column.require(
            of_kinds(column, "", *KINDS),
            f"is not a kind of request. Write {', '.join(KINDS)}, or nothing for text generation.",
        )
        named = by_value(
            as_text(column.cells), lambda texts: pa.array(map(_kind_named, texts.to_pylist()), pa.string())
        )
        if len((kinds := read_labels(replace(column, cells=named))).categories):
            values["kind"] = kinds
    for role in SIZES:
        if (column := columns.pop(role, None)) is not None and (sizes := _read_size(role, column)).any():
            values[role] = sizes
            if role == "media_tokens":
                column.require(sizes <= input_tokens, "is more than the input tokens, which include the media's.")
    return values
