"""Play a plan against the simulated engine in virtual time, and record what a client would have seen."""

import math
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from heapq import heappop, heappush
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd

from replayer.core.tables import Flags, Floats, Outcome, Plan, Run, planned_rows, run_info, run_rows
from replayer.simulator.cache import Path
from replayer.simulator.engine import Engine, Request, Span
from replayer.simulator.hardware import BLOCK_TOKENS, QUEUE_FULL, EngineConfig
from replayer.simulator.tokens import TokenTimes
from replayer.workload.agenda import Agenda

_GAUGE_SAMPLES = 400
_GAUGES = ("time_s", "waiting", "running", "kv_usage", "preemptions", "cache_hits", "cache_queries")


def play_virtual(plan: Plan, config: EngineConfig, timeout_s: float) -> Run:
    play = _Play(plan, config, timeout_s)
    play.run()
    requests, deadline_s = play.requests, np.array(play.deadline_s)
    tokens = TokenTimes(np.array(play.spans).reshape(-1, len(Span._fields)), requests)
    observed = seen_of(plan, requests, deadline_s, play.errors)
    ok, streamed = observed["outcome"] == Outcome.OK.value, plan.column("stream")
    # The step under way at a deadline still runs, but its token comes too late to be seen.
    chunks = tokens.counts - (tokens.last_s() > deadline_s)
    attempts = np.ones(len(requests))
    attempts[list(play.agenda.attempts)] = list(play.agenda.attempts.values())
    observed |= {
        **dict.fromkeys(("due_s", "sent_s"), np.array(play.agenda.due_s)),
        "chunks": np.where(streamed, chunks, ok),
        "max_gap_s": np.where(ok & streamed, tokens.max_gap_s(), np.nan),
        "attempts": attempts,
    }
    gaps = partial(tokens.gaps, np.flatnonzero(ok & streamed))
    return Run(run_rows(planned_rows(plan), observed), gaps, run_info(plan), pd.DataFrame(play.gauges, columns=_GAUGES))


def request_maker(plan: Plan) -> Callable[[int, float], Request]:
    """From a row and the time at which it reaches the scheduler, to the engine's request."""
    prompts, cancels = plan.column("input_tokens").data, plan.column("cancel_tokens")
    outputs = np.where(cancels > 0, cancels, plan.column("output_tokens")).data
    ranks = plan.by_label("priority", plan.ranks).data
    if plan.prefixes is None and "history" not in plan.rows:
        return lambda i, arrival_s: Request(arrival_s, prompts[i], outputs[i], ranks[i])
    nodes, shared, copies = (plan.column(name).data for name in ("prefix", "prefix_tokens", "copy"))
    # A history is the text of the turn that began it, going on.
    carries, earlier = plan.column("history"), plan.earlier_turn
    openers = list(range(len(prompts)))
    for i in np.flatnonzero(carries & (earlier >= 0)).tolist():
        openers[i] = openers[earlier[i]]
    continued = set(earlier[carries].tolist())

    def path(i: int) -> Path:
        first = openers[i]
        steps = plan.prefixes.path(nodes[first], shared[first], copies[first]) if plan.prefixes else []
        own = [(-1 - first, prompts[i] + outputs[i])] if first != i or i in continued else []
        return [(key, end // BLOCK_TOKENS) for key, end in steps + own]

    return lambda i, arrival_s: Request(arrival_s, prompts[i], outputs[i], ranks[i], path(i))


def seen_of(plan: Plan, requests: Sequence[Request], deadline_s: Floats, errors: dict[int, str]) -> dict[str, Any]:
    """Columns of OBSERVED, from each row's last request. `errors` has those that were refused, or given up."""

    def column(name: str) -> Floats:
        return np.fromiter(map(attrgetter(name), requests), float, len(requests))

    first_s, end_s, scheduled_s = column("first_token_s"), column("end_s"), column("scheduled_s")
    streamed: Flags = plan.column("stream")
    rejected, refused = column("rejected") > 0, column("refused") > 0
    done = np.isfinite(end_s) & (end_s <= deadline_s) & ~rejected
    ok = done & (plan.column("cancel_tokens") == 0)
    messages = np.full(len(requests), None, object)
    messages[list(errors)] = list(errors.values())
    messages[rejected] = QUEUE_FULL
    kinds = Outcome.OK.value, Outcome.CANCELLED.value, Outcome.HTTP_ERROR.value
    with np.errstate(invalid="ignore"):
        timings = {
            "queue_s": scheduled_s - column("arrival_s"),
            "prefill_s": first_s - scheduled_s,
            "decode_s": end_s - first_s,
            "prompt_tokens": column("prompt_tokens"),
            "completion_tokens": column("output_tokens"),
            "cached_tokens": column("cached_tokens"),
        }
    first_s[~streamed | np.isinf(first_s) | (first_s > deadline_s)] = np.nan
    return {
        **{name: np.where(ok, values, np.nan) for name, values in timings.items()},
        **dict.fromkeys(("first_token_s", "first_answer_s"), first_s),
        **dict.fromkeys(("connect_s", "read_lag_s", "stall_s", "stalls"), 0),
        "end_s": np.where(done | rejected, end_s, deadline_s),
        # A stream's headers come before it queues; any other reply's come with the answer.
        "status": np.select([refused, rejected, done | streamed], [400, 503, 200], np.nan),
        "outcome": np.select([ok, done, refused | rejected], kinds, Outcome.TIMEOUT.value),
        "error": messages,
    }


class _Play:
    """Clients and the engine, taking turns in the order of time."""

    def __init__(self, plan: Plan, config: EngineConfig, timeout_s: float) -> None:
        self.agenda, self._engine, self._make = Agenda(plan), Engine(config), request_maker(plan)
        self._timeout_s, self._stream = timeout_s, plan.column("stream").data
        size = len(plan.rows)
        self.requests = [Request(0, 0, 0)] * size  # each row's last
        self.deadline_s = [0.0] * size
        self.errors: dict[int, str] = {}
        self.spans = array("d")
        self.gauges: list[tuple[float, ...]] = []
        self._gauge_s = max(plan.duration_s / _GAUGE_SAMPLES, 0.05)
        self._open: dict[Request, tuple[int, float]] = {}  # its row, and when it must have shown a token
        self._alarms: list[tuple[float, int, Request]] = []
        self._sent = 0

    def run(self) -> None:
        agenda, engine, alarms, opened = self.agenda, self._engine, self._alarms, self._open
        config, gauge_at = engine.config, 0.0
        while opened or agenda.next_s < math.inf:
            while alarms and alarms[0][2] not in opened:
                heappop(alarms)
            alarm_s, arrival_s = alarms[0][0] if alarms else math.inf, agenda.next_s + config.front_end_s
            until_s = min(alarm_s, arrival_s)
            if engine.next_step_s < until_s:
                self.spans.extend(engine.step(until_s))
                for request in engine.finished:
                    self._finished(request)
                if engine.now_s >= gauge_at:
                    gauge_at = engine.now_s + self._gauge_s
                    load = (
                        engine.waiting,
                        engine.running + len(engine.finished),
                        1 - engine.free_blocks / config.kv_blocks,
                    )
                    self.gauges.append(
                        (engine.now_s, *load, engine.preemptions, engine.cache_hits, engine.cache_queries)
                    )
            elif arrival_s <= alarm_s:
                self._send(agenda.next_s, agenda.pop())
            else:
                self._alarm(alarm_s, heappop(alarms)[2])

    def _send(self, due_s: float, i: int) -> None:
        config = self._engine.config
        self.requests[i] = request = self._make(i, due_s + config.front_end_s)
        self.errors.pop(i, None)
        if refusal := config.refusal(request.prompt_tokens, request.output_tokens):
            request.refused, self.errors[i], self.deadline_s[i] = True, refusal, due_s
            self.agenda.ended(i, due_s)
            return
        self._engine.add(request)
        self.deadline_s[i] = patience_s = due_s + self._timeout_s
        if retry := self.agenda.retry_of(i):
            patience_s = min(patience_s, due_s + retry.patience_s)
        self._open[request] = i, patience_s
        self._set_alarm(patience_s, request)

    def _set_alarm(self, at_s: float, request: Request) -> None:
        self._sent += 1
        heappush(self._alarms, (at_s, self._sent, request))

    def _finished(self, request: Request) -> None:
        i, patience_s = self._open[request]
        # One that ends too late is left to its alarm.
        if request.rejected or (request.end_s <= self.deadline_s[i] and self._shown_s(i, request) <= patience_s):
            del self._open[request]
            if not (request.rejected and self.agenda.retried(i, request.end_s, Outcome.HTTP_ERROR, 503)):
                self.agenda.ended(i, request.end_s)

    def _shown_s(self, i: int, request: Request) -> float:
        return request.first_token_s if self._stream[i] else request.end_s

    def _alarm(self, at_s: float, request: Request) -> None:
        i = self._open[request][0]
        if at_s < self.deadline_s[i] and self._shown_s(i, request) <= at_s:
            self._set_alarm(self.deadline_s[i], request)
            return
        del self._open[request]
        self._engine.abort(request)
        timed_out = at_s >= self.deadline_s[i]
        self.errors[i] = f"no complete answer within {self._timeout_s:g} s" if timed_out else "the client gave up"
        self.deadline_s[i] = at_s
        if not self.agenda.retried(i, at_s, Outcome.TIMEOUT, None):
            self.agenda.ended(i, at_s)
