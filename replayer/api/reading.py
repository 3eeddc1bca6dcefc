"""The flags that say how to read a trace, as keyword arguments."""

from collections.abc import Mapping, Sequence
from typing import TypedDict, Unpack

from replayer.core.history import Series
from replayer.core.tables import Trace
from replayer.traces import read_trace
from replayer.traces.reading import Reading
from replayer.traces.series import read_series
from replayer.traces.sources import Sources as Sources, find_sources


class ReadOptions(TypedDict, total=False):
    time_unit: str | None
    date_order: str | None
    column: Mapping[str, str] | Sequence[str] | str | None
    sheet: str | None
    skip_bad_rows: bool | None
    tokenizer: str | None


def load_trace(trace: Sources, **options: Unpack[ReadOptions]) -> Trace:
    return read_trace(find_sources(trace)[0][0].path, options.get("time_unit"))


def load_series(file: Sources, value: str | None = None, **options: Unpack[ReadOptions]) -> Series:
    return read_series(file, value, Reading(options.get("time_unit")))
