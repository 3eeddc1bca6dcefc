"""Whether completions keep up with arrivals."""

import numpy as np
import pandas as pd

from replayer.analysis.inside import gauge
from replayer.analysis.results import Recovery, Timeline
from replayer.analysis.samples import Columns
from replayer.core.outcome import Outcome
from replayer.core.tables import Floats

_QUARTERS = 4
_LEAST_OVERLOAD = 0.02
_SLICES = 48
_RECOVERY_BLOCK = 20


def backlog_growing(columns: Columns) -> bool:
    """Overload by a fraction e adds e seconds of wait each second, to every request.

    So this looks at the luckiest tenth of each quarter of the run. A burst delays only its own requests, and then
    clears; a backlog delays even the luckiest, and more in each quarter.
    """
    if "kind" in columns.rows and len(kinds := columns.rows["kind"].unique()) > 1:  # each has a server of its own
        return any(backlog_growing(columns.where(columns.of_kind(kind))) for kind in kinds)
    for metric in "ttft", "final" if columns.of_kind("realtime").any() else "e2e":
        waits_s = columns.judged(metric)
        timed_out = columns.ended_as(Outcome.TIMEOUT)
        waits_s = np.where(timed_out, columns.since_due("end_s"), waits_s)
        # The wait of an unfinished request is cut short by the end of the run, which would hide the growth.
        known = np.isfinite(waits_s) & ~(columns.unfinished & (np.isnan(columns["first_token_s"]) | (metric != "ttft")))
        if known.sum() < 5 * _QUARTERS:
            continue
        floor_s = np.array([np.percentile(part, 10) for part in np.array_split(waits_s[known], _QUARTERS)])
        when_s = np.array([part.mean() for part in np.array_split(columns.due_s[known], _QUARTERS)])
        rises = np.diff(floor_s)
        steady = (rises[1:] > _LEAST_OVERLOAD / 2 * np.diff(when_s)[1:]).all() and rises[0] > -0.1 * floor_s[0]
        # By chance alone, a busy queue wanders by about the square root of the requests that pass through it.
        least_rise_s = max(_LEAST_OVERLOAD, 4 / 3 / np.sqrt(known.sum())) * (when_s[-1] - when_s[0])
        if steady and floor_s[-1] > 1.5 * floor_s[0] and rises.sum() > least_rise_s:
            return True
    return False


def window_s(columns: Columns) -> tuple[float, float]:
    """The time over which the measured requests were offered. The server has a say in closed loops and sessions."""
    info, sent = columns.run.info, columns.played
    if not info.concurrency and (info.measured_s or not _has_turns(columns)):
        return info.measured_s or (0.0, info.duration_s)
    if not sent.any():
        return 0.0, 0.0
    if not info.concurrency:
        return 0.0, float(columns.due_s[sent].max(initial=info.duration_s if sent.all() else 0.0))
    last_s = columns.due_s if info.measured_s else columns["end_s"]
    return float(columns.due_s[sent].min()), float(np.nanmax(last_s[sent]))


def offered_rps(columns: Columns, everything: Columns) -> float | None:
    """The rate at which requests came due. The plan says that only where none of them waits for an answer."""
    info, (start_s, end_s) = columns.run.info, window_s(columns)
    count = columns.size
    if info.concurrency or (_has_turns(everything) and not info.measured_s):
        count = int(columns.played.sum())
    elif _has_turns(everything):
        due_s = everything.due_s[everything.played]
        end_s = end_s if info.ending == "complete" else min(end_s, float(due_s.max(initial=0)))
        count = int(((due_s >= start_s) & (due_s <= end_s)).sum())
    return count / (end_s - start_s) if end_s > start_s else None


def _has_turns(columns: Columns) -> bool:
    return not np.isnan(columns["think_s"]).all()


def peak_rps(times_s: Floats, window_s: float) -> float:
    """The highest rate of these sorted arrivals over any window of that length."""
    times_us = np.rint(times_s * 1e6)
    return (
        int((np.searchsorted(times_us, times_us + round(window_s * 1e6)) - np.arange(len(times_us))).max()) / window_s
    )


def recovery(columns: Columns) -> Recovery | None:
    """When, after an amplified peak, the median wait is back within half as much again as the p90 before it."""
    peak_s = columns.run.info.peak_s
    if peak_s is None:
        return None
    metric = "ttft" if columns.stream.any() else "e2e"
    waits_s = columns.judged(metric)
    due_s, waits_s = columns.due_s[~np.isnan(waits_s)], waits_s[~np.isnan(waits_s)]
    before, after = waits_s[(due_s < peak_s[0]) & np.isfinite(waits_s)], due_s >= peak_s[1]
    if len(before) < _RECOVERY_BLOCK:
        return None
    normal_s, worst_s = float(np.percentile(before, 90)), waits_s[due_s >= peak_s[0]].max(initial=0)
    fine = waits_s[after] <= max(1.5 * normal_s, normal_s + 0.01)
    mostly_fine = np.convolve(np.append(fine, [0] * _RECOVERY_BLOCK), np.ones(_RECOVERY_BLOCK), "valid")
    settled = np.flatnonzero(fine & (mostly_fine[: len(fine)] > _RECOVERY_BLOCK / 2))
    return Recovery(
        peak_s=peak_s,
        metric=metric,
        normal_ms=round(normal_s * 1000, 4),
        worst_ms=round(float(worst_s) * 1000, 4) if np.isfinite(worst_s) else None,
        recovery_s=(round(float(due_s[after][settled[0]] - peak_s[1]), 4) if settled[0] else 0.0)
        if len(settled)
        else None,
    )


def throughput_rps(everything: Columns, offered_s: tuple[float, float], *, overloaded: bool) -> float | None:
    """Successful completions a second."""
    info, ends_s = everything.run.info, everything["end_s"]
    if np.isnan(ends_s).all():
        return None
    last_s, done_s = float(np.nanmax(ends_s)), ends_s[everything.ok]
    if info.measured_s is None:
        length_s = last_s
        if (
            info.ending == "complete" and not info.concurrency
        ):  # the time over which they arrived or, if that is longer, finished
            length_s = max(info.duration_s, np.ptp(done_s) if len(done_s) else 0) if info.duration_s else last_s
        return float(len(done_s) / length_s) if length_s > 0 else None
    start_s, end_s = offered_s
    if info.ending != "complete":
        end_s = min(end_s, last_s)
    if overloaded:  # the batch is still filling at first
        start_s += (end_s - start_s) / 4
    return float(((done_s >= start_s) & (done_s < end_s)).sum() / (end_s - start_s)) if end_s > start_s else None


def timeline(everything: Columns) -> Timeline:
    played = everything.played
    due_s, ends_s = everything.due_s[played], np.fmax(everything["end_s"], everything.due_s)[played]
    ok, failed = everything.ok[played], everything.failed[played]
    slices = int(np.clip(len(due_s) // 8, 1, _SLICES))
    edges = np.linspace(0, max(ends_s.max(initial=0), 1e-3), slices + 1)
    slice_of = np.searchsorted(edges[1:-1], due_s, "right")

    def rate(times_s: Floats) -> list[float]:
        return [round(float(count / edges[1]), 4) for count in np.histogram(times_s, edges)[0]]

    def p99_ms(metric: str) -> list[float | None]:
        seconds = everything.measured(metric)[played]
        known = ok & ~np.isnan(seconds)
        p99s = pd.Series(seconds[known]).groupby(slice_of[known]).quantile(0.99).to_dict()
        return [round(p99s[i] * 1000, 3) if i in p99s else None for i in range(slices)]

    middles_s = edges[:-1] + edges[1] / 2

    def level(name: str) -> list[float | None]:
        times_s, values = gauge(everything.run, name)
        return np.interp(middles_s, times_s, values).round(2).tolist() if len(values) > 2 else [None] * slices

    return Timeline(
        length_s=round(float(edges[-1]), 4),
        start_s=edges[:-1].round(4).tolist(),
        offered_rps=rate(due_s),
        throughput_rps=rate(ends_s[ok]),
        failed_rps=rate(due_s[failed]),
        in_flight=(np.searchsorted(due_s, middles_s) - np.searchsorted(np.sort(ends_s), middles_s)).tolist(),
        running=level("running"),
        waiting=level("waiting"),
        ttft_p99_ms=p99_ms("ttft"),
        e2e_p99_ms=p99_ms("e2e"),
    )
