"""What a fitted replica takes of the workload, in virtual time."""

from collections.abc import Sequence
from functools import partial

from replayer.analysis.results import CurvePoint
from replayer.capacity import curve
from replayer.capacity.loads import Loads
from replayer.capacity.prediction import Prediction
from replayer.capacity.twin import EngineTwin
from replayer.core.settings import Replica
from replayer.core.slo import Slo

_SHARES = (0.25, 0.55, 0.8, 1, 1.15)


class TwinLimits:
    """Each replica is searched once."""

    def __init__(self, loads: Loads, slos: Sequence[Slo], requests: int, timeout_s: float) -> None:
        self._loads, self._slos, self._timeout_s = loads, slos, timeout_s
        self._sample, self._limits = partial(loads.sample, requests=requests), dict[Replica, float]()

    def _prediction(self, replica: Replica) -> Prediction:
        return Prediction(EngineTwin.of(replica, self._timeout_s), self._loads, self._slos, self._sample)

    def limit(self, replica: Replica, guess: float) -> float:
        if replica not in self._limits:
            found = self._prediction(replica).limit(guess or self._loads.given, 0.015, 0.05 if guess else 0.4)
            self._limits[replica] = min(found, self._loads.highest)
        return self._limits[replica]

    def curve(self, replica: Replica, level: float) -> list[CurvePoint]:
        """Moved so that its limit is at `level`."""
        if not (limit := self.limit(replica, level)):
            return []
        loads, prediction = self._loads, self._prediction(replica)
        points = (curve.predicted_point(prediction, at)[0] for at in sorted({loads.snap(limit * s) for s in _SHARES}))
        return [curve.moved(point, level / limit, is_rate=loads.axis.is_rate) for point in points]
