"""The commands that write a workload, and send nothing."""

from pathlib import Path
from typing import Literal, Unpack

import pandas as pd
from msgspec import field

from replayer.core.errors import InputError
from replayer.core.records import FORMAT, Origin, Record
from replayer.results.store import refuse_to_overwrite
from replayer.runners.manifest import describe_plan
from replayer.runners.settings import LoadOptions, settings
from replayer.traces import write_footprints
from replayer.traces.sources import Sources
from replayer.traffic.reading import ReadOptions, load_trace
from replayer.workload import compose as composer
from replayer.workload.clients import read_files
from replayer.workload.fit import POOR_FIT, FittedClient, fit_clients, scenario_text
from replayer.workload.scenario import Scenario
from replayer.workload.starter import starter_text
from replayer.workload.window import parse_window


class ComposeResult(Record, frozen=True, kw_only=True):
    format: int = FORMAT
    kind: Literal["compose"] = "compose"
    simulated: bool = False
    answer: str
    requests: int
    duration_s: float
    rate_rps: float | None
    adjusted: dict[str, int]  # rows that a policy skipped or changed, by reason
    notes: list[str]
    rows: pd.DataFrame  # the plan's columns of requests.parquet; not in the JSON
    manifest: Origin = field(default_factory=Origin)


class FitResult(Record, frozen=True, kw_only=True):
    format: int = FORMAT
    kind: Literal["fit"] = "fit"
    simulated: bool = False
    answer: str
    clients: list[FittedClient]
    scenario: str  # as YAML
    notes: list[str]
    manifest: Origin = field(default_factory=Origin)


def compose(workload: Sources, *, out: str | Path | None = None, **options: Unpack[LoadOptions]) -> ComposeResult:
    """What exactly would be sent? With `out`, the plan is also written there as a trace."""
    scenario, target = settings(workload, options, LoadOptions)
    if out is not None:
        refuse_to_overwrite(Path(out))
    plan = composer.compose(scenario, read_files(scenario), target.context_tokens)
    if out is not None:
        write_footprints(plan.rows, Path(out), plan.prefixes)
    return ComposeResult(
        answer=f"Plan: {describe_plan(plan)}.",
        requests=len(plan.rows),
        duration_s=plan.duration_s,
        rate_rps=plan.rate_rps,
        adjusted=dict(plan.adjusted),
        notes=[*plan.notes, *(_left_out(scenario) if out else ())],
        rows=plan.rows,
    )


def _left_out(scenario: Scenario) -> list[str]:
    """What a scenario says of its clients' conduct has no place in a row."""
    keys = [key for key in ("concurrency", "models", "priorities") if getattr(scenario, key)]
    keys += [key for key in ("prompts", "retry", "headers") if any(getattr(client, key) for client in scenario.clients)]
    return [f"A trace cannot hold the scenario's {', '.join(keys)}. To have those, run the scenario."] if keys else []


def fit(
    trace: Sources, *, window: str | None = None, out: str | Path | None = None, **options: Unpack[ReadOptions]
) -> FitResult:
    """Generated clients: one for each large tenant, and one for the rest. With `out`, their scenario is written."""
    if out is not None:
        refuse_to_overwrite(Path(out))
    stretch = None if window is None else parse_window(window, "--window")
    recorded = load_trace(trace, **options)
    clients, duration_s = fit_clients(recorded, stretch)
    text = scenario_text(Path(out).stem if out else "fitted", clients, duration_s)
    if out is not None:
        Path(out).write_text(text, "utf-8")
    worst = max(
        (choice.distances[choice.chosen] for client in clients for choice in client.choices.values()), default=0
    )
    answer = f"Fitted {len(clients)} client{'s' * (len(clients) > 1)}, at a distance of {worst:.3f} at worst."
    if worst > POOR_FIT:
        answer += f" Over {POOR_FIT} is a poor fit. Replay the trace, or draw on it with lengths_from."
    return FitResult(answer=answer, clients=clients, scenario=text, notes=list(recorded.notes))


def init(out: str | Path = "scenario.yaml", *, workload: str | Path | None = None) -> Path:
    """Write a commented scenario. `workload` is a built-in scenario to copy, or a trace to replay."""
    path = Path(out)
    if path.suffix.lower() not in (".yaml", ".yml"):
        raise InputError(
            f"{path} would be the file to write, so it must end in .yaml. "
            "To start from a trace or a built-in scenario, name it with --workload."
        )
    refuse_to_overwrite(path)
    text = starter_text(workload, path.parent)
    with path.open("x", encoding="utf-8") as file:
        file.write(text)
    return path
