"""From a file to a Trace."""

from pathlib import Path

import pandas as pd

from replayer.core.tables import LABELS, Trace


def read_trace(path: str | Path, time_unit: str | None = None) -> Trace:
    with Path(path).open("rb") as file:
        head = file.read(4)
    if head == b"PAR1":
        rows = pd.read_parquet(path)
    else:
        rows = pd.read_json(path, lines=True, convert_dates=False) if head[:1] == b"{" else pd.read_csv(path)
    if "TIMESTAMP" in rows:
        layout, times = "azure", pd.to_datetime(rows["TIMESTAMP"], format="ISO8601")
        arrival_s = (times - times.min()).dt.total_seconds()
    else:
        layout = "footprint" if "timestamp_ms" in rows else "mooncake"
        ms = rows["timestamp_ms" if layout == "footprint" else "timestamp"]
        arrival_s = (ms - ms.min()) / 1000
    rows = rows.rename(columns={"ContextTokens": "input_tokens", "GeneratedTokens": "output_tokens"})
    rows = rows.rename(columns={"input_length": "input_tokens", "output_length": "output_tokens"})
    rows = rows.filter(["input_tokens", "output_tokens", "stream", *LABELS]).assign(arrival_s=arrival_s)
    rows = rows.astype({name: "category" for name in LABELS if name in rows})
    return Trace(rows.sort_values("arrival_s", kind="stable", ignore_index=True), str(path), layout)
