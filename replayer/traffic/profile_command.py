"""What does my traffic look like?"""

import dataclasses
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from msgspec.structs import replace

from replayer.core.errors import InputError
from replayer.core.history import History
from replayer.core.tables import Trace
from replayer.report.files import prepare_charts, result_json, save
from replayer.results.folder import choose_folder, free_name
from replayer.runners.listener import Listener
from replayer.runners.settings import given_options
from replayer.traces.read import read_lengths
from replayer.traces.reading import column_pairs
from replayer.traces.sources import Sources, public_name
from replayer.traces.write import write_footprints
from replayer.traffic.history import HistoryOptions, load_history, one_source
from replayer.traffic.profile import replay
from replayer.traffic.profile.build import Asked, profile_history, profile_trace
from replayer.traffic.profile.clock import find_zone
from replayer.traffic.profile.result import Event, ProfileManifest, ProfileResult
from replayer.traffic.profile_inputs import read_events, servegen_history
from replayer.traffic.reading import ReadOptions, load_trace
from replayer.workload import servegen
from replayer.workload.window import Span, parse_window

_SLO = "--slo ttft:p99=800ms"
_NEXT_S = 600


class ProfileOptions(ReadOptions, HistoryOptions, total=False):
    window: str | None
    time_zone: str | None
    events: str | Path | None


@dataclasses.dataclass(frozen=True)
class _Traffic:
    data: Trace | History
    paths: list[Path]  # empty unless a scenario can name them
    reading: dict[str, Any]  # as a client's keys


def profile(
    trace: Sources | None = None,
    *,
    out: str | Path | None = None,
    listener: Listener | None = None,
    **options: Unpack[ProfileOptions],
) -> ProfileResult:
    """The rates, lengths, senders and burstiness of a trace, or of the history that `prometheus` holds."""
    given, listener = given_options(options, ProfileOptions), listener or Listener()
    asked = Asked(
        find_zone(given.get("time_zone", "UTC")),
        parse_window(given["window"], "--window") if "window" in given else None,
        read_events(Path(given["events"]), given.get("date_order")) if "events" in given else (),
    )
    sources = [trace] if isinstance(trace, str | Path) else list(trace or ())
    folder = choose_folder(out, "profile", Path(public_name(sources[0])).stem if sources else "prometheus")
    prepare_charts()
    traffic = _load(sources, given)
    data = traffic.data
    if isinstance(data, Trace):
        result = profile_trace(data, asked)
    else:
        result = profile_history(data, asked, dated=not traffic.paths)
    folder.mkdir(parents=True, exist_ok=True)
    settings: dict[str, str] = {name: str(given[name]) for name in ("window", "time_zone", "events") if name in given}
    result = replace(
        result,
        events=[replace(event, scenario=_event_scenario(event, traffic, folder)) for event in result.events],
        next_command=_next_command(result, traffic, asked, folder),
        manifest=ProfileManifest(settings=settings),
    )
    save({"result.json": lambda: result_json(result), "report.html": _page(result)}, folder, listener)
    return result


def _page(result: ProfileResult) -> Callable[[], bytes]:
    def make() -> bytes:
        from replayer.traffic.profile.page import profile_page

        return profile_page(result).encode()

    return make


def _load(sources: list[str | Path], given: dict[str, Any]) -> _Traffic:
    reading, querying = (
        {name: value for name, value in given.items() if name in kind.__annotations__ and value not in ([], False)}
        for kind in (ReadOptions, HistoryOptions)
    )
    one_source(bool(sources), reading, querying)
    if not sources:
        return _Traffic(load_history(**querying), [], {})
    paths = [Path(source) for source in sources]
    if len(paths) == 1 and servegen.holds_clients(paths[0]):
        return _Traffic(servegen_history(paths[0]), paths, {})
    try:
        trace = load_trace(sources, **reading)
    except InputError as error:
        # Only Vidur's tables are known to have no times. In any other, the time column has an unusual name.
        if not all(text in str(error) for text in ("has no column time.", "'num_prefill_tokens'")):
            raise
        trace = dataclasses.replace(read_lengths(sources), notes=("Rows with no output tokens are left out.",))
    if columns := column_pairs(reading.pop("column", None)):
        reading["columns"] = columns
    return _Traffic(trace, paths if all(map(_lasts, paths)) else [], reading)


def _lasts(path: Path) -> bool:
    """Whether it can be read again: an address may hold a key, and a stream is gone."""
    with suppress(OSError, ValueError):
        return str(path) != "-" and (path.is_file() or path.is_dir()) and not path.is_relative_to("/dev")
    return False


def _client(traffic: _Traffic, span: Span | None, beside: Path) -> dict[str, Any]:
    """A scenario's client for that stretch, or for all."""
    if isinstance(traffic.data, Trace) and not traffic.paths:
        file = free_name(beside.parent, beside.stem, ".parquet")
        write_footprints(replay.excerpt(traffic.data, span or Span(0, np.inf)), file, traffic.data.prefixes)
        return {"name": "recorded", "trace": file.name}
    files = [str(path.resolve()) for path in traffic.paths]
    source = {"trace" if isinstance(traffic.data, Trace) else "servegen": files if files[1:] else files[0]}
    return {"name": "recorded", **source, **traffic.reading} | ({"window": replay.window_text(span)} if span else {})


def _event_scenario(event: Event, traffic: _Traffic, folder: Path) -> str | None:
    if not event.peak_rps:
        return None
    file = free_name(folder, "event-" + re.sub(r"[^a-z0-9]+", "-", event.name.lower())[:40].strip("-"), ".yaml")
    if isinstance(traffic.data, History) and not traffic.paths:
        text = replay.synthesised_event(event, traffic.data)
    else:
        text = replay.recorded_scenario(event.name, _client(traffic, replay.around(event), file))
    file.write_text(text, encoding="utf-8")
    return str(file)


def _next_command(result: ProfileResult, traffic: _Traffic, asked: Asked, folder: Path) -> str | None:
    if not result.duration_s:
        return None
    data, span = traffic.data, asked.window if isinstance(asked.window, Span) else None
    long = result.duration_s > 1.5 * _NEXT_S
    if len(traffic.paths) == 1 and not traffic.reading and not span:
        return f"replayer capacity {shlex.quote(str(traffic.paths[0]))}{' --window busiest:10m' * long} {_SLO}"
    file = free_name(folder, "scenario", ".yaml")
    if isinstance(data, History) and not traffic.paths:
        text = replay.synthesised(data)
    else:
        span = span and Span(span.start_s, min(span.end_s, span.start_s + result.duration_s + 1))
        if long:
            span = replay.busiest_span(data, span or Span(0, np.inf), _NEXT_S)
        text = replay.recorded_scenario("busiest" if long else "recorded", _client(traffic, span, file))
    file.write_text(text, encoding="utf-8")
    return f"replayer capacity {shlex.quote(str(file))} {_SLO}"
