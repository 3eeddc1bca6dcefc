"""A scenario, grown along one of a search's axes. Its fixed clients stay as they are."""

from typing import Any

from msgspec.structs import replace

from replayer.workload.scenario import Client, Peak, Scenario


def grown(scenario: Scenario, axis: str, factor: float) -> Scenario:
    """For `peak` and `concurrency`, `factor` is the value itself."""
    if axis == "concurrency":
        return replace(scenario, concurrency=round(factor))
    if axis == "peak":
        growing = tuple(client.name for client in scenario.clients if not client.fixed)
        peak = scenario.peak or Peak(factor=1)
        return replace(scenario, peak=replace(peak, factor=factor, clients=peak.clients or growing))
    clients = (each if each.fixed else _grown(scenario.shaped(each), axis, factor) for each in scenario.clients)
    return replace(scenario, clients=tuple(clients))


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
    return replace(client, **changes)
