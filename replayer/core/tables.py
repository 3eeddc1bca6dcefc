"""The three tables that data flows through: Trace (recorded), Plan (to send) and Run (what happened)."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from replayer.core import graph
from replayer.core.kinds import Endpoint, main_endpoint
from replayer.core.prefixes import Prefixes

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]

UNLABELLED = "(none)"
LABELS = ("tenant", "scenario", "model", "priority")


@dataclass(frozen=True)
class Trace:
    """Recorded requests, in order of arrival.

    `rows` always has `arrival_s` (float, from the first arrival), `input_tokens` and `output_tokens` (int).
    It has `stream` (bool) and the categorical LABELS, `region` and `session` where the file does; likewise
    `think_s`, and `prefix`, a node of `prefixes`. Task graphs add the categorical `task` and `after`, and `call`.
    """

    rows: pd.DataFrame
    source: str
    format: str
    notes: tuple[str, ...] = ()
    prefixes: Prefixes | None = None
    start_unix_s: float | None = None  # of the first arrival, if the file has dates

    @property
    def duration_s(self) -> float:
        return float(self.rows["arrival_s"].iloc[-1])


# The columns that a plan has only if some request needs them, and the value of the other requests.
EXTRAS: dict[str, Any] = {
    "session": np.int64(-1),
    "think_s": np.float64(np.nan),  # it is due this long after those it waits for; `due_s` only gives its order
    "history": np.False_,  # its prompt opens with an earlier request's prompt and answer
    "task": np.int64(-1),  # in a plan, a task's calls stand together, and all have its start as their `due_s`
    "call": np.int64(0),  # its number in its task
    "after": np.str_(""),  # lower numbers, such as "2 5": the calls it waits for beside its session's last turn
    "prefix": np.int64(-1),  # its first `prefix_tokens` lead to this node of `prefixes`
    "prefix_tokens": np.int64(0),
    "copy": np.int64(0),  # requests share text only within a copy
    "text": np.int64(-1),  # its place in `texts`
    "opening_chars": np.int64(0),  # of that text, which all copies share
    "natural_end": np.False_,  # the model ends its answer, so `output_tokens` is only a ceiling or a guess
    "cancel_tokens": np.int64(0),  # its client hangs up after this many
    "kind": np.str_(""),  # one of KINDS, if it is not for text generation. It then has no output tokens.
    "items": np.int64(0),  # texts to embed, or documents to rerank. `input_tokens` is their total, with a query each.
    "longest_tokens": np.int64(0),  # of one of those
    "query_tokens": np.int64(0),
    "images": np.int64(0),
    "image_width": np.int64(0),
    "image_height": np.int64(0),
    "reused": np.int64(-1),  # requests with the same number have the same images
    "audio_s": np.float64(0),
    "media_tokens": np.int64(0),  # the part of `input_tokens` that stands for its images or audio: an estimate
    "content": np.int64(-1),  # its place in its client's `contents`
}
TEXT_EXTRAS = [name for name, value in EXTRAS.items() if isinstance(value, str)]


class Retry(NamedTuple):
    attempts: int
    patience_s: float  # for the first token
    backoff_s: float


@dataclass(frozen=True)
class Plan:
    """Requests to send, in order of `due_s`. A row's position is its request id, except in a shard.

    `rows` has `due_s` (float), `input_tokens` and `output_tokens` (int), `stream` (bool), and the categorical
    `client` and LABELS. Only `client` and `tenant` are never null. It may have EXTRAS.
    """

    rows: pd.DataFrame
    duration_s: float
    speedup: float | None = None  # how many times faster than recorded; None where nothing was recorded
    adjusted: Mapping[str, int] = field(default_factory=dict)  # rows that a policy skipped or changed, by reason
    notes: tuple[str, ...] = ()
    # Requests due in [start, end) are judged. The others only warm the server up and keep the load on.
    measured_s: tuple[float, float] | None = None
    peak_s: tuple[float, float] | None = None  # where a peak was amplified
    concurrency: int | None = None  # a closed loop of this many users, for whom `due_s` only gives the order
    prefixes: Prefixes | None = None
    texts: Sequence[Any] = ()  # users' own requests, each a `workload.messages.OwnRequest`
    text: str = "prose"  # what generated prompts are made of: prose, code, random, or a path
    contents: Mapping[str, Any] = field(default_factory=dict)  # by client, each a `workload.content.Content`
    endpoints: Mapping[str, Endpoint] = field(default_factory=dict, repr=False)  # of clients that name their own
    retries: Mapping[str, Retry] = field(default_factory=dict)  # by client, as are the headers
    headers: Mapping[str, Mapping[str, str]] = field(default_factory=dict, repr=False)
    models: Mapping[str, str] = field(default_factory=dict)  # the server's name for a `model` label
    ranks: Mapping[str, int] = field(default_factory=dict)  # for a `priority` label; the lowest is served first

    @property
    def is_shard(self) -> bool:
        """Whether it is one worker's share of a plan. Its rows then have their `request_id` in the whole."""
        return "request_id" in self.rows

    def column(self, name: str) -> NDArray[Any]:
        """One of the rows' columns or of EXTRAS, as a contiguous array."""
        if name in self.rows:
            return np.ascontiguousarray(self.rows[name])
        return np.full(len(self.rows), EXTRAS[name])

    def by_label(self, label: str, values: Mapping[str, int], default: int = 0) -> Ints:
        """For each request, the value of its label."""
        if not values:
            return np.full(len(self.rows), default)
        labels = self.rows[label].cat
        known: Ints = np.array([*(values.get(name, default) for name in labels.categories), default])
        return known[labels.codes.to_numpy()]

    @property
    def is_text(self) -> Flags:
        """For each request, whether it is text in and text out."""
        plain: Flags = (self.column("kind") == "") & (self.column("images") == 0)
        return plain

    def by_endpoint(self) -> tuple[list[Endpoint], Ints]:
        """The endpoints that its requests go to, with the main one first, and each request's."""
        if not self.endpoints and "kind" not in self.rows:
            return [Endpoint()], np.zeros(len(self.rows), np.int64)
        clients, (kinds, names) = self.rows["client"].cat, pd.factorize(self.column("kind"))
        pairs, which = np.unique(clients.codes.to_numpy(np.int64) * len(names) + kinds, return_inverse=True)
        own = [
            self.endpoints.get(clients.categories[pair // len(names)], Endpoint()).for_kind(names[pair % len(names)])
            for pair in pairs.tolist()
        ]
        found = list(dict.fromkeys([main_endpoint(own), *own]))
        return found, np.array([found.index(each) for each in own])[which]

    @property
    def shared_tokens(self) -> Ints:
        """The tokens of each prompt that an unlimited prefix cache would already hold."""
        shared, inputs = np.zeros(len(self.rows), np.int64), self.column("input_tokens")
        if self.prefixes is not None:
            shared = self.prefixes.hits(*map(self.column, ("prefix", "prefix_tokens", "copy")))
        if "history" in self.rows:
            sources = graph.history_sources(self.rows)
            shared = np.where(
                sources >= 0, np.minimum((inputs + self.column("output_tokens"))[sources], inputs), shared
            )
        return shared

    @property
    def measured(self) -> Flags:
        due_s: Floats = self.rows["due_s"].to_numpy()
        start, end = self.measured_s or (-np.inf, np.inf)
        return (due_s >= start) & (due_s < end)

    @property
    def rate_rps(self) -> float | None:
        start, end = self.measured_s or (0.0, self.duration_s)
        return int(self.measured.sum()) / (end - start) if end > start else None


# What a runner adds to a plan's rows. Times count from the run's start; null means not measured.
OBSERVED = {
    "url_index": "Int16",
    "replica": "category",  # as --replica-header names it
    "worker": "Int16",
    "sent_s": "float64",
    "first_token_s": "float64",
    "first_answer_s": "float64",  # the first text that is neither reasoning nor a tool call
    "end_s": "float64",  # the last token, or the moment of failure
    "prompt_tokens": "Int32",
    "completion_tokens": "Int32",
    "tokens_at_first": "Int32",  # those of `completion_tokens` that were made by `first_token_s`; null counts as 1
    "cached_tokens": "Int32",
    "draft_tokens": "Int32",  # under speculative decoding, where the server counts them for each request
    "accepted_tokens": "Int32",  # of those
    "chunks": "Int32",
    "status": "Int16",
    "outcome": "category",
    "error": "category",
    "queue_s": "float32",  # the server's own figure
    "prefill_s": "float32",  # likewise
    "decode_s": "float32",  # likewise
    "attempts": "Int16",
    "max_gap_s": "float32",
    "connect_s": "float32",  # the part of the send lag spent waiting for a connection
    "lag_s": "float32",  # how far a live session's text was behind the speaker, on average
    "read_lag_s": "float32",  # how late our own stalls may have stamped the first or last token
    "stall_s": "float32",  # our longest stall while the request was open
    "stalls": "Int32",
}


class Gaps(NamedTuple):
    """The token gaps of some requests: those of `request_id[i]` are `gaps_us[offsets[i]:offsets[i + 1]]`."""

    request_id: Ints
    offsets: Ints
    gaps_us: NDArray[np.uint32]


# `gave_up`: stopped because it had already failed. `deadline`: its time was up.
# `killed`: the process died, so nothing recorded an end.
Ending = Literal["complete", "gave_up", "deadline", "interrupted", "server_lost", "worker_lost", "disk_full", "killed"]
PLANNED_ENDINGS = ("complete", "gave_up", "deadline")  # the run went on for as long as it was meant to


class Worker(msgspec.Struct, frozen=True, kw_only=True):
    """A process that sent a run's requests, or its share of them."""

    host: str = "local"
    requests: int  # planned
    busy: float | None = None  # the share of a core that it used
    clock_offset_ms: float | None = None  # how far its host's clock was ahead of the driver's; rows are corrected
    clock_error_ms: float | None = None  # the most that its times can still be off, drift over the run included
    lost: str | None = None  # how it was lost, if it was


class RunInfo(msgspec.Struct, frozen=True):
    duration_s: float
    measured_s: tuple[float, float] | None = None
    ending: Ending = "complete"
    started_unix_s: float | None = None
    loop_lag_ms: dict[str, float] | None = None
    timestamps: Literal["kernel", "user", "virtual"] = "virtual"
    peak_s: tuple[float, float] | None = None
    concurrency: int | None = None
    run_id: str | None = None  # with its number, this makes each request's id and trace id
    workers: tuple[Worker, ...] = ()
    imported: bool = False  # another tool sent it
    urls: tuple[str, ...] = ()  # if there are several


def trace_id(run_id: str, request_id: int) -> str:
    """What a request is called on the wire."""
    return f"{run_id}{request_id:016x}"


def run_info(plan: Plan, **observed: Any) -> RunInfo:
    return RunInfo(plan.duration_s, plan.measured_s, peak_s=plan.peak_s, concurrency=plan.concurrency, **observed)


@dataclass(frozen=True)
class Run:
    """Exactly one row for each planned request: `request_id`, `measured`, the plan's columns and OBSERVED.

    Gaps outnumber rows a hundredfold, so they are read in batches and never held whole.
    """

    rows: pd.DataFrame
    gaps: Callable[[], Iterable[Gaps]]
    info: RunInfo
    metrics: pd.DataFrame | None = None  # what the server said of itself: `time_s`, and a column a quantity
    replica_metrics: pd.DataFrame | None = None  # the same for each `replica`, if there are several
    answers: pd.DataFrame | None = None  # a sample: `request_id`, `idle`, a flag for each fault, and perhaps `text`


def planned_rows(plan: Plan) -> pd.DataFrame:
    """The part of a run's table that is known beforehand."""
    rows = plan.rows.reset_index(drop=True).assign(measured=plan.measured)
    if plan.prefixes is not None or "history" in rows:
        rows["shared_tokens"] = plan.shared_tokens
    if plan.ranks:
        rows["rank"] = plan.by_label("priority", plan.ranks)
    rows.insert(0, "request_id", np.arange(len(rows)))
    return rows


def run_rows(planned: pd.DataFrame, observed: Mapping[str, Any]) -> pd.DataFrame:
    """A run's table from whole columns, not copied. OBSERVED ones left out are null. `due_s` may be given anew."""
    columns = {
        name: pd.Series(observed.get(name), index=planned.index, dtype=dtype, copy=False)
        for name, dtype in OBSERVED.items()
    }
    due_s = pd.Series(observed.get("due_s", planned["due_s"]), index=planned.index)
    return pd.DataFrame({name: planned[name] for name in planned.columns} | {"due_s": due_s} | columns, copy=False)
