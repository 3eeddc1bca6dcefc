"""The steps of a stress matrix, to its result."""

from collections.abc import Iterable, Sequence

import numpy as np

from replayer.analysis.conclude import as_observed, marked, step_warnings
from replayer.analysis.results import Range, Step, StressCase, StressResult, Trend, Verdict
from replayer.core.slo import Slo
from replayer.results.manifest import Manifest

_WORST_FIRST: tuple[Verdict, ...] = ("fail", "invalid", "inconclusive", "pass")
_BLOCKS = 12
_LEAST_DRIFT = 1.1


def stress_result(manifest: Manifest, slos: Sequence[Slo], steps: list[Step], *, finished: bool) -> StressResult:
    names = dict.fromkeys(step.case for step in steps if step.case)
    cases = [_case(name, [step for step in steps if step.case == name]) for name in names]
    verdict = _worst([*(case.verdict for case in cases), "pass" if finished else "inconclusive"])
    drift = [trend for step in steps if step.case == "soak" for trend in _trends(step)]
    found = {v: [case.name for case in cases if case.verdict == v] for v in _WORST_FIRST}
    sentences = [f"The server held in {len(found['pass'])} of {len(cases)} cases."]
    openings = {
        "fail": "It failed in",
        "invalid": "The generator fell behind in",
        "inconclusive": "There is no verdict for",
    }
    sentences += [f"{openings[v]}: {', '.join(found[v])}." for v in _WORST_FIRST[:3] if found[v]]
    if drift:
        sentences.append(
            f"In the soak, {', '.join(each.metric for each in drift if each.drifts) or 'nothing'} drifted."
        )
    return StressResult(
        format=manifest.format,
        kind="stress",
        simulated=manifest.simulated,
        answer=marked(manifest.simulated, " ".join(sentences)),
        verdict=verdict,
        partial=not finished,
        slo=[str(slo) for slo in slos],
        cases=cases,
        drift=drift,
        warnings=step_warnings(steps, "matrix", finished=finished),
        steps=steps,
        manifest=as_observed(manifest, steps),
    )


def _worst(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=_WORST_FIRST.index)


def _range(values: Iterable[float | None]) -> Range | None:
    known = [value for value in values if value is not None]
    return (min(known), max(known)) if known else None


def _verdict(step: Step) -> Verdict:
    judged = not step.partial and all(check.samples for check in step.checks)
    if step.case == "baseline" and step.verdict == "inconclusive" and judged:
        # One user at a time is too slow to give a percentile its samples, so no request may miss.
        return "fail" if any(check.misses for check in step.checks) else "pass"
    # A spike, or a recording's burst, may leave a backlog and still meet the SLO.
    steady = step.case not in ("spike", "mixed") and step.verdict != "invalid"
    return "fail" if steady and step.backlog_growing else step.verdict


def _slo_margin(step: Step) -> float | None:
    checks = [check for check in step.checks if check.bound_ms and check.samples]
    if any(check.observed_ms is None for check in checks):
        return None
    return min((round(1 - (c.observed_ms or 0) / (c.bound_ms or 1), 4) for c in checks), default=None)


def _case(name: str, steps: list[Step]) -> StressCase:
    groups = [group for step in steps if "tenant" in step.breakdown for group in step.breakdown["tenant"].groups]
    worst = min(steps, key=lambda step: (_WORST_FIRST.index(_verdict(step)), step.attainment or 0))
    return StressCase(
        name=name,
        verdict=_verdict(worst),
        steps=[step.number for step in steps],
        offered_rps=_range(step.offered_rps for step in steps),
        ttft_p99_ms=_range(step.ttft_ms.p99 for step in steps),
        e2e_p99_ms=_range(step.e2e_ms.p99 for step in steps),
        failed_share=_range(s.requests.failed / max(1, s.requests.ok + s.requests.failed) for s in steps),
        attainment=_range(step.attainment for step in steps),
        slo_margin=_range(map(_slo_margin, steps)),
        recovery_s=_range(step.recovery.recovery_s for step in steps if step.recovery),
        tenants={g.name: _range(each.attainment for each in groups if each.name == g.name) for g in groups},
        diagnosis=worst.diagnosis if _verdict(worst) != "pass" else None,
    )


def _trends(step: Step) -> Iterable[Trend]:
    """Theil-Sen lines through a dozen blocks of the soak, which are long enough to be nearly independent."""
    from scipy.stats import theilslopes

    timeline, (start_s, end_s) = step.timeline, step.measured_s or (0, step.duration_s)
    starts_s = np.array(timeline.start_s)
    inside = (starts_s >= start_s) & (starts_s + timeline.length_s / len(starts_s) <= end_s)
    series = {"p99 TTFT": timeline.ttft_p99_ms, "p99 E2E": timeline.e2e_p99_ms, "failures": timeline.failed_rps}
    for metric, column in series.items():
        values = np.array(column, float)[inside]
        if len(values := values[~np.isnan(values)]) >= _BLOCKS:
            blocks = [block.mean() for block in np.array_split(values, _BLOCKS)]
            line = theilslopes(blocks, np.linspace(0, 1, _BLOCKS), alpha=0.99)
            start, end = max(line.intercept, 0), max(line.intercept + line.slope, 0)
            if metric == "failures":  # they may set in late, which a robust line would ignore
                start, end = np.mean(blocks[:3]), np.mean(blocks[-3:])
                drifts = end > 3 * start + 0.005 * (step.offered_rps or 0)
            else:
                drifts = line.low_slope * line.high_slope > 0 and max(start, end) > _LEAST_DRIFT * min(start, end)
            yield Trend(metric=metric, start=round(float(start), 3), end=round(float(end), 3), drifts=bool(drifts))
