"""Programs on a real pseudo-terminal."""

import os
import pty
import re
import select
import subprocess
import sysconfig
import termios
from contextlib import contextmanager, suppress

_PATIENCE_S = 120
_STYLING = ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "COLUMNS")


class Terminal:
    def __init__(self, fd):
        self._fd = fd

    def type(self, keys):
        os.write(self._fd, keys.encode())

    def read(self, until=None):
        """Everything up to a match of that pattern, or else until the program ends."""
        shown = b""
        with suppress(OSError):  # which is how Linux says that it has ended
            while not (until and re.search(until.encode(), shown)):
                assert select.select([self._fd], [], [], _PATIENCE_S)[0], f"stuck after {shown!r}"
                if not (more := os.read(self._fd, 65536)):
                    break
                shown += more
        return shown.decode()


@contextmanager
def on_terminal(words, folder, **variables):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (50, 200))
    environment = {name: value for name, value in os.environ.items() if name not in _STYLING}
    with subprocess.Popen(
        list(map(str, words)),
        cwd=folder,
        env=environment | {"TERM": "xterm-256color"} | variables,
        preexec_fn=lambda: os.login_tty(theirs),
    ) as program:
        os.close(theirs)
        try:
            yield Terminal(ours)
        finally:
            program.kill()
            os.close(ours)


def check_completion(shell, home):
    """Installs completion as a user does, and presses Tab in a new shell."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    folders = {name: str(home) for name in ("HOME", "ZDOTDIR", "XDG_DATA_HOME", "XDG_CACHE_HOME")}
    variables = folders | {"XDG_CONFIG_HOME": str(home / ".config"), "PATH": path, "TERM": "dumb"}
    (home / "monday.csv").touch()
    (home / "nightly").mkdir()
    with on_terminal([shell, "-i"], home, **variables) as terminal:
        terminal.type("replayer --install-completion; exit\n")
        assert "completion installed" in terminal.read()
    completed = {
        "run a.csv mon\t --time-sc\t": "run a.csv monday.csv --time-scale",
        "report nigh\t.": "report nightly/.",
        "profile --events mon\t": "profile --events monday.csv",
        "--version capa\t": "--version capacity",
    }
    with on_terminal([shell, "-i"], home, **variables) as terminal:
        if shell.name == "zsh":
            terminal.type("replayer \t\x01true \n")  # the first Tab only loads the script that typer installed
        for keys, expected in completed.items():
            # Ctrl-A goes to the start of the line, so that the line is printed and not run.
            terminal.type(f"replayer {keys}\x01echo 'li''ne:' \n")
            assert re.search(r"line: replayer (.*)\r\n", terminal.read(r"line: .*\n"))[1] == expected
