"""What the requests are made of: their lengths, and who sends them."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from replayer.core.tables import Flags, Floats, Ints
from replayer.traces.buckets import LONG_TAIL, MOST_TENANTS, token_buckets
from replayer.traffic.profile.result import TEXT, WITH_IMAGES, KindShare, LengthHistogram, Spread, TrafficGroup

LONG_TOKENS = 32_768
OTHERS = "(others)"
_KIND_SIZES = ("input_tokens", "items", "images", "audio_s")
_PERCENTILES = (50, 95, 99)
_MOST_VALUES = 30
_COUNTED_UP_TO = 2_000_000
_CHUNK_ROWS = 65_536  # whose working arrays stay in the cache


class Totals(NamedTuple):
    """For each of some groups. NaN where tokens are not known."""

    requests: Floats
    input_tokens: Floats
    output_tokens: Floats

    def group(self, name: str, members: Sequence[int] | Ints, duration_s: float) -> TrafficGroup:
        requests, inputs, outputs = (float(column[members].sum()) for column in self)
        all_requests, all_inputs, all_outputs = (float(column.sum()) for column in self)
        return TrafficGroup(
            name,
            round(requests),
            ratio(requests, all_requests) or 0.0,
            ratio(requests, duration_s),
            ratio(inputs, all_inputs),
            ratio(outputs, all_outputs),
            ratio(inputs + outputs, all_inputs + all_outputs),
            ratio(inputs, requests),
            ratio(outputs, requests),
            len(members),
        )


def ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole > 0 and np.isfinite(part) else None


def tally(codes: NDArray[np.signedinteger[Any]], count: int, *weights: Ints) -> Floats:
    """For each code from -1 to `count` - 1, its rows and the sum of each of `weights`."""
    sums, rows = np.zeros((1 + len(weights), count + 1)), max(_CHUNK_ROWS, count)
    for first in range(0, len(codes), rows):
        places = codes[first : first + rows].astype(np.int64) + 1
        sums[0] += np.bincount(places, minlength=count + 1)
        for i, column in enumerate(weights, 1):
            sums[i] += np.bincount(places, column[first : first + rows], count + 1)
    return sums


def by_size(
    inputs: Ints, outputs: Ints, cuts: Sequence[Ints], duration_s: float
) -> tuple[list[TrafficGroup], TrafficGroup]:
    """The nine buckets that have requests, and the long prompts. `cuts` are each side's, from `lengths`."""
    (input_low, input_high), (output_low, output_high) = cuts
    # Three lengths have the same thirds as all of them, and so give the same names.
    names = token_buckets(*(np.append(cut, cut[1]) for cut in cuts)).categories
    codes = 3 * ((inputs > input_low).astype(np.int8) + (inputs > input_high))
    codes += (outputs > output_low).astype(np.int8) + (outputs > output_high)
    codes += 9 * (inputs > LONG_TOKENS).astype(np.int8)
    sums = tally(codes, 18, inputs, outputs)[:, 1:].reshape(3, 2, 9)
    sized = Totals(*sums.sum(axis=1))
    buckets = [sized.group(name, [i], duration_s) for i, name in enumerate(names) if sized.requests[i]]
    return buckets, Totals(*sums.sum(axis=2)).group(f"in >{LONG_TOKENS}", [1], duration_s)


def by_label(label: str, names: list[str], sums: Totals, duration_s: float) -> list[tuple[TrafficGroup, list[str]]]:
    """Largest first, each with the values that it stands for. Tenants past the first 90% of requests are one group."""
    order = np.argsort(-sums.requests, kind="stable")[: np.count_nonzero(sums.requests)]
    sizes, shown = sums.requests[order], _MOST_VALUES
    if label == "tenant":
        shown = min(MOST_TENANTS, int((np.cumsum(sizes) - sizes < 0.9 * sizes.sum()).sum()))
    parts = [(names[i], order[rank : rank + 1]) for rank, i in enumerate(order[:shown])]
    if len(order) > shown:
        parts.append((LONG_TAIL if label == "tenant" else OTHERS, order[shown:]))
    return [(sums.group(name, members, duration_s), [names[i] for i in members]) for name, members in parts]


def generating(rows: pd.DataFrame) -> Flags:
    """The requests for generated text, with or without images."""
    return rows["kind"].isna().to_numpy() if "kind" in rows else np.ones(len(rows), bool)


def by_kind(rows: pd.DataFrame) -> list[KindShare]:
    """Largest first."""
    if "kind" not in rows and "images" not in rows:
        return []
    text = generating(rows)
    pictured = rows["images"].to_numpy() > 0 if "images" in rows else np.zeros(len(rows), bool)
    members = {TEXT: text & ~pictured, WITH_IMAGES: text & pictured}
    if "kind" in rows:
        members |= {kind: (rows["kind"] == kind).to_numpy() for kind in rows["kind"].cat.categories}

    def mean(name: str, chosen: Flags) -> float | None:
        sizes = rows[name].to_numpy()[chosen] if name in rows else np.empty(0)
        return ratio(sizes.sum(), int(np.count_nonzero(sizes)))

    shares = [
        KindShare(name, count, count / len(rows), *(mean(size, chosen) for size in _KIND_SIZES))
        for name, chosen in members.items()
        if (count := int(chosen.sum()))
    ]
    return sorted(shares, key=lambda share: -share.requests)


def gaps(at_us: Floats) -> tuple[Spread, float]:
    """In milliseconds, and their CV."""
    gaps_us = np.diff(at_us)
    mean_us = float(gaps_us.mean())
    gaps_us.sort()  # quicker than selecting several ranks
    ranks = np.array([*_PERCENTILES, 100]) / 100 * (len(gaps_us) - 1)
    low, high = gaps_us[np.floor(ranks).astype(int)], gaps_us[np.ceil(ranks).astype(int)]
    p50, p95, p99, most = ((low + (high - low) * (ranks % 1)) / 1000).tolist()
    gaps_us -= mean_us
    deviation_us = float(np.square(gaps_us, out=gaps_us).mean()) ** 0.5
    return Spread(p50, p95, p99, mean_us / 1000, most), deviation_us / mean_us


def lengths(tokens: Ints) -> tuple[Spread, LengthHistogram, Ints]:
    """Also the 33rd and 66th percentiles. Counting each length is several times quicker than sorting the rows."""
    if (longest := int(tokens.max())) <= _COUNTED_UP_TO:
        values = np.flatnonzero(counts := tally(tokens, longest + 1)[0, 1:].astype(np.int64))
        counts = counts[values]
    else:
        values, counts = np.unique(tokens, return_counts=True)
    ranks = np.array(_PERCENTILES) / 100 * (len(tokens) - 1)
    low, high = (values[np.searchsorted(np.cumsum(counts), r, "right")] for r in (np.floor(ranks), np.ceil(ranks)))
    p50, p95, p99 = np.round(low + (high - low) * (ranks % 1), 6).tolist()
    mean = float(np.average(values.astype(np.float64), weights=counts))
    shares = np.bincount(np.ceil(np.log2(values.clip(min=1))).astype(np.int64), counts) / len(tokens)
    histogram = LengthHistogram([2.0**power for power in range(len(shares))], shares.tolist())
    cuts = np.percentile(values, (33, 66), weights=counts, method="inverted_cdf").astype(np.int64)
    return Spread(p50, p95, p99, mean, float(values[-1])), histogram, cuts


def bucketed_lengths(edges: Floats, counts: Floats, mean: float | None) -> tuple[Spread, LengthHistogram]:
    """Interpolated within a bucket as if lengths were log-normal. A percentile in the open last bucket is unknown."""
    below, bounds = np.append(0, np.cumsum(counts)) / counts.sum(), np.append(0, edges)

    def quantile(share: float) -> float | None:
        top = int(np.searchsorted(below, share))
        pair = slice(top - 1, top + 1)
        if not np.isfinite(bounds[top]):
            return None
        if below[top - 1] <= 0 or below[top] >= 1 or not bounds[top - 1]:  # an end bucket shows no such shape
            return float(np.interp(share, below[pair], bounds[pair]))
        low, wanted, high = map(NormalDist().inv_cdf, (below[top - 1], share, below[top]))
        return float(np.exp(np.interp(wanted, [low, high], np.log(bounds[pair]))))

    p50, p95, p99 = (quantile(percentile / 100) for percentile in _PERCENTILES)
    limits = [edge if np.isfinite(edge) else None for edge in edges.tolist()]
    return Spread(p50, p95, p99, mean), LengthHistogram(limits, np.diff(below).tolist())
