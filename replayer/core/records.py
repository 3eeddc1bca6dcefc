"""The base of everything that is stored as JSON, and the records that every layer shares."""

import platform
from datetime import UTC, datetime

from msgspec import Struct, field

from replayer.core.version import __version__

FORMAT = 1
# Of a search, and of what rests on one. From 2 on, a capacity is always that of the whole workload.
SEARCH_FORMAT = 2


class Record(Struct, frozen=True, kw_only=True):
    pass


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _versions() -> dict[str, str]:
    import numpy as np

    return {"replayer": __version__, "python": platform.python_version(), "numpy": np.__version__}


class Origin(Record, frozen=True, kw_only=True):
    """The least that any result's manifest says."""

    created: str = field(default_factory=_now)
    versions: dict[str, str] = field(default_factory=_versions)


class Progress(Record, frozen=True, kw_only=True):
    """Of the run that is under way."""

    elapsed_s: float
    duration_s: float
    sent: int
    in_flight: int
    ok: int
    failed: int
    recent_ttft_s: float | None  # the slowest since the last report
