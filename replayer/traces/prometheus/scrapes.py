"""The busiest hour of a history, scrape by scrape, since a rate over four scrapes hides bursts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from replayer.core.history import History, Scrapes
from replayer.core.tables import Floats
from replayer.traces.prometheus.api import Labels, Prometheus

_REPLICA = "job, instance, pod"
# SGLang repeats its gauges for each rank that shares a batch, and gives a total beside each priority's part.
_REPEATS = "tp_rank, pp_rank, moe_ep_rank, priority"
_SHORTEST_INTERVAL_S = 5
_MOST_INTERVALS = 1500


class Selectors(NamedTuple):
    finished: str
    latency: str | None = None
    running: str | None = None
    waiting: str | None = None


class _ScrapedReplica(NamedTuple):
    """Its scrapes. Counters start at 0, and a metric that it lacks is None."""

    unix_s: Floats
    finished: Floats
    latency_s: Floats | None
    in_flight: Floats | None


def read_scrapes(server: Prometheus, sources: Sequence[Selectors], history: History, scrape_s: float) -> Scrapes | None:
    if (rows := history.busiest_hour()) is None:
        return None
    start_s, end_s = (history.start_unix_s + (row - 1) * history.step_s for row in (rows.start, rows.stop))
    interval_s = scrape_s * math.ceil(max(_SHORTEST_INTERVAL_S, (end_s - start_s) / _MOST_INTERVALS) / scrape_s)
    # Scope about twice an interval, so that a late scrape is not missed.
    moments = range(math.floor(start_s - interval_s), math.ceil(end_s + 2 * interval_s), int(interval_s / 2))
    replicas = [replica for source in sources for replica in _replicas(server, source, moments)]
    if not replicas:
        return None
    # Each replica is scraped at its own moment of the interval. An interval starts after the longest pause in those.
    offsets_s = np.array([(each.unix_s[len(each.unix_s) // 2] - start_s) % interval_s for each in replicas])
    ordered_s = np.sort(offsets_s)
    first_s = ordered_s[np.diff(ordered_s, prepend=ordered_s[-1] - interval_s).argmax()]
    delays_s = (offsets_s - first_s) % interval_s
    edges_s = np.arange(start_s + first_s - interval_s, end_s + interval_s, interval_s)
    earliest_s = max(start_s - interval_s / 2, min(each.unix_s[0] for each in replicas) - interval_s / 20)
    latest_s = min(end_s + interval_s / 2, max(each.unix_s[-1] for each in replicas) + interval_s / 20)
    edges_s = edges_s[(edges_s >= earliest_s) & (edges_s + delays_s.max() <= latest_s)]

    def at_edges(metric: str) -> Floats | None:
        if any(getattr(each, metric) is None for each in replicas):
            return None
        return np.array(
            [
                np.interp(edges_s + delay_s, each.unix_s, getattr(each, metric))
                for each, delay_s in zip(replicas, delays_s, strict=True)
            ]
        )

    finished, latency_s = at_edges("finished"), at_edges("latency_s")
    assert finished is not None
    latency_s = None if latency_s is None else np.diff(latency_s)
    return Scrapes(interval_s, delays_s / interval_s, np.diff(finished), latency_s, at_edges("in_flight"))


def _replicas(server: Prometheus, source: Selectors, moments: range) -> list[_ScrapedReplica]:
    def summed(query: str | None) -> dict[Labels, Floats]:
        return server.over(f"sum by ({_REPLICA}) ({query})", moments) if query else {}

    finished, latency_s = summed(source.finished), summed(source.latency)
    running, waiting = (summed(name and f"max without ({_REPEATS}) ({name})") for name in source[2:])
    replicas = []
    for labels, unix_s in server.over(f"max by ({_REPLICA}) (timestamp({source.finished}))", moments).items():
        scraped = np.unique(unix_s, return_index=True)[1]
        scraped = scraped[~np.isnan(unix_s[scraped])]
        if len(scraped) > 1 and labels in finished:
            in_flight = None
            if labels in running:
                in_flight = np.nansum([gauge[labels][scraped] for gauge in (running, waiting) if labels in gauge], 0)
            latency = _rises(latency_s[labels][scraped]) if labels in latency_s else None
            replicas.append(_ScrapedReplica(unix_s[scraped], _rises(finished[labels][scraped]), latency, in_flight))
    return replicas


def _rises(counter: Floats) -> Floats:
    """From 0, and level through a restart."""
    return np.nancumsum(np.diff(counter, prepend=counter[0]).clip(min=0))
