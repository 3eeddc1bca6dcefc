"""The capacity and its interval: from the search of a real server, or from a twin that is the server."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from replayer.analysis.results import Finding, Range
from replayer.capacity.estimate import FAR, change, decline
from replayer.capacity.prediction import Prediction, miss_share
from replayer.capacity.search import CapacitySearch

_LEAST_ERROR = 0.008  # no server repeats better than this
_MODEL_ERROR = 0.06  # a twin can miss a steady server's latencies by this much. More is taken for the server's noise.
_SIDE = 0.02  # of the distribution, left out of the interval at each end
_MOST_CAUTION = 0.11  # beyond that, the interval tells of the doubt better than a low figure does
_EXACT = 0.005


@dataclass(frozen=True)
class Limit:
    finding: Finding
    level: float | None = None  # the capacity, which errs low by as much as it is in doubt
    centre: float | None = None  # as likely too high as too low
    interval: Range | None = None
    binding: int | None = None  # which SLO
    error: float = 0.0  # standard errors, as shares: of the measurement
    sample_error: float = 0.0  # and of the sample that stood for a random workload
    drift: float = 0.0


def of_search(search: CapacitySearch, *, precise: bool) -> Limit:
    """`precise` spends some seconds on a larger sample of the workload."""
    if search.unmeasurable():
        return Limit("unfinished")
    loads, distances, found = search.loads, search.distances(), search.belief()
    if len(distances) >= 2 - (not 0 < search.twin_limit < math.inf) and search.nothing_passes():
        return Limit("everything_failed", binding=found and found[1])
    if not found or not search.prediction:
        return Limit("generator_limit" if search.ceiling < math.inf else "unfinished")
    belief, binding = found
    top = max((each.level for each in search.replays), default=0.0)
    if belief.quantile(0.5) > loads.highest <= top:
        return Limit("nothing_failed")
    if search.ceiling < math.inf and belief.quantile(0.5) > 1.1 * top:
        return Limit("generator_limit")
    if search.twin_limit == math.inf and max(distances, default=-FAR) <= -FAR:
        return Limit("unfinished")
    if belief.quantile(0.5) < loads.lowest:
        return Limit("everything_failed", binding=binding)
    factor, sample_error = 1.0, 0.0
    if 0 < search.twin_limit < math.inf:
        factor, sample_error = _on_more(search.prediction, search.twin_limit, search.effort.large * precise, binding)
    since, moved = search.changed or change(search.observations(binding))
    if since:  # the answer is for the server as it now is, or as it was if that is lower
        belief = (search.belief(since) or found)[0].shifted(math.exp(-max(moved, 0)), 0)
    fall, ahead = decline([each for each in search.observations(binding) if each.step >= since])
    belief, moved = belief.shifted(math.exp(ahead), abs(ahead) / 3), moved + fall
    # The twin carries what was measured over to the rest of the workload, and does so only as well as it fits.
    carried = math.hypot(_LEAST_ERROR, 0.06 * min(search.misfit, 0.5))
    error, whole = math.hypot(belief.error, carried), belief.shifted(factor, math.hypot(carried, sample_error))
    centre = whole.quantile(0.5)
    # A replay of the whole workload has its own luck, and should pass all the same. A few periods decide a
    # recorded one, and many a random one.
    doubt = math.hypot(whole.error, belief.scatter / 3)
    if "kind" in loads.workload.rows:  # their latency is mostly queueing, which a slower minute multiplies
        doubt = math.hypot(whole.error, belief.scatter)
    if not loads.random:
        doubt = math.hypot(whole.error, belief.scatter, max(search.misfit - _MODEL_ERROR, 0))
    level = loads.snap(centre * math.exp(-min(max(0.3 * doubt, 2 * doubt - 0.05), _MOST_CAUTION)))
    if search.settings.rates:
        level = max((rate for rate in search.settings.rates if rate <= level), default=min(search.settings.rates))
    # Agents' limit may hang on one burst that makes the cache thrash, and the small sample is as likely as the large.
    luck = (min(1 / factor, 1), max(1 / factor, 1)) if loads.has_agents else (1, 1)
    ends = whole.quantile(_SIDE) * luck[0], whole.quantile(1 - _SIDE) * math.exp(abs(moved)) * luck[1]
    low, high = (float(f"{end:.4g}") for end in ends)
    return Limit(
        "found",
        level,
        centre,
        (min(low, level), max(high, level)),
        binding,
        math.hypot(error, moved / 4),
        sample_error,
        moved,
    )


def _on_more(small: Prediction, limit: float, requests: int, binding: int) -> tuple[float, float]:
    """The limit on a sample of that size over the limit on the small one, and the standard error that is left."""
    loads = small.loads
    size = len(small.sample(loads.snap(limit)).plan.rows)
    if requests <= size or len(loads.sample(loads.snap(limit), requests).plan.rows) <= size:
        return 1.0, _sample_error(small, small, loads.snap(limit), binding)
    large = Prediction(small.twin, loads, small.slos, partial(loads.sample, requests=requests))
    found = min(max(large.limit_like(small, limit, 0.03), limit / 2), 2 * limit)
    return found / limit, _sample_error(small, large, min(large.known, key=lambda at: abs(at - found)), binding)


def _sample_error(small: Prediction, large: Prediction, level: float, binding: int) -> float:
    """The scatter of the miss share, over how fast that share rises with the level."""
    played, slo = large.played(level), small.slos[binding]
    if not small.loads.random and played.weights is None:
        return 0.0
    limit = small.known_limit()
    near = [small.played(small.loads.snap(limit * share)) for share in (0.85, 1.15)]
    shares = [miss_share(each.samples(slo), slo) + 0.5 / each.columns.size for each in near]
    return played.miss_error(slo) / max(math.log(shares[1] / shares[0]) / 0.3, 1)


def of_twin(small: Prediction, requests: int, rates: Sequence[float]) -> tuple[Limit, Prediction]:
    """In virtual time the twin is the server. Also gives the prediction on the sample that decided it."""
    loads, large = small.loads, small
    if not all(len(small.played(loads.snap(loads.given)).samples(slo).values) for slo in small.slos):
        return Limit("unfinished"), small
    low, high = _among(small, rates) if rates else small.bracket(loads.given, 0.02, 0.4)
    sample = partial(loads.sample, requests=requests, whole=True)
    if low and high and len(sample(low).plan.rows) > len(small.sample(low).plan.rows):
        large = Prediction(small.twin, loads, small.slos, sample)
        low = low if rates else large.limit_like(small, low, 0.1) or low
    if low and high:
        low, high = _among(large, rates) if rates else large.bracket(low, _EXACT * (1 + 3 * loads.random), 0.018)
    if not high:
        return Limit("nothing_failed"), large
    binding = int(large.excesses(high).argmax())
    if not low:
        return Limit("everything_failed", binding=binding), large
    error = 0.0 if rates else _sample_error(small, large, low, binding)
    ends = [float(f"{end:.4g}") for end in np.multiply([low, high], np.exp([-2 * error, 2 * error]))]
    return Limit("found", low, large.known_limit(), (ends[0], ends[1]), binding, sample_error=error), large


def _among(prediction: Prediction, rates: Sequence[float]) -> tuple[float | None, float | None]:
    high = min((rate for rate in rates if prediction.excesses(rate).max() > 0), default=None)
    return max((rate for rate in rates if rate < (high or math.inf)), default=None), high
