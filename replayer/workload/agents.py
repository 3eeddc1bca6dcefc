"""Generated task graphs: an agent's steps, the sub-agents that it starts, and how their contexts grow."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from replayer.core.tables import Flags, Floats, Ints
from replayer.core.units import parse_duration
from replayer.workload import draws
from replayer.workload.columns import ClientRequests, check_size, scaled
from replayer.workload.scenario import Agent, Lengths

_ADVICE = "Lower the steps, the fan-out, the clients' rates or the duration."

# From a count of calls and a purpose, to what each adds to its context and the length of its answer.
DrawLengths = Callable[[int, str], tuple[Ints, Ints]]


class _Calls(NamedTuple):
    """The steps of some agents, one agent after another."""

    agent: Ints
    step: Ints
    firsts: Ints  # the place of each agent's first step
    lasts: Ints

    @classmethod
    def of(cls, steps: Ints) -> "_Calls":
        check_size(steps.sum(), _ADVICE)
        agent, firsts = np.repeat(np.arange(len(steps)), steps), np.cumsum(steps) - steps
        return cls(agent, np.arange(len(agent)) - firsts[agent], firsts, firsts + steps - 1)


def generate_tasks(
    agent: Agent,
    starts_s: Floats,
    duration_s: float,
    lengths: DrawLengths,
    input_scale: float | None,
    random: Callable[[str], draws.Random],
) -> ClientRequests:
    """A step that starts sub-agents has them for its tool: the next step follows as soon as the last has answered."""

    def opened(added: Ints, firsts: Ints, stated: Lengths | None, purpose: str) -> None:
        if stated:
            added[firsts] = scaled(draws.lengths(stated, len(firsts), random(purpose)), input_scale)

    main = _Calls.of(draws.lengths(agent.steps, len(starts_s), random("steps")))
    added, outputs = lengths(len(main.agent), "")
    opened(added, main.firsts, agent.first_input_tokens, "first")
    spawners, steps, forked = np.empty(0, np.int64), np.empty(0, np.int64), False
    if sub := agent.sub_agents:
        spawns = random("spawns").random(len(main.agent)) < sub.chance
        spawns[main.lasts] = False
        fan_out = draws.lengths(sub.fan_out, int(spawns.sum()), random("fan_out"))
        check_size(fan_out.sum(), _ADVICE)
        spawners, forked = np.repeat(np.flatnonzero(spawns), fan_out), sub.context == "shared"
        steps = draws.lengths(sub.steps, len(spawners), random("sub steps"))
    subs = _Calls.of(steps)
    sub_added, sub_outputs = lengths(len(subs.agent), "sub ")
    stated = (sub.first_input_tokens if sub else None) or (None if forked else agent.first_input_tokens)
    opened(sub_added, subs.firsts, stated, "sub first")
    np.add.at(added, spawners + 1, sub_outputs[subs.lasts])  # the parent reads each one's last answer
    restart = np.full(len(starts_s), agent.compact_to_tokens) if agent.compact_to_tokens else added[main.firsts]
    inputs, carries = _contexts(main, added, outputs, agent.compact_at_tokens, restart)
    if forked:
        sub_added[subs.firsts] += (inputs + outputs)[spawners]
    sub_restart = restart[main.agent[spawners]]
    sub_inputs, sub_carries = _contexts(subs, sub_added, sub_outputs, agent.compact_at_tokens, sub_restart)
    sub_carries[subs.firsts] = forked

    # Each step is followed by the calls of its sub-agents.
    order = np.argsort(np.append(np.arange(len(inputs)), spawners[subs.agent]), kind="stable")
    task = np.append(main.agent, main.agent[spawners][subs.agent])
    call = np.argsort(order)
    call -= call[main.firsts][task]
    think_s = draws.pauses(parse_duration(agent.tool_time), agent.tool_cv, len(task), random("tools"))
    think_s[np.append(spawners + 1, len(inputs) + subs.firsts)], think_s[main.firsts] = 0, np.nan
    after = np.full(len(task), "", object)
    ends = len(inputs) + np.array([subs.firsts, subs.lasts])
    for spawner, first, last in zip(spawners.tolist(), *ends.tolist(), strict=True):
        after[first], after[spawner + 1] = str(call[spawner]), f"{after[spawner + 1]} {call[last]}".lstrip()
    extras = {
        "session": np.append(main.agent, len(starts_s) + subs.agent),
        "think_s": think_s,
        "history": np.append(carries, sub_carries),
        "task": task,
        "call": call,
        "after": after,
    }
    tokens = np.append(inputs, sub_inputs), np.append(outputs, sub_outputs)
    return ClientRequests(starts_s[task], *tokens, np.ones(len(task), bool), task, duration_s, extras).take(order)


def _contexts(calls: _Calls, added: Ints, outputs: Ints, limit: int | None, restart: Ints) -> tuple[Ints, Flags]:
    """Each prompt's length, and whether it carries the step before. One that would pass `limit` is a summary."""
    inputs, carries = added.copy(), calls.step > 0
    going = np.flatnonzero(calls.lasts > calls.firsts)
    rows = calls.firsts[going] + 1
    while len(rows):
        grown = inputs[rows - 1] + outputs[rows - 1] + added[rows]
        carries[rows] = grown <= (limit or np.inf)
        inputs[rows] = np.where(carries[rows], grown, restart[going])
        more = rows < calls.lasts[going]
        going, rows = going[more], rows[more] + 1
    return inputs, carries
