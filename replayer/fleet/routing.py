"""A pool of simulated replicas, the choice among them, and what is refused at the door."""

import math
from array import array
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

from replayer.core.tables import Plan
from replayer.fleet.layout import Admission, Router
from replayer.simulator.engine import Engine, Request

QUOTA_BURST_S = 10  # a tenant may save up this much of its quota
_KNOWN_PREFIXES = 500_000
_SLACK, _SLACK_REQUESTS = 1.25, 2  # how much busier than the idlest a replica may be, and still get its own prefixes


@dataclass(slots=True, eq=False)
class Member:
    """One replica."""

    number: int
    pool: "Pool"
    engine: Engine
    ordered_s: float
    ready_s: float
    gone_s: float = math.inf
    wake_s: float = math.inf  # when its engine must next be stepped
    seat: int = -1  # its place in the pool, while it takes requests
    held: int = 0  # open requests
    spans: "array[float]" = field(default_factory=lambda: array("d"))


class Pool:
    def __init__(self, router: Router, slots: int) -> None:
        self.ready: list[Member] = []
        self.starting: list[Member] = []
        self.loads: list[int] = []  # `held` of each that is ready, as a list since that is searched much faster
        self.queue: OrderedDict[Request, None] = OrderedDict()  # those that no replica can take yet
        self._router, self._turn = router, -1
        self._slots = slots if router == "central-queue" else math.inf
        self._homes: OrderedDict[Hashable, Member] = OrderedDict()

    def join(self, member: Member) -> None:
        member.seat = len(self.ready)
        self.ready.append(member)
        self.loads.append(member.held)

    def leave(self, member: Member) -> None:
        del self.ready[member.seat], self.loads[member.seat]
        member.seat = -1
        for seat, other in enumerate(self.ready):
            other.seat = seat

    def choose(self, request: Request) -> Member | None:
        loads = self.loads
        if not loads:
            return None
        if self._router == "round-robin":
            self._turn = (self._turn + 1) % len(loads)
            return self.ready[self._turn]
        if (least := min(loads)) >= self._slots:
            return None
        idlest = self.ready[loads.index(least)]
        return self._by_prefix(request, idlest) if request.path and self._router == "prefix-aware" else idlest

    def waiting_at(self, member: Member | None) -> float:
        """Those ahead of a new request: at its replica, or for each replica if the router must hold it."""
        if member:
            return member.engine.waiting + len(member.engine.incoming)
        return len(self.queue) / max(len(self.ready), 1)

    def _by_prefix(self, request: Request, idlest: Member) -> Member:
        """The replica that was last sent the longest part of this prompt, unless it is too busy."""
        homes = self._homes
        home = next((homes[key] for key, _ in reversed(request.path) if key in homes), idlest)
        if home.seat < 0 or home.held > idlest.held * _SLACK + _SLACK_REQUESTS:
            home = idlest
        for key, _ in request.path:
            homes[key] = home
            homes.move_to_end(key)
        while len(homes) > _KNOWN_PREFIXES:
            homes.popitem(last=False)
        return home


class Door:
    """Token caps, and a token bucket for each tenant that has a quota."""

    def __init__(self, plan: Plan, admission: Admission) -> None:
        self._cap = admission.token_cap or math.inf
        self._rates_rps = list(admission.quotas_rps.values())
        self._bucket_of = plan.by_label("tenant", {name: i for i, name in enumerate(admission.quotas_rps)}, -1).data
        self._full_s = [-math.inf] * len(self._rates_rps)  # when each bucket will be full again

    def refusal(self, row: int, request: Request) -> str | None:
        if request.prompt_tokens + request.output_tokens > self._cap:
            return "The request is over the token cap."
        if (bucket := self._bucket_of[row]) >= 0:
            cost_s = 1 / self._rates_rps[bucket]
            owed_s = max(self._full_s[bucket] - request.arrival_s, 0) + cost_s
            if owed_s > max(QUOTA_BURST_S, cost_s):
                return "The tenant is over its quota."
            self._full_s[bucket] = request.arrival_s + owed_s
        return None
