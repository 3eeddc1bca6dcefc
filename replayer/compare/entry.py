"""A result as one of those that are compared."""

from functools import cached_property
from pathlib import Path

from replayer.analysis.results import CapacityResult, RunResult
from replayer.analysis.samples import tidy
from replayer.analysis.trial import Trial
from replayer.core.slo import parse_slos
from replayer.replay.reread import steps_of
from replayer.runners.steps import saved_trials


class Entry:
    """A candidate's result, under its name."""

    def __init__(self, name: str, result: CapacityResult | RunResult, excluded: str | None = None) -> None:
        """`excluded` says why it must not be ranked."""
        self.name, self.result, self.labels, self.excluded = name, result, result.manifest.labels, excluded
        self.replicas = result.manifest.server.replicas
        self.trials = [Trial(step, {}) for step in steps_of(result)]
        # What its search raised, if not the rate.
        self.axis = result.axis if result.kind == "capacity" and not result.axis.raises_rate else None

    @cached_property
    def trials_with_samples(self) -> list[Trial]:
        """From the saved rows, which is slow."""
        return saved_trials(Path(self.result), parse_slos(self.result.slo))

    def replica_level(self, level: float) -> float | None:
        """Replicas divide users among them, but not a prompt's length."""
        return tidy(level / (self.replicas if self.axis.name == "concurrency" else 1)) if self.axis else None
