"""A saved result, in the terms of another load generator."""

from pathlib import Path

from replayer.analysis.conclude import marked
from replayer.analysis.results import Measurement
from replayer.core.records import FORMAT
from replayer.core.units import format_duration
from replayer.replay.reread import runs_of
from replayer.replay.restate import DEFINITIONS, RestatedResult, RestatedRun, flattened, restate
from replayer.traces.peers.record import PEERS


def in_terms_of(result: Measurement, folder: Path, peer: str) -> RestatedResult:
    terms, origin = DEFINITIONS[peer], result.manifest.scenario.get("imported", {})
    own = origin.get("peer") == peer
    window_s = origin["window_s"] if own else None
    runs, warnings = [], list(result.warnings)
    for step, run in runs_of(result, folder):
        place = {"step": step.number, "role": step.role, "level": step.level, "case": step.case} if step else {}
        runs.append(RestatedRun(figures=restate(run, terms, window_s), **place))  # type: ignore[arg-type]
    if result.kind == "run":
        p99_ms = flattened(runs[0].figures)[terms.place(terms.latencies[0], "p99")]
        summary = "no TTFT was measured" if p99_ms is None else f"p99 TTFT is {format_duration(p99_ms / 1000)}"
        summary += f", and {result.requests.ok:,} of {result.requests.planned:,} requests succeeded"
        warnings += result.reasons[:1] if result.verdict == "invalid" else []
    else:
        summary = f"here are the {len(runs):,} steps"
        if stopped := [str(step.number) for step in result.steps if step.partial]:
            warnings.append(f"Stopped early, and so without its slowest requests: step {', '.join(stopped)}.")
    inexact = [] if own else list(terms.inexact)
    if not window_s:
        inexact.append("Rates are over the time from the first measured request to the last one's end.")
    if origin and not own:
        inexact.append(f"The timings are those that {PEERS[origin['peer']]} took. What its file lacks is null.")
    return RestatedResult(
        format=FORMAT,
        kind="restated",
        simulated=result.simulated,
        answer=marked(result.simulated, f"In the terms of {PEERS[peer]}, {summary}."),
        definitions=peer,
        notes=list(terms.differences),
        inexact=[*inexact, "Goodput is not restated."],
        warnings=warnings,
        runs=runs,
    )
