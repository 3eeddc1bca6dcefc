"""Write a result's reports. One that fails costs nothing else."""

import csv
import io
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import msgspec

from replayer.analysis.results import CapacityResult, Point, Result
from replayer.core.errors import NoAnswerError
from replayer.report.zones import zone_of
from replayer.results.folder import has_manifest
from replayer.results.store import replacing
from replayer.runners.listener import Listener

Makers = Mapping[str, Callable[[], bytes]]
_LEADING_KEYS = ("format", "kind", "simulated", "answer")


def result_json(result: msgspec.Struct) -> bytes:
    fields = msgspec.structs.asdict(result)
    fields.pop("rows", None)  # a table, which has a file of its own
    return msgspec.json.format(msgspec.json.encode(dict.fromkeys(_LEADING_KEYS) | fields)) + b"\n"


def curve_csv(result: CapacityResult) -> bytes:
    def cell(value: object) -> object:
        if isinstance(value, list):
            return " ".join(map(str, value))
        return str(value).lower() if isinstance(value, bool) else value

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*Point.__struct_fields__, "zone", "simulated"])
    for point in result.curve:
        values = *msgspec.structs.astuple(point), zone_of(result.zones, point.level), result.simulated
        writer.writerow(map(cell, values))
    return text.getvalue().encode()


# The chart libraries are large, so they are imported here: after the load, and after result.json is safe.
def curve_png(result: CapacityResult) -> bytes:
    from replayer.capacity.charts import latency_chart
    from replayer.report.charts.drawing import png

    return png(latency_chart(result, standalone=True))


def report_html(result: Result) -> bytes:
    from replayer.replay.page import page

    return page(result).encode()


def prepare_charts() -> None:
    """Start the chart libraries on another core, for a command that has seconds of other work to do first."""

    def start() -> None:
        with suppress(Exception):  # it will fail again when a chart is drawn, and be reported then
            import_module("replayer.report.charts.vega").start()
            import_module("replayer.report.charts.drawing")

    if not os.environ.get("REPLAYER_NO_CHARTS"):
        threading.Thread(target=start).start()


def reports_of(result: Result) -> Makers:
    makers: dict[str, Callable[[], bytes]] = {"result.json": lambda: result_json(result)}
    if isinstance(result, CapacityResult):
        makers |= {"curve.csv": lambda: curve_csv(result), "curve.png": lambda: curve_png(result)}
    return makers | {"report.html": lambda: report_html(result)}


def save(makers: Makers, folder: Path, listener: Listener) -> None:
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
            advice = " What was measured is saved: `replayer report` tries again." * has_rows
            listener.note(f"Could not write {name}: {error}.{advice}")
    listener.saved(folder)
