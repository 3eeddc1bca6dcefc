"""Dates and times written as text."""

import re
from contextlib import suppress
from datetime import date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from replayer.core.tables import Floats, Ints
from replayer.traces.cells import Column, UnclearError, as_flags, by_value

_PARTS = (
    r"(?i)^\s*(?P<date>.+?),?[T ]+(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d):(?P<second>[0-5]\d(?:[.,]\d+)?)"
    r"\s*(?P<half>[AP]M)?\s*(?P<zone>Z|UTC|GMT|[+-](?:0\d|1[0-4])(?::?[0-5]\d)?)?\s*$"
)
_COARSE_PARTS = (
    r"(?i)^\s*(?P<date>.+?)(?:,?[T ]+(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:[.,]\d+)?))?"
    r"\s*(?P<half>[AP]M)?\s*(?P<zone>Z|UTC|GMT|[+-](?:0\d|1[0-4])(?::?[0-5]\d)?)?)?\s*$"
)
_CLEAR = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y"),
    *("%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y", "%d. %B %Y", "%d. %b %Y", "%d/%b/%Y"),
    *("%a, %d %b %Y", "%a %d %b %Y", "%A, %d %B %Y", "%A %d %B %Y", "%a, %b %d, %Y", "%A, %B %d, %Y"),
)
_ORDERS = {"dmy": (*_CLEAR, "%d/%m/%Y", "%d-%m-%Y"), "mdy": (*_CLEAR, "%m/%d/%Y", "%m-%d-%Y")}
# Two digits of a year could be a day as well, so these are read only when the order is stated.
_STATED = {"dmy": ("%d/%m/%y", "%d-%m-%y", "%d.%m.%y"), "mdy": ("%m/%d/%y", "%m-%d-%y", "%m.%d.%Y", "%m.%d.%y")}
_SAY_WHICH = "Say which with --date-order dmy or mdy."
_NOT_A_DATE = "is not a date. Write it as 2024-05-10."
_NOT_A_TIME = "is not a date with a time to the second. Write it as 2024-05-10 18:17:03.98."


def read_dates_us(column: Column, order: str | None = None, coarse: bool = False) -> tuple[Ints, str | None]:
    """Microseconds from 1970, and the order of day and month if it mattered. `coarse` allows days or minutes alone.

    Times that have no zone are taken as UTC, whatever the machine's own.
    """
    # Arrow would also take a bare date or minute, which puts many requests on one instant.
    if as_flags(pc.equal(pc.binary_slice(column.cells.cast(pa.binary()), 16, 17), b":")).all():
        for zone in (None, "UTC"):
            with suppress(pa.ArrowInvalid):
                # A failing cast is slow, so one cell tries it first.
                column.cells.slice(0, 1).cast(pa.timestamp("ns", zone))
                times_ns = column.cells.cast(pa.timestamp("ns", zone))
                return (np.asarray(times_ns.cast(pa.int64()), np.int64) + 500) // 1000, None
    return _from_parts(column, order, coarse)


def has_zone(text: str) -> bool:
    return bool((parts := re.match(_COARSE_PARTS, text)) and parts["zone"])


def _from_parts(column: Column, order: str | None, coarse: bool) -> tuple[Ints, str | None]:
    parts = pc.extract_regex(column.cells, _COARSE_PARTS if coarse else _PARTS)
    column.require(as_flags(parts.is_valid()), _NOT_A_DATE if coarse else _NOT_A_TIME)
    dates, hours, minutes, seconds, halves, zones = parts.flatten()
    if coarse:
        hours, minutes, seconds = (pc.utf8_lpad(part, 1, "0") for part in (hours, minutes, seconds))

    hour = np.asarray(hours.cast(pa.int64()))
    twelve_hour = as_flags(pc.not_equal(halves, ""))
    column.require(~twelve_hour | (hour <= 12), _NOT_A_TIME)
    hour = np.where(twelve_hour, hour % 12 + 12 * as_flags(pc.equal(pc.ascii_upper(halves), "PM")), hour)

    offset_min = np.asarray(by_value(zones, lambda texts: pa.array(map(_offset_min, texts.to_pylist()))))
    for row in np.flatnonzero(as_flags(pc.equal(zones, "")))[:1] if offset_min.any() else ():
        column.refuse(row, "has no time zone, while other rows have one. Add it.")

    days, order = _days(column, dates, order)
    minute = (days * 24 + hour) * 60 + np.asarray(minutes.cast(pa.int64())) - offset_min
    second = np.asarray(pc.replace_substring(seconds, ",", ".").cast(pa.float64()))
    return np.asarray(minute * 60_000_000 + np.rint(second * 1e6).astype(np.int64)), order


def _days(column: Column, dates: pa.ChunkedArray, stated: str | None) -> tuple[Ints, str | None]:
    def reading(formats: tuple[str, ...]) -> Floats:
        days = by_value(dates, lambda texts: pa.array([_day(text, formats) for text in texts.to_pylist()]))
        return np.asarray(days)

    readings = {order: reading(formats) for order, formats in _ORDERS.items()}
    order, other = sorted(readings, key=lambda each: int(np.isnan(readings[each]).sum()))
    if stated:
        order = stated
        readings[order] = reading(
            (*_STATED[order], *_ORDERS[order]) if order == "mdy" else (*_ORDERS[order], *_STATED[order])
        )
    days = readings[order]
    unread = np.flatnonzero(np.isnan(days))
    if (
        len(unread) * 2 > len(days)
        and not stated
        and not all(np.isnan(reading(each)).all() for each in _STATED.values())
    ):
        column.refuse(unread[0], f"may have its day, month and year in several orders. {_SAY_WHICH}", UnclearError)
    if not stated and len(unread) and not np.isnan(readings[other][unread]).all():
        column.refuse(unread[0], f"has the day and the month in another order than other rows. {_SAY_WHICH}")
    column.require(~np.isnan(days), f"is not a date in the order {stated}." if stated else _NOT_A_DATE)
    differ = np.flatnonzero(readings["dmy"] != readings["mdy"])
    if len(differ) and not stated and not np.isnan(readings[other]).any():
        column.refuse(differ[0], f"is ambiguous: the day or the month may come first. {_SAY_WHICH}", UnclearError)
    return days.astype(np.int64), order if len(differ) else None


def _day(text: str, formats: tuple[str, ...]) -> float:
    text = re.sub(r"(?i)(?<=\d)(st|nd|rd|th)\b|(?<=\bsep)t\b", "", text)  # 4th, and Sept
    for form in formats:
        with suppress(ValueError):
            return float((datetime.strptime(text, form).date() - date(1970, 1, 1)).days)
    return np.nan


def _offset_min(zone: str) -> int:
    if not zone.startswith(("+", "-")):
        return 0
    minutes = int(zone[1:3]) * 60 + int(zone[3:].lstrip(":") or 0)
    return -minutes if zone[0] == "-" else minutes
