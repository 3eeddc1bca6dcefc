"""A plan's clients in virtual time: what they send, when they give up or try again, and what they saw."""

import math
from array import array
from collections.abc import Callable
from functools import partial
from heapq import heappop, heappush
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd

from replayer.core import graph
from replayer.core.outcome import Outcome
from replayer.core.tables import Flags, Floats, Ints, Plan, Run, planned_rows, run_info, run_rows
from replayer.simulator.cache import Path
from replayer.simulator.engine import Request
from replayer.simulator.hardware import BLOCK_TOKENS, QUEUE_FULL, EngineConfig
from replayer.simulator.tokens import TokenTimes
from replayer.workload.agenda import Agenda

GAUGE_SAMPLES = 400
_SPOKEN_TOKENS_PER_S = 3
_GAUGES = ("time_s", "waiting", "running", "kv_usage", "preemptions", "cache_hits", "cache_queries")
_KEPT = ("scheduled_s", "first_token_s", "end_s", "rejected", "refused", "cached_tokens")
_kept = attrgetter(*_KEPT)
_LEDGER = ("row", "stints", "sent_s", *_KEPT)


def decode_steps(plan: Plan) -> Ints:
    """The tokens that an engine generates for each request. To pool is one step, and speech has some words a second."""
    if "kind" not in plan.rows:
        return plan.column("output_tokens")
    spoken: Ints = (_SPOKEN_TOKENS_PER_S * plan.column("audio_s")).astype(np.int64)
    return np.where(plan.column("kind") == "", plan.column("output_tokens"), 1 + spoken)


def request_maker(plan: Plan) -> Callable[[int, float], Request]:
    """From a row and the time at which it reaches the scheduler, to the engine's request."""
    prompts, cancels = plan.column("input_tokens").data, plan.column("cancel_tokens")
    outputs = np.where(cancels > 0, cancels, decode_steps(plan)).data
    ranks = plan.by_label("priority", plan.ranks).data
    if plan.prefixes is None and "history" not in plan.rows:
        return lambda i, arrival_s: Request(arrival_s, prompts[i], outputs[i], ranks[i])
    prefix, prefix_tokens = plan.column("prefix"), plan.column("prefix_tokens")
    if tree := plan.prefixes:
        prefix_tokens = np.minimum(prefix_tokens, np.append(tree.end, 0)[prefix])
        tree, heads = tree.chained()
        prefix = np.append(heads, -1)[prefix]
    nodes, shared, copies = prefix.data, prefix_tokens.data, plan.column("copy").data
    # A history is the text of the turn that began it, going on. A fork branches off where its parent ended.
    sources, sessions = graph.history_sources(plan.rows), plan.column("session")
    openers, continued, source_of = list(range(len(prompts))), set(sources.tolist()), sources.tolist()
    for i in np.flatnonzero((sources >= 0) & (sessions[sources] == sessions)).tolist():
        openers[i] = openers[source_of[i]]

    def path(i: int) -> Path:
        steps: list[tuple[int, int]] = []
        while i >= 0:
            first = openers[i]
            if source_of[i] >= 0 or i in continued:
                steps.append((-1 - first, prompts[i] + outputs[i]))
            i = source_of[first]
        opening = tree.path(nodes[first], shared[first], copies[first]) if tree else []
        return [(key, end // BLOCK_TOKENS) for key, end in opening + steps[::-1]]

    return lambda i, arrival_s: Request(arrival_s, prompts[i], outputs[i], ranks[i], path(i))


class Clients:
    """Whoever steps the engines calls `send` and `alarm` when they are due, and `finished` or `fail` for a request."""

    def __init__(
        self,
        plan: Plan,
        config: EngineConfig,
        timeout_s: float,
        hand_over: Callable[[Request], None],
        take_back: Callable[[Request], None],
    ) -> None:
        self.agenda = Agenda(plan)
        self.open: dict[Request, tuple[int, float, float]] = {}  # its row, when it was sent and must show a token
        self.gauges: list[tuple[float, ...]] = []
        self.sent = 0
        self._plan, self._config, self._timeout_s = plan, config, timeout_s
        self._hand_over, self._take_back = hand_over, take_back
        self._make, self._stream = request_maker(plan), plan.column("stream").data
        texts = plan.column("input_tokens") - plan.column("media_tokens")
        self._longest = np.where(plan.column("items") > 0, plan.column("longest_tokens"), texts).data
        self._deadline_s = array("d", bytes(8 * len(plan.rows)))
        self._errors: dict[int, tuple[Outcome, str]] = {}
        self._alarms: list[tuple[float, int, Request]] = []
        # Each row's last request, in order of ending. Numbers take a tenth of the memory that the requests would.
        self._ledger, self._stints = array("d"), array("q")

    def next_alarm_s(self) -> float:
        alarms = self._alarms
        while alarms and alarms[0][2] not in self.open:
            heappop(alarms)
        return alarms[0][0] if alarms else math.inf

    def send(self) -> None:
        agenda, config = self.agenda, self._config
        due_s, i = agenda.next_s, agenda.pop()
        request = self._make(i, due_s + config.front_end_s)
        self.sent += 1
        self._deadline_s[i] = patience_s = due_s + self._timeout_s
        if retry := agenda.retry_of(i):
            patience_s = min(patience_s, due_s + retry.patience_s)
        self.open[request] = i, due_s, patience_s
        # The context limits each text of a batch, and the pool all of them.
        fits = request.prompt_tokens + request.output_tokens <= config.kv_blocks * BLOCK_TOKENS
        if refusal := config.refusal((self._longest[i] or 1) if fits else request.prompt_tokens, request.output_tokens):
            request.refused = True
            self.fail(request, due_s, Outcome.HTTP_ERROR, refusal)
        else:
            heappush(self._alarms, (patience_s, self.sent, request))
            self._hand_over(request)

    def finished(self, request: Request) -> None:
        i, _, patience_s = self.open[request]
        if request.rejected:
            self.fail(request, request.end_s, Outcome.HTTP_ERROR, QUEUE_FULL)
        # One that ends too late is left to its alarm.
        elif request.end_s <= self._deadline_s[i] and self._shown_s(i, request) <= patience_s:
            self._close(request, request.end_s)

    def alarm(self) -> None:
        at_s, order, request = heappop(self._alarms)
        i = self.open[request][0]
        if at_s < self._deadline_s[i] and self._shown_s(i, request) <= at_s:
            heappush(self._alarms, (self._deadline_s[i], order, request))
            return
        self._take_back(request)
        if request in self.open:
            late = f"no complete answer within {self._timeout_s:g} s"
            self.fail(request, at_s, Outcome.TIMEOUT, late if at_s >= self._deadline_s[i] else "the client gave up")

    def fail(self, request: Request, at_s: float, outcome: Outcome, message: str) -> None:
        """End an attempt that no engine holds."""
        i = self.open[request][0]
        if self.agenda.retried(i, at_s, outcome, 503 if request.rejected else None):
            del self.open[request]
        else:
            self._errors[i], self._deadline_s[i] = (outcome, message), at_s
            self._close(request, at_s)

    @property
    def closed(self) -> int:
        return len(self._ledger) // len(_LEDGER)

    def run(self, spans: Floats, renumber: Callable[[Ints], Ints] = np.asarray) -> Run:
        """What was seen, once all have closed. `renumber` turns the engines' step numbers into those of `spans`."""
        plan = self._plan
        table = np.frombuffer(self._ledger).reshape(-1, len(_LEDGER))
        rows, stints = table[:, 0].astype(np.int64), renumber(np.frombuffer(self._stints, np.int64))
        tokens = TokenTimes(spans, stints.reshape(-1, 2), table[:, 1].astype(np.int64) // 2, rows)
        order, deadline_s = np.argsort(rows), np.array(self._deadline_s)
        observed, ok = self._seen(lambda name: table[order, _LEDGER.index(name)], deadline_s)
        streamed = plan.column("stream")
        # The step under way at a deadline still runs, but its token comes too late to be seen.
        chunks = tokens.counts - (tokens.last_s() > deadline_s)
        attempts = np.ones(len(rows))
        attempts[list(self.agenda.attempts)] = list(self.agenda.attempts.values())
        observed |= {
            **dict.fromkeys(("due_s", "sent_s"), np.array(self.agenda.due_s)),
            "chunks": np.where(streamed, chunks, ok),
            "max_gap_s": np.where(ok & streamed, tokens.max_gap_s(), np.nan),
            "attempts": attempts,
        }
        gaps = partial(tokens.gaps, np.flatnonzero(ok & streamed))
        gauges = pd.DataFrame(self.gauges, columns=_GAUGES)
        return Run(run_rows(planned_rows(plan), observed), gaps, run_info(plan), gauges)

    def _seen(self, column: Callable[[str], Floats], deadline_s: Floats) -> tuple[dict[str, Any], Flags]:
        """Columns of OBSERVED, and which requests succeeded."""
        plan, failures = self._plan, list(self._errors)
        first_s, end_s, scheduled_s = column("first_token_s"), column("end_s"), column("scheduled_s")
        streamed: Flags = plan.column("stream")
        done = np.ones(len(end_s), bool)
        done[failures] = False
        ok = done & (plan.column("cancel_tokens") == 0)
        outcomes = np.array([Outcome.CANCELLED.value, Outcome.OK.value], object)[ok.astype(np.int8)]
        outcomes[failures] = [outcome.value for outcome, _ in self._errors.values()]
        messages = np.full(len(end_s), None, object)
        messages[failures] = [message for _, message in self._errors.values()]
        with np.errstate(invalid="ignore"):
            timings = {
                "queue_s": scheduled_s - (column("sent_s") + self._config.front_end_s),
                "prefill_s": first_s - scheduled_s,
                "decode_s": end_s - first_s,
                "prompt_tokens": np.where(plan.column("audio_s") > 0, np.nan, plan.column("input_tokens")),
                "completion_tokens": np.where(plan.column("output_tokens") > 0, plan.column("output_tokens"), np.nan),
                "cached_tokens": column("cached_tokens"),
            }
        first_s[~streamed | np.isinf(first_s) | (first_s > deadline_s)] = np.nan
        # A stream's headers come before it queues; any other reply's come with the answer.
        replies = [column("refused") > 0, column("rejected") > 0, outcomes == Outcome.REJECTED.value, done | streamed]
        return {
            **{name: np.where(ok, values, np.nan) for name, values in timings.items()},
            **dict.fromkeys(("first_token_s", "first_answer_s"), first_s),
            **dict.fromkeys(("connect_s", "read_lag_s", "stall_s", "stalls"), 0),
            "end_s": np.where(done, end_s, deadline_s),
            "status": np.select(replies, [400, 503, 429, 200], np.nan),
            "outcome": outcomes,
            "error": messages,
        }, ok

    def _shown_s(self, i: int, request: Request) -> float:
        return request.first_token_s if self._stream[i] else request.end_s

    def _close(self, request: Request, at_s: float) -> None:
        i, sent_s, _ = self.open.pop(request)
        self._ledger.fromlist([i, len(request.stints), sent_s, *_kept(request)])
        self._stints.fromlist(request.stints)
        self.agenda.ended(i, at_s)
