"""A result's folder: claiming it, its manifest, and its steps."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from replayer.compare.alike import NOT_TRAFFIC, OUTLINE
from replayer.results.manifest import Axis, Kind, Manifest, WorkloadFacts
from replayer.analysis.results import Role
from replayer.core.errors import InputError
from replayer.core.records import FORMAT
from replayer.core.slo import Slo
from replayer.results.store import check_format, holds_run, replacing
from replayer.core.tables import Plan, Trace
from replayer.runners.session import Bench
from replayer.workload.clients import Files
from replayer.workload.compose import fingerprint
from replayer.workload.scenario import Scenario
from replayer.workload.traits import file_traits

_MANIFEST, _STEP, _FINISHED = "manifest.json", "step.json", "finished"
_OURS = (_MANIFEST, "result.json", "report.html", "requests.parquet", "gaps.parquet", "curve.csv", "curve.png", "steps")

T = TypeVar("T")


class StepFacts(msgspec.Struct, frozen=True):
    format: int
    number: int
    role: Role
    level: float
    case: str | None = None


def free_name(folder: Path, stem: str, suffix: str = "") -> Path:
    places = (folder / f"{stem if n == 1 else f'{stem}-{n}'}{suffix}" for n in count(1))
    return next(place for place in places if not place.exists())


def choose_folder(out: str | Path | None, kind: str, name: str) -> Path:
    if out is None:
        slug = re.sub(r"[^\w.-]+", "-", name)[:40]
        return free_name(Path("results"), f"{kind}-{slug}-{datetime.now():%Y%m%d-%H%M%S}")
    folder = Path(out)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--out {folder} is a file. Name a folder.")
    nearest = next(place for place in folder.absolute().parents if place.exists()) if not folder.exists() else folder
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(
            f"Cannot start a result in {folder}: {nearest} is no folder to write in. Choose another --out."
        )
    if taken := [name for name in _OURS if (folder / name).exists()]:
        raise InputError(
            f"{folder} already holds a result ({taken[0]}), and none is overwritten. Choose another --out."
        )
    return folder


def make_manifest(
    kind: Kind,
    scenario: Scenario,
    slos: Sequence[Slo],
    files: Files,
    plan: Plan,
    bench: Bench,
    notes: Sequence[str] = (),
    axis: Axis | None = None,
) -> Manifest:
    stated = msgspec.json.decode(msgspec.json.encode(scenario))
    for client in stated["clients"]:
        if "headers" in client:
            client["headers"] = dict.fromkeys(client["headers"], "***")
    stated.pop("candidates", None)  # their addresses may hold keys
    traits = {OUTLINE: _outline(stated, files), **file_traits(scenario, files)}
    return Manifest(
        format=FORMAT,
        kind=kind,
        simulated=bench.simulated,
        scenario=stated,
        seed=scenario.seed,
        slo=[str(slo) for slo in slos],
        workload=WorkloadFacts(
            name=scenario.name,
            fingerprint=fingerprint(plan),
            traffic=hashlib.sha256(msgspec.json.encode(traits, order="sorted")).hexdigest()[:16],
            traits=traits,
            requests=len(plan.rows),
            duration_s=float(plan.duration_s),
            rate_rps=plan.rate_rps,
            speedup=plan.speedup,
            adjusted=dict(plan.adjusted),
        ),
        server=bench.server,
        client=bench.client,
        notes=[*plan.notes, *bench.notes, *notes, *(f"Assumed: {text}" for text in scenario.assumptions)],
        axis=axis or Axis(),
        labels={key: value for key, value in bench.labels.items() if value},
    )


def _outline(stated: dict[str, Any], files: Files) -> str:
    """Of the settings, times, lengths and prompts. It must not change, since older results are known by it alone."""
    aside = ("name", "slo", "headers", "trace", "servegen", "lengths_from", "prompts")
    clients = [{key: value for key, value in client.items() if key not in aside} for client in stated["clients"]]
    keys = {key: value for key, value in stated.items() if key not in NOT_TRAFFIC and value not in (None, {}, [])}
    digest = hashlib.sha256(msgspec.json.encode(keys | {"clients": clients}, order="sorted"))
    for file in files.values():
        if isinstance(file, Trace):
            for column in "arrival_s", "input_tokens", "output_tokens":
                digest.update(np.rint(file.rows[column].to_numpy(float) * 1e6).astype("<f8").data)
        else:
            digest.update(msgspec.json.encode(len(file) if isinstance(file, list) else file.prompts))
    return digest.hexdigest()[:16]


def relabel(folder: Path, manifest: Manifest, labels: dict[str, str]) -> Manifest:
    kept = {key: value for key, value in (manifest.labels | labels).items() if value}
    manifest = msgspec.structs.replace(manifest, labels=kept)
    with replacing(folder / _MANIFEST) as draft:
        _write_new(draft, manifest)
    return manifest


def claim(folder: Path, manifest: Manifest) -> Manifest:
    try:
        _write_new(folder / _MANIFEST, manifest)
    except OSError as error:
        raise InputError(f"Cannot start a result in {folder}: {error.strerror}. Choose another --out.") from None
    return manifest


def rejoin(folder: Path, manifest: Manifest) -> Manifest:
    """The manifest of the search that `folder` holds, if that is the search which `manifest` describes."""

    def identity(of: Manifest) -> dict[str, object]:
        server = of.server.model, of.server.dialect, of.server.version, of.server.simulator, of.server.mode
        search = of.kind, of.scenario["search"] | {"budget": None}
        return {"workload": of.workload.fingerprint, "SLO": of.slo, "search settings": search, "server": server}

    saved = find_result(folder)[1]
    if saved.format != manifest.format:
        raise InputError(f"The search in {folder} is from an earlier version, with another method. Start a new one.")
    for name, value in identity(manifest).items():
        if identity(saved)[name] != value:
            raise InputError(f"The search in {folder} had another {name}. Resume it with the command that began it.")
    return saved


def has_manifest(path: str | Path) -> bool:
    return os.path.isfile(_as_path(path) / _MANIFEST)  # noqa: PTH113


def is_result(path: str | Path) -> bool:
    return has_manifest(path) or Path(path).name == "result.json"


def _as_path(path: object) -> Path:
    if not isinstance(path, str | Path):
        raise InputError(
            f"A result is named by its folder, the `out` that it was given, not by a {type(path).__name__}."
        )
    return Path(path)


def find_result(path: str | Path) -> tuple[Path, Manifest]:
    """`path` is a result's folder, or any file at the top of it."""
    folder = Path(path).parent if _as_path(path).is_file() else Path(path)
    if not has_manifest(folder):
        if (folder / "result.json").is_file():
            raise InputError(f"{path} holds a report, but no rows. Name the folder that run, capacity or stress wrote.")
        raise InputError(
            f"{path} is not a result: it has no {_MANIFEST}. Name a folder that run, capacity or stress wrote."
        )
    return folder, read_record(folder / _MANIFEST, Manifest)


def step_folder(folder: Path, number: int) -> Path:
    return folder / "steps" / f"{number:02d}"


def begin_step(folder: Path, facts: StepFacts) -> Path:
    place = step_folder(folder, facts.number)
    _write_new(place / _STEP, facts)
    return place


def next_step_number(folder: Path) -> int:
    return len(list(folder.glob("steps/*/"))) + 1


def saved_steps(folder: Path) -> Iterator[tuple[Path, StepFacts]]:
    places = (path.parent for path in folder.glob(f"steps/*/{_STEP}") if holds_run(path.parent))
    for place in sorted(places, key=lambda place: (len(place.name), place.name)):
        yield place, read_record(place / _STEP, StepFacts)


def mark_finished(folder: Path) -> None:
    (folder / "steps").mkdir(exist_ok=True)
    (folder / "steps" / _FINISHED).touch()


def is_finished(folder: Path) -> bool:
    return (folder / "steps" / _FINISHED).exists()


def _write_new(path: Path, record: msgspec.Struct) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:  # exclusive, so two runs that race for one folder cannot both have it
        file.write(msgspec.json.format(msgspec.json.encode(record)) + b"\n")


def read_record(path: Path, kind: type[T]) -> T:
    try:
        record = msgspec.json.decode(path.read_bytes(), type=dict)
        check_format(record.get("format"), path)
        return msgspec.convert(record, kind, str_keys=True)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
