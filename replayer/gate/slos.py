"""The checks of the SLOs themselves, for all requests and for each tenant."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from replayer.core.slo import Slo, covered
from replayer.gate.statistics import SECTIONS, StepRows
from replayer.gate.verdicts import CheckVerdict, GateCheck

_MOST_TENANTS = 50


class _MissCounts(NamedTuple):
    missed: int = 0
    samples: int = 0
    dispersion: float = 1  # their variance, over that of independent misses

    @property
    def share(self) -> float | None:
        return round(self.missed / self.samples, 6) if self.samples else None


def slo_checks(
    servers: Sequence[Sequence[StepRows]], slos: Sequence[Slo], tolerance: float, *, searched: bool
) -> Iterator[GateCheck]:
    """If `searched`, the gate chose the load, and nobody promised that the baseline meets them there."""
    for slo in slos:
        open_tasks = sum(run.cut_short(slo, covered(slo, slos, run.columns.rows)) for run in servers[1])
        baseline, candidate = (_misses(runs, slo, slos) for runs in servers)
        # A single tenant's check would only repeat that of all requests.
        for tenant in list(candidate)[: 1 + _MOST_TENANTS] if len(candidate) > 2 else [None]:
            check = _check(slo, tenant, baseline.get(tenant, _MissCounts()), candidate[tenant], tolerance, searched)
            missed, samples, _ = candidate[None]
            if (
                check.verdict == "pass"
                and open_tasks
                and missed + open_tasks > slo.allowed_misses(samples) + tolerance * samples
            ):
                detail = f"{open_tasks:,} of the candidate's {samples:,} tasks were still going when their runs ended."
                check = replace(check, verdict="inconclusive", detail=detail, more=2.0)
            yield check


def _misses(runs: Sequence[StepRows], slo: Slo, slos: Sequence[Slo]) -> dict[str | None, _MissCounts]:
    """For all requests, and then for each tenant from the largest down."""
    tables: dict[str | None, list[np.ndarray]] = {None: []}
    for run in runs:
        kept, tenants = covered(slo, slos, run.columns.rows), run.columns.rows["tenant"]
        names = [name for name, count in tenants[kept].value_counts().head(_MOST_TENANTS).items() if count]
        for name in [None, *map(str, names)] if kept.any() else ():
            samples = run.samples(slo.metric, kept if name is None else kept & (tenants == name).to_numpy())
            weights = np.ones(len(samples.values)) if samples.weights is None else samples.weights
            missed = samples.values > min(slo.bound_s + 1e-9, 1e300)
            sections = (samples.place * SECTIONS).astype(int)
            counts = [np.bincount(sections, each, SECTIONS) for each in (weights * missed, weights)]
            tables.setdefault(name, []).append(np.array(counts))
    found = {}
    for name, parts in tables.items():
        misses, totals = np.hstack(parts) if parts else np.zeros((2, 1))
        share = misses.sum() / max(totals.sum(), 1)
        dispersion = ((misses - share * totals) ** 2).sum() / max(misses.sum() * (1 - share), 1)
        found[name] = _MissCounts(int(misses.sum()), int(totals.sum()), max(1.0, float(dispersion)))
    return found


def _check(
    slo: Slo, tenant: str | None, baseline: _MissCounts, candidate: _MissCounts, tolerance: float, searched: bool
) -> GateCheck:
    (missed, samples, dispersion), more = candidate, None
    verdict: CheckVerdict = "pass"
    allowed = slo.allowed_misses(samples) + tolerance * samples
    detail = f"{missed:,} of the candidate's {samples:,} samples missed this SLO, which allows {math.floor(allowed):,}."
    expected = baseline.missed / max(baseline.samples, 1) * samples
    if missed > allowed and searched and missed <= 1.25 * expected + 2 * math.sqrt(dispersion * expected):
        verdict, detail = "skipped", f"{detail} The baseline misses it about as often at this load."
    elif missed > allowed:
        # All requests together are judged as `run` judges them. A tenant is one of many, so it must be beyond chance.
        sure = (tenant is None and not searched) or missed - allowed > 2.5 * math.sqrt(dispersion * max(allowed, 1))
        verdict, more = ("fail", None) if sure else ("inconclusive", 4.0)
        if not sure:
            detail += " So small an excess could be chance."
    elif not samples:
        verdict, detail = "skipped" if tenant else "inconclusive", "No request that this SLO covers was measured."
    elif samples < slo.least_samples and tenant is None:
        verdict, more = "inconclusive", round(1.1 * slo.least_samples / samples, 1)
        detail = f"The candidate has {samples:,} samples, and this SLO needs {slo.least_samples:,} to be judged."
    return GateCheck(
        name="slo",
        title=f"{slo} for {tenant}" if tenant else str(slo),
        verdict=verdict,
        unit="share",
        baseline=baseline.share,
        candidate=candidate.share,
        tolerance=tolerance,
        detail=detail,
        more=more,
    )
