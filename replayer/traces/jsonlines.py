"""JSON Lines. Arrow parses tidy blocks; the json module takes the rest and names what is wrong."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.json

from replayer.core.errors import InputError
from replayer.core.tables import Ints
from replayer.traces.cells import Column, Origin, Table, shown
from replayer.traces.layouts import OPTIONAL, key, wanted_columns
from replayer.traces.sharing import BLOCKS_TYPE, NOT_IDS, as_ids
from replayer.traces.text import blocks, count_line_ends

_SAMPLE_RECORDS = 100
# JSON at the very start, or a record further down: a broken first line should be reported as broken JSON.
_OPENING = re.compile(r'\A\s*(\{|\[\s*[{\]])|^[ \t]*\{"[^",\n]+":', re.MULTILINE)
_SURROGATE = re.compile("[\ud800-\udfff]")


class _Number(str):
    """A number as it was written, so that a label or a message keeps its digits."""


# An object becomes a tuple of pairs, since a dict would hide a repeated key.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple, parse_int=_Number, parse_float=_Number, parse_constant=_Number)
_Pairs = tuple[tuple[str, object], ...]


def looks_like_json(head: str) -> bool:
    return bool(_OPENING.search(head))


def read_json_lines(file: TextIO, path: Path) -> Table:
    texts = (text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text for text in blocks(file))
    first = next(texts)
    spellings: dict[str, str] = {}
    examples: dict[str, object] = {}
    for _, pairs in islice(_records(first, 0, path), _SAMPLE_RECORDS):
        for name, value in pairs:
            spellings.setdefault(key(name), name)
            if value is not None:
                examples.setdefault(key(name), value)
    names = list(spellings.values())
    # An optional key may first appear on any line.
    wanted = {role: choices[0] for role, choices in OPTIONAL.items()} | wanted_columns(names, path)
    schema = pa.schema({name: _likely_type(role, examples.get(key(name))) for role, name in wanted.items()})

    chunks: dict[str, list[pa.Array]] = {role: [] for role in wanted}
    positions, lines_read = [], 0
    for block in chain([first], texts):
        line_count = count_line_ends(block.encode()) + (block[-1] != "\n")
        part, lines = _parse_tidy(block, line_count, schema), np.arange(line_count) + lines_read + 1
        if part is None:
            part, lines = _parse_untidy(block, schema, lines_read, path)
        for role, name in wanted.items():
            cells = part[name].cast(pa.string()).dictionary_encode() if role in OPTIONAL else part[name]
            chunks[role] += cells.chunks
        positions.append(lines)
        lines_read += line_count

    origin = Origin(path, np.concatenate(positions))
    columns = {
        role: Column(name, _joined(chunks[role]), origin)
        for role, name in wanted.items()
        if name in names or any(chunk.null_count < len(chunk) for chunk in chunks[role])
    }
    return Table(names, columns)


def _likely_type(role: str, example: object) -> pa.DataType:
    if role == "blocks":
        return BLOCKS_TYPE
    if isinstance(example, _Number):
        return pa.int64() if role in OPTIONAL else pa.float64()
    return pa.bool_() if role == "stream" and not isinstance(example, str) else pa.string()


def _joined(chunks: list[pa.Array]) -> pa.ChunkedArray:
    if len({chunk.type for chunk in chunks}) > 1:
        chunks = [chunk.cast(pa.string()) for chunk in chunks]
    return pa.chunked_array(chunks)


def _parse_tidy(block: str, line_count: int, schema: pa.Schema) -> pa.Table | None:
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
    for name in schema.names:
        if table[name].null_count and (lowered != data or not name.islower()):
            quoted = f'"{name}"'.encode()
            if lowered.count(quoted.lower()) != data.count(quoted):
                return None
    return table if len(table) == line_count else None


def _parse_untidy(block: str, schema: pa.Schema, lines_before: int, path: Path) -> tuple[pa.Table, Ints]:
    """The block's rows with every value as text, and their lines."""
    keys = {key(name): name for name in schema.names}
    types = {field.name: BLOCKS_TYPE if field.type == BLOCKS_TYPE else pa.string() for field in schema}
    rows, positions = [], []
    for number, pairs in _records(block, lines_before, path):
        row: dict[str, object] = {}
        for spelling, value in pairs:
            if (name := keys.get(key(spelling))) is None:
                continue
            if name in row:
                problem = "the key is a duplicate. Remove one of the two."
            elif types[name] == BLOCKS_TYPE and value is not None:
                with suppress(ValueError):
                    if isinstance(value, list):
                        row[name] = as_ids(value)
                        continue
                problem = f"{shown(value)} {NOT_IDS}"
            elif isinstance(value, list | tuple):
                problem = f"{shown(value if isinstance(value, list) else dict(value))} is not a single value."
            elif isinstance(value, str) and _SURROGATE.search(value):
                problem = f"{shown(value)} holds half of a Unicode character."
            else:
                row[name] = None if value is None else json.dumps(value) if isinstance(value, bool) else str(value)
                continue
            raise InputError(f"{path}, line {number}, column {shown(spelling)}: {problem}")
        rows.append(row)
        positions.append(number)
    return pa.Table.from_pylist(rows, pa.schema(types)), np.array(positions, np.int64)


def _records(block: str, lines_before: int, path: Path) -> Iterator[tuple[int, _Pairs]]:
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
        if not isinstance(record, tuple):
            way_out = " To convert a JSON array: jq -c '.[]' FILE" if line[0] == "[" else ""
            raise InputError(f"{path}, line {number}: {shown(line)} {problem}. Write one whole object a line.{way_out}")
        yield number, record
