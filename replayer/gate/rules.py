"""Tolerances, and how a shift becomes a check's verdict."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from replayer.analysis.results import Range
from replayer.core.errors import InputError, suggest
from replayer.core.records import Record
from replayer.core.units import parse_share
from replayer.gate.shifts import Shift

CheckVerdict = Literal["pass", "fail", "inconclusive", "skipped"]

# Shares of the baseline's figure; for errors, slo and cache, points of a share.
TOLERANCES = {
    "capacity": 0.06,
    "knee": 0.2,
    "ttft": 0.15,
    "itl": 0.15,
    "tpot": 0.15,
    "e2e": 0.15,
    "queue": 0.15,
    "errors": 0.005,
    "slo": 0.0,
    "squeeze": 0.2,
    "tokens": 0.02,
    "cache": 0.05,
    "cold_start": 0.25,
    "overload": 0.25,
}
_LATENCIES = ("ttft", "itl", "tpot", "e2e", "queue")
_TO_PASS, _TO_FAIL = 0.95, 0.995


class GateCheck(Record, frozen=True, kw_only=True):
    name: str
    title: str
    verdict: CheckVerdict
    unit: str = ""
    baseline: float | None = None
    candidate: float | None = None
    ratio: float | None = None
    interval: Range | None = None  # 90%, of the ratio; for a share, of the difference
    tolerance: float | None = None
    offered_rps: Range | None = None  # for a latency or an SLO: the least and the most of the candidate's runs
    detail: str = ""
    more: float | None = None  # how many times the requests would probably decide it


@dataclass(frozen=True)
class Rules:
    tolerances: Mapping[str, float] = field(default_factory=lambda: TOLERANCES)
    required: frozenset[str] = frozenset()  # inconclusive, and not skipped, where neither side has them
    skipped: frozenset[str] = frozenset()
    noise: float = 0.01  # the least that a server's speed is taken to vary from run to run


def _names(given: Iterable[str], flag: str) -> list[str]:
    names: list[str] = []
    for name in (part.strip().lower().replace("-", "_") for text in given for part in text.split(",")):
        if name not in (*TOLERANCES, "latency"):
            raise InputError(f"{flag}: there is no check {name!r}. {suggest(name, (*TOLERANCES, 'latency'))}")
        names += _LATENCIES if name == "latency" else [name]
    return names


def parse_rules(
    tolerance: Mapping[str, str | float] | Iterable[str], require: Iterable[str], skip: Iterable[str], noise: float
) -> Rules:
    pairs = tolerance.items() if isinstance(tolerance, Mapping) else (text.partition("=")[::2] for text in tolerance)
    tolerances, required = dict(TOLERANCES), _names(require, "--require")
    for key, value in pairs:
        if value == "":
            raise InputError(f"--tolerance takes a check and a percentage, such as ttft=10%, not {key}.")
        names = _names([key], "--tolerance")
        tolerances |= dict.fromkeys(names, parse_share(value, f"--tolerance {key}"))
        required += names * (len(names) == 1)
    return Rules(tolerances, frozenset(required), frozenset(_names(skip, "--skip")), noise)


def missing(
    name: str, title: str, rules: Rules, has: tuple[bool, bool], why: str = "Neither side measured it."
) -> GateCheck:
    """A missing figure never passes."""
    if all(has):
        why = "The two sides played no like loads. Search both with the same flags."
    elif any(has):
        why = f"Only the {'baseline' if has[0] else 'candidate'} has it. Measure both alike, or add --skip {name}."
    return GateCheck(
        name=name, title=title, verdict="inconclusive" if any(has) or name in rules.required else "skipped", detail=why
    )


def decide(
    name: str, title: str, unit: str, shift: Shift, tolerance: float, *, lower_is_worse: bool = False, fewest: int = 100
) -> GateCheck:
    """It passes if it is surely within the tolerance, and fails if it seems beyond it and is surely worse."""
    is_share = unit == "share"
    limit = tolerance if is_share else -math.log(max(1 - tolerance, 1e-9)) if lower_is_worse else math.log1p(tolerance)
    worse, margin, more = -shift.change if lower_is_worse else shift.change, shift.margin(_TO_PASS), None
    verdict: CheckVerdict = "inconclusive"
    if worse > limit + 1e-9 and worse > shift.margin(_TO_FAIL):
        verdict = "fail"
    elif worse + margin <= limit + 1e-9 and shift.samples >= fewest:
        verdict = "pass"
    else:
        needed = (
            shift.margin(_TO_FAIL) / max(worse, 1e-9) if worse > limit else margin / max(limit - worse, limit / 4, 1e-9)
        )
        more = float(f"{min(max(1.3 * needed**2, 1.1 * fewest / max(shift.samples, 1), 1.5), 1000):.2g}")
    ends = (end if is_share else math.exp(min(end, 50)) for end in (shift.change - margin, shift.change + margin))
    ratio = (shift.candidate / shift.baseline if shift.baseline else None) if is_share else math.exp(shift.change)
    return GateCheck(
        name=name,
        title=title,
        verdict=verdict,
        unit=unit,
        baseline=float(f"{shift.baseline:.6g}"),
        candidate=float(f"{shift.candidate:.6g}"),
        ratio=ratio and round(ratio, 4),
        interval=(round(next(ends), 4), round(next(ends), 4)),
        tolerance=round(tolerance, 4),
        detail=f"From {shift.pairs} {'pair' if shift.pairs == 1 else 'pairs'} of runs of one plan."
        if shift.pairs
        else "",
        more=more,
    )
