"""The flags that read traffic from Prometheus, as keyword arguments."""

import time
from collections.abc import Collection, Sequence
from typing import TypedDict, Unpack

from replayer.core.errors import InputError, refuse_unused
from replayer.core.history import History
from replayer.runners.settings import given_options, several
from replayer.traces.prometheus.api import connect
from replayer.traces.prometheus.history import read_history
from replayer.traces.prometheus.period import parse_period


class HistoryOptions(TypedDict, total=False):
    prometheus: str | None
    query: str | None
    by: str | None
    start: str | None
    end: str | None
    step: str | None
    selector: str | None
    dialect: str | None
    prometheus_key_env: str | None
    prometheus_header: Sequence[str] | str | None
    prometheus_ca_file: str | None


def load_history(**options: Unpack[HistoryOptions]) -> History:
    """Rates of requests and tokens over time, and histograms of lengths, as Prometheus has kept them."""
    given = given_options(options, HistoryOptions)
    if not given.get("prometheus"):
        raise InputError("Give the address of Prometheus, as --prometheus http://localhost:9090.")
    period = parse_period(given.get("start"), given.get("end"), given.get("step"), time.time())
    access = given.get("prometheus_key_env"), several(given.get("prometheus_header")), given.get("prometheus_ca_file")
    with connect(given["prometheus"], *access) as server:
        return read_history(server, period, *(given.get(name) for name in ("query", "by", "selector", "dialect")))


def one_source(has_file: bool, reading: Collection[str], querying: Collection[str]) -> None:
    """Traffic comes from a file or from Prometheus, and each has its own flags."""
    if has_file == ("prometheus" in querying):
        raise InputError("Give either a file or --prometheus URL.")
    refuse_unused(querying if has_file else reading, f"is for {'--prometheus' if has_file else 'files'}")
