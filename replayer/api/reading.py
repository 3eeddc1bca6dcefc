"""The flags that say how to read a trace, as keyword arguments."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict, Unpack

from replayer.core.tables import Trace
from replayer.traces import read_trace

Sources = str | Path | Sequence[str | Path]


class ReadOptions(TypedDict, total=False):
    time_unit: str | None


def load_trace(trace: Sources, **options: Unpack[ReadOptions]) -> Trace:
    (path,) = [trace] if isinstance(trace, str | Path) else trace
    return read_trace(path, options.get("time_unit"))
