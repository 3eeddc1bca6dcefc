"""One numeric column of any table."""

import io

import numpy as np
import pandas as pd

from replayer.core.errors import InputError
from replayer.core.history import Series
from replayer.traces.reading import Reading
from replayer.traces.sources import Sources, find_sources
from replayer.traces.text import read_text


def read_series(sources: Sources, value: str | None, reading: Reading) -> Series:
    text = read_text(find_sources(sources)[0][0].path)
    table = pd.read_csv(io.StringIO(text), header=None if text[:1].isdigit() else 0).rename(columns=str)
    time = next((name for name in table if str(name).lower() in ("timestamp", "time", "date", "month", "year")), None)
    numeric = [str(name) for name in table.select_dtypes("number") if name != time and value in (None, name)]
    if len(numeric) != 1:
        raise InputError(f"Name one of {', '.join(map(str, table))} with --value.")
    labels, unix_s = () if time is None else tuple(map(str, table[time])), None
    if labels and len(labels[0]) >= 10 and "-" in labels[0]:
        unix_s = np.array([pd.Timestamp(label).timestamp() for label in labels])
    return Series(numeric[0], table[numeric[0]].to_numpy(np.float64), unix_s, labels)
