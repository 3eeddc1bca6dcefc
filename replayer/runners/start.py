"""--start: run a server for the length of a command."""

import json
import os
import re
import signal
import socket
import subprocess
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import httpx

from replayer.core.child import start_child
from replayer.core.errors import InputError, NoAnswerError
from replayer.core.server_command import PORT, SECRET_NAME, filled, secrets, shown
from replayer.core.settings import Target
from replayer.core.text import printable
from replayer.core.units import format_duration
from replayer.results.folder import free_name

SERVER_LOG = "server.log"
_START_WAIT_S = 900.0
_LAST_LINES = 8
_SHORTEST_SECRET = 8  # of the environment's: a shorter value is more likely a setting, such as USE_AUTH=1
_ERROR = re.compile(r"\wError: ")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class ServerFailedError(NoAnswerError):
    """A server that we started did not become ready, or ended by itself."""

    def __init__(self, cause: str, log: Path) -> None:
        self.cause, self.log = cause, log
        with log.open(encoding="utf-8", errors="replace") as file:
            lines = list(deque(filter(str.strip, file), _LAST_LINES))
            file.seek(0)
            # vLLM ends with its front end's traceback, far below the engine's own error.
            if (first := next(filter(_ERROR.search, file), None)) and first not in lines:
                lines[:0] = first, "..."
        self.last_lines = [printable(_COLOUR.sub("", line), 300) for line in lines]
        ending = f"{log} ends with: {' | '.join(self.last_lines)}" if lines else "It wrote no log."
        super().__init__(f"{cause} {ending}")


@dataclass
class StartedServer:
    url: str
    command: str  # without its secrets
    log: Path
    supervisor: "subprocess.Popen[bytes]"
    ready_s: float = 0.0

    @property
    def has_ended(self) -> bool:
        return self.supervisor.poll() is not None

    @cached_property
    def failure(self) -> ServerFailedError:
        """Once it has ended."""
        assert self.supervisor.stdout
        how = printable(self.supervisor.stdout.read().decode()) or "was stopped"
        return ServerFailedError(f"The server {how}{'' if self.ready_s else ' before it was ready'}.", self.log)


@contextmanager
def start_server(target: Target, log: Path, note: Callable[[str], None]) -> Iterator[StartedServer]:
    """The server is ready inside the block, and its whole process group is gone after it."""
    if os.name == "nt":
        raise InputError("--start needs Linux or macOS. Start the server yourself, and give its --url.")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = filled(target.start, {PORT: port})
    log.parent.mkdir(parents=True, exist_ok=True)
    if log.exists():  # of an earlier try
        log.rename(free_name(log.parent, log.stem, log.suffix))
    log.touch(0o600)
    note(f"Starting `{shown(words)}`. Its log is {log}.")
    began, supervisor, group = time.monotonic(), start_child("replayer.runners.supervisor", quiet=True), None
    assert supervisor.stdin and supervisor.stdout
    try:
        orders = words, dict(os.environ), str(log), _secrets(words, target)
        supervisor.stdin.write(json.dumps(orders).encode() + b"\n")
        supervisor.stdin.flush()
        group = supervisor.stdout.readline().strip()
        server = StartedServer(f"http://127.0.0.1:{port}", shown(filled(target.start, {PORT: 8000})), log, supervisor)
        _wait_until_ready(server, began, target.wait_s or _START_WAIT_S)
        note(f"The server was ready after {format_duration(server.ready_s)}.")
        try:
            yield server
        except NoAnswerError:
            with suppress(subprocess.TimeoutExpired):  # a server closes its port a moment before it exits
                supervisor.wait(2)
                raise server.failure from None
            raise
        if server.has_ended:
            note(str(server.failure))
    finally:
        supervisor.stdin.close()
        if supervisor.wait() == -signal.SIGKILL and group:
            with suppress(ProcessLookupError):
                os.killpg(int(group), signal.SIGKILL)
        supervisor.stdout.close()


def _secrets(words: Sequence[str], target: Target) -> list[str]:
    """Servers print their settings as they start."""
    named = (value for name, value in os.environ.items() if SECRET_NAME.search(name) or name == target.api_key_env)
    values = (*named, *(header.rpartition(" ")[2] for header in target.headers))
    return sorted({*secrets(words), *(each for each in values if len(each) >= _SHORTEST_SECRET)}, key=len, reverse=True)


def _wait_until_ready(server: StartedServer, began: float, most_s: float) -> None:
    """Some servers list their model while they still load it, and some have no /health."""
    with httpx.Client(base_url=server.url, trust_env=False, timeout=5) as client:
        while True:
            if server.has_ended:
                raise server.failure
            with suppress(httpx.HTTPError):
                if all(client.get(route).status_code not in (502, 503, 504) for route in ("/health", "/v1/models")):
                    server.ready_s = time.monotonic() - began
                    return
            if time.monotonic() > began + most_s:
                raise ServerFailedError(
                    f"The server was not ready within {format_duration(most_s)}. --wait allows longer.", server.log
                )
            time.sleep(0.1)
