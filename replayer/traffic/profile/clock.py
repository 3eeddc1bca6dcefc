"""From a trace's seconds to the time on the wall."""

from dataclasses import dataclass
from datetime import datetime, tzinfo

import numpy as np
import pandas as pd

from replayer.core.tables import Floats
from replayer.core.units import DAY_S, HOUR_S

WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")


@dataclass(frozen=True)
class Clock:
    """Without dates, the trace's start stands for the midnight that begins day 1."""

    start_unix_s: float | None
    zone: tzinfo

    @property
    def dated(self) -> bool:
        return self.start_unix_s is not None

    @property
    def days(self) -> tuple[str, ...]:
        return day_names(dated=self.dated)

    def local_s(self, times_s: Floats) -> Floats:
        """Seconds on the wall since a midnight that began a week."""
        if self.start_unix_s is None:
            return times_s
        moments = pd.to_datetime(np.rint(times_s + self.start_unix_s).astype(np.int64), unit="s", utc=True)
        wall = moments.tz_convert(self.zone).tz_localize(None).to_numpy("datetime64[s]")
        return wall.astype(np.float64) + 3 * DAY_S  # 1970 began on a Thursday

    def text(self, time_s: float) -> str:
        if self.start_unix_s is not None:
            return f"{datetime.fromtimestamp(self.start_unix_s + time_s, self.zone):%a %Y-%m-%d %H:%M:%S}"
        parts = zip((time_s // DAY_S, time_s // HOUR_S % 24, time_s // 60 % 60, time_s // 1 % 60), "dhms", strict=True)
        return "".join(f"{count:.0f}{unit}" for count, unit in parts if count) or "0s"


def day_names(*, dated: bool) -> tuple[str, ...]:
    return WEEKDAYS if dated else tuple(f"Day {number}" for number in range(1, 8))
