"""The commands that replay a workload at given loads."""

from pathlib import Path
from typing import Any

from replayer.analysis.results import RunResult, StressResult
from replayer.replay.options import RUN, STRESS
from replayer.replay.run import replay
from replayer.replay.stress import run_matrix
from replayer.report.files import save_result
from replayer.results.folder import choose_folder
from replayer.runners.listener import Listener
from replayer.runners.settings import scenario_and_target
from replayer.traces.sources import Sources


@RUN.declares
def run(
    workload: Sources, *, out: str | Path | None = None, listener: Listener | None = None, **options: Any
) -> RunResult:
    """What happens at this one load? Without `url`, the server is the simulated replica."""
    scenario, target = scenario_and_target(workload, RUN.given(options))
    folder, listener = choose_folder(out, "run", scenario.name), listener or Listener()
    result = replay(scenario, target, folder, listener)
    save_result(result, folder, listener)
    return result


@STRESS.declares
def stress(
    workload: Sources, *, out: str | Path | None = None, listener: Listener | None = None, **options: Any
) -> StressResult:
    """Does it hold at low, normal, peak, spike, long-tail and mixed load?"""
    scenario, target = scenario_and_target(workload, STRESS.given(options))
    folder, listener = choose_folder(out, "stress", scenario.name), listener or Listener()
    result = run_matrix(scenario, target, folder, listener)
    save_result(result, folder, listener)
    return result
