import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import replayer
from replayer.cli.options import READING, AsJson, Traces, with_flags


@with_flags(READING)
def fit(
    trace: Traces,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The scenario to write. Default: TRACE.yaml.")
    ] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Which generated clients behave like this trace?

    Example: replayer fit trace.csv --out traffic.yaml
    """
    from replayer.cli.display import Display
    from replayer.core.store import FORMAT
    from replayer.reports.tables import Table
    from replayer.reports.terminal import print_tables
    from replayer.traces.sources import stem
    from replayer.workload.fit import POOR_FIT

    out = out or Path(f"{stem(trace[0])}.yaml")
    display = Display()
    clients = replayer.fit(trace, out=out, listener=display, **options)
    chosen = [(client, key, choice) for client in clients for key, choice in client.choices.items()]
    if as_json:
        print(json.dumps({"format": FORMAT, "kind": "fit", "clients": list(map(asdict, clients))}, indent=2))
    else:
        rows = [
            [c.keys["name"], f"{c.requests:,}", key, x.chosen, f"{x.distances[x.chosen]:.3f}"] for c, key, x in chosen
        ]
        note = "Distance is the largest gap between the fitted CDF and the trace's: 0 is a perfect fit."
        print_tables([Table("Fit", ["Client", "Requests", "Of", "Distribution", "Distance"], rows, (0, 2, 3), note)])
    if any(choice.distances[choice.chosen] > POOR_FIT for _, _, choice in chosen):
        display.note(f"A distance over {POOR_FIT} is a poor fit. Replay the trace, or draw on it with lengths_from.")
    display.note(f"Saved in {out}. Next: replayer capacity {out}")
