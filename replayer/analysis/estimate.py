"""Where the SLOs start to fail, and how surely, from every step near that level.

For each SLO, the log-odds of a miss are taken to be a straight line in the log of the level, which crosses the allowed
share at the limit. Misses come in clumps, so a step counts for fewer requests than it has. A grid over the limit and
the slope gives the limit's distribution, and copes with a cliff, where a fitted slope would be infinite.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from replayer.analysis.samples import Samples
from replayer.analysis.trial import Trial
from replayer.core.slo import Slo
from replayer.core.tables import Floats

_OFFSETS = np.linspace(-0.7, 0.7, 561)
_SLOPES = np.geomspace(1.5, 400, 24)
_REACH = 0.25  # in log level: the line is trusted only so far
_SECTIONS = 10
_HOPELESS = 10  # past this many times the allowed misses, a step says only that it is well beyond the limit


@dataclass(frozen=True)
class Limit:
    levels: Floats
    below: Floats  # the chance that the limit is under each level
    clumps: float  # of misses that the steps near the limit were long enough to hold

    def quantile(self, share: float) -> float:
        return float(np.interp(share, self.below, self.levels))

    @property
    def error(self) -> float:
        """About a standard error, as a share of the limit."""
        return float(np.log(self.quantile(0.95) / self.quantile(0.05)) / 3.29)


def estimate(trials: Sequence[Trial], slos: Sequence[Slo]) -> Limit | None:
    """None unless some step has passed and some step has failed."""
    trials = [
        t for t in trials if t.sound and t.verdict in ("pass", "fail") and (t.step.role != "scout" or t.saturated)
    ]
    levels, passed = np.array([t.step.level for t in trials]), np.array([t.verdict == "pass" for t in trials])
    if passed.all() or not passed.any():
        return None
    sizes = np.array([t.step.requests.planned for t in trials])
    wrong = [sizes[passed != (levels <= level)].sum() for level in levels]
    centre = float(levels[np.argmin(wrong)])
    # An SLO that no step has missed says nothing of where it would be.
    missed = [i for i in range(len(slos)) if any(t.step.checks[i].verdict == "fail" for t in trials)] or [0]
    for _ in range(2):
        found = [_chances(trials, i, slos[i], np.log(levels / centre)) for i in missed]
        binding = max(found, key=lambda each: each[0].sum())
        limit = Limit(centre * np.exp(_OFFSETS), np.max([below for below, _ in found], axis=0), binding[1])
        centre = limit.quantile(0.5)
    return limit


def _chances(trials: Sequence[Trial], index: int, slo: Slo, places: Floats) -> tuple[Floats, float]:
    samples = np.array([max(t.step.checks[index].samples, 1) for t in trials], float)
    allowed = slo.allowed or float(0.7 / np.median(samples))  # where a step is as likely as not to have no miss
    most = min(_HOPELESS * allowed, (1 + allowed) / 2)
    shares = np.array([t.step.checks[index].misses for t in trials]) / samples
    beyond = (shares >= most) | np.array([t.step.backlog_growing or t.step.partial for t in trials])
    shares = np.where(beyond, most, shares)
    nearness = np.maximum(np.exp(-0.5 * (places / _REACH) ** 2), 1e-3)

    odds = np.log(allowed / (1 - allowed)) + _SLOPES[:, None] * (places - _OFFSETS[:, None, None])
    expected = 1 / (1 + np.exp(-odds.clip(-25, 25)))
    expected = np.minimum(expected, np.where(beyond, most, (1 + most) / 2))
    fit = (shares * np.log(expected) + (1 - shares) * np.log1p(-expected)) @ (samples * nearness)

    best = expected[np.unravel_index(fit.argmax(), fit.shape)]
    scatter = nearness @ (samples * (shares - best) ** 2 / (np.maximum(best, allowed / 4) * (1 - best)))
    clumping = max(1.0, scatter / max(nearness[~beyond].sum() - 2, 1))
    # Replays of one recording differ only from run to run. Their sections differ because the traffic does.
    sampled = ~beyond & np.array([t.repeats == "sample" for t in trials])
    if sampled.any():
        each = [_clumping(trials[i].samples[str(slo)], slo) for i in np.flatnonzero(sampled).tolist()]
        clumping = max(clumping, float(np.average(each, weights=(samples * nearness)[sampled])))
    fit = fit / clumping + _slope_prior(trials, index, places, allowed)
    density = np.exp(fit - fit.max()).sum(axis=1)
    return np.cumsum(density) / density.sum(), float(allowed * (samples * nearness)[~beyond].sum() / clumping)


def _slope_prior(trials: Sequence[Trial], index: int, places: Floats, allowed: float) -> Floats | float:
    """By the level at which the server is swamped, about half of the requests miss. The line must lead near there."""
    ceilings = []
    for trial, place in zip(trials, places, strict=True):
        step, check = trial.step, trial.step.checks[index]
        if trial.saturated or check.misses > 0.4 * check.samples:
            # What it then completes is a closer ceiling than the level that happened to be tried.
            behind = step.throughput_rps / step.rate_rps if step.backlog_growing and step.throughput_rps else 1
            ceilings.append(place + np.log(min(behind, 1)) * (step.level == step.rate_rps))
    if not ceilings or allowed > 0.2:
        return 0.0
    rise = _SLOPES * np.maximum(np.min(ceilings) - _OFFSETS, 0.02)[:, None] / np.log((1 - allowed) / allowed)
    # A cliff is steeper than that, so only a shallow line is much doubted.
    doubt: Floats = -0.5 * (np.log(rise) / np.where(rise < 1, 0.4, 1.0)) ** 2
    return doubt


def _clumping(samples: Samples, slo: Slo) -> float:
    """How many times more the count of slow requests varies between sections than independent ones would make it.

    There are too few misses to tell by, so the requests just under the bound count as well.
    """
    slow = samples.values > min(samples.quantile(max(1 - 5 * slo.allowed, 0.5)), slo.bound_s, 1e9)
    weights = np.ones(len(slow)) if samples.weights is None else samples.weights
    sections = (samples.place * _SECTIONS).astype(int)
    totals, counts = np.bincount(sections, weights), np.bincount(sections, weights * slow)
    share = counts.sum() / totals.sum()
    if not 0 < share < 1:
        return 1.0
    return float(((counts - share * totals) ** 2).sum() / (totals.sum() * share * (1 - share) * (1 - 1 / _SECTIONS)))
