"""Scenario to Plan: clients, row policy, window, amplify, then speed."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from replayer.core.errors import InputError
from replayer.core.tables import Plan, Trace
from replayer.core.units import format_duration, parse_duration
from replayer.traces import read_trace
from replayer.workload.amplify import amplify
from replayer.workload.columns import Requests, from_trace, random_stream, to_rows
from replayer.workload.generate import draws_at_random, generate
from replayer.workload.policy import account, apply_policy
from replayer.workload.scenario import Scenario
from replayer.workload.window import Span, busiest, cut, parse_window, trim

MAX_REQUESTS = 50_000_000
_MAX_DURATION_S = 100 * 365 * 86400

Clients = dict[str, Requests]


def read_traces(scenario: Scenario) -> dict[str, Trace]:
    """The trace of each recorded client, by the client's name. A file that clients share is read once."""
    sources = {client.name: (client.trace, client.time_unit) for client in scenario.clients if client.trace}
    traces = {source: read_trace(*source) for source in dict.fromkeys(sources.values())}
    return {name: traces[source] for name, source in sources.items()}


def is_random(scenario: Scenario) -> bool:
    """Whether one lap differs from the next."""
    return scenario.amplify != 1 or any(draws_at_random(client) for client in scenario.clients if not client.trace)


def compose(scenario: Scenario, traces: Mapping[str, Trace], context_tokens: int | None = None, lap: int = 0) -> Plan:
    """The requests to send. Each `lap` is a fresh sample of whatever is random."""
    clients, adjusted, notes = _select(scenario, _sources(scenario, traces, lap), context_tokens)
    duration_s = max(requests.duration_s for requests in clients.values())
    rows = to_rows(_amplified(scenario, clients, duration_s, lap), traces)
    time_scale, scaled_s = _speed(scenario, len(rows), duration_s)
    if time_scale != 1:
        rows["due_s"] = np.minimum(rows["due_s"].to_numpy() * time_scale, scaled_s)
    recorded = [traces[client.name] for client in scenario.clients if client.trace]
    # Among several traces, a note has to say which one it is about.
    several = len({trace.source for trace in recorded}) > 1
    carried = (f"{trace.source}: {note}" if several else note for trace in recorded for note in trace.notes)
    return Plan(rows, scaled_s, 1 / time_scale if recorded else None, adjusted, (*dict.fromkeys(carried), *notes))


def fingerprint(plan: Plan) -> str:
    """A hash of the times (to a microsecond), lengths, streaming, models and priorities.

    The names of clients and tenants never reach a server, so renaming a trace file does not change it.
    """
    digest = hashlib.sha256(np.rint(plan.rows["due_s"].to_numpy() * 1e6).astype("<i8").data)
    for column in "input_tokens", "output_tokens", "stream":
        digest.update(plan.rows[column].to_numpy().astype("<i8").data)
    for label in "model", "priority":
        # Numbered afresh, since a categorical's own codes depend on categories that no row may use.
        codes, values = pd.factorize(plan.rows[label])
        digest.update(codes.astype("<i8").data)
        digest.update(json.dumps([str(value) for value in values]).encode())
    return digest.hexdigest()[:16]


def _sources(scenario: Scenario, traces: Mapping[str, Trace], lap: int) -> Clients:
    if scenario.duration is None:
        duration_s = max(traces[client.name].duration_s for client in scenario.clients if client.trace)
    else:
        duration_s = parse_duration(scenario.duration)
    generated_rps = sum(client.rate or 0 for client in scenario.clients)
    if generated_rps and not duration_s:
        raise InputError("the trace has no length for generated clients to match. Add one, such as 'duration: 10m'.")
    # Everything is drawn before a window or thinning takes some away, so neither lowers this estimate.
    copies = 1 if scenario.window else max(1, scenario.amplify)
    _check_size(generated_rps * duration_s * copies, "Lower the clients' rates, the duration or --amplify.")
    return {
        client.name: from_trace(traces[client.name])
        if client.trace
        else generate(client, duration_s, scenario.seed, lap)
        for client in scenario.clients
    }


def _select(
    scenario: Scenario, sources: Clients, context_tokens: int | None
) -> tuple[Clients, dict[str, int], list[str]]:
    """Applies the row policy and the window. Only rows inside the window are counted against the policy."""
    kept = {name: apply_policy(requests, scenario.too_long, context_tokens) for name, requests in sources.items()}
    if not any(kept.values()):
        _, reasons = account(sources.values(), scenario.too_long, context_tokens)
        why = " ".join(reasons) or "None arrived within the duration: raise it, or the clients' rates."
        raise InputError(f"there is no request to send. {why}")
    if scenario.window is None:
        kept |= {client.name: trim(kept[client.name]) for client in scenario.clients if client.trace}
        return kept, *account(sources.values(), scenario.too_long, context_tokens)

    length_s = max(requests.duration_s for requests in sources.values())
    span, where = parse_window(scenario.window), []
    if not isinstance(span, Span):
        span = busiest(np.sort(np.concatenate([each.due_s for each in kept.values()]), kind="stable"), span.length_s)
        where = [f"The window {scenario.window} runs from {span.start_s:.3f} s to {min(span.end_s, length_s):.3f} s."]
    kept = {name: cut(requests, span) for name, requests in kept.items()}
    adjusted, notes = account([cut(each, span) for each in sources.values()], scenario.too_long, context_tokens)
    if not any(kept.values()):
        why = " ".join(notes) or "Choose another, or let busiest:10m find one."
        raise InputError(
            f"the window {scenario.window} holds no request to send; the workload lasts {format_duration(length_s)}. "
            + why
        )
    return kept, adjusted, where + notes


def _amplified(scenario: Scenario, clients: Clients, duration_s: float, lap: int) -> Clients:
    factor, count = scenario.amplify, sum(map(len, clients.values()))
    _check_size(factor * count, "Lower --amplify, or choose a shorter --window.")
    if factor == 1:
        return clients
    amplified = {
        # Copies stay within their own client's time. A client of one instant has none, and borrows the plan's.
        name: amplify(
            replace(requests, duration_s=requests.duration_s or duration_s),
            factor,
            random_stream(scenario.seed, lap, name, "amplify"),
        )
        for name, requests in clients.items()
    }
    if not any(amplified.values()):
        raise InputError(f"--amplify {factor:g} leaves none of the {count:,} requests. Raise it.")
    return amplified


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


def _check_size(count: float, advice: str) -> None:
    if count > MAX_REQUESTS:
        size = f"{count:,.0f}" if count < 1e15 else f"{count:.3g}"
        raise InputError(f"the plan would need {size} requests, and the limit is {MAX_REQUESTS:,}. {advice}")
