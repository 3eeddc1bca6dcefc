"""The three tables that data flows through: Trace (recorded), Plan (to send) and Run (what happened)."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, NamedTuple

import msgspec
import numpy as np
import pandas as pd
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]

LABELS = ("tenant", "scenario", "model", "priority")


@dataclass(frozen=True)
class Trace:
    """Recorded requests, in order of arrival.

    `rows` always has `arrival_s` (float, from the first arrival), `input_tokens` and `output_tokens` (int).
    It has `stream` (bool) and the categorical LABELS, `region` and `session` where the file does.
    """

    rows: pd.DataFrame
    source: str
    format: str
    notes: tuple[str, ...] = ()

    @property
    def duration_s(self) -> float:
        return float(self.rows["arrival_s"].iloc[-1])


@dataclass(frozen=True)
class Plan:
    """Requests to send, in order of `due_s`. A row's position is its request id.

    `rows` has `due_s` (float), `input_tokens` and `output_tokens` (int), `stream` (bool), and the categorical
    `client` and LABELS. Only `client` and `tenant` are never null.
    """

    rows: pd.DataFrame
    duration_s: float
    speedup: float | None = None  # how many times faster than recorded; None where nothing was recorded
    adjusted: Mapping[str, int] = field(default_factory=dict)  # rows that a policy skipped or changed, by reason
    notes: tuple[str, ...] = ()
    # Requests due in [start, end) are judged. The others only warm the server up and keep the load on.
    measured_s: tuple[float, float] | None = None

    @property
    def measured(self) -> Flags:
        due_s: Floats = self.rows["due_s"].to_numpy()
        start, end = self.measured_s or (-np.inf, np.inf)
        return (due_s >= start) & (due_s < end)

    @property
    def rate_rps(self) -> float | None:
        start, end = self.measured_s or (0.0, self.duration_s)
        return int(self.measured.sum()) / (end - start) if end > start else None


class Outcome(StrEnum):
    OK = "ok"
    REJECTED = "rejected"  # HTTP 429
    HTTP_ERROR = "http_error"
    STREAM_ERROR = "stream_error"  # an error event inside a 200
    ABORTED = "aborted"  # finish_reason "abort"
    CUT = "cut"  # the reply ended before the answer did
    EMPTY = "empty"  # finished without a token
    MALFORMED = "malformed"
    TOO_LARGE = "too_large"
    TIMEOUT = "timeout"
    CONNECT_ERROR = "connect_error"
    CLIENT_LIMIT = "client_limit"  # we ran out of descriptors or ports: no fault of the server
    UNFINISHED = "unfinished"  # in flight when the run ended
    NOT_SENT = "not_sent"  # the run ended first


# What a runner adds to a plan's rows. Times count from the run's start; null means not measured.
OBSERVED = {
    "url_index": "Int16",
    "sent_s": "float64",
    "first_token_s": "float64",
    "first_answer_s": "float64",  # the first text that is neither reasoning nor a tool call
    "end_s": "float64",  # the last token, or the moment of failure
    "prompt_tokens": "Int32",
    "completion_tokens": "Int32",
    "cached_tokens": "Int32",
    "chunks": "Int32",
    "status": "Int16",
    "outcome": "category",
    "error": "category",
    "queue_s": "float32",  # the server's own figure
    "max_gap_s": "float32",
    "connect_s": "float32",  # the part of the send lag spent waiting for a connection
    "read_lag_s": "float32",  # how late our own stalls may have stamped the first or last token
    "stall_s": "float32",  # our longest stall while the request was open
    "stalls": "Int32",
}


class Gaps(NamedTuple):
    """The token gaps of some requests: those of `request_id[i]` are `gaps_us[offsets[i]:offsets[i + 1]]`."""

    request_id: Ints
    offsets: Ints
    gaps_us: NDArray[np.uint32]


# `gave_up`: stopped because it had already failed. `killed`: the process died, so nothing recorded an end.
Ending = Literal["complete", "gave_up", "interrupted", "server_lost", "disk_full", "killed"]


class RunInfo(msgspec.Struct, frozen=True):
    duration_s: float
    measured_s: tuple[float, float] | None = None
    ending: Ending = "complete"
    started_unix_s: float | None = None
    loop_lag_ms: dict[str, float] | None = None
    timestamps: Literal["kernel", "user", "virtual"] = "virtual"


@dataclass(frozen=True)
class Run:
    """Exactly one row for each planned request: `request_id`, `measured`, the plan's columns and OBSERVED.

    Gaps outnumber rows a hundredfold, so they are read in batches and never held whole.
    """

    rows: pd.DataFrame
    gaps: Callable[[], Iterable[Gaps]]
    info: RunInfo


def run_rows(plan: Plan, observed: Mapping[str, object]) -> pd.DataFrame:
    """A run's table from whole columns, in plan order. OBSERVED columns that are left out are null."""
    rows = plan.rows.reset_index(drop=True).assign(measured=plan.measured)
    rows.insert(0, "request_id", np.arange(len(rows)))
    for name, dtype in OBSERVED.items():
        rows[name] = pd.Series(observed.get(name), index=rows.index, dtype=dtype)
    return rows
