"""How a shift becomes a check's verdict, and the checks become the gate's."""

import math
from collections.abc import Sequence
from typing import Literal

from replayer.analysis.results import Range
from replayer.core.records import Record
from replayer.gate.shifts import Shift

GateVerdict = Literal["pass", "fail", "inconclusive"]
CheckVerdict = Literal["pass", "fail", "inconclusive", "skipped"]

LOWER_IS_WORSE = ("capacity", "knee", "tokens")
_FEWEST_SAMPLES = {"capacity": 50, "knee": 50, "errors": 20, "cache": 20, "tokens": 20}  # to pass; otherwise 100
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


def decide(name: str, title: str, unit: str, shift: Shift, tolerance: float) -> GateCheck:
    """It passes if it is surely within the tolerance, and fails if it seems beyond it and is surely worse."""
    is_share, margin, fewest = unit == "share", shift.margin(_TO_PASS), _FEWEST_SAMPLES.get(name, 100)
    if name in LOWER_IS_WORSE:
        worse, limit = -shift.change, -math.log(max(1 - tolerance, 1e-9))
    else:
        worse, limit = shift.change, tolerance if is_share else math.log1p(tolerance)
    verdict: CheckVerdict = "inconclusive"
    more = None
    if worse > limit + 1e-9 and worse > shift.margin(_TO_FAIL):
        verdict = "fail"
    elif worse + margin <= limit + 1e-9 and shift.samples >= fewest:
        verdict = "pass"
    else:
        too_wide = (
            shift.margin(_TO_FAIL) / max(worse, 1e-9) if worse > limit else margin / max(limit - worse, limit / 4, 1e-9)
        )
        more = float(f"{min(max(1.3 * too_wide**2, 1.1 * fewest / max(shift.samples, 1), 1.5), 1000):.2g}")
    low, high = (end if is_share else math.exp(min(end, 50)) for end in (shift.change - margin, shift.change + margin))
    ratio = (shift.candidate / shift.baseline if shift.baseline else None) if is_share else math.exp(shift.change)
    pairs = f"{shift.pairs} pairs" if shift.pairs > 1 else "one pair"
    return GateCheck(
        name=name,
        title=title,
        verdict=verdict,
        unit=unit,
        baseline=float(f"{shift.baseline:.6g}"),
        candidate=float(f"{shift.candidate:.6g}"),
        ratio=ratio and round(ratio, 4),
        interval=(round(low, 4), round(high, 4)),
        tolerance=round(tolerance, 4),
        detail=f"From {pairs} of runs in which both servers got the same requests." if shift.pairs else "",
        more=more,
    )


def verdict_of(checks: Sequence[GateCheck]) -> GateVerdict:
    verdicts = {check.verdict for check in checks}
    if "fail" in verdicts:
        return "fail"
    return "pass" if "pass" in verdicts and "inconclusive" not in verdicts else "inconclusive"
