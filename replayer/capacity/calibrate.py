"""A saved result, to a simulated replica that behaves like its server."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from msgspec import field

from replayer.analysis.samples import Columns, tidy
from replayer.analysis.summary import analyse
from replayer.capacity.comparison import Comparison
from replayer.capacity.find import reread_capacity, stated_by
from replayer.capacity.fit import fit_engine
from replayer.capacity.recording import Recording
from replayer.capacity.stored import load_conclusion
from replayer.capacity.twin import EngineTwin
from replayer.core.convert import convert
from replayer.core.errors import InputError, NoAnswerError
from replayer.core.outcome import Outcome
from replayer.core.records import FORMAT, Origin, Record, Result
from replayer.core.settings import Replica
from replayer.core.slo import Slo, parse_slos
from replayer.core.units import format_number
from replayer.results.folder import saved_steps
from replayer.results.manifest import Manifest
from replayer.results.store import load_run

_FEWEST = 20
_FIT_REQUESTS, _CHECK_REQUESTS = 5_000, 20_000


class StepFit(Record, frozen=True, kw_only=True):
    name: str
    fitted: bool
    rate_rps: float | None
    measured_ms: dict[str, float | None]  # ttft_p50, ttft_p99, e2e_p50 and e2e_p99
    simulated_ms: dict[str, float | None]


class CalibrateResult(Result, frozen=True, kw_only=True):
    described_by = "capacity.page:describe_calibration"

    format: int
    kind: str = "calibrate"
    simulated: bool = True
    answer: str
    trusted: bool
    simulator: Replica
    latency_error: float | None  # the median over the figures of the steps that were not fitted
    measured_capacity_rps: float | None
    simulated_capacity_rps: float | None
    capacity_error: float | None
    steps: list[StepFit]
    manifest: Origin = field(default_factory=Origin)


def _first(recording: Recording, count: int) -> Recording:
    """As if the run had ended when the next request was due."""
    rows = recording.run.rows
    if count >= len(rows):
        return recording
    end_s = float(rows["due_s"].nsmallest(count + 1).max())
    outcomes = rows["outcome"].astype(str).mask(rows["end_s"] > end_s, Outcome.UNFINISHED.value)
    outcomes = outcomes.mask(rows["due_s"] > end_s, Outcome.NOT_SENT.value)
    times = {
        "end_s": rows["end_s"].clip(upper=end_s),
        "first_token_s": rows["first_token_s"].mask(rows["first_token_s"] > end_s),
    }
    return replace(
        recording, run=replace(recording.run, rows=rows.assign(outcome=outcomes.astype("category"), **times))
    )


def _recordings(folder: Path, manifest: Manifest) -> list[Recording]:
    spoiled = load_conclusion(folder).spoiled
    steps = [(place, facts) for place, facts in saved_steps(folder) if facts.role != "warm-up"]
    found = [Recording(f.number, f.role, f.level, load_run(place)) for place, f in steps if f.number not in spoiled]
    found = [Recording(0, "case", 0, load_run(folder))] if manifest.kind == "run" else found
    found = [each for each in found if each.columns.ok.any() and analyse(each.run, ()).summary.verdict != "invalid"]
    if not found:
        raise NoAnswerError(f"{folder} has no valid run with a success, so there is nothing to fit.")
    return [_first(each, _CHECK_REQUESTS).as_counted() for each in found]


def _step_fit(name: str, recording: Recording, twin: EngineTwin, part: slice, *, fitted: bool) -> StepFit:
    seen, chosen = recording.columns, np.zeros(recording.columns.size, bool)
    chosen[part] = seen.ok[part]

    def figures(columns: Columns) -> dict[str, float | None]:
        named = {metric: columns.measured(metric)[chosen] for metric in ("ttft", "e2e")}
        known = {metric: seconds[~np.isnan(seconds)] for metric, seconds in named.items()}
        return {
            f"{m}_p{p}": tidy(1000 * np.percentile(s, p)) if len(s) else None
            for m, s in known.items()
            for p in (50, 99)
        }

    predicted = Columns(twin.play(recording.plan), np.ones(seen.size, bool))
    rate_rps = tidy(recording.plan.rate_rps)
    return StepFit(
        name=name, fitted=fitted, rate_rps=rate_rps, measured_ms=figures(seen), simulated_ms=figures(predicted)
    )


def calibrate(folder: Path, manifest: Manifest, known: Mapping[str, Any]) -> CalibrateResult:
    """`known` are settings of the replica that need not be guessed."""
    server, slos = manifest.server, parse_slos(manifest.slo)
    if server.replicas > 1:
        raise InputError(f"{folder} measured {server.replicas} replicas at once. Calibrate on a run against one.")
    stated = stated_by(server, simulated=manifest.simulated)
    recordings = _recordings(folder, manifest)
    held_out = [each for each in recordings if each.role != "probe"][1::2] or recordings[-1:]
    half = recordings[0].columns.size // 2
    fitted = [each for each in recordings if each not in held_out] or [_first(recordings[0], half)]
    if sum(each.columns.ok.sum() for each in fitted) < _FEWEST:
        raise NoAnswerError(f"Calibration needs {_FEWEST} successful requests to fit, and others to check. Run longer.")
    twin = fit_engine(fitted, convert(stated | dict(known), Replica), 1e9, requests=_FIT_REQUESTS)
    if len(recordings) == 1:
        halves = ("First half", slice(half), True), ("Second half", slice(half, None), False)
        steps = [_step_fit(name, recordings[0], twin, part, fitted=used) for name, part, used in halves]
    else:
        steps = [_step_fit(f"Step {r.number}", r, twin, slice(None), fitted=r in fitted) for r in fitted + held_out]
    error = median(
        abs((step.simulated_ms[name] or 0) / measured - 1)
        for step in steps
        for name, measured in step.measured_ms.items()
        if measured and not step.fitted
    )
    answer = f"On what it was not fitted to, the simulated replica's latencies are off by a median {error:.1%}"
    measured = simulated = None
    trusted = error <= 0.3
    found = reread_capacity(folder, manifest, slos) if manifest.kind == "capacity" and manifest.axis.is_rate else None
    if found and (measured := found.capacity_rps):
        simulated = float(f"{measured * _slowdown(held_out, twin, slos):.4g}")
        low, high = found.search_interval or (measured, measured)
        trusted &= abs(simulated / measured - 1) <= 0.25 or low <= simulated <= high
        answer += (
            f", and its capacity is about {format_number(simulated)} requests/s where {format_number(measured)} was "
            f"measured ({simulated / measured - 1:+.1%})"
        )
    advice = "" if trusted else " That is too far off to rely on: measure longer, or state its limits."
    return CalibrateResult(
        format=FORMAT,
        answer=f"{answer}.{advice}",
        trusted=trusted,
        simulator=twin.replica,
        latency_error=round(error, 4),
        measured_capacity_rps=measured,
        simulated_capacity_rps=simulated,
        capacity_error=round(simulated / measured - 1, 4) if simulated and measured else None,
        steps=steps,
    )


def _slowdown(recordings: Sequence[Recording], twin: EngineTwin, slos: Sequence[Slo]) -> float:
    """How much slower than the twin the server was, where requests came nearest their bounds."""
    matches = [match for each in recordings for match in map(Comparison(each, twin, slos).match, slos) if match]
    weights = [match.weight + 1e-9 for match in matches]
    return float(np.exp(np.average([match.log_slowdown for match in matches], weights=weights))) if matches else 1.0
