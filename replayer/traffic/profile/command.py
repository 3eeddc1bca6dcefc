"""What does my traffic look like?"""

import dataclasses
import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from replayer.core.history import History
from replayer.core.options import Given, options_of
from replayer.core.tables import Trace
from replayer.report.files import prepare_charts, save_result
from replayer.results.folder import choose_folder, free_name
from replayer.runners.listener import Listener
from replayer.traces import Reading, read_lengths, read_trace, write_footprints
from replayer.traces.cells import MissingColumnsError
from replayer.traces.sources import Sources, is_given, listed, public_name
from replayer.traffic.inputs import check_one_source, query_history, reading_keys
from replayer.traffic.options import PROFILE, ProfileOptions, PrometheusOptions
from replayer.traffic.profile import scenarios
from replayer.traffic.profile.build import Scope, profile_history, profile_trace
from replayer.traffic.profile.inputs import dag_lengths, read_events, servegen_history
from replayer.traffic.profile.result import Event, ProfileManifest, ProfileResult
from replayer.workload import servegen
from replayer.workload.window import Span, parse_window

_SLO = " --slo ttft:p99=800ms"
_NEXT_S = 600


@dataclasses.dataclass(frozen=True)
class _Traffic:
    data: Trace | History
    paths: list[Path]  # empty unless a scenario can name them
    reading: dict[str, Any]  # as a client's keys


@PROFILE.declares
def profile(
    trace: Sources | None = None, *, out: str | Path | None = None, listener: Listener | None = None, **options: Any
) -> ProfileResult:
    """The rates, lengths, senders and burstiness of a trace, or of the history that `prometheus` holds."""
    given = PROFILE.given(options)
    own = given.read(ProfileOptions)
    scope = Scope(
        own.time_zone,
        None if own.window is None else parse_window(own.window, "--window"),
        () if own.events is None else read_events(Path(own.events), given.get("date_order")),
    )
    sources = listed(trace) if is_given(trace) else []
    folder = choose_folder(out, "profile", Path(public_name(sources[0])).stem if sources else "prometheus")
    prepare_charts()
    traffic = _load(sources, given)
    data = traffic.data
    if isinstance(data, Trace):
        result = profile_trace(data, scope)
    else:
        result = profile_history(data, scope, dated=not traffic.paths)
    folder.mkdir(parents=True, exist_ok=True)
    settings = {each.name: str(given[each.name]) for each in options_of(ProfileOptions) if each.name in given}
    result = replace(
        result,
        events=[replace(event, scenario=_event_scenario(event, traffic, folder)) for event in result.events],
        next_command=_next_command(result, traffic, scope, folder),
        manifest=ProfileManifest(settings=settings),
    )
    save_result(result, folder, listener or Listener())
    return result


def _load(sources: list[str | Path], given: Given) -> _Traffic:
    check_one_source(given, has_file=bool(sources))
    if not sources:
        return _Traffic(query_history(given.read(PrometheusOptions)), [], {})
    paths = [Path(source) for source in sources]
    if len(paths) == 1 and servegen.holds_clients(paths[0]):
        return _Traffic(servegen_history(paths[0]), paths, {})
    reading = reading_keys(given)
    try:
        trace = read_trace(sources, Reading(**reading))
    except MissingColumnsError as error:
        if "session_id" in error.present and (lengths := dag_lengths(sources, Reading(**reading))):
            return _Traffic(lengths, [], reading)
        # Only Vidur's tables are known to have no times. In any other, the time column has an unusual name.
        if error.lacking != ("time",) or "num_prefill_tokens" not in error.present:
            raise
        trace = dataclasses.replace(read_lengths(sources), notes=("Rows with no output tokens are left out.",))
    return _Traffic(trace, paths if all(map(_can_be_read_again, paths)) else [], reading)


def _can_be_read_again(path: Path) -> bool:
    """An address may hold a key, and a stream is gone."""
    with suppress(OSError, ValueError):
        return str(path) != "-" and (path.is_file() or path.is_dir()) and not path.is_relative_to("/dev")
    return False


def _client(traffic: _Traffic, span: Span | None, beside: Path) -> dict[str, Any]:
    """A scenario's client for that stretch, or for all."""
    if isinstance(traffic.data, Trace) and not traffic.paths:
        file = free_name(beside.parent, beside.stem, ".parquet")
        write_footprints(scenarios.excerpt(traffic.data, span or Span(0, np.inf)), file, traffic.data.prefixes)
        return {"name": "recorded", "trace": file.name}
    files = [str(path.resolve()) for path in traffic.paths]
    source = {"trace" if isinstance(traffic.data, Trace) else "servegen": files if files[1:] else files[0]}
    return {"name": "recorded", **source, **traffic.reading} | ({"window": scenarios.window_text(span)} if span else {})


def _event_scenario(event: Event, traffic: _Traffic, folder: Path) -> str | None:
    if not event.peak_rps:
        return None
    file = free_name(folder, "event-" + re.sub(r"[^a-z0-9]+", "-", event.name.lower())[:40].strip("-"), ".yaml")
    if isinstance(traffic.data, History) and not traffic.paths:
        from replayer.traffic.profile.synthesis import synthesised_event  # SciPy is slow to load

        text = synthesised_event(event, traffic.data)
    else:
        text = scenarios.recorded_scenario(event.name, _client(traffic, scenarios.around(event), file))
    file.write_text(text, encoding="utf-8")
    return str(file)


def _next_command(result: ProfileResult, traffic: _Traffic, scope: Scope, folder: Path) -> str | None:
    if not result.duration_s:
        return None
    data, span = traffic.data, scope.window if isinstance(scope.window, Span) else None
    long = result.duration_s > 1.5 * _NEXT_S
    slo = _SLO if result.generates_text else ""  # other kinds have their own default
    if len(traffic.paths) == 1 and not traffic.reading and not span:
        window = " --window busiest:10m" if long else ""
        return f"replayer capacity {shlex.quote(str(traffic.paths[0]))}{window}{slo}"
    file = free_name(folder, "scenario", ".yaml")
    if isinstance(data, History) and not traffic.paths:
        from replayer.traffic.profile.synthesis import synthesised_scenario

        text = synthesised_scenario(data)
    else:
        span = span and Span(span.start_s, min(span.end_s, span.start_s + result.duration_s + 1))
        if long:
            span = scenarios.busiest_span(data, span or Span(0, np.inf), _NEXT_S)
        text = scenarios.recorded_scenario("busiest" if long else "recorded", _client(traffic, span, file))
    file.write_text(text, encoding="utf-8")
    return f"replayer capacity {shlex.quote(str(file))}{slo}"
