"""Dates and times written as text."""

from contextlib import suppress
from datetime import date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from replayer.core.tables import Floats, Ints
from replayer.traces.cells import Column, as_flags, by_value

_PARTS = (
    r"(?i)^\s*(?P<date>.+?),?[T ]+(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d):(?P<second>[0-5]\d(?:[.,]\d+)?)"
    r"\s*(?P<half>[AP]M)?\s*(?P<zone>Z|UTC|GMT|[+-](?:0\d|1[0-4])(?::?[0-5]\d)?)?\s*$"
)
_CLEAR = ("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y")
_DAY_FIRST = (*_CLEAR, "%d/%m/%Y", "%d-%m-%Y")
_MONTH_FIRST = (*_CLEAR, "%m/%d/%Y", "%m-%d-%Y")
_NOT_A_TIME = "is not a date with a time to the second. Write it as 2024-05-10 18:17:03.98."


def read_dates_us(column: Column) -> Ints:
    """Microseconds from 1970. Times that have no zone are taken as UTC, whatever the machine's own."""
    # Arrow would also take a bare date or minute, which puts many requests on one instant.
    if as_flags(pc.match_substring_regex(column.cells, r"^.{16}:")).all():
        for zone in (None, "UTC"):
            with suppress(pa.ArrowInvalid):
                # A failing cast is slow, so one cell tries it first.
                column.cells.slice(0, 1).cast(pa.timestamp("ns", zone))
                times_ns = column.cells.cast(pa.timestamp("ns", zone))
                return (np.asarray(times_ns.cast(pa.int64()), np.int64) + 500) // 1000
    return _from_parts(column)


def _from_parts(column: Column) -> Ints:
    parts = pc.extract_regex(column.cells, _PARTS)
    column.require(as_flags(parts.is_valid()), _NOT_A_TIME)
    dates, hours, minutes, seconds, halves, zones = parts.flatten()

    hour = np.asarray(hours.cast(pa.int64()))
    twelve_hour = as_flags(pc.not_equal(halves, ""))
    column.require(~twelve_hour | (hour <= 12), _NOT_A_TIME)
    hour = np.where(twelve_hour, hour % 12 + 12 * as_flags(pc.equal(pc.ascii_upper(halves), "PM")), hour)

    offset_min = np.asarray(by_value(zones, lambda texts: pa.array(map(_offset_min, texts.to_pylist()))))
    if offset_min.any():
        column.require(as_flags(pc.not_equal(zones, "")), "has no time zone, while other rows have one. Add it.")

    minute = (_days(column, dates) * 24 + hour) * 60 + np.asarray(minutes.cast(pa.int64())) - offset_min
    second = np.asarray(pc.replace_substring(seconds, ",", ".").cast(pa.float64()))
    return np.asarray(minute * 60_000_000 + np.rint(second * 1e6).astype(np.int64))


def _days(column: Column, dates: pa.ChunkedArray) -> Ints:
    def reading(formats: tuple[str, ...]) -> Floats:
        days = by_value(dates, lambda texts: pa.array([_day(text, formats) for text in texts.to_pylist()]))
        return np.asarray(days)

    best, other = sorted((reading(_DAY_FIRST), reading(_MONTH_FIRST)), key=lambda days: int(np.isnan(days).sum()))
    column.require(~np.isnan(best), _NOT_A_TIME)
    # Only intervals matter, so a trace within one date reads the same either way.
    if not np.isnan(other).any():
        column.require(
            best - best[0] == other - other[0],
            "is ambiguous: the day or the month may come first. Write dates as 2024-05-10.",
        )
    return best.astype(np.int64)


def _day(text: str, formats: tuple[str, ...]) -> float:
    for form in formats:
        with suppress(ValueError):
            return float((datetime.strptime(text, form).date() - date(1970, 1, 1)).days)
    return np.nan


def _offset_min(zone: str) -> int:
    if not zone.startswith(("+", "-")):
        return 0
    minutes = int(zone[1:3]) * 60 + int(zone[3:].lstrip(":") or 0)
    return -minutes if zone[0] == "-" else minutes
