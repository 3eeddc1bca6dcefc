"""The load from which a server's answers break. No twin predicts it, so it is found by bisection."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from replayer.analysis.results import Breakage, Step


class AnswerLimit(NamedTuple):
    sound: float | None  # the highest level below `broken` at which a busy period's answers held
    broken: float
    breakage: Breakage

    @property
    def middle(self) -> float:
        return math.sqrt(self.sound * self.broken) if self.sound else self.broken / 2


def answer_limit(steps: Sequence[Step]) -> AnswerLimit | None:
    checked = [(step, step.answers) for step in steps if step.answers and step.role not in ("warm-up", "probe")]
    failed = [(step.level, answers.breakage) for step, answers in checked if answers.breakage]
    if not failed:
        return None
    broken, breakage = min(failed, key=lambda each: each[0])
    held = (step.level for step, _ in checked if step.role == "busy" and step.verdict != "invalid")
    return AnswerLimit(max((level for level in held if level < broken), default=None), broken, breakage)
