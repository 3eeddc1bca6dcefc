from typing import Annotated, Any

import typer

import replayer
from replayer.cli.capacity import SEARCH
from replayer.cli.options import LOAD, SLO, TARGET, AsJson, Out, decoded, flag, with_flags, without
from replayer.core.settings import NOT_FOR_A_GATE

_GATE = (
    flag("tolerance", list[str], "CHECK=SHARE", "Such as capacity=5%, ttft=10% or latency=20%. Repeatable."),
    flag("require", list[str], "CHECK", "Do not skip it where neither side measured it. Repeatable."),
    flag("skip", list[str], "CHECK", "Leave it out. Repeatable."),
    flag("noise", str, "SHARE", "How much a server's speed varies from run to run, at least. Default: 1%."),
    flag("workload", str, "WORKLOAD", "Play this at two URLs in turn. With --rate, only at that load."),
    flag("candidate_model", str, "NAME", "With --workload: the candidate's, if it is not --model."),
)
_CODES = {"pass": 0, "fail": 1, "inconclusive": 3}


@with_flags(_GATE, SLO, without((*LOAD, *TARGET, *SEARCH), NOT_FOR_A_GATE))
def gate(
    baseline: Annotated[str, typer.Argument(help="A saved result; with --workload, a URL.")],
    candidate: Annotated[str, typer.Argument(help="Likewise.")],
    out: Out = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """May this release go out?

    Exits with 0 if it passes, 1 if it fails and 3 if the gate cannot tell.

    Example: replayer gate http://old:8000 http://new:8000 --workload trace.csv
    """
    from replayer.cli.display import Display
    from replayer.gate.page import gate_tables
    from replayer.report.terminal import print_answer

    display = Display()
    result = replayer.gate(baseline, candidate, out=out, listener=display, **decoded(options))

    def show() -> None:
        print_answer(
            gate_tables(result), result.warnings, result.answer, simulated=result.simulated, outcome=result.verdict
        )

    display.conclude(result, show, as_json=as_json, remarks=[*result.warnings, result.answer])
    raise typer.Exit(_CODES[result.verdict])
