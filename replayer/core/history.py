"""Traffic that is known only as figures over time, and not request by request."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from replayer.core.tables import Floats

_BUSIEST_S = 3600


@dataclass(frozen=True)
class Series:
    """One column of a table, in order of time or else of its rows. NaN is a gap."""

    name: str
    values: Floats
    unix_s: Floats | None = None  # if the table has dates
    labels: tuple[str, ...] = ()  # each row's time as it was written, such as a year, if there is such a column
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Scrapes:
    """What each replica reported, scrape by scrape. An array has a row for each replica."""

    interval_s: float
    phases: Floats  # how much later than the first replica each is scraped, as a share of the interval
    finished: Floats  # requests, in each interval
    latency_s: Floats | None  # of those requests, added up
    in_flight: Floats | None  # running and waiting, at the intervals' edges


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
    scrapes: Scrapes | None = None  # of the busiest hour

    def busiest_hour(self) -> slice | None:
        """The rows of the busiest hour, or of the most that the gaps allow. None if there are no requests."""
        total = self.rates["requests"].sum(axis=1, min_count=1)
        longest = int(total.notna().groupby(total.isna().cumsum()).sum().max())
        for count in range(min(max(1, round(_BUSIEST_S / self.step_s)), longest), 0, -1):
            if (means := total.rolling(count).mean()).max() > 0:
                end = int(np.nanargmax(means.to_numpy())) + 1
                return slice(end - count, end)
        return None
