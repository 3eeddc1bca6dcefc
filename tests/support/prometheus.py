"""A real Prometheus, backfilled with the metrics that simulated vLLM replicas would have exported."""

import json
import math
import socket
import subprocess
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import replayer
from replayer.core.settings import Replica
from replayer.core.tables import Floats
from replayer.core.units import DAY_S
from replayer.simulator.engine import Engine, Request
from replayer.simulator.hardware import configure

Series = tuple[str, dict[str, str], Any, Any]  # a name, labels, Unix seconds and values
_START_S = (int(time.time()) // DAY_S - 2) * DAY_S
_EDGES = [*(float(digit * 10**power) for power in range(5) for digit in (1, 2, 5)), math.inf]  # vLLM's
_LENGTHS = {
    "input_tokens": {"distribution": "lognormal", "median": 900, "sigma": 0.7, "max": 10_000},
    "output_tokens": {"distribution": "lognormal", "median": 150, "sigma": 0.6, "max": 1000},
}


@contextmanager
def backfilled(folder: Path, series: Iterable[Series]) -> Iterator[str]:
    """The address of a Prometheus that holds these series."""
    with (folder / "history.txt").open("w") as file:
        for name, labels, times_s, values in series:
            head = name + "{" + ",".join(f"{key}={json.dumps(value)}" for key, value in labels.items()) + "}"
            file.writelines(f"{head} {value:.6f} {t}\n" for t, value in zip(times_s, values, strict=True))
        file.write("# EOF\n")
    backfill = "promtool tsdb create-blocks-from openmetrics --max-block-duration=200h history.txt data"
    subprocess.run(backfill.split(), cwd=folder, check=True, capture_output=True)
    (folder / "prometheus.yml").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    words = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address", address]
    with (folder / "log").open("w") as log, subprocess.Popen(words, cwd=folder, stderr=log) as child:
        try:
            deadline = time.monotonic() + 60
            while "ready to receive" not in (folder / "log").read_text():
                assert child.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
                time.sleep(0.1)
            yield f"http://{address}"
        finally:
            child.kill()


def exported(rows: pd.DataFrame, job: str, scrape_s: int, replicas: int = 1) -> Iterator[Series]:
    """The metrics of vLLM replicas that take a plan's rows in turn, and are scraped at different moments."""
    config = configure(Replica())
    for index in range(replicas):
        own, engine = rows.iloc[index::replicas], Engine(config)
        due_s, inputs, outputs = (own[name].to_numpy() for name in ("due_s", *_LENGTHS))
        requests = list(map(Request, (due_s + config.front_end_s).tolist(), inputs.tolist(), outputs.tolist()))
        for request in requests:
            engine.add(request)
        while engine.next_step_s < math.inf:
            engine.step(math.inf)
        arrived_s, admitted_s, first_s, end_s = np.array(
            [(each.arrival_s, each.scheduled_s, each.first_token_s, each.end_s) for each in requests]
        ).T
        at_s = np.arange(round((7 + 0.618 * index * scrape_s) % scrape_s), rows["due_s"].max(), scrape_s).astype(int)

        def upto(moments_s: Floats, weights: Any = None, at_s: Any = at_s) -> Any:
            return np.bincount(np.searchsorted(at_s, moments_s), weights, len(at_s) + 1)[:-1].cumsum()

        labels = {"job": job, "instance": str(index)}
        for name, values in {
            "request_success_total": upto(end_s),
            "prompt_tokens_total": upto(first_s, inputs),
            "generation_tokens_total": upto(end_s, outputs),
            "e2e_request_latency_seconds_sum": upto(end_s, end_s - due_s),
            "num_requests_waiting": upto(arrived_s) - upto(admitted_s),
            "num_requests_running": upto(admitted_s) - upto(end_s),
        }.items():
            yield f"vllm:{name}", labels, _START_S + at_s, values
        for name, tokens in ("prompt", inputs), ("generation", outputs):
            for edge in _EDGES:
                bucket = labels | {"le": str(edge).replace("inf", "+Inf")}
                yield f"vllm:request_{name}_tokens_bucket", bucket, _START_S + at_s, upto(end_s, tokens <= edge)


def planned(scenario: dict[str, Any], folder: Path) -> pd.DataFrame:
    (folder / "scenario.yaml").write_text(json.dumps(scenario))
    return replayer.compose(folder / "scenario.yaml").rows


def generated(**client: Any) -> dict[str, Any]:
    return {"duration": "1h", "clients": [{"name": "traffic", "rate": 5, **_LENGTHS, **client}]}
