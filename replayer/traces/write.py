"""A plan's rows as a footprint file."""

from pathlib import Path

import pandas as pd


def write_footprints(rows: pd.DataFrame, path: Path) -> None:
    out = rows[["tenant", "scenario", "model", "input_tokens", "output_tokens", "stream", "priority"]].copy()
    out.insert(0, "timestamp_ms", (rows["due_s"] * 1000).round(3))
    if path.suffix == ".parquet":
        out.to_parquet(path, index=False)
    elif path.suffix == ".csv":
        out.to_csv(path, index=False)
    else:
        out.to_json(path, orient="records", lines=True)
