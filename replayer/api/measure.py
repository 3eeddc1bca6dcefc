"""The commands that make and play load."""

from pathlib import Path
from typing import Any, Unpack

from replayer.analysis.calibration import Calibration
from replayer.analysis.results import CapacityResult, Result, RunResult, StressResult
from replayer.api.options import (
    CapacityOptions,
    LoadOptions,
    RunOptions,
    Simulator,
    StressOptions,
    replica_keys,
    settings,
)
from replayer.api.reading import ReadOptions, Sources, load_trace
from replayer.core.errors import InputError
from replayer.core.settings import Replica
from replayer.core.store import refuse_to_overwrite
from replayer.core.tables import Plan
from replayer.experiments import calibrate as calibrator
from replayer.experiments.bench import Listener
from replayer.experiments.capacity import find_capacity
from replayer.experiments.folder import choose_folder, find_result
from replayer.experiments.replay import replay
from replayer.experiments.stress import run_matrix
from replayer.reports.files import write_reports
from replayer.traces import write_footprints
from replayer.workload import compose as composer
from replayer.workload.clients import read_files
from replayer.workload.fit import FittedClient, fit_clients, scenario_text
from replayer.workload.validate import convert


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
    _write(result, folder, listener)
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
    _write(result, folder, listener)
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
    _write(result, folder, listener)
    return result


def calibrate(result: str | Path, *, out: str | Path | None = None, simulator: Simulator = None) -> Calibration:
    """Fit the simulator to a measured result. With `out`, its settings are also written there."""
    if out is not None:
        refuse_to_overwrite(Path(out))
    calibration = calibrator.calibrate(*find_result(result), replica_keys(simulator))
    if out is not None:
        Path(out).write_text(calibrator.replica_text(calibration), "utf-8")
    return calibration


def compose(workload: Sources, *, out: str | Path | None = None, **options: Unpack[LoadOptions]) -> Plan:
    """What exactly would be sent? With `out`, the plan is also written there as a trace."""
    scenario, target = settings(workload, options, LoadOptions)
    if out is not None:
        refuse_to_overwrite(Path(out))
    plan = composer.compose(scenario, read_files(scenario), target.context_tokens)
    if out is not None:
        write_footprints(plan.rows, Path(out))
    return plan


def fit(
    trace: Sources, *, out: str | Path, listener: Listener | None = None, **options: Unpack[ReadOptions]
) -> list[FittedClient]:
    """Write a scenario of generated clients: one for each large tenant of the trace, and one for the rest."""
    refuse_to_overwrite(Path(out))
    recorded = load_trace(trace, **options)
    for note in recorded.notes:
        (listener or Listener()).note(note)
    clients = fit_clients(recorded)
    Path(out).write_text(scenario_text(Path(out).stem, clients, recorded.duration_s), "utf-8")
    return clients


def serve(
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    simulator: Simulator = None,
    listener: Listener | None = None,
    **replica: Any,
) -> None:
    """Serve the simulated replica until interrupted. `replica` takes the keys of a scenario's `simulator`."""
    from replayer.simulator import server

    server.serve(
        convert(replica_keys(simulator) | replica_keys(replica), Replica), host, port, (listener or Listener()).serving
    )


def _write(result: Result, folder: Path, listener: Listener) -> None:
    for problem in write_reports(result, folder):
        listener.note(problem)
    listener.saved(folder)
