"""The one judge of SLOs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from replayer.analysis.results import Check, Verdict
from replayer.analysis.samples import Columns, GapCounts, Samples, count_gaps
from replayer.analysis.validity import REMEDY, Lag
from replayer.core.slo import Slo, covered
from replayer.core.tables import Flags, Floats, Ints
from replayer.core.units import format_duration

_PRECEDENCE: tuple[Verdict, ...] = ("fail", "invalid", "inconclusive", "pass")
_NO_SAMPLES = {
    "ttft": "no request was streamed",
    "itl": "no answer came in more than one chunk",
    "tpot": "no answer was streamed with its token count",
    "task": "no task finished",
    "lag": "no live session gave any text",
    "queue": "the server gave no queue times (vLLM needs --enable-per-request-metrics)",
}


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reasons: list[str]
    checks: list[Check]
    good: Flags  # the requests that met every bound
    samples: dict[str, Samples]  # by SLO


@dataclass(frozen=True)
class _Counts:
    """For each request: its samples, those that missed, and those that would have missed with a perfect generator."""

    samples: Ints | Flags
    misses: Ints | Flags
    sure_misses: Ints | Flags


def judge(columns: Columns, gaps: GapCounts, slos: Sequence[Slo]) -> Judgement:
    lag = Lag(columns)
    good = columns.ok.copy()
    checks, samples = [], {}
    for slo in slos:
        kept = covered(slo, slos, columns.rows)
        part = columns.where(kept)
        its_gaps = count_gaps(part, [slo.bound_s]) if slo.metric == "itl" and part is not columns else gaps
        counts = _count(slo, part, its_gaps, lag if part is columns else Lag(part))
        good[kept] &= counts.misses <= np.floor(slo.allowed * counts.samples + 1e-6)
        if slo.metric == "task":  # no call of a task that missed was of use
            good[kept] &= ~(part.of_task(lambda tasks: tasks.time_s, every_call=True) > slo.bound_s + 1e-9)
        samples[str(slo)] = its_gaps.samples if slo.metric == "itl" else part.samples(slo.metric)
        checks.append(_check(slo, counts, part, samples[str(slo)]))
    findings: list[tuple[Verdict, str]] = [(c.verdict, reason(c, lag.remedy)) for c in checks if c.verdict != "pass"]
    if not slos and (failed := int(columns.failed.sum())):
        findings.append(("fail", f"{failed:,} of {columns.size:,} requests failed."))
    if columns.run.info.ending != "complete":
        findings.append(
            (
                "inconclusive",
                f"Only {int((columns.ok | columns.failed).sum()):,} of {columns.size:,} requests finished.",
            )
        )
    verdict = next(v for v in _PRECEDENCE if v == "pass" or v in dict(findings))
    doubt = lag.spoils_load() or (lag.spoils_figures() if not slos else lag.eased_load() if verdict == "pass" else None)
    reasons = [text for _, text in findings]
    return Judgement("invalid" if doubt else verdict, [doubt, *reasons] if doubt else reasons, checks, good, samples)


def _count(slo: Slo, columns: Columns, gaps: GapCounts, lag: Lag) -> _Counts:
    excused = lag.may_have_failed()
    if slo.metric == "errors":
        return _Counts(columns.ok | columns.cancelled | columns.failed, columns.failed, columns.failed & ~excused)
    if slo.metric == "itl":
        misses = gaps.over[slo.bound_s]
        # Each stall of ours can stretch one gap of each open stream, by its own length at most.
        explained = columns.ok & (columns["max_gap_s"] - columns["stall_s"] <= slo.bound_s)
        ours = np.where(explained, columns["stalls"], 0).astype(np.int64)
        return _Counts(gaps.gaps, misses, np.where(excused, 0, (misses - ours).clip(min=0)))
    values = columns.judged(slo.metric)
    bound_s = slo.bound_s + 1e-9  # a value on the bound must not miss it by rounding
    if slo.metric == "task":
        return _count_tasks(values, bound_s, columns, lag)
    sure = (values - lag.may_have_added_s(slo.metric) > bound_s) & ~excused
    # The failures that are no samples of this metric must not pass unseen where they are too many in themselves.
    if (columns.failed & np.isnan(values)).any() and columns.failed.sum() > slo.allowed_misses(columns.size):
        return _Counts(columns.played, columns.failed | (values > bound_s), (columns.failed & ~excused) | sure)
    return _Counts(~np.isnan(values), values > bound_s, sure)


def _count_tasks(times_s: Floats, bound_s: float, columns: Columns, lag: Lag) -> _Counts:
    """A task that was cut short within the bound has neither met it nor missed it."""
    added_s, sure_failures = np.zeros((2, len(columns.run.rows)))
    ids = columns.rows["request_id"].to_numpy()
    added_s[ids], sure_failures[ids] = lag.may_have_added_s("e2e"), columns.failed & ~lag.may_have_failed()
    least_s = columns.of_task(
        lambda tasks: np.where(tasks.total(sure_failures) > 0, np.inf, tasks.time_s - tasks.on_path(added_s))
    )
    missed = times_s > bound_s
    return _Counts(missed | columns.succeeded("task"), missed, least_s > bound_s)


def _check(slo: Slo, counts: _Counts, columns: Columns, samples: Samples) -> Check:
    count, misses = int(counts.samples.sum()), int(counts.misses.sum())
    # A partial run has failed only if the rest could not have saved it.
    to_come = np.maximum(columns["output_tokens"] - 1, 0) if slo.metric == "itl" else np.ones(columns.size)
    pending = columns.open_ended(slo.metric) & (counts.samples == 0) & columns.would_give(slo.metric)
    allowed = slo.allowed_misses(count + int(to_come[pending].sum()))
    # Failures alone say nothing of a metric that the successes did not give.
    unmeasured = columns.ok.any() and slo.metric not in ("errors", "task") and not counts.samples[columns.ok].any()
    if unmeasured and np.count_nonzero(counts.misses) <= slo.allowed_misses(columns.size):
        count = misses = 0
    verdict: Verdict = "pass"
    if misses > allowed:
        verdict = "fail" if counts.sure_misses.sum() > allowed else "invalid"
    elif count < slo.least_samples or pending.any():
        verdict = "inconclusive"
    observed_s = samples.quantile(1 - slo.allowed) if slo.metric != "errors" and count else np.nan
    if misses > allowed and observed_s <= slo.bound_s:  # missed by failures alone
        observed_s = np.nan
    return Check(
        slo=str(slo),
        metric=slo.metric,
        percentile=slo.percentile,
        verdict=verdict,
        bound_ms=None if slo.metric == "errors" else round(slo.bound_s * 1000, 6),
        observed_ms=round(observed_s * 1000, 4) if np.isfinite(observed_s) else None,
        samples=count,
        misses=misses,
        allowed_misses=allowed,
        more_samples=max(slo.least_samples - count, int(pending.sum())) if verdict == "inconclusive" else 0,
    )


def reason(check: Check, remedy: str = REMEDY) -> str:
    things = {"itl": "gaps", "task": "tasks"}.get(check.metric, "requests")
    if check.verdict == "inconclusive":
        if not check.samples:
            return f"{check.slo} cannot be judged: {_NO_SAMPLES.get(check.metric, 'no request finished')}."
        return f"{check.slo} needs {check.more_samples:,} more {things} than the {check.samples:,} it has."
    missed = f"{check.slo} was missed by {check.misses:,} of {check.samples:,} {things}"
    missed += f", where {check.allowed_misses:,} may miss"
    if check.observed_ms is not None:
        missed += f". Its percentile was {format_duration(check.observed_ms / 1000)}"
    if check.verdict == "invalid":
        return f"{missed}. The generator's own lag could be the cause. {remedy}."
    return f"{missed}."
