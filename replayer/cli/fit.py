import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

import replayer
from replayer.cli.options import READING, WINDOW, AsJson, Traces, with_flags


@with_flags((WINDOW,), READING)
def fit(
    trace: Traces,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The scenario to write. Default: TRACE.yaml.")
    ] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Which generated clients behave like this trace?

    Example: replayer fit trace.csv --out traffic.yaml
    """
    from replayer.cli.display import Display
    from replayer.report.document import Table
    from replayer.report.terminal import print_answer
    from replayer.traces.sources import stem

    out, display = out or Path(f"{stem(trace[0])}.yaml"), Display()
    result = replayer.fit(trace, out=out, **options)
    rows = [
        [client.keys["name"], f"{client.requests:,}", key, choice.chosen, f"{choice.distances[choice.chosen]:.3f}"]
        for client in result.clients
        for key, choice in client.choices.items()
    ]
    note = "Distance is the largest gap between the fitted CDF and the trace's: 0 is a perfect fit."
    table = Table("Fit", ["Client", "Requests", "Of", "Distribution", "Distance"], rows, (0, 2, 3), note)
    display.conclude(
        result,
        lambda: print_answer([table], result.notes, result.answer),
        as_json=as_json,
        remarks=[*result.notes, result.answer],
    )
    display.note(f"Saved in {out}. Next: replayer capacity {shlex.quote(str(out))}")
