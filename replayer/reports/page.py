"""A result, as one HTML page that needs nothing outside itself."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from replayer.analysis.results import CapacityResult, Manifest, Result, RunResult, Summary
from replayer.core.text import printable
from replayer.core.units import format_duration, format_number
from replayer.reports import tables
from replayer.reports.charts.curve import latency_chart, throughput_chart
from replayer.reports.charts.drawing import Spec, svg
from replayer.reports.charts.frame import NARROW_PX, WIDE_PX
from replayer.reports.charts.timeline import PANELS, timeline_chart
from replayer.reports.wording import NOT_FOUND, labelled, latency, percent, span, subject
from replayer.reports.zones import marks_rps

_STEPS_A_SHEET = 7  # what fits a printed page, which would otherwise cut through a picture
_MODES = {
    "remote": "over HTTP",
    "embedded": "the simulated replica, over HTTP",
    "virtual": "the simulated replica, in virtual time",
}


@dataclass(frozen=True)
class Figure:
    """A key figure."""

    name: str
    value: str
    unit: str = ""
    remark: str = ""


def page(result: Result) -> str:
    templates = Environment(
        loader=PackageLoader("replayer.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["printable"] = printable
    templates.filters["labelled"] = lambda title: labelled(title, simulated=result.simulated)
    manifest = result.manifest
    return templates.get_template(f"{result.kind}.html").render(
        result=result,
        subject=subject(manifest),
        facts=_facts(manifest),
        scenario=yaml.safe_dump(_given(manifest.scenario), sort_keys=False, allow_unicode=True),
        **(_run(result) if isinstance(result, RunResult) else _capacity(result)),
    )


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
    return {"figures": figures, "tables": tables.run_tables(result), "timelines": _timelines(sent, result.simulated)}


def _capacity(result: CapacityResult) -> dict[str, Any]:
    remarks = {
        "capacity": "The most that meets the SLO",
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
        return [Markup(svg(build(result, width_px))) for width_px in (WIDE_PX, NARROW_PX)] if result.curve else []

    steps = result.steps
    deciding = [step for step in steps if step.role == "confirm" or step.verdict in ("fail", "invalid")] or steps
    named = {
        f"Step {s.number}: {format_number(s.level)}{'/s' * result.axis.is_rate}, {tables.step_outcome(s)}": s
        for s in steps
    }
    return {
        "figures": figures,
        "latency_chart": both_widths(latency_chart),
        "throughput_chart": both_widths(throughput_chart),
        "findings": tables.findings(result),
        "tables": [
            *tables.at_capacity(result),
            tables.curve(result),
            tables.steps(result),
            tables.by_step(((step, tables.checks(step)) for step in deciding), "SLO checks of the deciding steps"),
            tables.by_step(((step, tables.failures(step)) for step in steps), "Failures"),
        ],
        "doubts": [f"Step {step.number}: {step.reasons[0]}" for step in steps if step.verdict == "invalid"],
        "timelines": _timelines(named, result.simulated),
    }


def _timelines(runs: Mapping[str, Summary], simulated: bool) -> list[dict[str, Markup]]:
    named = list(runs.items())
    sheets = (dict(named[i : i + _STEPS_A_SHEET]) for i in range(0, len(named), _STEPS_A_SHEET))
    return [{p: Markup(svg(timeline_chart(sheet, p, simulated=simulated))) for p in PANELS} for sheet in sheets]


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
            "Seed": manifest.seed,
            "Fingerprint": workload.fingerprint,
        },
        "Server": {
            "Model": server.model,
            "Driven": _MODES[server.mode],
            "Address": ", ".join(server.urls),
            "Software": " ".join(filter(None, (server.dialect, server.version))),
            "Context": server.context_tokens and f"{server.context_tokens:,} tokens",
            "Simulator": server.simulator,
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
