"""How a plan's requests are sent: headers, retries, and the server's names for models and priorities."""

import math
import os
import re
from typing import Any

import pandas as pd

from replayer.core.errors import InputError
from replayer.core.kinds import Endpoint
from replayer.core.tables import Retry
from replayer.core.units import parse_duration
from replayer.workload.scenario import Client, Scenario

_RANKS = {"critical": -2, "urgent": -2, "high": -1, "normal": 0, "default": 0, "standard": 0, "low": 1, "batch": 2}


def sending_fields(scenario: Scenario, rows: pd.DataFrame) -> tuple[dict[str, Any], list[str]]:
    """These fields of a Plan, and notes on them."""
    labels = rows["priority"].cat.categories.tolist()
    ranks = {label: scenario.priorities.get(label, _usual_rank(label)) for label in labels}
    unknown = ", ".join(repr(label) for label, rank in list(ranks.items())[:20] if rank is None)
    fields = {
        "concurrency": scenario.concurrency,
        "text": scenario.text,
        "retries": {
            client.name: Retry(
                retry.attempts,
                parse_duration(retry.patience) if retry.patience else math.inf,
                parse_duration(retry.backoff),
            )
            for client in scenario.clients
            if (retry := client.retry)
        },
        "endpoints": {each.name: endpoint_of(each) for each in scenario.clients if endpoint_of(each) != Endpoint()},
        "headers": {client.name: client.headers for client in scenario.clients if client.headers},
        "models": {client.model: client.model for client in scenario.clients if client.model} | scenario.models,
        "ranks": {label: rank for label, rank in ranks.items() if rank},
    }
    note = f"These priorities have no rank, and so count as normal: {unknown}. Rank them under 'priorities'."
    return fields, [note] if unknown else []


def endpoint_of(client: Client) -> Endpoint:
    return Endpoint(client.api, client.url, client.model if client.api or client.url else None)


def _usual_rank(label: str) -> int | None:
    return int(label) if re.fullmatch(r"-?\d{1,6}", label) else _RANKS.get(label.lower())


def expanded(value: str) -> str:
    """A header's value, with each ${NAME} read from the environment."""

    def read(name: re.Match[str]) -> str:
        if name[1] not in os.environ:
            raise InputError(f"A client's header needs the environment variable {name[1]}, which is not set.")
        return os.environ[name[1]].strip()

    return re.sub(r"\$\{(\w+)\}", read, value)
