"""Traffic that is known only as figures over time, and not request by request."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import pandas as pd

from replayer.core.tables import Floats


@dataclass(frozen=True)
class Series:
    """One column of a table, in order of time or else of its rows. NaN is a gap."""

    name: str
    values: Floats
    unix_s: Floats | None = None  # if the table has dates
    labels: tuple[str, ...] = ()  # each row's time as it was written, such as a year, if there is such a column
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class History:
    """Rates from a monitoring system. Row i of a frame is the mean rate up to `start_unix_s + i * step_s`."""

    source: str
    start_unix_s: float
    step_s: float
    # `requests` always; `input_tokens` and `output_tokens` where known. Each is per second, with a column for each
    # value of `label` (or the one column `all`), and NaN for a gap.
    rates: Mapping[str, pd.DataFrame]
    label: str | None = None
    # For `input_tokens` and `output_tokens`, where known: each bucket's upper edge (the last is infinite) and count.
    lengths: Mapping[str, tuple[Floats, Floats]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
