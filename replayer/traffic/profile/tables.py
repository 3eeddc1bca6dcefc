"""A profile, as tables."""

from collections.abc import Callable, Sequence

from replayer.core.text import printable
from replayer.core.units import format_duration, format_number as number, parse_duration
from replayer.report.document import Only, Table
from replayer.report.wording import latency, percent
from replayer.traffic.options import parse_zone
from replayer.traffic.profile.clock import Clock
from replayer.traffic.profile.mix import LONG_TOKENS
from replayer.traffic.profile.result import Contributor, ProfileResult, Spread, TrafficGroup, Values

_NAME_LETTERS = 40


def clock_of(profile: ProfileResult) -> Clock:
    return Clock(profile.start_unix_s, parse_zone(profile.time_zone or "UTC"))


def times(factor: float | None) -> str:
    return "-" if factor is None else f"{number(factor)}x"


def _lasting(seconds: float | None) -> str:
    return "-" if seconds is None else format_duration(seconds) if seconds else "0 s"


def _when(profile: ProfileResult) -> str:
    return f"From ({profile.time_zone})" if profile.time_zone else "From"


def _contributors(causes: Sequence[Contributor]) -> str:
    return ", ".join(f"{printable(cause.name, _NAME_LETTERS)} {cause.share:.0%}" for cause in causes) or "-"


def _facts(title: str, rows: Sequence[tuple[str, str, str]], note: str = "") -> Table:
    return Table(title, ["", "", ""], [row for row in rows if row[1] != "-"], (0, 2), note)


def rates(profile: ProfileResult) -> Table:
    rows = [
        ("Requests/s", number(profile.rate_rps), "mean"),
        ("Input tokens/s", number(profile.input_tokens_per_s), "mean"),
        ("Output tokens/s", number(profile.output_tokens_per_s), "mean"),
        ("Baseline", number(profile.baseline_rps), f"requests/s in the median {_lasting(profile.baseline_window_s)}"),
        ("Peak multiplier", times(profile.peak_multiplier), "the busiest hour over the daily mean"),
        ("Peak over valley", times(profile.peak_over_valley), "the busiest hour over the quietest"),
    ]
    return _facts("Rates", rows)


def peaks(profile: ProfileResult) -> Table:
    known = [name for name, rate_rps in profile.peak_rps.items() if rate_rps is not None]
    named = [("All", profile.peak_rps), *((g.name, g.peak_rps or {}) for g in profile.groups.get("region", ()))]
    rows = [[printable(name, _NAME_LETTERS), *(number(each.get(key)) for key in known)] for name, each in named]
    columns = ["", *(_lasting(parse_duration(name)) for name in known)]
    return Table("Peak requests/s, by the length of the window", columns, rows if known else [])


def busiest(profile: ProfileResult) -> Table:
    windows = {"By requests": profile.busiest, "By tokens": profile.busiest_by_tokens}
    rows = [
        [name, clock_of(profile).text(w.start_s), f"{w.start_s:,.3f}", f"{w.requests:,}", number(w.tokens)]
        for name, w in windows.items()
        if w
    ]
    title = f"The busiest {_lasting(profile.busiest.length_s if profile.busiest else None)}"
    return Table(title, ["", _when(profile), "Offset, s", "Requests", "Tokens"], rows, (0, 1))


def week(profile: ProfileResult) -> list[Only]:
    """A heat map on the page. The terminal gets a digit an hour, which needs neither colour nor Unicode."""
    named = zip(clock_of(profile).days, profile.hour_of_week_rps or (), strict=False)
    days = {name: day for name, day in named if any(rate is not None for rate in day)}
    top_rps = max((rate for day in days.values() for rate in day if rate), default=1)
    title = f"Hour of the week ({profile.time_zone or 'from the start'})"

    def scaled(rates_rps: Values, top: int) -> list[str]:
        return ["-" if rate is None else str(round(top * rate / top_rps)) for rate in rates_rps]

    heat_map = Table(
        title,
        ["", *map(str, range(24))],
        [[name, *scaled(day, 100)] for name, day in days.items()],
        note=f"Each hour's mean rate, as a percentage of the highest: {number(top_rps)} requests/s. "
        "A dash is an hour with no record.",
        shades=[[(rate or 0) / top_rps for rate in day] for day in days.values()],
    )
    starts = range(0, 24, 3)
    digits = Table(
        title,
        ["", *(f"{hour:02d}:00" for hour in starts)],
        [[name, *(" ".join(scaled(day[hour : hour + 3], 9)) for hour in starts)] for name, day in days.items()],
        note=f"Each digit is one hour, from 0 for idle to 9 for {number(top_rps)} requests/s.",
    )
    return [Only("page", [heat_map]), Only("text", [digits])]


def kinds(profile: ProfileResult) -> Table:
    rows = [
        [
            kind.name,
            f"{kind.requests:,}",
            percent(kind.request_share),
            *map(number, (kind.mean_input_tokens, kind.mean_items, kind.mean_images, kind.mean_audio_s)),
        ]
        for kind in profile.kinds
    ]
    columns = ["", "Requests", "Share", "Input tokens", "Items", "Images", "Audio, s"]
    return Table("By kind", columns, rows, note="Sizes are means over the requests that have them.")


def lengths(profile: ProfileResult) -> Table:
    named: list[tuple[str, Spread, Callable[[float | None], str]]] = [
        ("Input tokens", profile.input_tokens, number),
        ("Output tokens", profile.output_tokens, number),
        ("Gap between requests", profile.gap_ms, latency),
    ]
    columns = Spread.__struct_fields__
    rows = [[name, *(written(getattr(s, c)) for c in columns)] for name, s, written in named if s != Spread()]
    return Table("Lengths and gaps", ["", *columns], rows)


def prompts(profile: ProfileResult) -> Table:
    long = profile.long_prompts
    held = f"of requests, with {percent(long.token_share)} of all tokens" if long else ""
    rows = [
        (f"Prompts over {LONG_TOKENS:,} tokens", percent(long.request_share if long else None), held),
        ("Ideal prefix hit rate", percent(profile.prefix_hit_rate), "of input tokens, with an unlimited cache"),
        ("Streamed", percent(profile.streaming_share), "of requests"),
    ]
    return _facts("Prompts", rows)


def _groups(title: str, groups: Sequence[TrafficGroup], note: str = "") -> Table:
    rows = [
        [
            printable(group.name, _NAME_LETTERS) + (f" ({group.members:,})" if group.members > 1 else ""),
            f"{group.requests:,}",
            percent(group.request_share),
            percent(group.token_share),
            number(group.mean_input_tokens),
            number(group.mean_output_tokens),
        ]
        for group in groups
    ]
    shown = 6 if any(group.token_share is not None for group in groups) else 3
    columns = ["", "Requests", "Share", "Token share", "Mean input", "Mean output"]
    return Table(title, columns[:shown], [row[:shown] for row in rows], note=note)


def mix(profile: ProfileResult) -> list[Table]:
    labelled = [_groups(f"By {printable(label)}", groups) for label, groups in profile.groups.items()]
    note = "The ranges are split at this trace's own 33rd and 66th percentiles."
    return [*labelled, _groups("By size, in tokens", profile.token_buckets, note)]


def burstiness(profile: ProfileResult) -> list[Table]:
    found = profile.burstiness
    poisson = f"the CV of the requests in each second; Poisson traffic gives {number(found.poisson_per_second_cv)}"
    rows = [
        ("Gap CV", number(profile.gap_cv), "the gaps' deviation over their mean; Poisson traffic gives 1"),
        ("Per-second fluctuation", number(found.per_second_cv), poisson),
    ]
    if twice := found.doublings:
        steps = f"in {twice.pairs:,} five-minute steps; the largest rise is {times(twice.largest_ratio)}"
        rows.append(("Times the rate doubled", f"{twice.count:,}", steps))
    if found.hurst is not None and found.hurst_windows_s:
        over = " to ".join(map(_lasting, found.hurst_windows_s))
        rows.append(
            (
                "Hurst exponent",
                f"{found.hurst:.2f}",
                f"over {over}; 0.5 is random, and higher means that bursts persist",
            )
        )
    indexes, lags = [number(s.index) for s in found.dispersion], [f"{x.correlation:.2f}" for x in found.autocorrelation]
    return [
        _facts("Burstiness", rows),
        Table(
            "Index of dispersion, by window",
            [_lasting(scale.window_s) for scale in found.dispersion],
            [indexes] if indexes else [],
            (),
            "The variance of a window's count over its mean. Poisson traffic gives 1 at every scale.",
        ),
        Table(
            "Autocorrelation, by lag", [_lasting(x.lag_s) for x in found.autocorrelation], [lags] if lags else [], ()
        ),
    ]


def _caused(profile: ProfileResult, title: str, columns: list[str], rows: list[list[str]], note: str) -> Table:
    """The last cell of each row holds its causes."""
    if profile.causes_by:
        columns = [*columns, f"Caused by {printable(profile.causes_by)}"]
    return Table(title, columns, [row[: len(columns)] for row in rows], (0, 5), note)


def seasons(profile: ProfileResult) -> list[Table]:
    if not (found := profile.seasons):
        return []
    written, zone = clock_of(profile).text, f" ({profile.time_zone})" if profile.time_zone else ""
    recurring = [
        [p.days, p.from_time, p.to_time, number(p.rate_rps), times(p.multiplier), _contributors(p.causes)]
        for p in found.peaks
    ]
    bursts = [
        [
            written(b.start_s),
            _lasting(b.length_s),
            *map(number, (b.rate_rps, b.forecast_rps, b.extra_requests)),
            _contributors(b.causes),
        ]
        for b in found.bursts
    ]
    note = f"The cycle used for the forecast: {found.cycle}."
    if found.burst_count > len(bursts):
        note += f" These are the largest {len(bursts)} of {found.burst_count:,}."
    tables = [
        _caused(
            profile, f"Predictable peaks{zone}", ["Days", "From", "To", "Requests/s", "Times the mean"], recurring, ""
        ),
        _caused(
            profile,
            "Bursts above the forecast",
            [_when(profile), "Length", "Requests/s", "Forecast", "Extra requests"],
            bursts,
            note,
        ),
    ]
    return [table if table.rows else Table(table.title, [""], [["None."]], note=table.note) for table in tables]


def events(profile: ProfileResult) -> list[Table]:
    named = [(printable(event.name, _NAME_LETTERS), event) for event in profile.events]
    rises = [
        [
            name,
            number(e.before_rps),
            number(e.peak_rps),
            times(e.multiplier),
            _lasting(e.ramp_s),
            number(e.ramp_rps_per_min),
            _lasting(e.window_s),
        ]
        for name, e in named
    ]
    reach = [
        [
            name,
            printable(region.name, _NAME_LETTERS),
            percent(region.share),
            times(region.multiplier),
            _lasting(region.delay_s),
        ]
        for name, event in named
        for region in event.regions
    ]
    columns = ["", "Requests/s before", "Peak", "Multiplier", "Ramp", "Rise per minute", "Window"]
    note = (
        "The ramp runs from 10% to 90% of the rise. A ramp about as short as the window may really have been shorter."
    )
    causes = [[name, _contributors(event.causes)] for name, event in named if event.causes]
    return [
        Table("Events", columns, rises, note=note),
        Table("Regional spread", ["", "Region", "Share of extra requests", "Multiplier", "Delay"], reach, (0, 1)),
        Table(f"Events by {printable(profile.causes_by or '')}", ["", "Share of the extra requests"], causes, (0, 1)),
        Table("Scenarios that replay the events", ["", ""], [[n, e.scenario] for n, e in named if e.scenario], (0, 1)),
    ]
