"""From a file to a Trace: find the container, read its columns, and put the rows in order."""

from pathlib import Path

import numpy as np
import pandas as pd

from replayer.core.errors import InputError, suggest
from replayer.core.tables import Trace
from replayer.traces.cells import Table
from replayer.traces.delimited import read_delimited
from replayer.traces.jsonlines import looks_like_json, read_json_lines
from replayer.traces.labels import lookalike_notes, read_flags, read_labels
from replayer.traces.layouts import nearest_layout
from replayer.traces.numbers import read_counts
from replayer.traces.parquet import MAGIC, read_parquet
from replayer.traces.text import as_text, open_bytes
from replayer.traces.times import PER_SECOND, read_arrivals


def read_trace(path: str | Path, time_unit: str | None = None) -> Trace:
    """The requests in a CSV, JSON Lines or Parquet file. `time_unit` (s, ms, us, ns) is that of numeric times."""
    if time_unit is not None and time_unit not in PER_SECOND:
        raise InputError(f"Unknown time unit {time_unit!r}. {suggest(time_unit, PER_SECOND)}")
    table = _read_table(Path(path))
    # Each column is dropped once it is converted, since its text is the larger part of the memory used.
    columns = table.columns
    if not len(columns["time"].cells):
        raise InputError(f"{path} has column names but no rows. Check the export.")
    arrival_s, time_note = read_arrivals(columns.pop("time"), table.names, time_unit)
    notes = [time_note, *table.notes]
    values: dict[str, object] = {"arrival_s": arrival_s}
    for role in ("input_tokens", "output_tokens"):
        values[role] = read_counts(columns.pop(role))
    if "stream" in columns:
        values["stream"] = read_flags(columns.pop("stream"))
    for role, column in columns.items():
        values[role] = labels = read_labels(column)
        notes += lookalike_notes(column.name, labels)

    rows = pd.DataFrame(values, copy=False)
    if not rows["arrival_s"].is_monotonic_increasing:
        rows = rows.take(np.argsort(arrival_s, kind="stable")).reset_index(drop=True)
    return Trace(rows, str(path), nearest_layout(table.names)[0].name, tuple(notes))


def _read_table(path: Path) -> Table:
    with open_bytes(path) as file:
        if not path.is_file():
            raise InputError(f"{path} is a pipe or a device. Save the trace to a file first.")
        if file.read(len(MAGIC)) == MAGIC:
            return read_parquet(file, path)
        with as_text(file, path) as text:
            head = text.read(65536)
            if not head.strip():
                raise InputError(f"{path} is empty. Check the export.")
            text.seek(0)
            return read_json_lines(text, path) if looks_like_json(head) else read_delimited(text, path)
