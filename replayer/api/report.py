"""Saved results, read back."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypedDict, Unpack, overload

from replayer.analysis.conclude import labelled
from replayer.analysis.restate import DEFINITIONS, Restated, RestatedRun, flattened, restate
from replayer.analysis.results import Result, Step
from replayer.api.options import several
from replayer.core.errors import InputError, suggest
from replayer.core.labels import Labels, parse_labels
from replayer.core.slo import parse_slos
from replayer.core.store import FORMAT, load_run
from replayer.core.tables import Run
from replayer.core.units import format_duration
from replayer.experiments.bench import Listener
from replayer.experiments.folder import choose_folder, find_result, relabel, step_folder
from replayer.experiments.reread import reread
from replayer.reports.files import result_json, write_files, write_reports
from replayer.traces.peers.record import PEERS


class _Options(TypedDict, total=False):
    slo: Sequence[str] | str | None
    label: Labels
    out: str | Path | None
    listener: Listener | None


@overload
def report(result: str | Path, *, definitions: None = None, **options: Unpack[_Options]) -> Result: ...
@overload
def report(result: str | Path, *, definitions: str, **options: Unpack[_Options]) -> Restated: ...
def report(
    result: str | Path,
    *,
    definitions: str | None = None,
    slo: Sequence[str] | str | None = None,
    label: Labels = None,
    out: str | Path | None = None,
    listener: Listener | None = None,
) -> Result | Restated:
    """Rebuild every report from a result's saved rows. Those for another `slo` go beside the originals.

    A `label` stays with the result. With `definitions`, it is restated in that peer's terms instead.
    """
    listener = listener or Listener()
    if definitions is not None and definitions not in DEFINITIONS:
        raise InputError(f"There are no definitions {definitions!r}. {suggest(definitions, DEFINITIONS)}")
    if definitions and slo:
        raise InputError("--slo has no part in a report with --definitions, which gives no verdict.")
    folder, manifest = find_result(result)
    slos, labels = parse_slos(several(slo) or manifest.slo), parse_labels(label)
    place = folder
    if out is not None:
        place = choose_folder(out, "report", "")
    elif set(map(str, slos)) != set(manifest.slo):
        place /= f"slo-{hashlib.sha256(str(sorted(map(str, slos))).encode()).hexdigest()[:8]}"
    problems = []
    if labels:
        manifest = relabel(folder, manifest, labels)
        if place != folder or definitions:
            problems = write_reports(reread(folder, manifest, parse_slos(manifest.slo)), folder)
    rebuilt = reread(folder, manifest, slos)
    restated = _restated(rebuilt, folder, definitions) if definitions else None
    if restated:
        name = "result.json" if out is not None else f"as-{definitions}.json"
        problems += write_files({name: lambda: result_json(restated)}, place)
        listener.note(f"Saved as {place / name}.")
    else:
        problems += write_reports(rebuilt, place)
        listener.saved(place)
    for problem in problems:
        listener.note(problem)
    return restated or rebuilt


def runs_of(result: Result, folder: Path) -> Iterator[tuple[Step | None, Run]]:
    """One at a time, and without the warm-up."""
    if result.kind == "run":
        yield None, load_run(folder)
    else:
        yield from ((s, load_run(step_folder(folder, s.number))) for s in result.steps if s.role != "warm-up")


def _restated(result: Result, folder: Path, peer: str) -> Restated:
    terms, origin = DEFINITIONS[peer], result.manifest.scenario.get("imported", {})
    own = origin.get("peer") == peer
    window_s = origin["window_s"] if own else None
    runs, warnings = [], list(result.warnings)
    for step, run in runs_of(result, folder):
        place = {"step": step.number, "role": step.role, "level": step.level, "case": step.case} if step else {}
        runs.append(RestatedRun(figures=restate(run, terms, window_s), **place))  # type: ignore[arg-type]
    if result.kind == "run":
        p99_ms = flattened(runs[0].figures)[terms.place(terms.latencies[0], "p99")]
        told = "no TTFT was measured" if p99_ms is None else f"p99 TTFT is {format_duration(p99_ms / 1000)}"
        told += f", and {result.requests.ok:,} of {result.requests.planned:,} requests succeeded"
        warnings += result.reasons[:1] if result.verdict == "invalid" else []
    else:
        told = f"here are the {len(runs):,} steps"
        if stopped := [str(step.number) for step in result.steps if step.partial]:
            warnings.append(f"Stopped early, and so without its slowest requests: step {', '.join(stopped)}.")
    inexact = [] if own else list(terms.inexact)
    if not window_s:
        inexact.append("Rates are over the time from the first measured request to the last one's end.")
    if origin and not own:
        inexact.append(f"The timings are those that {PEERS[origin['peer']]} took. What its file lacks is null.")
    return Restated(
        format=FORMAT,
        kind="restated",
        simulated=result.simulated,
        answer=labelled(result.simulated, f"In the terms of {PEERS[peer]}, {told}."),
        definitions=peer,
        differences=list(terms.differences),
        inexact=[*inexact, "Goodput is not restated."],
        warnings=warnings,
        runs=runs,
    )
