"""The time column: what it holds, in which unit, and whether the result can be believed."""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from replayer.core.tables import Floats
from replayer.core.units import DAY_S, format_duration
from replayer.traces.cells import Column, UnclearError, as_flags, is_text, shown
from replayer.traces.dates import read_dates_us
from replayer.traces.layouts import Layout
from replayer.traces.numbers import read_numbers
from replayer.traces.reading import PER_SECOND, Reading
from replayer.traces.roles import name_words

_WORDS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
EPOCH_S = (1e9, 4.1e9)  # the years 2001 to 2099
MAX_DURATION_S = 5 * 365 * 86400
_DATE_LIKE = re.compile(r"\d[:/]\d|\d-\d")
_ORDERS = {"dmy": ", day first", "mdy": ", month first", None: ""}
_SUFFIXES = {
    "s": "s|secs?|seconds",
    "ms": "ms|msec|millis|milliseconds",
    "us": "us|µs|micros|microseconds",
    "ns": "ns|nanos?|nanoseconds",
}


class Times(NamedTuple):
    us: Floats  # whole microseconds, in the file's order
    dated: bool  # they count from 1970
    unit: str | None  # if they were numbers
    order: str | None  # of day and month, if it mattered
    column: str
    form: str  # such as `seconds`
    evidence: str | None  # for the unit
    notes: tuple[str, ...] = ()

    @property
    def description(self) -> str:
        return f"Column {shown(self.column)} was read as {self.form}" + (f" ({self.evidence})" if self.evidence else "")


def read_times(column: Column, layout: Layout, reading: Reading, has_blocks: bool = False) -> Times:
    cells, unit, order, evidence = column.cells, None, None, None
    if pa.types.is_temporal(cells.type):
        column.require(as_flags(cells.is_valid()), "is missing.")
        times_us = _to_us(np.asarray(cells.cast(pa.int64()), np.float64), cells.type.unit)
        dated = pa.types.is_timestamp(cells.type)
        form = "dates and times" if dated else _WORDS[cells.type.unit]
    elif is_text(cells) and _holds_dates(cells):
        whole_us, order = read_dates_us(column, reading.date_order)
        times_us, dated, form = whole_us.astype(np.float64), True, f"dates and times{_ORDERS[order]}"
    else:
        values = read_numbers(column)
        column.require(values >= 0, "is negative, which a time cannot be. Correct or remove the row.")
        column.require(values < 2.0**63, "is too large for a time. Correct or remove the row.")
        require_precision(column, values)
        unit, evidence = (
            (reading.time_unit, "as asked") if reading.time_unit else _infer_unit(column, values, layout, has_blocks)
        )
        times_us, form = _to_us(values, unit), _WORDS[unit]
        dated = epoch_unit(values) == unit

    if np.ptp(times_us) > MAX_DURATION_S * 1e6:
        column.require(
            np.abs(times_us - np.sort(times_us)[len(times_us) // 2]) <= MAX_DURATION_S * 1e6 / 2,
            f"is years away from other rows, read as {form}. Correct the row, or the unit with --time-unit.",
        )
    return Times(times_us, dated, unit, order, column.name, form, evidence, _strays(column, times_us, reading))


def _strays(column: Column, times_us: Floats, reading: Reading) -> tuple[str, ...]:
    """A few rows far from the rest stretch the trace, and so make every rate wrong. The nearer ones get a note."""
    count, few = len(times_us), max(1, len(times_us) // 100)
    if count < 5 or reading.allow_strays:
        return ()
    first_us, last_us = np.partition(times_us, [few, count - 1 - few])[[few, count - 1 - few]]
    span_s, near_s = (last_us - first_us) / 1e6, max(10 * (last_us - first_us) / 1e6, 600)
    rows = np.flatnonzero((times_us < first_us - near_s * 1e6) | (times_us > last_us + near_s * 1e6))
    if not len(rows):
        return ()
    away_s = np.maximum(first_us - times_us[rows], times_us[rows] - last_us) / 1e6
    far = away_s > DAY_S * (1 if count >= 100 else 30)  # a short file may just be sparse
    at = int(far.argmax())
    side = "after" if times_us[rows[at]] > last_us else "before"
    away = f"{away_s[at] / (365 * DAY_S):.1f} years" if away_s[at] > 365 * DAY_S else format_duration(away_s[at])
    problem = f"is {away} {side} the other rows, which span about {format_duration(span_s)}"
    column.require(~np.isin(np.arange(count), rows[far]), f"{problem}. Correct or remove the row.")
    place = f"{column.origin.source}, {column.origin.counted_in} {column.origin.positions[rows[at]]}"
    return (f"The time in {place} {problem}. That lowers the trace's mean rate.",)


def _to_us(values: Floats, unit: str) -> Floats:
    """A float64 holds an epoch time to a quarter of a microsecond, so rounding recovers it exactly."""
    times_us = values / 1000 if unit == "ns" else values * (1e6 / PER_SECOND[unit])
    return np.rint(times_us, out=times_us)


def _holds_dates(cells: pa.ChunkedArray) -> bool:
    # By majority, so that a bad first row is the one that is blamed.
    sample = [text for text in cells.slice(0, 25).to_pylist() if text]
    return 2 * sum(bool(_DATE_LIKE.search(text)) for text in sample) > len(sample)


def require_precision(column: Column, values: Floats) -> None:
    """Rounded epoch times still parse, but put thousands of requests on one instant."""
    cells = column.cells
    if cells.type == pa.float32():
        column.require(values < 2**24, "is a 32-bit float, too coarse for a time this large. Export it as 64-bit.")
    elif is_text(cells) and len(values) > 1 and values.min() >= EPOCH_S[0]:
        rounded = r"^\s*\d([.,]\d{1,5})?[eE]"
        if all(pc.all(pc.match_substring_regex(part, rounded)).as_py() for part in (cells.slice(0, 1), cells)):
            column.refuse(0, "has lost its last digits, as when a spreadsheet saves it. Export the times in full.")


def _named_unit(name: str) -> str | None:
    """As in `time_ms`, `timeMs` or `Time (ms)`."""
    words = name_words(name)
    return next((unit for unit, suffix in _SUFFIXES.items() if words and re.fullmatch(suffix, words[-1])), None)


def _infer_unit(column: Column, values: Floats, layout: Layout, has_blocks: bool) -> tuple[str, str]:
    """The unit and the evidence for it."""
    by_size, by_name = epoch_unit(values), _named_unit(column.name)
    span = float(np.ptp(values))
    mean_gap = span / max(len(values) - 1, 1)
    if stated := by_name or (layout.unit if layout.name == "footprint" else None):
        if by_size in (None, stated):
            return stated, "by its name"
        doubt = f"its name says {_WORDS[stated]}, but its values look like Unix time in {_WORDS[by_size]}"
    elif by_size:
        return by_size, "Unix time, by its size"
    elif layout.unit:
        return layout.unit, f"as in the {layout.name} layout"
    elif not span:
        return "ms", "all times are equal, so the unit does not matter"
    elif layout.name == "azure" or layout.gateway or (span < 400 and like_serial_days(values)):
        doubt = "it holds numbers where dates are usual (if they are a spreadsheet's days, save them as dates)"
    elif (values != np.floor(values)).any():
        if mean_gap <= 60:
            return "s", "it has fractions"
        doubt = "fractions suggest seconds, but that would mean under one request a minute"
    elif layout.name != "mooncake":
        doubt = "neither the name nor the values show it"
    else:
        # Whole seconds that are taken for milliseconds show as a brief and very dense trace. With Mooncake's block
        # ids it takes more to doubt its unit: a load test can well run at 1,000 requests/s.
        brief = (mean_gap <= 60 and span < 600_000) or span < 1000
        if not brief or (has_blocks and (mean_gap >= 10 or (mean_gap >= 0.4 and span >= 1000))):
            return "ms", "whole numbers in the mooncake layout"
        doubt = "whole numbers are milliseconds to Mooncake but seconds to GuideLLM, and both are plausible"
    raise UnclearError(
        f"{column.origin.source}, column {shown(column.name)}: the unit is unclear, because {doubt}. "
        f"Its {len(values):,} requests take {format_duration(span)} if it is seconds, "
        f"and {format_duration(span / 1000)} if milliseconds. Say which with --time-unit s, ms, us or ns."
    )


def like_serial_days(values: Floats) -> bool:
    """Spreadsheets count days from 1900."""
    return bool(values.min() > 36_000 and values.max() < 55_000)


def epoch_unit(values: Floats) -> str | None:
    """Epoch times huddle around a date, where offsets spread out from zero. Medians ignore a stray row."""
    sample = values[:: len(values) // 1000 + 1]
    middle = np.median(sample)
    if np.median(np.abs(sample - middle)) > middle / 20:
        return None
    return next((unit for unit, scale in PER_SECOND.items() if EPOCH_S[0] <= middle / scale <= EPOCH_S[1]), None)
