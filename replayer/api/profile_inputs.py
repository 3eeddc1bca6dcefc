"""What `profile` reads besides traces: lists of events, and ServeGen's rates."""

import csv
import io
from pathlib import Path

import numpy as np
import pandas as pd

from replayer.core.errors import InputError
from replayer.core.history import History
from replayer.traces import read_text
from replayer.workload import servegen
from replayer.workload.document import parse_document

_MOST_EVENTS, _MOST_BYTES, _MOST_WINDOWS = 200, 1_000_000, 300_000
_ALIASES = {"event": "name", "label": "name", "time": "start", "timestamp": "start", "from": "start", "to": "end"}


def read_events(path: Path) -> list[dict[str, str]]:
    """CSV, or a YAML or JSON list, which may stand under `events`."""
    if path.is_file() and path.stat().st_size > _MOST_BYTES:
        raise InputError(f"--events: {path} has over {_MOST_BYTES:,} bytes. It should list events, a line each.")
    text = read_text(path).strip()
    rows: object
    try:
        if path.suffix.lower() in (".yaml", ".yml", ".json") or text.startswith(("[", "{", "- ", "events:")):
            rows = parse_document(text, path.suffix.lower() == ".json")
            rows = rows.get("events") if isinstance(rows, dict) else rows
        else:
            delimiter = max(",;\t", key=text.partition("\n")[0].count)
            rows = list(csv.DictReader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True))
    except (InputError, csv.Error) as error:
        raise InputError(f"--events: {path}: {error}") from None
    if not isinstance(rows, list) or not rows or not all(isinstance(row, dict) and None not in row for row in rows):
        raise InputError(f"--events: {path} is not a list of events. Write CSV under the line name,start,end.")
    if len(rows) > _MOST_EVENTS:
        raise InputError(f"--events: {path} lists {len(rows):,} events, and the most is {_MOST_EVENTS}.")
    events = [{_key(key): str(value or "").strip() for key, value in row.items()} for row in rows]
    return [{key: value for key, value in event.items() if value} for event in events if any(event.values())]


def _key(text: str) -> str:
    key = text.strip().lower().removesuffix("_time")
    return _ALIASES.get(key, key)


def servegen_history(path: Path) -> History:
    """Each client is a tenant."""
    chunks, step_s = servegen.read_chunks(path), servegen.STEP_S
    rates = pd.DataFrame({chunk.name: {at_s: row[0] for at_s, row in chunk.windows.items()} for chunk in chunks})
    if (windows := rates.index.max() // step_s + 1) > _MOST_WINDOWS:
        raise InputError(f"{path} spans {windows:,} windows, and the most is {_MOST_WINDOWS:,}. Check its last rows.")
    rates = rates.reindex(step_s * np.arange(windows)).reset_index(drop=True)
    return History(str(path), step_s, step_s, {"requests": rates}, "tenant")
