"""Saved results, read back."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from replayer.analysis.results import Result
from replayer.api.options import several
from replayer.core.labels import Labels, parse_labels
from replayer.core.slo import parse_slos
from replayer.experiments.bench import Listener
from replayer.experiments.folder import choose_folder, find_result, relabel
from replayer.experiments.reread import reread
from replayer.reports.files import write_reports


def report(
    result: str | Path,
    *,
    slo: Sequence[str] | str | None = None,
    label: Labels = None,
    out: str | Path | None = None,
    listener: Listener | None = None,
) -> Result:
    """Rebuild every report from a result's saved rows. Those for another `slo` go beside the originals.

    A `label` stays with the result.
    """
    listener = listener or Listener()
    folder, manifest = find_result(result)
    slos, labels = parse_slos(several(slo) or manifest.slo), parse_labels(label)
    place = folder
    if out is not None:
        place = choose_folder(out, "report", "")
    elif set(map(str, slos)) != set(manifest.slo):
        place /= f"slo-{hashlib.sha256(str(sorted(map(str, slos))).encode()).hexdigest()[:8]}"
    problems = []
    if labels:
        manifest = relabel(folder, manifest, labels)
        if place != folder:
            problems = write_reports(reread(folder, manifest, parse_slos(manifest.slo)), folder)
    rebuilt = reread(folder, manifest, slos)
    for problem in (*problems, *write_reports(rebuilt, place)):
        listener.note(problem)
    listener.saved(place)
    return rebuilt
