"""What the descriptions of a run, a search and a stress matrix share."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import yaml

from replayer.analysis.results import Diagnosis, Measurement, Summary
from replayer.core.kinds import AUDIO, KINDS
from replayer.core.tables import PLANNED_ENDINGS
from replayer.core.units import format_duration, format_number
from replayer.report import reasons
from replayer.report.document import (
    INTERRUPTED,
    Block,
    Bullets,
    Chart,
    ChartRow,
    Document,
    Explanation,
    Only,
    Pairs,
    Spec,
    Text,
)
from replayer.report.wording import subject
from replayer.results.manifest import Manifest

_RUNS_A_ROW = 7  # what fits a printed page, which would otherwise cut through a picture
_TERMS = {
    "Good": "A request is good if it succeeds within every bound of the SLO.",
    "Fairness": "Jain's index of the share of good requests across groups.",
    "p99": "The value that 99 in 100 stay within. It describes successes; an SLO also counts each failure as a miss.",
    "TTFT": "Time to first token, counted from when the request was due, so that no wait is hidden.",
    "E2E": "End to end: from when the request was due to the end of its answer.",
    "ITL, TPOT": "Each gap between chunks of an answer; and a request's mean time for each token after its first.",
    "Throughput": "The requests that succeed each second.",
    "Goodput": "The good requests each second.",
    "Send lag, loop lag": "How late the load generator sent a request, and how long it was too busy to read. "
    "They measure this tool, not the server.",
    "Verdict": "Pass or fail; inconclusive with too few samples; invalid if the generator's own lag could have "
    "changed the answer.",
}
_LIVE_TERMS = {
    "First text, final text": "From a live session's start to its first text; and from its last audio to its end.",
    "Lag": "How far a session's text was behind the speaker, on average. It takes the words to be evenly spaced.",
}
_MODES = {
    "remote": "over HTTP",
    "embedded": "the simulated replica, over HTTP",
    "virtual": "the simulated replica, in virtual time",
    "imported": "by another tool, whose result was imported",
}


def document(
    result: Measurement,
    blocks: Sequence[Block | None],
    *,
    exit_code: int,
    appendix: Sequence[Block | None] = (),
    terms: Mapping[str, str] | None = None,
    **fields: Any,
) -> Document:
    """`blocks`, and then on the page what was measured and how. `exit_code` is that of a result that is whole."""
    manifest = result.manifest
    about: list[Block | None] = [reasons.start(result), Bullets("Notes", manifest.notes), *appendix]
    about += [Pairs(group, facts) for group, facts in _facts(manifest).items()]
    about.append(
        Text(yaml.safe_dump(_given(manifest.scenario), sort_keys=False, allow_unicode=True), "Scenario", "code")
    )
    summaries: Sequence[Summary] = [result] if result.kind == "run" else result.steps
    terms = {**(terms or {}), **_TERMS, **(_LIVE_TERMS if any("realtime" in each.kinds for each in summaries) else {})}
    unused = () if any(each.has_ttft for each in summaries) else ("TTFT", "ITL, TPOT")
    about.append(Pairs("What the terms mean", {term: text for term, text in terms.items() if term not in unused}))
    versions = ", ".join(f"{name} {version}" for name, version in manifest.versions.items())
    return Document(
        kind=result.kind.capitalize(),
        subject=subject(manifest),
        answer=result.answer,
        exit_code=INTERRUPTED if _was_interrupted(result) else 3 if result.partial else exit_code,
        simulated=result.simulated,
        lead=f"SLO: {', '.join(result.slo)}." if result.slo else "No SLO was set.",
        warnings=result.warnings,
        blocks=[*blocks, Only("page", about)],
        footer=f"Run at {manifest.created} with {versions}.",
        **fields,
    )


def _was_interrupted(result: Measurement) -> bool:
    if result.kind == "run":
        return result.ending == "interrupted"
    if result.kind == "capacity" and result.outage:
        return False
    ending = result.steps[-1].ending if result.steps else "complete"
    return ending == "interrupted" or (result.partial and ending in PLANNED_ENDINGS)


def explanation(title: str, diagnosis: Diagnosis | None) -> Explanation | None:
    return Explanation(title, diagnosis.finding, diagnosis.evidence, diagnosis.advice) if diagnosis else None


def timelines(
    runs: Mapping[str, Summary], *, simulated: bool, panels: Sequence[str] = ("p99 latency", "Requests/s")
) -> list[Block]:
    def draw(some: Mapping[str, Summary], panel: str, _: int) -> Spec:
        from replayer.report.charts.timeline import timeline_chart

        return timeline_chart(some, panel, simulated=simulated)

    named = [(name, run) for name, run in runs.items() if run.requests.planned > run.requests.not_sent]
    rows = (dict(named[i : i + _RUNS_A_ROW]) for i in range(0, len(named), _RUNS_A_ROW))
    return [
        ChartRow([Chart(f"{panel} against time", partial(draw, some, panel), resizes=False) for panel in panels])
        for some in rows
    ]


def timeline_section(title: str, runs: Mapping[str, Summary], *, simulated: bool) -> Only:
    note = "Latencies and failures are drawn at the time when their requests were due."
    if any(run.measured_s for run in runs.values()):
        note += " Where only a part was measured, that part is grey."
    charts = timelines(runs, simulated=simulated)
    return Only("page", [Text(note, title, "quiet"), *charts] if charts else [])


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
            "Started with": server.command,
            "Software": " ".join(filter(None, (server.dialect, server.version))),
            "Context": server.context_tokens and f"{server.context_tokens:,} tokens",
            "Simulator": server.simulator,
            "Its error on real GPUs": (error := server.simulator_error)
            and f"9 in 10 means are within a factor of {error.ttft:g} for TTFT, and {error.tpot:g} for TPOT",
            "Labels": manifest.labels,
        },
    }
    if client:
        groups["Client"] = {
            "API": client.api,
            "Transport": client.transport,
            "Timeout": format_duration(client.timeout_s),
            "Tokenizer": client.tokenizer,
            "Text of generated prompts": None if client.api in AUDIO else client.text,
            "Prompts": None if client.api in AUDIO else client.prompt_method,
            "Output length": None if client.api in KINDS else "pinned" if client.pins_output_length else "only capped",
            "Added to your requests": ", ".join(client.added_fields),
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
