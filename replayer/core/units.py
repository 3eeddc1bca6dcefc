"""Durations and numbers, as people write and read them."""

import math
import re
from contextlib import suppress

from replayer.core.errors import InputError
from replayer.core.text import printable

HOUR_S, DAY_S, WEEK_S = 3600, 86_400, 604_800
DEFAULT_CURRENCY = "USD"
_LONGEST_S = 100 * 366 * DAY_S
_SECONDS = {
    "us": 1e-6,
    "µs": 1e-6,
    "ms": 1e-3,
    "min": 60.0,
    "days": 86400.0,
    "s": 1.0,
    "m": 60.0,
    "h": 3600.0,
    "d": 86400.0,
}
_PART = rf"(\d+\.?\d*|\.\d+)\s*({'|'.join(_SECONDS)})\s*"
DURATION = re.compile(f"(?:{_PART})+")


def parse_duration(text: str, what: str = "duration") -> float:
    """Seconds in `800ms`, `1.5s` or `1h30m`. Only zero may go without a unit: 800 could mean either."""
    cleaned = re.sub(r"(?<=\d),(?=\d\d?(?!\d))", ".", str(text).strip().lower())
    if cleaned == "0":
        return 0.0
    if DURATION.fullmatch(cleaned):
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_PART, cleaned))
        if seconds > _LONGEST_S:
            raise InputError(f"{what}: {printable(text, 30)} is over 100 years. Check its digits and its unit.")
        return round(seconds, 9)
    raise InputError(f"{what}: {text!r} is not a duration. Write a number and a unit, such as 800ms, 30s, 10m or 2h.")


def positive_duration(text: str, what: str) -> float:
    if not (seconds := parse_duration(text, what)):
        raise InputError(f"{what} must be above zero.")
    return seconds


def parse_share(value: str | float, flag: str) -> float:
    """From `20%` or `0.2`. A bare 20 could mean either a fifth or twenty times."""
    text = str(value).strip().replace(",", ".")
    percent = text.endswith("%")
    with suppress(ValueError):
        if 0 <= (share := float(text.removesuffix("%")) / (100 if percent else 1)) < (100 if percent else 1):
            return share
    raise InputError(f"{flag} takes a share, such as 20% or 0.2, not {text!r}.")


def parse_currency(text: str, flag: str) -> str:
    if not re.fullmatch("[A-Z]{3}", code := str(text).strip().upper()):
        raise InputError(f"{flag} takes a three-letter code, such as USD or EUR, not {text!r}.")
    return code


def four_digits(value: float) -> float:
    return float(f"{value:.4g}")


def format_number(value: float | None) -> str:
    """Three significant digits, never an exponent; a dash for what was not measured."""
    if value is None or math.isnan(value):
        return "-"
    if value == 0 or math.isinf(value):
        return f"{value:g}"
    text = f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def format_duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{format_number(seconds * 1000)} ms"
    if seconds < 120:
        return f"{format_number(seconds)} s"
    if seconds < 7200:
        return f"{format_number(seconds / 60)} min"
    return f"{format_number(seconds / 3600)} h" if seconds < 3 * 86400 else f"{format_number(seconds / 86400)} days"
