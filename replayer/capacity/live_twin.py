"""A twin for live audio. Each session brings work at a steady pace, and what the server cannot keep up with waits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from replayer.analysis.results import Limit
from replayer.capacity.recording import Recording
from replayer.core.outcome import Outcome
from replayer.core.settings import Replica
from replayer.core.tables import Floats, Plan, Run, planned_rows, run_info, run_rows
from replayer.workload.agenda import Agenda

_METRICS = ("ttft", "final", "lag")
_PLACES = np.linspace(0.1, 1, 10)  # in a session, for the mean lag


def _load(due_s: Floats, audio_s: Floats, sessions: float) -> tuple[Floats, Floats]:
    """For each metric and session: the sessions that are speaking, and the seconds of work that wait."""
    order = np.argsort(edges_s := np.append(due_s, due_s + audio_s), kind="stable")
    times_s, speaking = edges_s[order], np.cumsum(np.where(order < len(due_s), 1, -1))
    surplus_s = np.append(0, np.cumsum((speaking[:-1] / sessions - 1) * np.diff(times_s)))
    waiting_s = surplus_s - np.minimum.accumulate(surplus_s)
    moments_s = due_s[:, None] + audio_s[:, None] * (_PLACES - 1e-6)
    each = speaking[np.searchsorted(times_s, moments_s, "right") - 1], np.interp(moments_s, times_s, waiting_s)
    counts, waits_s = (np.array([values[:, 0], values[:, -1], values.mean(axis=1)]) for values in each)
    return counts, waits_s


@dataclass(frozen=True, eq=False)
class LiveTwin:
    sessions: float  # that it keeps up with
    costs: Floats  # for each metric: its idle value, and what each session that is speaking adds
    factors: Floats  # measured over expected, for each metric and session
    timeout_s: float
    replica: Replica
    misfit: float

    def play(self, plan: Plan) -> Run:
        return self._play(plan, self.factors[:, np.arange(len(plan.rows)) % self.factors.shape[1]], 1)

    def replay(self, recording: Recording, slowdown: float) -> Run:
        return self._play(
            recording.plan, self.factors[:, np.arange(recording.columns.size) % self.factors.shape[1]], slowdown
        )

    def without(self, limit: Limit) -> "LiveTwin | None":
        return replace(self, sessions=2 * self.sessions, costs=self.costs * [1, 0.5]) if limit == "compute" else None

    def _play(self, plan: Plan, factors: Floats, slowdown: float) -> Run:
        due_s, audio_s = plan.column("due_s"), plan.column("audio_s")
        if plan.concurrency or "think_s" in plan.rows:
            agenda, stretch = Agenda(plan), max((plan.concurrency or 0) * slowdown / self.sessions, 1)
            while (now_s := agenda.next_s) < math.inf:
                agenda.ended(i := agenda.pop(), now_s + audio_s[i] * stretch + self.costs[1, 0])
            due_s = np.array(agenda.due_s)
        counts, waits_s = _load(due_s, audio_s, self.sessions / slowdown)
        first_s, final_s, lag_s = (self.costs[:, :1] + self.costs[:, 1:] * counts) * factors * slowdown + waits_s
        observed = {
            **dict.fromkeys(("due_s", "sent_s"), due_s),
            "first_token_s": due_s + first_s,
            "end_s": due_s + audio_s + final_s,
            "lag_s": lag_s,
            "outcome": np.where(audio_s + final_s > self.timeout_s, Outcome.TIMEOUT.value, Outcome.OK.value),
        }
        return Run(run_rows(planned_rows(plan), observed), tuple, run_info(plan))


def fit_live(recordings: Sequence[Recording], known: Replica, timeout_s: float) -> LiveTwin:
    from scipy.optimize import nnls

    seen_s = np.hstack([[each.columns.measured(metric) for metric in _METRICS] for each in recordings])
    ok = np.concatenate([each.columns.ok for each in recordings])
    # Probes are short, so their first text and lag are unlike the workload's.
    replayed = ok & np.concatenate([np.full(each.columns.size, each.role != "probe") for each in recordings])
    usable = ~np.isnan(seen_s) & [
        replayed if replayed.sum() >= 10 else ok,
        ok,
        replayed if replayed.sum() >= 10 else ok,
    ]

    def fitted(sessions: float) -> LiveTwin:
        loads = (_load(each.columns.due_s, each.columns["audio_s"], sessions) for each in recordings)
        counts, waits_s = (np.hstack(side) for side in zip(*loads, strict=True))
        costs = np.zeros((len(_METRICS), 2))
        for m, own in enumerate(usable):
            weights, lines = 1 / (seen_s[m, own] + 0.05), np.column_stack([np.ones(own.sum()), counts[m, own]])
            costs[m] = nnls(lines * weights[:, None], (seen_s - waits_s)[m, own] * weights)[0] if own.any() else 0
        idle_s = costs[:, :1] + costs[:, 1:] * counts
        errors = np.abs(np.log((idle_s + waits_s + 0.01) / (seen_s.clip(min=0) + 0.01)))
        calm = usable[0] & (waits_s[1] < 0.1 * idle_s[1])
        factors = np.nan_to_num((seen_s - waits_s) / idle_s.clip(min=1e-6), nan=1).clip(0, 20)[:, calm]
        return LiveTwin(
            sessions, costs, factors if calm.any() else np.ones((3, 1)), timeout_s, known, float(errors[1, ok].mean())
        )

    most = max(each.in_flight.max(initial=0) for each in recordings) + 1
    best = min(map(fitted, np.geomspace(1.5 * most, 0.5, 40)), key=lambda twin: twin.misfit)
    return min(map(fitted, best.sessions * np.geomspace(1.15, 0.87, 15)), key=lambda twin: twin.misfit)
