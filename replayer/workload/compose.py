"""Scenario to Plan: clients, row policy, window, amplify, then speed."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from msgspec import structs

from replayer.core.errors import InputError, suggest
from replayer.core.kinds import Endpoint, main_endpoint
from replayer.core.slo import parse_slos
from replayer.core.tables import Flags, Floats, Plan, Trace
from replayer.core.units import format_duration, format_number, parse_duration
from replayer.workload import tasks
from replayer.workload.amplify import PlacedPeak, amplify, place_peak
from replayer.workload.clients import (
    ClientSource,
    Files,
    content_key,
    draws_at_random,
    finish,
    follower_source,
    generated_source,
    recorded_source,
    with_own_content,
)
from replayer.workload.columns import ClientRequests, check_size, random_stream
from replayer.workload.content import Content
from replayer.workload.generate import SIZE_ADVICE, expected_arrivals
from replayer.workload.merge import merge
from replayer.workload.pipelines import as_stage, pipelines
from replayer.workload.policy import TokenLimits, account, apply_policy
from replayer.workload.scenario import Client, Peak, Scenario
from replayer.workload.sending import endpoint_of, sending_fields
from replayer.workload.texts import Texts
from replayer.workload.window import Span, busiest, cut, parse_window, trim

_LEAST_REQUESTS = 1000
_MAX_DURATION_S = 100 * 365 * 86400

Clients = dict[str, ClientRequests]


def is_random(scenario: Scenario) -> bool:
    """Whether one lap differs from the next."""
    copied = scenario.amplify != 1 or (scenario.peak is not None and scenario.peak.factor != 1)
    return copied or any(draws_at_random(scenario.shaped(client)) for client in scenario.clients)


def compose(
    scenario: Scenario,
    files: Files,
    context_tokens: int | None = None,
    lap: int = 0,
    *,
    max_input_tokens: int | None = None,
) -> Plan:
    """The requests to send. Each `lap` is a fresh sample of whatever is random."""
    if scenario.rate:
        scenario = _with_task_arrivals(scenario, files)
    sources, limits = _sources(scenario, files, lap), TokenLimits(context_tokens, max_input_tokens)
    main = main_endpoint([*(each for s in sources.values() for each in _endpoints(s)), *_stated(scenario)])
    clients, adjusted, notes = _select(scenario, {name: _limited(s, main) for name, s in sources.items()}, limits)
    duration_s = max(requests.duration_s for requests in clients.values())
    clients, peak = _amplified(scenario, sources, clients, duration_s, lap)
    heads: dict[str, str] = {}
    for pipeline in pipelines([scenario.shaped(client) for client in scenario.clients]):
        heads |= {client.name: pipeline[0].name for client in pipeline}
        sources |= _followers(pipeline, clients[pipeline[0].name], files, scenario.seed, lap)
        stages = [clients[pipeline[0].name], *(_limited(sources[each.name], main) for each in pipeline[1:])]
        # To skip a call would leave its task short, so it is clipped.
        too_long = "clip" if scenario.too_long == "skip" else scenario.too_long
        changed, remarks = account(stages[1:], too_long, limits)
        adjusted, notes = dict(Counter(adjusted) + Counter(changed)), notes + remarks
        for place, stage in enumerate(stages):
            clients[pipeline[place].name] = as_stage(apply_policy(stage, too_long, limits), pipeline, place)
    judges_tasks = any(slo.metric == "task" for slo in parse_slos(scenario.slo_texts))
    for name, requests in clients.items():
        whole = tasks.sessions_as_tasks(requests) if judges_tasks else requests
        whole = whole if name in heads else tasks.gathered(whole)  # a stage holds only part of each task
        sources[name], clients[name] = finish(sources[name], whole, scenario.seed, lap)
    merged = merge(clients, sources, heads)
    del clients, requests, whole
    rows = merged["rows"]
    time_scale, scaled_s = _speed(scenario, len(rows), duration_s)
    if time_scale != 1:
        due_s = rows["due_s"].to_numpy()
        rows["due_s"] = np.where(due_s <= duration_s, np.minimum(due_s * time_scale, scaled_s), due_s * time_scale)
        merged["rows"] = rows = tasks.think_scaled(rows, time_scale, 1 if scenario.rate else time_scale)
    peak_s = None
    if peak:
        peak_s = max(0.0, peak.start_s) * time_scale, min(peak.end_s, duration_s) * time_scale
        notes.append(f"The peak is {format_number(peak.factor)}x, from {peak_s[0]:,.1f} s to {peak_s[1]:,.1f} s.")
    recorded = [source.trace for source in sources.values() if source.trace]
    # Among several traces, a note has to say which one it is about.
    several = len({trace.source for trace in recorded}) > 1
    carried = [f"{trace.source}: {note}" if several else note for trace in recorded for note in trace.notes]
    fields, remarks = sending_fields(scenario, rows)
    return Plan(
        duration_s=scaled_s,
        speedup=1 / time_scale if recorded else None,
        adjusted=adjusted,
        notes=(*dict.fromkeys(carried), *(note for s in sources.values() for note in s.notes), *remarks, *notes),
        peak_s=peak_s,
        **merged,
        **fields,
    )


def long_enough(scenario: Scenario, files: Files) -> Scenario:
    """For a command that varies the load. Arrivals that repeat with each pass of a short file would be too even."""
    scenario = _with_task_arrivals(scenario, files)
    if scenario.duration or any(client.recorded for client in scenario.clients):
        return scenario
    pass_s = _pass_s(scenario, files)
    rate_rps = sum((client.rate or 0) * _per_arrival(client, files) for client in scenario.clients)
    return structs.replace(scenario, duration=f"{pass_s * math.ceil(_LEAST_REQUESTS / (pass_s * rate_rps)):.9f}s")


def _with_task_arrivals(scenario: Scenario, files: Files) -> Scenario:
    rate_rps = None if scenario.clients[1:] else scenario.rate
    clients = tuple(tasks.with_arrivals(each, files.get(each.name), rate_rps) for each in scenario.clients)
    if clients == scenario.clients:
        return scenario
    loops = (scenario.shaped(old).loop for old, new in zip(scenario.clients, clients, strict=True) if old != new)
    return structs.replace(scenario, clients=clients, duration=scenario.duration or next(filter(None, loops), None))


def _size(client: Client, files: Files) -> tuple[int, int]:
    """Of a file that is played at the client's rate: its requests, and the arrivals that it takes to send them."""
    file, content = files.get(client.name), files.get(content_key(client))
    if isinstance(content, Content) and not client.trace:
        each = client.images.count if client.images else client.batch
        return (-(-len(content) // (each if isinstance(each, int) else 1)),) * 2
    trace = file.trace if isinstance(file, Texts) else file
    if client.trace and isinstance(trace, Trace):
        return len(trace.rows), tasks.count_tasks(client, trace)
    return (len(file.requests),) * 2 if client.requests and isinstance(file, Texts) else (1, 0)


def _per_arrival(client: Client, files: Files) -> float:
    requests, arrivals = _size(client, files)
    return requests / (arrivals or 1)


def _pass_s(scenario: Scenario, files: Files) -> float:
    """Until each file of requests or tasks has been sent once."""
    return max(_size(scenario.shaped(client), files)[1] / client.rate for client in scenario.clients if client.rate)


def _sources(scenario: Scenario, files: Files, lap: int) -> dict[str, ClientSource]:
    clients, seed = [scenario.shaped(client) for client in scenario.clients if not client.after], scenario.seed
    sources = {}
    for client in clients:
        if client.recorded and not isinstance(file := files[client.name], Content):
            sources[client.name] = recorded_source(client, file, seed, lap)
    if scenario.duration is None:
        duration_s = max([source.requests.duration_s for source in sources.values()] or [_pass_s(scenario, files)])
    else:
        duration_s = parse_duration(scenario.duration)
    generated = [client for client in clients if not client.recorded]
    if generated and not duration_s:
        raise InputError(
            "the trace spans no time, so the generated clients have no duration. Add one, such as 'duration: 10m'."
        )
    # Everything is drawn before a window or thinning takes some away, so neither lowers this estimate.
    copies = 1 if scenario.window else max(1, scenario.amplify)
    check_size(copies * sum(expected_arrivals(c, duration_s / (c.time_scale or 1)) for c in generated), SIZE_ADVICE)
    for client in generated:
        if not isinstance(given := files.get(client.name), list | Content):
            sources[client.name] = generated_source(client, given, duration_s, seed, lap)
    return {client.name: with_own_content(sources[client.name], files, seed, lap) for client in clients}


def _followers(
    pipeline: Sequence[Client], first: ClientRequests, files: Files, seed: int, lap: int
) -> dict[str, ClientSource]:
    sources = {}
    for client in pipeline[1:]:
        given = file if isinstance(file := files.get(client.name), Trace | Texts) else None
        sources[client.name] = with_own_content(follower_source(client, given, first, seed, lap), files, seed, lap)
    return sources


def _endpoints(source: ClientSource) -> list[Endpoint]:
    kinds = pd.unique(source.requests.extras["kind"]) if "kind" in source.requests.extras else [""]
    return [endpoint_of(source.client).for_kind(kind) for kind in kinds]


def _stated(scenario: Scenario) -> list[Endpoint]:
    return [(own := endpoint_of(client)).for_kind(own.kind) for client in scenario.clients if client.after]


def _limited(source: ClientSource, main: Endpoint) -> ClientRequests:
    """The limits are those of the main endpoint, so other requests are marked as free of them."""
    if (endpoints := _endpoints(source)) == [main]:
        return source.requests
    return source.requests.having(unlimited=(source.requests.extra("kind") != main.kind) | (main not in endpoints))


def _select(scenario: Scenario, sources: Clients, limits: TokenLimits) -> tuple[Clients, dict[str, int], list[str]]:
    """Applies the row policy and the window. Only rows inside the window are counted against the policy."""
    kept = {name: apply_policy(requests, scenario.too_long, limits) for name, requests in sources.items()}
    if not any(kept.values()):
        _, reasons = account(sources.values(), scenario.too_long, limits)
        why = " ".join(reasons) or "None arrived within the duration: raise it, or the clients' rates."
        raise InputError(f"there is no request to send. {why}")
    if scenario.window is None:
        # A client that has a place in time keeps it.
        placed = {c.name for c in scenario.clients if c.only or c.window or c.offset or scenario.shaped(c).loop}
        traced = (c.name for c in scenario.clients if c.recorded and not c.servegen)
        kept |= {name: trim(kept[name]) for name in traced if name not in placed}
        return kept, *account(sources.values(), scenario.too_long, limits)

    length_s = max(requests.duration_s for requests in sources.values())
    span, where = parse_window(scenario.window), []
    if not isinstance(span, Span):
        span = busiest(np.sort(np.concatenate([each.due_s for each in kept.values()]), kind="stable"), span.length_s)
        where = [f"The window {scenario.window} runs from {span.start_s:.3f} s to {min(span.end_s, length_s):.3f} s."]
    kept = {name: cut(requests, span) for name, requests in kept.items()}
    adjusted, notes = account([cut(each, span) for each in sources.values()], scenario.too_long, limits)
    if not any(kept.values()):
        why = " ".join(notes) or "Choose another window, such as busiest:10m."
        raise InputError(
            f"the window {scenario.window} holds no request to send; the workload lasts {format_duration(length_s)}. "
            + why
        )
    return kept, adjusted, where + notes


def _amplified(
    scenario: Scenario, sources: Mapping[str, ClientSource], clients: Clients, duration_s: float, lap: int
) -> tuple[Clients, PlacedPeak | None]:
    factors: dict[str, float | Floats] = {
        # ServeGen's requests are drawn at the client's own factor in the first place.
        name: scenario.amplify * (1 if source.client.servegen else source.client.amplify)
        for name, source in sources.items()
    }
    peak = None
    if scenario.peak:
        chosen = _in_peak(scenario.peak, sources, clients)
        due_s = np.sort(np.concatenate([clients[name].due_s[rows] for name, rows in chosen.items()]))
        peak = place_peak(scenario.peak, due_s, duration_s)
        for name, rows in chosen.items():
            if rows.any():
                factors[name] = factors[name] * np.where(rows, peak.factors(clients[name].due_s), 1)
    with np.errstate(over="ignore"):
        wanted = sum(float(np.broadcast_to(factors[name], len(each)).sum()) for name, each in clients.items())
    check_size(wanted, "Lower --amplify or --peak, or choose a shorter --window.")
    amplified = {
        # Copies stay within their own client's time. A client of one instant has none, and borrows the plan's.
        name: amplify(
            replace(requests, duration_s=requests.duration_s or duration_s),
            factors[name],
            random_stream(scenario.seed, lap, name, "amplify"),
            parse_duration(sources[name].client.offset or "0") if scenario.window is None else 0.0,
        )
        for name, requests in clients.items()
    }
    if not any(amplified.values()):
        count = sum(map(len, clients.values()))
        raise InputError(f"--amplify {wanted / count:g} leaves none of the {count:,} requests. Raise it.")
    return amplified, peak


def _in_peak(peak: Peak, sources: Mapping[str, ClientSource], clients: Clients) -> dict[str, Flags]:
    chosen, known = {}, list(sources)
    for name, source in sources.items():
        chosen[name] = np.full(len(clients[name]), not peak.clients or name in peak.clients)
        if source.trace and "tenant" in source.trace.rows:
            tenants = source.trace.rows["tenant"]
            known += tenants.cat.categories.tolist()
            chosen[name] |= tenants.isin(peak.clients).to_numpy()[clients[name].source_row]
    for name in set(peak.clients) - set(known):
        raise InputError(f"peak.clients: there is no client or tenant {name!r}. {suggest(name, known[:50])}")
    if not any(rows.any() for rows in chosen.values()):
        raise InputError("peak.clients: none of these sends a request in the window.")
    return chosen


def _speed(scenario: Scenario, count: int, duration_s: float) -> tuple[float, float]:
    """The factor on every interval, and the duration that results."""
    if scenario.rate is None:
        time_scale = scenario.time_scale or 1.0
        scaled_s = duration_s * time_scale
    elif duration_s:
        scaled_s = count / scenario.rate
        time_scale = scaled_s / duration_s
    else:
        what = "a single request" if count == 1 else f"{count:,} requests that all arrive at once"
        raise InputError(f"no rate can be set for {what}. Leave out --rate, or use a workload that spans some time.")
    if scaled_s > _MAX_DURATION_S or not 1e-12 < time_scale < 1e12:
        raise InputError(
            f"the plan would last {scaled_s:.3g} s, with intervals {time_scale:.3g} times their length. "
            "Check --rate, --time-scale and --time-unit."
        )
    return time_scale, scaled_s
