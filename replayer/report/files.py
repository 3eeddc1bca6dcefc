"""Write a result's reports. One that fails costs nothing else."""

import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import msgspec

from replayer.core.errors import NoAnswerError
from replayer.core.records import Result
from replayer.report.document import describe
from replayer.results.folder import has_manifest
from replayer.results.store import replacing
from replayer.runners.listener import Listener

Makers = Mapping[str, Callable[[], bytes]]
_LEADING_KEYS = ("format", "kind", "simulated", "answer")


def result_json(result: msgspec.Struct) -> bytes:
    fields = msgspec.structs.asdict(result)
    fields.pop("rows", None)  # a table, which has a file of its own
    return msgspec.json.format(msgspec.json.encode(dict.fromkeys(_LEADING_KEYS) | fields)) + b"\n"


def prepare_charts() -> None:
    """Start the chart libraries on another core, for a command that has seconds of other work to do first."""

    def start() -> None:
        with suppress(Exception):  # it will fail again when a chart is drawn, and be reported then
            import_module("replayer.report.charts.vega").start()
            import_module("replayer.report.charts.drawing")

    if not os.environ.get("REPLAYER_NO_CHARTS"):
        threading.Thread(target=start).start()


def save_result(result: Result, folder: Path, listener: Listener) -> None:
    """Writes result.json first, and then the page and whatever else the result's Document lists."""
    _write({"result.json": lambda: result_json(result)}, folder, listener)
    _write({**describe(result).files, "report.html": lambda: _page(result)}, folder, listener)
    result.saved_in(folder)
    listener.saved(folder)


def _page(result: Result) -> bytes:
    from replayer.report.html import to_html

    return to_html(describe(result)).encode()


def _write(makers: Makers, folder: Path, listener: Listener) -> None:
    """Where there are rows, they are the result and any report can be made again. Elsewhere only a picture may fail."""
    has_rows = has_manifest(folder)
    for name, make in makers.items():
        drawn = name.endswith((".html", ".png"))
        if drawn and os.environ.get("REPLAYER_NO_CHARTS"):
            continue
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with replacing(folder / name) as draft:
                draft.write_bytes(make())
        except Exception as error:
            if not (drawn or has_rows):
                raise NoAnswerError(f"Could not write {folder / name}: {error}. Choose another --out.") from None
            advice = " What was measured is saved: `replayer report` tries again." if has_rows else ""
            listener.note(f"Could not write {name}: {error}.{advice}")
