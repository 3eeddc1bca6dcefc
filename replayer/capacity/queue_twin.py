"""A twin for a server that does not batch: a first-come, first-served queue for some seats.

A request's service time is a line in its lengths, times a random factor that is taken from the measured requests.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from heapq import heappush, heapreplace

import numpy as np
from msgspec import structs

from replayer.analysis.results import Limit
from replayer.capacity.recording import Recording
from replayer.capacity.twin import UNLIMITED
from replayer.core.outcome import Outcome
from replayer.core.settings import Replica, Timing
from replayer.core.tables import Floats, Gaps, Plan, Run, planned_rows, run_info, run_rows
from replayer.workload.agenda import Agenda

_TINY_S = 1e-4
_GAP_BATCH = 2_000
_LOAD_BINS = 3
_TOGETHER = 0.02  # of a short latency


def _lengths(plan: Plan) -> tuple[Floats, Floats]:
    """What the time to the first token, and the time after it, are lines in."""
    ones, shared, cancels = np.ones(len(plan.rows)), plan.shared_tokens, plan.column("cancel_tokens")
    later, items = (np.where(cancels > 0, cancels, plan.column("output_tokens")) - 1).clip(min=0), plan.column("items")
    first = [ones, plan.column("input_tokens") - shared, shared, items + plan.column("images")]
    return np.column_stack(first), np.column_stack([ones, later])


def _starts_s(recording: Recording, seats: int) -> Floats:
    """When each request got its seat: on arrival, or else as an earlier one left. NaN for one that got none."""
    columns = recording.columns
    served = np.flatnonzero(~(recording.refused | recording.broken))
    # Requests sent together may overtake each other on the way, so the order of first tokens is the surer one.
    first_s = columns["first_token_s"][served]
    if columns.stream.all():
        served = served[np.argsort(np.nan_to_num(first_s, nan=np.inf), kind="stable")]
    elif columns.ok.any() and not columns.of_kind("").any():  # and of other kinds, among those sent together, the ends
        together_s = _TOGETHER * np.percentile(columns.measured("e2e")[columns.ok], 10)
        volleys = np.cumsum(np.diff(columns.due_s[served], prepend=0) > together_s)
        served = served[np.lexsort((columns["end_s"][served], volleys))]
    starts_s = np.full(columns.size, np.nan)
    freed_s = np.append(np.full(min(seats, len(served)), -np.inf), np.sort(columns["end_s"][served]))[: len(served)]
    starts_s[served] = np.maximum(columns.due_s[served], freed_s)
    return starts_s


def _service_s(recording: Recording, seats: int) -> Floats:
    """Up to the first token, and after it. Unstreamed text has it all in the second row, other kinds in the first."""
    columns, starts_s = recording.columns, _starts_s(recording, seats)
    first_s = np.fmin(np.where(columns.stream, columns["first_token_s"], np.nan), columns["end_s"])
    times_s = np.array(
        [np.where(columns.stream | ~columns.of_kind(""), first_s - starts_s, np.nan), columns["end_s"] - starts_s]
    )
    times_s[1] -= np.nan_to_num(times_s[0])
    return np.where(columns.ok, times_s, np.nan)


def _line(lengths: Floats, seconds: Floats) -> Floats:
    """Costs that are never negative, fitted by relative error."""
    from scipy.optimize import nnls

    known = ~np.isnan(seconds)
    if not known.any():
        return np.zeros(lengths.shape[1])
    lengths, seconds = lengths[known], seconds[known].clip(min=0)
    costs: Floats = nnls(lengths, seconds)[0]
    for _ in range(2):
        weights = 1 / np.maximum(lengths @ costs, _TINY_S + seconds.mean() / 20)
        costs = nnls(lengths * weights[:, None], seconds * weights)[0]
    return costs


@dataclass(frozen=True, eq=False)
class QueueTwin:
    seats: int
    room: int  # the most requests that it holds, served or waiting
    costs: tuple[Floats, Floats]
    factors: Floats  # two rows, in the order measured, so that a slow spell stays one
    timeout_s: float
    known: Replica
    misfit: float = 0.0  # how far service times depend on the load, which this model denies
    speeds: tuple[float, float] = (1.0, 1.0)

    @property
    def replica(self) -> Replica:
        first_s, later_s = self.costs[0] * self.factors[0].mean(), self.costs[1] * self.factors[1].mean()
        costs = dict.fromkeys(Timing.__struct_fields__, 0.0)
        costs |= {"overhead_ms": 1e3 * later_s[1], "token_us": 1e6 * first_s[1] / min(self.seats, 1024)}
        # The engine has no cost that holds only a request's own seat, so the fixed part is shared among the seats.
        costs["chunk_ms"] = 1e3 * max(first_s[0] + later_s[0] - later_s[1], 0) / min(self.seats, 1024)
        costs["front_end_ms"] = max(1e3 * first_s[0] - costs["overhead_ms"] - costs["chunk_ms"], 0)
        timing = Timing(**{name: float(f"{max(cost, 1e-6):.5g}") for name, cost in costs.items()})
        seats, room = min(self.seats, 2048), self.room if self.room < UNLIMITED else None
        return structs.replace(self.known, timing=timing, max_num_seqs=seats, max_num_queued_reqs=room)

    def play(self, plan: Plan) -> Run:
        return self._play(plan, self.factors[:, np.arange(len(plan.rows)) % self.factors.shape[1]])

    def replay(self, recording: Recording, slowdown: float) -> Run:
        """Each request keeps its own random factor, less what that owes to the load and to the hour.

        So the replay differs from the recording only as far as the model is wrong, and not by chance.
        """
        factors, bins = self._factors(recording), _load_bins(recording, self.seats)
        for place in np.unique(bins):
            own = factors[:, bins == place]
            known = ~np.isnan(own[0])
            means = own[:, known].mean(axis=1, keepdims=True).clip(min=1e-9) if known.any() else 1
            factors[:, bins == place] = np.nan_to_num(own / means, nan=1)
        return self._play(recording.plan, factors * self.factors.mean(axis=1, keepdims=True) * slowdown)

    def without(self, limit: Limit) -> "QueueTwin | None":
        if limit == "admission":
            return replace(self, seats=UNLIMITED, room=UNLIMITED)
        speeds = {"prefill": (2.0, 1.0), "decode": (1.0, 2.0), "compute": (2.0, 2.0)}.get(limit)
        return replace(self, speeds=speeds) if speeds else None

    def _expected_s(self, plan: Plan) -> Floats:
        return np.array([each @ costs for each, costs in zip(_lengths(plan), self.costs, strict=True)]) + 1e-6

    def _factors(self, recording: Recording) -> Floats:
        seen_s, expected_s = _service_s(recording, self.seats), self._expected_s(recording.plan)
        # A first token that jitter put before its start must not lengthen the whole.
        seen_s[1] += np.nan_to_num(seen_s[0]).clip(max=0)
        return np.where(np.isnan(seen_s[0]), seen_s[1] / expected_s.sum(axis=0), seen_s / expected_s).clip(min=0)

    def _play(self, plan: Plan, factors: Floats) -> Run:
        before_s, after_s = self._expected_s(plan) * factors / np.array(self.speeds)[:, None]
        agenda, service_s, starts_s = Agenda(plan), (before_s + after_s).tolist(), [math.nan] * len(plan.rows)
        free_s, waiting = list[float](), deque[float]()
        while (now_s := agenda.next_s) < math.inf:
            i = agenda.pop()
            while waiting and waiting[0] <= now_s:
                waiting.popleft()
            start_s = now_s if len(free_s) < self.seats else max(now_s, free_s[0])
            if start_s > now_s and len(waiting) + self.seats >= self.room:
                if not agenda.retried(i, now_s, Outcome.REJECTED, 429):
                    agenda.ended(i, now_s)
                continue
            starts_s[i] = start_s
            waiting.append(start_s)
            (heapreplace if free_s and (free_s[0] <= start_s) else heappush)(free_s, start_s + service_s[i])
            agenda.ended(i, start_s + service_s[i])
        return self._run(plan, np.array(agenda.due_s), np.array(starts_s), before_s, after_s)

    def _run(self, plan: Plan, due_s: Floats, starts_s: Floats, before_s: Floats, after_s: Floats) -> Run:
        ends_s, outputs, stream = starts_s + before_s + after_s, plan.column("output_tokens"), plan.column("stream")
        ways = np.isnan(starts_s), ends_s - due_s > self.timeout_s, plan.column("cancel_tokens") > 0
        outcomes = np.select(ways, [Outcome.REJECTED.value, Outcome.TIMEOUT.value, Outcome.CANCELLED.value], "ok")
        paces_s = after_s / np.maximum(outputs - 1, 1)
        observed = {
            **dict.fromkeys(("due_s", "sent_s"), due_s),
            "first_token_s": np.where(stream, starts_s + before_s, np.nan),
            "end_s": np.fmax(ends_s, due_s),
            "queue_s": starts_s - due_s,
            "max_gap_s": paces_s,
            **dict.fromkeys(("completion_tokens", "chunks"), outputs),
            "outcome": outcomes,
        }

        def gaps() -> Iterator[Gaps]:
            streamed = np.flatnonzero(stream & (outcomes == "ok"))
            for ids in np.array_split(streamed, 1 + len(streamed) // _GAP_BATCH):
                counts = (outputs[ids] - 1).clip(min=0)
                yield Gaps(
                    ids, np.append(0, np.cumsum(counts)), np.repeat(paces_s[ids] * 1e6, counts).astype(np.uint32)
                )

        return Run(run_rows(planned_rows(plan), observed), gaps, run_info(plan))


def _in_system(recording: Recording, seats: int) -> Floats:
    """As each request got its seat, which its own service time cannot have changed."""
    columns, starts_s = recording.columns, _starts_s(recording, seats)
    served = ~np.isnan(starts_s)
    moments_s = np.fmax(starts_s, columns.due_s)
    came = np.searchsorted(columns.due_s[served], moments_s, "right")
    return (came - np.searchsorted(np.sort(columns["end_s"][served]), moments_s, "right")).astype(float)


def _load_bins(recording: Recording, seats: int) -> Floats:
    load = _in_system(recording, seats)
    edges = np.quantile(load, np.arange(1, _LOAD_BINS) / _LOAD_BINS) if len(load) >= 150 else np.empty(0)
    return np.searchsorted(edges, load).astype(float)


def _seats(recordings: Sequence[Recording], lengths: Floats) -> int:
    """The count that makes the time from getting a seat to the first token most regular."""

    def scatter(seats: int) -> float:
        seconds = np.concatenate([_service_s(each, seats)[0] for each in recordings])
        if np.isnan(seconds).all():
            seconds = np.concatenate([_service_s(each, seats)[1] for each in recordings])
        known = ~np.isnan(seconds)
        expected_s = (lengths @ _line(lengths, seconds))[known] + _TINY_S
        # No request can answer before it has a seat, and a longer wait must leave more to explain.
        return float(np.abs(seconds[known] - expected_s).mean() + 10 * (-seconds[known]).clip(min=0).mean())

    most = int(max(each.in_flight.max() for each in recordings)) + 1
    tried = {int(seats): scatter(int(seats)) for seats in np.unique(np.geomspace(1, most, 12).round())}
    while True:
        counts, best = sorted(tried), min(tried, key=lambda seats: tried[seats])
        near = counts[max(counts.index(best) - 1, 0) : counts.index(best) + 2]
        if not (between := {(best + other) // 2 for other in near} - tried.keys()):
            break
        tried |= {seats: scatter(seats) for seats in between}
    if tried[best] < 0.7 * tried[most]:
        return best
    return most - 1 if room_of(recordings) < UNLIMITED else UNLIMITED


def room_of(recordings: Sequence[Recording]) -> int:
    """The requests in flight from which the server refuses more, if refusals follow that rule."""
    taken = np.concatenate([each.in_flight[~each.columns.failed] for each in recordings])
    refused = np.concatenate([each.in_flight[each.refused] for each in recordings])
    if len(refused) < 3 or np.median(refused) < max(np.percentile(taken, 95), 1):
        return UNLIMITED
    return int(np.median(refused))


def fit_queue(recordings: Sequence[Recording], known: Replica, timeout_s: float) -> QueueTwin:
    lengths = [np.concatenate(side) for side in zip(*(_lengths(each.plan) for each in recordings), strict=True)]
    room = room_of(recordings)
    seats = min(known.max_num_seqs or _seats(recordings, lengths[0]), room)
    before_s, after_s = np.concatenate([_service_s(each, seats) for each in recordings], axis=1)
    first = _line(lengths[0], before_s)
    later = _line(lengths[1], after_s - np.where(np.isnan(before_s), lengths[0] @ first, 0))
    twin = QueueTwin(seats, room, (first, later), np.ones((2, 1)), timeout_s, known)
    factors = [twin._factors(each) for each in recordings]
    # Probes are unlike the workload, so they give way as soon as there is enough of it.
    replayed = [own for own, each in zip(factors, recordings, strict=True) if each.role != "probe"]
    enough = sum(np.count_nonzero(~np.isnan(own[0])) for own in replayed) >= 200
    pool = np.concatenate(replayed if enough else factors, axis=1)
    expected_s = np.concatenate([twin._expected_s(each.plan) for each in recordings], axis=1)
    ratios = (np.concatenate(factors, axis=1) * expected_s).sum(axis=0) / expected_s.sum(axis=0)
    load = np.concatenate([_in_system(each, seats) for each in recordings])
    return replace(twin, factors=pool[:, ~np.isnan(pool[0])], misfit=_dependence(ratios, load))


def _dependence(ratios: Floats, load: Floats) -> float:
    """How far the mean ratio differs between loads, beyond chance."""
    known = ~np.isnan(ratios)
    bins = np.log(load[known].clip(min=1)) // np.log(3)
    groups = [own for place in np.unique(bins) if len(own := ratios[known][bins == place]) >= 8]
    if len(groups) < 2:
        return 0.0
    means = np.array([own.mean() for own in groups])
    errors = 2.5 * ratios[known].std() / np.sqrt([len(own) for own in groups])
    if np.std(np.concatenate([own / own.mean() for own in groups])) < 0.5:
        errors = 2.5 * np.array([own.std() / np.sqrt(len(own)) for own in groups])
    return max(float(((means - errors).max() - (means + errors).min()) / ratios[known].mean()), 0.0)
