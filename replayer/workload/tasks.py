"""What composing does to tasks: it keeps each whole, and gives start times to those that have none."""

from dataclasses import replace

import numpy as np
import pandas as pd
from msgspec import structs

from replayer.core import graph
from replayer.core.errors import InputError
from replayer.core.tables import Flags, Floats, Trace
from replayer.workload.columns import ClientRequests, check_size
from replayer.workload.scenario import Client


def gathered(requests: ClientRequests) -> ClientRequests:
    """Each task's calls stand together, at the time of its start. So whatever cuts or scales time keeps tasks whole."""
    if "task" not in requests.extras or not len(requests):
        return requests
    tasks, due_s = requests.extras["task"], requests.due_s
    starts_s = np.where(tasks < 0, due_s, pd.Series(due_s).groupby(tasks).transform("min"))
    order = np.lexsort((requests.extra("call") * (tasks >= 0), tasks, starts_s))
    requests, later_s = replace(requests, due_s=starts_s).take(order), (due_s - starts_s)[order]
    rows, think_s = requests.table, requests.extra("think_s").copy()
    alone = (tasks[order] >= 0) & (np.bincount(graph.edges(rows).children, minlength=len(rows)) == 0)
    think_s[alone & (later_s > 0)] = later_s[alone & (later_s > 0)]
    think_s[alone & (graph.openers(rows) == np.arange(len(rows)))] = np.nan
    return requests.having(think_s=think_s)


def sessions_as_tasks(requests: ClientRequests) -> ClientRequests:
    """For an SLO on tasks, which would mean nothing if a search shortened their think times."""
    if "think_s" not in requests.extras:
        return requests
    sessions, tasks = requests.extras["session"], requests.extra("task")
    plain, turns = (tasks < 0) & (sessions >= 0), pd.Series(sessions).groupby(sessions).cumcount().to_numpy()
    return requests.having(
        task=np.where(plain, tasks.max(initial=-1) + 1 + sessions, tasks),
        call=np.where(plain, turns, requests.extra("call")),
    )


def without(requests: ClientRequests, dropped: Flags) -> ClientRequests:
    """What waited for a dropped call waits for that call's own parents."""
    if "after" not in requests.extras:
        return requests.take(~dropped)
    calls, after = requests.extras["call"], requests.extras["after"].astype(object)
    # The rows of a task need not be in the order of its calls yet.
    order = np.lexsort((calls, requests.extras["task"]))
    parents, children = (order[side] for side in graph.edges(requests.take(order).table))
    touched = np.isin(children, children[dropped[parents]]) | dropped[children]
    touched &= requests.extras["task"][children] >= 0
    waits: dict[int, dict[int, None]] = {}
    for parent, child in zip(parents[touched].tolist(), children[touched].tolist(), strict=True):
        waits.setdefault(child, {}).update(waits.get(parent, {}) if dropped[parent] else {parent: None})
    for child, own in waits.items():
        after[child] = " ".join(str(calls[parent]) for parent in own)
    return requests.having(after=after).take(~dropped)


def started_at(requests: ClientRequests, starts_s: Floats, first: int, duration_s: float) -> ClientRequests:
    """The recorded tasks in turn, from number `first` on and round again, each at the next of those times."""
    requests = gathered(requests)
    heads = np.unique(graph.openers(requests.table))
    rounds, chosen = np.divmod(first + np.arange(len(starts_s)), len(heads))
    sizes = np.diff(heads, append=len(requests))[chosen]
    check_size(sizes.sum(), "Lower the client's rate or the duration.")
    owners = np.repeat(np.arange(len(sizes)), sizes)
    rows = np.arange(len(owners)) + (heads[chosen] - (np.cumsum(sizes) - sizes))[owners]
    return replace(requests.take(rows).as_copies(rounds[owners]), due_s=starts_s[owners], duration_s=duration_s)


def count_tasks(client: Client, trace: Trace) -> int:
    names = [name for name in ("task", "session") if name in trace.rows]
    if not names or client.wait_for_answers is False:
        raise InputError(
            f"The client {client.name!r} has a rate and a trace, so it starts the trace's tasks or sessions at that "
            f"rate, but {trace.source} has none that wait for answers. Remove its rate."
        )
    numbers = pd.DataFrame({name: trace.rows[name].cat.codes for name in names})
    return len(np.unique(graph.openers(numbers)))


def with_arrivals(client: Client, trace: object, rate_rps: float | None) -> Client:
    """Tasks that were each recorded from their own start have no rate to vary, until they arrive one after another."""
    if not isinstance(trace, Trace) or not client.recorded or "task" not in trace.rows:
        return client
    starts_s = trace.rows.groupby("task", observed=True)["arrival_s"].min()
    if client.wait_for_answers is False or starts_s.max() > 0 or trace.rows["task"].hasnans:
        return client
    own_rps = rate_rps or len(trace.rows) / max(trace.duration_s, 1)
    return structs.replace(client, rate=own_rps * len(starts_s) / len(trace.rows), loop=None)


def think_scaled(rows: pd.DataFrame, sessions: float, tasks: float = 1) -> pd.DataFrame:
    """A tool takes the same time at any load, so a change of rate scales only the think times of plain sessions."""
    if "think_s" not in rows:
        return rows
    factors = np.where(rows["task"] >= 0, tasks, sessions) if "task" in rows else sessions
    return rows.assign(think_s=rows["think_s"] * factors)
