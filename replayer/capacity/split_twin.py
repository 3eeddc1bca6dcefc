"""A twin of several servers, such as those of a pipeline: one twin for each endpoint."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from replayer.analysis.results import Limit
from replayer.capacity.recording import Recording
from replayer.capacity.twin import Twin
from replayer.core import graph
from replayer.core.kinds import Endpoint
from replayer.core.settings import Replica
from replayer.core.tables import OBSERVED, Flags, Floats, Gaps, Ints, Plan, Run, planned_rows, run_info, run_rows

_ALONE_S = 1e4  # apart, for requests that are to meet no other


@dataclass(frozen=True, eq=False)
class SplitTwin:
    parts: Mapping[Endpoint, Twin]  # the main one first
    weights: Sequence[float]  # how much of the measured latency each had

    @property
    def replica(self) -> Replica:
        return next(iter(self.parts.values())).replica

    @property
    def misfit(self) -> float:
        return float(np.average([twin.misfit for twin in self.parts.values()], weights=self.weights))

    def without(self, limit: Limit) -> None:
        """Its causes are its servers, each made `faster` in turn."""

    def faster(self, endpoint: Endpoint) -> "SplitTwin":
        own = self.parts[endpoint]
        return replace(self, parts={**self.parts, endpoint: own.without("compute") or own})

    def replay(self, recording: Recording, slowdown: float) -> Run:
        endpoints, which = recording.plan.by_endpoint()
        runs = [self.parts[each].replay(recording.of_endpoint(each), slowdown) for each in endpoints]
        return joined(recording.plan, [np.flatnonzero(which == number) for number in range(len(runs))], runs)

    def play(self, plan: Plan) -> Run:
        """Each server plays what the servers before it have let through, until no stage's times change."""
        (endpoints, which), due_s = plan.by_endpoint(), plan.column("due_s").copy()
        if plan.concurrency:  # only an idle server's figures are asked for in this way
            due_s = _ALONE_S * pd.factorize(graph.openers(plan.rows))[0]
        staged, rows, edges = _staged(plan), unstaged(plan), graph.edges(plan.rows)
        parents, children = (side[staged[edges.children]] for side in edges)
        members = [np.flatnonzero(which == number) for number in range(len(endpoints))]
        played, ends_s = dict[int, tuple[Ints, Floats, Run]](), due_s.copy()
        for _ in range(int((plan.column("call") * staged).max()) + 1):
            for number in sorted(range(len(members)), key=lambda n: plan.column("call")[members[n]].min()):
                ids = members[number][np.argsort(due_s[members[number]], kind="stable")]
                if number in played and np.array_equal(played[number][1], due_s[ids]):
                    continue
                own = rows.iloc[ids].assign(due_s=due_s[ids]).reset_index(drop=True)
                run = self.parts[endpoints[number]].play(replace(plan, rows=own, concurrency=None))
                played[number], ends_s[ids] = (ids, due_s[ids], run), run.rows["end_s"].to_numpy(float)
                due_s[children] = -np.inf
                np.maximum.at(due_s, children, ends_s[parents] + plan.column("think_s")[children])
        return joined(plan, [each[0] for each in played.values()], [each[2] for each in played.values()])


def _staged(plan: Plan) -> Flags:
    staged: Flags = (plan.column("task") >= 0) & (plan.column("session") < 0) & ("think_s" in plan.rows)
    return staged


def unstaged(plan: Plan) -> pd.DataFrame:
    """Its rows, with the calls of pipelines as lone requests."""
    rows, staged = plan.rows, _staged(plan)
    return (
        rows.assign(task=rows["task"].mask(staged, -1), think_s=rows["think_s"].mask(staged)) if staged.any() else rows
    )


def joined(plan: Plan, ids: Sequence[Ints], runs: Sequence[Run]) -> Run:
    """One run of `plan`, from runs of those of its rows."""
    seen = pd.concat([run.rows[["due_s", *OBSERVED]].set_axis(own) for run, own in zip(runs, ids, strict=True)])

    def gaps() -> Iterator[Gaps]:
        for run, own in zip(runs, ids, strict=True):
            yield from (batch._replace(request_id=own[batch.request_id]) for batch in run.gaps())

    return Run(run_rows(planned_rows(plan), dict(seen.sort_index().items())), gaps, run_info(plan))  # type: ignore[arg-type]
