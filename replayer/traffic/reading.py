"""The flags that say how to read a trace, as keyword arguments."""

from typing import Unpack

from replayer.core.history import Series
from replayer.core.tables import Trace
from replayer.runners.settings import ReadOptions as ReadOptions, given_options
from replayer.traces import Reading, read_series, read_trace
from replayer.traces.reading import column_pairs
from replayer.traces.sources import Sources as Sources


def load_trace(trace: Sources, **options: Unpack[ReadOptions]) -> Trace:
    """The requests in a file, a folder, standard input (`-`), an https address, or several of those."""
    return read_trace(trace, _reading(options))


def load_series(file: Sources, value: str | None = None, **options: Unpack[ReadOptions]) -> Series:
    """One numeric column of any table. Without `value`, the only one that is not the time."""
    return read_series(file, value, _reading(options))


def _reading(options: ReadOptions) -> Reading:
    given = given_options(options, ReadOptions)
    return Reading(columns=column_pairs(given.pop("column", None)), **given)
