"""The base of everything that is stored as JSON, and the records that every layer shares."""

import platform
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, ClassVar, Self

from msgspec import Struct, field, structs

from replayer.core.errors import InputError
from replayer.core.version import __version__

FORMAT = 1
# Of a search, and of what rests on one. From 2 on, a capacity is always that of the whole workload.
SEARCH_FORMAT = 2


class Record(Struct, frozen=True, kw_only=True):
    pass


class Result(Record, frozen=True, kw_only=True, dict=True):
    """What a command gives. Its fields are the keys of `result.json`, and `answer` is one of them."""

    described_by: ClassVar[str]  # the function that makes its Document, as `package.module:name`

    @property
    def folder(self) -> Path | None:
        """Where it is saved, if it is."""
        return vars(self).get("folder")

    def saved_in(self, folder: Path) -> Self:
        vars(self).setdefault("folder", folder.absolute())
        return self

    def __fspath__(self) -> str:
        if self.folder is None:
            raise InputError(f"This {type(self).__name__} has no folder. Name the one that it was saved in.")
        return str(self.folder)

    def __repr__(self) -> str:
        fields = structs.asdict(self)
        lines = [
            f"{type(self).__name__}: {fields['answer']}",
            *(f"Warning: {w}" for w in fields.get("warnings", ())[:3]),
        ]
        return "\n".join([*lines, f"Saved in {self.folder}."] if self.folder else lines)

    def __rich_repr__(self) -> list[tuple[str, Any]]:
        return [("answer", structs.asdict(self)["answer"])]

    def _repr_html_(self) -> str:
        """For a notebook."""
        from replayer.report.html import notebook_html

        return notebook_html(self)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _versions() -> dict[str, str]:
    import numpy as np

    return {"replayer": __version__, "python": platform.python_version(), "numpy": np.__version__}


class Origin(Record, frozen=True, kw_only=True):
    """The least that any result's manifest says."""

    created: str = field(default_factory=_now)
    versions: dict[str, str] = field(default_factory=_versions)


class Progress(Record, frozen=True, kw_only=True):
    """Of the run that is under way."""

    elapsed_s: float
    duration_s: float
    sent: int
    in_flight: int
    ok: int
    failed: int
    recent_ttft_s: float | None  # the slowest since the last report
