"""python -m benchmarks.fleet [MINUTES]: the time and memory to replay 500 requests/s on 64 simulated replicas.

Only the full hour goes into the docs.
"""

import json
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.publish import publish, table
from replayer.analysis.summary import analyse
from replayer.core.settings import Replica
from replayer.core.slo import parse_slos
from replayer.core.tables import Plan
from replayer.fleet.verify.replays import replay
from replayer.runners.fleet.layout import Fleet
from replayer.runners.fleet.simulate import simulate
from replayer.simulator.hardware import configure
from replayer.workload.clients import read_files
from replayer.workload.compose import compose
from replayer.workload.load import load_scenario


def demand(minutes: float) -> Plan:
    lengths = {
        side: {"distribution": "lognormal", "median": median, "sigma": 0.7, "max": 20 * median}
        for side, median in (("input_tokens", 800), ("output_tokens", 160))
    }
    with tempfile.TemporaryDirectory() as scratch:
        scenario = Path(scratch, "scenario.yaml")
        scenario.write_text(
            json.dumps({"duration": f"{minutes}m", "clients": [{"name": "chat", "rate": 500, **lengths}]})
        )
        loaded = load_scenario(scenario)
        return compose(loaded, read_files(loaded))


if __name__ == "__main__":
    minutes = float(sys.argv[1]) if sys.argv[1:] else 60
    plan, config, fleet = demand(minutes), configure(Replica()), Fleet((64,))
    slos = parse_slos(["ttft:p99=800ms", "tpot:p99=50ms"])
    works: list[tuple[str, Callable[[], str]]] = [
        ("One replay of `--verify`, judged", lambda: replay(plan, config, fleet, slos, (0, 60)).verdict),
        ("With every token gap analysed", lambda: analyse(simulate(plan, config, fleet).run, slos).summary.verdict),
    ]
    rows = []
    for name, work in works:
        started_s = time.process_time()
        verdict = work()
        spent_s, peak_mib = time.process_time() - started_s, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        each_us = spent_s / len(plan.rows) * 1e6
        rows.append(
            [name, f"{len(plan.rows):,}", verdict, f"{spent_s:.0f} s", f"{each_us:.0f} µs", f"{peak_mib:,.0f} MiB"]
        )
    text = table(["", "Requests", "Verdict", "CPU time", "A request", "Peak memory"], rows)
    if minutes == 60:
        publish("fleet", text)
    else:
        print(text)
