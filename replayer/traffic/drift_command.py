"""Has traffic shifted for good, or is it noise?"""

from pathlib import Path
from typing import Any, Unpack, get_args

import msgspec
import pandas as pd

from replayer.capacity.supply import counted_ratio, of_search
from replayer.core.errors import InputError, refuse_unused, suggest
from replayer.core.history import Series
from replayer.core.settings import HEADROOM
from replayer.core.tables import Trace
from replayer.core.units import parse_duration, parse_share
from replayer.replay.reread import saved_capacity
from replayer.report.files import result_json, save
from replayer.results.folder import choose_folder
from replayer.results.store import check_format, replacing
from replayer.runners.listener import Listener
from replayer.runners.settings import given_options
from replayer.traces import read_text
from replayer.traces.cells import MissingColumnsError
from replayer.traces.sources import Sources, one_download
from replayer.traffic import watch as watching
from replayer.traffic.binned import VALUES, Binned, bin_history, bin_trace
from replayer.traffic.changes import Method, find_changes, step_of
from replayer.traffic.drift import (
    DriftResult,
    Watched,
    caveat,
    changes_answer,
    short_history,
    since_answer,
    watch_answer,
)
from replayer.traffic.history import HistoryOptions, load_history, one_source
from replayer.traffic.profile.clock import find_zone
from replayer.traffic.reading import ReadOptions, load_series, load_trace
from replayer.traffic.since import Fleet, before_and_after


class DriftSource(ReadOptions, HistoryOptions, total=False):
    pass


def drift(
    file: Sources | None = None,
    *,
    value: str | None = None,
    tenant: str | None = None,
    long_prompt: int | None = None,
    confidence: float | str | None = None,
    method: Method | watching.Kind | None = None,
    ranks: bool | None = None,
    seed: int | None = None,
    since: str | None = None,
    time_zone: str | None = None,
    peak_window: str | None = None,
    capacity: str | Path | None = None,
    capacity_rps: float | None = None,
    replicas: int | None = None,
    watch: str | Path | None = None,
    false_alarm_every: str | None = None,
    shift: float | str | None = None,
    out: str | Path | None = None,
    listener: Listener | None = None,
    **source: Unpack[DriftSource],
) -> DriftResult:
    """`file` is a trace, or a table with the column `value`. With `out` or `since`, a report is written."""
    listener, options = listener or Listener(), given_options(source, DriftSource)
    for used, why, flags in (
        (watch, "is for --watch", {"shift": shift, "false_alarm_every": false_alarm_every}),
        (since, "is for --since", {"replicas": replicas, "peak_window": peak_window, "time_zone": time_zone}),
        (not watch, "has no part in a --watch", {"confidence": confidence, "ranks": ranks or None, "seed": seed}),
    ):
        refuse_unused((name for name, given in flags.items() if given is not None and not used), why)
    confidence = 0.9 if confidence is None else parse_share(confidence, "--confidence")
    shift = 0.1 if shift is None else parse_share(shift, "--shift")
    method, seed, replicas = method or "auto", seed or 0, 1 if replicas is None else replicas
    methods = ("auto", *get_args(watching.Kind)) if watch else get_args(Method)
    _require(
        method in methods,
        f"--method {method} cannot be used {'with' if watch else 'without'} --watch. {suggest(method, methods)}",
    )
    _require(0.5 <= confidence <= 0.999, "--confidence must be from 0.5 to 0.999, such as 0.95.")
    _require(
        shift > 0 and replicas > 0 and seed >= 0, "--shift and --replicas must be above zero, and --seed not below it."
    )
    _require(not (since and watch), "--since looks back and --watch looks on. Leave one out.")
    _require(bool(since) or (capacity is None and capacity_rps is None), "A capacity is used only with --since DATE.")
    _require(not watch or Path(watch).parent.is_dir(), f"--watch {watch}: there is no such folder.")
    _require(replicas <= 1_000_000, "--replicas must be at most 1,000,000.")
    _require(long_prompt is None or 0 < long_prompt <= 1e9, "--long-prompt must be above zero, and at most a billion.")
    _require(parse_duration(options.get("step", "1s"), "--step") > 0, "--step must be above zero.")
    window_s = parse_duration(peak_window or "5m", "--peak-window")
    _require(window_s > 0, "--peak-window must be above zero.")
    fleet, simulated = _fleet(capacity, capacity_rps, replicas, window_s)
    kept = _read_watch(Path(watch)) if watch and Path(watch).exists() else None
    if kept and kept.step_s and not options.get("step"):
        options["step"] = f"{kept.step_s:f}s"
    long_prompt = long_prompt or (kept.long_prompt if kept else None)
    name, series, binned, trace = _load(file, value, tenant, long_prompt, options, traffic=bool(since or tenant))
    folder = choose_folder(out, "drift", Path(name).stem) if out or since else None
    if binned:
        series = binned.series(value or ("tenant-share" if tenant and not since else "rate"))
    assert series
    for note in series.notes:
        listener.note(note)
    common: dict[str, Any] = {
        "source": name,
        "value": series.name,
        "confidence": confidence,
        "notes": list(series.notes),
    }
    if watch:
        _require(not binned or binned.dated, "A watch needs a trace with dates, to tell new requests from old ones.")
        kind: watching.Kind = "window" if method == "window" else "online"
        began = kept or watching.begin(series, kind, _points_between(false_alarm_every, step_of(series)), shift)
        began = msgspec.structs.replace(began, long_prompt=binned.long_prompt if binned else None)
        result, found = _watched(began, series, Path(watch), common, began=kept is None), None
    else:
        assert method != "online" and method != "window"
        found = find_changes(series, confidence, method, ranks=bool(ranks), seed=seed)
        answer, compared = changes_answer(series.name, found.changes, confidence), None
        if since and binned:
            rate = (
                found if value in (None, "rate") else find_changes(binned.series("rate"), confidence, method, seed=seed)
            )
            compared = before_and_after(
                binned, trace, rate, since, _moment_s(since, binned, time_zone), window_s, fleet
            )
            answer = since_answer(compared, simulated=simulated)
        answer += caveat(len(found.rows), found.step_s) * bool(found.changes)
        result = DriftResult(
            simulated=simulated,
            answer=answer,
            points=len(found.rows),
            step_s=found.step_s,
            method=found.method,
            period=len(found.cycle.shape) if found.cycle else None,
            changes=found.changes,
            since=compared,
            **common,
        )
    if folder:
        from replayer.traffic.drift_page import drift_page

        makers = {"result.json": lambda: result_json(result), "report.html": lambda: drift_page(result, series, found)}
        save(makers, folder, listener)
    return result


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise InputError(message)


@one_download()
def _load(
    file: Sources | None,
    value: str | None,
    tenant: str | None,
    long_prompt: int | None,
    options: dict[str, Any],
    *,
    traffic: bool,
) -> tuple[str, Series | None, Binned | None, Trace | None]:
    """A series, or else traffic to read one from."""
    reading = {key: item for key, item in options.items() if key in ReadOptions.__annotations__}
    # A trace is counted in steps too.
    given = [key for key, item in options.items() if item not in ([], False) and not (file and key == "step")]
    one_source(bool(file), [key for key in given if key in reading], [key for key in given if key not in reading])
    if value not in (None, *VALUES) and (traffic or not file):
        raise InputError(f"--value {value} is not a figure of traffic. {suggest(str(value), VALUES)}")
    if not file:
        history = load_history(**{key: item for key, item in options.items() if key not in reading})
        return history.source, None, bin_history(history, tenant), None
    name = str(file if isinstance(file, str | Path) else file[0])
    if value not in (None, *VALUES):
        return name, load_series(file, value, **reading), None, None
    try:
        trace = load_trace(file, **reading)
    except InputError as as_trace:
        # A trace with a bad row must not pass for a series of whichever column is still all numbers.
        if traffic or not (value or isinstance(as_trace, MissingColumnsError)):
            raise
        try:
            return name, load_series(file, value, **reading), None, None
        except InputError as as_series:
            raise _real_cause(as_trace, as_series) from None
    step_s = parse_duration(options["step"], "--step") if "step" in options else None
    return name, None, bin_trace(trace, step_s, tenant, long_prompt), trace


def _real_cause(as_trace: InputError, as_series: InputError) -> InputError:
    """The fault of the reading that found its columns; or else both, the nearer miss first."""
    if not isinstance(as_trace, MissingColumnsError):
        return as_trace
    if not isinstance(as_series, MissingColumnsError):
        return as_series
    if as_trace.lacking == 1:
        return InputError(f"{as_trace} As a series: {as_series}")
    return InputError(f"{as_series} As a trace: {as_trace}")


def _moment_s(since: str, binned: Binned, time_zone: str | None) -> float:
    if not binned.dated:
        return parse_duration(since, "The trace has no dates, so --since is a time from its start")
    try:
        moment = pd.to_datetime(since, format="ISO8601").to_pydatetime()
        return moment.replace(tzinfo=moment.tzinfo or find_zone(time_zone or "UTC")).timestamp()
    except ValueError:
        raise InputError(
            f"--since {since!r} is not a date. Write it as 2026-03-01 or 2026-03-01T09:00+01:00."
        ) from None


def _fleet(
    capacity: str | Path | None, capacity_rps: float | None, replicas: int, window_s: float
) -> tuple[Fleet | None, bool]:
    if capacity is None:
        _require(
            capacity_rps is None or 1e-9 <= capacity_rps < 1e12, "--capacity-rps must be above zero, and a real rate."
        )
        return Fleet(replicas, capacity_rps / (1 + HEADROOM), None) if capacity_rps else None, False
    result = saved_capacity(capacity)
    assert result.watermark_rps
    tokens, measured = result.tokens_per_s["watermark"], max(1, len(result.manifest.server.urls))
    each = (tokens.input or 0) / result.watermark_rps, (tokens.output or 0) / result.watermark_rps
    peak_rps = result.watermark_rps * counted_ratio(of_search(result, str(capacity), None), window_s)
    return Fleet(replicas, peak_rps / measured, each), result.simulated


def _points_between(text: str | None, step_s: float | None) -> float:
    if text is None:
        return max(30 * 86_400 / step_s, 200) if step_s else 1000
    _require(text.isdecimal() or bool(step_s), "The series has no dates, so --false-alarm-every is a number of points.")
    points = int(text) if text.isdecimal() else parse_duration(text, "--false-alarm-every") / (step_s or 1)
    _require(10 <= points <= 1e9, "--false-alarm-every must span from ten to a billion points.")
    return points


def _read_watch(path: Path) -> watching.Watch:
    try:
        record = msgspec.json.decode(read_text(path), type=dict)
        watch = msgspec.convert(record, watching.Watch) if record.get("format", 1) == 1 else None
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is not the file of a watch ({error}). Name another for --watch.") from None
    check_format(record.get("format"), path)
    assert watch
    return watch


def _watched(watch: watching.Watch, series: Series, path: Path, common: dict[str, Any], *, began: bool) -> DriftResult:
    watch, count, alarms = watching.go_on(watch, series)
    with replacing(path) as draft:
        draft.write_bytes(msgspec.json.encode(watch))
    figures = {"level": watch.level, "statistic": round(max(watch.sums), 4), "threshold": round(watch.threshold, 4)}
    watched = Watched(began=began, new_points=count, alarms=alarms, **figures)
    return DriftResult(
        answer=watch_answer(series.name, watched, watch.step_s, watch.points_between_false_alarms)
        + short_history(watch, len(series.values)) * began,
        points=len(series.values),
        step_s=watch.step_s,
        method=watch.kind,
        period=len(watch.cycle) if len(watch.cycle) > 1 else None,
        changes=[],
        watch=watched,
        **common,
    )
