"""A run's tasks: how long each took, and which of its calls decided that."""

from functools import cached_property

import numpy as np
import pandas as pd

from replayer.core import graph
from replayer.core.outcome import Outcome
from replayer.core.tables import Flags, Floats, Ints

_AS_PLANNED = (Outcome.OK.value, Outcome.CANCELLED.value)
_OPEN = (Outcome.UNFINISHED.value, Outcome.NOT_SENT.value)


class Tasks:
    """Arrays have a place for each task. A session whose turns wait for their answers is a task too."""

    def __init__(self, rows: pd.DataFrame) -> None:
        """`rows` are all of a run's."""
        self._rows, openers = rows, graph.openers(rows)
        timed = rows["think_s"].isna().to_numpy() & (openers != np.arange(len(rows)))
        members = (graph.groups(rows) >= 0) & ~np.isin(openers, openers[timed])
        self.first: Ints = np.unique(openers[members])  # its first request
        self.of_request: Ints = np.where(members, np.searchsorted(self.first, openers), -1)
        self._due_s, self._end_s = (rows[name].to_numpy(float, na_value=np.nan) for name in ("due_s", "end_s"))
        is_open = rows["outcome"].isin(_OPEN).to_numpy()
        self.failed: Flags = self.total(~is_open & ~rows["outcome"].isin(_AS_PLANNED).to_numpy()) > 0
        self.unfinished: Flags = ~self.failed & (self.total(is_open) > 0)
        self.ok: Flags = ~(self.failed | self.unfinished)
        by_end = np.lexsort((np.nan_to_num(self._end_s, nan=-np.inf), self.of_request))[np.count_nonzero(~members) :]
        self._last = by_end[np.cumsum(self.total(members).astype(int)) - 1]
        self.start_s: Floats = self._due_s[self.first]
        self.time_s: Floats = self._end_s[self._last] - self.start_s  # so far, if it is unfinished

    def total(self, values: Floats | Flags) -> Floats:
        """From a value for each request, to each task's sum."""
        return np.bincount(self.of_request + 1, np.nan_to_num(values), len(self.first) + 1)[1:].astype(float)

    @cached_property
    def critical(self) -> Flags:
        """The requests on critical paths: from each task's last answer, back through the parents that ended last."""
        parents, children = graph.edges(self._rows)
        order = np.argsort(np.nan_to_num(self._end_s, nan=-np.inf)[parents], kind="stable")
        waited_for, critical = np.full(len(self._rows), -1), np.zeros(len(self._rows), bool)
        waited_for[children[order]] = parents[order]
        at = self._last
        while len(at):
            critical[at] = True
            at = waited_for[at][waited_for[at] >= 0]
        return critical

    def on_path(self, seconds: Floats) -> Floats:
        return self.total(np.where(self.critical, seconds, 0))
