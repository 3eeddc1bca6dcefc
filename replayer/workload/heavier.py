"""A workload made heavier in one way: for a case of a stress matrix, or along a search's axis."""

from dataclasses import replace
from typing import Any

import numpy as np
from msgspec import structs

from replayer.core.tables import Floats, Plan
from replayer.workload.policy import TokenLimits
from replayer.workload.scenario import Client, Peak, Scenario
from replayer.workload.window import busiest

SPIKE_SHARE = 0.1
TAIL_SHARE = 0.05


def spiked(plan: Plan, factor: float, length_s: float) -> Plan:
    """From a third of the way in, arrivals come `factor` times as fast for a tenth of `length_s`, and then as before.

    The plan must last that much longer, since the spike uses up its requests.
    """
    assert plan.measured_s
    start_s, hold_s = plan.measured_s[0] + length_s / 3, SPIKE_SHARE * length_s

    def warped(times_s: Floats) -> Floats:
        return times_s - np.clip(times_s - start_s, 0, factor * hold_s) * (1 - 1 / factor)

    from_s, to_s = warped(np.array(plan.measured_s)).tolist()
    rows = plan.rows.assign(due_s=np.maximum.accumulate(warped(plan.column("due_s"))))
    return replace(plan, rows=rows, duration_s=to_s, measured_s=(from_s, to_s), peak_s=(start_s, start_s + hold_s))


def long_tailed(plan: Plan, limits: TokenLimits, seed: list[int]) -> Plan:
    """One request in twenty gets four times the p95 prompt and twice the p95 answer, as far as the limits allow."""
    inputs, outputs = plan.column("input_tokens"), plan.column("output_tokens")
    limit = limits.context_tokens or np.inf
    output = int(min(2 * np.percentile(outputs, 95), limit / 2))
    prompt = int(min(4 * np.percentile(inputs, 95), limit - output, limits.max_input_tokens or np.inf))
    # Users' own prompts, and the turns of a conversation, have the lengths that they have.
    free = (plan.column("text") < 0) & (plan.column("session") < 0) & (inputs <= prompt) & (outputs <= output)
    free &= plan.is_text
    chosen = free & (np.random.default_rng(seed).random(len(inputs)) < TAIL_SHARE)
    lengths = {"input_tokens": np.where(chosen, prompt, inputs), "output_tokens": np.where(chosen, output, outputs)}
    return replace(plan, rows=plan.rows.assign(**lengths))


def busiest_part(plan: Plan, length_s: float) -> Plan:
    if plan.duration_s <= length_s:
        return plan
    due_s = plan.column("due_s")
    start_s = min(busiest(due_s, length_s).start_s, plan.duration_s - length_s)
    rows = plan.rows.assign(due_s=due_s - start_s)[(due_s >= start_s) & (due_s <= start_s + length_s)]
    return replace(plan, rows=rows.reset_index(drop=True), duration_s=length_s, peak_s=None)


def grown(scenario: Scenario, axis: str, factor: float) -> Scenario:
    """Fixed clients stay as they are. For `peak` and `concurrency`, `factor` is the value itself."""
    if axis == "concurrency":
        return structs.replace(scenario, concurrency=round(factor))
    if axis == "peak":
        growing = tuple(client.name for client in scenario.clients if not client.fixed)
        peak = scenario.peak or Peak(factor=1)
        return structs.replace(scenario, peak=structs.replace(peak, factor=factor, clients=peak.clients or growing))
    clients = (each if each.fixed else _grown(scenario.shaped(each), axis, factor) for each in scenario.clients)
    return structs.replace(scenario, clients=tuple(clients))


def _grown(client: Client, axis: str, factor: float) -> Client:
    changes: dict[str, Any] = {}
    if axis in ("input", "length"):
        changes["input_scale"] = (client.input_scale or 1) * factor
    if axis in ("output", "length"):
        changes["output_scale"] = (client.output_scale or 1) * factor
    if axis == "time" and client.rate:
        changes["rate"] = client.rate * factor
    elif axis in ("time", "amplify"):  # a faster trace would end before the fixed clients do
        changes["amplify"] = client.amplify * factor
    return structs.replace(client, **changes)
