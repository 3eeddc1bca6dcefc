"""Whether the server took requests in the order of their priorities."""

import numpy as np

from replayer.analysis.samples import Columns

_LEAST_AHEAD = 3  # one or two may already have been in prefill
_LEAST_CASES = 10


def priorities_ignored(columns: Columns) -> bool:
    """Whether the more urgent requests, arriving at a queue of the others, hardly ever overtook one."""
    known = columns.ok & ~np.isnan(columns["rank"] + columns["first_token_s"] + columns["sent_s"])
    ranks, sent_s, first_s = (columns[name][known] for name in ("rank", "sent_s", "first_token_s"))
    if len(levels := np.unique(ranks)) < 2:
        return False
    urgent = ranks < levels[len(levels) // 2]
    order = np.argsort(sent_s[~urgent])
    their_sent_s, their_first_s = sent_s[~urgent][order], first_s[~urgent][order]
    earlier = np.searchsorted(their_sent_s, sent_s[urgent])
    # A request that starts within a few times the shortest wait was not in a queue.
    soon_s = sent_s[urgent] + 3 * np.min(first_s - sent_s)
    queued = earlier - np.searchsorted(np.sort(their_first_s), soon_s) >= _LEAST_AHEAD
    # A margin, since first tokens of one step are not all read at one moment.
    overtook = first_s[urgent] < np.maximum.accumulate(their_first_s)[earlier - 1] - 0.005
    return bool(queued.sum() >= _LEAST_CASES and overtook[queued].mean() < 0.1)
