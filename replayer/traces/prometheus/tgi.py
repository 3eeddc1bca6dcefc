"""TGI's prompt lengths, without the later rounds of long answers.

TGI generates at most 1,024 tokens in a round. It then validates the prompt and the answer so far as a new input, so
`tgi_request_input_length` has a request once for each round, 1,024 tokens longer each time.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from replayer.core.tables import Floats
from replayer.traces.prometheus.api import Labels
from replayer.traces.prometheus.lengths import Buckets, added_buckets

_ROUND_TOKENS = 1024
_MOST_ROUNDS = 256
_SMOOTHING_POINTS = 15  # a round counts when it starts and a request when it ends, which may be points apart


class TgiRates(NamedTuple):
    input_tokens: pd.DataFrame
    rounds: pd.DataFrame
    successes: pd.DataFrame
    failures: pd.DataFrame  # of those that had started a round
    output_tokens: pd.DataFrame


def first_rounds(
    rates: TgiRates, prompts: Mapping[Labels, Buckets], answers: Mapping[Labels, Buckets]
) -> tuple[pd.DataFrame, dict[Labels, Buckets]]:
    """The rate of the successes' prompt tokens, and the prompts' histograms."""
    tokens, rounds, successes, failures, output_tokens = (
        frame.fillna(0).rolling(_SMOOTHING_POINTS, min_periods=1, center=True).sum() for frame in rates
    )
    later = (rounds - successes - failures).clip(lower=0).clip(upper=output_tokens / _ROUND_TOKENS)
    if not rounds.to_numpy().any() or not successes.to_numpy().any():
        return rates.input_tokens, dict(prompts)
    later_each = float(later.to_numpy().sum() / successes.to_numpy().sum())
    shares = _shares_going_on(later_each, answers)
    added_tokens = _ROUND_TOKENS * float(shares @ np.arange(1, len(shares) + 1)) / (later_each or 1)
    mean = ((tokens - added_tokens * later) / rounds).clip(lower=1)
    factor = (mean * successes / tokens).where((rounds > 0) & (tokens > 0), 1)
    return rates.input_tokens * factor, {labels: _unshifted(each, shares) for labels, each in prompts.items()}


def _shares_going_on(later_each: float, answers: Mapping[Labels, Buckets]) -> Floats:
    """The share of requests that have a second round, a third, and so on.

    They add up to `later_each`, within what the answers' buckets allow. Earlier rounds get what is in doubt.
    """
    least, most = np.zeros(_MOST_ROUNDS), np.ones(_MOST_ROUNDS)
    if answers:
        edges, counts = added_buckets(list(answers.values()))
        ends = _ROUND_TOKENS * np.arange(1, _MOST_ROUNDS + 1)[:, None]
        least, most = ((each @ counts) / counts.sum() for each in (np.append(0, edges[:-1]) >= ends, edges > ends))
    if least.sum() > later_each:  # a version of TGI that has no rounds
        least *= later_each / least.sum()
    shares: Floats = least + np.diff(np.cumsum(most - least).clip(0, max(later_each - least.sum(), 0)), prepend=0)
    return shares


def _unshifted(rounds: Buckets, shares: Floats) -> Buckets:
    """The rounds up to an edge are the prompts up to it, plus a share of those up to 1,024 tokens less, and so on."""
    edges = np.array([0, *sorted(rounds)[:-1]])
    mixing = np.eye(len(edges))
    for number in np.flatnonzero(shares):
        shifted = edges - _ROUND_TOKENS * (number + 1)
        mixing += shares[number] * np.array([np.interp(shifted, edges, unit) for unit in np.eye(len(edges))]).T
    requests = rounds[math.inf] / (1 + shares.sum())
    upto = np.linalg.solve(mixing, [0, *(rounds[edge] for edge in edges[1:])]).clip(0, requests)
    return dict(zip(edges[1:].tolist(), upto[1:].tolist(), strict=True)) | {math.inf: requests}
