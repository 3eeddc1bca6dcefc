"""The commands of the simulated replica."""

from pathlib import Path
from typing import Any

from replayer.capacity.calibrate import CalibrateResult, calibrate as fit_result
from replayer.capacity.options import CALIBRATE, SERVE
from replayer.capacity.stored import replica_text
from replayer.core.convert import convert
from replayer.core.errors import InputError
from replayer.core.settings import Replica
from replayer.results.folder import ResultSource, find_result, free_name
from replayer.results.store import refuse_to_overwrite
from replayer.runners.listener import Listener
from replayer.runners.options import SIMULATOR
from replayer.runners.settings import Simulator, replica_keys

_MOST_PORT = 65_535


def calibrate(result: ResultSource, *, out: str | Path | None = None, simulator: Simulator = None) -> CalibrateResult:
    """Fit the simulator to a measured result. With `out`, its settings are also written there."""
    if out is not None:
        refuse_to_overwrite(Path(out))
    known = replica_keys(CALIBRATE.given({"simulator": simulator}).value(SIMULATOR))
    calibration = fit_result(*find_result(result), known)
    if out is not None:
        Path(out).write_text(replica_text(calibration.simulator, calibration.answer), "utf-8")
    return calibration


def calibrate_and_save(
    result: str, *, listener: Listener, out: str | Path | None = None, simulator: Simulator = None
) -> CalibrateResult:
    """The command line always writes the replica's file."""
    out = out or free_name(find_result(result)[0], "replica", ".yaml")
    listener.note("Fitting the simulator, which can take a minute or two.")
    calibration = calibrate(result, out=out, simulator=simulator)
    advice = f" Next: replayer capacity WORKLOAD --virtual --simulator {out}" if calibration.trusted else ""
    listener.note(f"Saved in {out}.{advice}")
    return calibration


@SERVE.declares
def serve(
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    simulator: Simulator = None,
    no_enable_prefix_caching: bool = False,
    listener: Listener | None = None,
    **replica: Any,
) -> None:
    """Serve the simulated replica until interrupted. `replica` takes the keys of a scenario's `simulator`."""
    from replayer.simulator import server

    if not (str(port).isdecimal() and int(port) <= _MOST_PORT):
        raise InputError(f"--port takes a number from 0 to {_MOST_PORT}, not {port!r}.")
    keys = replica_keys(SERVE.given({"simulator": simulator}).value(SIMULATOR)) | replica_keys(replica)
    if no_enable_prefix_caching:
        keys["enable_prefix_caching"] = False
    server.serve(convert(keys, Replica), host, int(port), (listener or Listener()).serving)
