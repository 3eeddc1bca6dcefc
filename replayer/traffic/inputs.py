"""Where traffic comes from: a trace, a table that holds a series, or Prometheus."""

import time
from collections.abc import Collection
from typing import Any

from replayer.core.errors import InputError, refuse_unused
from replayer.core.history import History
from replayer.core.options import Given
from replayer.core.tables import Trace
from replayer.runners.options import READING
from replayer.traces import Reading, read_trace
from replayer.traces.prometheus.api import connect
from replayer.traces.prometheus.history import read_history
from replayer.traces.prometheus.period import parse_period
from replayer.traces.sources import Sources
from replayer.traffic.options import LOAD_TRACE, PROMETHEUS, PrometheusOptions


@LOAD_TRACE.declares
def load_trace(trace: Sources, **options: Any) -> Trace:
    """The requests in a file, a folder, standard input (`-`), an https address, a DataFrame, or several of those."""
    return read_trace(trace, Reading(**reading_keys(LOAD_TRACE.given(options))))


def reading_keys(given: Given) -> dict[str, Any]:
    """How to read a trace, as the keys of a scenario's client."""
    return {each.field: value for each in READING if (value := given.value(each)) not in (None, False, {})}


def query_history(query: PrometheusOptions) -> History:
    """Rates of requests and tokens over time, and histograms of lengths, as Prometheus has kept them."""
    if not query.prometheus:
        raise InputError("Give the address of Prometheus, as --prometheus http://localhost:9090.")
    period = parse_period(query.start, query.end, query.step, time.time())
    with connect(query.prometheus, query.prometheus_key_env, query.prometheus_header, query.prometheus_ca_file) as api:
        return read_history(api, period, query.query, query.by, query.selector, query.dialect)


def check_one_source(given: Given, *, has_file: bool, shared: Collection[str] = ()) -> None:
    """Traffic comes from a file or from Prometheus. Each has its own flags, apart from those that are `shared`."""
    if has_file == ("prometheus" in given):
        raise InputError("Give either a file or --prometheus URL.")
    others, owner = (PROMETHEUS, "--prometheus") if has_file else (READING, "files")
    refuse_unused((each.name for each in others if given.get(each.name) and each.name not in shared), f"is for {owner}")
