"""Workers on a Ray cluster. Ray places them, carries their messages, and ends them when the driver goes."""

import atexit
import logging
import os
import secrets
import signal
import site
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from itertools import dropwhile
from pathlib import Path
from typing import Any, TextIO, cast

from replayer.client.address import parse_address
from replayer.core.errors import InputError, NoAnswerError
from replayer.core.text import printable
from replayer.runners.handle import WorkerHandle
from replayer.runners.process import WorkerProcess

_SHUTDOWN_TIMEOUT_S = 5.0
_TRIES = 3
_TOKEN = secrets.token_hex(32)  # for our own clusters. Ray keeps the first that a process gives it.


class _StdoutWithoutRay:
    """Ray prints its errors to stdout, where only results belong. It does so from threads of its own."""

    def __init__(self, stdout: TextIO) -> None:
        self._stdout = stdout

    def write(self, text: str) -> int:
        return (sys.stderr if threading.current_thread().name.startswith("ray_") else self._stdout).write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stdout, name)


@contextmanager
def ray_cluster(
    address: str, local_cores: int, note: Callable[[str], None]
) -> Iterator[tuple[Callable[[], WorkerHandle], int]]:
    """Gives a function that starts a worker, and the cores that workers can have."""
    with ExitStack() as stack:
        with _environment(_local_variables(stack) if address == "local" else {}):
            try:
                import ray
            except ImportError:
                raise InputError("--ray needs Ray. Install replayer with its [ray] extra, or use --workers.") from None
            if not ray.is_initialized():  # a program that has joined a cluster keeps it
                stack.enter_context(redirect_stdout(cast(TextIO, _StdoutWithoutRay(sys.stdout))))
                stack.callback(_leave, ray)  # first, since a start that fails may leave processes
                _join(ray, address, local_cores, note)
        actors, actor_class = [], ray.remote(num_cpus=1, scheduling_strategy="SPREAD", max_restarts=0)(WorkerProcess)
        free = int(ray.available_resources().get("CPU", 0))

        def start_worker() -> WorkerHandle:
            actors.append(actor := actor_class.remote())
            return WorkerHandle(lambda message: actor.call.remote(message).future().result())

        stack.callback(_with_timeout, lambda: [ray.kill(actor) for actor in actors])
        yield start_worker, max(1, free)


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Ray's processes take their settings from ours as they start. All that Ray sets meanwhile is undone too."""
    before = os.environ.copy()
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _local_variables(stack: ExitStack) -> dict[str, str]:
    """The environment for a cluster of our own, which has no business beyond this machine."""
    home = stack.enter_context(tempfile.TemporaryDirectory())
    # Without this file Ray asks the cloud providers' metadata addresses where it is, even with its statistics off.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": home,
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or _TOKEN,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this makes it use loopback
    }


def _join(ray: Any, address: str, local_cores: int, note: Callable[[str], None]) -> None:
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address == "local":
        options |= {"num_cpus": local_cores, "num_gpus": 0, "include_dashboard": False, "object_store_memory": 1 << 28}
    elif address != "auto":
        _check_address(address)
    handler = signal.getsignal(signal.SIGTERM)
    for tries_left in reversed(range(_TRIES)):
        try:
            ray.init(address, **options)
            break
        except Exception as error:  # Ray raises many kinds
            # A head forks a process for each ray:// driver, and now and then it dies at once (ray-project/ray#63202).
            if not (tries_left and isinstance(error, ConnectionAbortedError)):
                raise NoAnswerError(f"Cannot join Ray at {address}: {_cause(error)}") from None
            note(f"Ray's head node dropped the connection, so it is asked again. Its error was: {_cause(error)}")
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler or signal.SIG_DFL)


def _cause(error: Exception) -> str:
    """Without the frames of the head's own traceback, which Ray puts first."""
    text = str(error)
    if "Traceback" in text:
        frames = text.rpartition("Traceback")[2].splitlines()[1:]
        text = " ".join(dropwhile(lambda line: line.startswith(" "), frames))
    return printable(text, 400)


def _check_address(address: str) -> None:
    """Ray would go on trying a wrong address for minutes."""
    scheme, _, place = address.rpartition("://")
    if scheme not in ("", "ray") or not place.rpartition(":")[2].isdigit():
        raise InputError("--ray takes local, auto, HOST:6379 or ray://HOST:10001.")
    where = parse_address(place, "--ray")
    try:
        socket.create_connection((where.host, where.port), timeout=5).close()
    except OSError as error:
        raise NoAnswerError(f"No Ray cluster answers at {address} ({error}). Check --ray.") from None


def _leave(ray: Any) -> None:
    if not _with_timeout(ray.shutdown):
        atexit.unregister(ray.shutdown)


def _with_timeout(action: Callable[[], object]) -> bool:
    """False if it hangs, as leaving a cluster that is out of reach does. That ends our actors by itself."""

    def attempt() -> None:
        with suppress(Exception):
            action()

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(_SHUTDOWN_TIMEOUT_S)
    return not thread.is_alive()
