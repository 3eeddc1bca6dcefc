"""JSON Lines. Arrow parses it, but names no line in an error, and takes one spelling and one type for a key.

So a block that Arrow cannot read exactly goes record by record, the way that nested JSON does.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from replayer.core.tables import Ints
from replayer.traces.cells import NOT_A_VALUE, Column, Picker, RawTable, RowOrigin, Skipped, Slot, shown
from replayer.traces.layouts import COUNTS, SIZES
from replayer.traces.roles import first_spellings, key
from replayer.traces.sharing import BLOCKS_TYPE, NOT_IDS, as_ids
from replayer.traces.sources import Source
from replayer.traces.text import blocks, count_line_ends

_SAMPLE_RECORDS = 100
# JSON at the very start, or a record further down: a broken first line should be reported as broken JSON.
_REMARK_FIRST = re.compile(r"\s*(```|//|#).*\s+[\[{]\s*[{\"]")
_OPENING = re.compile(r'\A\s*(\{|\[\s*([{\[\]]|-?[\d.]+\s*[,\]]|null))|^[ \t]*\{"[^",\n]+":', re.MULTILINE)
_SURROGATE = re.compile("[\ud800-\udfff]")


class _Number(str):
    """A number as it was written, so that a label or a message keeps its digits."""


# An object becomes a tuple of pairs, since a dict would hide a repeated key.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple, parse_int=_Number, parse_float=_Number, parse_constant=_Number)
_Pairs = tuple[tuple[str, object], ...]


def looks_like_json(head: str) -> bool:
    return bool(_OPENING.search(head) or _REMARK_FIRST.match(head))


def read_json_lines(file: TextIO, source: Source, picker: Picker, skipped: Skipped) -> RawTable:
    texts = (text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text for text in blocks(file))
    first = next(texts)
    sample = islice(_records(first, 0, source, Skipped(skipped.allowed)), _SAMPLE_RECORDS)
    pairs = [pair for _, record in sample for pair in record]
    names = first_spellings(name for name, _ in pairs)
    examples = {key(name): value for name, value in reversed(pairs) if value is not None}
    wanted = picker.pick(names, source)
    # An optional key may first appear on any line.
    taken = {slot.role for slot in wanted if not slot.inside} | set(map(key, wanted.values()))
    wanted |= {slot: name for slot, name in picker.late_keys(names).items() if taken.isdisjoint((slot.role, key(name)))}
    schema = pa.schema({name: _likely_type(slot, examples.get(key(name))) for slot, name in wanted.items()})

    chunks: dict[Slot, list[pa.Array]] = {slot: [] for slot in wanted}
    positions, lines_read = [], 0
    for block in chain([first], texts):
        line_count = count_line_ends(block.encode()) + (block[-1] != "\n")
        part, lines = _parse_by_arrow(block, line_count, schema), np.arange(line_count) + lines_read + 1
        if part is None:
            part, lines = tabulate(_records(block, lines_read, source, skipped), "line", wanted, source, skipped)
        for slot, name in wanted.items():
            cells = part[name].cast(pa.string()) if slot.form in ("label", "object") else part[name]
            chunks[slot] += (cells.dictionary_encode() if slot.form == "label" else cells).chunks
        positions.append(lines)
        lines_read += line_count

    origin = RowOrigin(source, np.concatenate(positions))
    columns = {
        slot: Column(name, _joined(chunks[slot]), origin)
        for slot, name in wanted.items()
        if name in names or any(chunk.null_count < len(chunk) for chunk in chunks[slot])
    }
    return RawTable(list(dict.fromkeys([*names, *(column.name for column in columns.values())])), columns)


def _likely_type(slot: Slot, example: object) -> pa.DataType:
    if slot.form == "ids":
        return BLOCKS_TYPE
    if isinstance(example, _Number) or (example is None and slot.role in (*COUNTS, *SIZES) and slot.form != "object"):
        return pa.int64() if slot.form == "label" else pa.float64()
    return pa.bool_() if slot.role == "stream" and not isinstance(example, str) else pa.string()


def _joined(chunks: list[pa.Array]) -> pa.ChunkedArray:
    if len({chunk.type for chunk in chunks}) > 1:
        chunks = [chunk.cast(pa.string()) for chunk in chunks]
    return pa.chunked_array(chunks, None if chunks else pa.string())


def _parse_by_arrow(block: str, line_count: int, schema: pa.Schema) -> pa.Table | None:
    """The block's rows, if each line is one object with the expected spellings and types."""
    data = block.encode()
    codes = np.frombuffer(b"\n" + data, np.uint8)
    if (codes[1:][codes[:-1] == ord("\n")] != ord("{")).any():
        return None
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(data),
            parse_options=pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )
        table.validate(full=True)
    except pa.ArrowException:
        return None
    # Arrow matches keys exactly, so a null may hide a value under a key in another letter case.
    lowered = data.lower()
    doubted = [name for name in schema.names if table[name].null_count and (lowered != data or not name.islower())]
    # Most of the late keys are absent, which one search shows for all of them.
    absent = [
        name for name in doubted if table[name].null_count == len(table) and name.isascii() and name.isidentifier()
    ]
    if absent and not pc.match_substring_regex(pa.scalar(lowered), f'"({"|".join(absent).lower()})"').as_py():
        doubted = [name for name in doubted if name not in absent]
    for name in doubted:
        quoted = f'"{name}"'.encode()
        if (count := lowered.count(quoted.lower())) and count != data.count(quoted):
            return None
    return table if len(table) == line_count else None


def tabulate(
    records: Iterable[tuple[int, Iterable[tuple[str, object]]]],
    counted_in: str,
    wanted: Mapping[Slot, str],
    source: Source,
    skipped: Skipped,
) -> tuple[pa.Table, Ints]:
    """The wanted values of numbered records, as text, and the numbers of the records that were not skipped."""
    keys = {key(name): (name, slot.form) for slot, name in wanted.items()}
    rows, positions = [], []
    for number, pairs in records:
        row: dict[str, object] = {}
        for spelling, value in pairs:
            if (found := keys.get(key(spelling))) is None:
                continue
            name, form = found
            try:
                if name in row:
                    raise ValueError("the key is a duplicate. Remove one of the two.")
                row[name] = None if value is None else _cell(value, form)
            except (ValueError, RecursionError) as error:
                skipped.add(source, f"{counted_in} {number}", f", column {shown(spelling)}: {error}")
                break
        else:
            rows.append(row)
            positions.append(number)
    schema = pa.schema({name: BLOCKS_TYPE if slot.form == "ids" else pa.string() for slot, name in wanted.items()})
    return pa.Table.from_pylist(rows, schema), np.array(positions, np.int64)


def _cell(value: object, form: str) -> object:
    if form == "ids":
        with suppress(ValueError):
            if isinstance(value, list):
                return as_ids(value)
        raise ValueError(f"{shown(value)} {NOT_IDS}")
    if isinstance(value, list | tuple | dict):
        if form == "object":
            return json.dumps(_plain(value), default=str)
        if form == "loose":
            return NOT_A_VALUE
        raise ValueError(f"{shown(_plain(value))} is not a single value.")
    if isinstance(value, str) and _SURROGATE.search(value):
        if form in ("object", "loose"):
            return _SURROGATE.sub("?", value)
        raise ValueError(f"{shown(value)} holds half of a Unicode character.")
    return json.dumps(value) if isinstance(value, bool) else str(value)


def _plain(value: object) -> object:
    if isinstance(value, tuple):
        return {name: _plain(item) for name, item in value}
    return [_plain(item) for item in value] if isinstance(value, list) else value


def _records(block: str, lines_before: int, source: Source, skipped: Skipped) -> Iterator[tuple[int, _Pairs]]:
    for number, line in enumerate(block.split("\n"), lines_before + 1):
        # Files joined end to end keep each one's byte-order mark.
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        try:
            record = _DECODER.decode(line)
            problem = "is not a JSON object"
        except json.JSONDecodeError as error:
            record, problem = None, f"is not valid JSON ({error.msg.removesuffix(' at')} at character {error.colno})"
        except RecursionError:
            record, problem = None, "is nested too deeply"
        if isinstance(record, tuple):
            yield number, record
        else:
            skipped.add(source, f"line {number}", f": {shown(line)} {problem}. Write one whole object per line.")
