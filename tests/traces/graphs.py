"""What the tests of task graphs share."""

import json
from dataclasses import replace

import numpy as np

from replayer.core import graph
from replayer.traces import read_trace
from replayer.workload.agenda import Agenda
from replayer.workload.clients import read_files
from replayer.workload.compose import compose
from replayer.workload.load import load_scenario


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def as_published(path):
    """The reference figures of WEKA's files are of the main agent alone."""
    if "weka" not in path.parent.name:
        return path
    trace = read_trace(path)
    return replace(trace, rows=trace.rows[trace.rows["session"] == path.stem])


def planned(path, context_tokens=None, **flags):
    scenario = load_scenario(path, **flags)
    return compose(scenario, read_files(scenario), context_tokens)


def waits(plan):
    """Each call's parents and its wait, with every call known by the length of its answer."""
    names, (parents, children) = plan.column("output_tokens"), graph.edges(plan.rows)
    think_s = [None if np.isnan(each) else round(each, 6) for each in plan.column("think_s").tolist()]
    return {int(name): (sorted(names[parents[children == i]].tolist()), think_s[i]) for i, name in enumerate(names)}


def sent_s(plan, took_s):
    """When each request is sent to a server that takes these times."""
    agenda, times_s = Agenda(plan), np.full(len(plan.rows), np.nan)
    while (now_s := agenda.next_s) < np.inf:
        times_s[i := agenda.pop()] = now_s
        agenda.ended(i, now_s + took_s[i])
    return times_s
