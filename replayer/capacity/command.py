"""The `capacity` command."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from replayer.analysis.results import CapacityResult
from replayer.capacity.find import find_capacity
from replayer.capacity.options import CAPACITY
from replayer.core.errors import InputError
from replayer.report.files import save_result
from replayer.results.folder import choose_folder, find_result
from replayer.runners.listener import Listener
from replayer.runners.settings import scenario_and_target
from replayer.traces.sources import Sources


@CAPACITY.declares
def capacity(
    workload: Sources,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    listener: Listener | None = None,
    **options: Any,
) -> CapacityResult:
    """How much of this traffic can the server take, and where does p99 bend?"""
    scenario, target = scenario_and_target(workload, CAPACITY.given(options))
    if resume and out is None:
        raise InputError("--resume needs --out, the folder of the search to go on with.")
    folder = Path(out) if resume and out else choose_folder(out, "capacity", scenario.name)
    if resume and options.get("text") is None:  # a search stored with no text was of random words
        scenario = replace(scenario, text=find_result(folder)[1].scenario.get("text", "random"))
    listener = listener or Listener()
    result = find_capacity(scenario, target, folder, listener, resume=resume)
    save_result(result, folder, listener)
    return result
