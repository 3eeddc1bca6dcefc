"""Results from other tools, and for them."""

import shlex
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from replayer.analysis.results import Measurement, RunResult
from replayer.core.errors import InputError, suggest
from replayer.core.slo import parse_slos
from replayer.interop.exports import Runs, histogram_log, requests_csv
from replayer.interop.exposition import prometheus_text
from replayer.interop.imported import TRACE, save_imported
from replayer.interop.options import IMPORT, ImportOptions
from replayer.interop.summaries import SummaryResult, judge_summaries
from replayer.replay.reread import open_result, runs_of
from replayer.report.files import save_result
from replayer.results.folder import ResultSource, choose_folder
from replayer.results.store import refuse_to_overwrite, replacing
from replayer.runners.listener import Listener
from replayer.runners.options import LABEL, SLO
from replayer.traces.peers import read_benchmark

_WRITERS: dict[str, Callable[[Measurement, Runs], Iterable[bytes]]] = {
    "csv": requests_csv,
    "prometheus": lambda result, _: [prometheus_text(result)],
    "hdr": histogram_log,
}
_SUFFIXES = {".csv": "csv", ".prom": "prometheus", ".hlog": "hdr", ".hdr": "hdr"}


@IMPORT.declares
def import_result(
    file: str | Path, *, out: str | Path | None = None, listener: Listener | None = None, **options: Any
) -> RunResult | SummaryResult:
    """Make a run of the requests that another load generator saved, or report its summaries if it saved no more.

    `benchmark` counts from 1.
    """
    given, path, listener = IMPORT.given(options), Path(file), listener or Listener()
    own, slo, labels = given.read(ImportOptions), given.value(SLO) or (), given.value(LABEL) or {}
    folder = choose_folder(out, "import", path.stem)
    if (folder / TRACE).exists():
        refuse_to_overwrite(folder / TRACE)
    read = read_benchmark(path, own.benchmark)
    if isinstance(read, list):
        summaries = judge_summaries(read, path.resolve().stem, parse_slos(slo), labels)
        for note in summaries.notes:
            listener.note(note)
        save_result(summaries, folder, listener)
        return summaries
    result = save_imported(read, path.resolve().stem, folder, slo, labels, from_sent=own.from_sent)
    loop = f" --concurrency {result.concurrency}" if result.concurrency else ""
    slos = "".join(f" --slo {shlex.quote(text)}" for text in result.slo)
    replay = f"To replay this load: replayer run {shlex.quote(str(folder / TRACE))}{loop}{slos} --url URL"
    for note in (*result.manifest.notes, replay):
        listener.note(note)
    save_result(result, folder, listener)
    return result


def export(result: ResultSource, *, format: str | None = None, out: str | Path | None = None) -> None:
    """Write a result as `csv`, `prometheus` or `hdr`: to `out`, whose suffix can name the format, or to stdout."""
    format = format or _SUFFIXES.get(Path(out or "").suffix.lower())
    if format is None:
        raise InputError("Give --format csv, prometheus or hdr, or an --out that ends in .csv, .prom or .hlog.")
    if format not in _WRITERS:
        raise InputError(f"There is no format {format!r}. {suggest(format, _WRITERS)}")
    if out is not None:
        refuse_to_overwrite(Path(out))
    saved = open_result(result)
    pieces = _WRITERS[format](saved, runs_of(saved, Path(saved)))
    if out is None:
        sys.stdout.buffer.writelines(pieces)
        sys.stdout.flush()
        return
    with replacing(Path(out)) as draft, draft.open("wb") as file:
        file.writelines(pieces)
