"""A request's latencies, defined once for the summary and for `requests.parquet`."""

from collections.abc import Callable

import numpy as np

from replayer.core.tables import Floats

LATENCIES = ("ttft", "tpot", "e2e")

# Gives a column of a run's rows by its name, with NaN for null.
GetColumn = Callable[[str], Floats]


def tokens_after_first(column: GetColumn) -> Floats:
    """The first chunk can stand for many tokens: its own, and reasoning that was not streamed."""
    return column("completion_tokens") - np.fmax(column("tokens_at_first"), 1)


def latency_s(metric: str, column: GetColumn) -> Floats:
    """One of LATENCIES for each request, whatever its outcome. NaN where there is no such figure."""
    if metric != "tpot":
        return column("first_token_s" if metric == "ttft" else "end_s") - column("due_s")
    later = tokens_after_first(column)
    # An answer that came in one piece shows no pace.
    intervals = np.where((later > 0) & (column("chunks") > 1), later, np.nan)
    return (column("end_s") - column("first_token_s")) / intervals
