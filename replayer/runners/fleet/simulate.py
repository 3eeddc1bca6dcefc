"""Many simulated replicas behind a router, in virtual time.

An engine is stepped only when a request reaches it or may leave it, so a request costs the same in a fleet of any size.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

import numpy as np
import pandas as pd

from replayer.analysis.judge import Judgement, judge
from replayer.analysis.samples import Columns, count_gaps
from replayer.core import graph
from replayer.core.outcome import Outcome
from replayer.core.slo import Slo
from replayer.core.tables import Plan, Run
from replayer.runners.clients import GAUGE_SAMPLES, Clients
from replayer.runners.fleet.layout import Admission, Controller, Fleet, FleetLoad, Loss
from replayer.runners.fleet.routing import AdmissionControl, FleetReplica, Pool
from replayer.simulator.engine import Request, StepSpan
from replayer.simulator.hardware import QUEUE_FULL, EngineConfig
from replayer.simulator.speculative import new_engine

LOST = "The replica was lost."
_STEP_BITS = 36  # each engine numbers its steps in a range of its own, so a request can move between them


class FleetSize(NamedTuple):
    """The fleet from this time on."""

    time_s: float
    ready: int
    paid: int  # also those that are starting or draining


@dataclass(frozen=True)
class Simulation:
    run: Run
    sizes: list[FleetSize]
    duration_s: float  # the plan's, or until its last request was due
    replica_seconds: float  # within that time, from each one's order until it had drained
    interrupted: int  # requests that were open on a replica when it was lost

    def judged(self, slos: Sequence[Slo]) -> tuple[Columns, Judgement]:
        itl_bounds_s = [slo.bound_s for slo in slos if slo.metric == "itl"]
        # Going through every gap is most of the time that judging takes.
        run = self.run if itl_bounds_s else replace(self.run, gaps=tuple)
        columns = Columns(run, run.rows["measured"].to_numpy(bool))
        return columns, judge(columns, count_gaps(columns, itl_bounds_s), slos)


def simulate(plan: Plan, config: EngineConfig, fleet: Fleet, controller: Controller | None = None) -> Simulation:
    simulator = _FleetSimulator(plan, config, fleet, controller)
    simulator.run()
    replicas = simulator.replicas
    firsts = np.cumsum([0, *(replica.engine.steps - (replica.number << _STEP_BITS) for replica in replicas)])
    spans = np.concatenate([[], *(np.frombuffer(each.spans) for each in replicas)]).reshape(-1, len(StepSpan._fields))
    for replica in replicas:
        del replica.spans[:]
    run = simulator.clients.run(spans, lambda steps: firsts[steps >> _STEP_BITS] + (steps & (1 << _STEP_BITS) - 1))
    run.rows["replica"] = pd.Categorical.from_codes(
        simulator.served_by, pd.Index([str(each.number + 1) for each in replicas])
    )
    end_s = max(plan.duration_s, float(run.rows["due_s"].max()))
    paid_s = sum(min(replica.gone_s, end_s) - min(replica.ordered_s, end_s) for replica in replicas)
    return Simulation(
        run, [size for size in simulator.sizes if size.time_s <= end_s], end_s, paid_s, simulator.interrupted
    )


class _FleetSimulator:
    def __init__(self, plan: Plan, config: EngineConfig, fleet: Fleet, controller: Controller | None) -> None:
        self.clients = Clients(plan, config, fleet.timeout_s, self._arrive, self._abort)
        self.replicas: list[FleetReplica] = []
        self.sizes: list[FleetSize] = []
        self.interrupted = 0
        self.served_by = np.full(len(plan.rows), -1)
        self._keys = graph.openers(plan.rows).data
        self._plan, self._config, self._fleet, self._now_s = plan, config, fleet, 0.0
        self._pools = [Pool(fleet.router, config.max_num_seqs) for _ in fleet.replicas]
        self._pool_of = None if fleet.pool_of is None else fleet.pool_of.data
        self._admission = fleet.admission and AdmissionControl(plan, fleet.admission)
        self._queue_limit = (fleet.admission or Admission()).queue_limit
        self._paid: dict[FleetReplica, None] = {}
        self._hosts: dict[Request, FleetReplica] = {}
        self._answers: dict[Request, int] = {}  # the output tokens of those that a prefill pool has
        self._wakes: list[tuple[float, int]] = [(math.inf, -1)]  # a heap; an entry is stale unless it is `wake_s`
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = count()
        for pool, size in zip(self._pools, fleet.replicas, strict=True):
            for _ in range(size):
                self._order(pool, 0)
        self._record_size()
        self._at(0, self._sample)
        if fleet.loss:
            self._at(fleet.loss.at_s, partial(self._lose, fleet.loss))
        if controller:
            self._at(controller.interval_s, partial(self._control, controller, 1, 0))

    def run(self) -> None:
        clients, wakes, events, replicas = self.clients, self._wakes, self._events, self.replicas
        agenda, front_end_s, alarm_s = clients.agenda, self._config.front_end_s, 0.0
        while clients.open or agenda.next_s < math.inf or events[0][0] <= self._plan.duration_s:
            wake_s, arrival_s, event_s = wakes[0][0], agenda.next_s + front_end_s, events[0][0]
            if wake_s < arrival_s and wake_s < alarm_s and wake_s < event_s:
                replica = replicas[heappop(wakes)[1]]
                if replica.wake_s == wake_s:
                    self._now_s, replica.wake_s = wake_s, math.inf
                    self._step(replica, wake_s)
                    self._set_wake(replica)
            elif arrival_s <= alarm_s and arrival_s < event_s:
                self._now_s = arrival_s
                clients.send()
                alarm_s = clients.next_alarm_s()  # early, if its request ends before the next is sent
            elif alarm_s < event_s:
                if clients.next_alarm_s() <= alarm_s:
                    self._now_s = alarm_s
                    clients.alarm()
                alarm_s = clients.next_alarm_s()
            else:
                self._now_s = event_s
                heappop(events)[2]()

    def _at(self, time_s: float, act: Callable[[], None]) -> None:
        heappush(self._events, (time_s, next(self._numbers), act))

    def _step(self, replica: FleetReplica, until_s: float) -> None:
        engine = replica.engine
        replica.spans.extend(engine.step(until_s))
        for request in engine.finished:
            self._release(request)
            if self._answers and (tokens := self._answers.pop(request, 1)) > 1 and not request.rejected:
                self._transfer(request, tokens)
            else:
                self.clients.finished(request)

    def _set_wake(self, replica: FleetReplica) -> None:
        if (wake_s := replica.engine.quiet_until_s()) != replica.wake_s:
            replica.wake_s = wake_s
            if wake_s < math.inf:
                heappush(self._wakes, (wake_s, replica.number))

    def _catch_up(self, replica: FleetReplica) -> None:
        """Take the steps that have begun by now. The caller sets its next wake."""
        while replica.engine.next_step_s < self._now_s:
            self._step(replica, self._now_s)

    def _arrive(self, request: Request) -> None:
        fleet, row = self._fleet, self.clients.open[request][0]
        if self._admission and (refusal := self._admission.refusal(row, request)):
            self.clients.fail(request, self._now_s, Outcome.REJECTED, refusal)
            return
        pool = self._pools[0 if self._pool_of is None else self._pool_of[row]]
        if fleet.spill_at is not None and (least := min(pool.loads, default=math.inf)) >= fleet.spill_at:
            pool = self._pools[-1] if min(self._pools[-1].loads, default=math.inf) < least else pool
        if fleet.transfer:
            self._answers[request], request.output_tokens = request.output_tokens, 1
        self._route(pool, request, self._queue_limit)

    def _route(self, pool: Pool, request: Request, queue_limit: int | None = None) -> None:
        replica = None if pool.queue else self._choose(pool, request)
        if replica:
            self._catch_up(replica)
        if queue_limit is not None and pool.waiting_at(replica) >= queue_limit:
            self._answers.pop(request, None)
            self.clients.fail(request, self._now_s, Outcome.REJECTED, QUEUE_FULL)
        elif replica:
            self._place(replica, request)
        else:
            pool.queue[request] = None
        if replica:
            self._set_wake(replica)

    def _choose(self, pool: Pool, request: Request) -> FleetReplica | None:
        row, placed = self.clients.open[request][0], self._fleet.placed
        return pool.choose(request, self._keys[row]) if placed is None else pool.ready[int(placed[row])]

    def _place(self, replica: FleetReplica, request: Request) -> None:
        self.served_by[self.clients.open[request][0]] = replica.number
        request.arrival_s, request.order, request.ticket = self._now_s, -1, -1
        replica.engine.add(request)
        self._hosts[request] = replica
        replica.open_requests += 1
        replica.pool.loads[replica.index] += 1

    def _release(self, request: Request) -> None:
        replica = self._hosts.pop(request)
        replica.open_requests -= 1
        if replica.index >= 0:
            replica.pool.loads[replica.index] -= 1
            if replica.pool.queue:
                self._at(self._now_s, partial(self._dispatch, replica.pool))
        elif not replica.open_requests:
            self._retire(replica)

    def _dispatch(self, pool: Pool) -> None:
        while pool.queue and (replica := self._choose(pool, next(iter(pool.queue)))):
            self._catch_up(replica)
            self._place(replica, pool.queue.popitem(last=False)[0])
            self._set_wake(replica)

    def _abort(self, request: Request) -> None:
        if replica := self._hosts.get(request):
            self._catch_up(replica)
            if request in self._hosts:
                replica.engine.abort(request)
                self._release(request)
            self._set_wake(replica)
        self._answers.pop(request, None)
        for pool in self._pools:
            pool.queue.pop(request, None)

    def _transfer(self, request: Request, output_tokens: int) -> None:
        def land() -> None:
            if request in self.clients.open:
                self._route(self._pools[-1], request)

        cost = self._fleet.transfer
        assert cost
        self._at(request.end_s + cost.fixed_s + cost.token_s * request.prompt_tokens, land)
        request.output_tokens, request.end_s, request.loaded, request.path = output_tokens, math.inf, True, ()

    def _order(self, pool: Pool, delay_s: float) -> None:
        def join() -> None:
            if replica in pool.starting:
                pool.starting.remove(replica)
                pool.join(replica)
                self._record_size()
                self._dispatch(pool)

        number = len(self.replicas)
        config = self._config.slowed(next(iter(self._fleet.slowdowns[number:]), 1))
        replica = FleetReplica(
            number, pool, new_engine(config, number << _STEP_BITS), self._now_s, self._now_s + delay_s
        )
        self.replicas.append(replica)
        self._paid[replica] = None
        pool.starting.append(replica)
        if delay_s:
            self._record_size()
            self._at(replica.ready_s, join)
        else:
            join()

    def _retire(self, replica: FleetReplica) -> None:
        replica.gone_s = self._now_s
        self._paid.pop(replica, None)
        self._record_size()

    def _drain(self, replica: FleetReplica) -> None:
        replica.pool.leave(replica)
        self._record_size()
        if not replica.open_requests:
            self._retire(replica)

    def _record_size(self) -> None:
        while self.sizes and self.sizes[-1].time_s >= self._now_s:
            self.sizes.pop()
        self.sizes.append(FleetSize(self._now_s, sum(len(pool.ready) for pool in self._pools), len(self._paid)))

    def _lose(self, loss: Loss) -> None:
        pool = self._pools[0]
        if not pool.ready:
            return
        self._catch_up_all()
        replica = max(pool.ready, key=lambda each: each.open_requests)
        self._drain(replica)
        for request in [request for request, host in self._hosts.items() if host is replica]:
            self.interrupted += 1
            replica.engine.abort(request)
            self._release(request)
            if loss.retried:
                # The dead engine's queue may still list it, but is never stepped again. Its last step must be over.
                self._at(max(self._now_s, replica.engine.now_s), partial(self._resume, pool, request))
            else:
                self._answers.pop(request, None)
                self.clients.fail(request, self._now_s, Outcome.CUT, LOST)
        replica.wake_s = math.inf
        if loss.replaced_after_s is not None:
            self._order(pool, loss.replaced_after_s)

    def _resume(self, pool: Pool, request: Request) -> None:
        if request in self.clients.open:
            self._route(pool, request)

    def _catch_up_all(self) -> None:
        for replica in list(self._paid):
            self._catch_up(replica)
            self._set_wake(replica)

    def _kv_usage(self, replica: FleetReplica) -> float:
        return 1 - replica.engine.free_blocks / self._config.kv_blocks

    def _sample(self) -> None:
        self._catch_up_all()
        engines = [replica.engine for replica in self.replicas]
        usages = [self._kv_usage(replica) for pool in self._pools for replica in pool.ready]
        waiting = sum(engine.waiting for engine in engines) + sum(len(pool.queue) for pool in self._pools)
        load = waiting, sum(engine.running for engine in engines), sum(usages) / max(len(usages), 1)
        counters = (sum(getattr(e, name) for e in engines) for name in ("preemptions", "cache_hits", "cache_queries"))
        self.clients.gauges.append((self._now_s, *load, *counters))
        self._at(self._now_s + max(max(self._plan.duration_s, self._now_s) / GAUGE_SAMPLES, 0.05), self._sample)

    def _control(self, controller: Controller, calls: int, closed_before: int) -> None:
        self._catch_up_all()
        pool, closed = self._pools[0], self.clients.closed
        wanted = controller.decide(
            FleetLoad(
                self._now_s,
                [replica.engine.waiting for replica in pool.ready],
                [replica.engine.running for replica in pool.ready],
                [self._kv_usage(replica) for replica in pool.ready],
                closed - closed_before,
            )
        )
        more = max(wanted.replicas, 0) - len(pool.ready) - len(pool.starting)
        for i in range(more):
            self._order(pool, wanted.ready_after_s[min(i, len(wanted.ready_after_s) - 1)])
        for _ in range(-more):
            if pool.starting:
                pool.starting.remove(latest := max(pool.starting, key=lambda each: each.ready_s))
                self._retire(latest)
            else:
                self._drain(min(pool.ready, key=lambda each: each.open_requests))
        self._at((calls + 1) * controller.interval_s, partial(self._control, controller, calls + 1, closed))
