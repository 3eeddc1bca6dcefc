"""The commands of the simulated replica."""

from pathlib import Path
from typing import Any

from replayer.capacity.calibrate import CalibrateResult, calibrate as fit_result
from replayer.capacity.stored import replica_text
from replayer.core.settings import Replica
from replayer.results.folder import find_result
from replayer.results.store import refuse_to_overwrite
from replayer.runners.listener import Listener
from replayer.runners.settings import Simulator, replica_keys
from replayer.workload.validate import convert


def calibrate(result: str | Path, *, out: str | Path | None = None, simulator: Simulator = None) -> CalibrateResult:
    """Fit the simulator to a measured result. With `out`, its settings are also written there."""
    if out is not None:
        refuse_to_overwrite(Path(out))
    calibration = fit_result(*find_result(result), replica_keys(simulator))
    if out is not None:
        Path(out).write_text(replica_text(calibration.simulator, calibration.answer), "utf-8")
    return calibration


def serve(
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    simulator: Simulator = None,
    listener: Listener | None = None,
    **replica: Any,
) -> None:
    """Serve the simulated replica until interrupted. `replica` takes the keys of a scenario's `simulator`."""
    from replayer.simulator import server

    server.serve(
        convert(replica_keys(simulator) | replica_keys(replica), Replica), host, port, (listener or Listener()).serving
    )
