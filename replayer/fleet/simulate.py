"""Many simulated replicas behind a router, in virtual time.

An engine is stepped only when a request reaches it or may leave it, so a request costs the same in a fleet of any size.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

import numpy as np

from replayer.core.tables import Outcome, Plan, Run
from replayer.fleet.control import Controller, Observation
from replayer.fleet.layout import Admission, Fleet, Loss
from replayer.fleet.routing import Door, Member, Pool
from replayer.runners.clients import GAUGE_SAMPLES, Clients
from replayer.simulator.engine import Engine, Request, StepSpan
from replayer.simulator.hardware import QUEUE_FULL, EngineConfig

LOST = "The replica was lost."
_STEP_BITS = 36  # each engine numbers its steps in a range of its own, so a request can move between them


class Size(NamedTuple):
    """The fleet from this time on."""

    time_s: float
    ready: int
    paid: int  # also those that are starting or draining


@dataclass(frozen=True)
class Simulation:
    run: Run
    sizes: list[Size]
    duration_s: float  # the plan's, or until its last request was due
    replica_seconds: float  # within that time, from each one's order until it had drained
    interrupted: int  # requests that were open on a replica when it was lost


def simulate(plan: Plan, config: EngineConfig, fleet: Fleet, controller: Controller | None = None) -> Simulation:
    play = _Play(plan, config, fleet, controller)
    play.run()
    members = play.members
    firsts = np.cumsum([0, *(member.engine.steps - (member.number << _STEP_BITS) for member in members)])
    spans = np.concatenate([[], *(np.frombuffer(member.spans) for member in members)]).reshape(
        -1, len(StepSpan._fields)
    )
    for member in members:
        del member.spans[:]
    run = play.clients.run(spans, lambda steps: firsts[steps >> _STEP_BITS] + (steps & (1 << _STEP_BITS) - 1))
    end_s = max(plan.duration_s, float(run.rows["due_s"].max()))
    paid_s = sum(min(member.gone_s, end_s) - min(member.ordered_s, end_s) for member in members)
    return Simulation(run, [size for size in play.sizes if size.time_s <= end_s], end_s, paid_s, play.interrupted)


class _Play:
    def __init__(self, plan: Plan, config: EngineConfig, fleet: Fleet, controller: Controller | None) -> None:
        self.clients = Clients(plan, config, fleet.timeout_s, self._arrive, self._abort)
        self.members: list[Member] = []
        self.sizes: list[Size] = []
        self.interrupted = 0
        self._plan, self._config, self._fleet, self._now_s = plan, config, fleet, 0.0
        self._pools = [Pool(fleet.router, config.max_num_seqs) for _ in fleet.replicas]
        self._pool_of = None if fleet.pool_of is None else fleet.pool_of.data
        self._door = fleet.admission and Door(plan, fleet.admission)
        self._queue_limit = (fleet.admission or Admission()).queue_limit
        self._paid: dict[Member, None] = {}
        self._hosts: dict[Request, Member] = {}
        self._answers: dict[Request, int] = {}  # the output tokens of those that a prefill pool has
        self._wakes: list[tuple[float, int]] = [(math.inf, -1)]  # a heap; an entry is stale unless it is `wake_s`
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = count()
        for pool, replicas in zip(self._pools, fleet.replicas, strict=True):
            for _ in range(replicas):
                self._order(pool, 0)
        self._record_size()
        self._at(0, self._sample)
        if fleet.loss:
            self._at(fleet.loss.at_s, partial(self._lose, fleet.loss))
        if controller:
            self._at(controller.interval_s, partial(self._control, controller, 1, 0))

    def run(self) -> None:
        clients, wakes, events, members = self.clients, self._wakes, self._events, self.members
        agenda, front_end_s, alarm_s = clients.agenda, self._config.front_end_s, 0.0
        while clients.open or agenda.next_s < math.inf or events[0][0] <= self._plan.duration_s:
            wake_s, arrival_s, event_s = wakes[0][0], agenda.next_s + front_end_s, events[0][0]
            if wake_s < arrival_s and wake_s < alarm_s and wake_s < event_s:
                member = members[heappop(wakes)[1]]
                if member.wake_s == wake_s:
                    self._now_s, member.wake_s = wake_s, math.inf
                    self._step(member, wake_s)
                    self._set_wake(member)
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

    def _step(self, member: Member, until_s: float) -> None:
        engine = member.engine
        member.spans.extend(engine.step(until_s))
        for request in engine.finished:
            self._release(request)
            if self._answers and (tokens := self._answers.pop(request, 1)) > 1 and not request.rejected:
                self._transfer(request, tokens)
            else:
                self.clients.finished(request)

    def _set_wake(self, member: Member) -> None:
        if (wake_s := member.engine.quiet_until_s()) != member.wake_s:
            member.wake_s = wake_s
            if wake_s < math.inf:
                heappush(self._wakes, (wake_s, member.number))

    def _catch_up(self, member: Member) -> None:
        """Take the steps that have begun by now. The caller sets its next wake."""
        while member.engine.next_step_s < self._now_s:
            self._step(member, self._now_s)

    def _arrive(self, request: Request) -> None:
        fleet, row = self._fleet, self.clients.open[request][0]
        if self._door and (refusal := self._door.refusal(row, request)):
            self.clients.fail(request, self._now_s, Outcome.REJECTED, refusal)
            return
        pool = self._pools[0 if self._pool_of is None else self._pool_of[row]]
        if fleet.spill_at is not None and (least := min(pool.loads, default=math.inf)) >= fleet.spill_at:
            pool = self._pools[-1] if min(self._pools[-1].loads, default=math.inf) < least else pool
        if fleet.transfer:
            self._answers[request], request.output_tokens = request.output_tokens, 1
        self._route(pool, request, self._queue_limit)

    def _route(self, pool: Pool, request: Request, queue_limit: int | None = None) -> None:
        member = None if pool.queue else pool.choose(request)
        if member:
            self._catch_up(member)
        if queue_limit is not None and pool.waiting_at(member) >= queue_limit:
            self._answers.pop(request, None)
            self.clients.fail(request, self._now_s, Outcome.REJECTED, QUEUE_FULL)
        elif member:
            self._place(member, request)
        else:
            pool.queue[request] = None
        if member:
            self._set_wake(member)

    def _place(self, member: Member, request: Request) -> None:
        request.arrival_s, request.order, request.ticket = self._now_s, -1, -1
        member.engine.add(request)
        self._hosts[request] = member
        member.held += 1
        member.pool.loads[member.seat] += 1

    def _release(self, request: Request) -> None:
        member = self._hosts.pop(request)
        member.held -= 1
        if member.seat >= 0:
            member.pool.loads[member.seat] -= 1
            if member.pool.queue:
                self._at(self._now_s, partial(self._dispatch, member.pool))
        elif not member.held:
            self._retire(member)

    def _dispatch(self, pool: Pool) -> None:
        while pool.queue and (member := pool.choose(next(iter(pool.queue)))):
            self._catch_up(member)
            self._place(member, pool.queue.popitem(last=False)[0])
            self._set_wake(member)

    def _abort(self, request: Request) -> None:
        if member := self._hosts.get(request):
            self._catch_up(member)
            if request in self._hosts:
                member.engine.abort(request)
                self._release(request)
            self._set_wake(member)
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
            if member in pool.starting:
                pool.starting.remove(member)
                pool.join(member)
                self._record_size()
                self._dispatch(pool)

        number = len(self.members)
        member = Member(number, pool, Engine(self._config, number << _STEP_BITS), self._now_s, self._now_s + delay_s)
        self.members.append(member)
        self._paid[member] = None
        pool.starting.append(member)
        if delay_s:
            self._record_size()
            self._at(member.ready_s, join)
        else:
            join()

    def _retire(self, member: Member) -> None:
        member.gone_s = self._now_s
        self._paid.pop(member, None)
        self._record_size()

    def _drain(self, member: Member) -> None:
        member.pool.leave(member)
        self._record_size()
        if not member.held:
            self._retire(member)

    def _record_size(self) -> None:
        while self.sizes and self.sizes[-1].time_s >= self._now_s:
            self.sizes.pop()
        self.sizes.append(Size(self._now_s, sum(len(pool.ready) for pool in self._pools), len(self._paid)))

    def _lose(self, loss: Loss) -> None:
        pool = self._pools[0]
        if not pool.ready:
            return
        self._catch_up_all()
        member = max(pool.ready, key=lambda each: each.held)
        self._drain(member)
        for request in [request for request, host in self._hosts.items() if host is member]:
            self.interrupted += 1
            member.engine.abort(request)
            self._release(request)
            if loss.retried:
                # The dead engine's queue may still list it, but is never stepped again. Its last step must be over.
                self._at(max(self._now_s, member.engine.now_s), partial(self._resume, pool, request))
            else:
                self._answers.pop(request, None)
                self.clients.fail(request, self._now_s, Outcome.CUT, LOST)
        member.wake_s = math.inf
        if loss.replaced_after_s is not None:
            self._order(pool, loss.replaced_after_s)

    def _resume(self, pool: Pool, request: Request) -> None:
        if request in self.clients.open:
            self._route(pool, request)

    def _catch_up_all(self) -> None:
        for member in list(self._paid):
            self._catch_up(member)
            self._set_wake(member)

    def _kv_usage(self, member: Member) -> float:
        return 1 - member.engine.free_blocks / self._config.kv_blocks

    def _sample(self) -> None:
        self._catch_up_all()
        engines = [member.engine for member in self.members]
        usages = [self._kv_usage(member) for pool in self._pools for member in pool.ready]
        waiting = sum(engine.waiting for engine in engines) + sum(len(pool.queue) for pool in self._pools)
        load = waiting, sum(engine.running for engine in engines), sum(usages) / max(len(usages), 1)
        counters = (sum(getattr(e, name) for e in engines) for name in ("preemptions", "cache_hits", "cache_queries"))
        self.clients.gauges.append((self._now_s, *load, *counters))
        self._at(self._now_s + max(max(self._plan.duration_s, self._now_s) / GAUGE_SAMPLES, 0.05), self._sample)

    def _control(self, controller: Controller, calls: int, closed_before: int) -> None:
        self._catch_up_all()
        pool, closed = self._pools[0], self.clients.closed
        wanted = controller.decide(
            Observation(
                self._now_s,
                [member.engine.waiting for member in pool.ready],
                [member.engine.running for member in pool.ready],
                [self._kv_usage(member) for member in pool.ready],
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
                self._drain(min(pool.ready, key=lambda each: each.held))
        self._at((calls + 1) * controller.interval_s, partial(self._control, controller, calls + 1, closed))
