"""Plays a search's steps on a simulated server, whose clock is the load's own time plus the search's CPU time."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from msgspec import structs

from replayer.capacity import conclusion, limit
from replayer.capacity.budget import budget_s, effort_within, reserve_s
from replayer.capacity.conclusion import Conclusion
from replayer.capacity.loads import Loads
from replayer.capacity.measurer import Spoiler
from replayer.capacity.recording import Recording
from replayer.capacity.search import CapacitySearch
from replayer.capacity.twins import KnownServer
from replayer.core.outcome import Outcome
from replayer.core.settings import Replica
from replayer.core.slo import parse_slos
from replayer.core.tables import Ending, Gaps, Plan, Run
from replayer.results.manifest import Role
from replayer.workload.scenario import Scenario

_BETWEEN_STEPS_S = 0.3


class SimulatedStepRunner:
    def __init__(
        self, server: Callable[[Plan, float], Run], workload: Plan, seconds: float, *, cpu: bool = True
    ) -> None:
        """`server` is also told how long it has been in use. Without `cpu`, a search repeats exactly."""
        self._server, self._workload, self.deadline_s = server, workload, seconds
        self._cpu, self._cpu_from, self._played_s, self.recordings = cpu, time.process_time(), 0.0, list[Recording]()

    @property
    def spent_s(self) -> float:
        return self._played_s + self._cpu * (time.process_time() - self._cpu_from)

    def left_s(self) -> float:
        return self.deadline_s - self.spent_s

    def play(self, role: Role, level: float, plan: Plan, limit_s: float) -> Recording:
        limit_s, began = min(limit_s, self.left_s()), time.process_time()
        run = self._server(_one_at_a_time(plan) if plan.concurrency == 1 else plan, self.spent_s)
        if plan.concurrency == 1:
            run = _back_to_back(run)
        end_s = float(run.rows["end_s"][plan.measured].max())
        run = _until(run, min(end_s, limit_s), "complete" if end_s <= limit_s else "deadline")
        self._played_s += min(end_s, limit_s) + _BETWEEN_STEPS_S
        self._cpu_from += time.process_time() - began
        self.recordings.append(Recording(len(self.recordings) + 1, role, level, run, self._workload))
        return self.recordings[-1]

    def spoil(self, recording: Recording, cause: Spoiler) -> None:
        pass

    def wait_for_server(self) -> None:
        pass

    def answer_limit(self) -> None:
        """It makes no text."""

    def progressed(self) -> None:
        pass


def _one_at_a_time(plan: Plan) -> Plan:
    """For servers that know only an open loop."""
    rows = plan.rows.drop(columns=["session", "think_s"], errors="ignore")
    return replace(
        plan, rows=rows.assign(due_s=1e4 * np.arange(len(rows))), duration_s=1e4 * len(rows), concurrency=None
    )


def _back_to_back(run: Run) -> Run:
    rows = run.rows
    took_s = rows["end_s"] - rows["due_s"] + 1e-3
    shift_s = took_s.cumsum() - took_s - rows["due_s"]
    times = {name: rows[name] + shift_s for name in ("due_s", "sent_s", "first_token_s", "end_s")}
    return replace(run, rows=rows.assign(**times), info=structs.replace(run.info, concurrency=1), metrics=None)


def _until(run: Run, end_s: float, ending: Ending) -> Run:
    """What a client that hung up then would have seen."""
    rows = run.rows
    cut, unsent = rows["end_s"] > end_s, rows["due_s"] > end_s
    outcomes = rows["outcome"].astype(str).mask(cut, Outcome.UNFINISHED.value).mask(unsent, Outcome.NOT_SENT.value)
    rows = rows.assign(
        outcome=outcomes.astype("category"),
        end_s=rows["end_s"].clip(upper=end_s).mask(unsent, math.nan),
        first_token_s=rows["first_token_s"].mask(rows["first_token_s"] > end_s),
        **{name: rows[name].mask(cut) for name in ("prompt_tokens", "completion_tokens", "max_gap_s", "queue_s")},
    )
    ok = np.flatnonzero(outcomes == Outcome.OK)

    def gaps() -> list[Gaps]:
        kept = []
        for batch in run.gaps():
            own, sizes = np.isin(batch.request_id, ok), np.diff(batch.offsets)
            kept.append(
                Gaps(batch.request_id[own], np.append(0, sizes[own].cumsum()), batch.gaps_us[np.repeat(own, sizes)])
            )
        return kept

    metrics = None if run.metrics is None else run.metrics[run.metrics["time_s"] <= end_s]
    return Run(rows, gaps, structs.replace(run.info, ending=ending), metrics)


def simulated_search(
    scenario: Scenario, server: Callable[[Plan, float], Run], *, cpu: bool = False
) -> tuple[Conclusion, SimulatedStepRunner]:
    slos, loads, seconds = parse_slos(scenario.slo_texts), Loads(scenario, {}, None), budget_s(scenario.search)
    runner = SimulatedStepRunner(server, loads.workload, seconds - reserve_s(seconds), cpu=cpu)
    effort, known = (
        effort_within(seconds, loads, slos, scenario.search),
        KnownServer(Replica(), 600, needs_warming=False),
    )
    search = CapacitySearch(loads, slos, scenario.search, effort, known, runner, scenario.seed)
    search.run()
    return conclusion.of_search(search, limit.of_search(search, precise=True), explain=not cpu), runner
