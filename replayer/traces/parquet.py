"""Parquet. Only the wanted columns are read."""

import io
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from replayer.core.errors import InputError
from replayer.traces.cells import NOT_A_VALUE, Column, Picker, RawTable, RowOrigin, Skipped, Slot, shown
from replayer.traces.documents import read_values
from replayer.traces.sharing import BLOCKS_TYPE
from replayer.traces.sources import Source
from replayer.traces.text import require_likely_ratio


@contextmanager
def open_parquet(file: io.BufferedIOBase, source: Source) -> Iterator[Callable[..., pq.ParquetFile]]:
    """Gives what opens it, with any of ParquetFile's options. A failure to read it becomes an InputError."""
    file.seek(0)
    # Parquet is read from its end, and a compressed stream cannot jump there.
    is_plain = isinstance(getattr(file, "raw", None), io.FileIO)
    with pa.OSFile(bytes(source.path)) if is_plain else pa.BufferReader(file.read()) as data:
        try:
            stated = pq.ParquetFile(data).metadata
            encoded = sum(stated.row_group(group).total_byte_size for group in range(stated.num_row_groups))
            # A run of equal values is stored once, but each of a row's three numbers takes eight bytes when read.
            require_likely_ratio(source, max(encoded, 24 * stated.num_rows), source.path.stat().st_size, "Parquet")
            yield partial(pq.ParquetFile, data)
        except MemoryError:  # Arrow's is also an ArrowException
            raise
        except (pa.ArrowException, OSError, UnicodeDecodeError, KeyError) as error:
            raise InputError(
                f"{source} is a Parquet file that is damaged or cut short ({shown(str(error))}). Copy it again."
            ) from None


def read_parquet(file: io.BufferedIOBase, source: Source, picker: Picker, skipped: Skipped) -> RawTable:
    with open_parquet(file, source) as parquet:
        schema = parquet().schema_arrow
        names = schema.names
        if not picker.fits(names) and not {"requests", "turns", "spans", "attributes"}.isdisjoint(names):
            records = parquet().read().to_pylist()
            return read_values(records, source, picker, skipped)
        wanted = picker.pick(names, source)
        labels = [name for slot, name in wanted.items() if slot.form == "label"]
        coded = [name for name in labels if not pa.types.is_nested(schema.field(name).type)]
        table = parquet(read_dictionary=coded).read(list(dict.fromkeys(wanted.values())))
        table.validate(full=True)
    origin = RowOrigin(source, np.arange(1, len(table) + 1), counted_in="row")
    return RawTable(names, {slot: typed_column(name, table[name], slot, origin) for slot, name in wanted.items()})


def typed_column(name: str, cells: pa.ChunkedArray, slot: Slot, origin: RowOrigin) -> Column:
    """The column as numbers, times or plain text, which is all that later steps know."""
    kind = cells.type
    if slot.form == "object" and pa.types.is_nested(kind):
        values = (dict(each) if each and pa.types.is_map(kind) else each for each in cells.to_pylist())
        cells = pa.chunked_array(
            [[None if each is None else json.dumps(each, default=str) for each in values]], pa.string()
        )
    if slot.form == "object":
        keep = False
    elif slot.form == "ids":
        with suppress(pa.ArrowException):
            cells = cells if pa.types.is_string(kind) else cells.cast(BLOCKS_TYPE)
        keep = True
    elif slot.form == "label":
        keep = pa.types.is_dictionary(kind) and kind.value_type == pa.string()
    else:
        keep = pa.types.is_integer(kind) or pa.types.is_floating(kind)
        keep |= slot.role == "time" and (pa.types.is_timestamp(kind) or pa.types.is_duration(kind))
    try:
        return Column(name, cells if keep else cells.cast(pa.string()), origin)
    except pa.ArrowException:
        if slot.form == "loose":
            return Column(name, pc.if_else(cells.is_valid(), NOT_A_VALUE, ""), origin)
        raise InputError(
            f"{origin.source}, column {shown(name)}: its type {shown(str(kind))} holds neither numbers nor text."
        ) from None
