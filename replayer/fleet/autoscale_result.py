"""What the replay of a scaling policy found."""

from replayer.analysis.results import Check, Verdict
from replayer.core.records import Record


class Showing(Record, frozen=True, kw_only=True):
    """How one fleet did."""

    verdict: Verdict
    checks: tuple[Check, ...]
    attainment: float | None  # the share of requests that met every bound
    replica_hours: float
    gpu_hours: float
    fewest_replicas: int
    most_replicas: int


class Moment(Record, frozen=True, kw_only=True):
    """Means, from this time until the next moment's."""

    time_s: float
    demand_rps: float
    replicas: float  # paid for
    serving: float
    missed_share: float | None


class PolicyReplay(Record, frozen=True, kw_only=True):
    answer: str
    simulated: bool = True
    requests: int
    duration_s: float
    autoscaled: Showing
    fixed: Showing
    cold_starts: int
    timeline: tuple[Moment, ...]
    notes: tuple[str, ...] = ()
