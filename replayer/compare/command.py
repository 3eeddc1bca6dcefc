"""The `compare` command."""

import os
import re
import time
from collections import Counter
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

from replayer.analysis.results import CapacityResult
from replayer.capacity.command import capacity
from replayer.capacity.options import CAPACITY
from replayer.compare.comparable import mismatch
from replayer.compare.options import COMPARE, LOAD_NAMES, SEARCH_ONLY, VARY
from replayer.compare.ranking import Entry, rank
from replayer.compare.result import CompareResult
from replayer.core.errors import InputError, NoAnswerError, ReplayerError, refuse_unused
from replayer.core.labels import parse_labels
from replayer.core.options import Given
from replayer.core.settings import Candidate
from replayer.core.units import DEFAULT_CURRENCY, parse_duration
from replayer.replay.reread import open_result
from replayer.report.files import save_result
from replayer.results.folder import ResultSource, choose_folder, free_name, is_result
from replayer.runners.listener import Listener
from replayer.runners.options import CURRENCY, LABEL, SIMULATOR, SLO
from replayer.runners.settings import replica_keys, scenario_and_target
from replayer.traces.sources import Sources
from replayer.workload.scenario import Scenario

Searches = dict[str, dict[str, Any]]  # for each candidate's name, the options of `capacity`

_MOST_CANDIDATES = 64
_RANKING_S = 5.0


@COMPARE.declares
def compare(
    *results: Any, out: str | Path | None = None, listener: Listener | None = None, **options: Any
) -> CompareResult:
    """Ranks results. Given one workload, it first finds the capacity of each of its candidates and `vary` values."""
    given, listener = COMPARE.given(options), listener or Listener()
    currency = given.value(CURRENCY) or DEFAULT_CURRENCY
    if not results:
        raise InputError("Name the results to compare, or a scenario that lists candidates.")
    if len(results) == 1 and _is_workload(workload := results[0]):
        scenario = scenario_and_target(workload, given)[0]
        searches, folder = _searches(workload, scenario, given), choose_folder(out, "compare", scenario.name)
        budget_s = parse_duration(scenario.search.budget or "0", "--budget")
        found, failures = _search_each(workload, searches, budget_s, folder / "candidates", listener)
        entries = _entries(found)
    else:
        unused = (each.name for each in SEARCH_ONLY if given.get(each.name))
        refuse_unused(unused, "is for comparing candidates on a workload, and cannot change saved results")
        entries, failures = _entries(results, given.value(SLO) or ()), []
        folder = choose_folder(out, "compare", Path(results[0]).stem)
    ranking = rank(entries, currency, failures)
    save_result(ranking, folder, listener)
    return ranking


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


def _searches(workload: Sources, scenario: Scenario, given: Given) -> Searches:
    varied, searches = given.value(VARY) or {}, {}
    if not scenario.candidates and not varied:
        raise InputError(
            f"There is nothing to compare: {scenario.name} is not a saved result, and lists no 'candidates'. "
            "Add some, or use --vary, as in --vary gpu=a100,h100."
        )
    for candidate, values in product(scenario.candidates or [Candidate(name="")], product(*varied.values())):
        changes = dict(zip(varied, values, strict=True))
        name = " ".join([candidate.name, *(f"{key}={value}" for key, value in changes.items())]).strip()
        searches[name] = _search_options(candidate, changes, name, given)
        if len(searches) > _MOST_CANDIDATES:
            raise InputError(f"That would take over {_MOST_CANDIDATES} searches. Give --vary fewer values.")
        scenario_and_target(workload, CAPACITY.given(searches[name]))  # so that a mistake shows before hours are spent
    return searches


def _search_options(candidate: Candidate, changes: dict[str, Any], name: str, given: Given) -> dict[str, Any]:
    of_load = {key: value for key, value in changes.items() if key in LOAD_NAMES}
    of_replica = candidate.simulator | {key: value for key, value in changes.items() if key not in of_load}
    labels = (given.value(LABEL) or {}) | parse_labels(candidate.labels) | {"name": name, "varied": ", ".join(of_load)}
    own = {key: getattr(candidate, key) for key in ("url", "model", "tokenizer", "api_key_env", "dcgm_url")}
    options = {key: value for key, value in given.items() if key not in (VARY.name, CURRENCY.name)}
    options |= {key: value for key, value in own.items() if value} | of_load | {"label": labels}
    if candidate.url or (given.get("url") and not candidate.simulator):
        if of_replica:
            raise InputError(f"{name}: settings of the simulator cannot change a server at a URL. Leave one out.")
        return options | {"virtual": None, "simulator": None}
    if given.get("url"):  # then --model names what is served there
        options["model"] = None
    return options | {"virtual": True, "url": None, "simulator": replica_keys(given.value(SIMULATOR)) | of_replica}


def _search_each(
    workload: Sources, searches: Searches, budget_s: float, folder: Path, listener: Listener
) -> tuple[list[CapacityResult], list[str]]:
    """The results, and a warning for each search that could not begin. Real servers share the budget."""
    remote = [name for name, options in searches.items() if not options["virtual"]]
    least_s = budget_s / len(remote) / 2 if remote else 0
    left_s = budget_s - min(0.05 * budget_s, _RANKING_S)
    results, failures, error_type = [], [], ReplayerError
    for name, options in searches.items():
        place = free_name(folder, re.sub(r"[^\w.=-]+", "-", name).strip("-.")[:60] or "candidate")
        listener.note(f"Candidate {name}:")
        began = time.monotonic()
        if least_s and name in remote:  # a share of what is left, so that a search that overran is made up for
            options["budget"] = f"{max(left_s / len(remote[remote.index(name) :]), least_s):.3f}s"
        try:
            result = capacity(workload, out=place, listener=listener, **options)
        except (InputError, NoAnswerError) as error:
            failures.append(f"{name} is not ranked. {error}")
            error_type = type(error)
            continue
        finally:
            left_s -= time.monotonic() - began if name in remote else 0
        if result.steps and result.steps[-1].ending in ("worker_lost", "disk_full"):
            raise NoAnswerError(f"{name}: {result.warnings[0]} The finished searches are in {folder}.")
        if result.partial and not result.outage:
            listener.note(f"The finished searches are in {folder}. To rank them, give them to `replayer compare`.")
            raise KeyboardInterrupt
        results.append(result)
    if not results:
        raise error_type(" ".join(failures))
    return results, failures
