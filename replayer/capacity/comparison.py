"""A replayed period beside its twin: how much slower the real server was, where that matters for each SLO."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from replayer.analysis.samples import Columns, Samples
from replayer.capacity.periods import SOFTNESS
from replayer.capacity.prediction import excess, metrics_of, miss_share, samples_of
from replayer.capacity.recording import Recording
from replayer.capacity.twin import Twin
from replayer.core.slo import Slo, covered
from replayer.core.tables import Flags, Floats

MOST_LOG_SLOWDOWN = 2.5
_RANKS = np.geomspace(1 / 1.8, 1.8, 15)
_TRIED = (0.04, 0.12, 0.3, 0.8, MOST_LOG_SLOWDOWN)


@dataclass(frozen=True)
class Match:
    log_slowdown: float  # at which the twin has the tail that was measured
    weight: float  # about how many requests were near the bound, and so tell of it
    excess: float  # the period's own, as measured


class Comparison:
    def __init__(self, recording: Recording, twin: Twin, slos: Sequence[Slo]) -> None:
        self.recording, self._slos = recording, slos
        everyone = np.ones(recording.columns.size, bool)
        self._replay = cache(lambda log_slowdown: Columns(twin.replay(recording, math.exp(log_slowdown)), everyone))
        self.match = cache(self._match)

    def _samples(self, slo: Slo, log_slowdown: float) -> tuple[Samples, Samples]:
        """Measured and predicted, of the same requests."""
        seen, predicted = self.recording.columns, self._replay(log_slowdown)
        kept = covered(slo, self._slos, seen.rows) & ~self.recording.broken
        if slo.metric == "task":
            return _task_samples(seen, predicted, kept)
        if slo.metric not in ("ttft", "e2e"):
            kept &= ~seen.unfinished
        if slo.metric == "itl":
            return samples_of(seen, "itl", kept), samples_of(predicted, "itl", kept)
        measured, expected = seen.judged(slo.metric), predicted.judged(slo.metric)
        # Of a request that the end of the step cut short, only the wait so far is known.
        cut = seen.unfinished & (np.isnan(seen["first_token_s"]) | (slo.metric == "e2e"))
        kept &= ~np.isnan(measured) & ~np.isnan(expected)
        place = np.zeros(np.count_nonzero(kept))
        return Samples(measured[kept], place), Samples(
            np.where(cut, np.fmin(expected, measured), expected)[kept], place
        )

    def _match(self, slo: Slo) -> Match | None:
        """None if the period has no request that the SLO judges."""
        measured = self._samples(slo, 0.0)[0]
        if not len(measured.values):
            return None
        predicted = self._samples(slo, 0.0)[1]
        # The requests that rank where the bound falls, or else where the SLO's percentile does.
        share = max((miss_share(measured, slo) + miss_share(predicted, slo)) / 2, slo.allowed, 2 / _count(measured))
        size = len(measured.values) if slo.metric == "task" else self.recording.columns.size
        wanted, weight = _tail(measured, slo, share), _near_bound(measured, slo) * size
        before, gap, seen = 0.0, wanted - _tail(predicted, slo, share), excess(measured, slo)
        if abs(gap) < 1e-9:
            return Match(0.0, weight, seen)
        for tried in np.copysign(_TRIED, gap).tolist():
            left = wanted - _tail(self._samples(slo, tried)[1], slo, share)
            if left * gap <= 0:
                return Match(before + (tried - before) * gap / (gap - left), weight, seen)
            before, gap = tried, left
        return Match(before, weight, seen)

    def tail_ratios(self) -> dict[str, float]:
        """For each latency, the measured p95 over the twin's: a step has too few requests for a steady p99."""
        ratios = {}
        for metric in metrics_of(self.recording.columns):
            pair = (each.where(np.isfinite(each.values)) for each in self._samples(Slo(metric, 0.01), 0.0))
            measured, predicted = (each.quantile(0.95) for each in pair)
            if not math.isnan(measured + predicted):
                ratios[metric] = (measured + 1e-4) / (predicted + 1e-4)
        return ratios


def _task_samples(seen: Columns, predicted: Columns, kept: Flags) -> tuple[Samples, Samples]:
    """The twin got each call when the server did. So a task's time is moved by the errors along its critical path."""
    errors_s, ids = np.zeros(len(seen.run.rows)), seen.rows["request_id"].to_numpy()
    errors_s[ids] = predicted.measured("e2e") - seen.measured("e2e")
    errors_s[ids] = np.where(seen.unfinished, errors_s[ids].clip(max=0), errors_s[ids])
    measured, timed_out = seen.judged("task"), np.zeros(len(errors_s), bool)
    timed_out[ids] = predicted.failed
    expected = seen.of_task(
        lambda tasks: np.where(tasks.total(timed_out), np.inf, tasks.time_s + tasks.on_path(errors_s))
    )
    kept = kept & ~np.isnan(measured)
    place = np.zeros(np.count_nonzero(kept))
    return Samples(measured[kept], place), Samples(expected[kept], place)


def _count(samples: Samples) -> float:
    return len(samples.values) if samples.weights is None else float(samples.weights.sum())


def _tail(samples: Samples, slo: Slo, share: float) -> float:
    """The mean log latency around the one which that share exceeds. It moves smoothly, with or without misses."""
    if slo.metric == "errors":
        return math.log(miss_share(samples, slo) * _count(samples) + 0.5)
    if not len(samples.values):
        return math.log(1e3)
    seconds: Floats = np.quantile(
        samples.values, (1 - share * _RANKS).clip(min=0), method="inverted_cdf", weights=samples.weights
    )
    return float(np.log((seconds / slo.bound_s).clip(1e-5, 1e3)).mean())


def _near_bound(samples: Samples, slo: Slo) -> float:
    """The share of the samples that are near the bound, or failed."""
    odds = 0 if slo.metric == "errors" else (samples.values / slo.bound_s).clip(1e-4, 1e4) ** (1 / SOFTNESS)
    return float(np.average(4 * odds / (1 + odds) ** 2 + np.isinf(samples.values), weights=samples.weights))
