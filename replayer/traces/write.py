"""A plan's rows as a footprint file."""

import json
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from replayer.core.errors import InputError
from replayer.core.prefixes import Prefixes
from replayer.core.tables import EXTRAS, LABELS
from replayer.core.text import escaped
from replayer.traces.labels import guard
from replayer.traces.layouts import SIZES
from replayer.traces.plan_columns import prefix_paths
from replayer.traces.reading import AUDIO_KINDS, KINDS

_FIELDS = ("timestamp_ms", "tenant", "scenario", "model", "input_tokens", "output_tokens", "stream", "priority")
_EXTRAS = ("session", "think_s", "prefix_tokens", "cancel_tokens")
_BATCH_ROWS = 250_000


def write_footprints(rows: pd.DataFrame, path: Path, prefixes: Prefixes | None = None) -> None:
    """Writes JSON Lines, CSV or Parquet, by extension. The file appears whole or not at all."""
    writers = {
        ".jsonl": _write_json_lines,
        ".ndjson": _write_json_lines,
        ".csv": _write_csv,
        ".parquet": _write_parquet,
    }
    write = writers.get(path.suffix.lower())
    if not write:
        raise InputError(f"{path}: the extension chooses the format. End the name in .jsonl, .csv or .parquet.")
    draft = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            write(_footprints(rows, prefixes), file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror or error}. Choose another place.") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def _labels(values: "pd.Categorical[str]") -> pa.Array:
    codes = values.codes.astype(np.int32)
    texts = pa.array([str(label) for label in values.categories.tolist()], pa.string())
    return pa.DictionaryArray.from_arrays(codes, texts, mask=codes < 0)


def _footprints(rows: pd.DataFrame, prefixes: Prefixes | None) -> pa.Table:
    columns = {"timestamp_ms": pa.array(np.rint(rows["due_s"].to_numpy(np.float64) * 1e6) / 1000)}
    for name in _FIELDS[1:]:
        if name in LABELS:
            columns[name] = _labels(pd.Categorical(rows[name]))
        else:
            columns[name] = pa.array(rows[name], pa.bool_() if name == "stream" else pa.int64())
    for name in _EXTRAS:
        if name in rows:
            values = rows[name].to_numpy()
            columns[name] = pa.array(values, mask=np.isnan(values) if name == "think_s" else values == EXTRAS[name])
    if "kind" in rows:
        columns["kind"] = _labels(pd.Categorical(rows["kind"]).set_categories(pd.Index(KINDS)))
        if rows["kind"].isin(AUDIO_KINDS).any():  # a reader believes these kinds only beside this column
            columns["audio_s"] = pa.array(np.zeros(len(rows)))
    columns |= {name: pa.array(rows[name].to_numpy()) for name in SIZES if name in rows}
    if "history" in rows and "think_s" in rows:
        columns["waits_for_answer"] = pa.array(rows["think_s"].notna())
        columns["carries_history"] = pa.array(rows["history"], pa.bool_())
    if "task" in rows:
        alone = rows["task"].to_numpy() < 0
        columns |= {name: pa.array(rows[name].to_numpy(), mask=alone) for name in ("task", "call")}
        columns["after"] = _labels(_after(rows))
    if prefixes:
        columns["prefix_path"] = _labels(prefix_paths(rows, prefixes))
    return pa.table(columns)


def _after(rows: pd.DataFrame) -> "pd.Categorical[str]":
    """Without the calls that a window has cut off, which a reader would refuse as missing."""
    texts = np.full(len(rows), None)
    if "after" in rows:
        tasks = rows["task"].tolist()
        present = set(zip(tasks, rows["call"].tolist(), strict=True))
        for row, text in enumerate(rows["after"].tolist()):
            if text:
                texts[row] = " ".join(call for call in text.split() if (tasks[row], int(call)) in present) or None
    return pd.Categorical(texts)


def _write_parquet(table: pa.Table, file: BinaryIO) -> None:
    pq.write_table(table, file)


def _write_csv(table: pa.Table, file: BinaryIO) -> None:
    def quote(label: str) -> str:
        # Semicolons and tabs are quoted too: some spreadsheets split on them, which could expose a formula.
        cell = guard(escaped(label))
        return '"' + cell.replace('"', '""') + '"' if any(mark in cell for mark in ',;\t"\r\n') else cell

    file.write(f"{','.join(table.column_names)}\n".encode())
    file.writelines(_lines(table, ["", *[","] * (table.num_columns - 1)], "\n", quote, null=""))


def _write_json_lines(table: pa.Table, file: BinaryIO) -> None:
    before = [f'{", " if place else "{"}"{name}": ' for place, name in enumerate(table.column_names)]
    file.writelines(_lines(table, before, "}\n", json.dumps, null="null"))


def _lines(table: pa.Table, before: list[str], end: str, quote: Callable[[str], str], null: str) -> Iterator[pa.Buffer]:
    """The text of the rows, a batch at a time. Each distinct label is quoted once, and Arrow joins the rest."""
    if not len(table):
        return
    coded = [field.name for field in table.schema if pa.types.is_dictionary(field.type)]
    quoted = {name: pa.array(map(quote, table[name].chunk(0).dictionary.to_pylist()), pa.string()) for name in coded}
    for batch in table.to_batches(_BATCH_ROWS):
        pieces = []
        for name, opening in zip(table.column_names, before, strict=True):
            cells = quoted[name].take(batch[name].indices) if name in coded else batch[name].cast(pa.string())
            pieces += [opening, cells.fill_null(null)]
        lines = pc.binary_join_element_wise(*pieces, end, "")
        yield pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")[0].as_buffer()
