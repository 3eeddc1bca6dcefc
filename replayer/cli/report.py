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
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: the result's own folder.")] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Rebuild every report from the saved rows.

    Example: replayer report results/nightly --slo ttft:p95=300ms
    """
    from replayer.cli.display import Display

    display = Display()
    display.finish(
        replayer.report(result, label=label, out=out, listener=display, **options), as_json=as_json, rebuilt=True
    )
