"""The search of a real server: probe it, fit a twin, and replay the periods that the twin says decide the SLOs.

It does no I/O and reads no clock: both are the runner's.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from msgspec import structs

from replayer.analysis.curve import FEWEST_FOR_P99
from replayer.analysis.samples import Columns
from replayer.capacity import periods, probes
from replayer.capacity.budget import Effort
from replayer.capacity.comparison import Comparison
from replayer.capacity.estimate import FAR, Belief, Observation, belief, change
from replayer.capacity.fit import latency_error
from replayer.capacity.loads import Loads, Sample
from replayer.capacity.measurer import Measurer, StepRunner
from replayer.capacity.prediction import Prediction, TwinRun, samples_of
from replayer.capacity.queue_twin import QueueTwin
from replayer.capacity.recording import Recording
from replayer.capacity.twin import EngineTwin, Twin
from replayer.capacity.twins import KnownServer, fit_servers, has_queue, rerouted
from replayer.core.settings import Replica, Search
from replayer.core.slo import Slo, covered
from replayer.core.tables import Floats, Ints
from replayer.core.units import parse_duration
from replayer.results.manifest import Role
from replayer.workload.served import has_estimates
from replayer.workload.stretch import uncached

# What each step plays, and at what share of the estimated limit. The low ones are for the curve.
_ROUND: tuple[tuple[Role, float], ...] = (
    *(("busy", 1), ("busy", 1), ("random", 1), ("busy", 1), ("curve", 0.7), ("busy", 1)),
    *(("busy", 1), ("random", 1), ("busy", 1), ("curve", 0.4), ("busy", 1), ("busy", 1)),
)
_REFITS = (1, 3, 6, 12)
_GOOD_ENOUGH, _SURPRISE = 0.015, 0.15  # a log slowdown that needs no new fit, and one that needs it at once
_GRID = 0.015  # in log level, so that the twin's runs can be used again
_PRESSURES = (1, 1.04, 1.1, 1.2)
_NEIGHBOURS = (0.6, 0.85, 1.15, 1.5)
_SHORTEST_S = 0.5
_CLOSING_RUNS = 50  # of the twin, that the curve and the causes take


class Prior(NamedTuple):
    """What a sweep knows of a configuration before its search."""

    settings: Mapping[str, Any] = {}  # of the twin, from the server's flags
    twin: Replica | None = None  # from a configuration like it, which saves the probes
    to_beat: float = 0.0  # the search ends once the capacity is surely below this


@dataclass
class CapacitySearch:
    loads: Loads
    slos: Sequence[Slo]
    settings: Search
    effort: Effort
    server: KnownServer
    runner: StepRunner
    seed: int = 0
    prior: Prior = field(default_factory=Prior)
    recordings: list[Recording] = field(default_factory=list)
    replayed_rows: dict[int, tuple[int, int]] = field(default_factory=dict)  # by step
    errors: list[dict[str, float | None]] = field(default_factory=list)  # of the twin, before it had seen each step
    prediction: Prediction | None = None
    comparisons: list[Comparison] = field(default_factory=list)
    twin_limit: float = math.inf
    changed: tuple[int, float] | None = None  # as `change` gives it, once all the periods have been played
    ceiling: float = math.inf  # a level that the generator could carry, after one that it could not

    def __post_init__(self) -> None:
        self._measurer = Measurer(self.runner, self.slos)
        self._closing_s = 0.0  # what is kept back for the conclusion, by how quick the twin has been

    @property
    def replays(self) -> list[Recording]:
        return [each for each in self.recordings if each.role != "probe"]

    @property
    def misfit(self) -> float:
        """A queue's single requests are random, so its errors of prediction do not count against it."""
        if not self.prediction:
            return 1.0
        twin, errors = self.prediction.twin, [each["e2e"] or 0 for each in self.errors[-4:]]
        return twin.misfit if has_queue(twin) else max(twin.misfit, float(np.median(errors or [0])))

    def run(self) -> None:
        probes.warm_up(self.loads, self.settings, self.runner, needed=self.server.needs_warming)
        if self.prior.twin:
            replica = structs.replace(self.prior.twin, max_model_len=self.server.known.max_model_len)
            self._adopt(EngineTwin.of(replica, self.server.timeout_s))
        else:
            self._probe(needed=not self.replays)
        count = len(self.settings.rates) + 3 if self.settings.rates else self.effort.steps
        for number in range(len(self.replays), count):
            if self.unmeasurable() or self._settled() or self._beaten() or not self._replay(number, count - number):
                break
            self.runner.progressed()
        if found := self.belief():
            self.changed = since, _ = change(self.observations(found[1]))
            # A queue gains from every request, and no twin can be two servers at once.
            if (since and not self._is_borrowed) or (self.prediction and has_queue(self.prediction.twin)):
                self.refit(since)

    def _probe(self, *, needed: bool) -> None:
        if needed and not self.settings.rates:
            for recording in probes.probe(self.loads, self.settings, self._measurer, self.effort.small):
                self.recordings.append(recording)  # one by one, so that Ctrl-C loses none
        self.refit()

    @property
    def _is_borrowed(self) -> bool:
        """Whether the twin is still another configuration's. A few periods with no probes would fit a worse one."""
        return self.prior.twin is not None and len(self.replays) == len(self.recordings) and not self.settings.rates

    def refit(self, since: int = 0) -> None:
        """To the probes, and to the replays from step `since` on."""
        usable = [r for r in self.recordings if r.columns.ok.any() and (r.role == "probe" or r.number >= since)]
        last = self.prediction.twin if self.prediction else None
        # Probes cut answers short, so they count only until there is a replay.
        if own := [each for each in usable if has_estimates(each.run.rows)]:
            self.loads.served = pd.concat(each.run.rows for each in [r for r in own if r.role != "probe"] or own)
        requests = min(self.effort.small // 4, 3_000)
        if twin := fit_servers(usable, self.loads.workload.by_endpoint()[0], self.server, requests, last):
            self._adopt(twin)

    def _adopt(self, twin: Twin) -> None:
        cheap = isinstance(twin, QueueTwin) and self.loads.random  # so a larger sample steadies the curve
        sample = partial(self.loads.sample, requests=self.effort.small * (3 if cheap else 1))
        prediction = Prediction(twin, self.loads, self._less_background(), sample)
        began_s, known = self.runner.left_s(), 0 < self.twin_limit < math.inf
        limit = prediction.limit(self.twin_limit if known else self.loads.given, reach=0.04 if known else 0.4)
        for share in _NEIGHBOURS if 0 < limit < math.inf else ():
            prediction.excesses(limit * share)
        self.prediction, self.twin_limit = prediction, limit
        run_s = (began_s - self.runner.left_s()) / len(prediction.known)
        if run_s > 0:  # on a slow twin, the three runs of the large sample must still fit in the budget
            affordable = int(self.effort.small * self.effort.budget_s / 10 / (3 * run_s))
            self.effort = self.effort._replace(large=min(self.effort.large, affordable))
        large = self.effort.large if self.loads.random else min(self.effort.large, len(self.loads.workload.rows))
        runs = _CLOSING_RUNS + 1.5 * large / self.effort.small
        self._closing_s = min(max(self._closing_s, run_s * runs), self.effort.budget_s / 5)
        self.comparisons = [Comparison(each, twin, self.slos) for each in self.replays]

    def _background(self) -> float:
        """The share of requests that fail at any load."""
        shares = [each.broken.mean() for each in self.replays] or [0]
        usual = [each for each in self.replays if each.broken.mean() <= 3 * np.median(shares) + 2 / each.columns.size]
        return sum(each.broken.sum() for each in usual) / max(sum(each.columns.size for each in usual), 1)

    def _less_background(self) -> list[Slo]:
        """Those failures use up part of what each SLO allows."""
        return [replace(slo, allowed=max(slo.allowed - self._background(), 0)) for slo in self.slos]

    def _observation(self, comparison: Comparison, index: int) -> Observation | None:
        assert self.prediction
        recording, level, slo = comparison.recording, comparison.recording.level, self.slos[index]
        if not any(1 / 1.25 < level / known < 1.25 for known in self.prediction.known):
            self.prediction.excesses(level)
        match, tolerated = comparison.match(slo), max(2 * slo.allowed * recording.columns.size, 2)
        background = self._background()
        if recording.broken.all() or recording.broken.sum() > (0 if background > slo.allowed else tolerated):
            return Observation(recording.number, math.log(level), FAR, match.weight if match else 0)
        if not match or (background > slo.allowed and background * recording.columns.size < 5):
            return None  # in the second case it was too short to meet those failures
        distance = math.log(level) - self.prediction.crossing(index, match.log_slowdown, level)
        # Where the twin is far off and the period itself says otherwise, the period is believed.
        if abs(distance) >= FAR and distance * match.excess < 0 and abs(match.log_slowdown) > _SURPRISE:
            distance = match.excess
        return Observation(recording.number, math.log(level), distance, match.weight)

    def observations(self, index: int) -> list[Observation]:
        """Of one SLO, from each replay that has requests for it."""
        return [found for each in self.comparisons if (found := self._observation(each, index))]

    def distance(self, comparison: Comparison) -> float:
        """How far a replay was above the limit of the SLO that it came nearest to failing."""
        found = (self._observation(comparison, index) for index in range(len(self.slos)))
        return max((each.distance for each in found if each), default=-FAR)

    def unmeasurable(self) -> bool:
        """Whether some SLO needs a figure that this server does not give."""
        for slo in (slo for slo in self.slos if slo.metric != "errors"):
            judged = [
                (each.columns, each.columns.ok & covered(slo, self.slos, each.columns.rows)) for each in self.replays
            ]
            samples = (len(samples_of(columns, slo.metric, kept).values) for columns, kept in judged)
            if sum(kept.sum() for _, kept in judged) >= 20 and not any(samples):
                return True
        return False

    def belief(self, since: int = 0) -> tuple[Belief, int] | None:
        """Of the level at which the first SLO fails, and which that is. It rests on the steps from `since` on."""
        if not (prediction := self.prediction):
            return None
        seen = [[each for each in self.observations(index) if each.step >= since] for index in range(len(self.slos))]
        finite = 0 < self.twin_limit < math.inf
        if not finite and not any(seen):
            return None
        expected = self.twin_limit if finite else self.replays[-1].level
        nearest = int(prediction.excesses(expected * 1.15).argmax())
        close = [i for i, each in enumerate(seen) if any(one.distance > -FAR / 2 for one in each)] or [nearest]
        beliefs = {i: belief(seen[i], expected, self.misfit) for i in close}
        binding = min(beliefs, key=lambda i: beliefs[i].quantile(0.5))
        return replace(beliefs[binding], below=np.max([each.below for each in beliefs.values()], axis=0)), binding

    def distances(self) -> list[float]:
        if not self.prediction:
            return [FAR for each in self.replays if each.columns.failed.any()]
        indexes = range(len(self.slos))
        return [self.distance(each) for each in self.comparisons if any(self._observation(each, i) for i in indexes)]

    def nothing_passes(self) -> bool:
        """Every replay was far beyond the limit, and a lower load would not help, by more than a poor twin's word."""
        if not (distances := self.distances()) or min(distances) < FAR:
            return False
        levels = [each.level for each in self.replays]
        idle = any(np.median(each.in_flight) <= 1 for each in self.replays)
        trusted = self.twin_limit == 0 and self.misfit < 0.1
        return idle or trusted or min(levels) <= max(max(levels) / 8, self.loads.lowest) or not self.prediction

    def _settled(self) -> bool:
        """Whether the limit lies beyond an end of the axis, so that more steps would tell nothing."""
        if self.settings.rates or not (replays := self.replays) or self.runner.answer_limit():
            return False
        if len(self.distances()) >= 2 and self.nothing_passes():
            return self.twin_limit == 0 or replays[-1].in_flight.max() == 0 or not self.prediction
        top = self.loads.snap(self.ceiling)
        return bool(replays[-1].level >= top and (found := self.belief()) and found[0].quantile(0.1) > top)

    def _beaten(self) -> bool:
        """With a margin, since the belief is of a small sample of the workload."""
        found = self.belief() if self.prior.to_beat and len(self.distances()) >= 2 else None
        return bool(found and found[0].quantile(0.98) < 0.95 * self.prior.to_beat)

    def _next(self, number: int) -> tuple[Role, float]:
        rates, found = sorted(set(self.settings.rates)), self.belief()
        if number < len(rates):
            return "busy", rates[number]
        if (
            not rates
            and (answers := self.runner.answer_limit())
            and (not found or answers.middle < found[0].quantile(0.5))
        ):
            return "busy", answers.middle
        tried = [each.level for each in self.replays]
        if not found:
            probed = [
                each.columns.ok.sum() / max(each.length_s, 1e-3) for each in self.recordings if self.loads.axis.is_rate
            ]
            start = min(tried, default=self.loads.given) / 4 if not self.prediction or not self.twin_limit else 0
            return "busy", rates[0] if rates else start or max([self.loads.given, *probed])
        level = found[0].quantile(0.5)
        if rates:
            return "busy", min(rates, key=lambda rate: abs(math.log(rate / level)))
        if self.twin_limit == math.inf and max(self.distances(), default=0) <= -FAR:
            level = 3 * max(tried)
        if 0 < self.twin_limit < math.inf:
            level = self.twin_limit * math.exp(_GRID * round(math.log(level / self.twin_limit) / _GRID))
        role, share = _ROUND[number % len(_ROUND)]
        # A step away from the limit is only worth its time once the limit is near.
        near = found[0].error < 0.1 and level < min(self.ceiling, self.loads.highest)
        return (role, level * share) if near else ("busy", level)

    def _replay(self, number: int, steps_left: int) -> bool:
        """False if there is no time for it."""
        role, level = self._next(number)
        level, random = self.loads.snap(min(level, self.ceiling)), np.random.default_rng([self.seed, number])
        played = self.prediction and self.prediction.played(level)
        latency_s = periods.usual_latency_s(played) if played else 0.0
        if self.replays:  # a poor twin may see a long queue where the server has none
            latency_s = min(latency_s, max(each.length_s for each in self.replays))
        left_s = self.runner.left_s() - self._closing_s
        if left_s < _SHORTEST_S or (self.replays and left_s < 1.5 * latency_s):
            return False
        length_s = self._length_s(level, latency_s, steps_left)
        if role == "curve" and played:  # it need only be long enough for a p99
            rate_rps = played.columns.size / max(float(np.ptp(played.columns.due_s)), 1e-9)
            length_s = min(length_s * min(max(1.3 * FEWEST_FOR_P99 / rate_rps / length_s, 0.6), 1.3), 0.9 * left_s)
        lap = self.loads.lap(level) if self.settings.whole and not self.loads.closed else None
        if lap and lap.duration_s + 3 * latency_s < left_s:
            period = periods.Period(uncached(lap), (0, len(lap.rows)), 1.2 * lap.duration_s + 5 * latency_s + 1)
        elif not played:
            period = periods.at_random(self.loads.sample(level, self.effort.small).plan, length_s, random)
        elif role == "busy":
            level, period = self.busy_period(level, length_s, random)
        else:
            period = periods.choose(played, None, length_s, random, skip_idle=self._may_skip(level))
        if self.settings.step_duration or not played:  # its length does not allow for the time that answers take
            period = period._replace(limit_s=period.limit_s + min(left_s / 8, 20))
        if not (recording := self._measurer.measure(role, level, period.plan, min(period.limit_s, left_s))):
            self.ceiling = level / 1.4 if self.runner.left_s() > _SHORTEST_S else self.ceiling
            return self.ceiling > self.loads.lowest
        self.recordings.append(recording)
        self.replayed_rows[recording.number] = period.rows
        self._compare(recording)
        return True

    def _length_s(self, level: float, latency_s: float, steps_left: int) -> float:
        left_s, settings = self.runner.left_s() - self._closing_s, self.settings
        steps = max(min(steps_left, max(left_s / (4 * latency_s + 1), 4 - len(self.replays))), 1)
        length_s = parse_duration(settings.step_duration) if settings.step_duration else 0.92 * left_s / int(steps)
        if settings.step_requests and self.loads.axis.is_rate:
            length_s = max(length_s, settings.step_requests / level + 2.5 * latency_s)
        return min(length_s, 0.9 * left_s)

    def _may_skip(self, level: float) -> bool:
        """Skipping idle time raises the rate that is offered."""
        return level < (self.settings.max_rate or math.inf) / 4

    def times_played(self, size: int) -> Ints:
        """For each of a sample's rows. The laps of a workload that is not random are all alike."""
        lap = size if self.loads.random else min(len(self.loads.workload.rows), size)
        counts = np.zeros(lap, np.int64)
        for first, last in self.replayed_rows.values():
            counts[np.arange(first, last) % lap] += 1
        return counts[np.arange(size) % lap]

    def _scores(self, played: TwinRun) -> Floats:
        """Another period is worth more than the same one again, unless that one decides the SLO alone."""
        return periods.nearness(played, self.slos) * 0.08 ** self.times_played(played.columns.size)

    def busy_period(self, level: float, length_s: float, random: np.random.Generator) -> tuple[float, periods.Period]:
        """Steady traffic may take longer than a step to miss its SLO, and is then played a little faster."""
        assert self.prediction
        for pressure in _PRESSURES:
            pressed = self.loads.snap(min(level * pressure, self.ceiling))
            played = self.prediction.played(pressed)
            period = periods.choose(played, self._scores(played), length_s, random, skip_idle=self._may_skip(pressed))
            if self.settings.rates or not 0.9 < level / max(self.twin_limit, 1e-300) < 1.1:
                break
            if TwinRun(self.prediction.twin, Sample(period.plan), self.slos).excesses().max() > -0.35:
                break
        return pressed, period

    def _compare(self, recording: Recording) -> None:
        off = math.inf
        if self.prediction:
            twin = self.prediction.twin
            run = twin.play(recording.plan) if has_queue(twin) else twin.replay(recording, 1)
            predicted = Columns(run, np.ones(recording.columns.size, bool))
            self.errors.append({metric: latency_error(recording, predicted, metric) for metric in ("ttft", "e2e")})
            self.comparisons.append(comparison := Comparison(recording, twin, self.slos))
            matches = filter(None, map(comparison.match, self.slos))
            nearest = max(matches, key=lambda match: match.weight, default=None)
            off = max(abs(nearest.log_slowdown) if nearest else 0, self.misfit / 4)
        if self._is_borrowed:
            if off > _SURPRISE:
                self._probe(needed=True)
            return
        count = len(self.replays)
        if self.prediction and rerouted(self.prediction.twin, self.recordings, self.server):
            off = math.inf
        if off == math.inf or (off > _SURPRISE and count < 5) or (off > _GOOD_ENOUGH and count in _REFITS):
            self.refit()
