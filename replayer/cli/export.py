from pathlib import Path
from typing import Annotated

import typer

import replayer
from replayer.cli.options import Saved


def export(
    result: Saved,
    kind: Annotated[
        str | None, typer.Option("--format", metavar="csv|prometheus|hdr", help="Default: by the suffix of --out.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Such as a .csv, .prom or .hlog file. Default: stdout.")
    ] = None,
) -> None:
    """Write a result as CSV, Prometheus text or an HdrHistogram log.

    Example: replayer export results/nightly --out requests.csv
    """
    replayer.export(result, format=kind, out=out)
