"""Parquet. Only the wanted columns are read."""

import gzip
import io
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from replayer.core.errors import InputError
from replayer.traces.cells import Column, Origin, Table, shown
from replayer.traces.layouts import OPTIONAL, wanted_columns
from replayer.traces.sharing import BLOCKS_TYPE

MAGIC = b"PAR1"


def read_parquet(file: io.BufferedIOBase, path: Path) -> Table:
    file.seek(0)
    # Parquet is read from its end, and gzip cannot jump there.
    with pa.BufferReader(file.read()) if isinstance(file, gzip.GzipFile) else pa.OSFile(bytes(path)) as source:
        try:
            schema = pq.ParquetFile(source).schema_arrow
            names = schema.names
            wanted = wanted_columns(names, path)
            labels = [name for role, name in wanted.items() if role in OPTIONAL]
            coded = [name for name in labels if not pa.types.is_nested(schema.field(name).type)]
            table = pq.ParquetFile(source, read_dictionary=coded).read(list(wanted.values()))
            table.validate(full=True)
        except (pa.ArrowException, OSError, UnicodeDecodeError, KeyError) as error:
            raise InputError(
                f"{path} is a Parquet file that is damaged or cut short ({shown(str(error))}). Copy or export it again."
            ) from None
    origin = Origin(path, np.arange(1, len(table) + 1), counted_in="row")
    return Table(names, {role: _column(name, table[name], role, origin) for role, name in wanted.items()})


def _column(name: str, cells: pa.ChunkedArray, role: str, origin: Origin) -> Column:
    """The column as numbers, times or plain text, which is all that later steps know."""
    kind = cells.type
    if role == "blocks":
        with suppress(pa.ArrowException):
            cells = cells if pa.types.is_string(kind) else cells.cast(BLOCKS_TYPE)
        keep = True
    elif role in OPTIONAL:
        keep = pa.types.is_dictionary(kind) and kind.value_type == pa.string()
    else:
        keep = pa.types.is_integer(kind) or pa.types.is_floating(kind)
        keep |= role == "time" and (pa.types.is_timestamp(kind) or pa.types.is_duration(kind))
    try:
        return Column(name, cells if keep else cells.cast(pa.string()), origin)
    except pa.ArrowException:
        raise InputError(
            f"{origin.path}, column {shown(name)}: its type {shown(str(kind))} holds neither numbers nor text."
        ) from None
