"""A profile, in the terminal."""

from replayer.core.text import printable
from replayer.core.units import format_number
from replayer.report.document import Table
from replayer.report.terminal import print_tables, standard_output
from replayer.traffic.profile import tables
from replayer.traffic.profile.result import ProfileResult


def next_step(profile: ProfileResult) -> str:
    if not profile.next_command:
        return "Next: give these lengths a rate, with `lengths_from` in a scenario file."
    return f"Next, with --url for your own server: {profile.next_command}"


def _week(profile: ProfileResult) -> Table:
    """A digit an hour, which needs neither colour nor Unicode."""
    week, clock = profile.hour_of_week_rps or [], tables.clock_of(profile)
    top = max((rate for day in week for rate in day if rate), default=1)

    def digit(rate_rps: float | None) -> str:
        return "-" if rate_rps is None else str(round(9 * rate_rps / top))

    rows = [
        [name, *(" ".join(map(digit, day[hour : hour + 3])) for hour in range(0, 24, 3))]
        for name, day in zip(clock.days, week, strict=False)
        if any(rate is not None for rate in day)
    ]
    hours = [f"{hour:02d}:00" for hour in range(0, 24, 3)]
    title = f"Hour of the week ({profile.time_zone or 'from the start'})"
    return Table(
        title, ["", *hours], rows, note=f"A digit an hour, from 0 for idle to 9 for {format_number(top)} requests/s."
    )


def print_profile(profile: ProfileResult) -> None:
    console = standard_output()

    def say(text: str, style: str = "") -> None:
        safe = printable(text).encode(console.encoding, "replace").decode(console.encoding)
        console.print(safe, style=style, markup=False, emoji=False, soft_wrap=True)

    say(profile.source)
    shown = [tables.rates(profile), tables.peaks(profile), tables.busiest(profile), _week(profile)]
    shown += [tables.lengths(profile), tables.prompts(profile), *tables.mix(profile), *tables.burstiness(profile)]
    print_tables([*shown, *tables.seasons(profile), *tables.events(profile)], console)
    for title, lines in ("Left out", tables.left_out(profile)), ("Notes", profile.notes):
        if lines:
            console.print()
            say(title, "bold")
        for line in lines:
            say(f"- {line}")
    console.print()
    say(profile.answer, "bold")
