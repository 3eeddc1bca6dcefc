"""From a file to a Trace: find the container, read its columns, and put the rows in order."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from replayer.core.errors import InputError, suggest
from replayer.core.tables import LABELS, Trace
from replayer.traces.cells import Table
from replayer.traces.delimited import read_delimited
from replayer.traces.jsonlines import looks_like_json, read_json_lines
from replayer.traces.labels import lookalike_notes, read_flags, read_labels
from replayer.traces.layouts import nearest_layout
from replayer.traces.numbers import read_counts, read_pauses
from replayer.traces.parquet import MAGIC, read_parquet
from replayer.traces.sharing import linked_sessions, read_prefixes
from replayer.traces.text import as_text, open_bytes, read_text
from replayer.traces.times import PER_SECOND, read_arrivals
from replayer.traces.weka import looks_like_weka, read_weka


def read_trace(path: str | Path, time_unit: str | None = None) -> Trace:
    """The requests in a CSV, JSON Lines or Parquet file. `time_unit` (s, ms, us, ns) is that of numeric times."""
    if time_unit is not None and time_unit not in PER_SECOND:
        raise InputError(f"Unknown time unit {time_unit!r}. {suggest(time_unit, PER_SECOND)}")
    table = _read_table(Path(path))
    # Each column is dropped once it is converted, since its text is the larger part of the memory used.
    columns = table.columns
    if not len(columns["time"].cells):
        raise InputError(f"{path} has column names but no rows. Check the export.")
    arrival_s, start_unix_s, time_note = read_arrivals(columns.pop("time"), table.names, time_unit)
    notes = [time_note, *table.notes]
    values: dict[str, Any] = {"arrival_s": arrival_s}
    for role in ("input_tokens", "output_tokens"):
        values[role] = read_counts(columns.pop(role))
    if "stream" in columns:
        values["stream"] = read_flags(columns.pop("stream"))
    blocks, thinking = columns.pop("blocks", None), columns.pop("think_s", None)
    labels = {role: read_labels(column) for role, column in columns.items()}
    turns, parents, scopes = (labels.pop(role, None) for role in ("turn_id", "parent_id", "scope"))
    if turns is not None and parents is not None:
        labels.setdefault("session", linked_sessions(turns, parents))
    notes += [note for role in LABELS if role in labels for note in lookalike_notes(columns[role].name, labels[role])]
    values |= labels
    if thinking:
        values["think_s"] = read_pauses(thinking)
    prefixes = None
    if blocks:
        within = np.zeros(len(arrival_s), np.int64) if scopes is None else scopes.codes.astype(np.int64)
        prefixes, nodes, note = read_prefixes(blocks, values["input_tokens"], within)
        values |= {"prefix": nodes} if prefixes else {}
        notes.append(note)

    rows = pd.DataFrame(values, copy=False)
    if not rows["arrival_s"].is_monotonic_increasing:
        rows = rows.take(np.argsort(arrival_s, kind="stable")).reset_index(drop=True)
    return Trace(rows, str(path), nearest_layout(table.names)[0].name, tuple(notes), prefixes, start_unix_s)


def read_lengths(path: str | Path) -> Trace:
    """The pairs of lengths in a trace, or in a CSV file that has a layout's two counts and no time."""
    try:
        rows = read_trace(path).rows
    except InputError as error:
        rows = _timeless(Path(path), error)
    rows = rows.loc[rows["output_tokens"] > 0, ["input_tokens", "output_tokens"]]
    if not len(rows):
        raise InputError(f"{path} has no row with output tokens.")
    return Trace(rows.assign(arrival_s=0.0), str(path), "lengths")


def _timeless(path: Path, as_trace: InputError) -> pd.DataFrame:
    head, _, body = read_text(path).partition("\n")
    layout, missing = nearest_layout(head.split(","))
    if missing != [layout.time]:
        raise as_trace from None
    timed = f"{layout.time},{head}\n" + "".join(f"0,{line}\n" if line.strip() else "\n" for line in body.split("\n"))
    columns = read_delimited(io.StringIO(timed), path).columns
    return pd.DataFrame({side: read_counts(columns[side]) for side in ("input_tokens", "output_tokens")})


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
            if looks_like_weka(head):
                return read_weka(text, path)
            return read_json_lines(text, path) if looks_like_json(head) else read_delimited(text, path)
