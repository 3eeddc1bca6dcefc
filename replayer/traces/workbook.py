"""Excel workbooks. A sheet is read as the CSV file that it would be with every digit kept."""

import csv
import io
import warnings
import zipfile
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import Any

import openpyxl

from replayer.core.errors import InputError, suggest
from replayer.traces.cells import HEADER_WITHIN_LINES, Picker, RawTable, Skipped, shown
from replayer.traces.delimited import read_delimited
from replayer.traces.roles import listing
from replayer.traces.sources import Source
from replayer.traces.text import require_likely_ratio

MAX_UNPACKED_BYTES = 2**30


def read_workbook(
    file: io.BufferedIOBase, source: Source, picker: Picker, skipped: Skipped, sheet: str | None
) -> RawTable:
    file.seek(0)
    data = io.BytesIO(file.read())
    try:
        unpacked_bytes = sum(member.file_size for member in zipfile.ZipFile(data).infolist())
        require_likely_ratio(source, unpacked_bytes, source.path.stat().st_size, "zip")
        if unpacked_bytes > MAX_UNPACKED_BYTES:
            raise InputError(f"{source} unpacks to over 1 GiB, the limit for a workbook. Save the sheet as CSV.")
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which do not matter here
            sheets = {each.title: each for each in openpyxl.load_workbook(data, read_only=True, data_only=True)}
            for each in sheets.values():
                each.reset_dimensions()  # some writers state a wrong size
            name = _choose(sheets, sheet, source, picker)
            text = _as_csv(sheets[name].values)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise InputError(
            f"{source} is a zip archive, or an Excel workbook that is damaged ({shown(str(error))}). "
            "Unpack it, or save it again."
        ) from None
    table = read_delimited(text, source, picker, skipped)
    return replace(table, notes=(*table.notes, f"Read the sheet {shown(name)}.")) if len(sheets) > 1 else table


def _choose(sheets: dict[str, Any], wanted: str | None, source: Source, picker: Picker) -> str:
    if wanted is not None:
        if wanted not in sheets:
            raise InputError(f"{source} has no sheet {wanted!r}. {suggest(wanted, map(shown, sheets))}")
        return wanted
    visible = [name for name, sheet in sheets.items() if sheet.sheet_state == "visible"] or list(sheets)
    heads = {name: _as_csv(islice(sheets[name].values, HEADER_WITHIN_LINES)) for name in visible}
    fitting = [name for name, head in heads.items() if picker.fits(picker.header(head).names)]
    if len(fitting) > 1:
        raise InputError(
            f"{source} has several sheets with suitable columns: {listing(fitting)}. Name one with --sheet."
        )
    return (fitting or visible)[0]


def _as_csv(cells: Iterable[Iterable[object]]) -> io.StringIO:
    # With no line end inside a cell, a line's number is its row's.
    rows = [["" if cell is None else " ".join(str(cell).splitlines()) for cell in row] for row in cells]
    width = max((place for row in rows for place, cell in enumerate(row, 1) if cell), default=0)
    text = io.StringIO(newline="")
    csv.writer(text).writerows((row + [""] * width)[:width] for row in rows)
    text.seek(0)
    return text
