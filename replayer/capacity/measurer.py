"""What a search needs of a server, and the rules by which a step is spoiled and played again."""

import math
from collections.abc import Sequence
from typing import Literal, Protocol

from replayer.capacity.answer_limit import AnswerLimit
from replayer.capacity.recording import Recording
from replayer.core.slo import Slo
from replayer.core.tables import Plan
from replayer.results.manifest import Role

Spoiler = Literal["generator", "outage"]


class StoppedError(Exception):
    """The search cannot go on. What was measured stands."""


class StepRunner(Protocol):
    def left_s(self) -> float:
        """Of the time for which the server may be used."""

    def play(self, role: Role, level: float, plan: Plan, limit_s: float) -> Recording:
        """For at most `limit_s`, and never past the deadline."""

    def spoil(self, recording: Recording, cause: Spoiler) -> None: ...

    def wait_for_server(self) -> None:
        """Raises StoppedError unless the server answers again in good time."""

    def answer_limit(self) -> AnswerLimit | None: ...

    def progressed(self) -> None:
        """The search has a new estimate."""


class Measurer:
    def __init__(self, runner: StepRunner, slos: Sequence[Slo]) -> None:
        self.runner, self._slos = runner, slos
        self._fails_from = math.inf  # the lowest level at which failures came again in a repeat

    def measure(self, role: Role, level: float, plan: Plan, limit_s: float) -> Recording | None:
        """Failures count once they recur. None if time ran out, or the generator twice could not keep up."""
        runner, lags, failures = self.runner, 0, 0
        while lags < 2 and runner.left_s() > 0:
            recording = runner.play(role, level, plan, limit_s)
            if not recording.columns.size:
                return None
            if recording.lagged(self._slos):
                runner.spoil(recording, "generator")
                lags += 1
                continue
            outage = recording.shows_outage
            if not outage and (level >= self._fails_from / 1.2 or not self._has_failures(recording)):
                return recording
            if failures >= (2 if outage else 1):
                self._fails_from = min(self._fails_from, level)
                return recording
            runner.spoil(recording, "outage")
            runner.wait_for_server()
            failures += 1
        return None

    def _has_failures(self, recording: Recording) -> bool:
        allowed = min((slo.allowed for slo in self._slos), default=1.0)
        return int((recording.refused | recording.broken).sum()) > max(allowed * recording.columns.size, 1)
