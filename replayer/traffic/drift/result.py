"""What `drift` gives, and its answer in a sentence."""

from typing import ClassVar, Literal, Self

from msgspec import Struct, field

from replayer.core.history import Series
from replayer.core.records import FORMAT, Origin, Result
from replayer.core.units import DAY_S, HOUR_S, WEEK_S, format_duration, format_number
from replayer.traffic.drift.changes import Change, Segmentation
from replayer.traffic.drift.since import Since
from replayer.traffic.drift.watch import Alarm, WatchState


class WatchStatus(Struct, frozen=True, kw_only=True):
    began: bool
    new_points: int
    alarms: list[Alarm]
    level: float
    statistic: float
    threshold: float


class DriftResult(Result, frozen=True, kw_only=True):
    described_by: ClassVar[str] = "traffic.drift.page:describe_drift"

    format: int = FORMAT
    kind: Literal["drift"] = "drift"
    simulated: bool = False  # whether a capacity that it used was
    answer: str
    source: str
    value: str
    points: int
    step_s: float | None
    method: Literal["taylor", "dependent", "online", "window"]
    period: int | None  # of the cycle that was taken out, in points
    confidence: float
    changes: list[Change]
    since: Since | None = None
    watch: WatchStatus | None = None
    notes: list[str]
    manifest: Origin = field(default_factory=Origin)

    @property
    def plotted(self) -> tuple[Series, Segmentation | None] | None:
        """What the chart is drawn from. It can be millions of points, so it is no part of result.json."""
        return vars(self).get("plotted")

    def with_points(self, series: Series, found: Segmentation | None) -> Self:
        vars(self)["plotted"] = series, found
        return self


def moment_text(event: Change | Alarm) -> str:
    return event.at or f"point {event.index}"


def confidence_text(confidence: float) -> str:
    return "over 99.9%" if confidence > 0.999 else f"{100 * confidence:.1f}%"


def changes_answer(name: str, found: Segmentation, confidence: float) -> str:
    if not (changes := found.changes):
        return f"No shift in {name} reaches {100 * confidence:g}% confidence: the variation may be only noise."
    first, last = changes[0], changes[-1]
    count = "once" if len(changes) == 1 else f"{len(changes)} times, most recently"
    share = f"{last.after / last.before - 1:+.1%}, " if last.before > 0 else ""
    answer = (
        f"The level of {name} shifted {count} at {moment_text(last)}, from {format_number(last.before)} to "
        f"{format_number(last.after)} ({share}{confidence_text(last.confidence)} confidence)."
    )
    if len(changes) > 1 and first.before > 0:
        answer += f" The change from its first level is {last.after / first.before - 1:+.1%}."
    return answer + _caveat(found)


def _caveat(found: Segmentation) -> str:
    """For shifts in a series too short to show the slow variation and the cycles that traffic has."""
    span_s = len(found.rows) * (found.step_s or 0)
    if not found.changes:
        return ""
    if len(found.rows) < 16:
        return " With so few points, that confidence holds only if the points are independent."
    if 3 * HOUR_S <= span_s < 1.9 * DAY_S:
        return " With under two days of data, the shift may be only the daily cycle."
    if DAY_S < span_s < 3 * WEEK_S:
        return " With under three weeks of data, the shift may be only the weekly cycle."
    return ""


def watch_answer(state: WatchState, status: WatchStatus, points: int) -> str:
    name, level, step_s = state.name, format_number(status.level), state.step_s
    if status.began:
        between = state.points_between_false_alarms
        apart = format_duration(between * step_s) if step_s else f"{between:,.0f} points"
        answer = f"Watching {name} from a level of {level}. Expect a false alarm about every {apart}."
        if step_s and step_s < WEEK_S and points * step_s < 3 * WEEK_S:
            answer += " With under three weeks of history, a night or a weekend may raise one sooner."
        return answer
    if not status.alarms:
        return f"No shift in {name} over {status.new_points:,} new points."
    first = status.alarms[0]
    return (
        f"Alarm: {name} has moved {first.direction} from {level}, as of {moment_text(first)}. "
        "To accept the new level, delete the --watch file."
    )


def since_answer(since: Since, found: Segmentation, *, simulated: bool) -> str:
    if since.growth is None:
        trend = f"There is no traffic on one side of {since.date} to compare with"
    else:
        trend = f"Since {since.date}, traffic has changed by {since.growth:+.0%}"
    if not since.change:
        trend += " (no significant shift)"
    if since.after.tenant_request_share is not None:
        trend += f", and {since.tenant} sends {since.after.tenant_request_share:.0%} of the requests"
    trend += f". The projected peak is {format_number(since.projected_peak_rps)} requests/s"
    if not since.decision:
        return f"{trend}.{_caveat(found)} To learn whether to resize, add --capacity."
    replica = "simulated replica" if simulated else "replica"
    fleet = f"1 {replica}" if since.replicas == 1 else f"{since.replicas} {replica}s"
    verdict = f"Resize to {since.replicas_needed} replicas" if since.decision == "resize" else "Hold the fleet's size"
    safe = format_number(since.fleet_watermark_rps)
    return f"{verdict}. {trend}, and {fleet} can safely take {safe}.{_caveat(found)}"
