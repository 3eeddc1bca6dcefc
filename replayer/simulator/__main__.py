"""The child process behind `embedded`: takes a replica as JSON, prints its URL, and serves until its stdin closes."""

import os
import sys
import threading

import msgspec

from replayer.core.settings import Replica
from replayer.simulator.server import serve


def _exit_with_parent() -> None:
    """The pipe closes however the parent ends, even by SIGKILL, and there is nothing here to save."""
    while os.read(sys.stdin.fileno(), 4096):
        pass
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    serve(msgspec.json.decode(sys.argv[1], type=Replica), "127.0.0.1", 0, lambda url: print(url, flush=True))
