"""Play a plan against the simulated engine in virtual time, and record what a client would have seen."""

import math
from array import array
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, pairwise

import numpy as np

from replayer.core.tables import Flags, Floats, Gaps, Ints, Outcome, Plan, Run, RunInfo, run_rows
from replayer.simulator.engine import Engine, Request, Span
from replayer.simulator.hardware import EngineConfig

_BATCH_GAPS = 1_000_000


def play_virtual(plan: Plan, config: EngineConfig, timeout_s: float) -> Run:
    due_s: Floats = plan.rows["due_s"].to_numpy(np.float64)
    prompts: Ints = plan.rows["input_tokens"].to_numpy(np.int64)
    outputs: Ints = plan.rows["output_tokens"].to_numpy(np.int64)
    streamed: Flags = plan.rows["stream"].to_numpy(np.bool_)
    deadline_s = due_s + timeout_s

    requests = list(map(Request, (due_s + config.front_end_s).tolist(), prompts.tolist(), outputs.tolist()))
    refusals = [config.refusal(request.prompt_tokens, request.output_tokens) for request in requests]
    refused = np.array([refusal is not None for refusal in refusals], np.bool_)
    spans = _play(config, [requests[row] for row in np.flatnonzero(~refused)], deadline_s[~refused].tolist())
    tokens = _TokenTimes(spans, requests)

    first_s = np.array([request.first_token_s for request in requests])
    end_s = np.array([request.end_s for request in requests])
    queue_s = np.array([request.scheduled_s - request.arrival_s for request in requests])
    ok = np.isfinite(end_s) & (end_s <= deadline_s)
    timed_out = ~ok & ~refused
    first_s[~streamed | np.isinf(first_s) | (first_s > deadline_s)] = np.nan
    # The step under way at a deadline still runs, but its token comes too late to be seen.
    seen = tokens.counts - (tokens.last_s() > deadline_s)
    errors = np.array(refusals, object)
    errors[timed_out] = f"no complete answer within {timeout_s:g} s"
    observed = {
        "sent_s": due_s,
        "first_token_s": first_s,
        "first_answer_s": first_s,
        "end_s": np.select([ok, refused], [end_s, due_s], deadline_s),
        "prompt_tokens": np.where(ok, prompts, np.nan),
        "completion_tokens": np.where(ok, outputs, np.nan),
        "chunks": np.where(streamed, seen, ok),
        # A stream's headers come before it queues; any other reply's come with the answer.
        "status": np.select([refused, ok | streamed], [400, 200], np.nan),
        "outcome": np.select([ok, refused], [Outcome.OK.value, Outcome.HTTP_ERROR.value], Outcome.TIMEOUT.value),
        "error": errors,
        "queue_s": np.where(ok, queue_s, np.nan),
        "max_gap_s": np.where(ok & streamed, tokens.max_gap_s(), np.nan),
        **dict.fromkeys(("connect_s", "read_lag_s", "stall_s", "stalls"), 0),
    }
    gaps = partial(tokens.gaps, np.flatnonzero(ok & streamed))
    return Run(run_rows(plan, observed), gaps, RunInfo(plan.duration_s, plan.measured_s))


def _play(config: EngineConfig, requests: Sequence[Request], deadlines_s: Sequence[float]) -> Floats:
    """Run every request to its end or its deadline. Gives the steps taken, a row a `Span`."""
    engine = Engine(config)
    for request in requests:
        engine.add(request)
    spans = array("d")
    # Deadlines come in the order of arrival, so only that of the oldest open request can be next.
    for request, deadline_s in zip(requests, deadlines_s, strict=True):
        while request.end_s == math.inf and engine.next_step_s < deadline_s:
            spans.extend(engine.step(deadline_s))
        engine.abort(request)
    return np.array(spans).reshape(-1, len(Span._fields))


class _TokenTimes:
    """When every token came, without a number for each: the engine's spans, and the steps that each request was in."""

    def __init__(self, spans: Floats, requests: Sequence[Request]) -> None:
        self._start_s, steps, self._first_s, self._growth_s = spans.T
        self._span_steps = steps.astype(np.int64)
        self._span_offsets = _offsets(self._span_steps)
        self._stint_counts = np.array([len(request.stints) // 2 for request in requests], np.int64)
        self._stint_offsets = _offsets(self._stint_counts)
        stints = np.fromiter(chain.from_iterable(request.stints for request in requests), np.int64)
        self._begins, self._ends = stints[::2], stints[1::2]
        self.counts: Ints = np.array([request.generated for request in requests], np.int64)

    def last_s(self) -> Floats:
        """Each request's last token; NaN if it got none."""
        last_s = np.full(len(self.counts), np.nan)
        some = self.counts > 0
        last_s[some] = self._end_s(self._ends[self._stint_offsets[1:][some] - 1] - 1)
        return last_s

    def max_gap_s(self) -> Floats:
        """Each request's longest gap; NaN if it has none."""
        # A stint opens with a span of one step and goes on through whole spans, each of which ends on its longest step.
        longest_s = np.append(self._first_s + self._growth_s * (self._span_steps - 1), np.nan)
        bounds = np.searchsorted(self._span_offsets, np.column_stack([self._begins + 1, self._ends]))
        within_s = np.maximum.reduceat(longest_s, bounds.ravel())[::2]
        within_s[self._ends - self._begins == 1] = np.nan
        owners = np.repeat(np.arange(len(self.counts)), self._stint_counts)
        resumed = np.flatnonzero(owners[1:] == owners[:-1]) + 1
        max_gap_s = np.full(len(self.counts), np.nan)
        np.fmax.at(max_gap_s, owners, within_s)
        preempted_s = self._end_s(self._begins[resumed]) - self._end_s(self._ends[resumed - 1] - 1)
        np.fmax.at(max_gap_s, owners[resumed], preempted_s)
        return max_gap_s

    def gaps(self, request_ids: Ints) -> Iterator[Gaps]:
        """The gaps of these requests, each of which has a token."""
        batches = _offsets(self.counts[request_ids])[:-1] // _BATCH_GAPS
        for low, high in pairwise([*np.flatnonzero(np.diff(batches, prepend=-1)), len(request_ids)]):
            ids = request_ids[low:high]
            stints = _ranges(self._stint_offsets[ids], self._stint_counts[ids])
            times_s = self._end_s(_ranges(self._begins[stints], self._ends[stints] - self._begins[stints]))
            # The difference between one request's last token and the next one's first is no gap.
            gaps_s = np.delete(np.diff(times_s), _offsets(self.counts[ids])[1:-1] - 1)
            gaps_us = np.minimum(np.rint(gaps_s * 1e6), np.iinfo(np.uint32).max).astype(np.uint32)
            yield Gaps(ids, _offsets(self.counts[ids] - 1), gaps_us)

    def _end_s(self, steps: Ints) -> Floats:
        spans = np.searchsorted(self._span_offsets, steps, side="right") - 1
        taken = steps - self._span_offsets[spans] + 1
        end_s: Floats = self._start_s[spans] + taken * (self._first_s[spans] + self._growth_s[spans] * (taken - 1) / 2)
        return end_s


def _offsets(counts: Ints) -> Ints:
    return np.concatenate([[0], np.cumsum(counts)])


def _ranges(starts: Ints, counts: Ints) -> Ints:
    """The ranges of these starts and lengths, joined."""
    offsets = _offsets(counts)
    joined: Ints = np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])
    return joined
