"""The time column: what it holds, in which unit, and whether the result can be believed."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from replayer.core.errors import InputError
from replayer.core.tables import Floats
from replayer.core.units import format_duration
from replayer.traces.cells import Column, as_flags, is_text, shown
from replayer.traces.dates import read_dates_us
from replayer.traces.layouts import key, nearest_layout
from replayer.traces.numbers import read_numbers

PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_WORDS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_EPOCH_S = (1e9, 4.1e9)  # the years 2001 to 2099
_MAX_DURATION_S = 5 * 365 * 86400
_DATE_LIKE = re.compile(r"\d[:/]\d|\d-\d")


def read_arrivals(column: Column, names: Sequence[str], time_unit: str | None) -> tuple[Floats, float | None, str]:
    """Seconds from the first arrival, to the microsecond and in file order, and a note on how they were read."""
    cells = column.cells
    if pa.types.is_temporal(cells.type):
        column.require(as_flags(cells.is_valid()), "is missing.")
        times_us = _to_us(np.asarray(cells.cast(pa.int64()), np.float64), cells.type.unit)
        reading = "dates and times" if pa.types.is_timestamp(cells.type) else _WORDS[cells.type.unit]
    elif is_text(cells) and _holds_dates(cells):
        times_us, reading = read_dates_us(column).astype(np.float64), "dates and times"
    else:
        values = read_numbers(column)
        column.require(values >= 0, "is negative, which a time cannot be. Correct or remove the row.")
        column.require(values < 2.0**63, "is too large for a time. Correct or remove the row.")
        _require_precision(column, values)
        unit, reason = (time_unit, "as asked") if time_unit else _infer_unit(column, values, names)
        times_us, reading = _to_us(values, unit), f"{_WORDS[unit]} ({reason})"

    arrival_s = (times_us - times_us.min()) / 1e6
    if arrival_s.max() > _MAX_DURATION_S:
        column.refuse(
            int(np.abs(arrival_s - np.median(arrival_s)).argmax()),
            f"is years away from other rows, read as {reading}. Correct the row, or the unit with --time-unit.",
        )
    duration = format_duration(float(arrival_s.max()))
    dated = reading == "dates and times" or _epoch_unit(times_us) == "us"
    return (
        arrival_s,
        float(times_us.min()) / 1e6 if dated else None,
        f"Column {shown(column.name)} was read as {reading}, so the trace lasts {duration}.",
    )


def _to_us(values: Floats, unit: str) -> Floats:
    """A float64 holds an epoch time to a quarter of a microsecond, so rounding recovers it exactly."""
    return np.rint(values / 1000 if unit == "ns" else values * (1e6 / PER_SECOND[unit]))


def _holds_dates(cells: pa.ChunkedArray) -> bool:
    # By majority, so that a bad first row is the one that is blamed.
    sample = [text for text in cells.slice(0, 25).to_pylist() if text]
    return 2 * sum(bool(_DATE_LIKE.search(text)) for text in sample) > len(sample)


def _require_precision(column: Column, values: Floats) -> None:
    """Rounded epoch times still parse, but put thousands of requests on one instant."""
    cells = column.cells
    if cells.type == pa.float32():
        column.require(values < 2**24, "is a 32-bit float, too coarse for a time this large. Export it as 64-bit.")
    elif is_text(cells) and len(values) > 1 and values.min() >= _EPOCH_S[0]:
        rounded = r"^\s*\d([.,]\d{1,5})?[eE]"
        if all(pc.all(pc.match_substring_regex(part, rounded)).as_py() for part in (cells.slice(0, 1), cells)):
            column.refuse(0, "has lost its last digits, as when a spreadsheet saves it. Export the times in full.")


def _infer_unit(column: Column, values: Floats, names: Sequence[str]) -> tuple[str, str]:
    """The unit and the evidence for it."""
    layout, _ = nearest_layout(names)
    epoch_unit = _epoch_unit(values)
    span = float(np.ptp(values))
    mean_gap = span / max(len(values) - 1, 1)
    if layout.unit:
        if epoch_unit in (None, layout.unit):
            return layout.unit, "by its name"
        doubt = f"its name says {_WORDS[layout.unit]}, but its values look like Unix time in {_WORDS[epoch_unit]}"
    elif epoch_unit:
        return epoch_unit, "Unix time, by its size"
    elif not layout.whole_unit:
        doubt = "it holds numbers where dates are usual (if they are a spreadsheet's days, save them as dates)"
    elif "chatid" in map(key, names):
        return "s", "the file has chat_id, like Bailian's"
    elif (values != np.floor(values)).any():
        if mean_gap <= 60:
            return "s", "it has fractions"
        doubt = "fractions suggest seconds, but that would mean under one request a minute"
    else:
        # Whole seconds that are taken for milliseconds show as a brief and very dense trace.
        span_s, gap_s = span / PER_SECOND[layout.whole_unit], mean_gap / PER_SECOND[layout.whole_unit]
        brief = (gap_s < 0.01 and span_s < 600) or (span_s < 1 and len(values) >= 10)
        # With Mooncake's block ids it takes more to doubt its unit: a load test can well run at 1,000 requests/s.
        if not span or not (brief and (gap_s < 0.0004 or "hashids" not in map(key, names))):
            return layout.whole_unit, f"whole numbers in the {layout.name} layout"
        doubt = f"whole numbers suggest {_WORDS[layout.whole_unit]}, but the trace would be implausibly brief"
    raise InputError(
        f"{column.origin.path}, column {shown(column.name)}: the unit is unclear: {doubt}. "
        f"Its {len(values):,} requests take {format_duration(span)} if it is seconds, "
        f"and {format_duration(span / 1000)} if milliseconds. Say which with --time-unit s, ms, us or ns."
    )


def _epoch_unit(values: Floats) -> str | None:
    """Epoch times huddle around a date, where offsets spread out from zero. Medians ignore a stray row."""
    sample = values[:: len(values) // 1000 + 1]
    middle = np.median(sample)
    if np.median(np.abs(sample - middle)) > middle / 20:
        return None
    return next((unit for unit, scale in PER_SECOND.items() if _EPOCH_S[0] <= middle / scale <= _EPOCH_S[1]), None)
