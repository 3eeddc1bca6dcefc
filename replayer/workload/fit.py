"""From a trace to a scenario of generated clients that behave like its tenants."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from replayer.core.errors import InputError
from replayer.core.tables import Floats, Ints, Trace
from replayer.core.units import four_digits
from replayer.traces.buckets import LONG_TAIL, large_tenants
from replayer.workload import draws
from replayer.workload.scenario import Lengths, LogNormal, Normal, ParetoLogNormal, Uniform, Zipf
from replayer.workload.window import Busiest, Span, placed, within

FEWEST_REQUESTS = 30
_DRAWS = 40_000
_CLEARLY_BETTER = 0.01  # how much less distance a later, more complex candidate needs
_RATE_STEPS = 12
POOR_FIT = 0.1


@dataclass(frozen=True)
class Choice:
    """`distances` has each candidate's Kolmogorov-Smirnov distance: the largest gap between its CDF and the data's."""

    chosen: str
    distances: dict[str, float]


@dataclass(frozen=True)
class FittedClient:
    keys: dict[str, Any]  # as a scenario has them
    requests: int
    choices: dict[str, Choice]


def fit_clients(trace: Trace, window: Span | Busiest | None = None) -> tuple[list[FittedClient], float]:
    """The clients, and how long they last."""
    rows, duration_s = trace.rows[trace.rows["output_tokens"] > 0], trace.duration_s
    if window and len(rows):
        arrival_s = rows["arrival_s"].to_numpy()
        span = placed(window, arrival_s)
        rows, duration_s = rows.iloc[within(arrival_s, span)], min(span.end_s, duration_s) - span.start_s
        rows = rows.assign(arrival_s=(rows["arrival_s"] - span.start_s).clip(0, duration_s))
    if len(rows) < FEWEST_REQUESTS or duration_s <= 0:
        what = f"That window of {trace.source}" if window else trace.source
        raise InputError(f"{what} is too short to fit. A fit needs {FEWEST_REQUESTS} requests that span some time.")
    if "tenant" not in rows:
        return [_client("all", rows, duration_s)], duration_s
    sizes = rows["tenant"].value_counts()
    large = [name for name in large_tenants(rows["tenant"]) if sizes[name] >= FEWEST_REQUESTS]
    parts = {name: rows[rows["tenant"] == name] for name in large} | {LONG_TAIL: rows[~rows["tenant"].isin(large)]}
    return [_client(name, part, duration_s) for name, part in parts.items() if len(part)], duration_s


def _client(name: str, rows: pd.DataFrame, duration_s: float) -> FittedClient:
    keys: dict[str, Any] = {"name": name, "rate": four_digits(len(rows) / duration_s)}
    arrival_s, choices = rows["arrival_s"].to_numpy(), {}
    edges_s = np.linspace(0, duration_s, _RATE_STEPS + 1)
    counts = np.histogram(arrival_s, edges_s)[0]
    # A rate that moves by more than chance and by a fifth gets a curve, and the gaps are fitted with that taken out.
    if counts.std() > max(3 * counts.mean() ** 0.5, 0.2 * counts.mean()):
        keys["curve"] = {"shape": "steps", "times": [four_digits(count / counts.mean()) for count in counts]}
        arrival_s = np.interp(arrival_s, edges_s, np.append(0, np.cumsum(counts)) / len(rows) * duration_s)
    gaps_s = np.diff(arrival_s)
    if len(gaps_s) >= FEWEST_REQUESTS - 1 and gaps_s.any():
        cv = four_digits(np.clip(gaps_s.std() / gaps_s.mean(), 0.01, 100))
        kinds = {"poisson": 1.0, "constant": 0.0, "gamma": cv, "weibull": cv}
        drawn = {
            kind: np.diff(draws.arrivals(kind, 1, each, _DRAWS, np.random.default_rng(0))).round(2)
            for kind, each in kinds.items()
        }
        choices["arrivals"] = choice = _choose((gaps_s / gaps_s.mean()).round(2), drawn)
        keys |= {"arrivals": choice.chosen} | ({"cv": cv} if choice.chosen in ("gamma", "weibull") else {})
    for side in "input_tokens", "output_tokens":
        tokens = rows[side].to_numpy().clip(1, 10_000_000)
        specs = dict(_length_candidates(tokens))
        drawn_tokens = {kind: draws.lengths(spec, _DRAWS, np.random.default_rng(0)) for kind, spec in specs.items()}
        choices[side] = _choose(tokens, drawn_tokens)
        keys[side] = msgspec.to_builtins(specs[choices[side].chosen])
    if "stream" in rows and not rows["stream"].all():
        keys["stream"] = four_digits(rows["stream"].mean())
    for label in "scenario", "priority":
        if label in rows and rows[label].notna().all() and rows[label].nunique() == 1:
            keys[label] = str(rows[label].iloc[0])
    return FittedClient(keys, len(rows), choices)


def _length_candidates(tokens: Ints) -> Iterator[tuple[str, Lengths]]:
    low, high, logs = int(tokens.min()), int(tokens.max()), np.log(tokens)
    yield "fixed", int(np.median(tokens))
    if low == high:
        return
    median = float(np.clip(four_digits(np.exp(logs.mean())), low, high))
    yield "lognormal", LogNormal(median=median, sigma=four_digits(logs.std()), min=low, max=high)
    yield "normal", Normal(mean=four_digits(tokens.mean()), sigma=four_digits(tokens.std()), min=low, max=high)
    yield "uniform", Uniform(min=low, max=high)
    if high - low < 1_000_000:
        ranks, exponents = np.log(np.arange(1, high - low + 2)), np.geomspace(0.2, 5, 40)
        likelihoods = [-s * np.log(tokens - low + 1).mean() - np.log(np.exp(-s * ranks).sum()) for s in exponents]
        yield "zipf", Zipf(exponent=four_digits(exponents[np.argmax(likelihoods)]), min=low, max=high)
    mixes: dict[str, Lengths] = {}
    for share in 0.03, 0.07, 0.15, 0.25, 0.4, 0.55:
        start = int(np.quantile(tokens, 1 - share))
        body, tail = logs[tokens < start], logs[tokens >= start] - np.log(start)
        if len(body) > 1 and body.std() and tail.any():
            mixes[str(share)] = ParetoLogNormal(
                median=four_digits(np.exp(body.mean())),
                sigma=four_digits(body.std()),
                tail_share=four_digits(len(tail) / len(tokens)),
                tail_from=start,
                alpha=four_digits(np.clip(1 / tail.mean(), 0.1, 1000)),
                min=low,
                max=high,
            )
    if mixes:
        drawn = {share: draws.lengths(spec, _DRAWS, np.random.default_rng(0)) for share, spec in mixes.items()}
        yield "pareto-lognormal", mixes[_choose(tokens, drawn).chosen]


def _choose(data: Floats | Ints, drawn: dict[str, Any]) -> Choice:
    values, counts = np.unique(data, return_counts=True)
    upto = np.cumsum(counts) / len(data)
    distances = {}
    for kind, sample in drawn.items():
        before, after = (np.searchsorted(np.sort(sample), values, side) / len(sample) for side in ("left", "right"))
        distances[kind] = round(float(max(abs(after - upto).max(), abs(before - upto + counts / len(data)).max())), 3)
    best = min(distances.values())
    return Choice(next(kind for kind, each in distances.items() if each <= best + _CLEARLY_BETTER), distances)


def scenario_text(name: str, clients: list[FittedClient], duration_s: float) -> str:
    """YAML, with how well each choice fits in a comment beside it."""
    lines = [
        "format: 1",
        f"name: {json.dumps(name)}",
        "assumptions:",
        "  - Fitted to a trace. Gaps and both lengths are drawn independently, and no prefix is shared.",
        f"duration: {duration_s:.3f}s",
        "# Each distance is the largest gap between a candidate's CDF and the trace's: 0 is a perfect fit.",
        "clients:",
    ]
    for client in clients:
        for number, (key, value) in enumerate(client.keys.items()):
            if choice := client.choices.get(key):
                ranked = sorted(choice.distances.items(), key=lambda each: each[1])
                lines.append(f"    # Distances: {', '.join(f'{kind} {distance}' for kind, distance in ranked)}")
            lines.append(f"  {' ' if number else '-'} {key}: {json.dumps(value)}")
    return "\n".join(lines) + "\n"
