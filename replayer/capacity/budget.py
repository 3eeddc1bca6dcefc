"""How a search's time, and the twin's work, follow from --budget and --effort."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from replayer.capacity.loads import Loads
from replayer.core.errors import InputError
from replayer.core.settings import Search
from replayer.core.slo import Slo, sample_share
from replayer.core.units import parse_duration


class Effort(NamedTuple):
    budget_s: float
    steps: int
    small: int  # requests that the twin plays for the curve, and to choose periods
    large: int  # and for the limit itself


EFFORTS = {
    "quick": Effort(300, 8, 5_000, 20_000),
    "standard": Effort(600, 12, 12_000, 200_000),
    "thorough": Effort(3600, 24, 30_000, 600_000),
}


def sized(effort: Effort, loads: Loads, slos: Sequence[Slo], settings: Search) -> Effort:
    """With requests enough for each SLO's percentile."""
    rows = loads.workload.rows
    needed = max(20 * slo.least_samples / max(sample_share(slo, slos, rows), 1e-3) for slo in slos)
    # A call takes the twin twice as long. And a cache that thrashes may never recover, so in a sample of many hours
    # one rare burst would decide the capacity.
    if loads.has_agents:
        effort = effort._replace(small=effort.small // 2, large=min(effort.large, 2 * effort.small))
    small = max(effort.small * (2 if loads.recorded else 1), min(round(needed), 100_000), len(rows) * settings.whole)
    return effort._replace(small=small, large=max(effort.large, small))


def budget_s(settings: Search) -> float:
    if settings.budget is None:
        return EFFORTS[settings.effort].budget_s
    if not (seconds := parse_duration(settings.budget, "--budget")):
        raise InputError("--budget must be above zero.")
    return seconds


def effort_within(seconds: float, loads: Loads, slos: Sequence[Slo], settings: Search) -> Effort:
    """The twin's own work counts against the budget, so a short one gets smaller samples."""
    effort = EFFORTS[settings.effort]
    share = min(seconds / effort.budget_s, 1)
    small, steps = max(round(effort.small * share**0.5), 2_500), max(round(effort.steps * share**0.25), 4)
    return sized(Effort(seconds, steps, small, round(effort.large * share**1.2)), loads, slos, settings)


def reserve_s(seconds: float) -> float:
    """Of a budget, for the start of the process and the reports."""
    return min(0.25 * seconds, 9 + 0.02 * seconds)


def deadline(began: float, seconds: float, waited_s: float) -> float:
    """By `time.monotonic`. Waiting for the server to start, or long over a large trace, is no use of the server."""
    return max(began + waited_s, time.monotonic() - seconds / 5) + seconds - reserve_s(seconds)
