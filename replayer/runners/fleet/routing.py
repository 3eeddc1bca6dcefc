"""A pool of simulated replicas, the choice among them, and admission control."""

import math
import random
from array import array
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

from replayer.core.settings import Router
from replayer.core.tables import Plan
from replayer.runners.fleet.layout import Admission
from replayer.simulator.engine import Engine, Request

QUOTA_BURST_S = 10  # a tenant may save up this much of its quota
_KNOWN_PREFIXES = 500_000
_SLACK, _SLACK_REQUESTS = 1.25, 2  # how much busier than the idlest a replica may be, and still get its own prefixes


@dataclass(slots=True, eq=False)
class FleetReplica:
    number: int
    pool: "Pool"
    engine: Engine
    ordered_s: float
    ready_s: float
    gone_s: float = math.inf
    wake_s: float = math.inf  # when its engine must next be stepped
    index: int = -1  # its place in the pool, while it takes requests
    open_requests: int = 0
    spans: "array[float]" = field(default_factory=lambda: array("d"))


class Pool:
    def __init__(self, router: Router, slots: int) -> None:
        self._joined: list[FleetReplica] = []  # also those that have left
        self.ready: list[FleetReplica] = []
        self.starting: list[FleetReplica] = []
        self.loads: list[int] = []  # `open_requests` of each that is ready: a list is searched much faster
        self.queue: OrderedDict[Request, None] = OrderedDict()  # those that no replica can take yet
        self._router, self._turn = router, -1
        self._random = random.Random(0)
        self._slots = slots if router == "central-queue" else math.inf
        self._owners: OrderedDict[Hashable, FleetReplica] = OrderedDict()

    def join(self, replica: FleetReplica) -> None:
        replica.index = len(self.ready)
        self.ready.append(replica)
        self._joined.append(replica)
        self.loads.append(replica.open_requests)

    def leave(self, replica: FleetReplica) -> None:
        del self.ready[replica.index], self.loads[replica.index]
        replica.index = -1
        for index, other in enumerate(self.ready):
            other.index = index

    def choose(self, request: Request, key: int) -> FleetReplica | None:
        """`key` is the same throughout a task or session."""
        loads = self.loads
        if not loads:
            return None
        if self._router == "round-robin":
            self._turn = (self._turn + 1) % len(loads)
            return self.ready[self._turn]
        if self._router == "random":
            return self._random.choice(self.ready)
        if self._router == "session-hash":
            return self._by_hash(key)
        if (least := min(loads)) >= self._slots:
            return None
        idlest = self.ready[loads.index(least)]
        return self._by_prefix(request, idlest) if request.path and self._router == "prefix-aware" else idlest

    def waiting_at(self, replica: FleetReplica | None) -> float:
        """Those ahead of a new request: at its replica, or for each replica if the router must hold it."""
        if replica:
            return replica.engine.waiting + len(replica.engine.incoming)
        return len(self.queue) / max(len(self.ready), 1)

    def _by_hash(self, key: int) -> FleetReplica:
        """A jump consistent hash (Lamping and Veach): a session moves only to a new replica, or off one that left."""
        draw = random.Random(key).random
        while True:
            place = jump = 0
            while jump < len(self._joined):
                place, jump = jump, int((jump + 1) / (1 - draw()))
            if self._joined[place].index >= 0:
                return self._joined[place]

    def _by_prefix(self, request: Request, idlest: FleetReplica) -> FleetReplica:
        """The replica that was last sent the longest part of this prompt, unless it is too busy."""
        owners = self._owners
        owner = next((owners[key] for key, _ in reversed(request.path) if key in owners), idlest)
        if owner.index < 0 or owner.open_requests > idlest.open_requests * _SLACK + _SLACK_REQUESTS:
            owner = idlest
        for key, _ in request.path:
            owners[key] = owner
            owners.move_to_end(key)
        while len(owners) > _KNOWN_PREFIXES:
            owners.popitem(last=False)
        return owner


class AdmissionControl:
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
