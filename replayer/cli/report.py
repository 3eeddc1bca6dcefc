from pathlib import Path
from typing import Annotated, Any

import typer

import replayer
from replayer.cli.options import SLO, AsJson, Saved, with_flags


@with_flags(SLO)
def report(
    result: Saved,
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Label the result, such as price=2.5; KEY= removes one. Repeatable."),
    ] = None,
    definitions: Annotated[
        str | None, typer.Option(metavar="vllm|guidellm|aiperf", help="Restate it in that tool's terms.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: the result's own folder.")] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Rebuild every report from the saved rows.

    Example: replayer report results/nightly --slo ttft:p95=300ms
    """
    from replayer.cli.display import Display
    from replayer.replay.restated_page import restated_tables
    from replayer.report.terminal import print_answer

    display = Display()
    if definitions is None:
        rebuilt = replayer.report(result, label=label, out=out, listener=display, **options)
        display.finish(rebuilt, as_json=as_json, rebuilt=True)
    restated = replayer.report(result, definitions=definitions, label=label, out=out, listener=display, **options)
    remarks = [
        *restated.notes,
        *(f"Not exact: {text}" for text in restated.inexact),
        *(f"Warning: {text}" for text in restated.warnings),
    ]
    display.conclude(
        restated,
        lambda: print_answer(restated_tables(restated), remarks, restated.answer, simulated=restated.simulated),
        as_json=as_json,
        remarks=[restated.answer],
    )
