"""The `gate` command."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from replayer.analysis.results import Measurement
from replayer.compare.comparable import SAME_SHARE, adjusted_share, mismatch, text_warnings
from replayer.core.errors import InputError, NoAnswerError, refuse_unused
from replayer.core.options import Given, pick
from replayer.core.server_command import parse_command, refuse_unfilled
from replayer.core.settings import Target
from replayer.core.slo import parse_slos
from replayer.core.tables import PLANNED_ENDINGS
from replayer.gate.checks import Checks, ServerRuns
from replayer.gate.live import gate_servers
from replayer.gate.options import GATE, LIVE_ONLY, SIDES, Rules
from replayer.gate.page import checks_table, remarks_table
from replayer.gate.result import ROLES, GateResult, gate_result
from replayer.gate.statistics import StepRows
from replayer.replay.reread import open_result, steps_of
from replayer.report.files import save_result
from replayer.results.folder import ResultSource, choose_folder, step_folder
from replayer.results.store import load_run
from replayer.runners.listener import Listener
from replayer.runners.options import SLO
from replayer.runners.settings import scenario_and_target
from replayer.traces.sources import Sources


@GATE.declares
def gate(
    baseline: ResultSource | None = None,
    candidate: ResultSource | None = None,
    *,
    workload: Sources | None = None,
    out: str | Path | None = None,
    listener: Listener | None = None,
    **options: Any,
) -> GateResult:
    """May this release go out? Give two results or, with `workload`, two servers' URLs or commands."""
    given, listener = GATE.given(options), listener or Listener()
    if workload is None:
        refuse_unused((each.name for each in LIVE_ONLY if given.get(each.name)), "is only for a gate with --workload")
        if baseline is None or candidate is None:
            raise InputError("Name two saved results: the baseline, and then the candidate.")
        result = _gate_results((baseline, candidate), given)
        folder = choose_folder(out, "gate", Path(candidate).stem)
    else:
        (urls, start), (other_urls, other_start) = _servers([baseline, candidate], given)
        with_url = Given((*GATE.options, *pick(Target, "url")), {**given, "url": urls})
        scenario, target = scenario_and_target(workload, with_url, start=start)
        other = replace(target, urls=other_urls, start=other_start, model=given.get("candidate_model") or target.model)
        rules, folder = given.read(Rules), choose_folder(out, "gate", scenario.name)
        result = gate_servers(scenario, (target, other), rules, folder, listener)
    save_result(result, folder, listener)
    return result


@GATE.declares
def assert_gate(
    baseline: ResultSource | None = None, candidate: ResultSource | None = None, **options: Any
) -> GateResult:
    """For a test: as `gate`, but anything other than a pass raises an AssertionError that lists the checks."""
    __tracebackhide__ = True
    result = gate(baseline, candidate, **options)
    if result.verdict != "pass":
        tables = checks_table(result), remarks_table(result)
        rows = (row for table in tables if table.rows for row in (table.columns, *table.rows))
        raise AssertionError("\n".join([result.answer, *(" | ".join(row) for row in rows)]))
    return result


def _servers(named: Sequence[ResultSource | None], given: Given) -> list[tuple[tuple[str, ...], tuple[str, ...]]]:
    """Each side's URL, or else its command."""
    texts = (str(each) for each in named if each is not None)
    sides: list[tuple[tuple[str, ...], tuple[str, ...]]]
    sides = [((), parse_command(text, "--start")) if "{port}" in text else ((text,), ()) for text in texts]
    sides += [((), words) for words in given.value(SIDES) or ()]
    if len(sides) != 2:
        raise InputError(f"A gate needs two servers, and got {len(sides)}. Give each as a URL, or with --start.")
    for _, words in sides:
        refuse_unfilled(words)
    return sides


def _gate_results(sources: Sequence[ResultSource], given: Given) -> GateResult:
    if any(isinstance(source, str) and "://" in source for source in sources):
        raise InputError("To gate two servers, add --workload. Without it, name two saved results.")
    rules = given.read(Rules)
    baseline, candidate = results = [open_result(source, given.value(SLO) or ()) for source in sources]
    names = [os.fspath(source) for source in sources]
    for role, name, result in zip(ROLES, names, results, strict=True):
        if flaw := _flaw(result):
            raise NoAnswerError(f"The {role}, {name}, is {flaw} Run it again.")
    if why := _mismatch(baseline, candidate):
        raise InputError(f"{names[0]} and {names[1]} cannot be compared: {why}.")
    if "noise" not in given and all(result.manifest.server.mode == "virtual" for result in results):
        rules = replace(rules, noise=0)
    servers = list(map(_sound_runs, results))
    checks = Checks(servers, parse_slos(candidate.slo), rules).all()
    warnings = text_warnings(result.manifest for result in results)
    if baseline.manifest.seed != candidate.manifest.seed and any(check.more for check in checks):
        warnings.append(
            "The two results have different seeds. Make both with one --seed: then they play the same requests, "
            "and the gate needs far fewer to decide."
        )
    return gate_result(servers, names, checks, baseline.slo, warnings)


def _flaw(result: Measurement) -> str | None:
    if result.partial:
        return f"partial. {result.warnings[0] if result.warnings else result.answer}"
    if result.kind == "capacity":
        return f"invalid. {result.answer}" if result.finding in ("generator_limit", "unfinished") else None
    if result.verdict == "invalid":
        return f"invalid. {result.reasons[0] if result.kind == 'run' else result.answer}"
    return None


def _mismatch(baseline: Measurement, candidate: Measurement) -> str | None:
    if baseline.simulated != candidate.simulated:
        return "one is simulated and the other measured"
    if why := mismatch(baseline, candidate):
        return why
    before, after = adjusted_share(baseline.manifest), adjusted_share(candidate.manifest)
    if abs(before - after) > SAME_SHARE:
        return (
            f"{before:.1%} of the requests were too long for the context in one, and {after:.1%} in the other. "
            "Make both with the same --context-tokens"
        )
    return None


def _sound_runs(result: Measurement) -> ServerRuns:
    folder = Path(result)
    runs = [
        StepRows(step, load_run(folder if result.kind == "run" else step_folder(folder, step.number)))
        for step in steps_of(result)
        if step.role not in ("warm-up", "probe") and step.verdict != "invalid" and step.ending in PLANNED_ENDINGS
    ]
    return ServerRuns(result.manifest, runs, result if result.kind == "capacity" else None)
