"""What `profile` reads besides traces: lists of events, dag_jsonl's lengths, and ServeGen's rates."""

from pathlib import Path

import numpy as np
import pandas as pd

from replayer.core.errors import InputError
from replayer.core.history import History
from replayer.core.tables import Trace
from replayer.traces import Reading, read_text
from replayer.traces.events import event_rows, tidy_events
from replayer.traces.sources import Source, Sources, listed, public_name
from replayer.workload import servegen
from replayer.workload.document import parse_document
from replayer.workload.request_files import kind_of, read_texts

_MOST_EVENTS, _MOST_BYTES, _MOST_WINDOWS = 200, 1_000_000, 300_000


def read_events(path: Path, date_order: str | None = None) -> list[dict[str, str]]:
    """CSV, or a YAML or JSON list, which may stand under `events`."""
    text, source = read_text(path), Source(path, f"--events: {path}")
    if len(text) > _MOST_BYTES:
        raise InputError(f"--events: {path} has over {_MOST_BYTES:,} bytes. It should list events, a line each.")
    rows: object
    if path.suffix.lower() in (".yaml", ".yml", ".json") or text.lstrip().startswith(("[", "{", "- ", "events:")):
        try:
            rows = parse_document(text.strip(), path.suffix.lower() == ".json")
        except InputError as error:
            raise InputError(f"{source}: {error}") from None
        rows = rows.get("events") if isinstance(rows, dict) else rows
    else:
        rows = event_rows(text, source)
    if not isinstance(rows, list) or not rows or not all(isinstance(row, dict) for row in rows):
        raise InputError(f"--events: {path} is not a list of events. Write CSV under the line name,start,end.")
    if len(rows) > _MOST_EVENTS:
        raise InputError(f"--events: {path} lists {len(rows):,} events, and the most is {_MOST_EVENTS}.")
    return tidy_events(rows, source, date_order)


def dag_lengths(sources: Sources, reading: Reading) -> Trace | None:
    """The planned lengths of the calls, if the files are dag_jsonl."""
    if kind_of(sources, reading) != "requests" or not (texts := read_texts(sources, reading)).links:
        return None
    turns = np.arange(len(texts.requests))
    outputs = texts.outputs(turns)[0]
    rows = pd.DataFrame({"input_tokens": texts.inputs(turns, outputs), "output_tokens": outputs, "arrival_s": 0.0})
    note = "Input lengths include the history, and output lengths are the calls' limits."
    return Trace(rows, ", ".join(map(public_name, listed(sources))), "lengths", (*texts.notes, note))


def servegen_history(path: Path) -> History:
    """Each client is a tenant."""
    chunks, step_s = servegen.read_chunks(path), servegen.STEP_S
    rates = pd.DataFrame({chunk.name: {at_s: row[0] for at_s, row in chunk.windows.items()} for chunk in chunks})
    if (windows := rates.index.max() // step_s + 1) > _MOST_WINDOWS:
        raise InputError(f"{path} spans {windows:,} windows, and the most is {_MOST_WINDOWS:,}. Check its last rows.")
    rates = rates.reindex(step_s * np.arange(windows)).reset_index(drop=True)
    return History(str(path), step_s, step_s, {"requests": rates}, "tenant")
