"""A result as Prometheus text, for a Pushgateway or node_exporter's textfile collector."""

import re
from collections.abc import Iterator
from typing import get_args

from msgspec.structs import asdict
from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector

from replayer.analysis.results import CapacityResult, Measurement, Summary, Verdict
from replayer.analysis.samples import tidy
from replayer.core.text import escaped

_HELP = {
    "verdict": "1 for the verdict that was given.",
    "finding": "1 for how the search ended.",
    "partial": "1 if the measurement ended early.",
    "requests": "Measured requests, by how they ended.",
    "duration_seconds": "The time over which requests were offered.",
    "offered_requests_per_second": "The rate at which requests were offered.",
    "throughput_requests_per_second": "The rate of successful requests.",
    "goodput_requests_per_second": "The rate of successful requests within every bound of the SLO.",
    "attainment_ratio": "The share of requests within every bound of the SLO.",
    "tokens_per_second": "Tokens per second, as the server counted them.",
    "ttft_seconds": "Time from when a successful request was due to its first token.",
    "itl_seconds": "The gaps between the chunks of an answer.",
    "tpot_seconds": "A successful request's mean time for each token after its first.",
    "e2e_seconds": "Time from when a successful request was due to its last token.",
    "queue_seconds": "Time in the server's queue, as the server reported it.",
    "send_lag_seconds": "Time from when a request was due to when it was sent.",
    "slo_met": "1 if this SLO passed.",
    "capacity_requests_per_second": "The highest rate that met the SLO.",
    "capacity_bound_requests_per_second": "The ends of the capacity's interval.",
    "level": "Capacity, knee, saturation and watermark, for a search that raised something other than the rate.",
    "knee_requests_per_second": "The rate at which p99 latency starts to climb.",
    "saturation_requests_per_second": "The highest rate at which the server completes requests.",
    "watermark_requests_per_second": "The highest rate that is safe to run at, with headroom.",
}

Sample = tuple[str, dict[str, str], float | None]


class _Fixed(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


def prometheus_text(result: Measurement) -> bytes:
    """What was not measured has no series."""
    manifest = result.manifest
    common = {"workload": manifest.workload.name, "model": manifest.server.model}
    common["simulated"] = str(result.simulated).lower()
    for key, text in manifest.labels.items():
        name = "label_" + re.sub(r"[^a-z0-9_]", "_", key)
        while name in common:
            name += "_"
        common[name] = text
    families = {name: Metric(f"replayer_{name}", text, "gauge") for name, text in _HELP.items()}
    for name, labels, value in _samples(result):
        if value is not None:
            texts = {key: escaped(text).replace("\r", "\\r") for key, text in (common | labels).items()}
            families[name].add_sample(families[name].name, texts, float(value))
    registry = CollectorRegistry()
    registry.register(_Fixed([family for family in families.values() if family.samples]))
    return generate_latest(registry)


def _samples(result: Measurement) -> Iterator[Sample]:
    if result.kind == "run":
        yield from _of_run(result)
        return
    yield "partial", {}, result.partial
    if result.kind == "stress":
        yield from _verdict(result.verdict)
    else:
        yield "finding", {"finding": result.finding}, 1
        yield from _marks(result)
    for step in result.steps:
        place = {"step": str(step.number), "role": step.role} | ({"case": step.case} if step.case else {})
        if step.role != "warm-up":
            yield from ((name, place | labels, value) for name, labels, value in _of_run(step))


def _marks(result: CapacityResult) -> Iterator[Sample]:
    if not result.axis.raises_rate:
        yield from (("level", {"mark": mark, "axis": result.axis.name}, at) for mark, at in result.levels.items())
        return
    for mark in "capacity", "knee", "saturation", "watermark":
        yield f"{mark}_requests_per_second", {}, getattr(result, f"{mark}_rps")
    for bound, rate in zip(("low", "high"), result.capacity_interval_rps or (), strict=False):
        yield "capacity_bound_requests_per_second", {"bound": bound}, rate


def _verdict(verdict: Verdict) -> Iterator[Sample]:
    return (("verdict", {"verdict": each}, each == verdict) for each in get_args(Verdict))


def _of_run(run: Summary) -> Iterator[Sample]:
    yield from _verdict(run.verdict)
    yield "partial", {}, run.partial
    yield from (("requests", {"outcome": key}, n) for key, n in asdict(run.requests).items() if key != "planned")
    yield "duration_seconds", {}, run.duration_s
    for rate in "offered", "throughput", "goodput":
        yield f"{rate}_requests_per_second", {}, getattr(run, f"{rate}_rps")
    yield "attainment_ratio", {}, run.attainment
    yield from (("tokens_per_second", {"side": side}, rate) for side, rate in asdict(run.tokens_per_s).items())
    for metric in "ttft", "itl", "tpot", "e2e", "queue", "send_lag":
        for statistic, ms in asdict(getattr(run, f"{metric}_ms")).items():
            yield f"{metric}_seconds", {"statistic": statistic}, ms and tidy(ms / 1000)
    yield from (("slo_met", {"slo": check.slo}, check.verdict == "pass") for check in run.checks)
