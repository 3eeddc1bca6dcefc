"""A result's folder: claiming it, its manifest, and its steps."""

import os
import re
from collections.abc import Iterator
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import TypeVar

import msgspec

from replayer.core.errors import InputError
from replayer.results.manifest import Manifest, Role
from replayer.results.store import check_format, holds_run, replacing

_MANIFEST, _STEP, _FINISHED = "manifest.json", "step.json", "finished"
_OURS = (_MANIFEST, "result.json", "report.html", "requests.parquet", "gaps.parquet", "curve.csv", "curve.png", "steps")

T = TypeVar("T")
ResultSource = str | os.PathLike[str]  # a folder, a file in it, or a Result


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
            f"Cannot start a result in {folder}: {nearest} is not a writable folder. Choose another --out."
        )
    if taken := [name for name in _OURS if (folder / name).exists()]:
        raise InputError(
            f"{folder} already holds a result ({taken[0]}), and none is overwritten. Choose another --out."
        )
    return folder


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
        facts = {"workload": of.workload.fingerprint, "SLO": of.slo, "search settings": search, "server": server}
        return facts | {"--text": of.client and of.client.text, "--start": of.server.command}

    saved = find_result(folder)[1]
    if saved.format != manifest.format:
        raise InputError(f"The search in {folder} is from an earlier version, with another method. Start a new one.")
    for name, value in identity(manifest).items():
        if identity(saved)[name] != value:
            raise InputError(f"The search in {folder} had another {name}. Resume it with the command that began it.")
    return saved


def has_manifest(path: ResultSource) -> bool:
    return os.path.isfile(_as_path(path) / _MANIFEST)  # noqa: PTH113


def is_result(path: ResultSource) -> bool:
    return has_manifest(path) or Path(path).name == "result.json"


def _as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Give a result, or the folder that it was saved in, not a {type(path).__name__}.")
    return Path(path)


def find_result(path: ResultSource) -> tuple[Path, Manifest]:
    """`path` is a result's folder, or any file at the top of it."""
    path = _as_path(path)
    folder = path.parent if path.is_file() else path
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
