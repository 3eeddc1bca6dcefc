"""What every container hands over: the wanted columns as they were stored, and where each row came from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np
import pyarrow as pa

from replayer.core.errors import InputError
from replayer.core.tables import Flags, Ints


@dataclass(frozen=True)
class Origin:
    path: Path
    positions: Ints  # each row's line in the file, or for Parquet its row, counted from 1
    counted_in: str = "line"
    delimiter: str | None = None


@dataclass(frozen=True)
class Column:
    name: str  # as the file spells it
    cells: pa.ChunkedArray
    origin: Origin

    def refuse(self, row: int, problem: str) -> NoReturn:
        value = self.cells[row].as_py() if not pa.types.is_temporal(self.cells.type) else self._time_text(row)
        if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
            value = int(value)
        if value is None or (isinstance(value, str) and not value.strip()):
            what = "the value is missing. Fill it in or remove the row."
        else:
            what = f"{shown(value)} {problem}"
        place = f"{self.origin.counted_in} {self.origin.positions[row]}"
        raise InputError(f"{self.origin.path}, {place}, column {shown(self.name)}: {what}")

    def require(self, good: Flags, problem: str) -> None:
        if not good.all():
            self.refuse(int(good.argmin()), problem)

    def _time_text(self, row: int) -> object:
        # Python's datetime cannot hold every time that Arrow can.
        return self.cells.slice(row, 1).cast(pa.string())[0].as_py()


@dataclass(frozen=True)
class Table:
    names: Sequence[str]  # every column of the file
    columns: dict[str, Column]  # the wanted ones, by their role
    notes: tuple[str, ...] = ()


def by_value(cells: pa.ChunkedArray, convert: Callable[[pa.Array], pa.Array]) -> pa.ChunkedArray:
    """Converts each distinct value once. `convert` sees no nulls."""
    coded = cells.dictionary_encode().unify_dictionaries()
    converted = convert(coded.chunk(0).dictionary)
    return pa.chunked_array([converted.take(chunk.indices) for chunk in coded.chunks])


def as_flags(mask: pa.ChunkedArray) -> Flags:
    return np.asarray(mask.fill_null(False))


def is_text(cells: pa.ChunkedArray) -> bool:
    return bool(cells.type == pa.string())


def shown(value: object) -> str:
    """Text from a file, made safe for a terminal and short enough for a message."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
