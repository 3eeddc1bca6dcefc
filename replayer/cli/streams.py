"""Standard streams whose reader may leave, as `head` does, without changing what a command does or its exit code."""

import errno
import io
import os
import sys
from pathlib import Path
from typing import Any

# Windows says EINVAL of a closed pipe, and a terminal that has hung up says EIO.
_READER_GONE = (errno.EPIPE, errno.ECONNRESET, errno.EBADF, errno.EINVAL, errno.EIO)


class _Output(io.FileIO):
    """A full disk is still an error on stdout, which may be the only copy of a result."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self.fileno())
            if self.fileno() == 1 and error.errno not in _READER_GONE:
                raise
            return len(data)


def guard_streams() -> None:
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        stream = getattr(sys, name)
        if stream is None:
            # It was closed from the start. The next file to be opened would take its number, and get its text.
            os.dup2(os.open(os.devnull, os.O_RDWR), number)
            os.set_inheritable(number, True)
            setattr(sys, name, open(number, "w" if number else "r", encoding="utf-8", errors="replace"))  # noqa: PTH123, SIM115
        elif number and stream is getattr(sys, f"__{name}__") and not (sys.platform == "win32" and stream.isatty()):
            output = io.BufferedWriter(_Output(number, "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(output, stream.encoding, stream.errors, line_buffering=True))
