"""A saved result, to a simulated replica that behaves like its server."""

from collections.abc import Mapping
from pathlib import Path
from statistics import median
from typing import Any

import msgspec
import numpy as np
import yaml

from replayer.analysis.calibration import CalibrateResult, Recording, capacity_rps, compare, fit
from replayer.analysis.manifest import Manifest
from replayer.analysis.summary import analyse
from replayer.core.errors import InputError, NoAnswerError
from replayer.core.records import FORMAT
from replayer.core.settings import Replica
from replayer.core.slo import parse_slos
from replayer.core.store import load_run
from replayer.core.units import format_number
from replayer.experiments.capacity import reread_capacity
from replayer.experiments.folder import saved_steps
from replayer.workload.validate import convert

_NEAR_THE_LIMIT = ("refine", "confirm")


def _recordings(folder: Path, manifest: Manifest) -> tuple[list[Recording], list[Recording]]:
    """Those to fit, and those to check on: the steps nearest the capacity, or else every other one, or a half."""
    steps = [(place, facts) for place, facts in saved_steps(folder) if facts.role != "warm-up"]
    runs = [(f"Step {facts.number}", facts.role, load_run(place)) for place, facts in steps]
    found = []
    for name, role, run in [("Run", "search", load_run(folder))] if manifest.kind == "run" else runs:
        if (summary := analyse(run, ()).summary).requests.ok and summary.verdict != "invalid":
            oks = np.flatnonzero(run.rows["measured"] & (run.rows["outcome"] == "ok"))
            found.append((role in _NEAR_THE_LIMIT, Recording(name, run, range(oks[0], oks[-1] + 1))))
    if not found:
        raise NoAnswerError(f"{folder} has no valid run with a success, so there is nothing to fit.")
    if len(found) == 1:
        run, ids = found[0][1].run, found[0][1].chosen
        return [Recording("First half", run, ids[: len(ids) // 2])], [
            Recording("Second half", run, ids[len(ids) // 2 :])
        ]
    if len({near for near, _ in found}) == 1:
        found = [(bool(i % 2), recording) for i, (_, recording) in enumerate(found)]
    return [each for near, each in found if not near], [each for near, each in found if near]


def calibrate(folder: Path, manifest: Manifest, known: Mapping[str, Any]) -> CalibrateResult:
    """`known` are settings of the replica that need not be guessed."""
    server, slos = manifest.server, parse_slos(manifest.slo)
    if len(server.urls) > 1:
        raise InputError(f"{folder} measured {len(server.urls)} replicas at once. Calibrate on a run against one.")
    stated = {"model": server.model, "max_model_len": server.context_tokens, "max_num_seqs": server.slots}
    fitted, held_out = _recordings(folder, manifest)
    replica = fit(fitted, convert(stated | dict(known), Replica))
    steps = [compare(each, replica, fitted=i < len(fitted)) for i, each in enumerate(fitted + held_out)]
    errors = [
        abs((step.simulated_ms[name] or 0) / measured - 1)
        for step in steps[len(fitted) :]
        for name, measured in step.measured_ms.items()
        if measured
    ]
    answer = f"On what it was not fitted to, the simulated replica's latencies are off by a median {median(errors):.1%}"
    measured = simulated = None
    trusted = median(errors) <= 0.3
    found = reread_capacity(folder, manifest, slos) if manifest.kind == "capacity" and manifest.axis.is_rate else None
    if found and (measured := found.capacity_rps):
        simulated = capacity_rps(held_out, replica, slos, measured)
        # A search reports the low side of its interval, so even a perfect replica comes out above it.
        low, high = found.capacity_interval_rps or (measured, measured)
        trusted &= abs(simulated / measured - 1) <= 0.25 or low <= simulated <= high
        answer += (
            f", and its capacity is {format_number(simulated)} requests/s where {format_number(measured)} was measured "
            f"({simulated / measured - 1:+.1%}; the measured interval is {format_number(low)} to {format_number(high)})"
        )
    return CalibrateResult(
        format=FORMAT,
        answer=f"{answer}." + " That is too far off to rely on: measure longer, or state its limits." * (not trusted),
        trusted=trusted,
        simulator=replica,
        latency_error=round(median(errors), 4),
        measured_capacity_rps=measured,
        simulated_capacity_rps=simulated,
        capacity_error=round(simulated / measured - 1, 4) if simulated and measured else None,
        steps=steps,
    )


def replica_text(calibration: CalibrateResult) -> str:
    """What `--simulator FILE` reads, and a scenario can hold."""
    plain, settings = msgspec.to_builtins(Replica()), msgspec.to_builtins(calibration.simulator)
    changed = {key: value for key, value in settings.items() if value != plain[key]}
    return f"# {calibration.answer}\n" + yaml.safe_dump({"format": FORMAT, "simulator": changed}, sort_keys=False)
