"""Any saved result, computed afresh from its rows."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from replayer.analysis.results import CapacityResult, Measurement, Step, Summary
from replayer.capacity.find import reread_capacity
from replayer.core.errors import InputError
from replayer.core.slo import Slo, parse_slos
from replayer.core.tables import Run
from replayer.replay.run import reread_run
from replayer.replay.stress import reread_stress
from replayer.results.folder import ResultSource, find_result, step_folder
from replayer.results.manifest import Manifest
from replayer.results.store import load_run


def open_result(source: ResultSource, slo: Sequence[str] = ()) -> Measurement:
    """A result in memory as it is, or a saved one. With `slo`, it is judged again."""
    if isinstance(source, Measurement) and not slo:
        return source
    folder, manifest = find_result(source)
    return reread(folder, manifest, parse_slos(slo or manifest.slo))


def reread(folder: Path, manifest: Manifest, slos: Sequence[Slo]) -> Measurement:
    if manifest.kind == "run":
        return reread_run(folder, manifest, slos).saved_in(folder)
    if manifest.kind == "capacity":
        return reread_capacity(folder, manifest, slos).saved_in(folder)
    return reread_stress(folder, manifest, slos).saved_in(folder)


def steps_of(result: Measurement) -> list[Step]:
    """A run counts as one step."""
    if result.kind != "run":
        return result.steps
    summary = {name: getattr(result, name) for name in Summary.__struct_fields__}
    return [Step(**summary, number=1, role="case", level=1, case="run", rate_rps=result.offered_rps or 0.0)]


def open_search(source: ResultSource) -> CapacityResult:
    if (result := open_result(source)).kind != "capacity":
        path = source if isinstance(source, str | Path) else result.folder
        raise InputError(f"{path} is a result of {result.kind}. Name a result of `replayer capacity`.")
    return result


def saved_capacity(source: ResultSource) -> CapacityResult:
    """A search that found the highest rate."""
    result = open_search(source)
    path = source if isinstance(source, str | Path) else result.folder
    if not result.axis.raises_rate:
        raise InputError(
            f"{path} holds a search that raised {result.axis.name} and not the rate, so it does not say how many "
            "requests/s a replica can take. Search again with --scale-by time, and with no --concurrency."
        )
    if result.partial:
        raise InputError(f"{path} holds a search that did not finish. Finish it with `replayer capacity --resume`.")
    if result.capacity_rps is None:
        raise InputError(f"{path} holds no capacity. {result.answer}")
    return result


def runs_of(result: Measurement, folder: Path) -> Iterator[tuple[Step | None, Run]]:
    """One at a time, and without the warm-up."""
    if result.kind == "run":
        yield None, load_run(folder)
    else:
        yield from ((s, load_run(step_folder(folder, s.number))) for s in result.steps if s.role != "warm-up")
