"""How long each step of a stress matrix is, and which requests it plays."""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial

from replayer.client.tally import GiveUp
from replayer.core.slo import Slo, covered, sample_share
from replayer.core.tables import Plan
from replayer.core.units import parse_duration
from replayer.workload.clients import Files
from replayer.workload.compose import compose, is_random, long_enough
from replayer.workload.policy import TokenLimits
from replayer.workload.scenario import Scenario
from replayer.workload.stretch import Laps, stretch, typical_starts

_VISIBLE_OVERLOAD = 0.04
_WARM_UP_REQUESTS = 16
_LAPS_A_SAMPLE = 1 << 20
_STARTS = 32
_TOKEN_S = 0.03


class StressSteps:
    def __init__(
        self, scenario: Scenario, files: Files, limits: TokenLimits, slos: Sequence[Slo], *, virtual: bool
    ) -> None:
        self._slos, search, scenario = slos, scenario.search, long_enough(scenario, files)
        lap = partial(compose, scenario, files, limits.context_tokens, max_input_tokens=limits.max_input_tokens)
        self.workload = lap()
        self._random, self._recorded = is_random(scenario), any(client.recorded for client in scenario.clients)
        self._lap = lru_cache(maxsize=8)(lap)
        fewest = max((math.ceil(1.1 * slo.least_samples / self._share(slo)) for slo in slos), default=1)
        self.requests = max(search.step_requests or 1, fewest)
        fixed_s = search.step_duration and parse_duration(search.step_duration, "--step-duration")
        # Overload by a fraction e adds e seconds of wait each second, so a loose bound takes long to break.
        bound_s = min((slo.bound_s for slo in slos if slo.metric in ("ttft", "e2e", "queue")), default=math.inf)
        self.duration_s = fixed_s or min(max(bound_s / _VISIBLE_OVERLOAD, 10), 60) * (3 if virtual else 1)

    def _share(self, slo: Slo) -> float:
        """Of the requests, those that give the SLO a sample."""
        rows = self.workload.rows
        if slo.metric == "task":
            return max(sample_share(slo, self._slos, rows), 1 / len(rows))
        counts = covered(slo, self._slos, rows) & (rows["stream"].to_numpy() | (slo.metric in ("e2e", "errors")))
        return max(float(counts.mean()), 1 / len(rows))

    def _laps(self, sample: int) -> Laps:
        return lambda lap: self._lap((sample + 1) * _LAPS_A_SAMPLE + lap if self._random else 0)

    def sample(self, rate_rps: float, number: int, requests: int, fill_s: float) -> Plan:
        """That many requests at that rate."""
        laps, margin_s = self._laps(number), max(self.duration_s, 10 * fill_s)
        task_s = self._task_s
        first_row = (
            self._starts[number % _STARTS] * len(laps(1).rows) // len(self.workload.rows) if self._recorded else 0
        )
        return stretch(laps, first_row, requests, rate_rps, max(margin_s / 5, task_s), max(margin_s / 2, task_s))

    def warm_up(self, rate_rps: float) -> Plan:
        requests = math.ceil(max(min(_WARM_UP_REQUESTS, 15 * rate_rps), 3 * rate_rps, 2))
        return stretch(self._laps(0), 0, requests, rate_rps, 0, 0)

    @cached_property
    def _task_s(self) -> float:
        """About how long the longer tasks last, which is how long their load takes to build up."""
        rows = self.workload.rows
        if "task" not in rows:
            return 0.0
        calls_s = rows["think_s"].fillna(0) + _TOKEN_S * rows["output_tokens"]
        return float(
            calls_s.groupby(rows["session"]).sum().groupby(rows.groupby("session")["task"].first()).max().quantile(0.9)
        )

    @cached_property
    def _starts(self) -> list[int]:
        return typical_starts(self.workload, self.requests, _STARTS)

    def give_up(self, plan: Plan) -> GiveUp | None:
        """Stop only a step that has surely failed, and only once it has shown what the server can complete."""
        if plan.concurrency or plan.peak_s or any(slo.scope for slo in self._slos) or "realtime" in plan.column("kind"):
            return None
        start_s, end_s = plan.measured_s or (0, plan.duration_s)
        waits = {metric: [slo for slo in self._slos if slo.metric == metric] for metric in ("ttft", "e2e")}
        measured = int(plan.measured.sum())
        return GiveUp(
            after_s=start_s + min((end_s - start_s) * 0.75, self.duration_s),
            misses=max((10 * slo.allowed_misses(measured) for slo in (*waits["ttft"], *waits["e2e"])), default=0),
            first_token_s=min((max(4 * slo.bound_s, 2.0) for slo in waits["ttft"]), default=math.inf),
            end_s=min((max(2 * slo.bound_s, 5.0) for slo in waits["e2e"]), default=math.inf),
        )
