"""A file's rows as whole objects, one at a time, for readers that need all of a row and cannot hold the file twice."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, NamedTuple, NoReturn, TextIO

import msgspec
import pyarrow as pa

from replayer.core.errors import InputError
from replayer.traces.cells import HEADER_WITHIN_LINES, Skipped, find_header
from replayer.traces.documents import MAX_CHARS
from replayer.traces.jsonlines import looks_like_json
from replayer.traces.parquet import open_parquet
from replayer.traces.sources import Source
from replayer.traces.text import BLOCK_CHARS, MAX_LINE_BYTES, as_text, open_bytes

Numbered = Iterator[tuple[int, Any]]
Fits = Callable[[list[str]], bool]  # whether these are the names of a row

_BETWEEN = re.compile(r"[\s\ufeff,]*")
_TEXT_LINE = re.compile(r'"((?:[^"\\\n]|\\.)*)" *(?:\n|\Z)')
_BATCH_ROWS = 1024
_HEAD_BYTES = 2**20


class Records(NamedTuple):
    counted_in: str
    rows: Numbered
    is_table: bool = False  # every row has every column, whether or not it applies


@contextmanager
def open_records(source: Source, fits: Fits, skipped: Skipped, *, sample: bool = False) -> Iterator[Records]:
    """JSON Lines, JSON, Parquet or CSV. A `sample` is of the first rows, and is quick however large the file is."""
    with open_bytes(source, head_only=sample) as file:
        if not source.path.is_file():
            raise InputError(f"{source} is a device, not a file. Save the requests to a file first.")
        if file.read(4) == b"PAR1":
            with open_parquet(file, source) as parquet:
                batches = parquet(buffer_size=_HEAD_BYTES, pre_buffer=False).iter_batches(
                    _BATCH_ROWS, use_threads=False
                )
                yield Records("row", enumerate((row for batch in batches for row in _listed(batch)), 1), True)
            return
        sample = sample and b'"payloads"' not in file.read(4096)  # AIPerf's inputs.json is one object, however long
        file.seek(0)
        with as_text(io.BytesIO(_head(file)) if sample else file, source, newline=None) as text:
            head = text.read(65536).lstrip("\ufeff \t\n")
            text.seek(0)
            if head.startswith("[") or re.match(r'\{\s*\n|\{.*\n\s*("[^"\n]*"\s*:|[\]}])', head):
                yield Records("line", _unwrapped(_values(text, source), fits))
            elif looks_like_json(head) or ((first := _TEXT_LINE.match(head)) and not fits([first[1]])):
                yield Records("line", _unwrapped(_lines(text, source, skipped), fits))
            else:
                yield Records("line", _table(text, source, fits, skipped), True)


def _head(file: io.BufferedIOBase) -> bytes:
    """Enough for a first row that holds images. It ends between characters."""
    data = file.read(_HEAD_BYTES)
    if len(data) < _HEAD_BYTES or b"\0" in data[:4096]:
        return data
    return (data + file.readline(MAX_LINE_BYTES)).rstrip(bytes(range(0x80, 0x100)))


def _listed(batch: pa.RecordBatch) -> list[Any]:
    return [_without_nulls(row) for row in batch.to_pylist(maps_as_pydicts="lossy")]


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object every key that any object in its column has."""
    if type(value) is dict:
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if type(value) is list else value


def _lines(text: TextIO, source: Source, skipped: Skipped) -> Numbered:
    decode = msgspec.json.Decoder().decode
    for number, line in enumerate(text, 1):
        try:
            yield number, decode(line)
        except (ValueError, RecursionError):
            # Files joined end to end keep each one's byte-order mark.
            if line := line.strip().lstrip("\ufeff"):
                try:
                    yield number, _DECODER.decode(line)
                except (ValueError, RecursionError) as error:
                    skipped.add(source, f"line {number}", f": {_invalid(error)} Write one whole object on each line.")


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is no number in JSON")


_DECODER = json.JSONDecoder(parse_constant=_no_constant)


def _invalid(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')} at character {error.colno})."
    return f"not valid JSON ({'it is nested too deeply' if isinstance(error, RecursionError) else error})."


def _values(text: TextIO, source: Source) -> Numbered:
    """The items of an array, or objects that span lines, each with the line that it starts on."""
    buffer, at, line, in_array = "", 0, 1, False
    while True:
        start = _BETWEEN.match(buffer, at).end()  # type: ignore[union-attr]  # it always matches
        line, at = line + buffer.count("\n", at, start), start
        if buffer.startswith("]" if in_array else "[", at):
            at, in_array = at + 1, not in_array
            continue
        try:
            value, end = _DECODER.raw_decode(buffer, at)
        except json.JSONDecodeError as error:
            cut_short = error.pos > len(buffer) - 16 or error.msg.startswith("Unterminated")
            if len(buffer) - at > MAX_CHARS:
                raise InputError(f"{source} has an object of over 1 GiB. Write one request on each line.") from None
            if cut_short and (more := text.read(max(BLOCK_CHARS, len(buffer) - at))):
                buffer, at = buffer[at:] + more, 0
                continue
            if at == len(buffer) and not in_array:
                return
            line += buffer.count("\n", at, error.pos)
            raise InputError(f"{source}, line {line}: {_invalid(error)} Correct it.") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{source}, line {line}: {_invalid(error)} Correct it.") from None
        yield line, value
        line, at = line + buffer.count("\n", at, end), end


def _unwrapped(rows: Numbered, fits: Fits) -> Numbered:
    """A file of one object may hold its rows in a list, as in {"data": [...]}."""
    first = list(islice(rows, 2))
    if len(first) == 1 and isinstance(whole := first[0][1], dict) and not fits(list(whole)):
        for inner in whole.values():
            if isinstance(inner, list) and inner and isinstance(inner[0], dict) and fits(list(inner[0])):
                first = [(first[0][0], row) for row in inner]
    yield from first
    yield from rows


def _table(text: TextIO, source: Source, fits: Fits, skipped: Skipped) -> Numbered:
    header = find_header(islice(text, HEADER_WITHIN_LINES), lambda names: not fits(names))
    if not fits(header.names):
        yield header.line, dict.fromkeys(header.names, "")
        return
    text.seek(0)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    reader = csv.reader(islice(text, header.line, None), delimiter=header.delimiter, skipinitialspace=True, strict=True)
    number = header.line + 1
    try:
        for cells in reader:
            if any(cells[len(header.names) :]):
                skipped.add(source, f"line {number}", ": it has more cells than the header. Put its text in quotes.")
            elif (
                any(cell.strip(" \t`") for cell in cells) and [cell.lstrip("\ufeff") for cell in cells] != header.names
            ):
                yield number, {name: _typed(cell) for name, cell in zip(header.names, cells, strict=False) if cell}
            number = header.line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{source}, line {number}: not valid CSV ({error}). Check its quotes.") from None


def _typed(cell: str) -> Any:
    """A cell that holds a list or an object, as exports write messages."""
    if cell.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(cell)
    return cell
