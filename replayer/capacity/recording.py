"""A played step, in the form that a twin is fitted to and compared with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from replayer.analysis.results import Routing
from replayer.analysis.routing import routing
from replayer.analysis.samples import Columns
from replayer.analysis.speculation import DraftCounts, draft_counts
from replayer.analysis.validity import MATERIAL_LAG_S, Lag
from replayer.core.kinds import Endpoint
from replayer.core.outcome import Outcome
from replayer.core.slo import Slo
from replayer.core.tables import EXTRAS, LABELS, Flags, Floats, Plan, Run
from replayer.results.manifest import Role
from replayer.workload.served import with_counts

_PLANNED = ("due_s", "input_tokens", "output_tokens", "stream", "client", *LABELS, *EXTRAS)
_STALL_S = 1.0


@dataclass(frozen=True, eq=False)
class Recording:
    """Times count from when each request was sent, so that the generator's lag is not held against the server."""

    number: int
    role: Role
    level: float
    run: Run
    workload: Plan | None = None  # for the prefixes and priorities that the rows refer to

    @cached_property
    def columns(self) -> Columns:
        """The requests that were sent, in that order."""
        raw = self.run.rows if self.workload is None else with_counts(self.run.rows)
        rows = raw.assign(due_s=(raw["sent_s"] - raw["connect_s"].fillna(0)).fillna(raw["due_s"]))
        sent = Columns(replace(self.run, rows=rows), (raw["outcome"] != Outcome.NOT_SENT).to_numpy())
        if not (hung := _hung(sent)).any():
            return sent
        outcomes = rows["outcome"].astype(str).mask(rows.index.isin(sent.rows.index[hung]), Outcome.CUT.value)
        run = replace(self.run, rows=rows.assign(outcome=outcomes.astype("category")))
        return Columns(run, (raw["outcome"] != Outcome.NOT_SENT).to_numpy())

    @cached_property
    def plan(self) -> Plan:
        """The same requests at the same moments, whatever they waited for."""
        names = [name for name in _PLANNED if name in self.columns.rows and name != "think_s"]
        rows, like = self.columns.rows[names].reset_index(drop=True), self.workload
        plan = Plan(rows, max(float(rows["due_s"].max()), 1e-3))
        if like is None:
            return replace(plan, rows=rows.drop(columns=["history"], errors="ignore"))
        known = like.prefixes is not None and "prefix" in rows and rows["prefix"].max() < len(like.prefixes)
        return replace(
            plan,
            prefixes=like.prefixes if known else None,
            retries=like.retries,
            ranks=like.ranks,
            endpoints=like.endpoints,
        )

    def of_endpoint(self, endpoint: Endpoint) -> "Recording":
        """As if no other's requests had been sent. The server's metrics are the main endpoint's."""
        assert self.workload
        endpoints, which = replace(self.workload, rows=self.run.rows).by_endpoint()
        others = np.array([each != endpoint for each in endpoints])[which]
        outcomes = self.run.rows["outcome"].astype(str).mask(others, Outcome.NOT_SENT.value).astype("category")
        run = replace(self.run, rows=self.run.rows.assign(outcome=outcomes))
        is_main = endpoint == self.workload.by_endpoint()[0][0]
        return replace(self, run=run if is_main else replace(run, metrics=None, replica_metrics=None))

    def as_counted(self) -> "Recording":
        """With the lengths that the server counted in place of the planned ones.

        Without the workload, the rows do not say which prompts were alike. What came from the cache is then left out,
        since it cost nothing.
        """
        rows = self.run.rows.astype(dict.fromkeys(("prompt_tokens", "completion_tokens", "cached_tokens"), float))
        cached = rows["cached_tokens"].fillna(0) if self.workload is None else 0
        counted = {"input_tokens": rows["prompt_tokens"] - cached, "output_tokens": rows["completion_tokens"]}
        lengths = {name: each.fillna(rows[name]).clip(lower=1).astype(np.int64) for name, each in counted.items()}
        return replace(self, run=replace(self.run, rows=rows.assign(**lengths)))

    @cached_property
    def drafts(self) -> DraftCounts:
        return draft_counts(self.columns, 0, self.length_s)

    @cached_property
    def routing(self) -> Routing | None:
        return routing(Columns(self.run, np.ones(len(self.run.rows), bool)))

    @cached_property
    def refused(self) -> Flags:
        return self.columns.refused()

    @cached_property
    def broken(self) -> Flags:
        """Failures that no twin predicts."""
        return self.columns.failed & ~self.refused & ~self.columns.ended_as(Outcome.TIMEOUT)

    @cached_property
    def in_flight(self) -> Floats:
        """For each request, the earlier ones that the server had taken and not yet finished."""
        columns = self.columns
        taken = ~(self.refused | self.broken)
        ends_s = np.sort(np.fmax(columns["end_s"], columns.due_s)[taken])
        return (np.cumsum(taken) - taken - np.searchsorted(ends_s, columns.due_s)).astype(float)

    @property
    def length_s(self) -> float:
        return float(np.nanmax(self.columns["end_s"], initial=0))

    @property
    def shows_outage(self) -> bool:
        """A server that sheds load does so when it is full. One that is down fails them all, even as it empties."""
        columns, metrics = self.columns, self.run.metrics
        if self.run.info.ending == "server_lost" or (metrics is not None and np.ptp(metrics.get("restarts", 0))):
            return True
        down = columns.failed & ~(columns["status"] // 100 == 4) & ~columns.ended_as(Outcome.TIMEOUT)
        down &= ~columns.ended_as(Outcome.REJECTED)
        down &= self.in_flight <= 0.7 * self.in_flight.max(initial=0)
        return bool((down[2:] & down[1:-1] & down[:-2]).any() or (down.size and down.all()))

    def lagged(self, slos: Sequence[Slo]) -> bool:
        """Whether the generator was too late, in sending or reading, for the step to tell of the server."""
        lag = Lag(Columns(self.run, (self.run.rows["outcome"] != Outcome.NOT_SENT).to_numpy()))
        lags_s = np.append(lag.send_s + lag.read_s, 0)
        bound_s = min(
            (slo.bound_s for slo in slos if slo.metric in ("ttft", "e2e", "queue", "task", "final")), default=1.0
        )
        stalled = np.nanmax(self.columns["stall_s"], initial=lags_s.max()) > _STALL_S
        return bool(lag.spoils_load() or stalled or np.percentile(lags_s, 95) > max(2 * MATERIAL_LAG_S, bound_s / 5))


def _hung(columns: Columns) -> Flags:
    """Streams that had stopped when the step ended. Left open, they would have failed."""
    paces_s = columns.mean_gap_s[columns.ok]
    if np.isnan(paces_s).all():
        return np.zeros(columns.size, bool)
    stopped_s = columns["first_token_s"] + 10 * np.nanmax(paces_s) * np.fmax(columns["chunks"], 1) + 0.5
    # A preempted request pauses too, but then no later one starts, and the server has others to finish.
    passed = stopped_s < np.nanmax(columns["first_token_s"][columns.ok])
    idle = columns["end_s"] > np.fmax(stopped_s, np.max(columns["end_s"][columns.ok]) + 0.5)
    hung: Flags = (
        columns.unfinished & ~np.isnan(stopped_s) & (passed | idle) & (columns["chunks"] < columns["output_tokens"])
    )
    return hung
