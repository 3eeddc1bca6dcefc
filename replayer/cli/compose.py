import json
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
    from replayer.core.store import FORMAT
    from replayer.experiments.replay import describe_plan

    plan, display = replayer.compose(workload, out=out, **decoded(options)), Display()
    for note in (*plan.notes, f"Plan: {describe_plan(plan)}.", f"Saved in {out}."):
        display.note(note)
    if as_json:
        figures = {"requests": len(plan.rows), "duration_s": plan.duration_s, "rate_rps": plan.rate_rps}
        print(json.dumps({"format": FORMAT, "kind": "compose", **figures, "adjusted": dict(plan.adjusted)}, indent=2))
