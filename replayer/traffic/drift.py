"""What `drift` gives, and its answer in a sentence."""

from typing import Literal

from msgspec import Struct, field

from replayer.core.records import FORMAT, Origin
from replayer.core.units import format_duration, format_number
from replayer.traffic.changes import Change
from replayer.traffic.since import Since
from replayer.traffic.watch import Alarm, Watch


class Watched(Struct, frozen=True, kw_only=True):
    began: bool
    new_points: int
    alarms: list[Alarm]
    level: float
    statistic: float
    threshold: float


class DriftResult(Struct, frozen=True, kw_only=True):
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
    watch: Watched | None = None
    notes: list[str]
    manifest: Origin = field(default_factory=Origin)


def when(change: Change) -> str:
    return change.at or f"point {change.index}"


def sureness(confidence: float) -> str:
    return "over 99.9%" if confidence > 0.999 else f"{100 * confidence:.1f}%"


def changes_answer(name: str, changes: list[Change], confidence: float) -> str:
    if not changes:
        return f"No shift in {name} reaches {100 * confidence:g}% confidence: what varies may be noise."
    last = changes[-1]
    count = "once" if len(changes) == 1 else f"{len(changes)} times, last"
    share = f"{last.after / last.before - 1:+.1%}, " if last.before > 0 else ""
    first = changes[0].before
    overall = f" It is now {last.after / first - 1:+.1%} on its first level." if len(changes) > 1 and first > 0 else ""
    return (
        f"The level of {name} shifted {count} at {when(last)}, from {format_number(last.before)} to "
        f"{format_number(last.after)} ({share}{sureness(last.confidence)} confidence).{overall}"
    )


def short_history(watch: Watch, points: int) -> str:
    unseen = watch.step_s and watch.step_s < 7 * 86_400 and points * watch.step_s < 21 * 86_400
    return " It has seen under three weeks, so a night or a weekend may raise one sooner." * bool(unseen)


def caveat(points: int, step_s: float | None) -> str:
    """For changes in a series too short to show the wander and the cycles that traffic has."""
    span_s = points * (step_s or 0)
    if points < 16:
        return " With so few points, that holds only if they are independent."
    if 3 * 3600 <= span_s < 1.9 * 86_400:
        return " With under two days of data, that may be only the daily cycle."
    return " With under three weeks of data, that may be only the weekly cycle." * (86_400 < span_s < 21 * 86_400)


def watch_answer(name: str, watched: Watched, step_s: float | None, points_between: float) -> str:
    if watched.began:
        apart = format_duration(points_between * step_s) if step_s else f"{points_between:,.0f} points"
        return (
            f"Watching {name} from a level of {format_number(watched.level)}, with a false alarm about every {apart}."
        )
    if not watched.alarms:
        return f"No shift in {name} over {watched.new_points:,} new points."
    first = watched.alarms[0]
    return (
        f"Alarm: {name} has moved {first.direction} from {format_number(watched.level)}, as of "
        f"{first.at or f'point {first.index}'}. To accept the new level, remove the watch's file."
    )


def since_answer(since: Since, *, simulated: bool) -> str:
    told = (
        f"Since {since.date}, traffic is {since.growth:+.0%}"
        if since.growth is not None
        else f"Traffic began by {since.date}"
    )
    told += "" if since.change else " (no sure shift)"
    if since.after.tenant_request_share is not None:
        told += f" and {since.tenant} sends {since.after.tenant_request_share:.0%} of it"
    told += f"; the projected peak is {format_number(since.projected_peak_rps)} requests/s"
    if not since.decision:
        return f"{told}. For a decision, add --capacity."
    fleet = f"{since.replicas} {'simulated ' * simulated}replica{'s' * (since.replicas != 1)}"
    verdict = f"Resize to {since.replicas_needed} replicas" if since.decision == "resize" else "Hold"
    return f"{verdict}. {told}, against {format_number(since.fleet_watermark_rps)} for {fleet} at the watermark."
