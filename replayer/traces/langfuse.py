"""A folder that Langfuse exported: its calls are in one subfolder, and in older exports their users in another."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from replayer.traces.cells import Picker, Skipped, Slot, as_text
from replayer.traces.containers import read_table
from replayer.traces.reading import Reading
from replayer.traces.roles import key
from replayer.traces.sources import Source

_ROLES = {"id": "id", "userid": "tenant", "sessionid": "session"}


def split_export(sources: list[Source]) -> tuple[list[Source], list[Source]]:
    """The files of requests, and those that say who sent them. Scores are neither."""

    def within(*folders: str) -> list[Source]:
        return [source for source in sources if source.path.parent.name in folders]

    if len(within("observations_v2", "observations", "traces", "scores", "manifests")) == len(sources):
        if newer := within("observations_v2"):
            return newer, []
        if older := within("observations"):
            return older, within("traces")
    return sources, []


class _Identities(Picker):
    def count_missing(self, names: Sequence[str]) -> int:
        return int("id" not in map(key, names))

    def pick(self, names: Sequence[str], source: Source) -> dict[Slot, str]:
        return {Slot(_ROLES[key(name)], form="label"): name for name in names if key(name) in _ROLES}


def add_identities(values: dict[str, Any], trace_ids: Any, sources: list[Source], reading: Reading) -> dict[str, Any]:
    tables = (read_table(source, _Identities(), Skipped(reading.skip_bad_rows)).columns for source in sources)
    known = pd.concat(
        pd.DataFrame({slot.role: as_text(column.cells).to_pandas() for slot, column in table.items()})
        for table in tables
    )
    if "id" not in known:
        return values
    # A trace is exported again whenever it changes.
    rows = known.drop_duplicates("id", keep="last").set_index("id").reindex(trace_ids.astype(object))
    found = {str(role): pd.Categorical(rows[role].mask(rows[role] == "")) for role in rows}
    return {role: labels for role, labels in found.items() if len(labels.categories)} | values
