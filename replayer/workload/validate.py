"""Plain data to a Scenario."""

import re
from typing import Any

from replayer.core.convert import Naming, convert
from replayer.core.errors import InputError
from replayer.workload.checks import check_scenario
from replayer.workload.scenario import FORMAT, Scenario


def validate(data: object, naming: Naming = str) -> Scenario:
    if not isinstance(data, dict):
        raise InputError("a scenario is a set of keys with values, among them 'clients', the list of its clients.")
    check_version(data)  # first, since a newer format's keys would otherwise be reported as mistakes
    scenario = convert(data, Scenario, naming)
    check_scenario(scenario, naming)
    return scenario


def check_version(data: dict[str, Any]) -> None:
    version = str(data.get("format"))
    if re.fullmatch(r"\d{1,9}", version) and int(version) > FORMAT:
        raise InputError(f"format {version} is newer than this replayer, which reads format {FORMAT}. Upgrade it.")
