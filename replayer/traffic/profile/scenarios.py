"""Scenarios that replay a stretch of the profiled traffic."""

import math
from typing import Any

import numpy as np
import pandas as pd
import yaml

from replayer.core.history import History
from replayer.core.tables import LABELS, Trace
from replayer.traces.layouts import SIZES
from replayer.traffic.profile.flow import heaviest
from replayer.traffic.profile.result import Event
from replayer.workload.window import Span


def around(event: Event) -> Span:
    """With some of the calm before it, for the server to warm up on."""
    lead_s = min((event.end_s - event.start_s) / 10, 300)
    return Span(max(0, math.floor(event.start_s - lead_s)), math.ceil(event.end_s))


def window_text(span: Span) -> str:
    return "..".join(f"{time_s:.6f}".rstrip("0").rstrip(".") + "s" for time_s in span)


def recorded_scenario(name: str, client: dict[str, Any]) -> str:
    return yaml.safe_dump({"format": 1, "name": name, "clients": [client]}, sort_keys=False, width=118)


def busiest_span(data: Trace | History, within: Span, length_s: float) -> Span:
    if isinstance(data, Trace):
        at_us = np.rint(data.rows["arrival_s"].to_numpy() * 1e6)
        at_us = at_us[slice(*np.searchsorted(at_us, np.array(within) * 1e6))]
        start_s = float(at_us[heaviest(at_us, length_s * 1e6)[0]]) / 1e6
    else:
        rates = data.rates["requests"].sum(axis=1).to_numpy()
        starts_s = data.step_s * np.arange(len(rates))
        inside = (starts_s + data.step_s > within.start_s) & (starts_s < within.end_s)
        start_s = float(starts_s[np.where(inside, rates, -1).argmax()])
    return Span(start_s, start_s + length_s)


def excerpt(trace: Trace, span: Span) -> pd.DataFrame:
    """The rows that `write_footprints` takes."""
    first, last = np.searchsorted(trace.rows["arrival_s"].to_numpy(), np.array(span) - 5e-7)
    rows = trace.rows.iloc[first:last]
    absent: dict[str, Any] = dict.fromkeys(LABELS) | {"stream": True}
    rows = rows.assign(**{name: value for name, value in absent.items() if name not in rows})
    optional = filter(rows.__contains__, ("prefix", "prefix_tokens", "kind", *SIZES))
    kept = ["input_tokens", "output_tokens", *absent, *optional]
    return rows[kept].assign(due_s=(rows["arrival_s"] - span.start_s).clip(0))
