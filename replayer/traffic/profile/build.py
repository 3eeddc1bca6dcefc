"""A trace or a history, to its profile."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import tzinfo
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from replayer.core.errors import InputError
from replayer.core.history import History
from replayer.core.tables import Flags, Floats, Ints, Trace
from replayer.core.units import DAY_S, format_duration, format_number
from replayer.traffic.profile import levels, mix
from replayer.traffic.profile.burstiness import burstiness
from replayer.traffic.profile.clock import Clock
from replayer.traffic.profile.events import measure_event, place_event
from replayer.traffic.profile.flow import SIDES, Arrivals, Flow, SampledRates, fitted
from replayer.traffic.profile.result import LeftOut, ProfileResult, Spread, TrafficGroup
from replayer.traffic.profile.seasons import seasons
from replayer.workload.retime import clock_tick_s
from replayer.workload.window import Busiest, Span

_LABELS = ("tenant", "model", "region", "scenario", "priority")  # causes are values of the first that varies
_MOST_YEARS = 5
_BUSIEST_S = 60.0


@dataclass(frozen=True)
class Scope:
    zone: tzinfo
    window: Span | Busiest | None = None
    events: Sequence[Mapping[str, str]] = ()


def profile_trace(trace: Trace, scope: Scope) -> ProfileResult:
    """Every row counts, also one with no tokens."""
    at_us: Floats = trace.rows["arrival_s"].to_numpy() * 1e6
    np.rint(at_us, out=at_us)
    span = _span(scope, float(at_us[-1]) / 1e6)
    rows = trace.rows
    if isinstance(scope.window, Span):
        first, last = np.searchsorted(at_us, np.rint(np.array(scope.window) * 1e6))
        if first == last:
            raise InputError("--window holds no request. Widen it, or leave it out.")
        rows, at_us = rows.iloc[first:last], at_us[first:last]
    duration_s, left_out, notes = span.end_s - span.start_s, LeftOut(), list(trace.notes)
    tokens = {side: rows[side].to_numpy(np.int64) for side in SIDES}
    inputs, outputs = tokens.values()
    labels = {label: pd.Categorical(rows[label]) for label in _LABELS if label in rows and rows[label].notna().any()}
    flow = Arrivals(*span, at_us, tokens, labels)
    sums = {
        label: mix.Totals(*mix.tally(values.codes, len(values.categories), inputs, outputs))
        for label, values in labels.items()
    }
    text = mix.generating(rows)
    figures = _lengths(tokens, text, duration_s, left_out) | {"kinds": mix.by_kind(rows)}
    if text.any() and not text.all():
        notes.append("Lengths and sizes in tokens are of text generation alone. Rates are of all requests.")
    if at_us[-1] > at_us[0]:
        figures["gap_ms"], figures["gap_cv"] = mix.gaps(at_us)
    else:
        left_out["Gaps"] = "needs requests at two different times"
    if "stream" in rows:
        figures["streaming_share"] = float(rows["stream"].mean())
    if absent := [label for label in ("tenant", "region", "model") if label not in labels]:
        left_out[f"By {', '.join(absent)}"] = "the trace has no such column"
    if "stream" not in rows:
        left_out["Streaming share"] = "the trace has no such column"
    if trace.prefixes is not None:
        nodes = rows["prefix"].to_numpy(np.int64)
        shared = rows["prefix_tokens"].to_numpy(np.int64) if "prefix_tokens" in rows else inputs
        hits = trace.prefixes.hits(nodes, shared, np.zeros(len(rows), np.int64))
        figures["prefix_hit_rate"] = mix.ratio(hits.sum(), inputs.sum())
    else:
        left_out["Ideal prefix hit rate"] = "the trace has no block ids that prompts share"
    if tick_s := clock_tick_s(at_us[:200_000] / 1e6) or 0.0:
        notes.append(f"The trace's clock ticks every {format_duration(tick_s)}, which inflates the gap CV.")
    if silent := int(np.count_nonzero((outputs == 0) & text)):
        notes.append(f"Requests with no output tokens: {silent:,}. They are counted here, but a replay skips them.")
    figures |= {"source": trace.source, "notes": notes, "rate_rps": mix.ratio(len(rows), duration_s)}
    return _profile(flow, Clock(trace.start_unix_s, scope.zone), scope, len(rows), sums, tick_s, left_out, figures)


def _lengths(tokens: Mapping[str, Ints], text: Flags, duration_s: float, left_out: LeftOut) -> dict[str, Any]:
    """Of text generation if there is any, since the other kinds have no answer, or no count at all."""
    figures: dict[str, Any] = {"histograms": {}}
    chosen, cuts = {}, []
    for side, counts in tokens.items():
        chosen[side] = counts if text.all() else counts[text if text.any() else counts > 0]
        if len(chosen[side]):
            figures[side], figures["histograms"][side], cut = mix.lengths(chosen[side])
            figures[f"{side}_per_s"] = mix.ratio(counts.sum(), duration_s)
            cuts.append(cut)
        else:
            figures[side], figures[f"{side}_per_s"] = Spread(), None
            left_out[side.replace("_", " ").capitalize()] = "these requests have none, or the trace does not count them"
    if text.any():
        inputs, outputs = chosen.values()
        figures["token_buckets"], figures["long_prompts"] = mix.by_size(inputs, outputs, cuts, duration_s)
    return figures


def profile_history(history: History, scope: Scope, *, dated: bool = True) -> ProfileResult:
    """Time counts from the start of the first sample's step. Means are over the time that has samples."""
    step_s = history.step_s
    span = _span(scope, step_s * len(history.rates["requests"]))
    first, last = int(span.start_s / step_s), int(np.ceil(span.end_s / step_s - 1e-9))
    flow = SampledRates(first * step_s, step_s, {of: frame.iloc[first:last] for of, frame in history.rates.items()})
    rates = flow.totals["requests"]
    if not np.nansum(rates) > 0:
        raise InputError(f"{history.source} shows no request in this time. Choose another period.")
    missing = float(np.isnan(rates).mean())
    notes = [*history.notes, f"Counts are worked out from rates, sampled every {format_duration(step_s)}."]
    if missing:
        notes.append(f"Samples are missing for {format_number(100 * missing)}% of the time, which is left out.")
    left_out = {"Gaps, token buckets, long prompts, streaming and prefixes": "rates do not show single requests"}
    figures: dict[str, Any] = {"histograms": {}, "missing_share": missing, "rate_rps": float(np.nanmean(rates))}
    for side in SIDES:
        per_s = flow.totals.get(side, np.full(len(rates), np.nan))
        both = np.isfinite(per_s + rates)
        figures[f"{side}_per_s"] = float(np.nanmean(per_s)) if both.any() else None
        figures[side] = Spread(mean=mix.ratio(per_s[both].sum(), rates[both].sum()))
        if side in history.lengths and history.lengths[side][1].sum() > 0:
            figures[side], figures["histograms"][side] = mix.bucketed_lengths(
                *history.lengths[side], figures[side].mean
            )
        else:
            left_out[f"Percentiles of {side.replace('_', ' ')}"] = "the server reports no histogram of these lengths"
    if figures["histograms"]:
        notes.append("Percentiles of lengths are interpolated within the buckets of the whole history's histograms.")
    sums = {}
    if history.label:
        columns = flow.frames["requests"].columns
        unknown = pd.DataFrame(columns=columns, dtype=np.float64)
        amounts = (flow.frames.get(of, unknown).sum(min_count=1).reindex(columns) for of in ("requests", *SIDES))
        sums[history.label] = mix.Totals(
            *(step_s * (each.fillna(0) if each.notna().any() else each).to_numpy(np.float64) for each in amounts)
        )
    clock = Clock(history.start_unix_s - step_s if dated else None, scope.zone)
    figures |= {"source": history.source, "notes": notes}
    return _profile(flow, clock, scope, round(float(np.nansum(rates)) * step_s), sums, 0, left_out, figures)


def _span(scope: Scope, duration_s: float) -> Span:
    span = scope.window if isinstance(scope.window, Span) else Span(0.0, duration_s)
    if span.start_s and span.start_s >= duration_s:
        raise InputError(f"--window starts past the end: the traffic lasts {format_duration(duration_s)}.")
    span = Span(span.start_s, min(span.end_s, duration_s))
    if (years := (span.end_s - span.start_s) / 365.25 / DAY_S) > _MOST_YEARS:
        raise InputError(
            f"The traffic spans {format_number(years)} years, and a profile covers at most {_MOST_YEARS}. "
            "Look for a stray timestamp or a wrong --time-unit, or choose a part with --window."
        )
    return span


def _profile(
    flow: Flow,
    clock: Clock,
    scope: Scope,
    requests: int,
    sums: Mapping[str, mix.Totals],
    tick_s: float,
    left_out: LeftOut,
    figures: dict[str, Any],
) -> ProfileResult:
    """Adds what follows from the rate over time."""
    duration_s = flow.to_s - flow.from_s
    stated = [place_event(row, number, flow, clock) for number, row in enumerate(scope.events, 1)]
    groups: dict[str, list[TrafficGroup]] = {}
    regions: dict[str, Flow] = {}
    for label, totals in sums.items():
        groups[label] = []
        known_s = duration_s * (1 - figures.get("missing_share", 0))
        for group, members in mix.by_label(label, flow.names(label), totals, known_s):
            if label == "region":
                regions[group.name] = flow.only(label, members)
                group = msgspec.structs.replace(group, peak_rps=levels.peaks(regions[group.name], {}))
            groups[label].append(group)
    timeless = left_out | {"Rates and burstiness": "needs requests at two different times"}
    causes_by = next((label for label, totals in sums.items() if np.count_nonzero(totals.requests) > 1), None)
    length_s = scope.window.length_s if isinstance(scope.window, Busiest) else fitted(flow, _BUSIEST_S)
    if (busiest := flow.busiest(length_s)) is None:
        left_out["Busiest window"] = (
            levels.too_coarse(flow) if length_s < flow.step_s else "no window of that length is fully recorded"
        )
    peaks = levels.peaks(flow, left_out)
    baseline_rps, baseline_window_s = levels.baseline(flow, left_out)
    days = levels.days(flow, clock, peaks["1h"], left_out)
    if days and not clock.dated:
        figures["notes"].append("The traffic has no dates, so hours and days count from its start, in no time zone.")
    uneven = burstiness(flow, requests, tick_s, left_out)
    seasonal, forecast = seasons(flow, clock, causes_by, left_out)
    events = [measure_event(each, flow, regions, causes_by, left_out) for each in stated]
    profile = ProfileResult(
        start_unix_s=clock.start_unix_s,
        time_zone=str(clock.zone) if clock.dated else None,
        requests=requests,
        duration_s=duration_s,
        busiest=busiest if duration_s else None,
        busiest_by_tokens=flow.busiest(length_s, by_tokens=True) if duration_s else None,
        peak_rps=peaks,
        baseline_rps=baseline_rps,
        baseline_window_s=baseline_window_s,
        groups=groups,
        burstiness=uneven,
        causes_by=causes_by,
        seasons=seasonal,
        events=events,
        series=levels.series(flow, forecast),
        left_out=left_out if duration_s else timeless,
        **days,
        **figures,
    )
    return msgspec.structs.replace(profile, answer=_answer(profile))


def _answer(profile: ProfileResult) -> str:
    text = "1 request" if profile.requests == 1 else f"{profile.requests:,} requests"
    if profile.rate_rps:
        days = profile.duration_s / DAY_S
        lasting = f"{format_number(days)} days" if days > 2 else format_duration(profile.duration_s)
        text += f" in {lasting}: {format_number(profile.rate_rps)} requests/s on average"
    if profile.rate_rps and (busiest := profile.busiest) and busiest.rate_rps:
        text += f" and {format_number(busiest.rate_rps)} in the busiest {format_duration(busiest.length_s)}"
    if not profile.generates_text:
        text += ". They are " + " and ".join(kind.name for kind in profile.kinds)
    elif profile.input_tokens.p50 is not None and profile.output_tokens.p50 is not None:
        prompt, answer = (format_number(side.p50) for side in (profile.input_tokens, profile.output_tokens))
        text += f". The median prompt is {prompt} tokens, and the median answer is {answer}"
    return f"{text}."
