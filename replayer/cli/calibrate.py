from pathlib import Path
from typing import Annotated, Any

import typer

import replayer
from replayer.cli.options import SIMULATOR, AsJson, Saved, decoded, with_flags


@with_flags(SIMULATOR)
def calibrate(
    result: Saved,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: a new replica file in the result.")] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Which simulated replica behaves like this measured server?

    --simulator states what you know, such as max_num_seqs=256, so that it need not be guessed.

    Example: replayer calibrate results/h100 --out h100.yaml
    """
    from replayer.cli.display import Display
    from replayer.report.reasons import calibration_table
    from replayer.report.terminal import print_answer
    from replayer.results.folder import find_result, free_name

    out = out or free_name(find_result(result)[0], "replica", ".yaml")
    display = Display()
    display.note("Fitting the simulator, which can take a minute or two.")
    calibration = replayer.calibrate(result, out=out, **decoded(options))
    display.conclude(
        calibration,
        lambda: print_answer([calibration_table(calibration)], [], calibration.answer),
        as_json=as_json,
        remarks=[calibration.answer],
    )
    if not calibration.trusted:
        display.note(f"Saved in {out}.")
        raise typer.Exit(3)
    display.note(f"Saved in {out}. Next: replayer capacity WORKLOAD --virtual --simulator {out}")
