"""What each replica did in a run: by the requests that are known to be its own, or by its own metrics."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from replayer.analysis.results import ReplicaFigures
from replayer.analysis.samples import Columns, floats, tidy
from replayer.core.tables import Floats, Ints

MOST_REPLICAS = 256  # a header with more values than this names something else
_WINDOW_S = 3.0
_BLOCKS = 6
_FEWEST_STEPS = 12


class Steps(NamedTuple):
    """Stretches of decoding, in order of time on each replica."""

    replica: Ints
    gap_s: Floats  # the mean time between tokens
    load: Floats  # a row for each: 1, the streams, their context, and the tokens prefilled in a step


class Activity(NamedTuple):
    source: Literal["requests", "metrics"]
    figures: list[ReplicaFigures]
    arrived: Floats  # so far: a row for each replica, and a column for each of some moments
    in_flight: Floats  # likewise
    steps: Steps


def placement(columns: Columns) -> "pd.Categorical[str] | None":
    """Each request's replica, by the reply header or else by its URL. None unless there are several."""
    rows, urls = columns.run.rows, columns.run.info.urls
    if 1 < len(names := rows["replica"].dropna().unique()) <= MOST_REPLICAS:
        return pd.Categorical(columns.rows["replica"].astype(object), sorted(names))
    if (count := int(rows["url_index"].fillna(0).max()) + 1) < 2:
        return None
    names = [f"URL {number + 1}" for number in range(count)] if len(set(urls)) < count else list(urls)
    return pd.Categorical.from_codes(columns.rows["url_index"].fillna(-1).to_numpy(int), pd.Index(names))


def _mean_ms(seconds: Floats) -> float | None:
    known = seconds[~np.isnan(seconds)]
    return round(1000 * float(known.mean()), 3) if len(known) else None


def _integral(starts_s: Floats, ends_s: Floats, heights: Floats, at_s: Floats) -> Floats:
    """Up to each moment, of the total height of the spans that are open."""
    order = np.argsort(edges_s := np.append(starts_s, ends_s))
    areas = np.cumsum(np.append(heights, -heights)[order])[:-1] * np.diff(edges_s[order])
    return np.asarray(np.interp(at_s, edges_s[order], np.append(0, np.cumsum(areas))))


def of_requests(everything: Columns) -> Activity | None:
    if (placed := placement(everything)) is None:
        return None
    first_s, end_s, due_s = everything["first_token_s"], everything["end_s"], everything.due_s
    prompts, cached = np.fmax(everything["prompt_tokens"], everything["input_tokens"]), everything["cached_tokens"]
    if not (reported := not np.isnan(cached).all()):
        cached = everything["shared_tokens"]
    moments_s, figures, counts, steps = due_s[placed.codes >= 0][:: 1 + everything.size // 5000], [], [], []
    for number, name in enumerate(placed.categories):
        own = placed.codes == number
        ok, streams = own & everything.ok, own & (end_s > first_s)
        figures.append(
            ReplicaFigures(
                name=name,
                requests=int(own.sum()),
                cached_share=tidy(np.nansum(cached[ok]) / prompts[ok].sum()) if reported and ok.any() else None,
                in_flight=tidy(np.nansum((end_s - due_s)[own]) / max(np.nanmax(end_s, initial=0), 1e-9)),
                **{f"{metric}_ms": _mean_ms(everything.measured(metric)[ok]) for metric in ("ttft", "e2e", "queue")},  # type: ignore[arg-type]
                itl_ms=_mean_ms(everything.mean_gap_s[ok]),
            )
        )
        arrived = np.searchsorted(due_s[own], moments_s, "right")
        counts.append([arrived, arrived - np.searchsorted(np.sort(end_s[own]), moments_s, "right")])
        if (timed := ok & streams & (everything["chunks"] > 4)).any():
            spans_s, gaps = np.array([first_s[timed], end_s[timed]]), everything["chunks"][timed] - 1
            levels = (
                np.diff(_integral(first_s[streams], end_s[streams], heights[streams], spans_s), axis=0)[0]
                / np.diff(spans_s, axis=0)[0]
                for heights in (np.ones(everything.size), prompts)
            )
            order = np.argsort(first_s[began := own & ~np.isnan(first_s)])
            prefilled = np.append(0, np.cumsum((prompts - np.nan_to_num(cached))[began][order]))
            meanwhile = np.diff(prefilled[np.searchsorted(first_s[began][order], spans_s, "right")], axis=0)[0]
            load = np.column_stack([np.ones(len(gaps)), *levels, meanwhile / gaps])
            steps.append(Steps(np.full(len(gaps), number), everything.mean_gap_s[timed], load))
    series = np.array(counts, float)
    return Activity("requests", figures, series[:, 0], series[:, 1], _joined(steps))


def of_metrics(metrics: pd.DataFrame | None) -> Activity | None:
    """`metrics` has a sample of every replica at each of its times."""
    if metrics is None or metrics["time_s"].nunique() < 3:
        return None
    names = [str(name) for name in metrics["replica"].unique()]
    figures, counts, steps = zip(*(_of_samples(n, metrics[metrics["replica"] == n], names) for n in names), strict=True)
    return Activity("metrics", list(figures), np.array(counts)[:, 0], np.array(counts)[:, 1], _joined(list(steps)))


def _of_samples(name: str, samples: pd.DataFrame, names: list[str]) -> tuple[ReplicaFigures, list[Floats], Steps]:
    def series(quantity: str) -> Floats:
        return floats(samples, quantity) if quantity in samples else np.full(len(samples), np.nan)

    def rise(quantity: str) -> float:
        return float(np.ptp(np.nan_to_num(values))) if not np.isnan(values := series(quantity)).all() else np.nan

    def ratio(above: str, below: str, unit: float = 1) -> float | None:
        return tidy(unit * rise(above) / rise(below)) if rise(below) > 0 else None

    times_s, in_flight = series("time_s"), np.nan_to_num(series("running")) + np.nan_to_num(series("waiting"))
    finished = series("queued" if np.isnan(series("finished")).all() else "finished")
    arrived = np.nan_to_num(finished) - np.nan_to_num(finished[0]) + in_flight
    figures = ReplicaFigures(
        name=name,
        requests=None if np.isnan(finished).all() else round(arrived[-1] - arrived[0]),
        cached_share=ratio("cache_hits", "cache_queries"),
        in_flight=tidy(in_flight.mean()),
        ttft_ms=ratio("ttft_s", "first_tokens", 1000),
        itl_ms=ratio("gaps_s", "gaps", 1000),
        e2e_ms=ratio("e2e_s", "finished", 1000),
        queue_ms=ratio("queue_s", "queued", 1000),
        kv_usage=tidy(series("kv_usage").mean()),
        preemptions=None if np.isnan(rise("preemptions")) else round(rise("preemptions")),
    )
    edges = np.unique(times_s // _WINDOW_S, return_index=True)[1]
    computed, held = series("cache_queries") - series("cache_hits"), np.cumsum(np.nan_to_num(series("kv_usage")))
    length_s, gaps, gaps_s, prefilled, usage = (
        np.diff(np.nan_to_num(each)[edges]) for each in (times_s, series("gaps"), series("gaps_s"), computed, held)
    )
    busy = gaps > 8
    streams = np.maximum(gaps_s / length_s, 1)  # by Little's law
    load = np.column_stack(
        [np.ones(len(gaps)), streams, usage / np.diff(edges), prefilled * streams / gaps.clip(min=1)]
    )
    return (
        figures,
        [arrived, in_flight],
        Steps(np.full(busy.sum(), names.index(name)), (gaps_s[busy] / gaps[busy]), load[busy]),
    )


def _joined(parts: list[Steps]) -> Steps:
    nothing = Steps(np.empty(0, np.int64), np.empty(0), np.empty((0, 4)))
    return Steps(*(np.concatenate(each) for each in zip(nothing, *parts, strict=True)))


def slowdowns(steps: Steps, replicas: int) -> Iterator[tuple[int, float, float]]:
    """For each replica that decoded enough: its step time over the typical replica's, and that figure's log error.

    A busier replica has longer steps anyway. So one line in the load is fitted to all, with a factor for each.
    """
    from scipy.optimize import nnls

    members = {
        n: own for n in range(replicas) if (own := (steps.replica == n) & (steps.gap_s > 0)).sum() >= _FEWEST_STEPS
    }
    if len(members) < 2:
        return
    known, factors = np.logical_or.reduce(list(members.values())), np.ones(replicas)
    load, ratios = steps.load / steps.load[known].mean(axis=0).clip(min=1e-12), np.ones(len(steps.gap_s))
    for _ in range(30):
        own_s = steps.gap_s / factors[steps.replica]
        # By relative error, and little moved by outliers.
        weights = 1 / own_s.clip(min=1e-9) / np.sqrt(np.abs(ratios / factors[steps.replica] - 1) + 0.03)
        ratios = steps.gap_s / (load @ nnls((load * weights[:, None])[known], (own_s * weights)[known])[0])
        factors[list(members)] = [np.median(ratios[own]) for own in members.values()]
    typical = np.percentile(factors[list(members)], 50, method="lower")
    for number, own in members.items():
        blocks = [np.log(np.median(part)) for part in np.array_split(ratios[own], _BLOCKS)]
        yield number, float(factors[number] / typical), float(np.std(blocks, ddof=1) / np.sqrt(_BLOCKS))
