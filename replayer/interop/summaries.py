"""Other tools' summaries, which have figures but no requests: one load, or several that make a curve."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import msgspec

from replayer.core.records import FORMAT, Origin, Result
from replayer.core.slo import Slo
from replayer.core.units import format_duration, format_number
from replayer.traces.peers.record import PEERS, PeerSummary

Verdict = Literal["pass", "fail", "inconclusive"]
Along = Literal["rate_rps", "concurrency", "throughput_rps"]
_UNLIKE_LENGTHS = 1.25


class SummaryPoint(PeerSummary, frozen=True, kw_only=True):
    verdict: Verdict | None = None  # with an SLO
    reasons: list[str]


class SummaryManifest(Origin, frozen=True, kw_only=True):
    name: str
    labels: dict[str, str]


class SummaryResult(Result, frozen=True, kw_only=True):
    described_by: ClassVar[str] = "interop.page:describe_summary"

    format: int = FORMAT
    kind: Literal["summary"] = "summary"
    simulated: bool = False
    answer: str
    verdict: Verdict | None  # the best of the points'
    slo: list[str]
    along: Along  # the key that orders the curve
    curve: list[SummaryPoint]
    one_curve: bool  # the points are of one model, tool and workload
    notes: list[str]
    manifest: SummaryManifest


def judge_summaries(
    summaries: list[PeerSummary], name: str, slos: Sequence[Slo], labels: dict[str, str]
) -> SummaryResult:
    along = _along(summaries)
    curve = sorted((_judged(each, slos) for each in summaries), key=lambda point: getattr(point, along) or 0)
    best_first: tuple[Verdict, ...] = ("pass", "inconclusive", "fail")
    peers = " and ".join(dict.fromkeys(PEERS[point.peer] for point in curve))
    notes = [
        f"These are the figures of {peers}, counted from when each request was sent. The file does not list all its "
        "requests, so they cannot be checked, replayed, compared or gated.",
        *dict.fromkeys(_FOR_REQUESTS[point.peer] for point in curve),
    ]
    if unlike := _unlike(curve):
        notes.append(f"The loads differ in {unlike}, so they are not points of one curve.")
    return SummaryResult(
        answer=f"Summary only, from {peers}: {_answer(curve, slos)}",
        verdict=next((verdict for verdict in best_first if any(point.verdict == verdict for point in curve)), None),
        slo=list(map(str, slos)),
        along=along,
        curve=curve,
        one_curve=not unlike,
        notes=notes,
        manifest=SummaryManifest(name=name, labels={key: value for key, value in labels.items() if value}),
    )


_FOR_REQUESTS = {
    "vllm": "vllm bench saves its requests with --save-detailed.",
    "sglang": "SGLang's bench_serving saves its requests with --output-details.",
    "guidellm": "GuideLLM saves all its requests unless it is asked to sample them.",
    "aiperf": "AIPerf saves its requests in profile_export.jsonl with --export-level records.",
}


def load_text(point: PeerSummary) -> str:
    parts = [f"{format_number(point.rate_rps)} requests/s"] if point.rate_rps else []
    parts += [f"concurrency {point.concurrency:,}"] if point.concurrency else []
    return ", ".join(parts) or "no stated limit"


def _along(summaries: list[PeerSummary]) -> Along:
    """What the user varied, if every load has it."""
    stated: tuple[Along, ...] = ("rate_rps", "concurrency")
    for key in stated:
        values = {getattr(each, key) for each in summaries}
        if None not in values and len(values) >= min(2, len(summaries)):
            return key
    return "throughput_rps"


def _unlike(curve: list[SummaryPoint]) -> str:
    found = [name for name in ("model", "peer") if len({getattr(point, name) for point in curve}) > 1]
    for side in "input", "output":
        means = [mean for point in curve if (mean := getattr(point, f"mean_{side}_tokens"))]
        if means and max(means) > _UNLIKE_LENGTHS * min(means):
            found.append(f"{side} length")
    return " and ".join(found).replace("peer", "tool")


def _judged(summary: PeerSummary, slos: Sequence[Slo]) -> SummaryPoint:
    checks = [(*_check(summary, slo), slo) for slo in slos]
    worst_first: tuple[Verdict, ...] = ("fail", "inconclusive", "pass")
    verdict = next((verdict for verdict in worst_first if any(check[0] == verdict for check in checks)), None)
    reasons = [f"{slo}: {why}." for found, why, slo in checks if found == verdict != "pass"]
    return SummaryPoint(**msgspec.structs.asdict(summary), verdict=verdict, reasons=reasons)


def _check(summary: PeerSummary, slo: Slo) -> tuple[Verdict, str]:
    """A percentile that the file lacks lies between those that it has."""
    failed = summary.failed or 0
    sent = summary.succeeded + failed
    if slo.scope:
        return "inconclusive", "a summary has no clients or tenants"
    if slo.metric == "errors" and summary.failed is None:
        return "inconclusive", "the file does not say how many requests failed"
    # As in a run, a failure misses every bound on latency.
    if failed > slo.allowed_misses(sent):
        return "fail", f"{failed:,} of {sent:,} requests failed"
    if slo.metric == "errors":
        return "pass", ""
    stated: dict[str, float] = getattr(summary, f"{slo.metric}_ms", {})
    percentiles = {100 if name == "max" else float(name[1:]): ms for name, ms in stated.items() if name != "mean"}
    for percentile, ms in sorted(percentiles.items(), reverse=True):
        if percentile <= slo.percentile and ms > 1000 * slo.bound_s:
            return "fail", f"p{percentile:g} is {format_duration(ms / 1000)}"
    needed = min(100, slo.percentile * sent / max(summary.succeeded, 1))
    if not any(percentile >= needed - 1e-9 and ms <= 1000 * slo.bound_s for percentile, ms in percentiles.items()):
        return "inconclusive", "the file has no percentile that settles it"
    if summary.succeeded < slo.least_samples and slo.metric != "itl":
        return "inconclusive", f"it needs {slo.least_samples:,} requests, and there are {summary.succeeded:,}"
    return "pass", ""


def _answer(curve: list[SummaryPoint], slos: Sequence[Slo]) -> str:
    passed = [point for point in curve if point.verdict == "pass"]
    best = max(passed or curve, key=lambda point: point.throughput_rps or 0)
    outcome = f"{format_number(best.throughput_rps)} requests/s (load: {load_text(best)})"
    if name := next((name for name in ("p99", "p50", "mean") if name in best.ttft_ms), None):
        outcome += f", with {name} TTFT {format_duration(best.ttft_ms[name] / 1000)}"
    if best.failed:
        outcome += f"; {best.failed:,} of {best.succeeded + best.failed:,} requests failed"
    if len(curve) == 1:
        verdicts = {
            "pass": "It meets the SLO.",
            "fail": "It misses the SLO.",
            "inconclusive": "Whether it meets the SLO is inconclusive.",
        }
        return " ".join([f"{outcome}.", *([verdicts[best.verdict]] if best.verdict else []), *best.reasons[:1]])
    if not slos:
        return f"of {len(curve):,} loads, the highest throughput was {outcome}."
    if passed:
        return f"{len(passed):,} of {len(curve):,} loads met the SLO. Of those, the highest throughput was {outcome}."
    return f"none of {len(curve):,} loads is shown to meet the SLO. At the lowest load, {curve[0].reasons[0]}"
