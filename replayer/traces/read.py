"""From files to a Trace: read each, put them on one clock, and put the rows in order."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from replayer.core.errors import InputError
from replayer.core.tables import Ints, Trace
from replayer.core.units import format_duration
from replayer.traces.cells import Skipped, UnclearError
from replayer.traces.containers import read_table
from replayer.traces.kinds import read_kinds, settle_kinds
from replayer.traces.langfuse import add_identities, split_export
from replayer.traces.layouts import COUNTS, SIZES
from replayer.traces.numbers import read_counts
from replayer.traces.parts import NoRowsError, TraceFile, read_part
from replayer.traces.plan_columns import read_plan_columns
from replayer.traces.reading import Reading
from replayer.traces.roles import TraceColumns
from replayer.traces.settle import settle
from replayer.traces.sharing import linked_sessions, prefix_tree
from replayer.traces.sources import Source, Sources, find_sources, in_memory, listed, one_download, public_name
from replayer.traces.spans import Span
from replayer.traces.tasks import read_tasks
from replayer.traces.times import MAX_DURATION_S
from replayer.traces.tokens import count_texts

_MAX_NOTES = 20


@one_download()
def read_trace(sources: Sources, reading: Reading | None = None) -> Trace:
    """The requests in a file, a folder, standard input (`-`), an address, a DataFrame, or several of those."""
    reading, names = reading or Reading(), listed(sources)
    for trace in map(in_memory, names):
        if isinstance(trace, Trace):
            if len(names) > 1:
                raise InputError("A Trace cannot be joined with other traces. Give their files, or give it alone.")
            return _checked(trace, reading)
    return _read_files(names, reading)


def _checked(trace: Trace, reading: Reading) -> Trace:
    """Its rows may have been filtered or edited since they were read."""
    if reading.time_unit or reading.date_order or reading.columns or reading.sheet:
        raise InputError("A Trace is already read. Give time_unit, date_order, column and sheet to load_trace instead.")
    if "arrival_s" not in trace.rows:
        raise InputError(f"The Trace of {trace.source} has no column 'arrival_s'.")
    rows, own = trace.rows, [name for name in ("kind", *SIZES) if name in trace.rows]
    if reading.kind and "kind" in rows and not len(rows := rows[rows["kind"] == reading.kind]):
        raise InputError(f"The Trace of {trace.source} has no row of {reading.kind}.")
    ordered = replace(trace, rows=rows.sort_values("arrival_s", kind="stable", ignore_index=True))
    # Its tasks were checked when it was read, and any part of a task is still a graph.
    columns = {"task": "-"} | {name: name for name in own}
    again = Reading(time_unit="s", columns=columns, allow_strays=reading.allow_strays, kind=reading.kind)
    checked = _read_files(listed(ordered), again).rows
    start_unix_s = trace.start_unix_s and trace.start_unix_s + float(ordered.rows["arrival_s"].iloc[0])
    rows = ordered.rows.drop(columns=own).assign(**{str(name): checked[name] for name in checked})
    return replace(trace, rows=rows, start_unix_s=start_unix_s)


def _read_files(sources: list[str | Path], reading: Reading) -> Trace:
    return joined_parts(*_read_parts(sources, reading), sources, reading)


def joined_parts(
    parts: list[TraceFile], identities: list[Source], notes: list[str], sources: Sources, reading: Reading
) -> Trace:
    """It uses up `parts`."""
    _require_one_clock(parts)
    first, consecutive = parts[0], _are_consecutive(parts)
    notes = list(dict.fromkeys([*notes, *(note for part in parts for note in part.notes)]))
    if len(notes) > _MAX_NOTES:
        notes[_MAX_NOTES:] = [f"There are {len(notes) - _MAX_NOTES:,} more notes about individual files."]
    if len(parts) > 1:
        if count := sum(part.skipped for part in parts):
            notes.insert(0, f"Skipped {count:,} bad rows in all.")
        clock = "by their dates" if first.times.dated else "assuming that their times count from the same start"
        notes.insert(0, f"Joined {len(parts):,} files, {clock}.")

    times_us = _joined([part.times.us for part in parts])
    start_us = times_us.min()
    values: dict[str, Any] = {"arrival_s": times_us - start_us}
    values["arrival_s"] /= 1e6
    if values["arrival_s"].max() > MAX_DURATION_S:
        raise InputError(f"{first.source} and the other files span over five years. Name only those of one period.")
    how = "; ".join(dict.fromkeys(part.times.description for part in parts))
    spans, rows_before = [span for part in parts for span in part.spans], 0
    for part in parts:
        for span in part.spans:
            span.row += rows_before * (span.row >= 0)
        rows_before += len(part.times.us)

    prefixes = None
    if any(part.blocks for part in parts):
        blocks = [part.blocks or len(part.times.us) for part in parts]
        prefixes, nodes, note = prefix_tree(blocks, _scopes(parts, consecutive))
        notes.append(note)
        if len(parts) > 1 and not consecutive and not any("scope" in part.values for part in parts):
            notes.append("The files overlap in time, so equal block ids in different files are taken to be unrelated.")
    of_one_file = {"conversation"} if consecutive else {"conversation", "turn_id", "parent_id", "task"}
    for number, part in enumerate(parts, 1):
        for role in part.values.keys() & of_one_file:
            part.values[role] = part.values[role].rename_categories(f"{number}:{{}}".format)
    for role in dict.fromkeys(role for part in parts for role in part.values if role != "scope"):
        values[role] = _joined([_column(part, role) for part in parts])
    turns, parents, trace_ids = (values.pop(role, None) for role in ("turn_id", "parent_id", "trace_id"))
    if turns is not None and parents is not None:
        values.setdefault("session", linked_sessions(turns, parents))
    if trace_ids is not None and identities:
        values = add_identities(values, trace_ids, identities, reading)
    if prefixes:
        values["prefix"] = nodes
    prefixes = read_plan_columns(values) or prefixes
    name = ", ".join(map(public_name, listed(sources)))
    of_spans, remarks = read_tasks(values, spans, float(start_us), name, skip=reading.skip_bad_rows)
    if first_s := values["arrival_s"].min():  # the first rows were left out
        values["arrival_s"], start_us = (values["arrival_s"] - first_s).round(6), start_us + round(first_s * 1e6)
    notes = [f"{how}, so the trace lasts {format_duration(float(values['arrival_s'].max()))}.", *notes, *remarks]

    layout = "+".join(dict.fromkeys(part.layout.name for part in parts))
    start_unix_s = float(start_us) / 1e6 if first.times.dated else None
    del parts[:], first, times_us
    if (values["arrival_s"][1:] < values["arrival_s"][:-1]).any():
        order = np.argsort(values["arrival_s"], kind="stable")
        for role in values:
            values[role] = values[role][order]
    return Trace(pd.DataFrame(values, copy=False), name, layout, tuple(notes), prefixes or of_spans, start_unix_s)


@one_download()
def read_lengths(sources: Sources, reading: Reading | None = None) -> Trace:
    """The pairs of lengths in a trace, or in a table that has the two counts and no time. All are of one kind."""
    reading = reading or Reading()
    picker, frames = replace(TraceColumns.of(reading), timed=False), []
    for source in find_sources(sources)[0]:
        table = read_table(source, picker, Skipped(), reading.sheet)
        columns, _ = settle(table, picker.layout(table.names), reading.kind)
        count_texts(columns, reading.tokenizer)
        settle_kinds(columns, picker)
        picker.require_counts(columns, table.names, source)
        counts = {role: read_counts(columns[role]) for role in COUNTS}
        frame = pd.DataFrame(counts | read_kinds(columns, counts["input_tokens"]))
        if not reading.kind:
            frame = frame.loc[frame["kind"].isna() if "kind" in frame else frame.index, list(COUNTS)]
        frames.append(frame)
    rows, name = pd.concat(frames), ", ".join(map(public_name, listed(sources)))
    if reading.kind:
        rows = rows.fillna(dict.fromkeys(SIZES, 0))
    elif not len(rows := rows[rows["output_tokens"] > 0]):
        raise InputError(f"{name} has no row with output tokens.")
    return Trace(rows.assign(arrival_s=0.0), name, "lengths")


def _read_parts(sources: Sources, reading: Reading) -> tuple[list[TraceFile], list[Source], list[str]]:
    found, notes = find_sources(sources)
    files, identities = split_export(found)
    parts: dict[Source, TraceFile] = {}
    unclear: dict[Source, InputError] = {}
    spans: list[Span] = []
    for source in files:
        try:
            parts[source] = read_part(source, reading)
        except UnclearError as error:
            unclear[source] = error
        except NoRowsError as error:
            if source == files[-1] and not parts and not unclear:
                raise
            notes.append(f"{source} has no {'calls' if error.spans else 'rows'}.")
            spans += error.spans
    # A file that cannot tell its unit, or its day from its month, goes by the others if they agree.
    units = {part.times.unit for part in parts.values() if not part.times.dated}
    orders = {part.times.order for part in parts.values()} - {None}
    agreed = replace(
        reading,
        time_unit=reading.time_unit or (next(iter(units)) if len(units) == 1 else None),
        date_order=reading.date_order or (next(iter(orders)) if len(orders) == 1 else None),
    )
    for source, problem in unclear.items():
        part = read_part(source, agreed)
        if part.layout not in [other.layout for other in parts.values()]:
            raise problem
        if part.times.unit:
            part = replace(part, times=part.times._replace(evidence="as in the other files"))
        parts[source] = part
    first, *others = (parts[source] for source in files if source in parts)
    return [replace(first, spans=[*first.spans, *spans]), *others], identities, notes


def _require_one_clock(parts: list[TraceFile]) -> None:
    alike: dict[str, TraceFile] = {}
    for part in parts:
        if part.times.dated != parts[0].times.dated:
            raise InputError(
                f"Only one of {parts[0].source} and {part.source} has dates, so their times cannot be lined up. "
                "List them as separate clients in a scenario file."
            )
        other = alike.setdefault(part.layout.name, part)
        if not part.times.dated and part.times.unit != other.times.unit:
            raise InputError(
                f"{other.source} seems to count in {other.times.unit} and {part.source} in {part.times.unit}. "
                "Say which with --time-unit, or list them as separate clients in a scenario file."
            )


def _are_consecutive(parts: list[TraceFile]) -> bool:
    """Whether the files are pieces of one recording, whose ids then hold across them."""
    if len(parts) == 1 or parts[0].times.dated:
        return True
    spans = sorted((part.times.us.min(), part.times.us.max()) for part in parts)
    return all(one[1] <= other[0] and one != other for one, other in pairwise(spans))


def _scopes(parts: list[TraceFile], consecutive: bool) -> Ints:
    """A number for each set of rows within which a block id means one thing."""
    scopes, used = [], 2
    for part in parts:
        if (labels := part.values.get("scope")) is None:
            scopes.append(np.full(len(part.times.us), 0 if consecutive else used))
        else:
            scopes.append(np.where(labels == "global", 1, labels.codes.astype(np.int64) + 1 + used))
        used = max(used, int(scopes[-1].max())) + 1
    return np.concatenate(scopes)


def _column(part: TraceFile, role: str) -> Any:
    if role in part.values:
        return part.values.pop(role)
    count = len(part.times.us)
    if role in SIZES:
        return np.zeros(count, np.float64 if role == "audio_s" else np.int64)
    if role in ("stream", "think_s", "took_s"):
        return np.full(count, True if role == "stream" else np.nan)
    return pd.Categorical.from_codes(np.full(count, -1), pd.Index([], dtype=str))


def _joined(pieces: list[Any]) -> Any:
    if len(pieces) == 1:
        return pieces[0]
    if isinstance(pieces[0], pd.Categorical):
        return union_categoricals(pieces, sort_categories=True)
    return np.concatenate(pieces)
