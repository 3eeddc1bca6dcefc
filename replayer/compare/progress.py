"""A comparison's own folder: where its candidates go, and what --resume needs."""

import hashlib
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from replayer.analysis.results import Step
from replayer.core.errors import InputError
from replayer.core.records import FORMAT, Progress
from replayer.results.folder import read_record
from replayer.results.store import replacing
from replayer.runners.listener import Listener

_FILE = "progress.json"


class ComparisonProgress(msgspec.Struct):
    identity: str  # a hash of the candidates
    format: int = FORMAT
    spent_s: float = 0.0  # of the budget
    # By name: the level that was predicted before it was measured, and that prediction's error.
    predicted: dict[str, tuple[float, float]] = msgspec.field(default_factory=dict)

    def save(self, folder: Path) -> None:
        with suppress(OSError), replacing(folder / _FILE) as draft:  # a full disk must not cost the answer
            draft.write_bytes(msgspec.json.encode(self) + b"\n")


def open_progress(folder: Path, candidates: Iterable[str], *, resume: bool) -> ComparisonProgress:
    """Each search checks the workload, the SLOs and the server for itself."""
    identity = hashlib.sha256(msgspec.json.encode(list(candidates))).hexdigest()[:16]
    if not resume:
        if any(folder.glob("candidates/*/manifest.json")):
            raise InputError(f"{folder} holds an unfinished comparison. Add --resume, or choose another --out.")
        folder.mkdir(parents=True, exist_ok=True)
        (progress := ComparisonProgress(identity)).save(folder)
        return progress
    if not (folder / _FILE).is_file():
        raise InputError(f"{folder} holds no comparison to resume. Leave out --resume to begin one.")
    if (progress := read_record(folder / _FILE, ComparisonProgress)).identity != identity:
        raise InputError(f"The comparison in {folder} was of something else. Resume it with the command that began it.")
    return progress


def places(folder: Path, names: Iterable[str]) -> dict[str, Path]:
    """The same names always get the same folders."""
    found: dict[str, Path] = {}
    for number, name in enumerate(names, 1):
        stem = re.sub(r"[^\w.=-]+", "-", name).strip("-.")[:60] or "candidate"
        while stem.lower() in (each.name.lower() for each in found.values()):
            stem = f"{stem}-{number}"
        found[name] = folder / "candidates" / stem
    return found


class Ticking(Listener):
    """Also calls `tick` after each step, so that a comparison that is killed knows what it has spent."""

    def __init__(self, listener: Listener, tick: Callable[[], object]) -> None:
        self._listener, self._tick = listener, tick

    def note(self, text: str) -> None:
        self._listener.note(text)

    def progress(self, progress: Progress) -> None:
        self._listener.progress(progress)

    def step_begins(self, number: int, role: str, level: float) -> None:
        self._listener.step_begins(number, role, level)

    def step_ends(self, step: Step) -> None:
        self._listener.step_ends(step)
        self._tick()
