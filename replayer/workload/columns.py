"""One client's requests as NumPy columns, which every step of composing works on."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from replayer.core.errors import InputError
from replayer.core.tables import EXTRAS, Flags, Floats, Ints, Trace

MAX_REQUESTS = 50_000_000
_SIZES = ("items", "images", "image_width", "image_height", "media_tokens", "audio_s")
GROUPS = ("session", "task")  # numbers that copies and laps must not share


@dataclass(frozen=True)
class ClientRequests:
    due_s: Floats
    input_tokens: Ints
    output_tokens: Ints
    stream: Flags
    source_row: Ints  # the position in its trace or draw; labels are fetched by it at the end
    duration_s: float
    extras: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # those of EXTRAS that it has

    def __len__(self) -> int:
        return len(self.due_s)

    def take(self, rows: Ints | Flags | slice) -> "ClientRequests":
        columns = self.due_s[rows], self.input_tokens[rows], self.output_tokens[rows], self.stream[rows]
        extras = {name: column[rows] for name, column in self.extras.items()}
        return ClientRequests(*columns, self.source_row[rows], self.duration_s, extras)

    def extra(self, name: str) -> NDArray[Any]:
        return self.extras[name] if name in self.extras else np.full(len(self), EXTRAS[name])

    @property
    def table(self) -> pd.DataFrame:
        """As `core.graph` reads it."""
        return pd.DataFrame(self.extras, index=pd.RangeIndex(len(self)), copy=False)

    def having(self, **extras: NDArray[Any]) -> "ClientRequests":
        return replace(self, extras={**self.extras, **extras})

    def in_order(self) -> "ClientRequests":
        return self.take(np.argsort(self.due_s, kind="stable"))

    def as_copies(self, numbers: Ints) -> "ClientRequests":
        """Each as part of the copy of that number. Copies share neither sessions nor text, but copy 0 is unchanged."""
        count = int(numbers.max(initial=0)) + 1
        extras = {}
        if self.extras.keys() & {"prefix", "text", "copy"}:
            extras["copy"] = self.extra("copy") * count + numbers
        for name in self.extras.keys() & GROUPS:
            extras[name] = np.where(self.extras[name] < 0, -1, self.extras[name] * count + numbers)
        return self.having(**extras)


def random_stream(seed: int, lap: int, client: str, purpose: str) -> np.random.Generator:
    """A stream for each client and purpose, so that changing one thing in a scenario redraws nothing else."""
    key = hashlib.sha256(f"{seed}/{lap}/{purpose}/{client}".encode(errors="backslashreplace")).digest()
    return np.random.Generator(np.random.PCG64(int.from_bytes(key)))


def from_trace(trace: Trace) -> ClientRequests:
    rows = trace.rows
    names = "prefix", "prefix_tokens", "cancel_tokens", "text", "copy", "natural_end", *_SIZES
    extras = {name: rows[name].to_numpy(EXTRAS[name].dtype) for name in names if name in rows}
    if "kind" in rows:
        extras["kind"] = np.append(rows["kind"].cat.categories.to_numpy(object), "")[rows["kind"].cat.codes]
    if "session" in rows:
        extras["session"] = rows["session"].cat.codes.to_numpy(np.int64)
    return ClientRequests(
        due_s=rows["arrival_s"].to_numpy(np.float64),
        input_tokens=rows["input_tokens"].to_numpy(np.int64),
        output_tokens=rows["output_tokens"].to_numpy(np.int64),
        stream=rows["stream"].to_numpy(np.bool_) if "stream" in rows else np.ones(len(rows), np.bool_),
        source_row=np.arange(len(rows)),
        duration_s=trace.duration_s,
        extras=extras,
    )


def check_size(count: float, advice: str) -> None:
    if count > MAX_REQUESTS:
        size = f"{count:,.0f}" if count < 1e15 else f"{count:.3g}"
        raise InputError(f"the plan would need {size} requests, and the limit is {MAX_REQUESTS:,}. {advice}")


def scaled(tokens: Ints, factor: float | None) -> Ints:
    """Scaled lengths. No length becomes zero, or stops being zero."""
    if factor is None or factor == 1:
        return tokens
    return np.asarray(np.maximum(np.rint(np.minimum(tokens * factor, 1e9)), tokens > 0), np.int64)
