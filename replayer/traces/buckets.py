"""Ways to group requests: nine sizes, cut at their own 33rd and 66th percentiles; and the large tenants."""

import numpy as np
import pandas as pd

from replayer.core.tables import Ints

LONG_TAIL = "long tail"
MOST_TENANTS = 12


def thirds(tokens: Ints) -> tuple[Ints, list[str]]:
    """Each length's third, and the ranges' names."""
    low, high = np.percentile(tokens, (33, 66), method="inverted_cdf").tolist() if len(tokens) else (0, 0)
    return (tokens > low).astype(np.int64) + (tokens > high), [f"<={low}", f"{low + 1}-{high}", f">{high}"]


def token_buckets(input_tokens: Ints, output_tokens: Ints) -> "pd.Categorical[str]":
    (inputs, input_names), (outputs, output_names) = thirds(input_tokens), thirds(output_tokens)
    names = [f"in {one}, out {other}" for one in input_names for other in output_names]
    return pd.Categorical.from_codes(3 * inputs + outputs, pd.Index(names))


def large_tenants(tenants: "pd.Series[str]") -> list[str]:
    """The fewest that send 90% of the requests, largest first; at most `MOST_TENANTS`."""
    sizes = tenants.value_counts()
    before = sizes.cumsum() - sizes
    return sizes.index[(before < 0.9 * len(tenants)) & (sizes > 0)].tolist()[:MOST_TENANTS]
