"""Runs a server and keeps its log. It stops the server's process group when stdin closes, however its parent ended."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_GRACE_S = 10.0
_SET_CHILD_SUBREAPER = 36


def _copy(lines: Iterable[bytes], log: BinaryIO, secrets: Sequence[str]) -> None:
    for line in lines:
        for secret in secrets:
            line = line.replace(os.fsencode(secret), b"***")
        with suppress(OSError):  # a full disk must not block the server
            log.write(line)


def _ends(server: "subprocess.Popen[bytes]", number: signal.Signals) -> bool:
    """Whether the whole group is gone within the grace, so that its GPU memory is free for the next server."""
    until = time.monotonic() + _GRACE_S
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(server.pid, number)
        while time.monotonic() < until:
            with suppress(ChildProcessError):
                if server.poll() is not None:
                    os.waitpid(-server.pid, os.WNOHANG)
            os.killpg(server.pid, 0)
            time.sleep(0.02)
        return False
    return True


def main() -> None:
    """The orders come on stdin, where `ps` does not show them. Prints the server's id, and then why it ended."""
    words, environment, path, secrets = json.loads(sys.stdin.readline())
    if sys.platform == "linux":  # a container may have no init to collect the server's orphans
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    stop = threading.Event()
    for number in signal.SIGTERM, signal.SIGHUP, signal.SIGINT:
        signal.signal(number, lambda *_: stop.set())
    with Path(path).open("ab", buffering=0) as log:
        try:
            server = subprocess.Popen(
                words,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        except (OSError, ValueError) as error:
            print(f"\ncould not be run ({error})")
            return
        try:
            print(server.pid, flush=True)
            (copier := threading.Thread(target=_copy, args=(server.stdout, log, secrets), daemon=True)).start()
            threading.Thread(target=lambda: (os.read(0, 1), stop.set()), daemon=True).start()  # type: ignore[func-returns-value]
            while server.poll() is None and not stop.wait(0.05):
                pass
        finally:
            code = server.returncode
            if not _ends(server, signal.SIGTERM):
                _ends(server, signal.SIGKILL)
        copier.join(1)
    if code is not None:
        print(f"exited with code {code}" if code >= 0 else f"was ended by {signal.Signals(-code).name}")


if __name__ == "__main__":
    main()
