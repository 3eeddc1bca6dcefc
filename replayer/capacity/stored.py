"""A search's own files: its conclusion, its twin, and the results that format 1 stored."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import yaml
from msgspec.structs import asdict, replace

from replayer.analysis.results import CapacityResult, Tokens
from replayer.analysis.trial import Trial
from replayer.capacity.conclusion import Conclusion
from replayer.capacity.result import capacity_result
from replayer.core.convert import convert
from replayer.core.settings import Replica
from replayer.core.slo import Slo
from replayer.core.units import four_digits
from replayer.results.folder import read_record
from replayer.results.manifest import Manifest
from replayer.results.store import replacing
from replayer.workload.load import read_settings
from replayer.workload.scenario import FORMAT as SCENARIO_FORMAT

_CONCLUSION, _REPLICA = "conclusion.json", "replica.yaml"


def _write(path: Path, text: bytes) -> None:
    # A full disk must not cost the answer, which is still printed.
    with suppress(OSError), replacing(path) as draft:
        draft.write_bytes(text)


def save_conclusion(folder: Path, found: Conclusion) -> None:
    _write(folder / _CONCLUSION, msgspec.json.encode(found) + b"\n")


def load_conclusion(folder: Path) -> Conclusion:
    return read_record(folder / _CONCLUSION, Conclusion) if (folder / _CONCLUSION).exists() else Conclusion()


def replica_text(replica: Replica, remark: str) -> str:
    """What `--simulator FILE` reads, and a scenario can hold."""
    plain, settings = msgspec.to_builtins(Replica()), msgspec.to_builtins(replica)
    changed = {key: value for key, value in settings.items() if value != plain[key]}
    document = {"format": SCENARIO_FORMAT} | ({} if replica.max_num_queued_reqs is None else {"replica_format": 2})
    return f"# {remark}\n" + yaml.safe_dump({**document, "simulator": changed}, sort_keys=False)


def save_replica(folder: Path, replica: Replica, remark: str) -> None:
    _write(folder / _REPLICA, replica_text(replica, remark).encode())


def load_replica(folder: Path) -> Replica | None:
    path = folder / _REPLICA
    return convert(read_settings(path, "simulator"), Replica) if path.is_file() else None


def centred(result: CapacityResult, folder: Path) -> CapacityResult:
    """With the estimate that is as likely too high as too low. A capacity errs low by more in a noisier search."""
    found, rate_rps = load_conclusion(folder), result.capacity_rps
    if not (found.centre and rate_rps and result.axis.is_rate and found.level == rate_rps) or found.holds:
        return result
    centre, tokens = four_digits(found.centre), result.tokens_per_s["capacity"]
    tokens = Tokens(**{side: each and each * centre / rate_rps for side, each in asdict(tokens).items()})
    levels, tokens_per_s = result.levels | {"capacity": centre}, result.tokens_per_s | {"capacity": tokens}
    return replace(result, capacity_rps=centre, levels=levels, tokens_per_s=tokens_per_s).saved_in(folder)


def format_1_result(
    folder: Path, manifest: Manifest, slos: Sequence[Slo], trials: Sequence[Trial], *, finished: bool
) -> CapacityResult:
    """Its figures are those that it stored. Under other SLOs, or with none stored, they are read off its steps."""
    if not (folder / "result.json").exists():
        result = capacity_result(manifest, slos, trials, Conclusion(), finished=finished)
        return replace(result, confirmed=False)
    kept = read_record(folder / "result.json", CapacityResult)
    if {str(slo) for slo in slos} == set(kept.slo):
        return replace(kept, manifest=manifest)
    knee = (level, kept.knee_metric or "") if (level := kept.levels["knee"]) else None
    return capacity_result(
        manifest, slos, trials, Conclusion(knee=knee, saturation_rps=kept.saturation_rps), finished=finished
    )
