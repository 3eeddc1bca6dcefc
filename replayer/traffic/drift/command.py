"""The `drift` command: look back for shifts, compare two periods, or watch for the next shift."""

from datetime import timedelta, tzinfo
from pathlib import Path
from typing import Any, NamedTuple, cast, get_args

import msgspec
import pandas as pd
from msgspec.structs import replace

from replayer.capacity.supply import counted_ratio, of_search
from replayer.core.errors import InputError, refuse_unused, suggest
from replayer.core.history import Series
from replayer.core.options import Given, options_of
from replayer.core.settings import HEADROOM
from replayer.core.tables import Trace
from replayer.core.units import DAY_S, parse_duration, positive_duration
from replayer.replay.reread import saved_capacity
from replayer.report.files import save_result
from replayer.results.folder import choose_folder
from replayer.results.store import check_format, replacing
from replayer.runners.listener import Listener
from replayer.traces import Reading, read_series, read_text, read_trace
from replayer.traces.cells import MissingColumnsError
from replayer.traces.sources import Sources, is_given, listed, one_download, public_name
from replayer.traffic.drift import watch
from replayer.traffic.drift.binned import VALUES, Binned, bin_history, bin_trace
from replayer.traffic.drift.changes import Method, Segmentation, find_changes, step_of
from replayer.traffic.drift.result import DriftResult, WatchStatus, changes_answer, since_answer, watch_answer
from replayer.traffic.drift.since import FleetCapacity, before_and_after
from replayer.traffic.inputs import check_one_source, query_history, reading_keys
from replayer.traffic.options import DRIFT, PrometheusOptions, SeriesOptions, ShiftOptions, SinceOptions, WatchOptions


class _Loaded(NamedTuple):
    source: str
    series: Series
    binned: Binned | None = None  # if the series is a figure of traffic
    trace: Trace | None = None


@DRIFT.declares
def drift(
    file: Sources | None = None, *, out: str | Path | None = None, listener: Listener | None = None, **options: Any
) -> DriftResult:
    """`file` is a trace, or a table with the column `value`. With `out` or `since`, a report is written."""
    given, listener = DRIFT.given(options), listener or Listener()
    figure, query = given.read(SeriesOptions), given.read(PrometheusOptions)
    test, period, watching = given.read(ShiftOptions), given.read(SinceOptions), given.read(WatchOptions)
    _check_combination(given, test, period, watching)
    fleet = _fleet(period)
    state = _read_watch(Path(watching.watch)) if watching.watch else None
    if state:  # new points are counted as the earlier ones were
        figure = replace(figure, long_prompt=figure.long_prompt or state.long_prompt)
        query = replace(query, step=query.step or (f"{state.step_s:f}s" if state.step_s else None))
    files = listed(file) if is_given(file) else []
    check_one_source(given, has_file=bool(files), shared=["step"])
    data = _load(files, figure, Reading(**reading_keys(given)), query, comparing=bool(period.since))
    folder = choose_folder(out, "drift", Path(data.source).stem) if out or period.since else None
    for note in data.series.notes:
        listener.note(note)
    result = _watch(data, state, watching, test) if watching.watch else _look_back(data, figure, test, period, fleet)
    if folder:
        save_result(result, folder, listener)
    return result


def _check_combination(given: Given, test: ShiftOptions, period: SinceOptions, watching: WatchOptions) -> None:
    if period.since and watching.watch:
        raise InputError("--since compares past traffic and --watch tests new points. Give only one of them.")
    if not period.since:
        refuse_unused(_used(given, *(each.name for each in options_of(SinceOptions))), "works only with --since DATE")
    if watching.watch:
        refuse_unused(_used(given, "confidence", "ranks", "seed"), "has no effect with --watch")
        if not Path(watching.watch).parent.is_dir():
            raise InputError(f"--watch {watching.watch}: there is no such folder.")
    else:
        refuse_unused(_used(given, "shift", "false_alarm_every"), "works only with --watch FILE")
    methods = ("auto", *get_args(watch.Kind)) if watching.watch else get_args(Method)
    if test.method not in methods:
        mode = "with" if watching.watch else "without"
        raise InputError(f"--method {test.method} cannot be used {mode} --watch. {suggest(test.method, methods)}")


def _used(given: Given, *names: str) -> list[str]:
    return [name for name in names if given.get(name, False) is not False]


@one_download()
def _load(
    files: list[str | Path], figure: SeriesOptions, reading: Reading, query: PrometheusOptions, *, comparing: bool
) -> _Loaded:
    step_s = None if query.step is None else positive_duration(query.step, "--step")
    needs_traffic, is_column = comparing or figure.tenant or not files, figure.value not in (None, *VALUES)
    if is_column and needs_traffic:
        raise InputError(f"--value {figure.value} is not a figure of traffic. {suggest(str(figure.value), VALUES)}")
    value = figure.value or ("tenant-share" if figure.tenant and not comparing else "rate")
    if not files:
        history = query_history(query)
        binned = bin_history(history, figure.tenant)
        return _Loaded(history.source, binned.series(value), binned)
    name = public_name(files[0])
    if is_column:
        return _Loaded(name, read_series(files, figure.value, reading))
    try:
        trace = read_trace(files, reading)
    except InputError as as_trace:
        # A trace with a bad row must not pass for a series of whichever column is still all numbers.
        if needs_traffic or not (figure.value or isinstance(as_trace, MissingColumnsError)):
            raise
        try:
            return _Loaded(name, read_series(files, figure.value, reading))
        except InputError as as_series:
            raise _real_cause(as_trace, as_series) from None
    binned = bin_trace(trace, step_s, figure.tenant, figure.long_prompt)
    return _Loaded(name, binned.series(value), binned, trace)


def _real_cause(as_trace: InputError, as_series: InputError) -> InputError:
    """The fault of the reading that found its columns; or else both, the nearer miss first."""
    if not isinstance(as_trace, MissingColumnsError):
        return as_trace
    if not isinstance(as_series, MissingColumnsError):
        return as_series
    if len(as_trace.lacking) <= 1:
        return InputError(f"{as_trace} As a series: {as_series}")
    return InputError(f"{as_series} As a trace: {as_trace}")


def _result(data: _Loaded, found: Segmentation | None, **fields: Any) -> DriftResult:
    result = DriftResult(source=data.source, value=data.series.name, notes=list(data.series.notes), **fields)
    return result.with_points(data.series, found)


def _look_back(
    data: _Loaded, figure: SeriesOptions, test: ShiftOptions, period: SinceOptions, fleet: FleetCapacity | None
) -> DriftResult:
    method, since, simulated = cast("Method", test.method), None, bool(fleet and fleet.simulated)
    found = rate = find_changes(data.series, test.confidence, method, ranks=test.ranks, seed=test.seed)
    if period.since and data.binned:
        if figure.value not in (None, "rate"):
            rate = find_changes(data.binned.series("rate"), test.confidence, method, seed=test.seed)
        since_s = _moment_s(period.since, data.binned, period.time_zone)
        since = before_and_after(data.binned, data.trace, rate, period.since, since_s, period.peak_window_s, fleet)
        answer = since_answer(since, found, simulated=simulated)
    else:
        answer = changes_answer(data.series.name, found, test.confidence)
    return _result(
        data,
        found,
        simulated=simulated,
        answer=answer,
        points=len(found.rows),
        step_s=found.step_s,
        method=found.method,
        period=len(found.cycle.shape) if found.cycle else None,
        confidence=test.confidence,
        changes=found.changes,
        since=since,
    )


def _moment_s(since: str, binned: Binned, zone: tzinfo) -> float:
    if not binned.dated:
        return parse_duration(since, "The trace has no dates, so --since is a time from its start")
    try:
        moment = pd.to_datetime(since, format="ISO8601").to_pydatetime()
        return moment.replace(tzinfo=moment.tzinfo or zone).timestamp()
    except ValueError:
        raise InputError(
            f"--since {since!r} is not a date. Write it as 2026-03-01 or 2026-03-01T09:00+01:00."
        ) from None


def _fleet(period: SinceOptions) -> FleetCapacity | None:
    if period.capacity is None:
        return FleetCapacity(period.replicas, period.capacity_rps / (1 + HEADROOM)) if period.capacity_rps else None
    result = saved_capacity(period.capacity)
    assert result.watermark_rps
    tokens, measured_replicas = result.tokens_per_s["watermark"], max(1, len(result.manifest.server.urls))
    lengths = (tokens.input or 0) / result.watermark_rps, (tokens.output or 0) / result.watermark_rps
    peak_rps = result.watermark_rps * counted_ratio(of_search(result, str(result.folder), None), period.peak_window_s)
    return FleetCapacity(period.replicas, peak_rps / measured_replicas, lengths, result.simulated)


def _watch(data: _Loaded, state: watch.WatchState | None, options: WatchOptions, test: ShiftOptions) -> DriftResult:
    if data.binned and not data.binned.dated:
        raise InputError("--watch needs a trace with dates, to tell new requests from old ones.")
    series, is_new = data.series, state is None
    if state is None:
        points_between = _points_between(options.false_alarm_every, step_of(series))
        state = watch.begin(series, "window" if test.method == "window" else "online", points_between, options.shift)
    state = replace(state, long_prompt=data.binned.long_prompt if data.binned else None)
    state, new_points, alarms = watch.update(state, series)
    with replacing(Path(str(options.watch))) as draft:
        draft.write_bytes(msgspec.json.encode(state))
    status = WatchStatus(
        began=is_new,
        new_points=new_points,
        alarms=alarms,
        level=state.level,
        statistic=round(max(state.sums), 4),
        threshold=round(state.threshold, 4),
    )
    return _result(
        data,
        None,
        answer=watch_answer(state, status, len(series.values)),
        points=len(series.values),
        step_s=state.step_s,
        method=state.kind,
        period=len(state.cycle) if len(state.cycle) > 1 else None,
        confidence=test.confidence,
        changes=[],
        watch=status,
    )


def _points_between(every: int | timedelta | None, step_s: float | None) -> float:
    if every is None:
        return max(30 * DAY_S / step_s, 200) if step_s else 1000
    if isinstance(every, int):
        points: float = every
    elif step_s:
        points = every.total_seconds() / step_s
    else:
        raise InputError("The series has no dates, so --false-alarm-every must be a number of points.")
    if not 10 <= points <= 1e9:
        raise InputError("--false-alarm-every must span from ten to a billion points.")
    return points


def _read_watch(path: Path) -> watch.WatchState | None:
    if not path.exists():
        return None
    try:
        record = msgspec.json.decode(read_text(path), type=dict)
        state = msgspec.convert(record, watch.WatchState) if record.get("format", 1) == 1 else None
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is not the file of a watch ({error}). Name another for --watch.") from None
    check_format(record.get("format"), path)
    assert state
    return state
