from typing import Annotated, Any

import typer

import replayer
from replayer.cli.capacity import SEARCH
from replayer.cli.options import LOAD, SLO, TARGET, AsJson, Out, decoded, flag, with_flags

_VARY = (flag("vary", list[str], "KEY=A,B", "Search once for each value, such as hit_rate=60%,30% or gpu=a100,h100."),)


@with_flags(SLO, _VARY, LOAD, TARGET, SEARCH)
def compare(
    results: Annotated[list[str], typer.Argument(help="Saved results; or one workload, with candidates or --vary.")],
    out: Out = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Which accelerator or configuration gives the most per dollar?

    Example: replayer compare results/h100 results/l40s

    Or, with no hardware: replayer compare bake-off
    """
    from replayer.cli.display import Display
    from replayer.compare.page import compare_tables
    from replayer.report.terminal import print_answer

    display = Display()
    result = replayer.compare(*results, out=out, listener=display, **decoded(options))

    def show() -> None:
        remarks = [*(f"Assumed: {text}" for text in result.notes), *result.warnings]
        print_answer(compare_tables(result), remarks, result.answer, simulated=result.simulated)

    display.conclude(result, show, as_json=as_json, remarks=[*result.warnings, result.answer])
    raise typer.Exit(0 if result.winner or result.too_close_to_call else 1 if result.all_failed else 3)
