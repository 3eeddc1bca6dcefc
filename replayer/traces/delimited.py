"""CSV and its relatives. Arrow parses tidy blocks; the csv module takes the rest and names what is wrong."""

import csv
import io
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from replayer.core.errors import InputError
from replayer.core.tables import Ints
from replayer.traces.cells import Column, Origin, Table, shown
from replayer.traces.layouts import OPTIONAL, nearest_layout, wanted_columns
from replayer.traces.text import BLOCK_CHARS, blocks, count_line_ends

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 100
_CODED_TEXT = pa.dictionary(pa.int32(), pa.string())


class _Header(NamedTuple):
    names: list[str]
    delimiter: str
    line: int


def read_delimited(file: TextIO, path: Path) -> Table:
    header = _find_header(file)
    wanted = wanted_columns(header.names, path)
    # Columns go by position, since the names of those we ignore may repeat. The time comes first.
    places = {role: str(header.names.index(name)) for role, name in wanted.items()}
    schema = pa.schema({place: _CODED_TEXT if role in OPTIONAL else pa.string() for role, place in places.items()})
    parts, positions, lines_read = [schema.empty_table()], [np.empty(0, np.int64)], header.line
    for block in blocks(file):
        part = _parse_tidy(block, header, schema)
        if part is None:
            part, lines, lines_read = _parse_untidy(block, file, header, schema, lines_read, path)
        else:
            lines = np.arange(len(part)) + lines_read + 1
            lines_read += len(part)
        parts.append(part)
        positions.append(lines)
    table = pa.concat_tables(parts)
    origin = Origin(path, np.concatenate(positions), delimiter=header.delimiter)
    notes = (f"The header is on line {header.line}; what is above it was skipped.",) if header.line > 1 else ()
    return Table(header.names, {role: Column(wanted[role], table[at], origin) for role, at in places.items()}, notes)


def _find_header(file: TextIO) -> _Header:
    """Reads up to the first line that names a layout's columns. Failing that, gives the nearest miss."""
    best, best_score = _Header([], ",", 0), (-4, False)
    for number in range(1, _HEADER_WITHIN_LINES + 1):
        line = file.readline(BLOCK_CHARS)
        for delimiter in _DELIMITERS if line.strip() else "":
            with suppress(csv.Error):
                names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                missing = nearest_layout(names)[1]
                if not missing:
                    return _Header(names, delimiter, number)
                if (score := (-len(missing), len(names) > 1)) > best_score:
                    best, best_score = _Header(names, delimiter, number), score
    return best


def _parse_tidy(block: str, header: _Header, schema: pa.Schema) -> pa.Table | None:
    """The block's rows, if each line is exactly one row."""
    data = block.encode() if block[-1] in "\r\n" else f"{block}\n".encode()
    if b'"' in data and f'{header.delimiter} "'.encode() in data:
        return None  # Arrow would keep these quotes as text
    # Arrow lets an open quote swallow all that follows. It would swallow this extra row too, and so be seen.
    sentinel = (header.delimiter * (len(header.names) - 1) + "\n").encode()
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data + sentinel),
            pyarrow.csv.ReadOptions(column_names=list(map(str, range(len(header.names))))),
            pyarrow.csv.ParseOptions(delimiter=header.delimiter),
            pyarrow.csv.ConvertOptions(column_types=schema, include_columns=schema.names, check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    table = table.slice(0, max(len(table) - 1, 0))
    if len(table) != count_line_ends(data):
        return None
    times = table.column(0)
    may_be_blank = pc.min(pc.binary_length(times)).as_py() == 0 or pc.any(pc.utf8_is_space(times)).as_py()
    return None if may_be_blank else table


def _parse_untidy(
    block: str, rest: TextIO, header: _Header, schema: pa.Schema, lines_before: int, path: Path
) -> tuple[pa.Table, Ints, int]:
    """The block's rows, their lines, and the last line read: a quoted cell may run on into `rest`."""
    csv.field_size_limit(max(csv.field_size_limit(), BLOCK_CHARS))  # an ignored column may hold whole prompts
    lines = io.StringIO(block, newline="").readlines()
    reader = csv.reader(chain(lines, rest), delimiter=header.delimiter, skipinitialspace=True, strict=True)
    rows, positions = [], []
    while reader.line_num < len(lines):
        start = reader.line_num
        number = lines_before + start + 1
        try:
            row = next(reader)
        except csv.Error:
            raise InputError(
                f"{path}, line {number}: a quote is not closed where its cell ends, in {shown(lines[start].strip())}. "
                "Close it, and double any quote inside a cell."
            ) from None
        if not "".join(row).strip():
            continue
        if len(row) != len(header.names):
            fault = (
                f"Column {shown(header.names[len(row)])} is missing: complete the row or remove it."
                if len(row) < len(header.names)
                else f"Put quotes around any cell that holds {header.delimiter!r}."
            )
            raise InputError(
                f"{path}, line {number}: the header has {len(header.names)} columns, but this row has {len(row)}: "
                f"{shown(lines[start].strip())}. {fault}"
            )
        rows.append(row)
        positions.append(number)
    table = pa.table({str(place): [row[place] for row in rows] for place in map(int, schema.names)}, schema)
    return table, np.array(positions, np.int64), lines_before + reader.line_num
