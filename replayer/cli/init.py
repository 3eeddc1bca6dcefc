import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

import replayer
from replayer.core.errors import InputError
from replayer.core.text import printable


def init(
    file: Annotated[Path | None, typer.Argument(help="The scenario to write. Default: scenario.yaml.")] = None,
    workload: Annotated[
        str | None,
        typer.Option("--workload", metavar="WORKLOAD", help="A built-in scenario to copy, or a trace to replay."),
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Another way to give FILE.")] = None,
) -> None:
    """Write a commented scenario to start from.

    Example: replayer init traffic.yaml --workload trace.csv
    """
    if file and out and file != out:
        raise InputError(f"{file} and --out {out} both name the file to write. To start from {file}, use --workload.")
    named = file or out
    path = replayer.init(named, workload=workload) if named else replayer.init(workload=workload)
    print(printable(f"Saved in {path}. Next: replayer run {shlex.quote(str(path))}"), file=sys.stderr)
