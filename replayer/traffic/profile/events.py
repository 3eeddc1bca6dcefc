"""Past events, such as a launch: how fast the rate rose, how far, and where."""

import math
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

import numpy as np

from replayer.core.errors import InputError, suggest
from replayer.core.tables import Floats
from replayer.core.units import parse_duration
from replayer.traffic.profile.clock import Clock
from replayer.traffic.profile.flow import Flow, fitted
from replayer.traffic.profile.levels import ROUND_STEPS_S
from replayer.traffic.profile.result import Event, LeftOut, RegionalRise
from replayer.traffic.profile.seasons import causes

_KEYS = ("name", "start", "end", "duration")
_DEFAULT_LENGTH = "1h"
_WINDOW_REQUESTS = 400  # a count's noise is then 5%


class StatedEvent(NamedTuple):
    name: str
    start_s: float
    end_s: float


def place_event(row: Mapping[str, str], number: int, flow: Flow, clock: Clock) -> StatedEvent:
    """One row of an events file, in the trace's time."""
    name = row.get("name") or f"event {number}"
    what = f"--events, {name!r}"
    if "start" not in row or ("end" in row and "duration" in row):
        unknown = [f"Unknown key {key!r}. {suggest(key, _KEYS)}" for key in row if key not in _KEYS]
        raise InputError(f"{what}: give a start, and an end or a duration. {' '.join(unknown[:1])}".strip())
    start_s = _moment(row["start"], clock, what)
    if "end" in row:
        end_s = _moment(row["end"], clock, what)
    else:
        end_s = start_s + parse_duration(row.get("duration", _DEFAULT_LENGTH), what)
    if end_s < start_s + 1:
        raise InputError(f"{what}: it must end at least a second after it starts.")
    if end_s <= flow.from_s or start_s > flow.to_s - 1:
        extent = f"from {clock.text(flow.from_s)} to {clock.text(flow.to_s)}"
        advice = f" Times with no zone are read in {clock.zone}; --time-zone changes that." if clock.dated else ""
        raise InputError(f"{what}: it is outside the traffic, which runs {extent}.{advice}")
    return StatedEvent(name, max(start_s, flow.from_s), min(end_s, flow.to_s))


def _moment(text: str, clock: Clock, what: str) -> float:
    try:
        return parse_duration(text)
    except InputError:
        pass
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise InputError(f"{what}: {text!r} is not a time. Write 2025-03-01 14:00, or an offset such as 90m.") from None
    if clock.start_unix_s is None:
        raise InputError(f"{what}: the trace has no dates. Give an offset from its first request, such as 90m.")
    return moment.replace(tzinfo=moment.tzinfo or clock.zone).timestamp() - clock.start_unix_s


class _Rise(NamedTuple):
    before_rps: float
    times_s: Floats
    rates: Floats

    @property
    def peak_rps(self) -> float:
        return float(self.rates[1:].max())

    def reaches(self, share: float, by_s: float = np.inf) -> float:
        """When it first passes this share of its rise; or, with `by_s`, when it last did before then."""
        level = self.before_rps + share * (self.peak_rps - self.before_rps)
        ups = np.flatnonzero((self.rates[:-1] < level) & (self.rates[1:] >= level) & (self.times_s[:-1] < by_s))
        up = ups[0 if by_s == np.inf else -1]
        return float(np.interp(level, self.rates[up : up + 2], self.times_s[up : up + 2]))

    def is_clear(self, step_s: float) -> bool:
        """Whether it is more than the highest of some Poisson counts."""
        return (self.peak_rps - self.before_rps) * step_s > 4 * math.sqrt(self.before_rps * step_s + 1)


def _rise(flow: Flow, edges_s: Floats, since_s: float) -> _Rise | None:
    step_s, rates = edges_s[1] - edges_s[0], flow.rates(edges_s)
    before = flow.rates(np.arange(edges_s[0], since_s - 1e-6, -step_s)[::-1]) if since_s < edges_s[0] else np.empty(0)
    known = np.isfinite(rates)
    if not known.any() or not np.isfinite(before).any():
        return None
    before_rps = float(np.nanmean(before))
    times_s = np.append(edges_s[0] - step_s / 2, (edges_s[:-1] + step_s / 2)[known])
    return _Rise(before_rps, times_s, np.append(before_rps, rates[known]))


def measure_event(
    stated: StatedEvent, flow: Flow, regions: Mapping[str, Flow], label: str | None, left_out: LeftOut
) -> Event:
    name, start_s, end_s = stated
    length_s = end_s - start_s
    mean_rps = float(np.nan_to_num(flow.rates(np.array([start_s, end_s]))[0]))
    wanted_s = min(max(length_s / 120, _WINDOW_REQUESTS / mean_rps if mean_rps else 0), length_s / 10)
    step_s = fitted(flow, next((step_s for step_s in ROUND_STEPS_S if step_s >= wanted_s), wanted_s))
    first_s = flow.from_s + fitted(flow, start_s - flow.from_s)
    edges_s = first_s + step_s * np.arange(max(1, int((end_s - first_s) / step_s + 1e-9)) + 1)
    since_s = max(flow.from_s, first_s - max(min(length_s, 3600), step_s))
    rise = _rise(flow, edges_s, since_s)
    if rise is None:
        left_out[f"Event {name}"] = "needs recorded traffic both before it and during it"
        return Event(name, start_s, end_s, step_s, None, None, None, None, None, [], [])
    ramp_s = speed = None
    contributors, reach = [], []
    if rise.is_clear(step_s):
        top_s = rise.reaches(0.9)
        ramp_s = top_s - rise.reaches(0.1, top_s)
        speed = 0.8 * (rise.peak_rps - rise.before_rps) / ramp_s * 60
        if label:
            contributors = causes(
                flow.names(label), flow.split(label, first_s, end_s) - flow.split(label, since_s, first_s)
            )
        reach = _reach({region: _rise(part, edges_s, since_s) for region, part in regions.items()}, step_s)
        if not regions:
            left_out["Regional spread of events"] = "the traffic has no region"
    else:
        left_out[f"Ramp of {name}"] = "the rate did not rise by more than random variation"
    multiplier = rise.peak_rps / rise.before_rps if rise.before_rps else None
    if multiplier is None:
        left_out[f"Multiplier of {name}"] = "no request came just before it"
    return Event(
        name, start_s, end_s, step_s, rise.before_rps, rise.peak_rps, multiplier, ramp_s, speed, reach, contributors
    )


def _reach(found: Mapping[str, _Rise | None], step_s: float) -> list[RegionalRise]:
    rises = {name: rise for name, rise in found.items() if rise}
    extra = {name: max(0.0, float(rise.rates[1:].mean()) - rise.before_rps) for name, rise in rises.items()}
    halfway_s = {name: rise.reaches(0.5) for name, rise in rises.items() if rise.is_clear(step_s)}
    reach = [
        RegionalRise(
            name,
            extra[name] / (sum(extra.values()) or 1),
            rise.peak_rps / rise.before_rps if rise.before_rps else None,
            halfway_s[name] - min(halfway_s.values()) if name in halfway_s else None,
        )
        for name, rise in rises.items()
    ]
    return sorted(reach, key=lambda each: -each.share)
