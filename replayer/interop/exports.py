"""Results for other programs: a CSV of requests, and HdrHistogram logs."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.csv
from hdrh.histogram import HdrHistogram

from replayer.analysis.results import Measurement, Step
from replayer.analysis.samples import Columns
from replayer.core.tables import LABELS, OBSERVED, Ints, Run
from replayer.core.text import escaped, printable
from replayer.replay.restate import counted_gaps
from replayer.report.wording import subject
from replayer.traces.labels import guard

Runs = Iterable[tuple[Step | None, Run]]

_COLUMNS = ("request_id", "measured", "client", *LABELS, "stream", "input_tokens", "output_tokens", "due_s", *OBSERVED)
_PER_REQUEST = ("ttft", "tpot", "e2e")
_BATCH_ROWS = 100_000
_KEPT_BITS = 11  # what a histogram of three digits tells apart


def requests_csv(result: Measurement, runs: Runs) -> Iterator[bytes]:
    """Every text is quoted, since some spreadsheets split on semicolons and tabs, which could expose a formula."""
    header = True
    for step, run in runs:
        columns = Columns(run, np.ones(len(run.rows), bool))
        same: dict[str, object] = {"simulated": result.simulated}
        if step:
            same |= {
                "step": step.number,
                "role": step.role,
                "case": step.case and _cell(step.case),
                "level": step.level,
            }
        cells = {name: pa.repeat(value, columns.size) for name, value in same.items()}
        for name in _COLUMNS:
            column = columns.rows[name]
            if column.dtype == "category":
                texts = pa.array([_cell(str(text)) for text in column.cat.categories], pa.string())
                codes = column.cat.codes.to_numpy()
                cells[name] = texts.take(pa.array(codes, mask=codes < 0))
            else:
                cells[name] = pa.array(column.round(6) if name.endswith("_s") else column, from_pandas=True)
        for metric in _PER_REQUEST:
            ms = np.where(columns.ok, columns.measured(metric) * 1000, np.nan).round(3)
            cells[f"{metric}_ms"] = pa.array(ms, from_pandas=True)
        for batch in pa.table(cells).to_batches(_BATCH_ROWS):
            text = pa.BufferOutputStream()
            pyarrow.csv.write_csv(batch, text, pyarrow.csv.WriteOptions(include_header=header))
            header = False
            yield text.getvalue().to_pybytes()


def _cell(text: str) -> str:
    return guard(escaped(text).replace("\r", "\\r"))


def histogram_log(result: Measurement, runs: Runs) -> Iterator[bytes]:
    """One interval for each metric of each run. The library's own writer cannot tag them."""
    yield (
        "#[Histogram log format version 1.3]\n"
        f"#{printable(subject(result.manifest))}\n"
        f"#Nanoseconds, for the measured requests that succeeded. simulated={str(result.simulated).lower()}\n"
        '"StartTimestamp","Interval_Length","Interval_Max","Interval_Compressed_Histogram"\n'
    ).encode()
    start_s = 0.0
    for step, run in runs:
        columns = Columns(run, run.rows["measured"].to_numpy(bool))
        length_s = float(np.nanmax(columns["end_s"], initial=0))
        gaps_us, counts = counted_gaps(columns)
        samples = {"itl": (gaps_us * 1000, counts)}
        for metric in (*_PER_REQUEST, "queue"):
            seconds = columns.measured(metric)[columns.ok]
            values_ns = np.rint(seconds[seconds >= 0] * 1e9).astype(np.int64)
            samples[metric] = values_ns, np.ones_like(values_ns)
        for metric, (values_ns, counts) in samples.items():
            if len(values_ns):
                tag = f"step{step.number:02d}.{metric}" if step else metric
                opening = f"Tag={tag},{start_s:.3f},{length_s:.3f},{values_ns.max() / 1e6:.3f},"
                yield opening.encode() + _encoded(values_ns, counts) + b"\n"
        start_s += length_s


def _encoded(values_ns: Ints, counts: Ints) -> bytes:
    histogram = HdrHistogram(1, max(int(values_ns.max()), 3600 * 10**9), 3)
    # Values of one bucket are recorded together, since each call is slow.
    dropped = (np.frexp(values_ns)[1] - _KEPT_BITS).clip(min=0)
    buckets, places = np.unique(values_ns >> dropped << dropped, return_inverse=True)
    for value, count in zip(buckets.tolist(), np.bincount(places, counts).tolist(), strict=True):
        histogram.record_value(value, int(count))
    return bytes(histogram.encode())
