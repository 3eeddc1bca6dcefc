"""All that a search concluded. It is saved beside the steps, since it cannot be had again without the workload."""

import math
from collections.abc import Sequence
from statistics import median

import numpy as np
from msgspec import field
from msgspec.structs import replace

from replayer.analysis.curve import value_at
from replayer.analysis.flow import peak_rps
from replayer.analysis.results import Cause, CurvePoint, Diagnosis, Evidence, Finding, IdleMiss, Point, Range, Tier
from replayer.capacity import causes, curve
from replayer.capacity.comparison import Comparison
from replayer.capacity.limit import Limit
from replayer.capacity.loads import Loads, Sample
from replayer.capacity.measurer import Spoiler
from replayer.capacity.periods import nearness
from replayer.capacity.prediction import Prediction
from replayer.capacity.search import CapacitySearch
from replayer.capacity.twin import EngineTwin
from replayer.capacity.twins import has_queue
from replayer.core.kinds import AUDIO
from replayer.core.records import SEARCH_FORMAT, Record
from replayer.core.slo import Slo
from replayer.core.tables import Plan
from replayer.results.manifest import ServerFacts

POOR_FIT = 0.25


class Conclusion(Record, frozen=True, kw_only=True):
    """Levels are on the search's axis."""

    format: int = SEARCH_FORMAT
    finding: Finding = "unfinished"
    level: float | None = None
    centre: float | None = None
    interval: Range | None = None
    hardware_factors: Range | None = None  # from the level to the ends of what a real GPU may take, for a preset
    given_level: float | None = None
    binding_slo: str | None = None
    sustained_rps: float | None = None
    saturation_rps: float | None = None
    knee: tuple[float, str] | None = None
    curve: list[CurvePoint] = field(default_factory=list)
    points: list[Point] | None = None  # None where the steps played the whole workload, and are the points
    tiers: list[Tier] = field(default_factory=list)
    diagnosis: Diagnosis | None = None
    causes: list[Cause] = field(default_factory=list)
    idle_miss: IdleMiss | None = None
    evidence: Evidence | None = None
    peak_ratios: list[tuple[float, float]] = field(default_factory=list)
    errors: Range = (0, 0)  # as in Limit: of the measurement, and of the sample
    server_time_s: float | None = None
    spoiled: dict[int, Spoiler] = field(default_factory=dict)  # by step, as is the next
    replayed_rows: dict[int, tuple[int, int]] = field(default_factory=dict)
    calls: float | None = None  # the workload's requests for each task
    holds: dict[str, float] = field(default_factory=dict)  # a mean request's items, and seconds of each kind of audio
    outage: bool = False  # whether a lasting one ended the search


def brief(limit: Limit, loads: Loads, slos: Sequence[Slo]) -> Conclusion:
    return Conclusion(
        finding=limit.finding,
        level=limit.level,
        centre=limit.centre,
        interval=limit.interval,
        given_level=loads.given,
        calls=_calls(loads),
        holds=_holds(loads),
        binding_slo=None if limit.binding is None else str(slos[limit.binding]),
        errors=(round(limit.error, 5), round(limit.sample_error, 5)),
    )


def _calls(loads: Loads) -> float | None:
    """A short workload that is drawn at random has too few tasks to tell."""
    if "task" not in loads.workload.rows:
        return None
    plan, weights = loads.sample(loads.snap(loads.given), 20_000)
    opens = (np.diff(plan.column("task"), prepend=-1) != 0) & (plan.column("task") >= 0)
    return round(1 / float(np.average(opens, weights=weights)), 4)


def _holds(loads: Loads) -> dict[str, float]:
    if "kind" not in loads.workload.rows:
        return {}
    plan, weights = loads.sample(loads.snap(loads.given), 20_000)
    amounts = {"items": plan.column("items")} | {
        kind: plan.column("audio_s") * (plan.column("kind") == kind) for kind in AUDIO
    }
    return {name: float(np.average(each, weights=weights)) for name, each in amounts.items() if each.any()}


def of_search(search: CapacitySearch, limit: Limit, *, explain: bool) -> Conclusion:
    if not search.prediction:
        return brief(limit, search.loads, search.slos)
    found = in_full(limit, search.prediction, search.slos, search.comparisons, explain=explain, misfit=search.misfit)
    return replace(found, evidence=_evidence(search, search.prediction, limit))


def in_full(
    limit: Limit,
    prediction: Prediction,
    slos: Sequence[Slo],
    comparisons: Sequence[Comparison] | None = None,
    *,
    explain: bool = True,
    misfit: float = 0,
) -> Conclusion:
    """With the curve, and with the causes if `explain`. There are no `comparisons` in virtual time."""
    loads, found = prediction.loads, brief(limit, prediction.loads, slos)
    own = prediction.known_limit() if limit.finding == "found" else 0
    tried = [each.recording.level for each in comparisons or ()]
    ends = {"nothing_failed": loads.highest, "everything_failed": loads.given}
    around = own if 0 < own < math.inf else limit.centre or max(tried, default=ends.get(limit.finding, loads.given))
    factor = limit.centre / around if limit.centre and not loads.closed else 1.0
    saturation = None
    if limit.centre and loads.axis.name in ("time", "amplify", "concurrency"):
        saturation = curve.saturation_rps(prediction, around)
    raw, misses = zip(
        *curve.predicted_curve(prediction, around, saturation if loads.axis.is_rate else None), strict=True
    )
    points, is_rate = None, loads.axis.is_rate
    if comparisons is not None:
        edge = limit.centre or (0 if limit.finding == "everything_failed" else math.inf)
        points = curve.measured_points(raw, comparisons, edge, is_rate=is_rate)
    shifted = [curve.moved(point, factor, is_rate=is_rate) for point in raw]
    line = curve.through(shifted, points or (), math.hypot(limit.error, limit.sample_error), misfit)
    found = replace(
        found,
        curve=line,
        points=points,
        tiers=[] if found.holds else curve.tiers(line, misses, max(slo.allowed for slo in slos)),
    )
    slowdown = math.exp(_log_slowdown(comparisons or (), slos[limit.binding or 0]))
    if limit.finding == "everything_failed":
        miss = causes.idle_miss(prediction, slowdown)
        return replace(found, idle_miss=miss, diagnosis=miss and causes.idle_diagnosis(miss, is_text=not found.holds))
    if not limit.level:
        return found
    rate_rps = limit.level if is_rate else value_at(line, limit.level, lambda point: point.rate_rps) or 0
    saturation = saturation and max(saturation / slowdown, rate_rps)
    bend = curve.knee(line)
    if bend and saturation and is_rate:
        bend = min(bend[0], saturation), bend[1]
    found = replace(found, saturation_rps=saturation, knee=bend, peak_ratios=_peak_ratios(loads, limit.level))
    if explain and around == own:
        if is_rate:
            found = replace(found, sustained_rps=max(_sustained_rps(prediction, own) * limit.level / own, limit.level))
        # A twin that far off would name the limit of some other server.
        if misfit < POOR_FIT and 0.7 < factor < 1.4:
            tested = causes.causes(prediction, own)
            found = replace(found, causes=tested, diagnosis=causes.diagnosis(tested) if tested else None)
    return found


def on_real_gpu(found: Conclusion, prediction: Prediction, server: ServerFacts) -> Conclusion:
    """With the limits of a replica whose steps are slower, and quicker, by as much as the presets have been wrong."""
    if not (server.simulator_error and found.level):
        return found
    level, levels, error = found.level, np.log(sorted(prediction.known)), math.log(server.simulator_error.tpot)
    slower, same, quicker = (
        np.clip(
            min(prediction.crossing(i, each, level) for i in range(len(prediction.slos))), levels[0], levels[-1] + error
        )
        for each in (error, 0, -error)
    )
    return replace(found, hardware_factors=(round(math.exp(slower - same), 4), round(math.exp(quicker - same), 4)))


def _log_slowdown(comparisons: Sequence[Comparison], slo: Slo) -> float:
    return median([match.log_slowdown for each in comparisons if (match := each.match(slo))] or [0])


def slowdown(search: CapacitySearch, limit: Limit) -> float:
    """Of the real server against its twin, where the binding SLO is decided."""
    return math.exp(_log_slowdown(search.comparisons, search.slos[limit.binding or 0]))


def _sustained_rps(prediction: Prediction, limit: float) -> float:
    plan = prediction.sample(prediction.loads.snap(limit)).plan
    steady = Prediction(prediction.twin, prediction.loads, prediction.slos, lambda rps: Sample(curve.steady(plan, rps)))
    return min(steady.limit_near(prediction, limit, 0.05), prediction.loads.highest)


def _peak_ratios(loads: Loads, level: float) -> list[tuple[float, float]]:
    """For each length of window, the peak over the mean: at the capacity or as given, whichever is lower."""

    def ratio(plan: Plan, window_s: float) -> float:
        due_s = plan.column("due_s")
        return max(peak_rps(due_s, window_s) * plan.duration_s / len(due_s), 1.0)

    if loads.closed:
        return []
    plans = loads.workload, loads.lap(level)
    windows_s = [each for each in (10.0, 30.0, 60.0, 300.0, 900.0, 3600.0, 21_600.0) if each < plans[1].duration_s]
    return [(each, round(min(ratio(plan, each) for plan in plans), 4)) for each in windows_s]


def _evidence(search: CapacitySearch, prediction: Prediction, limit: Limit) -> Evidence:
    played = prediction.played(
        search.loads.snap(search.twin_limit if 0 < search.twin_limit < math.inf else search.loads.given)
    )
    slow = nearness(played, search.slos) * (1 if played.weights is None else played.weights[np.argsort(played.ids)])
    replayed = search.times_played(played.columns.size) > 0
    errors = {name: [each[name] for each in search.errors if each[name] is not None] for name in ("ttft", "e2e")}
    return Evidence(
        twin="queue" if has_queue(prediction.twin) else "engine",
        periods=len(search.replays),
        requests=sum(each.columns.size for each in search.replays),
        slow_share=round(float(slow[replayed].sum() / max(slow.sum(), 1e-300)), 4),
        **{f"{name}_error": round(median(each), 4) if each else None for name, each in errors.items()},  # type: ignore[type-var,arg-type]
        correction=round(limit.centre / search.twin_limit - 1, 4)
        if limit.centre and 0 < search.twin_limit < math.inf
        else None,
        router=twin.layout.router if isinstance(twin := prediction.twin, EngineTwin) else None,
        drift=round(math.expm1(limit.drift), 4) or None,
    )
