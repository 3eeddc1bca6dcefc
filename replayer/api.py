"""The commands, as functions. Their keyword arguments are the command line's flags."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

import msgspec

from replayer.analysis.results import CapacityResult, Result, RunResult
from replayer.core.errors import InputError, suggest
from replayer.core.settings import Replica, Search, Target
from replayer.core.slo import parse_slos
from replayer.core.store import refuse_to_overwrite
from replayer.core.tables import Plan
from replayer.experiments.bench import Listener
from replayer.experiments.capacity import find_capacity, reread_capacity
from replayer.experiments.folder import choose_folder, find_result
from replayer.experiments.replay import replay, reread_run
from replayer.reports.files import write_reports
from replayer.traces import read_trace, write_footprints
from replayer.workload import compose as composer
from replayer.workload.clients import read_files
from replayer.workload.fit import FittedClient, fit_clients, scenario_text
from replayer.workload.load import load_scenario
from replayer.workload.scenario import Scenario

__all__ = ["CapacityResult", "Listener", "Plan", "RunResult", "capacity", "compose", "fit", "report", "run", "serve"]


class LoadOptions(TypedDict, total=False):
    rate: float | None
    time_scale: float | None
    amplify: float | None
    peak: float | str | Mapping[str, Any] | None
    input_scale: float | str | None
    output_scale: float | str | None
    hit_rate: float | str | None
    max_gap: str | None
    spread: str | None
    loop: str | None
    duration: str | None
    concurrency: int | None
    window: str | None
    seed: int | None
    time_unit: str | None
    too_long: str | None
    context_tokens: int | None


class RunOptions(LoadOptions, total=False):
    slo: Sequence[str] | str | None
    url: Sequence[str] | str | None
    virtual: bool | None
    model: str | None
    tokenizer: str | None
    api: Literal["chat", "completions", "generate"] | None
    dialect: Literal["auto", "vllm", "tgi", "sglang", "llamacpp", "openai"] | None
    transport: Literal["fast", "httpx"] | None
    timeout: str | None
    wait: str | None
    api_key_env: str | None
    header: Sequence[str] | str | None
    extra_body: Mapping[str, Any] | None
    ca_file: str | None
    traceparent: bool | None
    simulator: Mapping[str, Any] | None


class CapacityOptions(RunOptions, total=False):
    scale_by: Literal["time", "amplify", "peak", "input", "output", "length", "concurrency"] | None
    effort: Literal["quick", "standard", "thorough"] | None
    budget: str | None
    rates: Sequence[float] | None
    step_duration: str | None
    step_requests: int | None
    whole: bool | None
    max_rate: float | None
    headroom: float | None


def run(
    workload: str | Path,
    *,
    out: str | Path | None = None,
    listener: Listener | None = None,
    **options: Unpack[RunOptions],
) -> RunResult:
    """What happens at this one load? Without `url`, the server is the simulated replica."""
    scenario, target = _settings(workload, options, RunOptions)
    folder, listener = choose_folder(out, "run", scenario.name), listener or Listener()
    result = replay(scenario, target, folder, listener)
    _write(result, folder, listener)
    return result


def capacity(
    workload: str | Path,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    listener: Listener | None = None,
    **options: Unpack[CapacityOptions],
) -> CapacityResult:
    """How much of this traffic can the server take, and where does p99 bend?"""
    scenario, target = _settings(workload, options, CapacityOptions)
    if resume and out is None:
        raise InputError("--resume needs --out, the folder of the search to go on with.")
    folder, listener = (
        Path(out) if resume and out else choose_folder(out, "capacity", scenario.name),
        listener or Listener(),
    )
    result = find_capacity(scenario, target, folder, listener, resume=resume)
    _write(result, folder, listener)
    return result


def compose(workload: str | Path, *, out: str | Path | None = None, **options: Unpack[LoadOptions]) -> Plan:
    """What exactly would be sent? With `out`, the plan is also written there as a trace."""
    scenario, target = _settings(workload, options, LoadOptions)
    if out is not None:
        refuse_to_overwrite(Path(out))
    plan = composer.compose(scenario, read_files(scenario), target.context_tokens)
    if out is not None:
        write_footprints(plan.rows, Path(out))
    return plan


def fit(trace: str | Path, *, out: str | Path, time_unit: str | None = None) -> list[FittedClient]:
    """Write a scenario of generated clients: one for each large tenant of the trace, and one for the rest."""
    refuse_to_overwrite(Path(out))
    recorded = read_trace(trace, time_unit)
    clients = fit_clients(recorded)
    Path(out).write_text(scenario_text(Path(out).stem, clients, recorded.duration_s), "utf-8")
    return clients


def report(
    result: str | Path,
    *,
    slo: Sequence[str] | str | None = None,
    out: str | Path | None = None,
    listener: Listener | None = None,
) -> Result:
    """Rebuild every report from a result's saved rows. Those for another `slo` go beside the originals."""
    folder, manifest = find_result(result)
    slos = parse_slos(_several(slo) or manifest.slo)
    rebuilt = (reread_run if manifest.kind == "run" else reread_capacity)(folder, manifest, slos)
    if out is not None:
        folder = choose_folder(out, "report", "")
    elif set(rebuilt.slo) != set(manifest.slo):
        folder /= f"slo-{hashlib.sha256(str(sorted(rebuilt.slo)).encode()).hexdigest()[:8]}"
    _write(rebuilt, folder, listener or Listener())
    return rebuilt


def serve(*, host: str = "127.0.0.1", port: int = 8000, listener: Listener | None = None, **replica: Any) -> None:
    """Serve the simulated replica until interrupted. `replica` takes the keys of a scenario's `simulator`."""
    from replayer.simulator import server

    settings = _convert({key: value for key, value in replica.items() if value is not None}, Replica)
    server.serve(settings, host, port, (listener or Listener()).serving)


def _write(result: Result, folder: Path, listener: Listener) -> None:
    for problem in write_reports(result, folder):
        listener.note(problem)
    listener.saved(folder)


def _several(value: Sequence[str] | str | None) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value or ())


def _settings(workload: str | Path, options: Mapping[str, Any], known: type) -> tuple[Scenario, Target]:
    for name in options.keys() - known.__annotations__.keys():
        raise InputError(f"Unknown option {name!r}. {suggest(name, known.__annotations__)}")
    given = {name: value for name, value in options.items() if value is not None}
    given |= {"urls": _several(given.pop("url", None)), "headers": _several(given.pop("header", None))}
    target = _convert({name: given.pop(name) for name in Target.__struct_fields__ if name in given}, Target)
    search = {name: given.pop(name) for name in Search.__struct_fields__ if name in given}
    slo = _several(given.pop("slo", None))
    return load_scenario(workload, slo=slo, search=search, **given), target


def _convert(given: Mapping[str, Any], kind: type[Any]) -> Any:
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        problem = re.sub(r" - at `\$\.(\w+).*", lambda at: f" for --{at[1].replace('_', '-')}", str(error))
        raise InputError(f"{problem}. See --help.") from None
