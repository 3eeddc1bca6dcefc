"""The times and labels of a log whose rows someone else reads, by the rules for any trace."""

from array import array
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from replayer.traces.cells import Column, RawTable, RowOrigin, Skipped, Slot
from replayer.traces.layouts import COUNTS
from replayer.traces.parts import TraceFile, converted_part
from replayer.traces.reading import Reading
from replayer.traces.roles import TraceColumns
from replayer.traces.settle import dig, parsed
from replayer.traces.sources import Source

_ROLES = ("time", "date", "stream", "tenant", "scenario", "model", "priority", "region", "session", "trace_id")
_OF_GATEWAYS = ("kind", "cached", "first_token", "end")
_BATCH_CELLS = 100_000


class LogColumns:
    """`add` each request. The trace that `part` goes into has their numbers in its column `text`."""

    def __init__(self, source: Source, names: Sequence[str], reading: Reading) -> None:
        picker = TraceColumns.of(reading)
        self._source, self._names, self._reading = source, names, reading
        self.layout = picker.layout(names)
        self._slots = picker.places(names, (*_ROLES, *(_OF_GATEWAYS if self.layout.gateway else ()), *COUNTS))
        self.has_time, self.bodiless = Slot("time") in self._slots, 0
        self._paths = [(name, slot.inside) for slot, name in self._slots.items()]
        self._inputs = [(name, slot.inside) for slot, name in self._slots.items() if slot.role == "input_tokens"]
        self._ones = [1 for slot in self._slots if slot.role in COUNTS]
        self._cells: list[Any] = []  # row after row, since a list for each would keep the garbage collector busy
        self._chunks: list[list[pa.Array]] = []
        self._positions, self._numbers = array("q"), array("q")

    def uses(self, name: str) -> bool:
        return name in self._slots.values()

    def cells(self, row: Mapping[str, Any]) -> list[Any]:
        """The time comes first."""
        return _cells(row, self._paths)

    def input_tokens(self, row: Mapping[str, Any]) -> float | None:
        for cell in _cells(row, self._inputs):
            if cell is not None:
                with suppress(TypeError, ValueError, OverflowError):
                    return float(cell)
        return None

    def add(self, position: int, cells: list[Any], number: int) -> None:
        """The number is -1 for a request with no body. The others' lengths are the other reader's to give."""
        self.bodiless += number < 0
        self._cells += cells
        if number >= 0 and self._ones:
            self._cells[-len(self._ones) :] = self._ones
        self._positions.append(position)
        self._numbers.append(number)
        if len(self._cells) >= _BATCH_CELLS:
            self._pack()

    def _pack(self) -> None:
        self._chunks.append([_as_text(self._cells[i :: len(self._paths)]) for i in range(len(self._paths))])
        self._cells = []

    def part(self, counted_in: str, skipped: Skipped) -> TraceFile:
        if self._cells:
            self._pack()
        origin = RowOrigin(self._source, np.array(self._positions), counted_in)
        columns = {
            Slot(slot.role, slot.rank, "label"): Column(
                f"{name}.{slot.inside}".rstrip("."), pa.chunked_array(chunks), origin
            )
            for (slot, name), chunks in zip(self._slots.items(), zip(*self._chunks, strict=True), strict=True)
        }
        numbers = np.array(self._numbers)
        ones = pa.array(np.ones_like(numbers), mask=numbers < 0).cast(pa.string())
        made = {role: ones for role in COUNTS if all(slot.role != role for slot in columns)} | {"text": numbers}
        columns |= {Slot(role): Column(role, pa.chunked_array([each]), origin) for role, each in made.items()}
        return converted_part(RawTable(self._names, columns), self._source, self._reading, skipped)


def _cells(row: Mapping[str, Any], paths: Sequence[tuple[str, str]]) -> list[Any]:
    return [dig(parsed(row.get(name)), inside) if inside else row.get(name) for name, inside in paths]


def _as_text(cells: Sequence[Any]) -> pa.Array:
    """Arrow is quicker, but would write large floats as if they had been rounded."""
    with suppress(pa.ArrowException, UnicodeError, OverflowError, TypeError):
        if (typed := pa.array(cells)).type in (pa.string(), pa.int64(), pa.bool_(), pa.null()):
            return typed.cast(pa.string())
    return pa.array([None if cell is None else str(cell).encode(errors="replace") for cell in cells], pa.string())
