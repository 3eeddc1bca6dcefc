"""A scenario for traffic that is known only by its rates and histograms."""

import math
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pandas as pd
import yaml
from scipy.special import ndtr, ndtri

from replayer.core.errors import InputError
from replayer.core.history import History
from replayer.core.tables import Floats
from replayer.core.text import printable
from replayer.core.units import format_duration, format_number, four_digits
from replayer.traces.buckets import LONG_TAIL
from replayer.traffic.profile.arrival_cv import BURST_LIMIT, estimate_cv
from replayer.traffic.profile.result import Event
from replayer.traffic.profile.scenarios import around
from replayer.workload.fit import POOR_FIT
from replayer.workload.scenario import MAX_TOKENS

_MOST_CLIENTS = 12
_PLACEHOLDERS = {"input_tokens": 1000, "output_tokens": 200}
_QUANTILES = ndtri((np.arange(20_000) + 0.5) / 20_000)


def synthesised_scenario(history: History) -> str:
    """YAML for the busiest hour that has no gap, with a client for each large value of the history's label."""
    return _as_yaml(_synthesise(history, name_period=True))


def synthesised_event(event: Event, history: History) -> str:
    """The clients that the history would give for this stretch, made to follow its rates from end to end."""
    span, step_s = around(event), history.step_s
    first, last = int(span.start_s / step_s), math.ceil(span.end_s / step_s)
    rates = {of: frame.iloc[first:last] for of, frame in history.rates.items()}
    document = _synthesise(replace(history, rates=rates), name_period=False)
    requests = rates["requests"].rename(columns=str)
    gaps = requests.isna().all(axis=1)
    own = [client["name"] for client in document["clients"][:-1]]
    for client in document["clients"]:
        part = requests[[client["name"]]] if client["name"] in own else requests.drop(columns=own)
        rps = part.sum(axis=1).clip(lower=0).mask(gaps).interpolate(limit_direction="both")
        client["rate"] = float(f"{rps.mean():.6g}")
        client["curve"] = {"shape": "steps", "times": [float(f"{each:.4g}") for each in rps / rps.mean()]}
    if gaps.any():
        document["assumptions"].append("Gaps in the samples are bridged by straight lines.")
    return _as_yaml(document | {"name": f"{event.name} (synthesised)", "duration": f"{len(requests) * step_s:.0f}s"})


def _as_yaml(document: dict[str, Any]) -> str:
    top = {key: value for key, value in document.items() if key != "clients"}
    clients = yaml.safe_dump({"clients": document["clients"]}, sort_keys=False, default_flow_style=None, width=118)
    return yaml.safe_dump(top, sort_keys=False, width=118) + clients


def _synthesise(history: History, *, name_period: bool) -> dict[str, Any]:
    total = history.rates["requests"].sum(axis=1, min_count=1)
    if (rows := history.busiest_hour()) is None:
        raise InputError(f"{history.source} shows no requests to make a scenario of. Give another --start and --end.")
    rates = {name: frame.iloc[rows] for name, frame in history.rates.items()}
    duration_s = (rows.stop - rows.start) * history.step_s
    began = datetime.fromtimestamp(history.start_unix_s + (rows.start - 1) * history.step_s, UTC)
    total_rps = total.iloc[rows].clip(lower=0).to_numpy()
    bursts = estimate_cv(history.scrapes, total_rps, history.step_s)
    assumptions = [f"Synthesised from the rates at {history.source}, and not recorded request by request."]
    if name_period:
        assumptions.append(
            f"It is the busiest {format_duration(duration_s)} without a gap, from {began:%Y-%m-%d %H:%M} UTC: "
            f"{format_number(total.iloc[rows].mean())} requests/s, against {format_number(total.mean())} overall."
        )
    assumptions += [bursts.basis, "Prompt and answer lengths are drawn independently, and no prefix is shared."]
    shapes = {side: _fit(*history.lengths[side]) for side in _PLACEHOLDERS if side in history.lengths}
    assumptions += [_basis(side, shapes.get(side), side in rates) for side in _PLACEHOLDERS]
    everyone = [str(name) for name in rates["requests"]]
    clients = []
    for name, columns in _groups(rates["requests"]).items():
        requests = rates["requests"][columns].sum(axis=1).clip(lower=0).to_numpy()
        client: dict[str, Any] = {"name": name, "rate": four_digits(requests.mean())}
        curve = requests if bursts.arrivals is None else _finer(requests, total_rps, bursts.arrivals)
        curve = curve / curve.mean()
        if bursts.cv > 1:
            limit = max(BURST_LIMIT * total_rps.mean() / requests.mean(), 2 * curve.max())
            client |= {"arrivals": "gamma", "cv": bursts.cv, "burst_limit": four_digits(limit)}
        if curve.max() > 1.01 * curve.min():
            client["curve"] = {"shape": "steps", "times": [four_digits(each) for each in curve]}
        for side, placeholder in _PLACEHOLDERS.items():
            mean = _mean_length(rates, side, columns) or _mean_length(history.rates, side, everyone)
            if shape := shapes.get(side):
                client[side] = _lognormal(shape, mean)
            else:
                client[side] = min(max(round(mean or placeholder), 1), MAX_TOKENS)
        clients.append(client)
    duration = f"{duration_s:.0f}s"
    return {"format": 1, "name": "synthesised", "assumptions": assumptions, "duration": duration, "clients": clients}


def _finer(requests: Floats, total: Floats, arrivals: Floats) -> Floats:
    """A client's rate at each scrape: its share of that step's requests, times all the arrivals."""
    steps = np.arange(len(total)) + 0.5
    at = (np.arange(len(arrivals)) + 0.5) * len(total) / len(arrivals)
    finer: Floats = arrivals * np.interp(at, steps[total > 0], requests[total > 0] / total[total > 0])
    return finer if finer.any() else requests


def _groups(requests: pd.DataFrame) -> dict[str, list[str]]:
    sizes = requests.clip(lower=0).sum().sort_values(ascending=False, kind="stable")
    names = [str(name) for name in sizes.index[sizes > 0]]
    own = [name for name in names if name != LONG_TAIL and name and printable(name) == name][:_MOST_CLIENTS]
    rest = [name for name in names if name not in own]
    return {name: [name] for name in own} | ({LONG_TAIL: rest} if rest else {})


def _mean_length(rates: Mapping[str, pd.DataFrame], side: str, columns: list[str]) -> float | None:
    if side not in rates:
        return None
    tokens, requests = rates[side].reindex(columns=columns).to_numpy(), rates["requests"][columns].to_numpy()
    both = ~np.isnan(tokens + requests)
    return float(tokens[both].sum() / requests[both].sum()) if requests[both].sum() > 0 else None


def _fit(edges: Floats, counts: Floats) -> dict[str, float]:
    """The log-normal whose CDF is nearest the histogram's at its edges, within the buckets that hold requests."""
    used = np.flatnonzero(counts > 1e-9 * counts.sum())
    low = min(math.floor(edges[used[0] - 1]) + 1 if used[0] else 1, MAX_TOKENS)
    high = max(low, int(min(edges[used[-1]], MAX_TOKENS)))
    inner = slice(used[0], used[-1])
    logs, upto = np.log(edges[inner].clip(0) + 0.5), (np.cumsum(counts) / counts.sum())[inner]
    top = high if high < MAX_TOKENS else 2 * low if len(used) == 1 else 2 * float(edges[used[-1] - 1])
    middle, sigma, distance = math.log(low * top) / 2, max(math.log(top / low) / 4, 0.01), 0.0
    if len(logs) == 1:  # one edge fixes only one of the two
        middle = float(logs[0] - sigma * ndtri(upto[0]))
    elif len(logs):
        middles, sigmas = np.linspace(math.log(low), math.log(top), 600), np.geomspace(0.02, 4, 250)
        misses = ndtr((logs - middles[:, None, None]) / sigmas[:, None]) - upto
        i, j = np.unravel_index((misses**2).sum(axis=2).argmin(), misses.shape[:2])
        middle, sigma, distance = float(middles[i]), float(sigmas[j]), float(abs(misses[i, j]).max())
    return {"median": math.exp(middle), "sigma": sigma, "min": low, "max": high, "distance": distance}


def _lognormal(shape: dict[str, float], mean: float | None) -> dict[str, Any] | int:
    """The shape, moved to the mean that the token counters give: they are exact, and buckets are coarse."""
    low, high, median = int(shape["min"]), int(shape["max"]), shape["median"]
    if mean is not None:
        if not low < mean < high:
            return min(max(round(mean), 1), MAX_TOKENS)
        spread, under, over = np.exp(shape["sigma"] * _QUANTILES), 1.0, float(MAX_TOKENS)
        for _ in range(40):
            median = math.sqrt(under * over)
            under, over = (median, over) if (median * spread).clip(low, high).mean() < mean else (under, median)
    median = min(max(four_digits(median), low), high)
    return {
        "distribution": "lognormal",
        "median": median,
        "sigma": four_digits(shape["sigma"]),
        "min": low,
        "max": high,
    }


def _basis(side: str, shape: dict[str, float] | None, counted: bool) -> str:
    what = "Prompt lengths" if side == "input_tokens" else "Answer lengths"
    if shape is None and counted:
        return f"{what} are all set to their mean, because there is no histogram. That understates the tail."
    if shape is None:
        return f"{what} were not measured: {_PLACEHOLDERS[side]} tokens is a placeholder. Put in your own."
    poor = ", which is a poor fit" if shape["distance"] > POOR_FIT else ""
    moved = " Each client's distribution is shifted to that client's mean." if counted else ""
    return f"{what} are log-normal, within {shape['distance']:.1%} of the histogram's CDF at its edges{poor}.{moved}"
