from pathlib import Path
from typing import Annotated, Any

import typer

import replayer
from replayer.cli.options import SLO, AsJson, Out, with_flags


@with_flags(SLO)
def import_result(
    file: Annotated[Path, typer.Argument(help="The tool's JSON or JSON Lines, or a folder of its results.")],
    label: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Such as hardware=H100 or price=2.5. Repeatable.")
    ] = None,
    benchmark: Annotated[int | None, typer.Option(metavar="N", help="Which one, from 1, if it has several.")] = None,
    from_sent: Annotated[
        bool, typer.Option("--from-sent", help="Count latencies from sent, as the tool does, not from due.")
    ] = False,
    out: Out = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Read a result of vllm bench, SGLang, GuideLLM or AIPerf.

    Example: replayer import benchmarks.json --out results/baseline
    """
    from replayer.cli.display import Display
    from replayer.interop.summaries_page import summary_tables
    from replayer.report.terminal import print_answer

    display = Display()
    result = replayer.import_result(
        file, out=out, label=label, benchmark=benchmark, from_sent=from_sent, listener=display, **options
    )
    if result.kind == "run":
        raise typer.Exit(display.show(result, as_json=as_json, is_new=False))
    tables, answer, verdict = summary_tables(result), result.answer, result.verdict
    display.conclude(result, lambda: print_answer(tables, [], answer), as_json=as_json, remarks=[answer])
    raise typer.Exit({"fail": 1, "inconclusive": 3}.get(verdict or "", 0))
