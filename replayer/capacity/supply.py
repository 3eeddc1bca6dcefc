"""What one replica can do, from a search."""

import math

import numpy as np

from replayer.analysis.curve import value_at
from replayer.analysis.results import CapacityResult, Range, Step
from replayer.core.labels import figure
from replayer.core.records import Record


class Supply(Record, frozen=True, kw_only=True):
    """One replica. From plain numbers, only its capacity is known."""

    source: str
    simulated: bool = False
    capacity_rps: float
    capacity_interval_rps: Range | None = None
    utilization: float  # capacity times this is the load to run at
    window_s: float | None = None  # that the capacity is a mean over
    whole: bool = False  # whether it is the mean of a whole workload, with its peaks
    bursts: tuple[tuple[float, float], ...] = ()  # shorter windows, each with the peak over the mean that it withstood
    slo: tuple[str, ...] = ()
    model: str | None = None  # as the server names it
    dialect: str | None = None
    # At the load to run at:
    latency_s: float | None = None  # the mean E2E
    in_flight: float | None = None  # requests in flight, on average
    waiting: float | None = None  # likewise, of those that the server has queued
    kv_usage: float | None = None
    input_tokens: float | None = None  # a mean, as is the next
    output_tokens: float | None = None
    prefix_hit_rate: float | None = None
    calls: float | None = None  # for each task
    task_s: float | None = None  # the mean time of one
    kind: str | None = None  # of all its requests, unless that is text generation
    is_mixed: bool = False  # whether it is several servers, of different kinds
    audio_s: float | None = None  # of a mean request or live session
    attempts_per_success: float = 1
    kv_tokens: float | None = None  # what its cache holds
    slots: int | None = None  # the most requests that it serves at once
    cold_start_s: float | None = None
    gpus: float | None = None
    price: float | None = None  # for an hour
    watts: float | None = None

    @property
    def watermark_rps(self) -> float:
        return self.capacity_rps * self.utilization


def counted_ratio(supply: Supply, window_s: float) -> float:
    """The peak over the mean, in such a window, that the capacity of a whole workload has in it already."""
    if not (supply.whole and supply.bursts and supply.window_s) or window_s > supply.window_s / 1.05:
        return 1.0
    lengths_s, ratios = zip(*supply.bursts, (supply.window_s, 1), strict=True)
    return round(float(np.interp(np.log(window_s), np.log(lengths_s), ratios)), 4)


def of_search(result: CapacityResult, source: str, utilization: float | None) -> Supply:
    """With no `utilization`, it runs at its watermark."""
    assert result.capacity_rps and result.capacity_interval_rps and result.watermark_rps
    server, labels = result.manifest.server, result.manifest.labels
    replicas, (low, high) = server.replicas, result.capacity_interval_rps
    utilization = utilization or round(result.watermark_rps / result.capacity_rps, 6)
    rate_rps = result.capacity_rps * utilization
    valid = [step for step in result.steps if step.level and step.role != "warm-up" and step.verdict != "invalid"]
    # The nearest step at or above that load, so that its latency errs high.
    near = min(
        [step for step in valid if step.verdict == "pass"] or valid or result.steps,
        key=lambda step: (step.rate_rps < 0.95 * rate_rps, abs(math.log(step.rate_rps / rate_rps))),
    )
    load, latency_s, means = near.server, (near.e2e_ms.mean or 0) / 1000, near.lengths.mean
    kv_tokens = None
    if server.simulator:
        kv_tokens = server.simulator["kv_blocks"] * server.simulator["block_tokens"]
    elif load and load.kv_usage_mean and load.running_mean:
        kv_tokens = load.running_mean / replicas * ((means.input or 0) + (means.output or 0) / 2) / load.kv_usage_mean
    waiting, kv_usage = (load.waiting_mean, load.kv_usage_mean) if load else (None, None)
    if line := result.estimated_curve:  # a step may be a busy period, and the curve is of the whole workload
        level = (result.levels["capacity"] or 0) * utilization
        latency_s = (value_at(line, level, lambda point: point.e2e_mean_ms) or 1000 * latency_s) / 1000
        waiting = waiting and (value_at(line, level, lambda point: point.waiting) or 0.0)
        kv_usage = kv_usage and (
            value_at(line, level, lambda point: point.kv_usage if (point.kv_usage or 0) > 1e-6 else None) or kv_usage
        )
    task_ms = value_at(line, (result.levels["capacity"] or 1) * utilization, lambda point: point.task_mean_ms)
    whole = result.meaning == "whole_workload"
    window_s, bursts = (_whole_s(result), tuple(result.peak_ratios)) if whole else _of_steps(result)
    tokens, cold = result.tokens_per_s["capacity"], server.cold_start
    return Supply(
        source=source,
        simulated=result.simulated,
        capacity_rps=result.capacity_rps / replicas,
        capacity_interval_rps=(low / replicas, high / replicas),
        utilization=utilization,
        window_s=window_s,
        bursts=bursts,
        whole=whole,
        slo=tuple(result.slo),
        model=server.model,
        dialect=server.dialect or ("vllm" if server.simulator else None),
        latency_s=latency_s,
        in_flight=rate_rps / replicas * latency_s,
        waiting=waiting and waiting / replicas,
        kv_usage=kv_usage,
        input_tokens=tokens.input and tokens.input / result.capacity_rps,
        output_tokens=tokens.output / result.capacity_rps if tokens.output else None,
        prefix_hit_rate=near.prefix_hits.planned if near.prefix_hits else 0.0 if near.has_ttft else None,
        kind=near.only_kind,
        is_mixed=near.is_mixed,
        calls=result.capacity_tasks_per_s and round(result.capacity_rps / result.capacity_tasks_per_s, 4),
        task_s=task_ms and task_ms / 1000,
        audio_s=(result.capacity_sessions or result.capacity_audio_s_per_s or 0) / result.capacity_rps or None,
        attempts_per_success=near.attempts_per_success or 1,
        kv_tokens=kv_tokens,
        slots=server.slots or (server.simulator or {}).get("max_num_seqs"),
        cold_start_s=cold.ready_s + cold.first_request_ms / 1000 if cold and cold.ready_s else None,
        gpus=figure(labels, "gpus"),
        price=figure(labels, "price"),
        watts=figure(labels, "watts"),
    )


def _whole_s(result: CapacityResult) -> float:
    """How long the workload lasts at the capacity."""
    workload = result.manifest.workload
    is_faster = result.axis.is_rate and result.axis.name == "time"
    return max(workload.requests / (result.capacity_rps or 1) if is_faster else workload.duration_s, 10)


def _of_steps(result: CapacityResult) -> tuple[float, tuple[tuple[float, float], ...]]:
    """A capacity of format 1 is a mean over an ordinary step. Longer ones only repeat the bursts that it has."""
    capacity_rps, level = result.capacity_rps or 1, result.levels["capacity"]
    confirming = [step for step in result.steps if step.role == "confirm" and step.level == level]
    searched = [step for step in result.steps if step.role == "search"] or confirming
    ordinary = min(searched, key=lambda step: abs(step.rate_rps - capacity_rps))
    window_s = min(step.duration_s for step in (ordinary, *confirming))
    if result.manifest.workload.speedup:
        window_s = min(window_s, result.manifest.workload.requests / capacity_rps)
    return window_s, _bursts((confirming or [ordinary])[0], window_s)


def _bursts(step: Step, window_s: float) -> tuple[tuple[float, float], ...]:
    timeline, (start_s, end_s) = step.timeline, step.measured_s or (0, step.duration_s)
    slice_s, starts_s = timeline.length_s / len(timeline.start_s), np.array(timeline.start_s)
    rates = np.array(timeline.offered_rps)[(starts_s >= start_s) & (starts_s + slice_s <= end_s)]
    widths = (width for width in (1, 2, 4, 8, 16) if width < len(rates) and 10 <= width * slice_s <= window_s / 2)
    peaks = {width * slice_s: float(np.convolve(rates, np.ones(width), "valid").max()) / width for width in widths}
    return tuple((round(length_s, 3), round(max(peak / step.rate_rps, 1), 4)) for length_s, peak in peaks.items())
