"""A pandas DataFrame, read as a Parquet file with the same columns would be."""

import json
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from replayer.core.tables import Trace
from replayer.traces.cells import Picker, RawTable, RowOrigin
from replayer.traces.parquet import typed_column
from replayer.traces.sources import InMemory, Source


def read_frame(data: InMemory, source: Source, picker: Picker) -> RawTable:
    frame = pd.DataFrame(data.rows if isinstance(data, Trace) else data)
    names, index = list(map(str, frame.columns)), frame.index
    columns = {name: frame.iloc[:, place] for place, name in enumerate(names)}
    # pandas users often keep the time in the index.
    timed = isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex)
    for level, label in enumerate(index.names):
        if (label is not None or timed) and (name := "time" if label is None else str(label)) not in columns:
            names, columns[name] = [name, *names], pd.Series(index.get_level_values(level))
    origin = RowOrigin(source, np.arange(len(frame)), counted_in="position")
    wanted = picker.pick(names, source)
    return RawTable(
        names, {slot: typed_column(name, _cells(columns[name]), slot, origin) for slot, name in wanted.items()}
    )


def _cells(column: "pd.Series[Any]") -> pa.ChunkedArray:
    try:
        return pa.table({"cells": column})["cells"]
    except (pa.ArrowException, OverflowError, UnicodeError):  # mixed types, which go on as text, like a CSV file's
        texts = column.astype(object).map(_text, na_action="ignore")
        return pa.chunked_array([pa.array(texts, pa.string(), from_pandas=True)])


def _text(value: object) -> bytes:
    return (json.dumps(value, default=str) if isinstance(value, list | dict) else str(value)).encode(errors="replace")
