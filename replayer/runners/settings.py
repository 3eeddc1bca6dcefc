"""From a command's options to its scenario and its target."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from replayer.client.address import parse_address
from replayer.client.link import chosen_api
from replayer.core.errors import refuse_unused
from replayer.core.kinds import KINDS
from replayer.core.options import Given
from replayer.core.server_command import refuse_unfilled
from replayer.core.settings import Search, Stress, Target
from replayer.traces.sources import Sources
from replayer.workload.load import load_scenario, read_settings
from replayer.workload.scenario import Client, Scenario

# Settings of the simulated replica: keys with values, a file that has a `simulator` section, or several of those.
Simulator = Mapping[str, Any] | str | Path | Sequence[Mapping[str, Any] | str | Path] | None


def replica_keys(simulator: Simulator) -> dict[str, Any]:
    parts = [simulator] if isinstance(simulator, Mapping | str | Path) else simulator or []
    sections = (part if isinstance(part, Mapping) else read_settings(part, "simulator") for part in parts)
    return {key: value for section in sections for key, value in section.items() if value is not None}


def scenario_and_target(
    workload: Sources, given: Given, kind: str | None = None, start: tuple[str, ...] = ()
) -> tuple[Scenario, Target]:
    """The workload with the options laid over it, and the server that they name, or that `start` runs."""
    keys = given.fields(Client) | given.fields(Scenario)
    target = msgspec.structs.replace(given.read(Target), tokenizer=keys.get("tokenizer"))
    refuse_unfilled(target.start)
    target = msgspec.structs.replace(target, start=start or target.start)
    if target.start:
        others = {
            "url": target.urls,
            "virtual": target.virtual,
            "simulator": "simulator" in keys,
            "ray": target.ray not in (None, "local"),
        }
        refuse_unused(
            (name for name in others if others[name]), "cannot go with --start, which runs a server on this machine"
        )
    if target.urls and "simulator" in keys:
        refuse_unused(["simulator"], "cannot change a server at a --url")
    keys["simulator"] = replica_keys(keys.get("simulator"))
    if target.model and not (target.urls or target.start):  # the only server is the simulated one
        keys["simulator"] = {"model": target.model} | keys["simulator"]
        target = msgspec.structs.replace(target, model=None)
    # What is not text generation changes the workload itself, so the scenario has to know.
    if (api := kind or chosen_api(target, tuple(map(parse_address, target.urls[:1]))).name) in KINDS:
        keys["api"], target = api, msgspec.structs.replace(target, api="chat")
    return load_scenario(workload, search=given.fields(Search), stress=given.fields(Stress), **keys), target
