"""python -m benchmarks.naive TRACES: how far Poisson load with the same means overstates capacity. Simulated.

TRACES is a folder with `azure-2023/` and `servegen/m-small/`, as their publishers give them.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import replayer
from benchmarks.publish import publish, table
from replayer.core.units import format_number as number


def capacity_rps(client: dict[str, Any], **keys: Any) -> tuple[float, replayer.ComposeResult]:
    with tempfile.TemporaryDirectory() as scratch:
        scenario = Path(scratch, "scenario.yaml")
        scenario.write_text(json.dumps({"clients": [{"name": "traffic", **client}], **keys}))
        result = replayer.capacity(scenario, virtual=True, slo="ttft:p99=800ms", out=Path(scratch, "out"))
        return result.capacity_rps or 0, replayer.compose(scenario)


def row(name: str, client: dict[str, Any]) -> list[str]:
    real_rps, plan = capacity_rps(client, search={"whole": True})
    means = {side: round(plan.rows[side].mean()) for side in ("input_tokens", "output_tokens")}
    naive_rps = capacity_rps({"rate": 5, **means}, duration="10m")[0]
    return [name, number(real_rps), number(naive_rps), f"{naive_rps / real_rps:.2f}"]


if __name__ == "__main__":
    traces = Path(sys.argv[1]).resolve()
    rows = [
        row("Azure code", {"trace": str(traces / "azure-2023/AzureLLMInferenceTrace_code.csv")}),
        row(
            "ServeGen m-small, 43 clients, the busiest hour at 0.1%",
            {"servegen": str(traces / "servegen/m-small"), "window": "busiest:1h", "amplify": 0.001},
        ),
    ]
    publish("naive", table(["Traffic", "Capacity", "As Poisson with its mean lengths", "Ratio"], rows))
