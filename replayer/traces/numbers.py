"""Numbers as files spell them. A column has one spelling, and one that reads two ways is refused."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from replayer.core.tables import Floats, Ints
from replayer.traces.cells import Column, as_flags, by_value, is_text

MOST_RECORDED_TOKENS = 100_000_000  # far beyond any context window, and within the 32 bits of a run's counts

_SPACERS = "[ '_\u00a0\u2009\u202f\u2019]"  # between thousands, and never a decimal mark


def read_counts(column: Column, unit: str = "token") -> Ints:
    cells = column.cells
    # Tidy counts skip the copies that floats would take.
    if pa.types.is_integer(cells.type) or (is_text(cells) and pc.all(pc.ascii_is_decimal(cells)).as_py()):
        with suppress(pa.ArrowInvalid):
            counts: Ints = np.require(cells.cast(pa.int64()), requirements="W")
            if not cells.null_count and len(counts) and counts.min() >= 0 and counts.max() <= MOST_RECORDED_TOKENS:
                return counts
    values = read_numbers(column, whole=True)
    count = f"{'an' if unit[0] in 'aeiou' else 'a'} {unit} count"
    column.require(values >= 0, f"is negative, which {count} cannot be. Correct or remove the row.")
    column.require(
        values <= MOST_RECORDED_TOKENS,
        f"is over {MOST_RECORDED_TOKENS:,}, too large for {count}. Correct the row.",
    )
    column.require(values == np.floor(values), f"is not a whole number of {unit}s. Correct or remove the row.")
    return values.astype(np.int64)


def read_pauses(column: Column) -> Floats:
    """Seconds, and NaN where the cell is empty."""
    cells = column.cells.cast(pa.string())
    empty = as_flags(pc.equal(pc.utf8_trim_whitespace(cells.fill_null("")), ""))
    values = read_numbers(replace(column, cells=pc.if_else(empty, "0", cells)))
    return np.where(empty, np.nan, values.clip(min=0))


def read_numbers(column: Column, whole: bool = False) -> Floats:
    """Finite numbers. `whole` says that they should have no fraction, which tells thousands from decimals."""
    values = _from_text(column, whole) if is_text(column.cells) else _floats(column.cells)
    column.require(np.isfinite(values), "is not a number. Correct or remove the row.")
    return values


def _floats(cells: pa.ChunkedArray) -> Floats:
    """Null becomes NaN."""
    return np.asarray(cells.cast(pa.float64(), safe=False))


def _from_text(column: Column, whole: bool) -> Floats:
    cells = column.cells
    # Where the comma is the decimal mark, programs separate cells with something else.
    point_is_usual = column.origin.delimiter in (",", None)
    if (point_is_usual and not whole) or pc.all(pc.ascii_is_decimal(cells)).as_py():
        with suppress(pa.ArrowInvalid):
            return _floats(cells)

    by_point = _floats(by_value(cells, lambda texts: _spelled(texts, ".", ",", usual=point_is_usual)))
    by_comma = _floats(by_value(cells, lambda texts: _spelled(texts, ",", ".", usual=False)))
    point_faults, comma_faults = (
        np.isnan(values) | (whole & (values != np.floor(values))) for values in (by_point, by_comma)
    )
    if not point_faults.any() and not comma_faults.any():
        same = by_point == by_comma
        has_point = as_flags(pc.match_substring(cells, "."))
        # 1.000 among counts that have no decimals is more likely a thousand than one.
        if not point_is_usual or (whole and has_point.any() and not has_point.all()):
            for row in np.flatnonzero(~same)[:1]:
                column.refuse(row, "is ambiguous: its separator may mark decimals or thousands. Save plain numbers.")
        return by_point
    if point_is_usual and not pc.any(pc.match_substring(cells, ",")).as_py():
        return by_point
    # The reading with fewer faults is the file's own, so its first fault is the row to name.
    return by_comma if comma_faults.sum() < point_faults.sum() else by_point


def _spelled(texts: pa.Array, decimal: str, thousands: str, usual: bool) -> pa.Array:
    """The numbers under one convention, and null for a text that does not follow it."""
    texts = pc.utf8_trim_whitespace(texts)
    # A program groups digits in every row and in one way: beside 4808 or 4 808, 1.234 is no thousand.
    ruled_out = not usual and pc.any(pc.match_substring_regex(texts, rf"^\d{{4}}|\d{_SPACERS}\d")).as_py()
    mark = _SPACERS if ruled_out else f"(?:{_SPACERS}|[{thousands}])"
    digits = rf"(\d+|[1-9]\d{{0,2}}({mark}\d{{3}})+)"
    valid = pc.match_substring_regex(texts, rf"^[+-]?({digits}([{decimal}]\d*)?|[{decimal}]\d+)([eE][+-]?\d{{1,3}})?$")
    plain = pc.replace_substring(pc.replace_substring_regex(texts, rf"^\+|{mark}", ""), decimal, ".")
    return pc.if_else(valid, plain, None).cast(pa.float64())
