"""The whole workload, at any level of the axis that a search raises."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from msgspec import structs

from replayer.core import graph
from replayer.core.errors import InputError
from replayer.core.tables import Floats, Plan
from replayer.core.units import format_duration, format_number, parse_duration
from replayer.results.manifest import Axis
from replayer.workload.clients import Files
from replayer.workload.compose import compose, is_random, long_enough
from replayer.workload.heavier import grown
from replayer.workload.policy import TokenLimits
from replayer.workload.scenario import Scenario
from replayer.workload.stretch import joined_laps
from replayer.workload.tasks import think_scaled

# A short workload is looped to this size, so that an overload has the time to show.
_LEAST_REQUESTS, _LEAST_S = 1_500, 60.0
_MOST_LAPS = 32
_BLOCKS = 40
_MAX_RPS = 20_000.0
# For the axes that are not rates: title, unit, and the lowest and highest level.
_AXES = {
    "peak": ("Peak", "times the peak", 1.0, 1000.0),
    "input": ("Prompt length", "times the prompt length", 0.01, 1000.0),
    "output": ("Answer length", "times the answer length", 0.01, 1000.0),
    "length": ("Lengths", "times the lengths", 0.01, 1000.0),
    "concurrency": ("Closed loop", "users in a closed loop", 1.0, 20_000.0),
}


class Sample(NamedTuple):
    """Requests that stand for the whole workload."""

    plan: Plan
    weights: Floats | None = None  # how many requests each row stands for, if some were left out


def at_rate(plan: Plan, rate_rps: float) -> Plan:
    scale = len(plan.rows) / plan.duration_s / rate_rps
    rows = think_scaled(plan.rows.assign(due_s=plan.rows["due_s"] * scale), scale)
    peak_s = plan.peak_s and (plan.peak_s[0] * scale, plan.peak_s[1] * scale)
    speedup = plan.speedup and plan.speedup / scale
    return replace(plan, rows=rows, duration_s=plan.duration_s * scale, speedup=speedup, peak_s=peak_s)


class Loads:
    def __init__(
        self, scenario: Scenario, files: Files, context_tokens: int | None, max_input_tokens: int | None = None
    ) -> None:
        scenario, search = long_enough(scenario, files), scenario.search
        name = "concurrency" if scenario.concurrency and search.scale_by == "time" else search.scale_by
        self._files, self._limits, self._tool_scale = files, TokenLimits(context_tokens, max_input_tokens), 1.0
        self.workload = workload = self._compose(scenario)
        self.served: pd.DataFrame | None = None  # rows of the runs so far, if they tell what the plan only estimates
        _refuse_strays(workload)
        fixed = workload.rows["client"].isin([client.name for client in scenario.clients if client.fixed])
        if fixed.all():
            raise InputError("Every client that has requests is fixed, so the search has nothing to grow.")
        if name in ("input", "length") and (own := [c.name for c in scenario.clients if c.prompts and not c.fixed]):
            raise InputError(
                f"--scale-by {name} cannot lengthen your own prompts, which the client {own[0]!r} sends. "
                "Give it input_tokens in their place, or mark it as fixed."
            )
        fixed_rps = float(fixed.sum()) / workload.duration_s
        self._own_rps = len(workload.rows) / workload.duration_s - fixed_rps
        if name == "concurrency" and workload.by_endpoint()[0][1:]:
            raise InputError("A search of several servers needs arrival times. Leave out the concurrency.")
        self._plain = name == "time" and not fixed_rps  # only the clock changes
        if scenario.rate and not self._plain:  # or growing would not change the rate
            natural_s = self._compose(structs.replace(scenario, rate=None)).duration_s
            scenario = structs.replace(scenario, rate=None, time_scale=workload.duration_s / natural_s)
            self._tool_scale = natural_s / workload.duration_s  # which a rate leaves alone
        self._scenario, self.closed = scenario, name == "concurrency"
        self.recorded = any(client.recorded for client in scenario.clients)
        self.random = is_random(scenario) or name in ("amplify", "peak") or bool(fixed_rps and self.recorded)
        self._sample = lru_cache(maxsize=4)(self._build)
        if name in _AXES:
            title, unit, lowest, highest = _AXES[name]
            self.axis = Axis(name=name, title=title, unit=unit, is_rate=False)
            self.given = float(scenario.concurrency or 1) if self.closed else 1.0
        else:
            unit = f"requests/s beside the fixed {format_number(fixed_rps)}"
            self.axis = Axis(name=name, title="Added load", unit=unit, is_rate=False) if fixed_rps else Axis(name=name)
            self.given = self._own_rps
            lowest = min(1e-4, self.given / 100) if self._plain else self.given * min(1, 20 / (~fixed).sum())
            highest = _MAX_RPS if self._plain else min(_MAX_RPS, 2e6 / workload.duration_s)
        self.highest = min(max(search.rates, default=math.inf), search.max_rate or max([highest, *search.rates]))
        self.lowest = min(min(search.rates, default=lowest), self.highest)

    def _compose(self, scenario: Scenario, lap: int = 0) -> Plan:
        context_tokens, max_input_tokens = self._limits
        plan = compose(scenario, self._files, context_tokens, lap, max_input_tokens=max_input_tokens)
        return replace(plan, rows=think_scaled(plan.rows, 1, self._tool_scale))

    @property
    def has_agents(self) -> bool:
        """Whether it has tasks whose calls share text."""
        return "task" in self.workload.rows and ("history" in self.workload.rows or self.workload.prefixes is not None)

    def snap(self, level: float) -> float:
        level = min(max(level, self.lowest), self.highest)
        return float(math.floor(level + 1e-9)) if self.closed else float(f"{level:.4g}")

    def load_per_slowdown(self, level: float) -> float:
        """A server that is 1% slower queues as it would at this many percent more level."""
        if self.closed:
            return 0.0
        if self.axis.name in _AXES:
            return 1.0
        return 1 + (len(self.workload.rows) / self.workload.duration_s - self._own_rps) / level

    def sample(self, level: float, requests: int, *, whole: bool = False) -> Sample:
        """All of the workload if it has about that many requests at most, or if `whole`.

        Whatever is random is drawn up to that many.
        """
        size = len(self.workload.rows) * (1 if self._plain or self.axis.name in _AXES else level / self._own_rps)
        rate_rps = level if self.axis.name not in _AXES else self._own_rps
        wanted = min(requests, max(_LEAST_REQUESTS, _LEAST_S * rate_rps, 20 * level * self.closed))
        laps = 2 ** math.ceil(math.log2(max(wanted / size, 1)))
        if self.random:
            laps = max(laps, min(int(requests / size), 4 if self.recorded else requests))
        plan, weights = self._sample(0 if self._plain or self.closed else level, laps, math.inf if whole else requests)
        if self.closed:
            return Sample(replace(plan, concurrency=round(level)), weights)
        if not self._plain:
            return Sample(plan, weights)
        # With blocks left out, the rows' own rate is not the workload's.
        return Sample(at_rate(plan, level if weights is None else level * _rate(plan) / self._own_rps), weights)

    def lap(self, level: float) -> Plan:
        """The workload once, as `run` would play it."""
        return at_rate(self.workload, level) if self._plain else self._compose(self._at(level))

    def _at(self, level: float) -> Scenario:
        if not level:
            return self._scenario
        return grown(self._scenario, self.axis.name, level if self.axis.name in _AXES else level / self._own_rps)

    def _build(self, level: float, laps: int, requests: float) -> Sample:
        scenario = self._at(level)
        if laps == 1:
            plan = self._compose(scenario) if level else self.workload
        elif _is_steady(scenario) and scenario.duration:
            longer = f"{laps * parse_duration(scenario.duration):f}s"
            plan = self._compose(structs.replace(scenario, duration=longer))
        else:
            first = self._compose(scenario) if level else self.workload
            drawn = lru_cache(lambda lap: self._compose(scenario, lap=lap) if lap and self.random else first)
            plan = joined_laps(lambda lap: drawn((lap - 1) % _MOST_LAPS), laps)
        return _blocks(plan, int(requests)) if laps == 1 and len(plan.rows) > 1.2 * requests else Sample(plan)


def _rate(plan: Plan) -> float:
    return len(plan.rows) / plan.duration_s


def _is_steady(scenario: Scenario) -> bool:
    """Whether a longer duration gives more of the same."""
    shaped = any(each.recorded or each.curve or each.window or each.offset for each in scenario.clients)
    return not (shaped or scenario.window or scenario.peak)


def _blocks(plan: Plan, requests: int) -> Sample:
    """About that many rows, in blocks with a lead-in. The heavier a block is, the likelier it is to be kept."""
    due_s, size = plan.column("due_s"), len(plan.rows)
    length = max(requests // _BLOCKS, 200)
    starts = np.arange(0, size, length)
    spans_s = np.diff(due_s[starts], append=due_s[-1]).clip(min=1e-9)
    rates = [np.add.reduceat(plan.column(name), starts) / spans_s for name in ("input_tokens", "output_tokens")]
    # By rank, so that one extreme block cannot starve the others.
    ranks = np.min([np.argsort(np.argsort(-each)) for each in rates], axis=0)
    shares = 1 / (ranks + 2.0)
    chances = (0.8 * requests / length * (0.7 * shares / shares.sum() + 0.3 / len(starts))).clip(max=1)
    chosen = np.diff(np.floor(np.cumsum(chances) + 0.5), prepend=0) > 0
    weights = np.repeat(chosen / chances, length)[:size]
    kept = (weights > 0) | (np.roll(weights, -length // 3) > 0)
    if "task" in plan.rows:
        whole = np.where(plan.column("task") < 0, np.arange(size), graph.openers(plan.rows))
        weights, kept = weights[whole], kept[whole]
    gaps_s = np.diff(due_s, prepend=0)[kept]
    rows = plan.rows[kept].reset_index(drop=True).assign(due_s=np.cumsum(gaps_s))
    return Sample(replace(plan, rows=rows, duration_s=float(gaps_s.sum()), peak_s=None), weights[kept])


def _refuse_strays(plan: Plan) -> None:
    """A row with a wrong date would make the mean rate, and so the capacity, almost nothing."""
    due_s = plan.column("due_s")
    if plan.speedup is None or len(due_s) < 50:
        return
    gaps_s = np.diff(due_s)
    place = int(gaps_s.argmax()) + 1
    strays = min(place, len(due_s) - place)
    if gaps_s.max() > 0.9 * np.ptp(due_s) and strays <= len(due_s) / 50:
        side, way = ("first", "before") if strays == place else ("last", "after")
        which = (
            f"request, number {place + (side == 'last'):,} by time, comes" if strays == 1 else f"{strays} requests come"
        )
        raise InputError(
            f"The trace's {side} {which} {format_duration(gaps_s.max() * plan.speedup)} {way} all the others, so its "
            "mean rate says nothing. Correct or remove that time, or shorten the silence with --max-gap 1m."
        )
