"""The commands that describe traffic or write a workload. None of them sends a request."""

from datetime import UTC, timedelta, tzinfo
from difflib import get_close_matches
from typing import Annotated, Any, Literal
from zoneinfo import ZoneInfo, available_timezones

from msgspec import Meta

from replayer.core.errors import InputError
from replayer.core.options import Argument, Command, Option, Settings, option, options_of, verbatim
from replayer.core.units import parse_duration, parse_share, positive_duration
from replayer.runners.options import LOAD, OUT, READING, TRACE, WINDOW, WORKLOAD


def parse_zone(given: object, flag: str = "--time-zone") -> ZoneInfo:
    name = str(given)
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        zones = {zone.lower(): zone for zone in available_timezones()}
    if name.lower() in zones:
        return ZoneInfo(zones[name.lower()])
    hint = f"Did you mean {near[0]!r}?" if (near := get_close_matches(name.lower(), zones, n=1)) else ""
    raise InputError(f"{flag}: {name!r} is not a time zone. {hint or 'Name one such as UTC or Europe/Berlin.'}")


def _confidence(value: str | float, flag: str) -> float:
    if not 0.5 <= (share := parse_share(value, flag)) <= 0.999:
        raise InputError(f"{flag} must be from 0.5 to 0.999, such as 0.95.")
    return share


def _positive_share(value: str | float, flag: str) -> float:
    if not (share := parse_share(value, flag)):
        raise InputError(f"{flag} must be above zero.")
    return share


def _points_or_time(value: str | int, flag: str) -> int | timedelta:
    return int(value) if str(value).isdecimal() else timedelta(seconds=parse_duration(str(value), flag))


def _text(metavar: str, help_text: str) -> Meta:
    return option(metavar, help_text, parse=verbatim)


class PrometheusOptions(Settings, frozen=True, kw_only=True):
    """Traffic from Prometheus, in place of a file."""

    prometheus: Annotated[str | None, _text("URL", "Read rates from this Prometheus, in place of a file.")] = None
    query: Annotated[
        str | None, _text("PROMQL", "A counter of requests, or any rate. Default: vLLM's, TGI's or SGLang's counters.")
    ] = None
    by: Annotated[str | None, _text("LABEL", "Split the rates by this label, such as model_name.")] = None
    start: Annotated[
        str | None, _text("TIME", "2026-03-01, 2026-03-01T09:00+01:00, Unix seconds, or 30d (ago). Default: 7d.")
    ] = None
    end: Annotated[str | None, _text("TIME", "Written as --start is. Default: now.")] = None
    step: Annotated[str | None, _text("DURATION", "The time between points, such as 5m. Default: from the data.")] = (
        None
    )
    selector: Annotated[
        str | None, _text("MATCHERS", "Read only the counters with these labels, such as namespace=prod.")
    ] = None
    dialect: Annotated[
        str | None, _text("vllm|tgi|sglang", "Which server's counters to read. Default: all that are there.")
    ] = None
    prometheus_key_env: Annotated[
        str | None, _text("NAME", "The environment variable that holds a bearer token, or the URL's user's password.")
    ] = None
    prometheus_header: Annotated[
        tuple[str, ...],
        option("'NAME: VALUE'", "Sent with every query, such as X-Scope-OrgID.", repeatable=True, parse=verbatim),
    ] = ()
    prometheus_ca_file: Annotated[str | None, _text("FILE", "A private certificate authority to trust.")] = None


class ProfileOptions(Settings, frozen=True, kw_only=True):
    window: Annotated[
        str | None,
        _text("WINDOW", "5m..15m profiles only that part; busiest:10m sets the busiest window's length (default 60s)."),
    ] = None
    time_zone: Annotated[
        tzinfo, option("ZONE", "For hours, days and events, such as Europe/Berlin. Default: UTC.", parse=parse_zone)
    ] = UTC
    events: Annotated[
        str | None, _text("FILE", "Past events to measure and write scenarios for: a CSV with name, start and end.")
    ] = None


class SeriesOptions(Settings, frozen=True, kw_only=True):
    """Which figure `drift` follows."""

    value: Annotated[
        str | None,
        _text(
            "NAME",
            "A table's column; for traffic: rate (default), tokens, input-length, output-length, long-share or "
            "tenant-share.",
        ),
    ] = None
    tenant: Annotated[str | None, _text("NAME", "The tenant whose share of the requests to follow.")] = None
    long_prompt: Annotated[
        Annotated[int, Meta(gt=0, le=10**9)] | None,
        option("N", "Prompts of more tokens than this are long. Default: the trace's p90."),
    ] = None


class ShiftOptions(Settings, frozen=True, kw_only=True):
    """How `drift` tests for a shift."""

    confidence: Annotated[
        float, option("SHARE", "The confidence that a shift must reach. Default: 90%.", parse=_confidence)
    ] = 0.9
    method: Annotated[
        Literal["auto", "taylor", "dependent", "online", "window"],
        option("NAME", "taylor or dependent; with --watch, online or window. Default: what suits the data."),
    ] = "auto"
    ranks: Annotated[bool, option(None, "Test the values' ranks, so that outliers count for little.")] = False
    seed: Annotated[Annotated[int, Meta(ge=0)], option("N", "Seeds the bootstrap.")] = 0


class SinceOptions(Settings, frozen=True, kw_only=True):
    """Traffic before and after a date, and the fleet that must hold it."""

    since: Annotated[str | None, _text("DATE", "Compare the traffic before and after this date, on one page.")] = None
    time_zone: Annotated[
        tzinfo, option("ZONE", "The zone of --since, such as Europe/Berlin. Default: UTC.", parse=parse_zone)
    ] = UTC
    peak_window_s: Annotated[
        float,
        option("DURATION", "Measure peaks over this long. Default: 5m.", name="peak_window", parse=positive_duration),
    ] = 300.0
    capacity: Annotated[
        Any, option("RESULT", "A result of capacity, to decide whether to resize.", parse=lambda result, _: result)
    ] = None
    capacity_rps: Annotated[
        Annotated[float, Meta(ge=1e-9)] | None,
        option("R", "One replica's capacity, in place of --capacity. 20% headroom is kept."),
    ] = None
    replicas: Annotated[
        Annotated[int, Meta(gt=0, le=1_000_000)], option("N", "How many replicas serve the traffic now. Default: 1.")
    ] = 1


class WatchOptions(Settings, frozen=True, kw_only=True):
    """Test each new point of a series that grows."""

    watch: Annotated[
        str | None, _text("FILE", "Keep state in this file, and test only new points. Exits with 1 on an alarm.")
    ] = None
    false_alarm_every: Annotated[
        int | timedelta | None,
        option(
            "DURATION|N",
            "For a new watch: the time or points between false alarms. Default: 30d.",
            parse=_points_or_time,
        ),
    ] = None
    shift: Annotated[
        float,
        option("SHARE", "For a new watch: the size of shift to detect soonest. Default: 10%.", parse=_positive_share),
    ] = 0.1


PROMETHEUS = options_of(PrometheusOptions)
_DRIFT_GROUPS = (SeriesOptions, ShiftOptions, SinceOptions, WatchOptions)

PROFILE = Command(
    "profile",
    """What does my traffic look like?

    Example: replayer profile trace.csv --time-zone America/New_York
    """,
    (Argument("trace", "Trace files, unless --prometheus is given.", several=True, required=False),),
    (*options_of(ProfileOptions), *READING, *PROMETHEUS, OUT),
    "traffic.profile.command:profile",
)
DRIFT = Command(
    "drift",
    """Has my traffic shifted, and when?

    Example: replayer drift trace.csv --since 2026-03-01 --tenant acme --capacity results/h100 --replicas 4
    """,
    (Argument("file", "A trace, or a table that holds a series.", several=True, required=False),),
    (
        *(each for group in _DRIFT_GROUPS for each in options_of(group)),
        *READING,
        *PROMETHEUS,
        OUT._replace(help="Write a report here."),
    ),
    "traffic.drift.command:drift",
)
COMPOSE = Command(
    "compose",
    """What exactly would be sent? Sends nothing.

    Example: replayer compose trace.csv --window busiest:10m --amplify 3 --out plan.jsonl
    """,
    (WORKLOAD,),
    (*LOAD, Option("FILE", "The .jsonl, .csv or .parquet file to write. Required.", "out")),
    "traffic.workloads:compose_and_save",
)
FIT = Command(
    "fit",
    """Which generated clients behave like this trace?

    Example: replayer fit trace.csv --out traffic.yaml
    """,
    (TRACE,),
    (WINDOW, *READING, Option("FILE", "The scenario to write. Default: TRACE.yaml.", "out")),
    "traffic.workloads:fit_and_save",
)
INIT = Command(
    "init",
    """Write a commented scenario to start from.

    Example: replayer init traffic.yaml --workload trace.csv
    """,
    (Argument("file", "The scenario to write. Default: scenario.yaml.", required=False),),
    (
        Option("WORKLOAD", "A built-in scenario to copy, or a trace to replay.", "workload"),
        Option("FILE", "Another way to give FILE.", "out"),
    ),
    "traffic.workloads:init_and_advise",
    has_result=False,
)
# For Python only.
LOAD_TRACE = Command("load_trace", "Read a trace.", (TRACE,), READING, "traffic.inputs:load_trace", has_result=False)
