"""One client's requests as bare columns, which every step of composing works on, and the table they end up in."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from replayer.core.tables import LABELS, Flags, Floats, Ints, Trace


@dataclass(frozen=True)
class Requests:
    due_s: Floats
    input_tokens: Ints
    output_tokens: Ints
    stream: Flags
    source_row: Ints  # the position in its trace or draw; labels are fetched by it at the end
    duration_s: float

    def __len__(self) -> int:
        return len(self.due_s)

    def take(self, rows: Ints | Flags | slice) -> "Requests":
        columns = self.due_s[rows], self.input_tokens[rows], self.output_tokens[rows], self.stream[rows]
        return Requests(*columns, self.source_row[rows], self.duration_s)


def random_stream(seed: int, lap: int, client: str, purpose: str) -> np.random.Generator:
    """A stream for each client and purpose, so that changing one thing in a scenario redraws nothing else."""
    key = hashlib.sha256(f"{seed}/{lap}/{purpose}/{client}".encode(errors="backslashreplace")).digest()
    return np.random.Generator(np.random.PCG64(int.from_bytes(key)))


def from_trace(trace: Trace) -> Requests:
    rows = trace.rows
    return Requests(
        due_s=rows["arrival_s"].to_numpy(np.float64),
        input_tokens=rows["input_tokens"].to_numpy(np.int64),
        output_tokens=rows["output_tokens"].to_numpy(np.int64),
        stream=rows["stream"].to_numpy(np.bool_) if "stream" in rows else np.ones(len(rows), np.bool_),
        source_row=np.arange(len(rows)),
        duration_s=trace.duration_s,
    )


def to_rows(clients: Mapping[str, Requests], traces: Mapping[str, Trace]) -> pd.DataFrame:
    """A plan's rows. Requests that are due together keep the order of the clients, then their own."""
    order = np.argsort(np.concatenate([requests.due_s for requests in clients.values()]), kind="stable")
    columns: dict[str, object] = {
        column: np.concatenate([getattr(requests, column) for requests in clients.values()])[order]
        for column in ("due_s", "input_tokens", "output_tokens", "stream")
    }
    for label in ("client", *LABELS):
        columns[label] = _label(label, clients, traces, order)
    return pd.DataFrame(columns, copy=False)


def _label(label: str, clients: Mapping[str, Requests], traces: Mapping[str, Trace], order: Ints) -> object:
    # The categories do not depend on which rows were drawn, so the laps of a scenario concatenate as categoricals.
    known: dict[str, int] = {}
    codes = []
    for name, requests in clients.items():
        recorded = traces[name].rows.get(label) if name in traces and label in LABELS else None
        named = label in ("client", "tenant") and (recorded is None or recorded.hasnans)
        fallback = known.setdefault(name, len(known)) if named else -1
        if recorded is None:
            codes.append(np.full(len(requests), fallback, np.int32))
            continue
        # A null has the code -1, which picks the fallback at the end.
        recode = [*(known.setdefault(str(value), len(known)) for value in recorded.cat.categories), fallback]
        codes.append(np.array(recode, np.int32)[recorded.cat.codes.to_numpy()[requests.source_row]])
    merged = np.concatenate(codes)
    return pd.Categorical.from_codes(merged[order] if known else merged, pd.Index(list(known), dtype="str"))
