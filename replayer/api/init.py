"""The command that writes a first scenario."""

from pathlib import Path

from replayer.core.errors import InputError
from replayer.core.store import refuse_to_overwrite
from replayer.workload.starter import starter_text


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
