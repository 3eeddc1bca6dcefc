"""This process's limit on open files."""

import os
import socket
import sys
from contextlib import suppress


def raise_file_limit() -> None:
    """Every open request holds a socket, and the usual soft limit is near a thousand."""
    if sys.platform == "win32":
        return
    for wanted in (1 << 20, 10_240):  # macOS refuses more than the second, whatever its hard limit says
        with suppress(ImportError, ValueError, OSError):
            import fcntl
            import resource

            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, limit), hard))
            # Linux stops a threaded process for milliseconds each time its table of descriptors doubles: do it now.
            with socket.socket() as any_file:
                os.close(fcntl.fcntl(any_file, fcntl.F_DUPFD, min(limit, 1 << 15) - 1))
            return
