"""A whole search for each candidate of a bake-off, in turn."""

import time
from itertools import product
from pathlib import Path
from typing import Any

from replayer.analysis.results import CapacityResult
from replayer.capacity.command import capacity
from replayer.capacity.options import CAPACITY
from replayer.compare.configurations import MOST_CANDIDATES
from replayer.compare.options import LOAD_NAMES, VARY
from replayer.compare.progress import open_progress, places
from replayer.core.errors import InputError, NoAnswerError, ReplayerError, suggest
from replayer.core.labels import parse_labels
from replayer.core.options import Given
from replayer.core.settings import Candidate, Replica
from replayer.core.units import parse_duration
from replayer.replay.reread import open_search
from replayer.results.folder import has_manifest, is_finished
from replayer.runners.listener import Listener
from replayer.runners.options import CURRENCY, LABEL, SIMULATOR
from replayer.runners.settings import replica_keys, scenario_and_target
from replayer.traces.sources import Sources
from replayer.workload.scenario import Scenario

Searches = dict[str, dict[str, Any]]  # for each candidate's name, the options of `capacity`

_RANKING_S = 5.0


def _searches(workload: Sources, scenario: Scenario, given: Given) -> Searches:
    varied, searches, known = given.value(VARY) or {}, {}, [*LOAD_NAMES, *Replica.__struct_fields__]
    if not scenario.candidates and not varied:
        raise InputError(
            f"There is nothing to compare: {scenario.name} is not a saved result, and lists no 'candidates'. "
            "Add some, or use --vary, as in --vary gpu=a100,h100."
        )
    for key in (key for key in varied if key not in known):
        advice = f"--start has no {{{key}}} either." if given.get("start") else suggest(key, known)
        raise InputError(f"--vary {key}: this is not a workload flag or simulator key. {advice}")
    for candidate, values in product(scenario.candidates or [Candidate(name="")], product(*varied.values())):
        changes = dict(zip(varied, values, strict=True))
        name = " ".join([candidate.name, *(f"{key}={value}" for key, value in changes.items())]).strip()
        searches[name] = _search_options(candidate, changes, name, given)
        if len(searches) > MOST_CANDIDATES:
            raise InputError(f"That would take over {MOST_CANDIDATES} searches. Give --vary fewer values.")
        scenario_and_target(workload, CAPACITY.given(searches[name]))  # so that a mistake shows before hours are spent
    return searches


def _search_options(candidate: Candidate, changes: dict[str, Any], name: str, given: Given) -> dict[str, Any]:
    of_load = {key: value for key, value in changes.items() if key in LOAD_NAMES}
    of_replica = candidate.simulator | {key: value for key, value in changes.items() if key not in of_load}
    labels = (given.value(LABEL) or {}) | parse_labels(candidate.labels) | {"name": name, "varied": ", ".join(of_load)}
    own = {key: getattr(candidate, key) for key in ("url", "model", "tokenizer", "api_key_env", "dcgm_url")}
    options = {key: value for key, value in given.items() if key not in (VARY.name, CURRENCY.name)}
    options |= {key: value for key, value in own.items() if value} | of_load | {"label": labels}
    start = options.pop("start", None)
    start, has_server = start[0] if isinstance(start, list | tuple) else start, start or given.get("url")
    if candidate.url or (has_server and not candidate.simulator):
        if of_replica:
            raise InputError(f"{name}: settings of the simulator cannot change a server at a URL. Leave one out.")
        return options | {"virtual": None, "simulator": None, "start": None if candidate.url else start}
    if has_server:  # then --model names what is served there
        options["model"] = None
    return options | {"virtual": True, "url": None, "simulator": replica_keys(given.value(SIMULATOR)) | of_replica}


def search_each(
    workload: Sources, scenario: Scenario, given: Given, folder: Path, listener: Listener, *, resume: bool
) -> tuple[list[CapacityResult], list[str]]:
    """The results, and a warning for each search that could not begin. Real servers share the budget."""
    searches, budget_s = _searches(workload, scenario, given), parse_duration(scenario.search.budget or "0", "--budget")
    progress = open_progress(folder, (*searches, scenario.name, *scenario.slo_texts), resume=resume)
    folders = places(folder, searches)
    remote = [name for name, options in searches.items() if not options["virtual"]]
    least_s = budget_s / len(remote) / 2 if remote else 0
    results, failures, error_type = [], [], ReplayerError
    for name, options in searches.items():
        if is_finished(place := folders[name]):
            results.append(open_search(place))
            continue
        listener.note(f"Candidate {name}:")
        began, left_s = time.monotonic(), budget_s - min(0.05 * budget_s, _RANKING_S) - progress.spent_s
        if least_s and name in remote:  # a share of what is left, so that a search that overran is made up for
            options["budget"] = f"{max(left_s / len(remote[remote.index(name) :]), least_s):.3f}s"
        try:
            result = capacity(workload, out=place, resume=has_manifest(place), listener=listener, **options)
        except (InputError, NoAnswerError) as error:
            failures.append(f"{name} is not ranked. {error}")
            error_type = type(error)
            continue
        finally:
            progress.spent_s += time.monotonic() - began if name in remote else 0
            progress.save(folder)
        if result.steps and result.steps[-1].ending in ("worker_lost", "disk_full"):
            raise NoAnswerError(f"{name}: {result.warnings[0]} The finished searches are in {place.parent}.")
        if result.partial and not result.outage:
            listener.note(f"The finished searches are in {place.parent}. To go on, add --resume --out {folder}.")
            raise KeyboardInterrupt
        results.append(result)
    if not results:
        raise error_type(" ".join(failures))
    return results, failures
