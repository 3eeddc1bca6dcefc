"""Plays a search's steps on a real server: its deadline, its saved steps and its outages."""

import time
from collections.abc import Callable, Sequence

from replayer.capacity.answer_limit import AnswerLimit, answer_limit
from replayer.capacity.loads import Loads
from replayer.capacity.measurer import Spoiler, StoppedError
from replayer.capacity.recording import Recording
from replayer.client.tally import GiveUp
from replayer.core.slo import Slo
from replayer.core.tables import PLANNED_ENDINGS, Plan
from replayer.core.units import format_duration
from replayer.results.folder import step_folder
from replayer.results.manifest import Role
from replayer.results.store import load_run
from replayer.runners.session import IDLE_CHECK_S, Session
from replayer.runners.steps import Probe

_MOST_OUTAGE_S = 120.0  # time enough for a server to load its weights again
_STOPPING_S = 0.3  # a run learns of its deadline this late


class LiveStepRunner:
    def __init__(self, session: Session, slos: Sequence[Slo], loads: Loads, deadline: float) -> None:
        """`deadline` is by `time.monotonic`."""
        self.deadline, self.trials, self.outage = deadline, session.trials, False
        self.spoiled: dict[int, Spoiler] = {}
        self.on_progress: Callable[[], object] = lambda: None
        self._session, self._slos, self._loads = session, slos, loads
        self._first: float | None = None
        self.server_time_s = 0.0

    def left_s(self) -> float:
        return self.deadline - time.monotonic() - _STOPPING_S

    def play(self, role: Role, level: float, plan: Plan, limit_s: float, case: str | None = None) -> Recording:
        if self._first and (self.trials[-1].step.partial or plan.measured_s):
            self._session.drain(min(self.left_s() / 10, 30))
        self._first = self._first or time.monotonic()
        stop = GiveUp(until_s=max(min(limit_s, self.left_s()), 0))
        probe, is_rate = Probe(role, level, case=case), self._loads.axis.is_rate

        def idle_check_s() -> float:
            """A gate's cases need none: their answers are judged against the baseline's."""
            return 0.0 if case else min(IDLE_CHECK_S, self.left_s() / 4)

        step = self._session.play_step(
            probe, plan, self._slos, stop, is_rate=is_rate, drain=False, idle_check_s=idle_check_s
        ).step
        self.server_time_s = time.monotonic() - self._first
        if step.ending == "interrupted":
            raise KeyboardInterrupt
        if step.ending not in (*PLANNED_ENDINGS, "server_lost"):
            raise StoppedError
        run = load_run(step_folder(self._session.folder, step.number))
        return Recording(step.number, role, level, run, self._loads.workload)

    def spoil(self, recording: Recording, cause: Spoiler) -> None:
        self.spoiled[recording.number] = cause
        why = "The generator fell behind" if cause == "generator" else "Requests failed, perhaps in an outage"
        self._session.listener.note(f"{why}, so step {recording.number} does not count.")

    def wait_for_server(self) -> None:
        patience_s = max(min(_MOST_OUTAGE_S, self.left_s() / 2), 0)
        until, told = time.monotonic() + patience_s, False
        while not self._session.responds(max(until - time.monotonic(), 1)):
            if time.monotonic() > until or (self._session.started and self._session.started.has_ended):
                self.outage = True
                raise StoppedError
            if not told:
                self._session.listener.note(
                    f"The server is not answering. Waiting up to {format_duration(patience_s)} for it."
                )
            told = True
            time.sleep(0.25)

    def answer_limit(self) -> AnswerLimit | None:
        return answer_limit([trial.step for trial in self.trials])

    def progressed(self) -> None:
        self.on_progress()
