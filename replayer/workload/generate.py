"""The requests of a generated client."""

import math
from functools import partial

import numpy as np

from replayer.core.tables import Floats, Ints
from replayer.workload.columns import Requests, random_stream
from replayer.workload.scenario import Client, Lengths, LogNormal, Uniform


def generate(client: Client, duration_s: float, seed: int, lap: int) -> Requests:
    assert client.rate and client.input_tokens and client.output_tokens, "validation requires these"
    random = partial(random_stream, seed, lap, client.name)
    if client.arrivals == "constant":
        # Rounded first, or 0.07 a second for 100 s would come to a hair over 7 and gain an eighth request.
        due_s = np.arange(math.ceil(round(client.rate * duration_s, 6))) / client.rate
    else:
        due_s = _gamma_arrivals(client.rate, client.cv or 1.0, duration_s, random("arrivals"))
    return Requests(
        due_s=due_s,
        input_tokens=_lengths(client.input_tokens, len(due_s), random("input_tokens")),
        output_tokens=_lengths(client.output_tokens, len(due_s), random("output_tokens")),
        stream=random("stream").random(len(due_s)) < _streamed_share(client),
        source_row=np.arange(len(due_s)),
        duration_s=duration_s,
    )


def draws_at_random(client: Client) -> bool:
    fixed_lengths = isinstance(client.input_tokens, int) and isinstance(client.output_tokens, int)
    return not (client.arrivals == "constant" and fixed_lengths and _streamed_share(client) in (0, 1))


def _streamed_share(client: Client) -> float:
    return 1.0 if client.stream is None else float(client.stream)


def _gamma_arrivals(rate_rps: float, cv: float, duration_s: float, random: np.random.Generator) -> Floats:
    """Arrivals in [0, duration_s) with Gamma gaps. A CV of 1 makes them Poisson."""
    shape, scale_s = cv**-2, cv**2 / rate_rps
    # Time 0 falls inside a gap, and more likely a long one. Starting on an arrival instead would open every
    # bursty client with a burst, and add (cv² - 1) / 2 requests to its mean count.
    batches = [np.array([random.random() * random.gamma(shape + 1, scale_s)])]
    while (last_s := batches[-1][-1]) < duration_s:
        expected = (duration_s - last_s) * rate_rps
        gaps_s = random.gamma(shape, scale_s, int(expected + 4 * cv * math.sqrt(expected)) + 16)
        gaps_s[0] += last_s
        batches.append(np.cumsum(gaps_s))
    due_s = np.concatenate(batches)
    return due_s[: np.searchsorted(due_s, duration_s)]


def _lengths(lengths: Lengths, count: int, random: np.random.Generator) -> Ints:
    if isinstance(lengths, LogNormal):
        drawn = random.lognormal(math.log(lengths.median), lengths.sigma, count)
        return np.asarray(drawn.clip(lengths.min, lengths.max).round(), np.int64)
    if isinstance(lengths, Uniform):
        return random.integers(lengths.min, lengths.max, count, endpoint=True)
    return np.full(count, lengths, np.int64)
