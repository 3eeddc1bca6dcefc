"""The `compare` command."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from replayer.compare.comparable import mismatch
from replayer.compare.configurations import configurations
from replayer.compare.entry import Entry
from replayer.compare.options import COMPARE, SEARCH_ONLY, VARY
from replayer.compare.ranking import rank
from replayer.compare.result import CompareResult
from replayer.compare.searches import search_each
from replayer.compare.tuning import Tuning
from replayer.core.errors import InputError, refuse_unused
from replayer.core.options import Given
from replayer.core.server_command import placeholders
from replayer.core.units import DEFAULT_CURRENCY
from replayer.replay.reread import open_result
from replayer.report.files import save_result
from replayer.results.folder import ResultSource, choose_folder, is_result
from replayer.runners.listener import Listener
from replayer.runners.options import CURRENCY, SLO, STARTS
from replayer.runners.settings import scenario_and_target
from replayer.traces.sources import Sources


@COMPARE.declares
def compare(
    *results: Any,
    out: str | Path | None = None,
    resume: bool = False,
    listener: Listener | None = None,
    **options: Any,
) -> CompareResult:
    """Ranks results. Given one workload, it first finds the capacity of its candidates and `vary` values."""
    given, listener = COMPARE.given(options), listener or Listener()
    currency = given.value(CURRENCY) or DEFAULT_CURRENCY
    if not results:
        raise InputError("Name the results to compare, or a scenario that lists candidates.")
    if len(results) == 1 and _is_workload(workload := results[0]):
        ranking, folder = _measure(workload, given, currency, out, listener, resume=resume)
    else:
        unused = [each.name for each in SEARCH_ONLY if given.get(each.name)] + (["resume"] if resume else [])
        refuse_unused(unused, "is for comparing candidates on a workload, and cannot change saved results")
        entries = _entries(results, given.value(SLO) or ())
        folder = choose_folder(out, "compare", Path(results[0]).stem)
        ranking = rank(entries, currency)
    save_result(ranking, folder, listener)
    return ranking


def _measure(
    workload: Sources, given: Given, currency: str, out: str | Path | None, listener: Listener, *, resume: bool
) -> tuple[CompareResult, Path]:
    if resume and out is None:
        raise InputError("--resume needs --out, the folder of the comparison to go on with.")
    commands = given.value(STARTS) or [()]
    scenario, target = scenario_and_target(workload, given, start=commands[0])
    folder = Path(out) if resume and out else choose_folder(out, "compare", scenario.name)
    if not commands[1:] and not placeholders(commands[0])[1:]:
        found, failures = search_each(workload, scenario, given, folder, listener, resume=resume)
        return rank(_entries(found), currency, failures), folder
    if scenario.candidates:
        raise InputError(f"{scenario.name} lists candidates, and --start gives others. Leave one of them out.")
    swept = configurations(commands, given.value(VARY) or {})
    return Tuning(scenario, target, swept, folder, listener, resume=resume).run(currency), folder


def _is_workload(source: Any) -> bool:
    # A list is most likely of results, which have to be given one by one.
    return not is_result(source) if isinstance(source, str | os.PathLike) else not isinstance(source, list | tuple)


def _entries(sources: Sequence[ResultSource], slo: Sequence[str] = ()) -> list[Entry]:
    entries, seen = list[Entry](), Counter[str]()
    for source in sources:
        result, path = open_result(source, slo), os.fspath(source)
        if result.kind == "stress":
            raise InputError(f"{path} is a stress matrix, which has no single figure to rank. Use `replayer gate`.")
        if entries:
            first, varied = entries[0].result, result.manifest.labels.get("varied")
            meant = varied.split(", ") if varied and varied == first.manifest.labels.get("varied") else ()
            if why := mismatch(first, result, meant):
                raise InputError(f"{os.fspath(sources[0])} and {path} cannot be compared: {why}.")
        name = result.manifest.labels.get("name") or Path(result).resolve().name
        seen[name] += 1
        entries.append(Entry(f"{name} ({seen[name]})" if seen[name] > 1 else name, result))
    return entries
