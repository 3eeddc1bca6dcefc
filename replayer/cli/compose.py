from pathlib import Path
from typing import Annotated, Any

import typer

import replayer
from replayer.cli.options import LOAD, AsJson, Workload, decoded, with_flags


@with_flags(LOAD)
def compose(
    workload: Workload,
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .jsonl, .csv or .parquet file to write.")],
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """What exactly would be sent? Sends nothing.

    Example: replayer compose trace.csv --window busiest:10m --amplify 3 --out plan.jsonl
    """
    from replayer.cli.display import Display

    result, display = replayer.compose(workload, out=out, **decoded(options)), Display()
    display.conclude(result, lambda: None, as_json=as_json)
    for note in (*result.notes, result.answer, f"Saved in {out}."):
        display.note(note)
