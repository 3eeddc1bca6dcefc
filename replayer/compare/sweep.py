"""Which configuration to measure next, and for how long. It does no I/O and reads no clock."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import structs

from replayer.analysis.results import CurvePoint, Range
from replayer.capacity.search import Prior
from replayer.compare.configurations import Configuration
from replayer.core.settings import Replica

_WORTH = 1.02  # a configuration is measured only if it could beat the best by this much
_EXPECTED_CONTENDERS = 4  # in a family that has no twin yet
_FIRST_WEIGHT = 1.5  # the search that fits a family's twin also has to probe


class Measured(NamedTuple):
    level: float  # zero if it has no capacity
    interval: Range
    twin: Replica | None = None  # if it fits well enough to predict from
    misfit: float = 0.0


class Predicted(NamedTuple):
    level: float
    error: float  # in log level, at about 90%
    reference: Configuration  # whose twin it comes from
    curve: Sequence[CurvePoint] = ()

    @property
    def interval(self) -> Range:
        return self.level * math.exp(-self.error), self.level * math.exp(self.error)


class Turn(NamedTuple):
    configuration: Configuration
    seconds: float  # with the server's start
    prior: Prior
    predicted: Predicted | None


@dataclass
class Sweep:
    configurations: Sequence[Configuration]
    budget_s: float
    twin_limit: Callable[[Replica, float], float]  # from a replica and a guess, the level at which it misses the SLO
    measured: dict[Configuration, Measured] = field(default_factory=dict)
    failed: set[Configuration] = field(default_factory=set)
    start_s: float = 0.0  # that a server has taken to start
    _widening: float = 1.0

    @property
    def best(self) -> Measured:
        return max(self.measured.values(), key=lambda each: each.level, default=Measured(0, (0, 0)))

    @property
    def untried(self) -> list[Configuration]:
        return [each for each in self.configurations if each not in self.measured and each not in self.failed]

    def record(self, configuration: Configuration, found: Measured, predicted: tuple[float, float] | None) -> None:
        """A prediction, with its error, that proves wrong widens all the others."""
        self.measured[configuration] = found
        if predicted:
            level, error = predicted
            nearest = min(max(level, found.interval[0]), found.interval[1])
            off = abs(math.log(nearest / level)) if level and nearest else float(level != nearest)
            self._widening = max(self._widening, 1.5 * off / error)

    def twin_of(self, configuration: Configuration, reference: Configuration) -> Replica:
        twin = self.measured[reference].twin
        assert twin
        return structs.replace(twin, **configuration.settings)

    def predict(self, configuration: Configuration) -> Predicted | None:
        """The nearest measured capacity, times the change that the twin sees between the two."""
        known = [each for each, found in self.measured.items() if found.twin and each.family == configuration.family]
        if not known:
            return None
        reference = min(known, key=lambda each: (not self.measured[each].level, configuration.distance(each)))
        found, distance = self.measured[reference], configuration.distance(reference)
        own = self.twin_limit(self.twin_of(reference, reference), found.level)
        level = self.twin_limit(self.twin_of(configuration, reference), own)
        change = abs(math.log(level / own)) if level and own else 1.0
        # A larger batch also takes memory from the KV cache and needs other CUDA graphs, which the twin does not see.
        error = 0.01 * distance + found.misfit * min(distance, 2) / 2 + 0.15 * change
        level *= found.level / own if found.level and own else 1
        return Predicted(level, min(error * self._widening, 2), reference)

    def could_win(self, predicted: Predicted | None) -> bool:
        return not predicted or not self.best.level or predicted.interval[1] > _WORTH * self.best.level

    def next_turn(self, left_s: Callable[[], float]) -> Turn | None:
        """None once all the others are clearly beaten, or the time is up."""
        predictions = {each: self.predict(each) for each in self.untried}
        contenders = {each: predicted for each, predicted in predictions.items() if self.could_win(predicted)}
        if not contenders:
            return None

        def promise(each: Configuration) -> tuple[float, float]:
            predicted = contenders[each]
            return predicted.level * math.exp(predicted.error / 2) if predicted else math.inf, -each.off_centre

        chosen, unfitted = max(contenders, key=promise), [each for each in contenders if not contenders[each]]
        families, tried = [each.family for each in unfitted], {each.family for each in self.measured}
        expected = len(contenders) - len(unfitted)
        expected += sum(min(families.count(f), 64 if f in tried else 1 + _EXPECTED_CONTENDERS) for f in set(families))
        # A glance tells more than nothing. It tells less than a prediction.
        least_s = self.start_s + max(self.budget_s / (30 if unfitted else 12), 10)
        if (seconds := left_s()) < (0.6 * least_s + 0.4 * self.start_s if self.measured else 1):
            return None
        turns, predicted = min(expected, max(seconds // least_s, 1)), contenders[chosen]
        is_first = not predicted and chosen.family not in tried and families.count(chosen.family) > 1
        weight = _FIRST_WEIGHT if is_first else 1
        twin = self.twin_of(chosen, predicted.reference) if predicted else None
        prior = Prior(chosen.settings, twin, self.best.interval[0])
        return Turn(chosen, seconds * weight / (turns - 1 + weight), prior, predicted)
