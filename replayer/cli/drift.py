from pathlib import Path
from typing import Annotated, Any

import typer

import replayer
from replayer.cli.history import HISTORY
from replayer.cli.options import READING, AsJson, flag, with_flags

_TEST = (
    flag(
        "value",
        str,
        "NAME",
        "A column. For traffic: rate (default), tokens, input-length, output-length, long-share or tenant-share.",
    ),
    flag("tenant", str, "NAME", "The tenant whose share to follow."),
    flag("long_prompt", int, "N", "Prompts over this are long. Default: the trace's p90."),
    flag("confidence", str, "SHARE", "How sure a shift must be. Default: 90%."),
    flag("method", str, "NAME", "taylor or dependent; with --watch, online or window. Default: what suits the data."),
    flag("ranks", bool, None, "Test the ranks, so that outliers count for little."),
    flag("seed", int, "N", "Seeds the bootstrap."),
)
_SINCE = (
    flag("since", str, "DATE", "Compare before and after this date, on one page."),
    flag("time_zone", str, "ZONE", "Of a date with no offset, such as Europe/Berlin. Default: UTC."),
    flag("peak_window", str, "DURATION", "What a peak is measured over. Default: 5m."),
    flag("capacity", Path, "RESULT", "A capacity result, for the decision to resize or hold."),
    flag("capacity_rps", float, "R", "Or one replica's capacity, of which 20% headroom is kept."),
    flag("replicas", int, "N", "How many serve the traffic now. Default: 1."),
)
_WATCH = (
    flag("watch", Path, "FILE", "Keep state here, and test only new points. Exits with 1 on an alarm."),
    flag("false_alarm_every", str, "DURATION|N", "When a watch begins: the time or points between them. Default: 30d."),
    flag("shift", str, "SHARE", "When a watch begins: the shift to be quickest at. Default: 10%."),
)


@with_flags(_TEST, _SINCE, _WATCH, READING, HISTORY)
def drift(
    file: Annotated[list[str] | None, typer.Argument(help="A trace, or a table that holds a series.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write a report here.")] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Has it shifted, when, and how surely?

    Example: replayer drift trace.csv --since 2026-03-01 --tenant acme --capacity results/h100 --replicas 4
    """
    from replayer.cli.display import Display
    from replayer.report.terminal import print_answer
    from replayer.traffic.drift_page import drift_tables, method

    display = Display()
    result = replayer.drift(file, out=out, listener=display, **options)

    def show() -> None:
        print_answer(drift_tables(result), [method(result)], result.answer)

    display.conclude(result, show, as_json=as_json, remarks=[result.answer])
    raise typer.Exit(1 if result.watch and result.watch.alarms else 0)
