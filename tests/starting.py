"""Commands for --start."""

import shlex
import sys

SERVE = shlex.join([sys.executable, "-m", "replayer", "serve"]) + " --port {port}"
_LAUNCHER = """
import os, signal, sys, threading, time
if not (child := os.fork()):
    if {stubborn}:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(200)
    os._exit(0)
with open({pids!r}, "a") as file:
    print(os.getpid(), child, file=file)
{before}
from replayer.cli import main
sys.argv[1:1] = ["serve"]
main()
"""


def launcher(folder, before="", stubborn=False):
    """`replayer serve` with a child, as vLLM has. Their ids go to the file `pids`, and then `before` is run."""
    (script := folder / "launcher.py").write_text(
        _LAUNCHER.format(pids=str(folder / "pids"), before=before, stubborn=stubborn)
    )
    return shlex.join([sys.executable, str(script)]) + " --port {port}"
