"""May this release go out?"""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from msgspec.structs import replace

from replayer.analysis.results import Measurement
from replayer.compare.alike import adjusted_share, other_slo, other_workload
from replayer.core.errors import InputError, NoAnswerError, refuse_unused
from replayer.core.settings import NOT_FOR_A_GATE
from replayer.core.slo import parse_slos
from replayer.core.tables import PLANNED_ENDINGS
from replayer.core.units import parse_share
from replayer.gate import figures
from replayer.gate.checks import Checks, Side
from replayer.gate.figures import Played
from replayer.gate.live import gate_servers
from replayer.gate.page import gate_junit, gate_markdown, gate_page, gate_tables
from replayer.gate.result import GateResult, gate_result
from replayer.gate.rules import Rules, parse_rules
from replayer.replay.reread import reread, trials_of
from replayer.report.files import result_json, save
from replayer.results.folder import choose_folder, find_result, step_folder
from replayer.results.store import load_run
from replayer.runners.listener import Listener
from replayer.runners.settings import CapacityOptions, given_options, settings, several

_NOISE = 0.01


def gate(
    baseline: str | Path,
    candidate: str | Path,
    *,
    workload: str | Path | None = None,
    candidate_model: str | None = None,
    tolerance: Mapping[str, str | float] | Sequence[str] | str | None = None,
    require: Sequence[str] | str | None = None,
    skip: Sequence[str] | str | None = None,
    noise: float | str | None = None,
    out: str | Path | None = None,
    listener: Listener | None = None,
    **options: Unpack[CapacityOptions],
) -> GateResult:
    """Two saved results or, with `workload`, two URLs at which the same plans are played."""
    listener, given = listener or Listener(), given_options(options, CapacityOptions)
    noise = None if noise is None else parse_share(noise, "--noise")
    tolerances = tolerance if isinstance(tolerance, Mapping) else several(tolerance)
    rules = parse_rules(tolerances, several(require), several(skip), _NOISE if noise is None else noise)
    allowed = {"slo"} if workload is None else given.keys() - set(NOT_FOR_A_GATE)
    unused = (name for name, value in given.items() if value and name not in allowed)
    refuse_unused(unused, f"has no part in a gate {'with' if workload else 'without'} --workload")
    folder = choose_folder(out, "gate", Path(str(workload or candidate)).stem)
    if workload is None:
        result = _of_results((baseline, candidate), several(given.get("slo")), rules, noise)
    else:
        scenario, target = settings(workload, given | {"url": str(baseline)}, CapacityOptions)
        targets = (
            target,
            replace(target, urls=(str(candidate),), model=candidate_model or target.model),
        )
        result = gate_servers(scenario, targets, rules, folder, listener)
    makers: dict[str, Any] = {
        "result.json": result_json,
        "junit.xml": gate_junit,
        "gate.md": gate_markdown,
        "report.html": gate_page,
    }
    save({name: partial(make, result) for name, make in makers.items()}, folder, listener)
    return result


def assert_gate(baseline: str | Path, candidate: str | Path, **options: Any) -> GateResult:
    """For a test: as `gate`, but anything other than a pass raises an AssertionError that lists the checks."""
    __tracebackhide__ = True
    result = gate(baseline, candidate, **options)
    if result.verdict != "pass":
        rows = (row for table in gate_tables(result)[:2] for row in (table.columns, *table.rows) if any(row))
        raise AssertionError("\n".join([result.answer, *(" | ".join(row) for row in rows)]))
    return result


def _of_results(paths: Sequence[str | Path], slo: Sequence[str], rules: Rules, noise: float | None) -> GateResult:
    if any("://" in str(path) for path in paths):
        raise InputError("To gate two servers, add --workload. Without it, name two saved results.")
    results, sides = [], []
    for name, path in zip(("baseline", "candidate"), paths, strict=True):
        folder, manifest = find_result(path)
        slos = parse_slos(slo or manifest.slo)
        results.append(result := reread(folder, manifest, slos))
        if why := _unsound(result):
            raise NoAnswerError(f"The {name}, {path}, is {why} Run it again.")
        steps = [trials_of(folder, manifest, slos)[0].step] if result.kind == "run" else result.steps
        sound = (
            s
            for s in steps
            if s.role not in ("warm-up", "probe") and s.verdict != "invalid" and s.ending in PLANNED_ENDINGS
        )
        played = [Played(s, load_run(folder if result.kind == "run" else step_folder(folder, s.number))) for s in sound]
        sides.append(Side(manifest, played, result if result.kind == "capacity" else None))
    shares = [adjusted_share(result.manifest) for result in results]
    why = other_workload(results[0], results[1]) or other_slo(*results)
    if results[0].simulated != results[1].simulated:
        why = "one is simulated and the other measured"
    elif not why and abs(shares[0] - shares[1]) > 0.002:
        why = f"{shares[0]:.1%} against {shares[1]:.1%} was too long for the context. Give both one --context-tokens"
    if why:
        raise InputError(f"{paths[0]} and {paths[1]} cannot be compared: {why}.")
    if noise is None and all(side.manifest.server.mode == "virtual" for side in sides):
        rules = dataclasses.replace(rules, noise=0)
    checks = Checks(sides, slos, rules, figures.strain(slos)).all()
    warnings = []
    if results[0].manifest.seed != results[1].manifest.seed and any(check.more for check in checks):
        warnings.append("The seeds differ. With one seed both sides play the same requests, and far fewer decide.")
    return gate_result(sides, list(map(str, paths)), checks, results[0].slo, warnings)


def _unsound(result: Measurement) -> str | None:
    if result.partial:
        return f"partial: {result.warnings[0] if result.warnings else result.answer}"
    spoiled = (
        result.finding in ("generator_limit", "unfinished")
        if result.kind == "capacity"
        else result.verdict == "invalid"
    )
    return f"invalid: {result.reasons[0] if result.kind == 'run' else result.answer}" if spoiled else None
