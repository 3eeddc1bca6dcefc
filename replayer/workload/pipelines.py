"""Clients that follow others, as rerank follows embed: each request of the first client opens a task of them all."""

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

import numpy as np

from replayer.core.errors import InputError, suggest
from replayer.core.units import parse_duration
from replayer.workload.columns import ClientRequests
from replayer.workload.scenario import Client


def pipelines(clients: Sequence[Client]) -> list[list[Client]]:
    """The clients of each, with the first in front and every other behind those that it follows."""
    named = {client.name: client for client in clients}
    for client in clients:
        for name in set(client.after) - named.keys():
            raise InputError(
                f"The client {client.name!r} comes after {name!r}, which is missing. {suggest(name, named)}"
            )
    try:
        order = list(TopologicalSorter({client.name: client.after for client in clients}).static_order())
    except CycleError as error:
        raise InputError(f"The clients {' -> '.join(map(repr, error.args[1]))} form a cycle of 'after'.") from None
    heads, found = dict[str, str](), dict[str, list[Client]]()
    for name in order:
        own = sorted({heads[each] for each in named[name].after}) or [name]
        if own[1:]:
            raise InputError(
                f"The client {name!r} follows both {own[0]!r} and {own[1]!r}, which arrive apart. Keep one."
            )
        heads[name] = own[0]
        found.setdefault(own[0], []).append(named[name])
    return [each for each in found.values() if each[1:]]


def as_stage(requests: ClientRequests, pipeline: Sequence[Client], place: int) -> ClientRequests:
    """Row i of every stage is a call of task i."""
    client, count = pipeline[place], len(requests)
    if requests.extra("session").max(initial=-1) >= 0:
        raise InputError(f"The client {client.name!r} has sessions or tasks, so it cannot be joined by 'after'.")
    after = " ".join(str(number) for number, each in enumerate(pipeline) if each.name in client.after)
    return requests.having(
        task=np.arange(count),
        session=np.full(count, -1),
        call=np.full(count, place),
        after=np.full(count, after, object),
        think_s=np.full(count, parse_duration(client.think_time or "0") if place else np.nan),
    )
