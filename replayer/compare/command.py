"""Which accelerator or configuration gives the most per dollar?"""

import re
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, Unpack

import msgspec

from replayer.capacity.command import capacity
from replayer.compare.alike import other_slo, other_workload
from replayer.compare.page import compare_page
from replayer.compare.ranking import CompareResult, Entry, rank
from replayer.core.errors import InputError, NoAnswerError, ReplayerError, refuse_unused, suggest
from replayer.core.labels import parse_labels
from replayer.core.settings import Candidate, Replica
from replayer.core.slo import parse_slos
from replayer.core.units import parse_duration
from replayer.replay.reread import reread, trials_of
from replayer.report.files import result_json, save
from replayer.results.folder import choose_folder, find_result, free_name, is_result
from replayer.runners.listener import Listener
from replayer.runners.settings import CapacityOptions, LoadOptions, given_options, replica_keys, settings, several

_MOST_CANDIDATES = 64
_RANKING_S = 5.0


def compare(
    *results: str | Path,
    vary: Mapping[str, Sequence[Any]] | Sequence[str] | str | None = None,
    out: str | Path | None = None,
    listener: Listener | None = None,
    **options: Unpack[CapacityOptions],
) -> CompareResult:
    """Ranks saved results. For a workload, it first finds the capacity of each of its candidates and `vary` values."""
    listener, given = listener or Listener(), given_options(options, CapacityOptions)
    searching = len(results) == 1 and not is_result(results[0])
    if not searching:
        unused = (name for name, value in (given | {"vary": vary}).items() if value and name != "slo")
        refuse_unused(unused, "is for a workload, and saved results take only --slo")
    if not results:
        raise InputError("Name the results to compare, or a scenario that lists candidates.")
    folder, failures = choose_folder(out, "compare", Path(str(results[0])).stem), list[str]()
    if searching:
        results, failures = _search_each(results[0], _varied(vary), given, folder, listener)
    entries = _entries(results, () if searching else several(given.get("slo")))
    ranking = rank(entries)
    ranking = msgspec.structs.replace(ranking, warnings=failures + ranking.warnings)
    makers = {"result.json": lambda: result_json(ranking), "report.html": lambda: compare_page(ranking)}
    save(makers, folder, listener)
    return ranking


def _entries(paths: Sequence[str | Path], slo: Sequence[str]) -> list[Entry]:
    entries, seen = list[Entry](), Counter[str]()
    for folder, manifest in map(find_result, paths):
        slos = parse_slos(slo or manifest.slo)
        result, name = reread(folder, manifest, slos), manifest.labels.get("name") or folder.resolve().name
        if result.kind == "stress":
            raise InputError(f"{folder} is a stress matrix, which has no one figure to rank. Use `replayer gate`.")
        if entries:
            first = entries[0].result
            varied = manifest.labels.get("varied", "")
            meant = varied.split(", ") if varied and varied == first.manifest.labels.get("varied") else ()
            if why := other_workload(first, result, meant) or other_slo(first, result):
                raise InputError(f"{paths[0]} and {folder} cannot be compared: {why}.")
        seen[name] += 1
        entries.append(
            Entry(f"{name} ({seen[name]})" if seen[name] > 1 else name, result, trials_of(folder, manifest, slos))
        )
    return entries


def _varied(vary: Mapping[str, Sequence[Any]] | Sequence[str] | str | None) -> dict[str, Sequence[Any]]:
    if not isinstance(vary, Mapping):
        vary = {key: values.split(",") for key, _, values in (text.partition("=") for text in several(vary))}
    varied = {key.strip().replace("-", "_"): values for key, values in vary.items()}
    known = [*LoadOptions.__annotations__, *Replica.__struct_fields__]
    for key, values in varied.items():
        if key not in known:
            raise InputError(f"--vary {key}: there is no such flag of the load or the simulator. {suggest(key, known)}")
        if len(values) < 2:
            raise InputError(f"--vary {key} needs two values or more, as in --vary hit_rate=60%,30%.")
    return varied


def _search_each(
    workload: str | Path, varied: dict[str, Sequence[Any]], given: dict[str, Any], folder: Path, listener: Listener
) -> tuple[tuple[Path, ...], list[str]]:
    """The folders of the searches, and the reasons of those that could not begin."""
    scenario = settings(workload, given, CapacityOptions)[0]
    listed = scenario.candidates
    if not listed and not varied:
        raise InputError(
            f"{workload} is no result, and lists no 'candidates'. Add them, or --vary, as in gpu=a100,h100."
        )
    jobs = {}
    for candidate, values in product(listed or [Candidate(name="")], product(*varied.values())):
        changes = dict(zip(varied, values, strict=True))
        name = " ".join([candidate.name, *(f"{key}={value}" for key, value in changes.items())]).strip()
        jobs[name] = _options(candidate, changes, name, given)
        if len(jobs) > _MOST_CANDIDATES:
            raise InputError(f"That makes over {_MOST_CANDIDATES} searches. Vary fewer values.")
        settings(workload, jobs[name], CapacityOptions)  # so that a mistake shows before hours are spent
    remote = [name for name, options in jobs.items() if not options["virtual"]]
    left_s = parse_duration(scenario.search.budget or "0", "--budget")  # for them all
    least_s = left_s / len(remote) / 2 if remote else 0
    left_s -= min(0.05 * left_s, _RANKING_S)
    places, failures, kind = [], [], ReplayerError
    for name, options in jobs.items():
        place = free_name(folder / "candidates", re.sub(r"[^\w.=-]+", "-", name).strip("-.")[:60] or "candidate")
        listener.note(f"Candidate {name}:")
        began = time.monotonic()
        if least_s and name in remote:  # a share of what is left, so that a search that overran is made up for
            options["budget"] = f"{max(left_s / len(remote[remote.index(name) :]), least_s):.3f}s"
        try:
            result = capacity(workload, out=place, listener=listener, **options)
        except (InputError, NoAnswerError) as error:
            failures.append(f"{name} is not ranked. {error}")
            kind = type(error)
            continue
        finally:
            left_s -= time.monotonic() - began if name in remote else 0
        if result.steps and result.steps[-1].ending in ("worker_lost", "disk_full"):
            raise NoAnswerError(f"{name}: {result.warnings[0]} The finished searches are in {place.parent}.")
        if result.partial and not result.outage:
            listener.note(f"The finished searches are in {place.parent}, and `replayer compare` takes them.")
            raise KeyboardInterrupt
        places.append(place)
    if not places:
        raise kind(" ".join(failures))
    return tuple(places), failures


def _options(candidate: Candidate, changes: dict[str, Any], name: str, given: dict[str, Any]) -> dict[str, Any]:
    own = {
        key: value
        for key in ("url", "model", "tokenizer", "api_key_env", "dcgm_url")
        if (value := getattr(candidate, key))
    }
    of_replica = {key: value for key, value in changes.items() if key not in LoadOptions.__annotations__}
    of_load = {key: value for key, value in changes.items() if key not in of_replica}
    remote = bool(own.get("url") or (given.get("url") and not candidate.simulator))
    if remote and (of_replica or candidate.simulator):
        raise InputError(f"{name}: settings of the simulator cannot change a server at a URL. Leave one out.")
    labels = (
        parse_labels(given.get("label")) | parse_labels(candidate.labels) | {"name": name, "varied": ", ".join(of_load)}
    )
    simulator = replica_keys(given.get("simulator")) | candidate.simulator | of_replica
    # With a --url among the flags, --model names what is served there.
    local = {"virtual": True, "url": None} | ({"model": None} if given.get("url") else {})
    target = {"virtual": None} if remote else local
    return given | own | of_load | target | {"simulator": None if remote else simulator, "label": labels}
