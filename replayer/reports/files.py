"""Write a result's reports. One that fails costs nothing else."""

from collections.abc import Callable
from pathlib import Path

import msgspec

from replayer.analysis.results import Result
from replayer.core.store import replacing

_LEADING_KEYS = ("format", "kind", "simulated", "answer")


def result_json(result: Result) -> bytes:
    fields = msgspec.structs.asdict(result)
    return msgspec.json.format(msgspec.json.encode(dict.fromkeys(_LEADING_KEYS) | fields)) + b"\n"


def write_reports(result: Result, folder: Path) -> list[str]:
    """Returns what went wrong, if anything."""
    makers: dict[str, Callable[[], bytes]] = {"result.json": lambda: result_json(result)}
    problems = []
    for name, make in makers.items():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with replacing(folder / name) as draft:
                draft.write_bytes(make())
        except Exception as error:
            problems.append(f"Could not write {name}: {error}. The rows are saved: `replayer report` tries again.")
    return problems
