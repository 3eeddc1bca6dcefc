"""Which moments to ask Prometheus about."""

import math
import re
from dataclasses import dataclass
from datetime import UTC, datetime

from replayer.core.errors import InputError
from replayer.core.units import parse_duration

MOST_POINTS = 1_000_000

_DEFAULT_S = 7 * 86400
_USUAL_STEPS_S = (5, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 21600, 86400)
_USUAL_POINTS = 20_200  # two weeks of minutes
_YEAR_2200_S = 7_258_118_400


@dataclass(frozen=True)
class QueryRange:
    start_s: float
    end_s: float
    step_s: int | None = None

    def __str__(self) -> str:
        return f"between {format_moment(self.start_s)} and {format_moment(self.end_s)}"


def format_moment(unix_s: float) -> str:
    return f"{datetime.fromtimestamp(unix_s, UTC):%Y-%m-%d %H:%M} UTC"


def parse_period(start: str | None, end: str | None, step: str | None, now_s: float) -> QueryRange:
    end_s = now_s if end is None else _moment(end, "--end", now_s)
    start_s = max(end_s - _DEFAULT_S, 0) if start is None else _moment(start, "--start", now_s)
    if start_s >= end_s:
        raise InputError(f"--start ({format_moment(start_s)}) must come before --end ({format_moment(end_s)}).")
    if step is None:
        return QueryRange(start_s, end_s)
    step_s = parse_duration(step, "--step")
    if not 1 <= step_s <= end_s - start_s or step_s % 1:
        raise InputError(f"--step must be whole seconds, from 1s to the time from --start to --end, not {step!r}.")
    return QueryRange(start_s, end_s, int(step_s))


def _moment(given: object, flag: str, now_s: float) -> float:
    text = str(given).strip()
    try:
        if re.fullmatch(r"\d{9,}(\.\d*)?", text):
            unix_s = float(text)
        elif re.match(r"\d{4}-", text):
            moment = datetime.fromisoformat(text)
            unix_s = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        else:
            unix_s = now_s - parse_duration(re.sub(r"^(now)?-?|\s*ago$", "", text) or "0")
    except (ValueError, OverflowError, InputError):
        unix_s = math.nan
    if not text or not 0 <= unix_s < _YEAR_2200_S:
        raise InputError(
            f"{flag}: {text!r} is not a time. Write 2026-03-01, 2026-03-01T09:00+01:00, Unix seconds, or 30d (ago)."
        )
    return unix_s


def usual_step_s(period: QueryRange, least_s: float) -> int:
    """A minute, unless the period is very long or short, or the scrapes are too far apart."""
    length_s = period.end_s - period.start_s
    least_s = max(least_s, length_s / _USUAL_POINTS, 60 if length_s >= 1800 else 0)
    return next((step_s for step_s in _USUAL_STEPS_S if step_s >= least_s), math.ceil(least_s))


def moments(period: QueryRange, step_s: int) -> range:
    """The ends of the whole steps in the period. They are multiples of the step, so that repeated calls agree."""
    ends = range((math.ceil(period.start_s / step_s) + 1) * step_s, math.floor(period.end_s) + 1, step_s)
    if len(ends) > MOST_POINTS:
        raise InputError(
            f"The period has {len(ends):,} points, and the limit is {MOST_POINTS:,}. Give a longer --step."
        )
    if not ends:
        raise InputError(f"No whole step of {step_s} s fits {period}. Give a shorter --step or an earlier --start.")
    return ends
