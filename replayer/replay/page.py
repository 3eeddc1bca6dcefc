"""A result, as one HTML page that needs nothing outside itself."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import yaml
from markupsafe import Markup

from replayer.analysis.results import CapacityResult, Result, RunResult, StressResult, Summary
from replayer.capacity import page as capacity
from replayer.capacity.charts import latency_chart, throughput_chart
from replayer.core.units import format_duration, format_number
from replayer.replay import stress_page as matrix
from replayer.report import reasons, tables
from replayer.report.charts.drawing import Spec, svg
from replayer.report.charts.frame import NARROW_PX, WIDE_PX
from replayer.report.charts.timeline import timeline_chart
from replayer.report.html import Figure, render
from replayer.report.wording import NOT_FOUND, latency, percent, span, subject
from replayer.report.zones import marks_rps
from replayer.results.manifest import Manifest

_STEPS_A_SHEET = 7  # what fits a printed page, which would otherwise cut through a picture
_MODES = {
    "remote": "over HTTP",
    "embedded": "the simulated replica, over HTTP",
    "virtual": "the simulated replica, in virtual time",
    "imported": "by another tool, whose result was imported",
}


def page(result: Result) -> str:
    manifest = result.manifest
    own = _run(result) if result.kind == "run" else _capacity(result) if result.kind == "capacity" else _stress(result)
    return render(
        f"{result.kind}.html",
        simulated=result.simulated,
        result=result,
        subject=subject(manifest),
        facts=_facts(manifest),
        scenario=yaml.safe_dump(_given(manifest.scenario), sort_keys=False, allow_unicode=True),
        start=reasons.start(result),
        **own,
    )


def _why(result: RunResult | CapacityResult) -> dict[str, Any] | None:
    if not (about := reasons.explained(result)):
        alone: dict[str, Any] = {
            "where": "",
            "diagnosis": result.diagnosis,
            "tables": [],
            "pictures": [],
            "slowest": tables.Table("", [], []),
        }
        return alone if result.diagnosis else None
    where, summary = about
    sent = summary.requests.planned > summary.requests.not_sent
    return {
        "where": where,
        "diagnosis": result.diagnosis,
        "tables": [reasons.split(summary, result.latency_budget, where), reasons.server(summary, where)],
        "pictures": _timelines(
            {"": summary} if sent else {}, result.simulated, ("p99 latency", "Requests") if where else ()
        ),
        "slowest": reasons.slowest(summary, where),
    }


def _stress(result: StressResult) -> dict[str, Any]:
    steps = {step.number: step for step in result.steps}
    worst = {c.name: min((steps[n] for n in c.steps), key=lambda step: step.attainment or 0) for c in result.cases}
    passed = [case for case in result.cases if case.verdict == "pass"]
    steady = [
        case.offered_rps[0] for case in passed if case.offered_rps and case.name in ("low", "normal", "peak", "growth")
    ]
    return {
        "figures": [
            Figure("Verdict", result.verdict, remark="Of the worst case"),
            Figure("Cases passed", f"{len(passed)} of {len(result.cases)}"),
            Figure("Highest rate held", format_number(max(steady)), "requests/s", "In every repeat")
            if steady
            else Figure("Highest rate held", NOT_FOUND),
            Figure("Runs", str(sum(len(case.steps) for case in result.cases))),
        ],
        "tables": matrix.stress_tables(result),
        "diagnoses": matrix.diagnoses(result),
        "details": [
            tables.steps(result),
            tables.by_step(((step, tables.failures(step)) for step in result.steps), "Failures"),
        ],
        "meanings": {case.name: matrix.CASES[case.name] for case in result.cases},
        "timelines": _timelines(
            {f"{name}: step {step.number}": step for name, step in worst.items()}, result.simulated
        ),
    }


def _run(result: RunResult) -> dict[str, Any]:
    counts = result.requests
    good = f"{percent(result.attainment)} of requests were good" if result.attainment is not None else ""
    figures = [
        Figure("Verdict", result.verdict, remark=f"{counts.ok:,} of {counts.planned:,} succeeded"),
        Figure("p99 TTFT", latency(result.ttft_ms.p99), remark=f"median {latency(result.ttft_ms.p50)}"),
        Figure("p99 E2E", latency(result.e2e_ms.p99), remark=f"median {latency(result.e2e_ms.p50)}"),
        Figure("Goodput", format_number(result.goodput_rps), "requests/s", good),
    ]
    sent = {"": result} if counts.planned > counts.not_sent else {}
    timelines = _timelines(sent, result.simulated)
    return {"figures": figures, "tables": tables.run_tables(result), "timelines": timelines, "why": _why(result)}


def _capacity(result: CapacityResult) -> dict[str, Any]:
    remarks = {
        "capacity": "The most that meets the SLO, bursts included"
        if result.meaning == "whole_workload"
        else "In format 1",
        "knee": "Where p99 starts to climb",
        "saturation": "The most the server completes",
        "watermark": f"Run here: {format_number(100 * result.headroom)}% headroom",
    }
    if result.capacity_interval:
        remarks["capacity"] += (
            f": {'roughly' if result.confirmed else 'unconfirmed,'} {span(*result.capacity_interval)}"
        )
    figures = [
        Figure(name.capitalize(), NOT_FOUND)
        if rate is None
        else Figure(name.capitalize(), format_number(rate), "requests/s", remarks[name])
        if name == "saturation"
        else Figure(name.capitalize(), format_number(result.levels[name]), result.axis.unit, remarks[name])
        for name, rate in marks_rps(result).items()
    ]

    def both_widths(build: Callable[[CapacityResult, int], Spec]) -> list[Markup]:
        # A wide chart shrunk to a phone cannot be read.
        return (
            [Markup(svg(build(result, width_px))) for width_px in (WIDE_PX, NARROW_PX)]
            if result.curve or result.estimated_curve
            else []
        )

    steps = result.steps
    deciding = [
        step for step in steps if step.level and (step.role == "confirm" or step.verdict in ("fail", "invalid"))
    ] or steps
    unit = "/s" if result.axis.is_rate else ""
    loads = {step.number: format_number(step.level) + unit if step.level else step.role for step in steps}
    named = {f"Step {step.number}: {loads[step.number]}, {tables.step_outcome(step)}": step for step in steps}
    return {
        "figures": figures,
        "latency_chart": both_widths(latency_chart),
        "throughput_chart": both_widths(throughput_chart),
        "evidence": capacity.evidence(result),
        "causes": capacity.causes(result),
        "findings": tables.findings(result),
        "why": _why(result),
        "tables": [
            reasons.tiers(result),
            *tables.at_capacity(result),
            tables.curve(result),
            tables.steps(result),
            tables.by_step(((step, tables.checks(step)) for step in deciding), "SLO checks of the deciding steps"),
            tables.by_step(((step, tables.failures(step)) for step in steps), "Failures"),
        ],
        "doubts": [f"Step {step.number}: {step.reasons[0]}" for step in steps if step.verdict == "invalid"],
        "timelines": _timelines(named, result.simulated),
    }


def _timelines(
    runs: Mapping[str, Summary], simulated: bool, panels: Sequence[str] = ("p99 latency", "Requests/s")
) -> list[dict[str, Markup]]:
    named = list(runs.items())
    sheets = (dict(named[i : i + _STEPS_A_SHEET]) for i in range(0, len(named), _STEPS_A_SHEET))
    return [
        {p: Markup(svg(timeline_chart(sheet, p, simulated=simulated))) for p in panels} for sheet in sheets if panels
    ]


def _facts(manifest: Manifest) -> dict[str, dict[str, str]]:
    workload, server, client = manifest.workload, manifest.server, manifest.client
    groups: dict[str, dict[str, Any]] = {
        "Workload": {
            "Name": workload.name,
            "Description": manifest.scenario.get("description"),
            "Requests": f"{workload.requests:,} over {format_duration(workload.duration_s)}",
            "Mean rate": workload.rate_rps and f"{format_number(workload.rate_rps)} requests/s",
            "Speed": workload.speedup and f"{format_number(workload.speedup)} times the recorded speed",
            "Adjusted rows": {reason: count for reason, count in workload.adjusted.items() if count},
            "Seed": None if server.mode == "imported" else manifest.seed,
            "Fingerprint": workload.fingerprint,
        },
        "Server": {
            "Model": server.model,
            "Driven": _MODES[server.mode],
            "Address": ", ".join(server.urls),
            "Software": " ".join(filter(None, (server.dialect, server.version))),
            "Context": server.context_tokens and f"{server.context_tokens:,} tokens",
            "Simulator": server.simulator,
            "Labels": manifest.labels,
        },
    }
    if client:
        groups["Client"] = {
            "API": client.api,
            "Transport": client.transport,
            "Timeout": format_duration(client.timeout_s),
            "Tokenizer": client.tokenizer,
            "Prompts": client.prompt_method,
            "Output length": "pinned" if client.pins_output_length else "only capped",
            "Extra body": client.extra_body and json.dumps(client.extra_body, ensure_ascii=False),
        }

    def text(value: object) -> str:
        return ", ".join(f"{key}: {item}" for key, item in value.items()) if isinstance(value, dict) else str(value)

    return {
        group: {name: text(value) for name, value in facts.items() if value not in (None, "", {})}
        for group, facts in groups.items()
    }


def _given(value: Any) -> Any:
    """Without the keys that were left unset."""
    if isinstance(value, dict):
        return {key: _given(item) for key, item in value.items() if item is not None}
    return [_given(item) for item in value] if isinstance(value, list | tuple) else value
