"""The requests of a generated client."""

from functools import partial

import numpy as np

from replayer.core.errors import InputError
from replayer.core.tables import Floats, Ints, Trace
from replayer.core.units import parse_duration
from replayer.workload import draws
from replayer.workload.columns import ClientRequests, check_size, random_stream, scaled
from replayer.workload.scenario import Client, Conversation
from replayer.workload.texts import Texts

SIZE_ADVICE = "Lower the clients' rates, the duration or --amplify."


def expected_arrivals(client: Client, duration_s: float) -> float:
    return (client.rate or 0) * float(draws.curve_clock(client.curve, duration_s)[1][-1])


def generate(
    client: Client, duration_s: float, seed: int, lap: int, given: Trace | Texts | None = None
) -> ClientRequests:
    """`given` is what the client's `lengths_from` or `prompts` names."""
    assert client.rate, "validation requires it"
    random = partial(random_stream, seed, lap, client.name)
    moments_s, plain_s = draws.curve_clock(client.curve, duration_s)
    due_s = draws.arrivals(client.arrivals or "poisson", client.rate, client.cv or 1, plain_s[-1], random("arrivals"))
    if client.curve:
        due_s = np.interp(due_s, plain_s, moments_s)
    if client.burst_limit:
        due_s = draws.spaced(due_s, 1 / (client.burst_limit * client.rate), duration_s)
    turns = np.ones(len(due_s), np.int64)
    if client.session:
        turns = draws.lengths(client.session.turns, len(due_s), random("turns"))
        check_size(turns.sum(), "Lower the turns, the clients' rates or the duration.")
    count = int(turns.sum())
    rows, extras = np.arange(count), {}
    if isinstance(given, Trace):
        pairs = given.rows[["input_tokens", "output_tokens"]].to_numpy()
        inputs, outputs = pairs[random("pairs").integers(len(pairs), size=count)].T
    elif isinstance(given, Texts):
        extras = dict(zip(("copy", "text"), np.divmod(rows, len(given.prompts)), strict=True))
        inputs, outputs = given.input_tokens[extras["text"]], given.output_tokens[extras["text"]]
        extras["opening_chars"] = given.opening_chars[extras["text"]]
        if given.prefixes:
            extras["prefix"] = given.nodes[extras["text"]]
        if client.input_scale not in (None, 1):
            raise InputError(
                f"The client {client.name!r} sends your own prompts, whose lengths cannot be scaled. "
                "Give input_scale to the other clients alone, or give this one input_tokens in place of prompts."
            )
        if not client.output_tokens and not given.output_tokens.all():
            raise InputError(f"{client.prompts}: some prompts have no max_tokens. Give the client output_tokens.")
    if client.input_tokens:
        inputs = draws.lengths(client.input_tokens, count, random("input_tokens"))
    if client.output_tokens:
        outputs = draws.lengths(client.output_tokens, count, random("output_tokens"))
    if client.session and client.session.first_input_tokens:
        inputs[np.cumsum(turns) - turns] = draws.lengths(client.session.first_input_tokens, len(turns), random("first"))
    inputs, outputs = scaled(inputs, client.input_scale), scaled(outputs, client.output_scale)
    if client.session:
        return _conversations(client.session, due_s, turns, inputs, outputs, duration_s, random("think"))
    return ClientRequests(due_s, inputs, outputs, np.ones(count, bool), rows, duration_s, extras)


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
    think_s = np.full(len(rows), parse_duration(session.think_time))
    if session.think_cv:
        think_s *= random.gamma(session.think_cv**-2, session.think_cv**2, len(rows))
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
