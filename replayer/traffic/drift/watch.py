"""WatchState a series as it grows: a CUSUM of its surprises, tuned to a wanted time between false alarms."""

import hashlib
from typing import Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from replayer.core.errors import InputError
from replayer.core.history import Series
from replayer.core.tables import Floats
from replayer.traffic.drift.changes import find_changes, places_of
from replayer.traffic.drift.cycles import Cycle

Kind = Literal["online", "window"]
_FEWEST = 30
_CLIP = 4  # deviations: one spike is no shift
_RUNS, _LONGEST_RUN = 600, 2000


class WatchState(Struct, frozen=True, kw_only=True):
    """What is kept between calls."""

    format: int = 1
    name: str
    kind: Kind
    step_s: float | None
    level: float
    cycle: list[float]
    multiplies: bool
    phi: float
    sigma: float  # of what the last point does not explain
    slack: float  # half the shift to look for, in those deviations
    window: int
    threshold: float
    points_between_false_alarms: float
    last_place: int
    last_values: str  # a digest, to tell a file that grew from one that was replaced
    long_prompt: int | None = None  # what counted as a long prompt when it began
    deviation: float = 0  # of the last point from the level
    sums: tuple[float, float] = (0, 0)  # upwards and downwards
    recent: list[float] = []


class Alarm(Struct, frozen=True, kw_only=True):
    index: int
    at: str | None
    direction: Literal["up", "down"]


def _advance(sums: Floats, surprise: Floats, recent_mean: Floats, kind: Kind, slack: float) -> Floats:
    """Log-likelihood ratios, a row for each direction. A window-limited one takes the shift from the last points."""
    signs = np.array([[1.0], [-1.0]])
    shift = signs * (2 * slack if kind == "online" else np.maximum(signs * recent_mean, slack))
    return np.asarray(np.maximum(0, sums + shift * surprise - shift**2 / 2))


def _threshold(surprises: Floats, kind: Kind, slack: float, window: int, points_between: float) -> float:
    """From runs on the baseline's own noise, each with the errors that a short baseline leaves in level and scale."""
    random, length = np.random.default_rng(0), int(min(points_between, _LONGEST_RUN))
    offsets, scales = random.standard_normal((2, _RUNS)) / np.sqrt(len(surprises))
    draws = (random.choice(surprises, (window + length, _RUNS)) * np.exp(scales / 2**0.5) + offsets).clip(-_CLIP, _CLIP)
    sums, highest, totals = np.zeros((2, _RUNS)), np.zeros(_RUNS), np.cumsum(draws, axis=0)
    for i in range(window + 1, window + length):
        sums = _advance(sums, draws[i], (totals[i - 1] - totals[i - 1 - window]) / window, kind, slack)
        highest = np.maximum(highest, sums.max(axis=0))
    chance = 1 - np.exp(-length / points_between)
    # Beyond what the runs can show, the tail is taken to be exponential.
    known = float(np.quantile(highest, 1 - max(chance, 0.1)))
    tail = float(np.mean(np.sort(highest)[-_RUNS // 10 :]) - np.quantile(highest, 0.9))
    return known + tail * max(0.0, float(np.log(0.1 / chance)))


def _digest(values: Floats) -> str:
    return hashlib.sha256(values[-20:].tobytes()).hexdigest()[:16]


def begin(series: Series, kind: Kind, points_between: float, shift: float) -> WatchState:
    """Learn the usual level from what follows the series' last sure change. `shift` is a share of that level."""
    found = find_changes(series, 0.99)
    steady = found.rows >= (found.changes[-1].index if found.changes else 0)
    deviations = (found.adjusted - found.level)[steady]
    if len(deviations) < _FEWEST or not deviations.any():
        raise InputError(
            f"--watch needs {_FEWEST} or more points that vary about one level, and {series.name} has "
            f"{len(deviations):,} since its last shift. Start it with a longer history."
        )
    phi = float(np.clip(deviations[1:] @ deviations[:-1] / (deviations @ deviations), 0, 0.98))
    phi = min(phi + (1 + 3 * phi) / len(deviations), 0.98)
    cycles = len(found.rows) / len(found.cycle.shape) if found.cycle else np.inf
    # A cycle fits the points that it was learnt from better than it will fit new ones.
    surprises = deviations[1:] - phi * deviations[:-1]
    sigma, level = float(surprises.std() * np.sqrt(1 + 2 / (cycles - 1))), float(found.level[-1])
    slack = float(np.clip(shift * abs(level) * (1 - phi) / sigma / 2, 0.1, 1))
    window = int(np.clip(2 / slack**2, 8, 100))
    return WatchState(
        name=series.name,
        kind=kind,
        step_s=found.step_s,
        level=level,
        cycle=found.cycle.shape.tolist() if found.cycle else [0.0],
        multiplies=bool(found.cycle and found.cycle.multiplies),
        phi=phi,
        sigma=sigma,
        slack=slack,
        window=window,
        threshold=_threshold((surprises - surprises.mean()) / surprises.std(), kind, slack, window, points_between),
        points_between_false_alarms=points_between,
        last_place=int(places_of(series, found.step_s)[-1]),
        last_values=_digest(series.values),
        deviation=float(deviations[-1]),
    )


def update(watch: WatchState, series: Series) -> tuple[WatchState, int, list[Alarm]]:
    """Takes in the points that it has not seen, and counts them. The sums start again after an alarm."""
    if series.name != watch.name or (series.unix_s is None) != (watch.step_s is None):
        raise InputError(f"That --watch file follows another series, {watch.name}. Name a new file for this one.")
    places = places_of(series, watch.step_s)
    if series.unix_s is not None and watch.step_s and watch.step_s > 27 * 86_400:
        raise InputError("--watch needs points that are less than a month apart.")
    if series.unix_s is None and _digest(series.values[: watch.last_place + 1]) != watch.last_values:
        raise InputError(
            f"{series.name} has no dates, so --watch needs the same file each time, with new rows at its end."
        )
    new = np.flatnonzero((places > watch.last_place) & np.isfinite(series.values))
    deviations = Cycle(np.array(watch.cycle), watch.multiplies).removed(series.values[new], places[new]) - watch.level
    sums, recent, last, alarms = np.array(watch.sums)[:, None], list(watch.recent), watch.deviation, []
    steps = np.diff(places[new], prepend=watch.last_place).tolist()
    for index, deviation, gone in zip(new.tolist(), deviations.tolist(), steps, strict=True):
        carried = watch.phi ** max(gone, 1)
        spread = watch.sigma * np.sqrt((1 - carried**2) / (1 - watch.phi**2))
        surprise, last = float(np.clip((deviation - carried * last) / spread, -_CLIP, _CLIP)), deviation
        sums = _advance(sums, np.array([surprise]), np.array([sum(recent) / watch.window]), watch.kind, watch.slack)
        recent = [*recent, surprise][-watch.window :]
        if sums.max() > watch.threshold:
            at = series.labels[index] if series.labels else None
            alarms.append(Alarm(index=index, at=at, direction="down" if sums.argmax() else "up"))
            sums, recent = np.zeros((2, 1)), []
    if len(new):
        seen = {"last_place": int(places[new[-1]]), "last_values": _digest(series.values[: new[-1] + 1])}
        watch = replace(watch, **seen, deviation=last, sums=(float(sums[0, 0]), float(sums[1, 0])), recent=recent)
    return watch, len(new), alarms
