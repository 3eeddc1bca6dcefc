"""Users' own requests, as a table with a row for each turn, and their place in a client's requests."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from replayer.core.prefixes import Prefixes
from replayer.core.tables import Flags, Floats, Ints, Trace
from replayer.workload.columns import ClientRequests
from replayer.workload.messages import Body, OwnRequest, unpacked

UNKNOWN_OUTPUT_TOKENS = 256  # planned for a request that has no length and no limit
_NEAR = 0.03  # prompts this close to a wanted length are all as good


class TaskLinks(NamedTuple):
    """For each turn, where conversations are task graphs."""

    session: Ints  # within its task
    after: NDArray[np.object_]


@dataclass(frozen=True)
class Texts:
    """A conversation's turns follow one another. A request by itself is a conversation of one turn."""

    requests: list[OwnRequest]
    firsts: Ints  # of each conversation, and then the end
    input_tokens: Ints  # without the earlier turns
    recorded_tokens: Ints  # of the answer, or 0; as is the next
    limit_tokens: Ints
    has_grammar: Flags
    back: Ints  # how many rows before it is the turn that it carries, with that one's history and answer; or 0
    think_s: Floats
    stream: Ints  # -1 where the body does not say
    labels: pd.DataFrame
    opening_bytes: Ints
    prefixes: Prefixes
    nodes: Ints
    notes: tuple[str, ...] = ()
    trace: Trace | None = None  # says when each is sent, by its column `text`
    links: TaskLinks | None = None

    @cached_property
    def carries(self) -> Flags:
        return self.back > 0

    @cached_property
    def digest(self) -> str:
        numbers = self.firsts, self.recorded_tokens, self.back, np.rint(self.think_s * 1e6)
        digest = hashlib.sha256(np.concatenate(numbers).astype("<i8").data)
        if self.links:
            digest.update(self.links.session.astype("<i8").tobytes() + ",".join(self.links.after).encode())
        return digest_of(self.requests) + digest.hexdigest()

    @property
    def prompts(self) -> list[object]:
        """Only the text or the messages, by which older results know a file."""
        bodies: Iterator[Body] = map(unpacked, self.requests)
        return [body.get("messages") or body.get("prompt") for body in bodies]

    def turns(self, conversations: Ints) -> tuple[Ints, Ints]:
        """The row of each of their turns, and which of them it belongs to."""
        counts = np.diff(self.firsts)[conversations]
        owners = np.repeat(np.arange(len(counts)), counts)
        return np.arange(len(owners)) + (self.firsts[conversations] - np.cumsum(counts) + counts)[owners], owners

    def outputs(self, rows: Ints, others: Ints | None = None, *, pin_limits: bool = False) -> tuple[Ints, Flags]:
        """The planned lengths, and which answers end by themselves. `others` are for rows that give no length."""
        recorded, limits = self.recorded_tokens[rows], self.limit_tokens[rows]
        own, pinned = np.where(recorded > 0, recorded, limits), (recorded > 0) | (pin_limits & (limits > 0))
        if others is not None:
            pinned |= own == 0
        tokens = np.where(own > 0, own, UNKNOWN_OUTPUT_TOKENS if others is None else others)
        return tokens, ~pinned | self.has_grammar[rows]

    def inputs(self, rows: Ints, outputs: Ints) -> Ints:
        """With the history. `rows` are whole conversations."""
        return with_history(self.input_tokens[rows] + outputs, self.back[rows]) - outputs

    def waited_s(self, rows: Ints, owners: Ints) -> tuple[Floats, Floats]:
        """For each turn, its think time, which is NaN for a first, and their sum since the first."""
        later = np.diff(owners, prepend=-1) == 0
        total_s = np.cumsum(self.think_s[rows] * later)
        return np.where(later, self.think_s[rows], np.nan), total_s - np.maximum.accumulate(total_s * ~later)

    def sharing(self, requests: ClientRequests) -> ClientRequests:
        """With what their prompts share. A request whose `text` is -1 gets a generated prompt, and shares nothing."""
        rows = requests.extras["text"]
        extras = {"copy": requests.extra("copy"), "opening_chars": np.append(self.opening_bytes, 0)[rows]}
        return requests.having(**extras, **({"prefix": np.append(self.nodes, -1)[rows]} if self.prefixes else {}))


def with_history(values: Ints, back: Ints) -> Ints:
    """Each turn's value, plus those of all the turns that it carries."""
    sums, sources = values.copy(), np.where(back > 0, np.arange(len(back)) - back, -1)
    rows = np.flatnonzero(sources >= 0)
    while len(rows):  # each round doubles the reach
        sums[rows] += sums[sources[rows]]
        sources[rows] = sources[sources[rows]]
        rows = rows[sources[rows] >= 0]
    return sums


def digest_of(requests: Sequence[OwnRequest]) -> str:
    digest = hashlib.sha256()
    for request in requests:
        digest.update(request.prompt + request.frame)
    return digest.hexdigest()


def at_logged_times(texts: Texts, log: Trace) -> Texts:
    """`log` has a row for each conversation, with its number in `text`, and one with -1 for each call with no body."""
    talks, bodiless = log.rows[log.rows["text"] >= 0], log.rows[log.rows["text"] < 0]
    rows, owners = texts.turns(talks["text"].to_numpy())
    (outputs, natural), (think_s, waited_s) = texts.outputs(rows), texts.waited_s(rows, owners)
    table = talks.iloc[owners].reset_index(drop=True)
    table = table.assign(
        text=rows,
        arrival_s=table["arrival_s"] + waited_s,
        input_tokens=texts.inputs(rows, outputs),
        output_tokens=outputs,
        natural_end=natural,
        stream=np.where(texts.stream[rows] < 0, table.get("stream", True), texts.stream[rows] > 0),
    )
    if len(bodiless):
        table = pd.concat([table, bodiless.assign(natural_end=False, stream=bodiless.get("stream", True))])
    padding = 0, len(bodiless)
    if "model" not in table and "model" in texts.labels:
        table["model"] = texts.labels["model"].array.take(table["text"].to_numpy(), allow_fill=True)
    if len(rows) > len(talks):
        codes = table["session"].cat.codes.to_numpy(np.int64) if "session" in table else np.full(len(table), -1)
        several = np.pad(np.bincount(owners)[owners] > 1, padding)
        codes = np.where(several, codes.max() + 1 + np.pad(owners, padding), codes)
        table["session"] = pd.Categorical.from_codes(codes, pd.RangeIndex(codes.max() + 1))
        table["think_s"] = np.pad(think_s, padding, constant_values=np.nan)
        table["waits_for_answer"] = table["think_s"].notna()
        table["carries_history"] = np.pad(texts.carries[rows], padding)
    elif "session" in table:
        table["carries_history"] = False
    return replace(texts, trace=replace(log, rows=table.sort_values("arrival_s", kind="stable", ignore_index=True)))


def matched(texts: Texts, trace: Trace) -> Texts:
    """Each of the trace's requests gets a prompt of about its length, and keeps its time and its answer's length."""
    alone = np.flatnonzero(~texts.carries)
    alone = alone[np.argsort(texts.input_tokens[alone], kind="stable")]
    sizes, wanted = texts.input_tokens[alone], trace.rows["input_tokens"].to_numpy(np.int64)
    above = np.searchsorted(sizes, wanted)
    longer, shorter = sizes[above.clip(max=len(sizes) - 1)], sizes[(above - 1).clip(min=0)]
    nearest = np.where(longer - wanted < wanted - shorter, longer, shorter)
    low = np.searchsorted(sizes, np.minimum(nearest, wanted * (1 - _NEAR)))
    high = np.searchsorted(sizes, np.maximum(nearest, wanted * (1 + _NEAR)), "right")
    turn = pd.Series(low).groupby(low).cumcount().to_numpy()
    rows = alone[low + (low * 7919 + turn) % (high - low)]
    copies, inputs = pd.Series(rows).groupby(rows).cumcount().to_numpy(), texts.input_tokens[rows]
    table = trace.rows.drop(columns=["prefix", "prefix_tokens"], errors="ignore").assign(
        text=rows, copy=copies, input_tokens=inputs, natural_end=texts.has_grammar[rows], carries_history=False
    )
    share, ratio = np.mean(np.abs(inputs - wanted) <= np.maximum(wanted / 10, 4)), inputs.sum() / max(wanted.sum(), 1)
    note = (
        f"Each request of {trace.source} gets one of your prompts: {share:.0%} are within a tenth of its length, and "
        f"in all they have {ratio:.0%} of its input tokens."
    )
    if abs(ratio - 1) > 0.1:
        note += " So this is not the trace's load. Use prompts whose lengths are more like its own."
    return replace(texts, trace=replace(trace, rows=table, prefixes=None), notes=(*texts.notes, note))
