"""A worker process, from its parent's side: bytes in, bytes out. On Ray, this is the whole actor."""

import os
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, Pipe

from replayer.core.child import start_child


class WorkerProcess:
    """The load has a process of its own, so that nothing of its parent's, or of Ray's, can stall it."""

    def __init__(self) -> None:
        # The child's end is its stdin. multiprocessing.Process would run the user's script again in the child.
        self._connection, child_end = Pipe()
        with child_end:
            stdin = child_end.fileno()
            if os.name == "nt":  # there it is a handle
                stdin = import_module("msvcrt").open_osfhandle(stdin, 0)
            self._child = start_child("replayer.runners.worker", stdin=stdin)

    def call(self, message: bytes) -> bytes:
        """Empty if the worker has died."""
        with suppress(OSError, EOFError):
            self._connection.send_bytes(message)
            return self._connection.recv_bytes()
        return b""

    def close(self) -> None:
        """The connection closes only with this object, since another thread may still be in `call`."""
        self._child.kill()
        self._child.communicate()


def parent_connection() -> Connection:
    """The child's end."""
    if os.name == "nt":
        pipe: type[Connection] = import_module("multiprocessing.connection").PipeConnection
        return pipe(import_module("msvcrt").get_osfhandle(0))
    return Connection(0)
