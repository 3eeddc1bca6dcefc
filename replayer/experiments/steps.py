"""How long each step of a search is, and which requests it plays."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache

from replayer.analysis.curve import Trial
from replayer.analysis.search import Probe
from replayer.client.tally import GiveUp
from replayer.core.slo import Slo
from replayer.core.tables import Plan, Trace
from replayer.core.units import format_duration, format_number, parse_duration
from replayer.workload.compose import compose, is_random
from replayer.workload.scenario import Scenario
from replayer.workload.stretch import peak_ratio, stretch, typical_starts

_VISIBLE_OVERLOAD = 0.04
_VIRTUAL_REQUESTS = 5_000
_VIRTUAL_WHOLE = 200_000
_SCOUT_REQUESTS = 8
_LAPS_A_SAMPLE = 1 << 20
_STARTS = 8


class Steps:
    def __init__(
        self,
        scenario: Scenario,
        traces: Mapping[str, Trace],
        context_tokens: int | None,
        slos: Sequence[Slo],
        *,
        virtual: bool,
    ) -> None:
        self._slos, self._virtual, self._random = slos, virtual, is_random(scenario)
        self._lap = lru_cache(maxsize=8)(lambda lap: compose(scenario, traces, context_tokens, lap))
        self.workload = self._lap(0)
        self._recorded = bool(traces)
        search, size = scenario.search, len(self.workload.rows)
        self._whole = search.whole or (
            virtual and self._recorded and size <= _VIRTUAL_WHOLE and not search.step_requests
        )
        streamed = max(float(self.workload.rows["stream"].mean()), 1 / size)
        self._fewest = max(
            math.ceil(1.1 * s.least_samples / (1 if s.metric in ("e2e", "errors") else streamed)) for s in slos
        )
        self.requests = max(
            search.step_requests or max(3 * self._fewest, _VIRTUAL_REQUESTS * virtual, 200), self._fewest
        )
        self._fixed_s = search.step_duration and parse_duration(search.step_duration, "--step-duration")
        # Overload by a fraction e adds e seconds of wait each second, so a loose bound takes long to break.
        bound_s = min((slo.bound_s for slo in slos if slo.metric in ("ttft", "e2e", "queue")), default=math.inf)
        self.duration_s = self._fixed_s or min(max(bound_s / _VISIBLE_OVERLOAD, 10), 60) * (5 if virtual else 1)

    @property
    def scout_below_rps(self) -> float:
        return 0 if self._virtual else (len(self.workload.rows) if self._whole else self.requests) / self.duration_s

    def plan(self, probe: Probe, earlier: Sequence[Trial]) -> tuple[Plan, str]:
        """The plan, and how a repeat of it would differ (see Trial)."""
        # The slowest answers of the busiest sound step show how long the server takes to fill.
        calm = [t.step for t in earlier if t.verdict in ("pass", "inconclusive") and t.step.e2e_ms.p90]
        fill_s = (max(calm, key=lambda step: step.rate_rps).e2e_ms.p90 or 0) / 1000 if calm else 0
        duration_s = self._fixed_s or max(self.duration_s, 5 * fill_s)
        rate, size = probe.rate_rps, len(self.workload.rows)
        if probe.role == "scout":
            requests = max(_SCOUT_REQUESTS, math.ceil(rate * duration_s / 3))
        else:
            fewest = (
                max(self._fewest, self.requests // 3) if probe.role == "curve" and not self._virtual else self.requests
            )
            requests = max(fewest, math.ceil(rate * duration_s))
        whole = probe.role != "scout" and (self._whole or (self._recorded and requests > size / 1.5))
        if whole:
            requests = size * max(1, round(requests / size))
        first_row = self._starts[probe.sample % _STARTS] if self._recorded and not whole else 0
        first_lap = (probe.sample + 1) * _LAPS_A_SAMPLE
        warm_up_s = max(1.5 * fill_s, duration_s / (30 if probe.role == "scout" else 10))
        plan = stretch(
            lambda lap: self._lap(first_lap + lap if self._random else 0),
            first_row,
            requests,
            rate,
            warm_up_s,
            tail_s=max(duration_s / 2, 4 * fill_s),
        )
        return plan, "sample" if self._random or not whole else "exact" if self._virtual else "replay"

    @cached_property
    def _starts(self) -> list[int]:
        return typical_starts(self.workload, self.requests, _STARTS)

    def give_up(self, plan: Plan) -> GiveUp:
        """Stop only a step that has surely failed, and only once it has shown what the server can complete."""
        start_s, end_s = plan.measured_s or (0, plan.duration_s)
        waits = {metric: [slo for slo in self._slos if slo.metric == metric] for metric in ("ttft", "e2e")}
        measured = int(plan.measured.sum())
        return GiveUp(
            after_s=start_s + min((end_s - start_s) * 0.75, self.duration_s),
            misses=max((slo.allowed_misses(measured) for slo in (*waits["ttft"], *waits["e2e"])), default=0),
            first_token_s=min((max(4 * slo.bound_s, 2.0) for slo in waits["ttft"]), default=math.inf),
            end_s=min((max(2 * slo.bound_s, 5.0) for slo in waits["e2e"]), default=math.inf),
        )

    def describe(self) -> str:
        size = len(self.workload.rows)
        if self._whole or (self._recorded and self.requests > size / 1.5):
            return f"Each step replays all {size:,} requests, faster or slower, so rates are means over the workload."
        text = f"Each step measures at least {self.requests:,} requests and {format_duration(self.duration_s)}"
        if not self._recorded:
            return f"{text}."
        return (
            f"{text}, from a typical stretch of the workload (--whole plays all of it). So rates are sustained ones: "
            f"compare them with your peak, which over that many requests is "
            f"{format_number(peak_ratio(self.workload, self.requests))} times your mean."
        )
