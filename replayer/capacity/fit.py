"""Fit a twin to recordings: the engine's step costs and limits, by replaying the requests against it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from msgspec import structs

from replayer.analysis.inside import gauge
from replayer.analysis.samples import Columns
from replayer.analysis.speculation import DraftCounts, total
from replayer.capacity.queue_twin import fit_queue, room_of
from replayer.capacity.recording import Recording
from replayer.capacity.routing import ONE_REPLICA, Layout
from replayer.capacity.twin import UNLIMITED, EngineTwin, Twin
from replayer.core.settings import Replica, Timing
from replayer.core.tables import Floats
from replayer.runners.clients import request_maker
from replayer.simulator.drafts import Drafting
from replayer.simulator.engine import Request
from replayer.simulator.hardware import BLOCK_TOKENS, EngineConfig, configure
from replayer.simulator.speculative import new_engine

FEWEST_TO_FIT = 5
_GROUPS = 24
# How far service times depend on the load: up to the first it is surely a queue, and from the second surely not.
_PLAIN_QUEUE, _NO_QUEUE = 0.03, 0.2
_TOKEN_BUDGETS = (256, 512, 1024, 2048, 4096, 8192, 16_384, 32_768)
_UNITS = np.array([1e3, 1e3, 1e3, 1e3, 1e6, 1e6, 1e9, 1e9])  # of Timing's fields, in a second
# In the units of `_scales`. Batching is nearly free on a GPU, and not on a CPU.
_GUESSES = ([0.3, 0.2, 0.75, 0.02, 0.9, 0.02, 0.03, 0.2], [0.2, 0.6, 0.02, 0.1, 0.8, 0.5, 0.03, 0.05])
_CACHED_WEIGHT = 3
_NUDGE = 0.025
_SLOTS_GAIN = 0.01  # in log latency. A light run's peak, taken for a limit, can gain less than this by chance
_DRAFTING = ("num_speculative_tokens", "synthetic_acceptance_length", "draft_share")


class _Data:
    """The first requests of one recording, with the lengths that the server counted."""

    def __init__(
        self, recording: Recording, layout: Layout, most: int, weight: float, drafting: Drafting | None = None
    ) -> None:
        self.drafting = drafting  # its own, since the short answers of a probe may accept less than the workload's
        recording = recording.as_counted()
        columns, plan = recording.columns, recording.plan
        chosen = ~columns.failed & (np.arange(columns.size) < most)
        self.plan = replace(plan, rows=plan.rows[chosen].reset_index(drop=True), retries={})
        make = request_maker(self.plan)
        made = (make(i, due_s) for i, due_s in enumerate(self.plan.column("due_s").tolist()))
        self._requests = [(r.arrival_s, r.prompt_tokens, r.output_tokens, r.priority, r.path) for r in made]
        self.layout, self.placed = layout, layout.placement(recording)[chosen].tolist()
        # Those that outlast the last arrival here would have met the requests that are left out.
        until_s = columns.due_s[most] if most < columns.size else math.inf
        self.due_s, first_s = columns.due_s[chosen], columns["first_token_s"][chosen]
        end_s = np.where(columns.ok, columns["end_s"], np.nan)[chosen]
        self.first_s, self.end_s = (np.where(each <= until_s, each, np.nan) for each in (first_s, end_s))
        self.max_gap_s, self._left_s = columns["max_gap_s"][chosen], columns["end_s"][chosen]
        self.size, self._streamed = len(self.due_s), ~np.isnan(first_s)
        self._groups = np.arange(self.size) * min(_GROUPS, self.size) // max(self.size, 1)
        self._seen, self._weight = self._logs(self.first_s, self.end_s), weight
        # What tasks find cached tells the size of the pool long before their latencies do.
        self._cached = columns["cached_tokens"][chosen] if "task" in plan.rows and recording.workload else None

    def _logs(self, first_s: Floats, end_s: Floats) -> Floats:
        seconds = [first_s - self.due_s, end_s - np.where(self._streamed, first_s, self.due_s)]
        return np.log(np.clip(seconds, 0, 1e6) + 1e-3)

    def errors(self, config: EngineConfig) -> Floats:
        """The log of simulated over measured, up to the first token and after it. Tasks add the cached share's gap."""
        config = replace(config, drafting=self.drafting)
        delay_s, engines = (
            config.front_end_s,
            [new_engine(config.slowed(factor)) for factor in self.layout.slowdowns or [1] * self.layout.replicas],
        )
        requests = [Request(due_s + delay_s, *rest) for due_s, *rest in self._requests]  # type: ignore[arg-type]
        for request, replica in zip(requests, self.placed, strict=True):
            engines[replica].add(request)
        for engine in engines:
            while engine.next_step_s < math.inf:
                engine.step(math.inf)
        first_s, end_s = np.array([(each.first_token_s, each.end_s) for each in requests]).T
        errors: Floats = self._logs(first_s, end_s) - self._seen
        if self._cached is None:
            return errors
        gaps = ([each.cached_tokens for each in requests] - self._cached) / self.plan.column("input_tokens")
        return np.vstack([errors, _CACHED_WEIGHT * gaps])

    def residuals(self, config: EngineConfig) -> Floats:
        """Means over groups of requests, which move smoothly where single requests jump about."""
        sums = [
            np.bincount(self._groups, np.nan_to_num(each)) / np.bincount(self._groups, ~np.isnan(each)).clip(min=1)
            for each in self.errors(config)
        ]
        return np.asarray(self._weight * np.concatenate(sums))

    def held(self, moments_s: Floats) -> tuple[Floats, Floats]:
        """The requests that were streaming at each moment, and about the tokens that they had stored."""
        first_s, end_s = np.fmin(self.first_s, self.end_s), np.nan_to_num(self.end_s, nan=math.inf)
        live = (first_s <= moments_s[:, None]) & (self._left_s > moments_s[:, None])
        done = np.nan_to_num((moments_s[:, None] - first_s) / (end_s - first_s + 1e-9)).clip(0, 1)
        tokens = self.plan.column("input_tokens") + done * self.plan.column("output_tokens") + BLOCK_TOKENS / 2
        return live.sum(axis=1), (live * tokens).sum(axis=1)


def fit_twin(
    recordings: Sequence[Recording], known: Replica, timeout_s: float, layout: Layout, requests: int, last: Twin | None
) -> Twin:
    """The engine, unless the server is a plain queue. `last` is an earlier fit to start from."""
    queue = fit_queue(recordings, known, timeout_s)
    # A few requests show no dependence on the load in any server, and a queue has no cache that could fill.
    has_cache = any(
        gauge(each.run, "kv_usage")[1].any() or np.any(each.columns["cached_tokens"] > 0) for each in recordings
    )
    if queue.misfit < _PLAIN_QUEUE and not has_cache and (layout.replicas == 1 or queue.seats == UNLIMITED):
        return queue
    start = last.replica if isinstance(last, EngineTwin) else None
    engine = fit_engine(recordings, known, timeout_s, layout, requests, start)
    recent = recordings[-3:]
    if queue.misfit > _NO_QUEUE:
        return engine
    return queue if _error(queue, recent) < 0.9 * _error(engine, recent) else engine


def _error(twin: Twin, recordings: Sequence[Recording]) -> float:
    errors = []
    for each in recordings:
        predicted = Columns(twin.play(each.plan), np.ones(each.columns.size, bool))
        errors += [latency_error(each, predicted, metric) for metric in ("ttft", "e2e")]
    return float(np.mean([error for error in errors if error is not None] or [1]))


def latency_error(recording: Recording, predicted: Columns, metric: str) -> float | None:
    """The median over the requests, as a share of what was measured."""
    errors = np.abs(predicted.measured(metric) / recording.columns.measured(metric).clip(min=1e-4) - 1)
    errors = errors[recording.columns.ok & predicted.ok & ~np.isnan(errors)]
    return float(np.median(errors)) if len(errors) else None


def fit_engine(
    recordings: Sequence[Recording],
    known: Replica,
    timeout_s: float,
    layout: Layout = ONE_REPLICA,
    requests: int = 3_000,
    start: Replica | None = None,
) -> EngineTwin:
    """`known` has what need not be guessed. About `requests` are simulated for each try."""
    probes = [each for each in recordings if each.role == "probe"]
    replays = [each for each in recordings if each.role != "probe"]
    others, replicas = replays[-4:], layout.replicas
    stated, known = known, speculating(known, total(each.drafts for each in replays or probes))

    def drafting(recording: Recording) -> Drafting | None:
        return Drafting.of(speculating(stated, recording.drafts) if recording.drafts.steps else known)

    data = [
        _Data(each, layout, requests // (8 if others else 4), 0.4 if others else 1, drafting(each)) for each in probes
    ]
    data += [_Data(each, layout, max(requests * 2 // 3 // len(others), 300), 1, drafting(each)) for each in others]
    data = [each for each in data if each.size]
    fit = _EngineFit(data, _choices(recordings, data, known, replicas), scanned=start is not None)
    if start is None:
        limits = fit.chosen(fit.timed(fit.usual(known), np.array(_GUESSES[0])))
        # A small token budget with a high cost for each chunk looks like a large one with a high cost for each token.
        usual = structs.replace(limits, max_num_batched_tokens=fit.usual(known).max_num_batched_tokens)
        tries = dict.fromkeys(
            [*(fit.timed(limits, np.array(each)) for each in _GUESSES), fit.timed(usual, np.array(_GUESSES[0]))]
        )
        start = min((fit.refined(each, 3) for each in tries), key=fit.loss)
    start = structs.replace(start, **{name: getattr(known, name) for name in _DRAFTING})
    replica = start = fit.refined(fit.chosen(start), 4)
    if (replica := fit.chosen(replica)) != start:
        replica = fit.refined(replica, 4)
    replica = fit.without_needless_slots(replica)
    if (room := room_of(recordings)) < UNLIMITED and known.max_num_queued_reqs is None:
        seats = min(replica.max_num_seqs or room, math.ceil(room / replicas))
        replica = structs.replace(replica, max_num_seqs=seats, max_num_queued_reqs=max(room // replicas, seats))
    errors = np.abs(
        np.concatenate([each.errors(configure(replica))[:2] for each in data[len(probes) :] or data], axis=1)
    )
    misfit = np.mean([np.nanmedian(each) for each in errors if not np.isnan(each).all()] or [1])
    twin = EngineTwin.of(replica, timeout_s)
    return replace(twin, layout=layout, length_ratios=_length_ratios(others or probes), misfit=float(misfit))


def speculating(known: Replica, counts: DraftCounts) -> Replica:
    """With the drafts that give the server's own acceptance rate and tokens a step, unless they are stated."""
    if known.synthetic_acceptance_length or not (counts.speculates and counts.steps):
        return known
    # Without a count of the drafts, the shortest that can explain the figures. A few are cut short, hence the margin.
    drafted = max(counts.drafted, counts.accepted) / counts.steps
    usual = round(counts.drafted / counts.drafts) if counts.drafts else 1
    tokens = known.num_speculative_tokens or min(max(usual, math.ceil(drafted - 0.05)), 256)
    share = min(drafted / tokens, 1)
    length = min(1 + counts.accepted / counts.steps / share, tokens + 1)
    figures = tokens, float(f"{length:.4g}"), float(f"{share:.3g}")
    return structs.replace(known, **dict(zip(_DRAFTING, figures, strict=True)))


def _length_ratios(recordings: Sequence[Recording]) -> tuple[float, float]:
    ratios = []
    for counted, planned in ("prompt_tokens", "input_tokens"), ("completion_tokens", "output_tokens"):
        pairs = np.concatenate([[each.columns[counted], each.columns[planned]] for each in recordings], axis=1)
        sums = pairs[:, pairs[0] > 0].sum(axis=1)
        ratios.append(float(sums[0] / sums[1]) if sums[1] and abs(sums[0] / sums[1] - 1) > 0.02 else 1.0)
    return ratios[0], ratios[1]


def _choices(
    recordings: Sequence[Recording], data: Sequence[_Data], known: Replica, replicas: int
) -> dict[str, list[Any]]:
    """For each limit that is not known, the values that the recordings suggest."""
    peaks = [each.held(np.unique(each.first_s[~np.isnan(each.first_s)])[:: 1 + each.size // 300]) for each in data]
    streams, tokens = (max(side.max(initial=1) for side in sides) / replicas for sides in zip(*peaks, strict=True))
    running = max(gauge(each.run, "running")[1].max(initial=0) for each in recordings) / replicas
    # Without metrics, one more may have been in prefill.
    seats = {math.ceil(max(running, streams))} if running else {math.ceil(streams), math.ceil(streams) + 1}
    longest = max(int((each.plan.rows["input_tokens"] + each.plan.rows["output_tokens"]).max()) for each in data)
    longest = max(longest, known.max_model_len or 0)  # a server's pool holds its longest request
    reported = list(_pools_reported(recordings))
    pool = float(np.median(reported)) / replicas if len(reported) >= 3 else None
    stated = max(gauge(each.run, "kv_tokens")[1].max(initial=0) for each in recordings)
    # A fleet's usage is that of its fullest replica. A model with sliding windows holds more than its blocks say.
    if stated and (replicas > 1 or not pool or 0.8 < stated / pool < 1.25):
        pool = float(stated)
    pools = [pool * share for share in (1, 0.96, 1.04, 0.9)] if pool else []
    if not pool and any("session" in each.plan.rows for each in data):  # it also holds the turns that have ended
        pools += [tokens * 1.5**power for power in range(8, 0, -1)]
    pools += [tokens * share for share in (1.05, 1, 0.94, 0.87, 0.8, 0.7)] if not pool or tokens > 0.8 * pool else []
    blocks = [math.ceil(max(each, longest) / BLOCK_TOKENS) + 1 for each in pools]
    choices: dict[str, list[Any]] = {
        "max_num_seqs": [2048 if streams > 1000 else None, *sorted(seats)],
        "kv_blocks": blocks if pool else [None, *blocks],
    }
    if not any(each.columns.of_kind("").any() for each in recordings):  # whose tokens are not what a pool holds
        choices["kv_blocks"] = [None]
    if known.max_num_batched_tokens is None:
        choices["max_num_batched_tokens"] = [2048, *(budget for budget in _TOKEN_BUDGETS if budget > streams)]
    choices = {name: list(dict.fromkeys(values)) for name, values in choices.items() if getattr(known, name) is None}
    if known.enable_prefix_caching and any(each.plan.shared_tokens.any() for each in data):
        choices["enable_prefix_caching"] = [True, False]
    return choices


def _pools_reported(recordings: Sequence[Recording]) -> Iterator[float]:
    """The tokens that the KV cache holds, from each sample of its use."""
    for recording in recordings:
        moments_s, usage = (each[:200] for each in gauge(recording.run, "kv_usage"))
        if len(usage) and recording.columns.ok.any() and not recording.plan.shared_tokens.any():
            inside = moments_s < recording.columns.due_s[min(recording.columns.size, 2_000) - 1] + 60
            streams, tokens = _Data(recording, ONE_REPLICA, 2_000, 1).held(moments_s[inside])
            yield from (tokens / usage[inside].clip(min=1e-9))[(streams >= 4) & (usage[inside] > 0.005)].tolist()


class _EngineFit:
    def __init__(self, data: Sequence[_Data], choices: dict[str, list[Any]], *, scanned: bool) -> None:
        """Once a limit's values have been `scanned`, only those near the present one are tried."""
        self._data, self._choices, self._scales = data, choices, _scales(data) * _UNITS
        self._residuals, self._scanned = cache(self._residuals_of), set(choices if scanned else ())

    def usual(self, replica: Replica) -> Replica:
        return structs.replace(replica, **{name: values[0] for name, values in self._choices.items()})

    def timed(self, replica: Replica, costs: Floats) -> Replica:
        values = (float(f"{cost:.5g}") for cost in (costs * self._scales).clip(1e-6, 1e9))
        return structs.replace(replica, timing=Timing(**dict(zip(Timing.__struct_fields__, values, strict=True))))

    def _residuals_of(self, replica: Replica) -> Floats:
        return np.concatenate([each.residuals(configure(replica)) for each in self._data])

    def loss(self, replica: Replica) -> float:
        return float(np.abs(self._residuals(replica)).mean())

    def _gap_loss(self, replica: Replica) -> float:
        """A stream's longest gap is a step that prompts have filled, so it shows the token budget."""
        errors = []
        for each in sorted(self._data, key=lambda each: -np.nanmax(each.max_gap_s, initial=0))[:2]:
            twin = EngineTwin(replica, replace(configure(replica), drafting=each.drafting), 1e9, each.layout)
            gaps_s = twin.play(each.plan, np.array(each.placed)).rows["max_gap_s"].to_numpy(float)
            errors.append(np.abs(np.log((gaps_s + 1e-3) / (each.max_gap_s + 1e-3))))
        known = (joined := np.concatenate(errors))[~np.isnan(joined)]
        return self.loss(replica) + 0.2 * float(np.median(known) if len(known) else 0)

    def chosen(self, replica: Replica) -> Replica:
        """With the best value of each limit in turn. The first value stands unless another clearly beats it."""
        for name, values in self._choices.items():
            loss = self._gap_loss if name == "max_num_batched_tokens" else self.loss
            if (now := getattr(replica, name)) and len(values) > 4 and name in self._scanned:
                values = [values[0], now, *sorted(values[1:], key=lambda value: abs(math.log(value / now)))[:3]]
            tries = [structs.replace(replica, **{name: value}) for value in dict.fromkeys(values)]
            losses = [loss(each) for each in tries]
            replica = tries[int(np.argmin(losses)) if min(losses) < 0.97 * losses[0] else 0]
            self._scanned.add(name)
        return replica

    def without_needless_slots(self, replica: Replica) -> Replica:
        """Costs that were fitted around a limit favour it, even if it is only the peak of a light run."""
        if (usual := self._choices.get("max_num_seqs", [replica.max_num_seqs])[0]) == replica.max_num_seqs:
            return replica
        free, loss = structs.replace(replica, max_num_seqs=usual), self.loss(replica)
        if self.loss(free) < 3 * loss and self.loss(free := self.refined(free, 4)) < loss + _SLOTS_GAIN:
            return free
        return replica

    def refined(self, replica: Replica, rounds: int) -> Replica:
        """Gauss-Newton on the absolute error, with costs that stay positive."""
        from scipy.optimize import nnls

        assert replica.timing
        costs, here = np.array(structs.astuple(replica.timing)) / self._scales, self._residuals(replica)
        for _ in range(rounds):
            nudged = (self._residuals(self.timed(replica, costs + nudge)) for nudge in _NUDGE * np.eye(len(costs)))
            slopes = np.column_stack([(each - here) / _NUDGE for each in nudged])
            weights, before = 1 / np.sqrt(np.abs(here) + 0.02), np.abs(here).mean()
            for damping in 1, 5, 25:
                above = np.vstack([slopes * weights[:, None], damping * np.eye(len(costs))])
                tried = nnls(above, np.append((slopes @ costs - here) * weights, damping * costs))[0]
                if np.abs(there := self._residuals(self.timed(replica, tried))).mean() < before:
                    costs, here = tried, there
                    break
            if np.abs(here).mean() > 0.985 * before:
                break
        return self.timed(replica, costs)


def _scales(data: Sequence[_Data]) -> Floats:
    """For each cost, in seconds, about the value at which it alone would explain the time that it is a part of."""
    first_s, end_s, due_s = (
        np.concatenate([getattr(each, name) for each in data]) for name in ("first_s", "end_s", "due_s")
    )
    prompts, outputs = (
        np.concatenate([each.plan.column(name) for each in data]) for name in ("input_tokens", "output_tokens")
    )
    ttft_s = np.where(np.isnan(first_s), (end_s - due_s) / outputs, first_s - due_s)
    per_step = np.concatenate([np.full(d.size, d.drafting.tokens_per_step if d.drafting else 1) for d in data])
    paces_s = (end_s - due_s - ttft_s) * per_step / np.where(outputs > 1, outputs - 1, np.nan)
    least_s = max(float(np.nanmin(ttft_s, initial=10)), 1e-4)
    step_s = least_s / 2 if np.isnan(paces_s).all() else max(float(np.nanpercentile(paces_s, 2)), 1e-4)
    longer = (prompts >= np.median(prompts)) & ~np.isnan(ttft_s)
    token_s = float(np.min((ttft_s[longer] - least_s / 2) / prompts[longer], initial=1))
    streams = max(each.held(np.nan_to_num(each.first_s)[:: 1 + each.size // 50])[0].mean() for each in data) + 1
    context = streams * (prompts.mean() + outputs.mean() / 2)
    pair_s = 2 * token_s * prompts.sum() / (prompts.astype(float) ** 2).sum()
    sampled = streams * (1 + max(d.drafting.tokens * d.drafting.share if d.drafting else 0 for d in data))
    return np.array(
        [least_s, step_s, step_s, token_s * prompts.mean(), token_s, step_s / sampled, pair_s, step_s / context]
    )
