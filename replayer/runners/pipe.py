"""A worker process, from its parent's side: bytes in, bytes out. On Ray, this is the whole actor."""

import struct
from contextlib import suppress
from typing import IO

from replayer.core.child import start_child

_LENGTH = struct.Struct("<Q")


def send(file: IO[bytes], message: bytes) -> None:
    file.write(_LENGTH.pack(len(message)))
    file.write(message)
    file.flush()


def receive(file: IO[bytes]) -> bytes:
    if len(head := file.read(_LENGTH.size)) == _LENGTH.size:
        (length,) = _LENGTH.unpack(head)
        if len(message := file.read(length)) == length:
            return message
    raise EOFError


class Pipe:
    """The load has a process of its own, so that nothing of its parent's, or of Ray's, can stall it."""

    def __init__(self) -> None:
        self._child = start_child("replayer.runners.worker")

    def ask(self, message: bytes) -> bytes:
        """Empty if the worker has died."""
        assert self._child.stdin and self._child.stdout
        with suppress(OSError, EOFError, ValueError):
            send(self._child.stdin, message)
            return receive(self._child.stdout)
        return b""

    def close(self) -> None:
        self._child.kill()
        with suppress(OSError), self._child:  # leaving closes the pipes, and waits
            pass
