"""The commands that play load."""

from pathlib import Path
from typing import Unpack

from replayer.analysis.results import CapacityResult, RunResult, StressResult
from replayer.capacity.command import find_capacity
from replayer.core.errors import InputError
from replayer.replay.run import replay
from replayer.replay.stress import run_matrix
from replayer.report.files import reports_of, save
from replayer.results.folder import choose_folder
from replayer.runners.listener import Listener
from replayer.runners.settings import (
    CapacityOptions,
    RunOptions,
    StressOptions,
    settings,
)
from replayer.traffic.reading import Sources


def run(
    workload: Sources,
    *,
    out: str | Path | None = None,
    listener: Listener | None = None,
    **options: Unpack[RunOptions],
) -> RunResult:
    """What happens at this one load? Without `url`, the server is the simulated replica."""
    scenario, target = settings(workload, options, RunOptions)
    folder, listener = choose_folder(out, "run", scenario.name), listener or Listener()
    result = replay(scenario, target, folder, listener)
    save(reports_of(result), folder, listener)
    return result


def capacity(
    workload: Sources,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    listener: Listener | None = None,
    **options: Unpack[CapacityOptions],
) -> CapacityResult:
    """How much of this traffic can the server take, and where does p99 bend?"""
    scenario, target = settings(workload, options, CapacityOptions)
    if resume and out is None:
        raise InputError("--resume needs --out, the folder of the search to go on with.")
    folder, listener = (
        Path(out) if resume and out else choose_folder(out, "capacity", scenario.name),
        listener or Listener(),
    )
    result = find_capacity(scenario, target, folder, listener, resume=resume)
    save(reports_of(result), folder, listener)
    return result


def stress(
    workload: Sources,
    *,
    out: str | Path | None = None,
    listener: Listener | None = None,
    **options: Unpack[StressOptions],
) -> StressResult:
    """Does it hold at low, normal, peak, spike, long-tail and mixed load?"""
    scenario, target = settings(workload, options, StressOptions)
    folder, listener = choose_folder(out, "stress", scenario.name), listener or Listener()
    result = run_matrix(scenario, target, folder, listener)
    save(reports_of(result), folder, listener)
    return result
