"""How a router spread a run over its replicas, and what that costs in capacity."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from replayer.analysis import replicas
from replayer.analysis.replicas import Activity
from replayer.analysis.results import ReplicaFigures, Routing, RoutingFault
from replayer.analysis.samples import Columns, floats, tidy
from replayer.core import graph
from replayer.core.settings import Router
from replayer.core.tables import Floats
from replayer.core.units import format_number

SLOW = 1.15  # times the typical replica's step
_UNEVEN = 1.15  # times an even share
_STICKY = 0.8
_FEWEST_TURNS = 20
_FOLLOWS_LOAD = ("least-loaded", "prefix-aware")


def routing(everything: Columns) -> Routing | None:
    """Over all of a run, since a replica's metrics cannot tell measured requests from the others."""
    reported = replicas.of_metrics(everything.run.replica_metrics)
    if not (activity := replicas.of_requests(everything) or reported):
        return None
    figures, errors = list(activity.figures), {}
    for number, factor, errors[number] in replicas.slowdowns(activity.steps, len(figures)):
        figures[number] = replace(figures[number], slowdown=round(factor, 3))
    sticky = _sticky_share(everything)
    policy = _policy(activity, sticky)
    slow = [
        each for n, each in enumerate(figures) if np.log(each.slowdown or 1) > max(np.log(SLOW), 3 * errors.get(n, 0))
    ]
    faults = [
        *(_slow_replica(each, policy, len(figures)) for each in slow),
        # A router that follows the load may prefer one of several idle replicas, at no cost.
        *(() if policy in _FOLLOWS_LOAD else _imbalance(everything, figures, slow, sticky)),
        *_lost_affinity(everything, figures, policy, sticky),
    ]
    return Routing(
        source=activity.source,
        policy=policy,
        sticky_share=tidy(sticky),
        replicas=figures,
        reported=reported.figures if reported and reported is not activity else [],
        faults=sorted(faults, key=lambda fault: -fault.cost),
    )


def _sticky_share(everything: Columns) -> float | None:
    """Of the later turns of sessions, those that reached the replica that had the turn before."""
    rows = everything.run.rows
    earlier, ok = graph.earlier_turns(rows), (rows["outcome"] == "ok").to_numpy()
    turns = np.flatnonzero((earlier >= 0) & ok & ok[earlier])
    if len(turns) < _FEWEST_TURNS:
        return None
    if (placed := replicas.placement(everything)) is not None:
        codes = placed.codes[np.argsort(everything.rows["request_id"].to_numpy())]
        return float(np.mean(codes[turns] == codes[earlier[turns]]))
    cached = np.nan_to_num(floats(rows, "cached_tokens"))
    if "shared_tokens" not in rows or not cached.any():
        return None
    # Only that replica has what the turn before added. Turns with little computed in between cannot have lost it to
    # eviction, so they tell of the router.
    prompts, shared, before = floats(rows, "input_tokens"), floats(rows, "shared_tokens"), earlier[turns]
    own = np.minimum(shared[turns], prompts[before])
    telling, firsts_s = own - shared[before] >= 256, np.fmin(floats(rows, "first_token_s"), floats(rows, "end_s"))
    if telling.sum() < _FEWEST_TURNS:
        return None
    order = np.argsort(firsts_s[ok])
    computed = np.append(0, np.cumsum((prompts - cached)[ok][order]))
    between = np.diff(
        computed[np.searchsorted(firsts_s[ok][order], [floats(rows, "end_s")[before], firsts_s[turns]])], axis=0
    )[0]
    soonest = np.argsort(between[telling], kind="stable")[: max(int(telling.sum()) // 3, _FEWEST_TURNS)]
    return float(np.mean((cached[turns] > (own + shared[before]) / 2)[telling][soonest]))


def _unevenness(counts: Floats) -> float:
    """Among the replicas, which are the rows: 0 for as even as whole numbers can be, and 1 for a choice at random."""
    means, count = counts.mean(axis=0), len(counts)
    least = (means % 1) * (1 - means % 1)
    by_chance = float((means * (count - 1) / count - least).sum())
    return float((counts.var(axis=0) - least).sum()) / by_chance if by_chance > 3 else 1.0


def _policy(activity: Activity, sticky: float | None) -> Router | None:
    total, count = activity.arrived.sum(axis=0), len(activity.figures)
    edges = np.unique(np.maximum.accumulate(total) // (8 * count), return_index=True)[1]
    if len(edges) < 4:
        return None
    arrivals = _unevenness(np.diff(activity.arrived[:, edges]))
    levelled = _unevenness(activity.in_flight) < 0.45
    if sticky is not None and sticky >= _STICKY:
        return "prefix-aware" if levelled else "session-hash"
    if arrivals < 0.12:
        return "round-robin"
    if levelled:
        return "least-loaded"
    return "session-hash" if sticky is None else "random"


def _slow_replica(replica: ReplicaFigures, policy: Router | None, count: int) -> RoutingFault:
    """With equal shares the slowest fills first. A router that follows the load loses only that replica's shortfall."""
    factor = replica.slowdown or 1
    cost = (1 - 1 / factor) / (count if policy in _FOLLOWS_LOAD else 1)
    finding = (
        f"Replica {replica.name} is {factor - 1:.0%} slower than the others at the same load. That costs about "
        f"{cost:.0%} of the fleet's capacity{'' if policy in _FOLLOWS_LOAD else ', since it gets a full share'}."
    )
    return RoutingFault(kind="slow_replica", replica=replica.name, cost=round(cost, 3), finding=finding)


def _imbalance(
    everything: Columns, figures: list[ReplicaFigures], slow: list[ReplicaFigures], sticky: float | None
) -> Iterator[RoutingFault]:
    counts = np.array([each.requests or 0 for each in figures], float)
    if not (total := counts.sum()):
        return
    # A router does right to send a slow replica less.
    speeds = np.array([1 / (each.slowdown or 1) if each in slow else 1 for each in figures])
    busiest = int(np.argmax(counts / speeds * [each not in slow for each in figures]))
    share, fair, draws = counts[busiest] / total, speeds[busiest] / speeds.sum(), total
    if sticky is None or sticky >= _STICKY:  # whole sessions may have been drawn
        sizes = np.bincount(
            graph.openers(everything.run.rows), (everything.run.rows["outcome"] != "not_sent").to_numpy()
        )
        draws = sizes.sum() ** 2 / (sizes**2).sum()
    if share > fair + max((_UNEVEN - 1) * fair, 3 * np.sqrt(fair * (1 - fair) / draws)):
        name, cost = figures[busiest].name, 1 - fair / share
        finding = (
            f"The load is uneven: replica {name} got {share:.0%} of the requests, where {fair:.0%} would be its share. "
            f"It fills first, which costs about {cost:.0%} of the fleet's capacity."
        )
        yield RoutingFault(kind="imbalance", replica=name, cost=round(float(cost), 3), finding=finding)


def _lost_affinity(
    everything: Columns, figures: list[ReplicaFigures], policy: Router | None, sticky: float | None
) -> Iterator[RoutingFault]:
    ok, hits = everything.ok, [(each.cached_share, each.requests or 0) for each in figures if each.cached_share]
    moves = sticky < _STICKY if sticky is not None else policy in ("round-robin", "least-loaded")
    if not (moves and hits and ok.any() and "session" in everything.rows and "shared_tokens" in everything.rows):
        return
    planned = everything["shared_tokens"][ok].sum() / everything["input_tokens"][ok].sum()
    observed = sum(share * count for share, count in hits) / max(sum(count for _, count in hits), 1)
    if planned - observed > 0.03 and (times := (1 - observed) / max(1 - planned, 1e-3)) > 1.1:
        turns = "turns" if sticky is None else f"about {1 - sticky:.0%} of the turns"
        finding = (
            f"Cache affinity is lost: {turns} went to another replica than the turn before, and {observed:.0%} of the "
            f"prompt tokens were cached, of a possible {planned:.0%}. That is {format_number(round(times, 1))} times "
            f"the prefill, which costs up to {1 - 1 / times:.0%} of the fleet's capacity. Route by the session header."
        )
        yield RoutingFault(kind="affinity", replica=None, cost=round(float(1 - 1 / times), 3), finding=finding)
