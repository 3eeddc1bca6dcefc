"""How long each step of a search is, and which requests it plays."""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial

from msgspec.structs import replace

from replayer.analysis.manifest import Axis
from replayer.analysis.search import EFFORTS, Probe, Search
from replayer.analysis.trial import Trial
from replayer.client.tally import GiveUp
from replayer.core.errors import InputError
from replayer.core.slo import Slo, covered
from replayer.core.tables import Plan
from replayer.core.units import format_duration, format_number, parse_duration
from replayer.workload.clients import Files
from replayer.workload.compose import compose, is_random
from replayer.workload.growth import grown
from replayer.workload.scenario import Scenario
from replayer.workload.stretch import Laps, peak_ratio, stretch, typical_starts

_VISIBLE_OVERLOAD = 0.04
_VIRTUAL_REQUESTS = 2_000
_VIRTUAL_WHOLE = 200_000
_SCOUT_REQUESTS = 8
_WARM_UP_REQUESTS = 16
_LAPS_A_SAMPLE = 1 << 20
_STARTS = 32
_USUAL_STEPS = 20
_MAX_RPS = 20_000.0
# For the axes that are not rates: title, unit, and the lowest and highest level.
_AXES = {
    "peak": ("Peak", "times the peak", 1.0, 1000.0),
    "input": ("Prompt length", "times the prompt length", 0.01, 1000.0),
    "output": ("Answer length", "times the answer length", 0.01, 1000.0),
    "length": ("Lengths", "times the lengths", 0.01, 1000.0),
    "concurrency": ("Closed loop", "users in a closed loop", 1.0, 20_000.0),
}


class Steps:
    def __init__(
        self, scenario: Scenario, files: Files, context_tokens: int | None, slos: Sequence[Slo], *, virtual: bool
    ) -> None:
        self._slos, self._virtual, self._settings = slos, virtual, scenario.search
        self._name = (
            "concurrency" if scenario.concurrency and scenario.search.scale_by == "time" else scenario.search.scale_by
        )
        self._compose = partial(compose, files=files, context_tokens=context_tokens)
        self.workload = self._compose(scenario)
        rows, search = self.workload.rows, scenario.search
        fixed = rows["client"].isin([client.name for client in scenario.clients if client.fixed])
        if fixed.all():
            raise InputError("Every client that has requests is fixed, so the search has nothing to grow.")
        self._fixed_rps = float(fixed.sum()) / self.workload.duration_s
        self._plain = self._name == "time" and not self._fixed_rps  # only the clock changes
        self._start = scenario.rate if self._plain else None
        if scenario.rate and not self._plain:  # or growing would not change the rate
            natural_s = self._compose(replace(scenario, rate=None)).duration_s
            scenario = replace(scenario, rate=None, time_scale=self.workload.duration_s / natural_s)
        self._scenario, self._recorded = scenario, any(client.recorded for client in scenario.clients)
        self._lap = lru_cache(maxsize=8)(lambda level, lap: self._compose(self._at(level), lap=lap))
        short = virtual and self._recorded and len(rows) <= _VIRTUAL_WHOLE and not search.step_requests
        self._whole = search.whole or short or self._name == "peak"
        self._fewest = max((math.ceil(1.1 * slo.least_samples / self._share(slo)) for slo in slos), default=1)
        usual = max(3 * self._fewest, _VIRTUAL_REQUESTS * virtual, 200)
        self.requests = max(search.step_requests or usual, self._fewest)
        self._budget_s = parse_duration(search.budget, "--budget") if search.budget and not virtual else None
        self._fixed_s = search.step_duration and parse_duration(search.step_duration, "--step-duration")
        # Overload by a fraction e adds e seconds of wait each second, so a loose bound takes long to break.
        bound_s = min((slo.bound_s for slo in slos if slo.metric in ("ttft", "e2e", "queue")), default=math.inf)
        usual_s = min(max(bound_s / _VISIBLE_OVERLOAD, 10), 60) * (3 if virtual else 1)
        self.duration_s = self._fixed_s or min(usual_s, (self._budget_s or math.inf) / (1.3 * _USUAL_STEPS))

    def _share(self, slo: Slo) -> float:
        """Of the requests, those that give the SLO a sample."""
        rows = self.workload.rows
        counts = covered(slo, self._slos, rows) & (rows["stream"].to_numpy() | (slo.metric in ("e2e", "errors")))
        return max(float(counts.mean()), 1 / len(rows))

    @property
    def axis(self) -> Axis:
        if self._name in _AXES:
            return Axis(name=self._name, title=_AXES[self._name][0], unit=_AXES[self._name][1], is_rate=False)
        if not self._fixed_rps:
            return Axis(name=self._name)
        unit = f"requests/s beside the fixed {format_number(self._fixed_rps)}"
        return Axis(name=self._name, title="Added load", unit=unit, is_rate=False)

    @property
    def _own_rps(self) -> float:
        return len(self.workload.rows) / self.workload.duration_s - self._fixed_rps

    def _at(self, level: float) -> Scenario:
        if self._plain:
            return self._scenario
        return grown(self._scenario, self._name, level if self._name in _AXES else level / self._own_rps)

    def search(self, *, warm: bool = True) -> Search:
        """`warm` is for a server that has nothing to warm up."""
        settings, scenario = self._settings, self._scenario
        if self._name in _AXES:
            start = {"peak": scenario.peak.factor if scenario.peak else 2, "concurrency": scenario.concurrency or 1}
            span = start.get(self._name, 1.0), *_AXES[self._name][2:]
        else:
            span = self._start or max(self._own_rps, 1.0), 0.005, _MAX_RPS
        requests = len(self.workload.rows) if self._whole else self.requests
        scouts = not self._virtual and self._name not in _AXES
        return Search(
            self._slos,
            start=span[0],
            lowest=min([span[1], *settings.rates]),
            highest=settings.max_rate or max([span[2], *settings.rates]),
            scout_below=requests / self.duration_s - self._fixed_rps if scouts else 0,
            effort=EFFORTS[settings.effort],
            whole_numbers=self._name == "concurrency",
            rate_axis=self._name not in _AXES,
            grid=settings.rates,
            budget_s=self._budget_s,
            timed=not self._virtual,
            warm_up_s=self.warm_up_s(warm=warm),
        )

    def snap(self, level: float) -> float:
        return max(1.0, round(level)) if self._name == "concurrency" else float(f"{level:.4g}")

    def warm_up_s(self, *, warm: bool) -> float | None:
        asked = self._settings.warm_up
        return parse_duration(asked) or None if asked else None if warm else 0.0

    def _is_random(self, level: float) -> bool:
        return is_random(self._at(level)) or self._name in ("amplify", "peak") or bool(self._fixed_rps)

    def _laps(self, level: float, sample: int) -> Laps:
        first_lap, random = (sample + 1) * _LAPS_A_SAMPLE, self._is_random(level)
        return lambda lap: self._lap(0 if self._plain else level, first_lap + lap if random else 0)

    def _first_row(self, laps: Laps, sample: int) -> int:
        return self._starts[sample % _STARTS] * len(laps(1).rows) // len(self.workload.rows) if self._recorded else 0

    def sample(self, rate_rps: float, number: int, requests: int, fill_s: float) -> Plan:
        """That many requests at that rate, whatever other steps have shown."""
        laps, margin_s = self._laps(rate_rps, number), max(self.duration_s, 10 * fill_s)
        return stretch(laps, self._first_row(laps, number), requests, rate_rps, margin_s / 5, margin_s / 2)

    def plan(self, probe: Probe, earlier: Sequence[Trial]) -> tuple[Plan, str]:
        """The plan, and how a repeat of it would differ (see Trial)."""
        level, closed = probe.level, self._name == "concurrency"
        random, laps = self._is_random(level), self._laps(level, probe.sample)
        if probe.role == "warm-up":
            rate = laps(1).rate_rps or 1 if self._name in _AXES else level + self._fixed_rps
            return stretch(
                laps, 0, math.ceil(max(min(_WARM_UP_REQUESTS, 15 * rate), 3 * rate, 2)), rate, 0, 0
            ), "sample"
        if self._name == "peak":
            return laps(1), "replay"
        # The slowest answers of the busiest sound step show how long the server takes to fill.
        calm = [t.step for t in earlier if t.verdict in ("pass", "inconclusive") and t.step.e2e_ms.p90]
        busiest = max(calm, key=lambda step: step.level, default=None)
        fill_s = (busiest.e2e_ms.p90 or 0) / 1000 if busiest else 0
        duration_s = self._fixed_s or max(self.duration_s, (3 if self._budget_s else 5) * fill_s)
        size = len(laps(1).rows)
        rate = size / laps(1).duration_s if self._name in _AXES else level + self._fixed_rps
        pace = busiest.rate_rps * min(level / busiest.level, 1.5) if closed and busiest else 0 if closed else rate
        requests = max(self._least_requests(probe, pace), math.ceil(pace * duration_s), 5 * round(level) * closed)
        if probe.role == "scout":
            requests = max(_SCOUT_REQUESTS, math.ceil(rate * duration_s / 3))
        whole = probe.role != "scout" and (self._whole or (self._recorded and requests > size / 1.5))
        requests = size * max(1, round(requests / size)) if whole else requests * probe.size
        first_row = 0 if whole else self._first_row(laps, probe.sample)
        warm_up_s = max(1.5 * fill_s, duration_s / (30 if probe.role == "scout" else 10))
        tail_s = max(duration_s / 2, 4 * fill_s)
        if closed:  # its times only give the order
            warm_up_s, tail_s = 2 * level / rate, (4 * level + 20) / rate
        plan = stretch(laps, first_row, requests, rate, warm_up_s, tail_s)
        if whole and self._recorded:
            return plan, "exact" if self._virtual and not random else "replay"
        return plan, "sample" if random or not whole else "exact" if self._virtual else "replay"

    def _least_requests(self, probe: Probe, rate_rps: float) -> int:
        requests = self.requests // 3 if probe.role == "curve" and not self._virtual else self.requests
        if self._budget_s:
            requests = min(requests, math.ceil(rate_rps * self._budget_s / _USUAL_STEPS))
        return max(requests, self._fewest)

    @cached_property
    def _starts(self) -> list[int]:
        return typical_starts(self.workload, self.requests, _STARTS)

    def give_up(self, plan: Plan) -> GiveUp | None:
        """Stop only a step that has surely failed, and only once it has shown what the server can complete."""
        if plan.concurrency or plan.peak_s or any(slo.scope for slo in self._slos):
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

    def describe(self) -> str:
        size = len(self.workload.rows)
        if self._whole or (self._recorded and self.requests > size / 1.5):
            return f"Each step replays all {size:,} requests, scaled, so rates are means over the workload."
        text = f"Each step measures at least {self.requests:,} requests and {format_duration(self.duration_s)}"
        if self._budget_s:
            text = f"Each step measures at least {self._fewest:,} requests and {format_duration(self.duration_s)}"
        if not self._recorded:
            return f"{text}."
        return (
            f"{text}, from a typical stretch of the workload (--whole plays all of it). So rates are sustained ones: "
            f"compare them with your peak, which over that many requests is "
            f"{format_number(peak_ratio(self.workload, self.requests))} times your mean."
        )

    def forecast(self) -> str:
        """How long the search will take, as far as that can be said before the capacity is known."""
        if self._budget_s:
            return f"It will take about {format_duration(self._budget_s)} at most."
        steps = len(self._settings.rates) + 3 if self._settings.rates else _USUAL_STEPS
        requests = len(self.workload.rows) if self._whole else self.requests
        slow_rps, least_s = requests / self.duration_s, 1.1 * steps * self.duration_s
        refining = format_duration(EFFORTS[self._settings.effort].most_s)
        return (
            f"Expect about {format_duration(least_s)} for a capacity of {format_number(slow_rps)} requests/s or more, "
            f"twice that for half of it, and up to {refining} more if p99 is noisy. --budget sets a limit."
        )
