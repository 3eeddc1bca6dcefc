"""A step of a search, as the search reads it."""

from dataclasses import dataclass

from replayer.analysis.results import Step, Verdict
from replayer.analysis.samples import Samples
from replayer.core.tables import PLANNED_ENDINGS

_SHEDDING = 0.05


@dataclass(frozen=True)
class Trial:
    """A step, with the samples that pooling needs."""

    step: Step
    samples: dict[str, Samples]  # by SLO, and for ttft, itl and e2e

    @property
    def verdict(self) -> Verdict:
        """As a search reads it: a growing backlog fails, whatever the SLO."""
        step = self.step
        return "fail" if step.backlog_growing and step.verdict != "invalid" else step.verdict

    @property
    def failed_share(self) -> float:
        requests = self.step.requests
        return requests.failed / max(1, requests.ok + requests.failed)

    @property
    def whole(self) -> bool:
        """Whether it ran for as long as it was meant to."""
        return self.step.ending in PLANNED_ENDINGS

    @property
    def sound(self) -> bool:
        return self.verdict != "invalid" and self.whole and self.step.role not in ("warm-up", "probe")

    @property
    def saturated(self) -> bool:
        step = self.step
        behind = step.throughput_rps is not None and step.throughput_rps < 0.8 * step.rate_rps
        shedding = self.failed_share > _SHEDDING and step.requests.ok > 0
        return self.sound and (step.backlog_growing or shedding or (step.ending == "gave_up" and behind))
