"""What every container hands over: the wanted columns as they were stored, and where each row came from."""

import csv
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from replayer.core.errors import InputError
from replayer.core.tables import Flags, Ints
from replayer.traces.sources import Source

DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 100
NOT_A_VALUE = "[...]"
_NAMED_ROWS = 10


class UnclearError(InputError):
    """The file reads two ways, and a flag would settle it."""


class MissingColumnsError(InputError):
    """The file lacks the columns that are wanted, or they cannot be told from others."""

    def __init__(self, message: str, lacking: Sequence[str] = (), present: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.lacking, self.present = tuple(lacking), tuple(present)  # roles, and the file's columns


class BadRows(InputError):
    """Some rows have one kind of fault. The message is about the first."""

    def __init__(self, message: str, column: "Column", positions: Ints) -> None:
        super().__init__(message)
        self.column_name, self.counted_in, self.positions = column.name, column.origin.counted_in, positions


@dataclass
class Skipped:
    """The bad rows of a file. Their places reach reports; their content, which may be a prompt, does not."""

    allowed: bool = False
    count: int = 0
    places: list[str] = field(default_factory=list)
    first: str = ""

    def add(self, source: Source, place: str, problem: str) -> None:
        self._add(f"{source}, {place}{problem}", [place], 1)

    def add_rows(self, bad: BadRows) -> None:
        places = [f"{bad.counted_in} {at} ({shown(bad.column_name)})" for at in bad.positions[:_NAMED_ROWS]]
        self._add(str(bad), places, len(bad.positions))

    def _add(self, message: str, places: list[str], count: int) -> None:
        if not self.allowed:
            raise InputError(f"{message} To leave out such rows, add --skip-bad-rows.") from None
        self.first = self.first or message
        self.count += count
        self.places = (self.places + places)[:_NAMED_ROWS]

    def require_few(self, good_rows: int) -> None:
        if self.count > good_rows:
            raise InputError(f"{self.first} Most rows are bad ({self.count:,}), which is too many to skip.")

    def notes(self, source: Source) -> list[str]:
        if not self.count:
            return []
        more = f" and {self.count - len(self.places):,} more" if self.count > len(self.places) else ""
        rows = "row" if self.count == 1 else "rows"
        return [f"Skipped {self.count:,} bad {rows} of {source}: {', '.join(self.places)}{more}."]


class Slot(NamedTuple):
    """What a column is wanted for."""

    role: str
    rank: int = 0  # among the columns that could fill the role
    # Or `label` (few distinct texts), `ids` (lists), `object` (anything, as JSON or text), or `loose` (a value of a
    # column that may be about something else, so that a list or an object is only NOT_A_VALUE).
    form: str = "value"
    inside: str = ""  # a path within an object


class CsvHeader(NamedTuple):
    names: list[str]
    delimiter: str
    line: int


def split_line(line: str, delimiter: str) -> list[str]:
    """Its cells, or none if it is not CSV."""
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return []


def find_header(lines: Iterable[str], count_missing: Callable[[list[str]], int]) -> CsvHeader:
    """The first line and delimiter that give all the wanted names, or else the nearest miss.

    It goes by names, since titles and decimal commas mislead a sniffer that counts delimiters.
    """
    misses = []
    for number, line in enumerate(lines, 1):
        for delimiter in DELIMITERS if line.strip() else ():
            header = CsvHeader(split_line(line, delimiter), delimiter, number)
            if not (missing := count_missing(header.names)):
                return header
            misses.append(((missing, len(header.names) <= 1), header))
    return min(misses, key=itemgetter(0))[1] if misses else CsvHeader([], ",", 0)


class Picker(ABC):
    """Says which columns of a container to read."""

    @abstractmethod
    def pick(self, names: Sequence[str], source: Source) -> dict[Slot, str]: ...

    @abstractmethod
    def count_missing(self, names: Sequence[str]) -> int:
        """How many of the required columns are not among these."""

    def fits(self, names: Iterable[str]) -> bool:
        return not self.count_missing(list(names))

    def header(self, lines: Iterable[str]) -> CsvHeader:
        return find_header(lines, self.count_missing)

    def late_keys(self, names: Sequence[str]) -> Mapping[Slot, str]:
        """Keys that are wanted even if a file's first records, which have `names`, lack them."""
        return {}


@dataclass(frozen=True)
class RowOrigin:
    source: Source
    positions: Ints  # each row's line in the file, or for Parquet its row, counted from 1
    counted_in: str = "line"
    delimiter: str | None = None


@dataclass(frozen=True)
class Column:
    name: str  # as the file spells it
    cells: pa.ChunkedArray
    origin: RowOrigin

    def keep(self, rows: Flags) -> "Column":
        return Column(self.name, self.cells.filter(rows), replace(self.origin, positions=self.origin.positions[rows]))

    def refuse(self, row: int, problem: str, kind: type[InputError] = InputError) -> NoReturn:
        """For a doubt about the whole column, which leaving out rows would only hide."""
        raise kind(self._message(row, problem))

    def _message(self, row: int, problem: str) -> str:
        value = self.cells[row].as_py() if not pa.types.is_temporal(self.cells.type) else self._time_text(row)
        if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
            value = int(value)
        if value is None or (isinstance(value, str) and not value.strip()):
            what = "the value is missing. Fill it in or remove the row."
        else:
            what = f"{shown(value)} {problem}"
        place = f"{self.origin.counted_in} {self.origin.positions[row]}"
        return f"{self.origin.source}, {place}, column {shown(self.name)}: {what}"

    def require(self, good: Flags, problem: str) -> None:
        if not good.all():
            raise BadRows(self._message(int(good.argmin()), problem), self, self.origin.positions[~good])

    def _time_text(self, row: int) -> object:
        # Python's datetime cannot hold every time that Arrow can.
        return self.cells.slice(row, 1).cast(pa.string())[0].as_py()


Columns = dict[str, Column]  # by role


@dataclass(frozen=True)
class RawTable:
    names: Sequence[str]  # every column of the file
    columns: dict[Slot, Column]  # the wanted ones
    notes: tuple[str, ...] = ()


def by_value(cells: pa.ChunkedArray, convert: Callable[[pa.Array], pa.Array]) -> pa.ChunkedArray:
    """Converts each distinct value once. `convert` sees no nulls."""
    coded = cells.dictionary_encode().unify_dictionaries()
    converted = convert(coded.chunk(0).dictionary)
    return pa.chunked_array([converted.take(chunk.indices) for chunk in coded.chunks])


def as_flags(mask: pa.ChunkedArray) -> Flags:
    return np.asarray(mask.fill_null(False))


def as_text(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return cells.cast(pa.string())


def blank(cells: pa.ChunkedArray) -> Flags:
    if is_text(cells) or pa.types.is_dictionary(cells.type):
        return as_flags(pc.equal(pc.utf8_trim_whitespace(as_text(cells).fill_null("")), ""))
    return as_flags(cells.is_null(nan_is_null=True))


def is_text(cells: pa.ChunkedArray) -> bool:
    return bool(cells.type == pa.string())


def shown(value: object) -> str:
    """Text from a file, made safe for a terminal and short enough for a message."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
