"""One numeric column of any table, with its times if it has any."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from replayer.core.errors import InputError
from replayer.core.history import Series
from replayer.core.tables import Floats
from replayer.traces.cells import (
    BadRows,
    Column,
    CsvHeader,
    MissingColumnsError,
    Picker,
    Skipped,
    Slot,
    as_flags,
    as_text,
    blank,
    shown,
    split_line,
)
from replayer.traces.containers import read_table
from replayer.traces.dates import read_dates_us
from replayer.traces.layouts import USUAL
from replayer.traces.numbers import read_numbers
from replayer.traces.reading import PER_SECOND, Reading
from replayer.traces.roles import key, listing, spelled
from replayer.traces.settle import with_date
from replayer.traces.sources import Source, Sources, find_sources, one_download
from replayer.traces.times import epoch_unit, like_serial_days, require_precision

_CYCLES = ("month", "quarter", "week", "day", "hour", "minute")  # as numbers they start over, so give no order
_TIMES = dict.fromkeys(
    map(key, (*USUAL["time"].split(), "ds", "period", "year", *_CYCLES, "index", "step", "Unnamed: 0", ""))
)
_NUMBER = r"^\s*[+-]?[.,]?\d[\d.,' _" + "\u00a0\u2009\u202f\u2019" + r"]*([eE][+-]?\d+)?\s*$"
_GAP = r"(?i)^\s*(|nan|na|n/a|#n/a|null|none|-)\s*$"
_DAY = r"\d[-/.]\d\d?[-/.]\d|\d[ -][A-Za-z]{3,9}[ -]\d\d|[A-Za-z]{3} \d\d?, \d{4}"
_MONTH = r"^\s*(\d{4})[-/](\d\d)\s*$"
_TOTAL = r"(?i)^\s*(grand )?(total|sum|average):?\s*$"
_NOT_A_NAME = rf"(?i){_DAY}|{_MONTH}|^\s*(nan|n/?a|#n/a|null|none|-)\s*$"


@dataclass(frozen=True)
class _SeriesColumns(Picker):
    value: str | None
    time: str | None

    def count_missing(self, names: Sequence[str]) -> int:
        return int(key(self.value) not in map(key, names) if self.value else not names)

    def header(self, lines: Iterable[str]) -> CsvHeader:
        """The last line of words before the numbers begin. With none, columns go by their place, from 1."""
        delimiter, rows = _split(list(lines))
        width = _width(rows)
        full = [number for number, row in enumerate(rows, 1) if len(row) == width and any(row)]
        named = [n for n in full if self.value and not self.value.isdecimal() and self.fits(rows[n - 1])]
        data = [n for n in full if _has_number(rows[n - 1])]
        if not data and not named:
            return CsvHeader([], delimiter, 0)
        worded = [n for n in full if n not in data and not any(re.search(_NOT_A_NAME, cell) for cell in rows[n - 1])]
        # A line that names a time is the header, even below a title with numbers or above a row of units.
        timed = [n for n in worded if all(rows[n - 1][1:]) and any(key(c) in _TIMES for c in rows[n - 1] if key(c))]
        named = [n for n in named if n in timed] or named
        above = named[:1] or timed[-1:] or [n for n in worded if n < data[0]]
        if above:
            # Where exports were joined, the first of their headers is the one to start from.
            keys = [set(map(key, row)) for row in rows[: above[-1]]]
            line = next(n for n, each in enumerate(keys, 1) if each == keys[-1] or len(each & keys[-1] - {""}) > 1)
            return CsvHeader(rows[line - 1], delimiter, line)
        return CsvHeader([str(place + 1) for place in range(width)], delimiter, full[0] - 1)

    def pick(self, names: Sequence[str], source: Source) -> dict[Slot, str]:
        for name, flag in ((self.value, "--value"), (self.time, "--column time=")):
            if name and key(name) not in map(key, names):
                raise MissingColumnsError(f"{source} has no column {shown(name)} for {flag}. It has {listing(names)}.")
        if not names:
            raise MissingColumnsError(f"{source} has no column of numbers. Check that it is the right file.")
        asked = {key(name) for name in (self.value, self.time) if name}
        for name in names if not self.value else ():
            if key(name):
                spelled(key(name), [other for other in names if other == name], source)
        kept = [name for name in names if not self.value or name == names[0] or key(name) in {*asked, *_TIMES}]
        return {Slot("column", place, "object"): name for place, name in enumerate(dict.fromkeys(kept))}


def _split(lines: list[str]) -> tuple[str, list[list[str]]]:
    """The delimiter and the rows. The comma is tried last, since it may be a decimal mark."""
    tables = {delimiter: [split_line(line, delimiter) for line in lines] for delimiter in "\t;|,"}
    delimiter = next((each for each, rows in tables.items() if _width(rows) > 1), ",")
    rows = tables[delimiter]
    # Below one name, a comma can only be part of a number.
    one_name = max((len(row) for row in rows if any(row) and not _has_number(row)), default=0) == 1
    whole_lines = all(re.match(_NUMBER, line) for line, row in zip(lines, rows, strict=True) if len(row) > 1)
    if delimiter == "," and _width(rows) > 1 and one_name and whole_lines:
        delimiter = ";"
    return delimiter, tables[delimiter]


def _has_number(row: list[str]) -> bool:
    return any(re.match(_NUMBER, cell) for cell in row)


def _width(rows: list[list[str]]) -> int:
    widths = [len(row) for row in rows if _has_number(row)]
    return max(widths, key=lambda width: (widths.count(width), width), default=0)


@one_download()
def read_series(sources: Sources, value: str | None, reading: Reading) -> Series:
    found, notes = find_sources(sources)
    parts = [_read_one(source, value, reading) for source in found]
    first = parts[0][0]
    for source, (part, _) in zip(found, parts, strict=True):
        if (key(part.name), part.unix_s is None, not part.labels) != (
            key(first.name),
            first.unix_s is None,
            not first.labels,
        ):
            raise InputError(f"{found[0]} and {source} differ in their columns, so they are not one series. Name one.")
        notes += part.notes
    values = np.concatenate([part.values for part, _ in parts])
    labels = [label for part, _ in parts for label in part.labels]
    places = np.concatenate([np.full(len(part.values), np.nan) if at is None else at for part, at in parts])
    order, repeats = np.argsort(places, kind="stable"), len(places) - len(np.unique(places, equal_nan=False))
    if first.unix_s is None and (repeats or np.isnan(places).any()):
        order = np.arange(len(values))
    elif repeats:
        notes.append(f"{repeats:,} rows have the time of another row. If the table holds several series, split it.")
    if (np.diff(order) < 0).any():
        notes.append("The rows were put in order of time.")
        labels = [labels[place] for place in order]
    unix_s = None if first.unix_s is None else places[order]
    return Series(first.name, values[order], unix_s, tuple(labels), tuple(dict.fromkeys(notes)))


def _read_one(source: Source, value: str | None, reading: Reading) -> tuple[Series, Floats | None]:
    """The file's series, and numbers that give its rows' order."""
    stated = {key(role): name for role, name in reading.columns.items()}
    value, stated_time, skipped = value or stated.get("value"), stated.get("time"), Skipped(reading.skip_bad_rows)
    table = read_table(source, _SeriesColumns(value, stated_time), skipped, reading.sheet)
    columns = {column.name: replace(column, cells=as_text(column.cells)) for column in table.columns.values()}
    if not len(next(iter(columns.values())).cells):
        raise InputError(f"{source} has column names but no rows. Check the export.")
    if value:
        value = value if table.names.count(value) == 1 else spelled(key(value), table.names, source)
    others = {name: column for name, column in columns.items() if name != value}
    time = others.get(spelled(key(stated_time), table.names, source)) if stated_time else _time(others, value is None)
    if not value:
        numeric = [name for name, column in columns.items() if _mostly(column, _NUMBER)]
        numeric = [name for name in numeric if not time or name != time.name]
        numeric = [name for name in numeric if key(name) not in _TIMES] or numeric
        if len(numeric) != 1:
            problem = f"{len(numeric)} columns of numbers" if numeric else "no column of numbers"
            raise MissingColumnsError(f"{source} has {problem} among {listing(table.names)}. Name one with --value.")
        value = numeric[0]
    column, first = columns[value], next(iter(columns.values()))
    while True:
        skipped.require_few(len(column.cells))
        try:
            first.require(
                ~as_flags(pc.match_substring_regex(first.cells, _TOTAL)),
                "marks a total of other rows. Remove that row.",
            )
            values = _with_gaps(column)
            places, note = _places(time, reading) if time else (None, None)
            break
        except BadRows as bad:
            skipped.add_rows(bad)
            kept = ~np.isin(column.origin.positions, bad.positions)
            column, first, time = column.keep(kept), first.keep(kept), time and time.keep(kept)
    if np.isnan(values).all():
        raise InputError(f"{source}: column {shown(value)} has no number. Name another with --value.")
    labels = tuple(pc.utf8_trim_whitespace(time.cells.fill_null("")).to_pylist()) if time else ()
    notes = (*([note] if note else []), *skipped.notes(source), *table.notes)
    return Series(value, values, places if note else None, labels, notes), places


def _mostly(column: Column, pattern: str) -> bool:
    sample = column.cells.take(np.arange(0, len(column.cells), len(column.cells) // 1000 + 1)).fill_null("")
    filled = ~as_flags(pc.match_substring_regex(sample, _GAP))
    return bool(2 * as_flags(pc.match_substring_regex(sample, pattern)).sum() > filled.sum())


def _time(columns: dict[str, Column], needs_value: bool) -> Column | None:
    """Dates come first, whatever their column is called; then what is named like a time."""
    by_key = {key(name): column for name, column in columns.items()}
    if (
        "date" in by_key
        and "time" in by_key
        and (both := with_date(by_key["time"], by_key["date"])) is not by_key["time"]
    ):
        return both
    named = [by_key[name] for name in _TIMES if name in by_key and not blank(by_key[name].cells).all()]
    for column in (*named, *columns.values()):
        if _mostly(column, _DAY) and not _mostly(column, r"^\s*\d{1,3}(\.\d{3})+(,\d+)?\s*$"):
            return column
    for column in (*named, *list(columns.values())[:1]):
        if needs_value and len(columns) == 1 and key(column.name) != "year":
            continue
        if any(column is each for each in named) or _mostly(column, rf"{_MONTH}|^1\d{{9}}(\d{{3}})*(\.\d+)?$"):
            return column
    return None


def _with_gaps(column: Column) -> Floats:
    filled = ~as_flags(pc.match_substring_regex(column.cells.fill_null(""), _GAP))
    values = np.full(len(filled), np.nan)
    if filled.any():
        values[filled] = read_numbers(column.keep(filled))
    return values


def _places(time: Column, reading: Reading) -> tuple[Floats | None, str | None]:
    """Numbers that put the rows in order; and if they are Unix seconds, a note that says how they were read."""
    opening = f"Column {shown(time.name)} was read as"
    if _mostly(time, r"^(19|20)\d\d[01]\d[0-3]\d$"):
        time = replace(time, cells=pc.replace_substring_regex(time.cells, r"^(\d{4})(\d\d)", r"\1-\2-"))
    if _mostly(time, _MONTH):
        time.require(as_flags(pc.match_substring_regex(time.cells, _MONTH)), "is not a month, as other rows are.")
        return np.asarray(pc.replace_substring_regex(time.cells, _MONTH, r"\1\2").cast(pa.float64())), None
    if _mostly(time, _DAY):
        times_us, order = read_dates_us(time, reading.date_order, coarse=True)
        return times_us / 1e6, f"{opening} dates{f' ({order})' if order else ''}."
    if _mostly(time, _NUMBER):
        numbers = read_numbers(time)
        if unit := epoch_unit(numbers):
            unit = reading.time_unit or unit
            require_precision(time, numbers)
            time.require(np.abs(numbers / np.median(numbers) - 1) < 0.5, "is decades away from other rows. Correct it.")
            return numbers / PER_SECOND[unit], f"{opening} Unix time in {unit}."
        if key(time.name) in ("date", "datetime", "timestamp") and like_serial_days(numbers) and not reading.time_unit:
            time.refuse(0, "looks like a spreadsheet's count of days. Save it as dates, or else give --time-unit.")
        if key(time.name) not in (*_CYCLES, "", "index", "unnamed0"):
            return numbers, None
    return None, None
