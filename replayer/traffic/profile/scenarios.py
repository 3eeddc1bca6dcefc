"""Scenarios that replay a stretch of the profiled traffic."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import yaml

from replayer.core.history import History
from replayer.core.tables import LABELS, Trace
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
    kept = ["input_tokens", "output_tokens", *absent, *filter(rows.__contains__, ("prefix", "prefix_tokens"))]
    return rows[kept].assign(due_s=(rows["arrival_s"] - span.start_s).clip(0))


def synthesised(history: History) -> str:
    from replayer.traffic.profile.synthesis import synthesised_scenario  # SciPy is slow to load, and a trace needs none

    return synthesised_scenario(history)


def synthesised_event(event: Event, history: History) -> str:
    """The clients that the history would give for this stretch, made to follow its rates from end to end."""
    span, step_s = around(event), history.step_s
    first, last = int(span.start_s / step_s), math.ceil(span.end_s / step_s)
    rates = {of: frame.iloc[first:last] for of, frame in history.rates.items()}
    document = yaml.safe_load(synthesised(replace(history, rates=rates)))
    requests = rates["requests"].rename(columns=str)
    gaps = requests.isna().all(axis=1)
    own = [client["name"] for client in document["clients"][:-1]]
    for client in document["clients"]:
        part = requests[[client["name"]]] if client["name"] in own else requests.drop(columns=own)
        rps = part.sum(axis=1).clip(lower=0).mask(gaps).interpolate(limit_direction="both")
        client["rate"] = float(f"{rps.mean():.6g}")
        client["curve"] = {"shape": "steps", "times": [float(f"{each:.4g}") for each in rps / rps.mean()]}
    document["assumptions"] = [text for text in document["assumptions"] if "busiest" not in text]
    document["assumptions"] += ["Gaps in the samples are bridged by straight lines."] * bool(gaps.any())
    document |= {"name": f"{event.name} (synthesised)", "duration": f"{len(requests) * step_s:.0f}s"}
    return yaml.safe_dump(document, sort_keys=False, default_flow_style=None, width=118)
