"""One file of a trace, with its columns converted."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from replayer.core.errors import InputError
from replayer.core.tables import LABELS
from replayer.traces.cells import BadRows, Columns, RawTable, Skipped, blank
from replayer.traces.containers import read_table
from replayer.traces.kinds import read_kinds, settle_kinds
from replayer.traces.labels import lookalike_notes, read_flags, read_labels
from replayer.traces.layouts import COUNTS, Layout
from replayer.traces.numbers import read_counts, read_pauses
from replayer.traces.reading import Reading
from replayer.traces.roles import TraceColumns
from replayer.traces.settle import NoCallsError, settle
from replayer.traces.sharing import Blocks, read_blocks
from replayer.traces.sources import Source
from replayer.traces.spans import Span, take_spans
from replayer.traces.times import Times, read_times
from replayer.traces.tokens import count_texts


class NoRowsError(InputError):
    def __init__(self, message: str, spans: Sequence[Span] = ()) -> None:
        super().__init__(message)
        self.spans = spans  # which may be the parents of calls in other files


@dataclass(frozen=True)
class TraceFile:
    source: Source
    layout: Layout
    times: Times
    values: dict[str, Any]  # by role, in the file's order
    blocks: Blocks | None
    notes: list[str]
    skipped: int = 0
    spans: Sequence[Span] = ()  # also those that are no rows


def read_part(source: Source, reading: Reading) -> TraceFile:
    skipped = Skipped(reading.skip_bad_rows)
    return converted_part(
        read_table(source, TraceColumns.of(reading), skipped, reading.sheet), source, reading, skipped
    )


def converted_part(table: RawTable, source: Source, reading: Reading, skipped: Skipped) -> TraceFile:
    picker = TraceColumns.of(reading)
    layout = picker.layout(table.names)
    spans = take_spans(table)
    try:
        columns, notes = settle(table, layout, reading.kind)
    except NoCallsError as error:
        raise NoRowsError(str(error), list(spans.values())) if spans else error from None
    notes += picker.unused_notes(table.names, {role: column.name for role, column in columns.items()})
    notes += count_texts(columns, reading.tokenizer)
    notes += settle_kinds(columns, picker)
    if len(columns["time"].cells):
        picker.require_counts(columns, table.names, source)
    while True:
        if not (rows := len(columns["time"].cells)) and not skipped.count:
            raise NoRowsError(f"{source} has column names but no rows. Check the export.")
        skipped.require_few(rows)
        positions = columns["time"].origin.positions
        try:
            # Conversion uses its columns up, since their text is the larger part of the memory used.
            part = _convert(dict(columns) if skipped.allowed else columns, source, layout, reading)
            for row, position in enumerate(positions.tolist()) if spans else ():
                if position in spans:
                    spans[position].row = row
            notes = [*skipped.notes(source), *table.notes, *notes, *part.notes]
            return replace(part, notes=notes, skipped=skipped.count, spans=list(spans.values()))
        except BadRows as bad:
            skipped.add_rows(bad)
            kept = ~np.isin(positions, bad.positions)
            columns = {role: column.keep(kept) for role, column in columns.items()}


def _convert(columns: Columns, source: Source, layout: Layout, reading: Reading) -> TraceFile:
    values: dict[str, Any] = {}
    if "delay_ms" in columns:
        values["think_s"] = read_pauses(columns.pop("delay_ms")) / 1000
        times = _with_delays(columns, values["think_s"], layout, reading)
    else:
        times = read_times(columns.pop("time"), layout, reading, has_blocks="blocks" in columns)
    values |= {role: read_counts(columns.pop(role)) for role in COUNTS}
    values |= read_kinds(columns, values["input_tokens"])
    if "text" in columns:
        values["text"] = columns.pop("text").cells.to_numpy()
    if "stream" in columns:
        values["stream"] = read_flags(columns.pop("stream"))
    values |= {role: read_pauses(columns.pop(role)) for role in ("think_s", "took_s") if role in columns}
    blocks, notes = read_blocks(columns.pop("blocks"), values["input_tokens"]) if "blocks" in columns else (None, [])
    if layout.name == "aiperf" and "session" in columns:
        notes.append(
            "Each turn's input length is used as its whole prompt. AIPerf itself may add the earlier turns to it."
        )
    notes += times.notes
    values |= {role: read_labels(column) for role, column in columns.items()}
    notes += [note for role in LABELS if role in columns for note in lookalike_notes(columns[role].name, values[role])]
    return TraceFile(source, layout, times, values, blocks, notes)


def _with_delays(columns: Columns, delay_s: Any, layout: Layout, reading: Reading) -> Times:
    """In AIPerf's files, a later turn has no time, but a delay after the last answer of its session."""
    column = columns.pop("time")
    timed = ~blank(column.cells)
    column.require(timed | (timed.any() and "session" in columns), "is missing.")
    times = read_times(column.keep(timed), layout, reading)
    if timed.all():
        return times
    sessions = read_labels(columns["session"]).codes
    stated_us = np.full(len(timed), np.nan)
    stated_us[timed] = times.us
    waited_us = pd.Series(np.where(timed, 0, np.nan_to_num(delay_s) * 1e6)).groupby(sessions).cumsum()
    us = ((stated_us - waited_us).groupby(sessions).ffill() + waited_us).to_numpy()
    column.require(timed | (~np.isnan(us) & (sessions >= 0)), "is missing.")
    note = "A turn that has no time is placed after the previous turn of its session, by its delay."
    return times._replace(us=np.rint(us), notes=(*times.notes, note))
