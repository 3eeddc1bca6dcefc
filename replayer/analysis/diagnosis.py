"""Why a run missed its SLO. Each rule looks at the requests that missed, and at what surrounded them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from msgspec.structs import replace

from replayer.analysis.inside import gauge
from replayer.analysis.results import Check, Diagnosis, Distribution, Limit, ServerLoad
from replayer.analysis.samples import Columns
from replayer.analysis.validity import REMEDY
from replayer.core.outcome import Outcome
from replayer.core.tables import Flags, Floats
from replayer.core.units import format_duration

_FINDINGS: dict[Limit, tuple[str, str]] = {
    "generator": ("The load generator is the limit, not the server.", f"{REMEDY}."),
    "cold_cache": (
        "Shared prefixes are missing from the server's cache.",
        "Warm the cache before taking traffic, check that prefix caching is on, enlarge it, or route by prefix.",
    ),
    "long_requests": (
        "Long prompts delay the short ones behind them.",
        "Give long prompts a pool of their own, or cap their share of a step (--long-prefill-token-threshold in vLLM).",
    ),
    "long_prompts": (
        "The longest prompts are too long for this bound.",
        "Loosen the bound, give those prompts an SLO of their own, shorten them, or add compute.",
    ),
    "slow_start": (
        "The server is slow just after the start.",
        "Warm the server up before it takes traffic, and before you measure it.",
    ),
    "noisy_tenant": (
        "One tenant's bursts delay the others.",
        "Give that tenant a quota, a lower priority or a pool of its own.",
    ),
    "kv_cache": (
        "The KV cache is too small.",
        "Give the cache more memory (--gpu-memory-utilization, an FP8 cache, more GPUs), or cap lengths.",
    ),
    "admission": (
        "The server limits how many requests it takes at once.",
        "Raise the server's limit on requests (--max-num-seqs, --parallel) if it has compute and memory to spare, "
        "or add replicas.",
    ),
    "prefill": (
        "Prefill, the processing of prompts, is the limit.",
        "Cache shared prefixes, shorten prompts, add compute (FP8, a faster GPU), or prefill in a pool of its own.",
    ),
    "decode": (
        "Decode, the generation of tokens, is the limit.",
        "Add memory bandwidth (a faster GPU, tensor parallelism), quantise, try speculation, or cap the batch.",
    ),
    "imbalance": (
        "The router loads the replicas unevenly.",
        "Route by load, or let the router move sessions off a busy replica.",
    ),
    "slow_replica": (
        "A slow replica holds the fleet back.",
        "Look for throttling or a noisy neighbour on it, replace it, or route by load.",
    ),
    "affinity": (
        "The router sends turns away from the replica that has their history cached.",
        "Route by the session header (--policy consistent_hash in vllm-router), or by prefix.",
    ),
    "compute": (
        "The model's computation is the limit.",
        "Add compute or replicas, send less in each request, or let the server batch more.",
    ),
    "endpoint": ("One of the workload's servers is the limit.", "Add replicas of that one first."),
    "answers": (
        "The server's answers break under load.",
        "Read them with --keep-answers. Suspect what changes with the batch: kernels, a quantised KV cache, "
        "prefix caching or speculation.",
    ),
    "unknown": (
        "The cause is unknown.",
        "Let replayer read the server's /metrics, and turn on its timings (--enable-per-request-metrics in vLLM).",
    ),
}
_LOOK_CLOSER = "Look at the timeline and the slowest requests in the report, or play a steady load at the same rate."
_NO_METRICS = "The server gave no metrics and no timings, so queueing cannot be told from prefill."
_FULL = 0.9
_LONG = 8  # times the median prompt


@dataclass(frozen=True)
class _Misses:
    """The requests that missed, and what surrounded them."""

    columns: Columns
    everything: Columns  # with the warm-up and the tail
    missed: Flags
    checks: list[Check]
    server: ServerLoad | None
    itl_ms: Distribution

    @cached_property
    def waited(self) -> bool:
        """Whether they lost their time before their first token, rather than after it."""
        failed = {check.metric for check in self.checks if check.verdict == "fail"}
        if failed & {"ttft", "queue"} or failed & {"itl", "tpot"}:
            return bool(failed & {"ttft", "queue"})
        columns = self.columns
        wait_s, whole_s = (self.served_s(columns) - columns.due_s)[self.missed], columns.measured("e2e")[self.missed]
        return bool(np.nansum(wait_s) > 0.3 * np.nansum(whole_s))

    @staticmethod
    def served_s(columns: Columns) -> Floats:
        """The first token, or the nearest that is known of it."""
        return np.fmin(np.fmin(columns["first_token_s"], columns["end_s"] - columns["decode_s"]), columns["end_s"])

    @cached_property
    def spans_s(self) -> tuple[Floats, Floats]:
        """For each request, the time in which it could have lost its SLO."""
        due_s = self.columns.due_s
        return due_s, np.fmax(due_s, self.served_s(self.columns) if self.waited else self.columns["end_s"])

    def worst(self, name: str) -> float | None:
        """A gauge's highest sample in or next to the span of each request that missed: the median of those."""
        times_s, values = gauge(self.columns.run, name)
        if not len(values):
            return None
        some = np.flatnonzero(self.missed)[:: 1 + int(self.missed.sum()) // 200]
        starts, ends = (np.searchsorted(times_s, edge_s[some]) for edge_s in self.spans_s)
        return float(np.median([values[max(a - 1, 0) : b + 1].max() for a, b in zip(starts, ends, strict=True)]))

    @cached_property
    def prefill_share(self) -> float | None:
        """Of the server's time. The quickest prefills, less the step that they rode in, give a token's cost."""
        columns = self.columns
        tokens = columns["prompt_tokens"] - np.nan_to_num(columns["cached_tokens"])
        known = columns.ok & (tokens > 0) & ~np.isnan(columns["prefill_s"])
        if known.sum() < 10 or not np.ptp(columns.due_s[known]):
            return None
        paces_s = (columns["decode_s"] / np.fmax(columns["completion_tokens"] - 1, 1))[known]
        step_s = float(np.nanpercentile(paces_s, 5)) if not np.isnan(paces_s).all() else 0.0
        longer = known & (tokens >= np.median(tokens[known]))
        token_s = np.percentile((columns["prefill_s"][longer] - step_s) / tokens[longer], 5)
        fleet = columns.run.replica_metrics
        replicas = max(
            1, *columns.rows[["url_index", "replica"]].nunique(), 0 if fleet is None else fleet["replica"].nunique()
        )
        busy_s = np.ptp(self.served_s(columns)[known]) * replicas
        return float(np.clip(token_s * tokens[known].sum() / busy_s, 0, 1)) if busy_s else None

    @cached_property
    def stall_share(self) -> float | None:
        """Of the time spent streaming, the part beyond the usual gap: prefills show there."""
        usual_ms, mean_ms = self.usual_gap_ms, self.itl_ms.mean
        return max(0.0, 1 - usual_ms / mean_ms) if usual_ms and mean_ms else None

    @property
    def usual_gap_ms(self) -> float | None:
        """None if most tokens were read together."""
        return self.itl_ms.p50 if (self.itl_ms.p50 or 0) > 0.2 else None


def diagnose(
    columns: Columns,
    everything: Columns,
    missed: Flags,
    checks: list[Check],
    server: ServerLoad | None,
    itl_ms: Distribution,
) -> Diagnosis | None:
    if not missed.any():  # only the backlog grew
        waits_s = np.nan_to_num(_Misses.served_s(columns) - columns.due_s)
        missed = (waits_s >= np.percentile(waits_s, 90)) & ~columns.not_sent
    if not missed.any():
        return None
    misses = _Misses(columns, everything, missed, checks, server, itl_ms)
    is_text = columns.of_kind("")[missed].mean() >= 0.5
    for limit, rule in _RULES if is_text else (*_RULES[:2], ("compute", _not_text)):
        if evidence := rule(misses):
            return named(limit, [evidence, *_surroundings(misses)])
    unknown = named("unknown", list(_surroundings(misses)) or [_NO_METRICS])
    return replace(unknown, advice=_LOOK_CLOSER) if server and misses.prefill_share is not None else unknown


def named(limit: Limit, evidence: list[str], remedy: str | None = None) -> Diagnosis:
    finding, advice = _FINDINGS[limit]
    return Diagnosis(limit=limit, finding=finding, evidence=evidence, advice=f"{remedy}." if remedy else advice)


def _surroundings(misses: _Misses) -> list[str]:
    counts = {name: misses.worst(name) for name in ("running", "waiting", "kv_usage")}
    parts = [
        f"{value:.0%} of its KV cache in use" if name == "kv_usage" else f"{value:,.0f} {name}"
        for name, value in counts.items()
        if value is not None
    ]
    return [f"Around the requests that missed, the server reported {', '.join(parts)}."] if parts else []


def _refusals(misses: _Misses) -> str | None:
    refused = misses.columns.refused()
    return f"It refused {refused.sum():,} requests as overload." if refused.sum() > misses.missed.sum() / 2 else None


def _errors(misses: _Misses) -> str | None:
    broken = int((misses.columns.failed & ~misses.columns.ended_as(Outcome.TIMEOUT)).sum())
    if broken <= misses.missed.sum() / 2:
        return None
    return f"{broken:,} requests failed with errors, which may have nothing to do with the load."


def _not_text(misses: _Misses) -> str:
    everything, due_s = misses.everything, misses.columns.due_s[misses.missed]
    ends_s = np.sort(np.fmax(everything["end_s"], everything.due_s))
    ahead = np.median(np.searchsorted(everything.due_s, due_s) - np.searchsorted(ends_s, due_s))
    if ahead < 1:
        return "Most requests that missed found the server idle, so they are too large for this bound."
    return f"The requests that missed found a median of {ahead:,.0f} others in flight."


def _slow_start(misses: _Misses) -> str | None:
    """The very first request had the server to itself, so no queue explains its wait."""
    columns, everything = misses.columns, misses.everything
    last = int(np.percentile(np.flatnonzero(misses.missed), 95, method="higher"))
    if everything.size > columns.size or not misses.missed[0] or not misses.waited or last >= columns.size / 2:
        return None
    waits_s, prompts = (
        misses.spans_s[1] - columns.due_s,
        columns["input_tokens"] - np.nan_to_num(columns["cached_tokens"]),
    )
    alike = columns.ok & (np.arange(columns.size) > last) & (prompts >= prompts[0])
    if alike.sum() < 3 or waits_s[0] < 3 * (later_s := float(np.median(waits_s[alike]))):
        return None
    return (
        f"The misses were among the first {last + 1:,} requests. The very first waited "
        f"{format_duration(float(waits_s[0]))} on an idle server, and later ones waited {format_duration(later_s)}."
    )


def _long_prompts(misses: _Misses) -> str | None:
    """Even at the quickest pace seen, and with every planned prefix cached, they could not have met the bound."""
    columns = misses.columns
    bound_ms = min(
        (c.bound_ms for c in misses.checks if c.metric == "ttft" and c.verdict == "fail" and c.bound_ms), default=0
    )
    computed = columns["input_tokens"] - np.nan_to_num(columns["cached_tokens"])
    known = columns.ok & columns.stream & (computed > 0)
    if not bound_ms or known.sum() < 10:
        return None
    waits_s, own = columns.measured("ttft")[known], columns["input_tokens"] - np.nan_to_num(columns["shared_tokens"])
    hopeless = own * np.min(waits_s / computed[known]) > bound_ms / 1000
    allowed = min(check.allowed_misses for check in misses.checks if check.bound_ms == bound_ms)
    if hopeless.sum() <= allowed or hopeless.mean() > 0.5:
        return None
    return (
        f"{hopeless.sum():,} prompts, of {own[hopeless].min():,.0f} new tokens or more, would miss on an idle server."
    )


def _cold_cache(misses: _Misses) -> str | None:
    columns = misses.columns
    planned, prompts = np.nansum(columns["shared_tokens"][columns.ok]), columns["input_tokens"]
    if not planned:
        return None
    hits = np.nan_to_num(columns["cached_tokens"])

    def rate(rows: Flags) -> float:
        return float(hits[rows & columns.ok].sum() / max(prompts[rows & columns.ok].sum(), 1))

    reported = not np.isnan(columns["cached_tokens"]).all()
    planned, seen = planned / prompts[columns.ok].sum(), rate(columns.ok) if reported else None
    seen = seen if reported or not misses.server else misses.server.cache_hit_rate
    if seen is not None and seen < planned - 0.15:
        return f"It had {seen:.0%} of the prompt tokens in its cache, although the workload shares {planned:.0%}."
    last = np.percentile(np.flatnonzero(misses.missed), 90)
    early = np.arange(columns.size) <= last
    if reported and last < columns.size / 2 and rate(early) < rate(~early) - 0.1:
        return f"The misses came at the start, with a hit rate of {rate(early):.0%}; later it was {rate(~early):.0%}."
    return None


def _long_requests(misses: _Misses) -> str | None:
    columns, everything = misses.columns, misses.everything
    bound = _LONG * np.median(columns["input_tokens"])
    long, short = (everything["input_tokens"] >= bound) & ~everything.not_sent, columns["input_tokens"] < bound
    hurt, spared = short & misses.missed, short & ~misses.missed
    if not long.any() or not spared.any() or hurt.sum() < misses.missed.sum() / 3:
        return None
    starts_s, ends_s = misses.spans_s
    ahead = np.searchsorted(everything.due_s[long], ends_s if not misses.waited else starts_s)
    behind_one = ahead > np.searchsorted(np.sort(misses.served_s(everything)[long]), starts_s)
    if behind_one[hurt].mean() < max(0.85, behind_one[spared].mean() + 0.4):
        return None
    return (
        f"{behind_one[hurt].mean():.0%} of the short requests that missed were behind a prompt of {bound:,.0f} tokens "
        f"or more, against {behind_one[spared].mean():.0%} of the rest. Such prompts are {1 - short.mean():.1%} of all."
    )


def _noisy_tenant(misses: _Misses) -> str | None:
    columns = misses.columns
    tenants, (starts_s, ends_s) = pd.Categorical(columns.rows["tenant"]), misses.spans_s
    reach_s = float(np.clip(2 * np.median((ends_s - starts_s)[misses.missed]), 1, max(np.ptp(starts_s) / 10, 1)))
    slots = ((starts_s - starts_s[0]) / reach_s * 4).astype(int)
    has_miss = np.bincount(slots, misses.missed) > 0
    before_a_miss = np.convolve(has_miss, np.ones(5))[4:] > 0
    if len(tenants.categories) < 2 or before_a_miss.mean() > 0.7:
        return None
    tokens, inside = columns["input_tokens"] + columns["output_tokens"], before_a_miss[slots]
    then, otherwise = (
        np.bincount(tenants.codes, tokens * rows, len(tenants.categories)) / count
        for rows, count in ((inside, before_a_miss.sum()), (~inside, (~before_a_miss).sum()))
    )
    excess = (then - otherwise).clip(min=0)
    worst = int(excess.argmax())
    others = int((misses.missed & (tenants.codes != worst)).sum())
    own = int((inside & (tenants.codes == worst)).sum())
    if excess[worst] < max(0.8 * excess.sum(), 2 * otherwise[worst], 0.4 * then.sum()) or not others or own < 20:
        return None
    return (
        f"Just before the misses, {tenants.categories[worst]} sent {then[worst] / then.sum():.0%} of the tokens, "
        f"against {otherwise[worst] / max(otherwise.sum(), 1e-9):.0%} at other times. "
        f"{others:,} requests of other tenants missed."
    )


def _kv_cache(misses: _Misses) -> str | None:
    usage, preemptions = misses.worst("kv_usage") or 0, misses.server and misses.server.preemptions
    if usage < _FULL and not (preemptions and preemptions >= misses.missed.sum() / 10):
        return None
    return f"The cache ran out, and {preemptions:,} requests were preempted." if preemptions else "The cache was full."


def _only_prefill(misses: _Misses) -> str | None:
    share = misses.prefill_share or 0
    return f"Prompts took about {share:.0%} of the server's time." if share >= 0.75 else None


def _slots(misses: _Misses) -> str | None:
    """Those that queue for a seat get one just as another leaves, so they all start in a batch of the same size."""
    columns, everything = misses.columns, misses.everything
    served, queued = everything.ok, misses.missed & columns.ok
    if not misses.waited or not queued.any():
        return None
    starts_s = np.sort((misses.served_s(everything) - np.nan_to_num(everything["prefill_s"]))[served])
    ends_s = np.sort(everything["end_s"][served])
    moments_s = misses.served_s(columns) - np.nan_to_num(columns["prefill_s"]) / 2 + 1e-6
    running = np.searchsorted(starts_s, moments_s) - np.searchsorted(ends_s, moments_s)
    slots = int(np.percentile(running[columns.ok], 99.5, method="lower"))
    if slots < 1 or np.mean(running[queued] >= 0.98 * slots - (slots > 3)) < 0.6:
        return None
    wait = format_duration(float(np.median((misses.served_s(columns) - columns.due_s)[queued])))
    doubt = (
        " It does not report its KV cache, which could be what limits it." if misses.worst("kv_usage") is None else ""
    )
    return f"It never served more than {slots:,} at a time, and the requests that missed waited {wait}.{doubt}"


def _reported_slots(misses: _Misses) -> str | None:
    """Over a network, jitter blurs the moments that `_slots` counts by. The server's own gauges do not suffer so."""
    running, waiting = (gauge(misses.columns.run, name)[1] for name in ("running", "waiting"))
    share = misses.prefill_share
    if not misses.waited or len(running) != len(waiting) or (share or 0) >= 0.45:
        return None
    queued = running[waiting > 1 + running / 10]
    # Seats that a step has just freed are empty in a sample. With prefill not ruled out, the evidence must be plainer.
    fewest, slack = (5, 0.02) if share is None else (2, 0.1)
    if len(queued) < fewest or np.mean(queued >= (1 - slack) * running.max() - (running.max() > 3)) < 0.8:
        return None
    return f"Whenever it had a queue, it ran about {running.max():,.0f} requests and no more."


def _prefill(misses: _Misses) -> str | None:
    share, stalls = misses.prefill_share, misses.stall_share
    # A server with time to spare takes in a run of prompts at once, unless it is out of slots or memory.
    unexplained = misses.waited and misses.worst("kv_usage") is not None
    if share is not None and (share >= 0.45 or (unexplained and share >= 0.2)):
        return f"Prompts took about {share:.0%} of the server's time, and the requests that missed arrived among many."
    paces_ms = 1000 * misses.columns.mean_gap_s[misses.missed & misses.columns.ok]
    if not misses.waited and misses.usual_gap_ms and np.sum(paces_ms > 2.5 * misses.usual_gap_ms) > len(paces_ms) / 2:
        stalled = 1 - misses.usual_gap_ms / np.nanmedian(paces_ms)
        return f"Prompts stall other requests' decoding: {stalled:.0%} of the slow requests' time went to such stalls."
    if share is None and (stalls or 0) >= 0.4:
        return f"Streams spent {stalls:.0%} of their time stalled, as they do while other requests' prompts run."
    return None


def _decode(misses: _Misses) -> str | None:
    paces_s = misses.columns.measured("tpot")
    if misses.waited or np.isnan(paces_s[misses.missed]).all():
        return None
    pace, best = (format_duration(float(s)) for s in (np.nanmedian(paces_s[misses.missed]), np.nanmin(paces_s)))
    # A short prompt rides in a step that the weights make slow anyway, so its share can come out as nothing.
    prompts = (
        f" Prompts took only {share:.0%} of the server's time." if (share := misses.prefill_share or 0) >= 0.01 else ""
    )
    return f"Each token took {pace} for the requests that missed, and {best} for the fastest request.{prompts}"


# A cause in the traffic comes before the resource that it exhausts.
_RULES: tuple[tuple[Limit, Callable[[_Misses], str | None]], ...] = (
    ("admission", _refusals),
    ("unknown", _errors),
    ("slow_start", _slow_start),
    ("long_prompts", _long_prompts),
    ("cold_cache", _cold_cache),
    ("long_requests", _long_requests),
    ("noisy_tenant", _noisy_tenant),
    ("kv_cache", _kv_cache),
    ("prefill", _only_prefill),
    ("admission", _slots),
    ("admission", _reported_slots),
    ("prefill", _prefill),
    ("decode", _decode),
)
