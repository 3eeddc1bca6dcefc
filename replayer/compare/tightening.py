"""Who would win under tighter SLOs."""

from collections.abc import Iterator, Sequence

import numpy as np

from replayer.analysis.curve import by_level, limit_on, value_at
from replayer.analysis.samples import pooled
from replayer.compare.entry import Entry
from replayer.compare.merit import Merit, leaders_of, merit_of
from replayer.compare.result import Basis, RankedCandidate, Tightening
from replayer.core.slo import Slo, parse_slos
from replayer.core.units import four_digits

_TIGHTER = (1.0, 0.75, 0.5, 0.35, 0.25)


def under_tighter_slos(
    entries: Sequence[Entry], ranked: Sequence[RankedCandidate], basis: Basis
) -> Iterator[Tightening]:
    by_name, slos = {entry.name: entry for entry in entries}, parse_slos(entries[0].result.slo)
    for factor in _TIGHTER if ranked and any(slo.metric != "errors" for slo in slos) else ():
        tightened = _tightened_level if ranked[0].level else _tightened_rps
        capacities = {each.name: tightened(by_name[each.name], slos, factor, each.capacity or 0) for each in ranked}
        widening = np.array([1, factor**0.25, factor**-0.25])  # the curve is flatter there, and has fewer steps
        merits = {
            each.name: Merit(*(capacity / (each.capacity or 1) * widening * merit_of(each, basis)))
            for each in ranked
            if (capacity := capacities[each.name])
        }
        rates, levels = ({}, capacities) if ranked[0].level else (capacities, {})
        yield Tightening(factor=factor, capacity_rps=rates, levels=levels, winners=leaders_of(merits))


def _tightened_rps(entry: Entry, slos: Sequence[Slo], factor: float, capacity_rps: float) -> float | None:
    assert entry.result.kind == "capacity"
    curve = entry.result.estimated_curve
    if not (limit := limit_on(curve, slos, factor)):
        return _tightened_from_steps(entry, slos, factor, capacity_rps) if factor < 1 else four_digits(capacity_rps)
    if not (rate_rps := limit[0] and value_at(curve, min(limit[0], 1e9), lambda point: point.rate_rps)):
        return None
    return four_digits(min(rate_rps / entry.replicas, capacity_rps) if factor < 1 else capacity_rps)


def _tightened_from_steps(entry: Entry, slos: Sequence[Slo], factor: float, capacity_rps: float) -> float | None:
    """For a search whose estimated curve lacks some SLO's figure, or that has no such curve."""
    from scipy.optimize import isotonic_regression

    levels = list(by_level(t for t in entry.trials_with_samples if t.step.role != "scout").values())
    rates = np.array([np.mean([trial.step.rate_rps for trial in runs]) for runs in levels]) / entry.replicas
    sizes = np.array([sum(trial.step.requests.planned for trial in runs) for runs in levels], float)
    for slo in (slo for slo in slos if slo.metric != "errors"):
        seen_s = [pooled([trial.samples[str(slo)] for trial in runs]).quantile(1 - slo.allowed) for runs in levels]
        logs = np.log(np.nan_to_num(seen_s, nan=1e-6).clip(1e-6, 1e6) / (factor * slo.bound_s))
        logs = isotonic_regression(logs, weights=sizes).x + 1e-9 * np.arange(len(logs))
        if logs[0] > 0:
            return None
        capacity_rps = min(capacity_rps, float(np.interp(0, logs, rates)))
    return four_digits(capacity_rps)


def _tightened_level(entry: Entry, slos: Sequence[Slo], factor: float, level: float) -> float | None:
    assert entry.result.kind == "capacity"
    if factor == 1:
        return level
    limit = limit_on(entry.result.estimated_curve, slos, factor)
    return min(entry.replica_level(min(limit[0], 1e9)) or 0, level) or None if limit else None
