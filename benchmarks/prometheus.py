"""python -m benchmarks.prometheus TRACES: capacity on a scenario from Prometheus, beside that on the traffic itself.

Simulated replicas serve the traffic, a real Prometheus is backfilled with the metrics that they would have exported,
and the scenario is read from it. TRACES is a folder with `azure-2023/`. It needs `prometheus` and `promtool`.
"""

import json
import sys
import tempfile
from dataclasses import replace
from multiprocessing import Pool
from pathlib import Path
from typing import Any

import yaml

import replayer
from benchmarks.publish import publish, table
from replayer.core.units import format_number as number
from replayer.traffic.inputs import query_history
from replayer.traffic.options import PrometheusOptions
from replayer.traffic.profile.synthesis import synthesised_scenario
from tests.support.prometheus import backfilled, exported, generated, planned

_SCRAPES_S = 15, 60


def capacity_rps(scenario: dict[str, Any]) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "scenario.yaml")).write_text(json.dumps(scenario))
        found = replayer.capacity(path, virtual=True, slo="ttft:p99=800ms", effort="quick", out=Path(scratch, "out"))
        return found.capacity_rps or 0


def _rows(name: str, scenario: dict[str, Any]) -> list[list[str]]:
    true_rps, found = capacity_rps(scenario), []
    with tempfile.TemporaryDirectory() as scratch:
        rows = planned(scenario, Path(scratch))
        series = (each for scrape_s in _SCRAPES_S for each in exported(rows, str(scrape_s), scrape_s))
        with backfilled(Path(scratch), series) as address:
            histories = [
                query_history(PrometheusOptions(prometheus=address, selector=f"job={scrape_s}"))
                for scrape_s in _SCRAPES_S
            ]
    for scrape_s, history in zip(_SCRAPES_S, histories, strict=True):
        ours, plain = (yaml.safe_load(synthesised_scenario(each)) for each in (history, replace(history, scrapes=None)))
        (client,) = plain["clients"]
        plain["clients"] = [{key: client[key] for key in client.keys() - {"arrivals", "cv", "burst_limit"}}]
        ratios = [f"{capacity_rps(each) / true_rps:.2f}" for each in (ours, plain)]
        found.append([name, f"{scrape_s} s", number(true_rps), f"{ours['clients'][0].get('cv', 1):g}", *ratios])
        print(found[-1], flush=True)
    return found


if __name__ == "__main__":
    azure = Path(sys.argv[1]).resolve() / "azure-2023"
    conversation, code = (
        {"clients": [{"name": "traffic", "trace": str(azure / f"AzureLLMInferenceTrace_{name}.csv")}]}
        for name in ("conv", "code")
    )
    cases = [
        ("Azure conversation", conversation),
        ("Azure code", code),
        ("Poisson", generated()),
    ]
    head = ["Traffic", "Scrapes", "Its capacity", "CV chosen", "The scenario's, over that", "With Poisson arrivals"]
    with Pool(len(cases)) as pool:
        publish("prometheus", table(head, [row for rows in pool.starmap(_rows, cases) for row in rows]))
