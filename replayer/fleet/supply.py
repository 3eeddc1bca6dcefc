"""What one replica can do, from a search."""

import math

import numpy as np

from replayer.analysis.results import CapacityResult, Step
from replayer.core.labels import figure
from replayer.fleet.terms import Supply


def of_search(result: CapacityResult, source: str, utilization: float | None) -> Supply:
    """With no `utilization`, it runs at its watermark."""
    assert result.capacity_rps and result.capacity_interval_rps and result.watermark_rps
    server, labels = result.manifest.server, result.manifest.labels
    replicas, (low, high) = len(server.urls) or 1, result.capacity_interval_rps
    utilization = utilization or round(result.watermark_rps / result.capacity_rps, 6)
    rate_rps = result.capacity_rps * utilization
    confirming = [step for step in result.steps if step.role == "confirm" and step.level == result.levels["capacity"]]
    sound = [step for step in result.steps if step.verdict == "pass" and step.role != "warm-up" and step.rate_rps]
    # The nearest step at or above that load, so that its latency errs high.
    near = min(
        sound or confirming, key=lambda step: (step.rate_rps < 0.95 * rate_rps, abs(math.log(step.rate_rps / rate_rps)))
    )
    load, latency_s, means = near.server, (near.e2e_ms.mean or 0) / 1000, near.lengths.mean
    kv_tokens = None
    if server.simulator:
        kv_tokens = server.simulator["kv_blocks"] * server.simulator["block_tokens"]
    elif load and load.kv_usage_mean and load.running_mean:
        kv_tokens = load.running_mean / replicas * ((means.input or 0) + (means.output or 0) / 2) / load.kv_usage_mean
    # Longer steps, and further laps of a trace, only repeat the bursts that one ordinary step has.
    searched = [step for step in result.steps if step.role == "search"] or confirming
    ordinary = min(searched, key=lambda step: abs(step.rate_rps - rate_rps / utilization))
    window_s = min(ordinary.duration_s, *(step.duration_s for step in confirming))
    if result.manifest.workload.speedup:
        window_s = min(window_s, result.manifest.workload.requests / result.capacity_rps)
    tokens, cold = result.tokens_per_s["capacity"], server.cold_start
    return Supply(
        source=source,
        simulated=result.simulated,
        capacity_rps=result.capacity_rps / replicas,
        capacity_interval_rps=(low / replicas, high / replicas),
        utilization=utilization,
        window_s=window_s,
        bursts=_bursts(confirming[0], window_s),
        slo=tuple(result.slo),
        model=server.model,
        dialect=server.dialect or ("vllm" if server.simulator else None),
        latency_s=latency_s,
        in_flight=rate_rps / replicas * latency_s,
        waiting=load.waiting_mean / replicas if load and load.waiting_mean is not None else None,
        kv_usage=load.kv_usage_mean if load else None,
        input_tokens=tokens.input and tokens.input / result.capacity_rps,
        output_tokens=tokens.output and tokens.output / result.capacity_rps,
        prefix_hit_rate=near.prefix_hits.planned if near.prefix_hits else 0.0,
        attempts_per_success=near.attempts_per_success or 1,
        kv_tokens=kv_tokens,
        slots=server.slots or (server.simulator or {}).get("max_num_seqs"),
        cold_start_s=cold.ready_s + cold.first_request_ms / 1000 if cold and cold.ready_s else None,
        gpus=figure(labels, "gpus"),
        price=figure(labels, "price"),
        watts=figure(labels, "watts"),
    )


def _bursts(step: Step, window_s: float) -> tuple[tuple[float, float], ...]:
    timeline, (start_s, end_s) = step.timeline, step.measured_s or (0, step.duration_s)
    slice_s, starts_s = timeline.length_s / len(timeline.start_s), np.array(timeline.start_s)
    rates = np.array(timeline.offered_rps)[(starts_s >= start_s) & (starts_s + slice_s <= end_s)]
    widths = (width for width in (1, 2, 4, 8, 16) if width < len(rates) and 10 <= width * slice_s <= window_s / 2)
    peaks = {width * slice_s: float(np.convolve(rates, np.ones(width), "valid").max()) / width for width in widths}
    return tuple((round(length_s, 3), round(max(peak / step.rate_rps, 1), 4)) for length_s, peak in peaks.items())
