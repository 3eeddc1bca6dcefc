"""Our own modules as child processes."""

import os
import subprocess
import sys


def start_child(
    module: str, *arguments: str, quiet: bool = False, stdin: int = subprocess.PIPE
) -> "subprocess.Popen[bytes]":
    """Its stdin and stdout are pipes. It should exit when stdin closes, which happens however its parent ends."""
    return subprocess.Popen(
        # It imports from exactly where we do, whatever lies in the working directory.
        [sys.executable, "-P", "-m", "replayer.core.lean", module, *arguments],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL if quiet else None,
        # Ctrl-C is for the parent, which needs its children while it winds up.
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )
