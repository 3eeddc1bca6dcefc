"""The absolute SLOs, for all requests and for each tenant."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from replayer.core.slo import Slo, covered
from replayer.gate import figures
from replayer.gate.figures import Played
from replayer.gate.rules import CheckVerdict, GateCheck

_MOST_TENANTS = 50


def objectives(
    sides: Sequence[Sequence[Played]], slos: Sequence[Slo], tolerance: float, *, our_load: bool
) -> Iterator[GateCheck]:
    """`our_load` is one that the gate chose, at which nobody promised that the baseline meets them for every tenant."""
    for slo in slos:
        baseline, candidate = (_misses(side, slo, slos) for side in sides)
        for tenant in list(candidate)[: 1 + _MOST_TENANTS * (len(candidate) > 2)]:
            yield _objective(slo, tenant, baseline.get(tenant, (0, 0, 1)), candidate[tenant], tolerance, our_load)


def _misses(steps: Sequence[Played], slo: Slo, slos: Sequence[Slo]) -> dict[str | None, tuple[int, int, float]]:
    """Misses, samples and how much the misses clump: for all, and then for each tenant from the largest down."""
    tables: dict[str | None, list[np.ndarray]] = {None: []}
    for played in steps:
        kept, tenants = covered(slo, slos, played.columns.rows), played.columns.rows["tenant"]
        names = [name for name, count in tenants[kept].value_counts().head(_MOST_TENANTS).items() if count]
        for name in [None, *map(str, names)] if kept.any() else ():
            samples = played.samples(slo.metric, kept if name is None else kept & (tenants == name).to_numpy())
            weights = np.ones(len(samples.values)) if samples.weights is None else samples.weights
            missed, sections = (
                samples.values > min(slo.bound_s + 1e-9, 1e300),
                (samples.place * figures.SECTIONS).astype(int),
            )
            tables.setdefault(name, []).append(
                np.array([np.bincount(sections, w, figures.SECTIONS) for w in (weights * missed, weights)])
            )
    found = {}
    for name, parts in tables.items():
        misses, totals = np.hstack(parts) if parts else np.zeros((2, 1))
        share = misses.sum() / max(totals.sum(), 1)
        clumping = ((misses - share * totals) ** 2).sum() / max(misses.sum() * (1 - share), 1)
        found[name] = int(misses.sum()), int(totals.sum()), max(1.0, float(clumping))
    return found


def _objective(
    slo: Slo,
    tenant: str | None,
    baseline: tuple[int, int, float],
    candidate: tuple[int, int, float],
    tolerance: float,
    our_load: bool,
) -> GateCheck:
    (misses, samples, clumping), more = candidate, None
    verdict: CheckVerdict = "pass"
    allowed = slo.allowed_misses(samples) + tolerance * samples
    detail = f"{misses:,} of {samples:,} missed, and {math.floor(allowed):,} may."
    usual = baseline[0] / max(baseline[1], 1) * samples
    if misses > allowed and our_load and misses <= 1.25 * usual + 2 * math.sqrt(clumping * usual):
        verdict, detail = "skipped", f"{detail} The baseline misses about as many at this load."
    elif misses > allowed:
        # The whole has the judge's own rule. A tenant is one of several looks, so it must be beyond chance.
        sure = (tenant is None and not our_load) or misses - allowed > 2.5 * math.sqrt(clumping * max(allowed, 1))
        verdict, more = ("fail", None) if sure else ("inconclusive", 4.0)
    elif samples < slo.least_samples and (tenant is None or not samples):
        verdict, more = (
            ("skipped" if tenant else "inconclusive"),
            round(1.1 * slo.least_samples / samples, 1) if samples else None,
        )
    return GateCheck(
        name="slo",
        title=f"{slo}{f' for {tenant}' if tenant else ''}",
        verdict=verdict,
        unit="share",
        baseline=round(baseline[0] / baseline[1], 6) if baseline[1] else None,
        candidate=round(misses / samples, 6) if samples else None,
        tolerance=tolerance,
        detail=detail,
        more=more,
    )
