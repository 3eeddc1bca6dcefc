"""The requests of a generated client."""

import math
from functools import partial
from typing import Any

import numpy as np

from replayer.core.tables import Floats, Ints, Trace
from replayer.core.units import parse_duration
from replayer.workload import draws
from replayer.workload.agents import generate_tasks
from replayer.workload.columns import ClientRequests, check_size, random_stream, scaled
from replayer.workload.scenario import Client, Conversation
from replayer.workload.texts import Texts

SIZE_ADVICE = "Lower the clients' rates, the duration or --amplify."


def expected_arrivals(client: Client, duration_s: float) -> float:
    return (client.rate or 0) * float(draws.curve_clock(client.curve, duration_s)[1][-1])


def arrivals(client: Client, rate: float, duration_s: float, random: draws.Random) -> Floats:
    moments_s, plain_s = draws.curve_clock(client.curve, duration_s)
    has_folder = any(media and media.folder for media in (client.audio, client.images))
    if (client.requests or client.trace or has_folder) and not client.arrivals:
        # Poisson arrivals, given their count: so a file is played exactly once in its own duration.
        due_s = np.sort(random.uniform(0, plain_s[-1], math.ceil(round(rate * plain_s[-1], 3))))
    else:
        due_s = draws.arrivals(client.arrivals or "poisson", rate, client.cv or 1, plain_s[-1], random)
    if client.curve:
        due_s = np.interp(due_s, plain_s, moments_s)
    if client.burst_limit and client.rate:
        due_s = draws.spaced(due_s, 1 / (client.burst_limit * client.rate), duration_s)
    return due_s


def generate(
    client: Client,
    duration_s: float,
    seed: int,
    lap: int,
    given: Trace | Texts | None = None,
    due_s: Floats | None = None,
) -> ClientRequests:
    """`given` is what its `lengths_from`, `prompts` or `requests` names. One that follows another has `due_s`."""
    random = partial(random_stream, seed, lap, client.name)
    rate_rps = client.rate or 0
    if isinstance(given, Texts) and client.requests:  # its rate counts turns
        rate_rps *= (len(given.firsts) - 1) / len(given.requests)
    if due_s is None:
        due_s = arrivals(client, rate_rps, duration_s, random("arrivals"))
    if isinstance(given, Texts):
        # Later laps start elsewhere, so that short steps do not all play the top of a long file.
        first = int(random("first").integers(len(given.firsts) - 1)) if lap and client.requests else 0
        return _own(client, given, due_s, first, duration_s, random("output_tokens"))

    def lengths(count: int, purpose: str = "") -> tuple[Ints, Ints]:
        inputs = outputs = np.zeros(count, np.int64)
        if isinstance(given, Trace):
            pairs = given.rows[["input_tokens", "output_tokens"]].to_numpy()
            inputs, outputs = pairs[random(f"{purpose}pairs").integers(len(pairs), size=count)].T
        if client.input_tokens:
            inputs = draws.lengths(client.input_tokens, count, random(f"{purpose}input_tokens"))
        if client.output_tokens:
            outputs = draws.lengths(client.output_tokens, count, random(f"{purpose}output_tokens"))
        return scaled(inputs, client.input_scale), scaled(outputs, client.output_scale)

    if client.agent:
        return generate_tasks(client.agent, due_s, duration_s, lengths, client.input_scale, random)
    if not (session := client.session):
        count = len(due_s)
        return ClientRequests(due_s, *lengths(count), np.ones(count, bool), np.arange(count), duration_s)
    turns = draws.lengths(session.turns, len(due_s), random("turns"))
    check_size(turns.sum(), "Lower the turns, the clients' rates or the duration.")
    inputs, outputs = lengths(int(turns.sum()))
    if session.first_input_tokens:
        firsts = draws.lengths(session.first_input_tokens, len(turns), random("first"))
        inputs[np.cumsum(turns) - turns] = scaled(firsts, client.input_scale)
    return _conversations(session, due_s, turns, inputs, outputs, duration_s, random("think"))


def _own(
    client: Client, texts: Texts, starts_s: Floats, first: int, duration_s: float, random: draws.Random
) -> ClientRequests:
    """Each arrival opens the file's next conversation."""
    copies, conversations = np.divmod(np.arange(len(starts_s)), len(texts.firsts) - 1)
    rows, owners = texts.turns((conversations + first) % (len(texts.firsts) - 1))
    others = draws.lengths(client.output_tokens, len(rows), random) if client.output_tokens else None
    outputs, natural = texts.outputs(rows, others, pin_limits=bool(client.prompts))
    outputs, (think_s, waited_s) = scaled(outputs, client.output_scale), texts.waited_s(rows, owners)
    extras: dict[str, Any] = {"copy": copies[owners], "text": rows, "natural_end": natural}
    if len(texts.requests) >= len(texts.firsts):
        extras |= {"session": owners, "think_s": think_s, "history": texts.carries[rows]}
    if links := texts.links:
        calls = np.arange(len(rows)) - np.searchsorted(owners, owners)
        extras |= {"task": owners, "call": calls, "after": links.after[rows], "think_s": think_s}
        extras |= {"session": np.arange(len(rows)) - calls + links.session[rows], "history": texts.carries[rows]}
        waited_s = np.zeros(len(rows))
    inputs, streams = texts.inputs(rows, outputs), texts.stream[rows] != 0
    return ClientRequests(starts_s[owners] + waited_s, inputs, outputs, streams, rows, duration_s, extras).in_order()


def _conversations(
    session: Conversation,
    starts_s: Floats,
    turns: Ints,
    added: Ints,
    outputs: Ints,
    duration_s: float,
    random: draws.Random,
) -> ClientRequests:
    """Sessions are whole, so the last ones run on past the duration."""
    sessions, rows = np.repeat(np.arange(len(turns)), turns), np.arange(len(added))
    firsts = (np.cumsum(turns) - turns)[sessions]
    think_s = draws.pauses(parse_duration(session.think_time), session.think_cv, len(rows), random)
    total_think_s, history_tokens = np.cumsum(think_s), np.cumsum(added + outputs) - outputs
    later = rows > firsts
    return ClientRequests(
        due_s=starts_s[sessions] + (total_think_s - total_think_s[firsts]),
        input_tokens=history_tokens - history_tokens[firsts] + added[firsts],
        output_tokens=outputs,
        stream=np.ones(len(rows), bool),
        source_row=rows,
        duration_s=duration_s,
        extras={"session": sessions, "think_s": np.where(later, think_s, np.nan), "history": later},
    ).in_order()
