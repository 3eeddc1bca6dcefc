"""Where the time goes when a million requests are played in virtual time."""

import json
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from benchmarks.publish import table
from replayer.analysis.summary import analyse
from replayer.replay.options import RUN
from replayer.results.store import save_run
from replayer.runners.settings import scenario_and_target
from replayer.runners.virtual import play_virtual
from replayer.simulator.hardware import configure
from replayer.workload.clients import read_files
from replayer.workload.compose import compose


def virtual_time() -> str:
    lengths = {
        side: {"distribution": "lognormal", "median": median, "sigma": 0.6, "max": 10 * median}
        for side, median in (("input_tokens", 800), ("output_tokens", 150))
    }
    with tempfile.TemporaryDirectory() as scratch:
        workload = {"duration": "100000s", "clients": [{"name": "a", "rate": 10, **lengths}]}
        (path := Path(scratch, "scenario.yaml")).write_text(json.dumps(workload))
        scenario, target = scenario_and_target(path, RUN.given({}))
        times = [time.perf_counter()]
        plan = compose(scenario, read_files(scenario))
        times.append(time.perf_counter())
        run = play_virtual(plan, configure(scenario.simulator), target.timeout_s)
        times.append(time.perf_counter())
        run = save_run(Path(scratch, "out"), run)
        times.append(time.perf_counter())
        analyse(run, [])
        times.append(time.perf_counter())
    spans = *pairwise(times), (times[0], times[-1])
    head = ["Plan", "Engine and clients", "Save the rows and token gaps", "Summarise", "In all"]
    return table(head, [[f"{end - start:.1f} s" for start, end in spans]])
