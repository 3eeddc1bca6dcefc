"""Rates of requests and tokens, from a model server's counters in Prometheus or from any query."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from replayer.core.errors import InputError, suggest
from replayer.core.history import History
from replayer.core.selector import parse_selector
from replayer.core.tables import UNLABELLED, Floats
from replayer.core.text import printable
from replayer.core.units import format_duration
from replayer.traces.prometheus.api import Labels, Prometheus
from replayer.traces.prometheus.lengths import Buckets, added_buckets, read_buckets
from replayer.traces.prometheus.period import QueryRange, moments, usual_step_s
from replayer.traces.prometheus.query import RATE_INTERVAL, outline
from replayer.traces.prometheus.scrapes import Selectors, read_scrapes
from replayer.traces.prometheus.survey import Survey, narrowed, survey
from replayer.traces.prometheus.tgi import TgiRates, first_rounds

_SCRAPES_PER_WINDOW = 4

_SIDES = "input_tokens", "output_tokens"
_ASSUMED_SCRAPE_S = 15.0


@dataclass(frozen=True)
class Counters:
    prefixes: tuple[str, ...]  # some collectors turn a colon into an underscore
    requests: str
    tokens: tuple[str, str]
    histograms: tuple[str, str]
    latency: str
    gauges: tuple[str, str]


COUNTERS = {
    "vllm": Counters(
        ("vllm:", "vllm_"),
        "request_success_total",
        ("prompt_tokens_total", "generation_tokens_total"),
        ("request_prompt_tokens", "request_generation_tokens"),
        "e2e_request_latency_seconds_sum",
        ("num_requests_running", "num_requests_waiting"),
    ),
    # Not tgi_request_count, which counts a request to an OpenAI route twice.
    "tgi": Counters(
        ("tgi_",),
        "request_success",
        ("request_input_length_sum", "request_generated_tokens_sum"),
        ("request_input_length", "request_generated_tokens"),
        "request_duration_sum",
        ("batch_current_size", "queue_size"),
    ),
    "sglang": Counters(
        ("sglang:", "sglang_"),
        "num_requests_total",
        ("prompt_tokens_total", "generation_tokens_total"),
        ("prompt_tokens_histogram", "generation_tokens_histogram"),
        "e2e_request_latency_seconds_sum",
        ("num_running_reqs", "num_queue_reqs"),
    ),
}


@dataclass(frozen=True)
class _Grid:
    """The moments to ask about, and how far each looks back."""

    server: Prometheus
    ends: range
    window_s: int
    scrape_s: float
    by: str | None

    def summed(self, query: str) -> dict[Labels, Floats]:
        return self.server.over(f"sum by ({self.by or ''}) ({query})", self.ends)

    def frame(self, series: Mapping[Labels, Floats]) -> pd.DataFrame:
        columns: dict[str, Floats] = {}
        for labels, values in series.items():
            name = dict(labels).get(self.by, UNLABELLED) if self.by else "all"
            if (known := columns.get(name)) is not None:
                values = np.where(np.isnan(known), values, known + np.nan_to_num(values))
            columns[name] = values
        return pd.DataFrame(dict(sorted(columns.items())), index=range(len(self.ends)), dtype=float)

    def rates(self, counter: str) -> pd.DataFrame:
        """A window's samples span a scrape less than it does, so one of a step would miss a burst at every step's
        start. It serves only beside a gap, where a longer one does not fit."""
        longer_s = math.ceil(self.ends.step + self.scrape_s)
        rates = self._rates(counter)
        if rates.empty or longer_s <= self.window_s:
            return rates
        return replace(self, window_s=longer_s)._rates(counter).combine_first(rates)

    def _rates(self, counter: str) -> pd.DataFrame:
        return self.mask_gaps(self.frame(self.summed(f"rate({counter}[{self.window_s}s])")), counter)

    def buckets(self, selector: str) -> dict[Labels, Buckets]:
        return read_buckets(self.server, selector, self.ends[0] - self.ends.step, self.ends[-1])

    def mask_gaps(self, frame: pd.DataFrame, counter: str) -> pd.DataFrame:
        """rate() divides by the whole window even if samples cover only a part, which would show as a dip beside
        every gap. A counter bridges a hole in the middle, so it is the two ends that need a sample."""
        reach_ms = round(1000 * max(1.1 * self.scrape_s, self.window_s / 20))
        recent = f"count_over_time({counter}[{reach_ms}ms]"
        query = f"count({recent})) and count({recent} offset {max(self.window_s * 1000 - reach_ms, 1)}ms))"
        covered = next(iter(self.server.over(query, self.ends).values()), np.full(len(self.ends), np.nan))
        frame.loc[np.isnan(covered)] = np.nan
        return frame


def read_history(
    server: Prometheus,
    period: QueryRange,
    query: str | None,
    by: str | None,
    selector: str | None,
    counters: str | None,
) -> History:
    if by is not None and not re.fullmatch(r"[a-zA-Z_]\w*", by, re.ASCII):
        raise InputError(f"--by takes the name of one label, such as model_name, not {by!r}.")
    if query is not None and (selector or counters):
        raise InputError("--selector and --dialect cannot be used with --query. Put the labels in --query itself.")
    if query is not None:
        return _from_query(server, period, query.strip(), by)
    matchers = ",".join(matcher for _, matcher in parse_selector(selector or ""))
    if counters is not None and counters.lower() not in COUNTERS:
        raise InputError(f"--dialect: unknown server {counters!r}. {suggest(counters, COUNTERS)}")
    kinds = [COUNTERS[counters.lower()]] if counters else list(COUNTERS.values())
    return _from_counters(server, period, kinds, matchers, by)


def _from_counters(
    server: Prometheus, period: QueryRange, kinds: Sequence[Counters], matchers: str, by: str | None
) -> History:
    found = {
        (prefix, kind): seen
        for kind in kinds
        for prefix in kind.prefixes
        if (seen := survey(server, narrowed(prefix + kind.requests, matchers), period))
    }
    if not found:
        names = " or ".join(printable(narrowed(kind.prefixes[0] + kind.requests, matchers)) for kind in kinds)
        raise InputError(
            f"{server.address} has no samples of {names} {period}. "
            "Give another --start and --end, or your own counter as --query."
        )
    grid, notes = _grid(server, period, list(found.values()), by)
    names = " plus ".join(prefix + kind.requests for prefix, kind in found)
    notes.append(f"Requests are from {names}, which counts finished requests and misses refused ones.")
    rates = {"requests": _added([grid.rates(narrowed(prefix + kind.requests, matchers)) for prefix, kind in found])}
    lengths = {}
    for i, side in enumerate(_SIDES):
        parts, layouts = [], []
        for prefix, kind in found:
            part = grid.rates(narrowed(prefix + kind.tokens[i], matchers))
            buckets = grid.buckets(narrowed(f"{prefix}{kind.histograms[i]}_bucket", matchers))
            if kind is COUNTERS["tgi"] and side == "input_tokens":
                part, buckets = _tgi_prompts(grid, matchers, part, buckets)
            parts.append(part)
            layouts.append(buckets)
        if any(part.empty for part in parts):
            notes.append(f"There is no counter of {side.replace('_', ' ')}.")
        elif set((total := _added(parts)).columns).isdisjoint(rates["requests"].columns):
            notes.append(f"The counter of {side.replace('_', ' ')} has no label {by}, and is left out.")
        else:
            rates[side] = total
        if all(layouts):
            lengths[side] = added_buckets([each for own in layouts for each in own.values()])
    for prefix, kind in found:
        notes += _failed_scrapes(grid, narrowed(prefix + kind.requests, matchers), rates["requests"])
    history = replace(_history(grid, period, rates, notes), lengths=lengths)
    sources = [
        Selectors(*(narrowed(prefix + name, matchers) for name in (kind.requests, kind.latency, *kind.gauges)))
        for prefix, kind in found
    ]
    return replace(history, scrapes=read_scrapes(server, sources, history, grid.scrape_s))


def _tgi_prompts(
    grid: _Grid, matchers: str, tokens: pd.DataFrame, prompts: dict[Labels, Buckets]
) -> tuple[pd.DataFrame, dict[Labels, Buckets]]:
    names = "input_length_count", "success", 'failure{err=~"dropped|generation"}', "generated_tokens_sum"
    rates = [grid.rates(narrowed(f"tgi_request_{name}", matchers)).reindex_like(tokens) for name in names]
    answers = grid.buckets(narrowed("tgi_request_generated_tokens_bucket", matchers))
    return first_rounds(TgiRates(tokens, *rates), prompts, answers)


def _from_query(server: Prometheus, period: QueryRange, query: str, by: str | None) -> History:
    selector, is_selector, range_s, aligned = outline(query)
    seen = survey(server, selector, period) if selector else None
    grid, notes = _grid(server, period, [seen] if seen else [], by)
    shown = printable(query, 200)
    if is_selector and seen and (seen.rising or re.match(r"[\w:]*_(total|count|sum|success)\s*(\{|$)", query)):
        frame = grid.rates(query)
        notes.append(f"{shown} is read as a counter of requests.")
    elif is_selector:
        frame = grid.frame(grid.summed(f"avg_over_time({query}[{grid.window_s}s])"))
        notes.append(f"{shown} is not a counter, so its values are read as requests per second.")
    else:
        series = server.over(query.replace(RATE_INTERVAL, f"{grid.window_s}s"), grid.ends)
        frame = grid.frame(series)
        added = f", and its {len(series)} series are added" if len(series) > max(1, len(frame.columns)) else ""
        notes = notes if RATE_INTERVAL in query else []
        notes.append(f"The values of {shown} are read as requests per second{added}.")
        if selector and seen:
            range_s = range_s or grid.window_s
            if range_s < max(_SCRAPES_PER_WINDOW * seen.scrape_s, grid.ends.step):
                notes.append(
                    f"The query's window of {format_duration(range_s)} is shorter than a step or than four scrapes, "
                    f"so it misses traffic. Write [{RATE_INTERVAL}] in its place."
                )
            if aligned:
                frame = replace(grid, window_s=math.ceil(range_s)).mask_gaps(frame, selector)
    history = _history(grid, period, {"requests": frame}, notes)
    if selector and seen and seen.rising:
        history = replace(history, scrapes=read_scrapes(server, [Selectors(selector)], history, grid.scrape_s))
    return history


def _grid(server: Prometheus, period: QueryRange, surveys: Sequence[Survey], by: str | None) -> tuple[_Grid, list[str]]:
    scrape_s = max((seen.scrape_s for seen in surveys), default=_ASSUMED_SCRAPE_S)
    least_s = math.ceil(_SCRAPES_PER_WINDOW * scrape_s)
    if surveys:
        # Widened by what the first window needs, since the samples at its very start may be a scrape late.
        first_s = min(seen.first_s for seen in surveys) - least_s - (period.step_s or 0) / 20
        last_s = max(seen.last_s for seen in surveys) + least_s + (period.step_s or 0) / 20
        period = replace(period, start_s=max(period.start_s, first_s), end_s=min(period.end_s, last_s))
    step_s = period.step_s or usual_step_s(period, least_s)
    window_s = max(step_s, least_s)
    scrapes = f"scrapes are {format_duration(scrape_s)} apart" if surveys else "the scrape interval is not known"
    notes = [f"Each point is a mean over {format_duration(window_s)}, which hides shorter bursts; {scrapes}."]
    if window_s > step_s:
        notes.append(f"Points {format_duration(step_s)} apart overlap, because each rate needs four scrapes.")
    return _Grid(server, moments(period, step_s), window_s, scrape_s, by), notes


def _added(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    total = frames[0]
    for frame in frames[1:]:
        total = total.add(frame, fill_value=0)
    return total


def _failed_scrapes(grid: _Grid, counter: str, requests: pd.DataFrame) -> list[str]:
    """One replica's silence leaves no gap in a sum, so it is looked for in Prometheus's own record of scrapes."""
    lately = f"count by (job, instance) (count_over_time({counter}[{grid.window_s + 3600}s]))"
    query = f"count(avg_over_time(up[{grid.window_s}s]) <= 0.75 and on (job, instance) {lately})"
    for down in grid.server.over(query, grid.ends).values():
        if points := int((~np.isnan(down) & requests.notna().any(axis=1).to_numpy()).sum()):
            return [f"At {points:,} points a replica could not be scraped, so the rates there may be too low."]
    return []


def _history(grid: _Grid, period: QueryRange, rates: Mapping[str, pd.DataFrame], notes: list[str]) -> History:
    known = rates["requests"].notna().any(axis=1).to_numpy()
    if not known.any():
        raise InputError(
            f"{grid.server.address} gives no values {period} at a step of {format_duration(grid.ends.step)}. "
            "Check --query, or give another --start, --end or --step."
        )
    if grid.by and list(rates["requests"].columns) == [UNLABELLED]:
        raise InputError(f"No series has the label {grid.by}. Give --by one that they have, such as job or instance.")
    first, last = np.flatnonzero(known)[[0, -1]]
    columns = sorted({name for frame in rates.values() for name in frame.columns[frame.notna().any()]})
    rates = {
        name: frame.iloc[first : last + 1].reindex(columns=columns).reset_index(drop=True)
        for name, frame in rates.items()
    }
    if gaps := int((~known[first:last]).sum()):
        notes.append(
            f"{gaps:,} of {last - first + 1:,} points have no samples. They are treated as gaps, and not zeros."
        )
    notes += [f"Prometheus warns: {warning}" for warning in dict.fromkeys(grid.server.warnings)][:3]
    return History(
        grid.server.address, float(grid.ends[first]), float(grid.ends.step), rates, grid.by, notes=tuple(notes)
    )
