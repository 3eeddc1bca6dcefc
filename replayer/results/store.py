"""Runs on disk.

A finished run is `requests.parquet` and `gaps.parquet`. Until both are whole it is `plan.parquet` and a journal,
which read back as the same Run, so nothing is lost whenever the writer stops.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from replayer.core.errors import InputError, NoAnswerError
from replayer.core.journal import Journal, read_info, read_journal
from replayer.core.latency import LATENCIES, latency_s
from replayer.core.outcome import Outcome
from replayer.core.records import FORMAT, SEARCH_FORMAT
from replayer.core.tables import OBSERVED, Floats, Gaps, Plan, Run, RunInfo, planned_rows, run_info, run_rows

_REQUESTS, _GAPS, _PLAN, _JOURNAL = "requests.parquet", "gaps.parquet", "plan.parquet", "rows.journal"
_BESIDE = ("metrics", "replica_metrics", "answers")  # the tables of a Run that it may lack
_GAP_SCHEMA = pa.schema({"request_id": pa.int64(), "gaps_us": pa.list_(pa.uint32())})
_ROW_GROUP = 1 << 16
_LATENCY_COLUMNS = {f"{metric}_ms": metric for metric in LATENCIES}


class _FileMetadata(msgspec.Struct):
    format: int
    info: RunInfo


def check_format(number: object, path: Path) -> None:
    if number not in (FORMAT, SEARCH_FORMAT):
        raise InputError(
            f"{path} is in format {number!r}, and this version reads up to {SEARCH_FORMAT}. Upgrade replayer."
        )


def refuse_to_overwrite(path: Path) -> None:
    if path.exists():
        raise InputError(f"{path} exists, and is not overwritten. Choose another --out.")
    if not path.parent.is_dir():
        raise InputError(f"{path} cannot be written: there is no folder {path.parent}. Choose another --out.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A place to write that becomes `path` only once it is whole."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def begin_run(folder: Path, plan: Plan) -> Journal:
    folder.mkdir(parents=True, exist_ok=True)
    journal = Journal(folder / _JOURNAL)
    try:
        journal.flush()
        _write_rows(folder / _PLAN, planned_rows(plan), run_info(plan, ending="killed", timestamps="user"))
    except OSError as error:
        journal.close()
        raise NoAnswerError(f"Cannot save the plan in {folder}: {error}. Free some space, or change --out.") from None
    return journal


def end_run(folder: Path, journal: Journal, info: RunInfo) -> Run:
    """Turn the journal into a finished run. If the disk has no room for that, the journal stays and the run says so."""
    full = msgspec.structs.replace(info, ending="disk_full")
    if journal.flush():
        journal.seal(info)
        with suppress(OSError):
            return save_run(folder, _journal_run(folder, info))
    journal.seal(full)
    return _journal_run(folder, full)


def save_run(folder: Path, run: Run) -> Run:
    """Returns the same run, now reading its gaps from the saved file."""
    folder.mkdir(parents=True, exist_ok=True)
    with (
        replacing(folder / _GAPS) as draft,
        pq.ParquetWriter(draft, _GAP_SCHEMA, compression="zstd", use_dictionary=False) as writer,
    ):
        for gaps in run.gaps():
            lists = pa.ListArray.from_arrays(gaps.offsets.astype(np.int32), gaps.gaps_us)
            writer.write_table(pa.table([gaps.request_id, lists], schema=_GAP_SCHEMA))
    _write_rows(folder / _REQUESTS, _with_latencies(run.rows), run.info)
    for name in (_PLAN, _JOURNAL):
        (folder / name).unlink(missing_ok=True)
    return with_table(folder, Run(run.rows, _saved_gaps(folder / _GAPS), run.info), "metrics", run.metrics)


def with_table(folder: Path, run: Run, name: str, table: pd.DataFrame | None) -> Run:
    """The run, with this table if it can be saved beside it."""
    if table is not None and len(table):
        with suppress(OSError), replacing(folder / f"{name}.parquet") as draft:
            pq.write_table(pa.Table.from_pandas(table, preserve_index=False, nthreads=1), draft)
            return replace(run, **{name: table})  # type: ignore[arg-type]
    return run


def holds_run(folder: Path) -> bool:
    return (folder / _REQUESTS).exists() or (folder / _PLAN).exists()


def load_run(folder: Path) -> Run:
    run = _load_requests(folder)
    for name in _BESIDE:
        if (path := folder / f"{name}.parquet").exists():
            with _reading(path) as file:
                run = replace(run, **{name: file.read(use_threads=False).to_pandas(use_threads=False)})
    return run


def _load_requests(folder: Path) -> Run:
    if (folder / _REQUESTS).exists():
        rows, info = _read_rows(folder / _REQUESTS)
        for name in OBSERVED.keys() - set(rows.columns):  # a column that came after this file was written
            rows[name] = pd.Series(None, rows.index, OBSERVED[name])
        return Run(rows, _saved_gaps(folder / _GAPS), info)
    try:
        return _journal_run(folder, read_info(folder / _JOURNAL))
    except (OSError, IndexError) as error:
        raise InputError(f"{folder / _JOURNAL} is missing, damaged or not part of this result: {error}") from None


def _journal_run(folder: Path, info: RunInfo | None) -> Run:
    planned, killed = _read_rows(folder / _PLAN)
    path, size = folder / _JOURNAL, len(planned)
    columns: dict[str, Any] = {"due_s": np.full(size, np.nan)}
    codes: dict[str, dict[str | None, int]] = {"outcome": {Outcome.NOT_SENT.value: 0}}
    codes |= {name: {None: 0} for name in ("error", "replica")}
    for name, dtype in OBSERVED.items():
        whole = not dtype.startswith("float")
        columns[name] = np.full(size, 0 if name in codes else -1 if whole else np.nan, np.int32 if whole else dtype)
    for batch in read_journal(path):
        ids = np.array([row.request_id for row in batch])
        for name, column in columns.items():
            values = list(map(attrgetter(name), batch))
            if name in codes:
                column[ids] = [codes[name].setdefault(value, len(codes[name])) for value in values]
            else:
                numbers = np.array(values, dtype=float)
                column[ids] = np.nan_to_num(numbers, nan=-1) if column.dtype == np.int32 else numbers
    for name, column in columns.items():
        if name in codes:
            labels = pd.Index([label for label in codes[name] if label is not None], dtype="str")
            columns[name] = pd.Categorical.from_codes(column - (None in codes[name]), labels)
        elif column.dtype == np.int32:
            columns[name] = pd.arrays.IntegerArray(column, column < 0)
    columns["due_s"] = np.where(np.isnan(columns["due_s"]), planned["due_s"], columns["due_s"])

    def gaps() -> Iterator[Gaps]:
        for batch in read_journal(path):
            if rows := [row for row in batch if row.gaps_us]:
                offsets = np.cumsum([0, *(len(row.gaps_us) // 4 for row in rows)])
                values = np.frombuffer(b"".join(row.gaps_us for row in rows), "<u4")
                yield Gaps(np.array([row.request_id for row in rows]), offsets, values)

    return Run(run_rows(planned, columns), gaps, info or killed)


def _with_latencies(rows: pd.DataFrame) -> pd.DataFrame:
    """For those who read the file themselves. As in the summary, only a success has latencies."""

    def column(name: str) -> Floats:
        return rows[name].to_numpy(float, na_value=np.nan)

    ok = rows["outcome"] == Outcome.OK.value
    rows = rows.copy(deep=False)
    for name, metric in _LATENCY_COLUMNS.items():
        rows[name] = np.where(ok, 1000 * latency_s(metric, column), np.nan)
    return rows


def _write_rows(path: Path, rows: pd.DataFrame, info: RunInfo) -> None:
    schema = pa.Schema.from_pandas(rows, preserve_index=False)
    schema = schema.with_metadata({**schema.metadata, b"replayer": msgspec.json.encode(_FileMetadata(FORMAT, info))})
    with replacing(path) as draft, pq.ParquetWriter(draft, schema, compression="zstd") as writer:
        for start in range(0, len(rows), _ROW_GROUP):
            part = rows.iloc[start : start + _ROW_GROUP]
            writer.write_table(pa.Table.from_pandas(part, schema, preserve_index=False, nthreads=1))


@contextmanager
def _reading(path: Path) -> Iterator[Any]:
    try:
        with pq.ParquetFile(path) as file:
            yield file
    except (OSError, pa.ArrowException, KeyError, msgspec.DecodeError) as error:
        raise InputError(f"{path} is missing, damaged or not part of a result: {error}") from None


def _read_rows(path: Path) -> tuple[pd.DataFrame, RunInfo]:
    with _reading(path) as file:
        stamp = (file.schema_arrow.metadata or {})[b"replayer"]
        check_format(msgspec.json.decode(stamp)["format"], path)
        names = [name for name in file.schema_arrow.names if name not in _LATENCY_COLUMNS]
        rows = file.read(names, use_threads=False).to_pandas(use_threads=False)
        return rows, msgspec.json.decode(stamp, type=_FileMetadata).info


def _saved_gaps(path: Path) -> Callable[[], Iterator[Gaps]]:
    def gaps() -> Iterator[Gaps]:
        with _reading(path) as file:
            for group in range(file.num_row_groups):
                table = file.read_row_group(group, use_threads=False)
                lists = table["gaps_us"].combine_chunks()
                yield Gaps(
                    table["request_id"].to_numpy(), lists.offsets.to_numpy().astype(np.int64), lists.values.to_numpy()
                )

    return gaps
