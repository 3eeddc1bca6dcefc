"""The warm-up, and short loads that expose a server's costs and limits."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from replayer.capacity.loads import Loads
from replayer.capacity.measurer import Measurer, StepRunner
from replayer.capacity.recording import Recording
from replayer.core.settings import Search
from replayer.core.tables import LABELS, Plan
from replayer.core.units import parse_duration
from replayer.workload.columns import GROUPS
from replayer.workload.stretch import uncached

_PROBING = 0.15  # of the time
_SHORT_PROMPT = 32
_LIVE_ALONE_S, _LIVE_VOLLEY_S = 0.5, 3.0
_OF_GRAPHS = [*GROUPS, "call", "after", "history", "prefix", "prefix_tokens", "think_s", "cancel_tokens"]
_FRESH = 1 << 20  # a copy that no step has
_VOLLEY_RPS = 400.0  # any faster, and the server's front end is what is measured


def warm_up(loads: Loads, settings: Search, runner: StepRunner, *, needed: bool) -> None:
    """For at least --warm-up, and for as long as the server is still getting quicker."""
    least_s = parse_duration(settings.warm_up) if settings.warm_up else None
    if least_s == 0 or (least_s is None and not needed):
        return
    began_s, rounds, measure = runner.left_s(), 0, Measurer(runner, ()).measure
    prompt = min(int(loads.workload.rows["input_tokens"].median()), 256)
    plan = _one_at_a_time(loads.workload, [prompt] * 6, settings.max_rate if loads.axis.is_rate else None)
    most_s = min(max(0.1 * began_s, least_s or 0), began_s / 2)
    while (spent_s := began_s - runner.left_s()) < most_s:
        if not (played := measure("warm-up", 0, plan, most_s - spent_s)):
            return
        rounds, waits_s = rounds + 1, played.columns.measured("e2e")[played.columns.ok]
        steady = not len(waits_s) or waits_s.max() < 2 * waits_s.min() + 0.05
        if rounds >= 2 and (steady or rounds >= 6) and began_s - runner.left_s() >= (least_s or 0):
            return


def probe(loads: Loads, settings: Search, measurer: Measurer, requests: int) -> Iterator[Recording]:
    """Ever larger volleys, until the server queues them or the time for probes is up."""
    runner, max_rps = measurer.runner, settings.max_rate if loads.axis.is_rate else None
    allowed_s = _PROBING * runner.left_s()
    until_s = runner.left_s() - allowed_s
    alone = measurer.measure("probe", 0, _alone(loads.workload, max_rps), allowed_s / 3)
    if alone is None:
        return
    yield alone
    paces_s = alone.columns.measured("tpot")[alone.columns.ok]
    pace_s = 0.01 if np.isnan(paces_s).all() else float(np.nanmedian(paces_s))
    longest = max(8, round(allowed_s / 25 / max(pace_s, 1e-4)))
    sample = loads.sample(loads.snap(loads.given), requests).plan
    first, count, rates = 0, 4, list[float]()
    while first + count <= len(sample.rows) and (left_s := runner.left_s() - until_s) > 0:
        volley = _volley(sample, first, count, longest, max_rps)
        if not (played := measurer.measure("probe", 0, volley, 1.3 * left_s + 0.5)):
            return
        yield played
        rates.append(played.columns.ok.sum() / max(played.length_s, 1e-3))
        fitting = int(1.2 * rates[-1] * (runner.left_s() - until_s))
        first_s, ends_s = played.columns["first_token_s"], played.columns["end_s"][played.columns.ok]
        queued = len(ends_s) and np.mean(first_s > np.median(ends_s)) > 0.3 and played.in_flight.max() > count / 2
        saturated = count >= 64 and (queued or rates[-1] < 1.3 * rates[-2])
        if saturated or fitting < 1.5 * count or count >= 1000:
            return
        first, count = first + count, min(4 * count, fitting, 1024)


def _one_at_a_time(workload: Plan, prompts: list[int], max_rps: float | None) -> Plan:
    if workload.contents or workload.endpoints:
        return _own_one_at_a_time(workload, prompts, max_rps)
    outputs = min(int(workload.rows["output_tokens"].max()), 8)
    labels = workload.rows[["client", *LABELS]].iloc[[0] * len(prompts)].reset_index(drop=True)
    rows = labels.assign(
        due_s=np.arange(len(prompts), dtype=float), input_tokens=prompts, output_tokens=outputs, stream=True
    )
    if max_rps:
        rows = rows.assign(session=0, think_s=1 / max_rps)
    return Plan(
        rows, len(prompts), concurrency=1, headers=workload.headers, models=workload.models, ranks=workload.ranks
    )


def _own_one_at_a_time(workload: Plan, prompts: list[int], max_rps: float | None) -> Plan:
    """For requests that are more than a prompt: at each endpoint, those that rank in length as the prompts do."""
    lengths, (endpoints, which) = workload.column("input_tokens"), workload.by_endpoint()
    shares = np.searchsorted(np.sort(lengths), prompts) / len(lengths)
    ranked = [np.flatnonzero(which == n)[np.argsort(lengths[which == n], kind="stable")] for n in range(len(endpoints))]
    chosen = np.column_stack([own[(shares * len(own)).astype(int).clip(max=len(own) - 1)] for own in ranked]).ravel()
    rows = _shortened(workload.rows.iloc[chosen].drop(columns=_OF_GRAPHS, errors="ignore"), 8, _LIVE_ALONE_S)
    rows = rows.assign(due_s=np.arange(len(rows), dtype=float), copy=_FRESH + np.arange(len(rows)))
    if max_rps:
        rows = rows.assign(session=0, think_s=1 / max_rps)
    return replace(workload, rows=rows, duration_s=len(rows), concurrency=1, prefixes=None, retries={}, peak_s=None)


def _shortened(rows: pd.DataFrame, longest_answer: int, live_s: float) -> pd.DataFrame:
    """Streamed where they can be, and with short answers and short live sessions."""
    kinds = rows["kind"] if "kind" in rows else pd.Series("", rows.index)
    if "audio_s" in rows:
        rows = rows.assign(audio_s=rows["audio_s"].mask(kinds == "realtime", rows["audio_s"].clip(upper=live_s)))
    outputs = rows["output_tokens"].clip(upper=longest_answer)
    return rows.assign(output_tokens=outputs, stream=kinds.isin(("", "realtime"))).reset_index(drop=True)


def _alone(workload: Plan, max_rps: float | None) -> Plan:
    """Prefill against length, and decode against context. The longest come last, in case time runs out."""
    lengths = np.percentile(workload.column("input_tokens"), [5, 25, 50, 50, 75, 90, 97, 99.5], method="lower").tolist()
    short = min(_SHORT_PROMPT, lengths[0])
    return _one_at_a_time(workload, [short, short, max(lengths[0] // 2, short), *lengths], max_rps)


def _volley(workload: Plan, first: int, count: int, longest_answer: int, max_rps: float | None) -> Plan:
    """The workload's own requests, nearly at once: decode against batch, the token budget, seats and the KV pool."""
    gap_s = 1 / min(max_rps or _VOLLEY_RPS, _VOLLEY_RPS)
    rows = workload.rows.iloc[first : first + count].drop(columns=["think_s", "cancel_tokens"], errors="ignore")
    if "task" in rows:  # a task's calls cannot be sent at once, so they go as lone requests
        rows = rows.drop(columns=_OF_GRAPHS, errors="ignore")
        rows = rows.assign(copy=first + np.arange(len(rows)) + 2 * _FRESH) if workload.texts else rows
        workload = replace(workload, prefixes=None)
    rows = _shortened(rows, longest_answer, _LIVE_VOLLEY_S).assign(due_s=gap_s * np.arange(len(rows)))
    return uncached(
        replace(workload, rows=rows, duration_s=gap_s * len(rows), concurrency=None, retries={}, peak_s=None)
    )
