"""A list of past events, as people type it: a name, a start, and an end or a duration."""

import csv
import io
import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa

from replayer.core.errors import InputError
from replayer.core.units import parse_duration
from replayer.traces.cells import Column, RowOrigin, find_header, shown
from replayer.traces.dates import has_zone, read_dates_us
from replayer.traces.roles import key
from replayer.traces.sources import Source

Event = dict[str, str]
_NAMES = {
    "name": "name event event_name label title",
    "start": "start start_time start_date start_at started_at starts begin from time timestamp datetime when",
    "end": "end end_time end_date end_at ended_at ends to until",
    "duration": "duration",
    "date": "date day",
}
_KEYS = {key(name): ours for ours, names in _NAMES.items() for name in names.split()}
_MOST_HEADERS = 200
_CLOCK = re.compile(r"(?i)\d\d?:\d\d(:\d\d)? ?([ap]m)?")


def event_rows(text: str, source: Source) -> list[Event]:
    """The rows of a CSV text. Titles may stand above its header, and both may come again further down."""
    lines = io.StringIO(text.replace("\ufeff", "")).readlines()
    best = find_header(lines, lambda names: len(_NAMES) - _known(names))
    most = _known(best.names)
    try:
        rows = _filled_rows(lines, best.delimiter)
    except csv.Error as error:
        raise InputError(f"{source} is not valid CSV ({error}). Check its quotes.") from None
    headers = [at for at, (_, row) in enumerate(rows) if most and _known(row) >= min(most, 2)][:_MOST_HEADERS]
    if not headers:
        return []
    events, names = [], list[str]()
    for at, (line, row) in enumerate(rows[headers[0] :], headers[0]):
        if at in headers:
            names = row
        elif len(row) == 1 < len(names) and any(0 < header - at <= headers[0] for header in headers):
            continue  # a title
        elif len(row) > len(names):
            raise InputError(
                f"{source}, line {line}: the header has {len(names)} columns, but this row has {len(row)}. "
                f"Put quotes around any cell that holds the separator, such as {shown('Mar 4, 2024')}."
            )
        else:
            events.append(dict(zip(names, row, strict=False)))
    return events


def _filled_rows(lines: list[str], delimiter: str) -> list[tuple[int, list[str]]]:
    """With their lines, and without empty cells at their ends."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = []
    for row in reader:
        while row and not row[-1].strip():
            row.pop()
        if row:
            rows.append((reader.line_num, row))
    return rows


def _known(row: list[str]) -> int:
    return len({_KEYS[key(cell)] for cell in row if key(cell) in _KEYS})


def tidy_events(rows: list[dict[Any, Any]], source: Source, date_order: str | None) -> list[Event]:
    """With our own keys, and every date in ISO 8601. Offsets and unknown keys stay as they are."""
    events = [event for event in map(_with_our_keys, rows) if event]
    # They are read together, since one date may tell the day from the month for all.
    cells = [
        (number, side)
        for number, event in enumerate(events)
        for side in ("start", "end")
        if _is_dated(event.get(side, ""))
    ]
    if cells:
        texts = [events[number][side] for number, side in cells]
        origin = RowOrigin(source, np.array([number + 1 for number, _ in cells]), "event")
        times_us, _ = read_dates_us(Column("start or end", pa.chunked_array([texts]), origin), date_order, coarse=True)
        for (number, side), text, time_us in zip(cells, texts, times_us, strict=True):
            moment = datetime.fromtimestamp(time_us / 1e6, UTC)
            events[number][side] = (moment if has_zone(text) else moment.replace(tzinfo=None)).isoformat()
    return events


def _with_our_keys(row: dict[Any, Any]) -> Event:
    event: Event = {}
    for name, value in row.items():
        if text := str(value or "").strip():
            event.setdefault(_KEYS.get(key(str(name)), str(name).strip().lower()), text)
    if day := event.pop("date", None):
        event.setdefault("start", day)
        event |= {side: f"{day} {event[side]}" for side in ("start", "end") if _CLOCK.fullmatch(event.get(side, ""))}
    return event


def _is_dated(text: str) -> bool:
    """Whether it may be a date in a form other than ISO 8601."""
    for parse in parse_duration, datetime.fromisoformat:
        with suppress(InputError, ValueError):
            parse(text)
            return False
    return len(re.findall(r"\d+", text)) > 1
