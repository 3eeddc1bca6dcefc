"""CSV and its relatives. Arrow parses it, but lets an open quote swallow rows and keeps a quote that follows a space.

So a block in which a line is not simply a row goes to the csv module, which also tells the line of a fault.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from replayer.core.errors import InputError
from replayer.core.tables import Ints
from replayer.traces.cells import HEADER_WITHIN_LINES, Column, CsvHeader, Picker, RawTable, RowOrigin, Skipped, shown
from replayer.traces.roles import key
from replayer.traces.sources import Source
from replayer.traces.text import BLOCK_CHARS, blocks, count_line_ends

_CODED_TEXT = pa.dictionary(pa.int32(), pa.string())
_PADDING = '\ufeff" \t'  # an export that was joined to another keeps its byte-order mark


class _Headings:
    """The header and the titles above it, which come again wherever one export was joined to another."""

    def __init__(self, header: CsvHeader, wanted: Iterable[str], titles: list[str], source: Source) -> None:
        self._keys, self._wanted, self._source = list(map(key, header.names)), set(map(key, wanted)), source
        self._titles, self._title_lines = set(map(_letters, titles)) - {""}, len(titles)
        # Columns that go by their number have no header to repeat.
        self.words = {name.strip(_PADDING).lower() for name in header.names if _letters(name)}
        self.repeats: list[int] = []

    def is_header(self, row: list[str], number: int) -> bool:
        if self.words.isdisjoint(cell.strip(_PADDING).lower() for cell in row if len(cell) < 200):
            return False
        if (keys := list(map(key, row))) == self._keys:
            self.repeats.append(number)
            return True
        if self._wanted <= set(keys):
            raise InputError(
                f"{self._source}, line {number}: a second header has other columns than the first, or another order. "
                "Save each export as a file of its own, and name them all."
            )
        return False

    def repeats_title(self, lines: list[str], at: int) -> bool:
        """Whether that line is like a title of the first header, and as close above another."""
        if not self._titles or _letters(lines[at]) not in self._titles:
            return False
        return any(key(line) == "".join(self._keys) for line in lines[at + 1 : at + 1 + self._title_lines])


def _letters(text: str) -> str:
    """What two exports' titles share, though their dates differ."""
    return re.sub(r"[\W\d_]+", "", text)


def read_delimited(file: TextIO, source: Source, picker: Picker, skipped: Skipped) -> RawTable:
    header = picker.header(islice(iter(lambda: file.readline(BLOCK_CHARS), ""), HEADER_WITHIN_LINES))
    wanted = picker.pick(header.names, source)
    file.seek(0)
    above = [file.readline(BLOCK_CHARS) for _ in range(header.line)]
    headings = _Headings(header, wanted.values(), above[:-1], source)
    # Columns go by position, since the names of those we ignore may repeat.
    places = {slot: str(header.names.index(name)) for slot, name in wanted.items()}
    plain = {place for slot, place in places.items() if slot.form != "label"}
    schema = pa.schema({place: pa.string() if place in plain else _CODED_TEXT for place in places.values()})
    parts, positions, lines_read = [schema.empty_table()], [np.empty(0, np.int64)], header.line
    for block in blocks(file):
        part = _parse_by_arrow(block, header, schema, headings)
        if part is None:
            part, lines, lines_read = _parse_by_row(block, file, header, schema, headings, lines_read, source, skipped)
        else:
            lines = np.arange(len(part)) + lines_read + 1
            lines_read += len(part)
        parts.append(part)
        positions.append(lines)
    table = pa.concat_tables(parts)
    origin = RowOrigin(source, np.concatenate(positions), delimiter=header.delimiter)
    notes: tuple[str, ...] = (
        (f"The header is on line {header.line}; what is above it was skipped.",) if header.line > 1 else ()
    )
    if repeats := headings.repeats:
        notes += (f"The header comes again on line {repeats[0]}, so {len(repeats) + 1} exports were read as one.",)
    return RawTable(header.names, {slot: Column(wanted[slot], table[at], origin) for slot, at in places.items()}, notes)


def _parse_by_arrow(block: str, header: CsvHeader, schema: pa.Schema, headings: _Headings) -> pa.Table | None:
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
    times = table.column(0).cast(pa.string())
    may_be_blank = pc.min(pc.binary_length(times)).as_py() == 0 or pc.any(pc.utf8_is_space(times)).as_py()
    words = pc.utf8_lower(pc.utf8_trim(times, _PADDING))
    may_be_header = pc.any(pc.is_in(words, pa.array(headings.words, pa.string()))).as_py()
    return None if may_be_blank or may_be_header else table


def _parse_by_row(
    block: str,
    rest: TextIO,
    header: CsvHeader,
    schema: pa.Schema,
    headings: _Headings,
    lines_before: int,
    source: Source,
    skipped: Skipped,
) -> tuple[pa.Table, Ints, int]:
    """The block's rows, their lines, and the last line read: a quoted cell may run on into `rest`."""
    csv.field_size_limit(max(csv.field_size_limit(), BLOCK_CHARS))  # an ignored column may hold whole prompts
    lines = io.StringIO(block, newline="").readlines()
    rows, positions, read = [], [], 0

    def feed() -> Iterator[str]:
        nonlocal read
        while read < len(lines) or (line := rest.readline()):
            if read == len(lines):
                lines.append(line)
            read += 1
            yield lines[read - 1].removeprefix("\ufeff")

    def new_reader() -> Iterator[list[str]]:
        return csv.reader(feed(), delimiter=header.delimiter, skipinitialspace=True, strict=True)

    reader = new_reader()
    while (start := read) < len(lines):
        number = lines_before + start + 1
        try:
            row = next(reader)
        except csv.Error:
            problem = f"a quote is not closed where its cell ends, in {shown(lines[start].strip())}"
            skipped.add(source, f"line {number}", f": {problem}. Close it, and double any quote inside a cell.")
            read, reader = start + 1, new_reader()  # the lines that it swallowed are rows of their own
            continue
        if not "".join(row).strip() or headings.is_header(row, number):
            continue
        if headings.repeats_title(lines, start):
            continue
        if len(row) != len(header.names):
            fault = (
                f"Column {shown(header.names[len(row)])} is missing: complete the row or remove it."
                if len(row) < len(header.names)
                else f"Put quotes around any cell that holds {header.delimiter!r}."
            )
            problem = f"the header has {len(header.names)} columns, but this row has {len(row)}"
            skipped.add(source, f"line {number}", f": {problem}: {shown(lines[start].strip())}. {fault}")
            continue
        rows.append(row)
        positions.append(number)
    table = pa.table({str(place): [row[place] for row in rows] for place in map(int, schema.names)}, schema)
    return table, np.array(positions, np.int64), lines_before + read
