"""The commands that write a workload, and send nothing."""

import dataclasses
import shlex
from pathlib import Path
from typing import Any, ClassVar, Literal

import pandas as pd
from msgspec import field

from replayer.core.errors import InputError
from replayer.core.records import FORMAT, Origin, Result
from replayer.core.tables import Trace
from replayer.report.document import Bullets, Document, Table
from replayer.results.store import refuse_to_overwrite
from replayer.runners.listener import Listener
from replayer.runners.manifest import describe_plan
from replayer.runners.settings import scenario_and_target
from replayer.traces import Reading, read_trace, write_footprints
from replayer.traces.sources import Sources, stem
from replayer.traffic.inputs import reading_keys
from replayer.traffic.options import COMPOSE, FIT
from replayer.workload import compose as composer
from replayer.workload.clients import read_files
from replayer.workload.fit import POOR_FIT, FittedClient, fit_clients, scenario_text
from replayer.workload.scenario import Scenario
from replayer.workload.starter import starter_text
from replayer.workload.window import parse_window

_FIRST_SCENARIO = "scenario.yaml"


class ComposeResult(Result, frozen=True, kw_only=True):
    described_by: ClassVar[str] = "traffic.workloads:describe_compose"

    format: int = FORMAT
    kind: Literal["compose"] = "compose"
    simulated: bool = False
    answer: str
    requests: int
    duration_s: float
    rate_rps: float | None
    adjusted: dict[str, int]  # rows that a policy skipped or changed, by reason
    source: str
    file: str | None  # where it was written, if it was
    notes: list[str]
    rows: pd.DataFrame  # the plan's columns of requests.parquet; not in the JSON
    manifest: Origin = field(default_factory=Origin)


class FitResult(Result, frozen=True, kw_only=True):
    described_by: ClassVar[str] = "traffic.workloads:describe_fit"

    format: int = FORMAT
    kind: Literal["fit"] = "fit"
    simulated: bool = False
    answer: str
    clients: list[FittedClient]
    scenario: str  # as YAML
    source: str
    file: str | None  # where it was written, if it was
    notes: list[str]
    manifest: Origin = field(default_factory=Origin)


@COMPOSE.declares
def compose(workload: Sources, *, out: str | Path | None = None, **options: Any) -> ComposeResult:
    """What exactly would be sent? With `out`, the plan is also written there as a trace."""
    scenario, target = scenario_and_target(workload, COMPOSE.given(options))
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
        source=scenario.name,
        file=None if out is None else str(out),
        notes=[*plan.notes, *(_left_out(scenario) if out else ())],
        rows=plan.rows,
    )


def _left_out(scenario: Scenario) -> list[str]:
    """What a scenario says of its clients' behaviour has no place in a row."""
    keys = [key for key in ("concurrency", "models", "priorities", "prompts") if getattr(scenario, key)]
    of_clients = "requests", "prompts", "retry", "headers"
    keys += [key for key in of_clients if any(getattr(client, key) for client in scenario.clients)]
    return (
        [f"A trace cannot hold the scenario's {', '.join(keys)}. To keep them, run the scenario itself."]
        if keys
        else []
    )


def compose_and_save(workload: list[str], *, out: str | None = None, **options: Any) -> ComposeResult:
    """The command line always writes the plan."""
    if out is None:
        raise InputError("Give --out FILE: the .jsonl, .csv or .parquet file to write the plan to.")
    return compose(workload, out=out, **options)


def describe_compose(result: ComposeResult) -> Document:
    return Document(
        kind="Plan",
        subject=result.source,
        answer=result.answer,
        blocks=[Bullets("Notes", result.notes, "Note")],
        closing=f"Saved in {result.file}.",
    )


@FIT.declares
def fit(trace: Sources, *, out: str | Path | None = None, **options: Any) -> FitResult:
    """Generated clients: one for each large tenant, and one for the rest. With `out`, their scenario is written."""
    given = FIT.given(options)
    if out is not None:
        refuse_to_overwrite(Path(out))
    window = parse_window(str(given["window"]), "--window") if "window" in given else None
    recorded = _text_only(read_trace(trace, Reading(**reading_keys(given))))
    clients, duration_s = fit_clients(recorded, window)
    text = scenario_text(Path(out).stem if out else "fitted", clients, duration_s)
    if out is not None:
        Path(out).write_text(text, "utf-8")
    worst = max(
        (choice.distances[choice.chosen] for client in clients for choice in client.choices.values()), default=0
    )
    count = "1 client" if len(clients) == 1 else f"{len(clients)} clients"
    answer = f"Fitted {count}. The largest distance from the trace is {worst:.3f}, where 0 is a perfect fit."
    if worst > POOR_FIT:
        answer += f" Over {POOR_FIT} is a poor fit: replay the trace itself, or take its lengths with lengths_from."
    return FitResult(
        answer=answer,
        clients=clients,
        scenario=text,
        source=recorded.source,
        file=None if out is None else str(out),
        notes=list(recorded.notes),
    )


def _text_only(trace: Trace) -> Trace:
    """A fitted client has two lengths, which describe no other kind of request."""
    rows, notes = trace.rows, list(trace.notes)
    if "kind" in rows:
        if not len(rows := rows[rows["kind"].isna()].reset_index(drop=True)):
            raise InputError(f"{trace.source} has no text generation, which is all that can be fitted. Replay it.")
        notes.append(f"Left out {len(trace.rows) - len(rows):,} requests that are not text generation.")
    if "images" in rows:
        notes.append("The tokens of images are fitted as text.")
    return dataclasses.replace(trace, rows=rows, notes=tuple(notes))


def fit_and_save(trace: list[str], *, out: str | None = None, **options: Any) -> FitResult:
    """The command line always writes the scenario."""
    return fit(trace, out=out or f"{stem(trace[0])}.yaml", **options)


def describe_fit(result: FitResult) -> Document:
    rows = [
        [client.keys["name"], f"{client.requests:,}", key, choice.chosen, f"{choice.distances[choice.chosen]:.3f}"]
        for client in result.clients
        for key, choice in client.choices.items()
    ]
    note = "Distance is the largest gap between the fitted CDF and the trace's (Kolmogorov-Smirnov)."
    table = Table("Fit", ["Client", "Requests", "Quantity", "Distribution", "Distance"], rows, (0, 2, 3), note)
    return Document(
        kind="Fit",
        subject=result.source,
        answer=result.answer,
        blocks=[table, Bullets("Notes", result.notes, "Note")],
        closing=f"Saved in {result.file}. Next: replayer capacity {shlex.quote(str(result.file))}",
    )


def init(out: str | Path = _FIRST_SCENARIO, *, workload: str | Path | None = None) -> Path:
    """Write a commented scenario. `workload` is a built-in scenario to copy, or a trace to replay."""
    path = Path(out)
    if path.suffix.lower() not in (".yaml", ".yml"):
        raise InputError(
            f"{path} is the scenario file to write, so its name must end in .yaml. "
            "To start from a trace or a built-in scenario, name it with --workload."
        )
    refuse_to_overwrite(path)
    text = starter_text(workload, path.parent)
    with path.open("x", encoding="utf-8") as file:
        file.write(text)
    return path


def init_and_advise(
    file: str | None, *, listener: Listener, out: str | None = None, workload: str | None = None
) -> None:
    """The command line takes the file as an argument or as --out."""
    if file and out and Path(file) != Path(out):
        raise InputError(f"{file} and --out {out} both name the file to write. To start from {file}, use --workload.")
    path = init(file or out or _FIRST_SCENARIO, workload=workload)
    listener.note(f"Saved in {path}. Next: replayer run {shlex.quote(str(path))}")
