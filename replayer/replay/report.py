"""Saved results, read back."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict, Unpack, overload

from replayer.analysis.results import Measurement
from replayer.core.errors import InputError, suggest
from replayer.core.labels import Labels
from replayer.core.slo import parse_slos
from replayer.replay.options import REPORT
from replayer.replay.reread import reread
from replayer.replay.restate import DEFINITIONS, RestatedResult
from replayer.replay.restated import in_terms_of
from replayer.report.files import result_json, save_result
from replayer.results.folder import ResultSource, choose_folder, find_result, relabel
from replayer.results.store import replacing
from replayer.runners.listener import Listener
from replayer.runners.options import LABEL, SLO


class _Options(TypedDict, total=False):
    slo: Sequence[str] | str | None
    label: Labels
    out: str | Path | None
    listener: Listener | None


@overload
def report(result: ResultSource, *, definitions: None = None, **options: Unpack[_Options]) -> Measurement: ...
@overload
def report(result: ResultSource, *, definitions: str, **options: Unpack[_Options]) -> RestatedResult: ...
def report(
    result: ResultSource,
    *,
    definitions: str | None = None,
    slo: Sequence[str] | str | None = None,
    label: Labels = None,
    out: str | Path | None = None,
    listener: Listener | None = None,
) -> Measurement | RestatedResult:
    """Rebuild every report from a result's saved rows. Those for another `slo` go beside the originals.

    A `label` stays with the result. With `definitions`, it is restated in that peer's terms instead.
    """
    listener = listener or Listener()
    if definitions is not None and definitions not in DEFINITIONS:
        raise InputError(f"There are no definitions {definitions!r}. {suggest(definitions, DEFINITIONS)}")
    if definitions and slo:
        raise InputError("--slo cannot go with --definitions, since such a report gives no verdict.")
    folder, manifest = find_result(result)
    given = REPORT.given({"slo": slo, "label": label})
    slos, labels = parse_slos(given.value(SLO) or manifest.slo), given.value(LABEL)
    place = folder
    if out is not None:
        place = choose_folder(out, "report", "")
    elif set(map(str, slos)) != set(manifest.slo):
        place /= f"slo-{hashlib.sha256(str(sorted(map(str, slos))).encode()).hexdigest()[:8]}"
    if labels:
        manifest = relabel(folder, manifest, labels)
        if place != folder or definitions:
            save_result(reread(folder, manifest, parse_slos(manifest.slo)), folder, listener)
    rebuilt = reread(folder, manifest, slos)
    restated = in_terms_of(rebuilt, folder, definitions) if definitions else None
    if restated:
        name = "result.json" if out is not None else f"as-{definitions}.json"
        place.mkdir(parents=True, exist_ok=True)
        with replacing(place / name) as draft:
            draft.write_bytes(result_json(restated))
        listener.note(f"Saved as {place / name}.")
    else:
        save_result(rebuilt, place, listener)
    return restated or rebuilt
