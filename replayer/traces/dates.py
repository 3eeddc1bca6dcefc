"""Dates and times written as text."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from replayer.core.tables import Floats, Ints
from replayer.traces.cells import Column, UnclearError, as_flags, by_value

_PARTS = (
    r"(?i)^\s*(?P<date>.+?)(?:,?[T ]+(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:[.,]\d+)?))?"
    r"\s*(?P<half>[AP]M)?\s*(?P<zone>Z|UTC|GMT|[+-](?:0\d|1[0-4])(?::?[0-5]\d)?)?)?\s*$"
)
_DAY = r"(0?[1-9]|[12]\d|3[01])(st|nd|rd|th|\.)?"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# pandas would make up a missing day or year, so it is given only dates that have all three parts.
_IN_WORDS = rf"(?i)([a-z]+,? +)?({_DAY}[ /-]+{_MONTH}|{_MONTH} +{_DAY}),?[ /-]+[12]\d{{3}}|{_DAY}-{_MONTH}-\d\d"
_ORDERS = {"dmy": "%d/%m", "mdy": "%m/%d"}
_SAY_WHICH = "Say which with --date-order dmy or mdy."
_NOT_A_DATE = "is not a date. Write it as 2024-05-10."
_NOT_A_TIME = "is not a date with a time to the second. Write it as 2024-05-10 18:17:03.98."


def read_dates_us(column: Column, order: str | None = None, coarse: bool = False) -> tuple[Ints, str | None]:
    """Microseconds from 1970, and the order of day and month if it mattered. `coarse` allows days or minutes alone.

    Times that have no zone are taken as UTC, whatever the machine's own.
    """
    # Arrow would also take a date or a minute alone, which puts many requests on one instant.
    if as_flags(pc.equal(pc.binary_slice(column.cells.cast(pa.binary()), 16, 17), b":")).all():
        for zone in (None, "UTC"):
            with suppress(pa.ArrowInvalid):
                # A failing cast is slow, so one cell tries it first.
                column.cells.slice(0, 1).cast(pa.timestamp("ns", zone))
                times_ns = column.cells.cast(pa.timestamp("ns", zone))
                return (np.asarray(times_ns.cast(pa.int64()), np.int64) + 500) // 1000, None
    return _from_parts(column, order, coarse)


def has_zone(text: str) -> bool:
    return bool((parts := re.match(_PARTS, text)) and parts["zone"])


def _from_parts(column: Column, order: str | None, coarse: bool) -> tuple[Ints, str | None]:
    parts = pc.extract_regex(column.cells, _PARTS)
    dates, hours, minutes, seconds, halves, zones = parts.flatten()
    if coarse:
        column.require(as_flags(parts.is_valid()), _NOT_A_DATE)
        hours, minutes, seconds = (pc.utf8_lpad(part, 1, "0") for part in (hours, minutes, seconds))
    column.require(as_flags(pc.not_equal(seconds, "")), _NOT_A_TIME)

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
    """Days from 1970. Where day and month could be swapped, the order is the stated one or the only one that fits."""
    coded = dates.dictionary_encode().unify_dictionaries().combine_chunks()
    codes, texts = np.asarray(coded.indices), pd.Series(coded.dictionary.to_pylist(), dtype=object)
    numeric = texts.str.replace(r"[-.]", "/", regex=True)
    in_words = _parsed(texts.where(texts.str.fullmatch(_IN_WORDS)), "mixed")
    clear = np.fmax(in_words, _parsed(numeric, "%Y/%m/%d"))
    short_year = numeric.str.fullmatch(r"\d\d?/\d\d?/\d\d").any()
    if not stated:  # dates with points have the day first wherever they are usual
        clear, numeric = np.fmax(clear, _parsed(texts, "%d.%m.%Y")), texts.str.replace("-", "/")

    def reading(order: str, year: str, known: Floats = clear) -> Floats:
        return np.where(np.isnan(known), _parsed(numeric, f"{_ORDERS[order]}/{year}"), known)

    readings = {order: reading(order, "%Y")[codes] for order in _ORDERS}
    order, other = sorted(readings, key=lambda each: int(np.isnan(readings[each]).sum()))
    # Two digits of a year could be a day as well, so they are read only when the order is stated.
    if stated:
        order = stated
        readings[order] = reading(order, "%y", reading(order, "%Y"))[codes]
    elif len(unread := np.flatnonzero(np.isnan(readings[order]))):
        if len(unread) * 2 > len(codes) and short_year:
            column.refuse(unread[0], f"may have its day, month and year in several orders. {_SAY_WHICH}", UnclearError)
        if not np.isnan(readings[other][unread]).all():
            column.refuse(unread[0], f"has the day and the month in another order than other rows. {_SAY_WHICH}")
    column.require(~np.isnan(readings[order]), f"is not a date in the order {stated}." if stated else _NOT_A_DATE)
    differ = np.flatnonzero(readings["dmy"] != readings["mdy"])
    if len(differ) and not stated and not np.isnan(readings[other]).any():
        column.refuse(differ[0], f"is ambiguous: the day or the month may come first. {_SAY_WHICH}", UnclearError)
    return readings[order].astype(np.int64), order if len(differ) else None


def _parsed(texts: "pd.Series[Any]", form: str) -> Floats:
    """Days from 1970, or NaN. Whatever the format, pandas would take `now` and `today`."""
    moments = pd.to_datetime(texts.mask(texts.isin(("now", "today"))), format=form, errors="coerce")
    return np.asarray((moments.to_numpy("datetime64[D]") - np.datetime64(0, "D")) / np.timedelta64(1, "D"))


def _offset_min(zone: str) -> int:
    if not zone.startswith(("+", "-")):
        return 0
    minutes = int(zone[1:3]) * 60 + int(zone[3:].lstrip(":") or 0)
    return -minutes if zone[0] == "-" else minutes
