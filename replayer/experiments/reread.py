"""Any saved result, computed afresh from its rows."""

from collections.abc import Sequence
from pathlib import Path

from replayer.analysis.results import Manifest, Result
from replayer.core.slo import Slo
from replayer.experiments.capacity import reread_capacity
from replayer.experiments.replay import reread_run
from replayer.experiments.stress import reread_stress


def reread(folder: Path, manifest: Manifest, slos: Sequence[Slo]) -> Result:
    if manifest.kind == "run":
        return reread_run(folder, manifest, slos)
    return (reread_capacity if manifest.kind == "capacity" else reread_stress)(folder, manifest, slos)
