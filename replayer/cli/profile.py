from pathlib import Path
from typing import Annotated, Any

import typer

import replayer
from replayer.cli.history import HISTORY
from replayer.cli.options import READING, AsJson, Out, flag, with_flags

_PROFILE = (
    flag("window", str, "WINDOW", "busiest:10m sets the busiest window's length (60s); 5m..15m profiles that part."),
    flag("time_zone", str, "ZONE", "For hours, days and events, such as Europe/Berlin. Default: UTC."),
    flag("events", Path, "FILE", "Past events to measure and write scenarios for: CSV with name, start and end."),
)


@with_flags(_PROFILE, READING, HISTORY)
def profile(
    trace: Annotated[list[str] | None, typer.Argument(help="Trace files, unless --prometheus is given.")] = None,
    out: Out = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """What does my traffic look like?

    Example: replayer profile trace.csv --time-zone America/New_York
    """
    from replayer.cli.display import Display
    from replayer.traffic.profile.terminal import next_step, print_profile

    display = Display()
    result = replayer.profile(trace, out=out, listener=display, **options)
    display.conclude(result, lambda: print_profile(result), as_json=as_json, remarks=[*result.notes, result.answer])
    display.note(next_step(result))
