"""What the command is like to use: help, the version, completion, colour, and other systems."""

import json
import re
import shlex
import sys
from importlib.metadata import version
from itertools import product
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from replayer.cli import app
from tests.helpers import command, write_trace
from tests.imitation import imitating
from tests.terminal import check_completion, on_terminal

COMMANDS = typer.main.get_command(app).commands
STORED = Path(__file__).parents[1] / "stored/format-1"
# One process for all, since starting is most of the time. The second round shows that there were styles to take.
EACH_IN_TURN = """
import contextlib, os, shlex, sys, tempfile, replayer.cli
lines = sys.argv[1:]
for _ in range(2):
    os.chdir(tempfile.mkdtemp(dir="."))
    for line in lines:
        print("\\nCOMMAND", flush=True)
        sys.argv[1:] = shlex.split(line)
        with contextlib.suppress(SystemExit):
            replayer.cli.main()
    os.environ["NO_COLOR"] = ""
"""


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_that_can_be_pasted(name):
    shown = CliRunner().invoke(app, [name, "--help"]).stdout
    example = re.search(r"\n  Example: (.*)\n\n", shown)
    assert example, shown
    program, called, *words = shlex.split(example[1])
    assert (program, called) == ("replayer", name)
    COMMANDS[name].make_context(name, words)
    assert "list[str]" not in shown


def test_the_version_is_the_installed_one():
    done = command("--version")
    assert (done.returncode, done.stdout) == (0, f"replayer {version('llm-replayer')}\n")


def test_bash_completes_commands_flags_and_files(tmp_path):
    check_completion(Path("bash"), tmp_path)


def test_no_color_takes_the_styles_from_every_kind_of_output(tmp_path):
    trace = shlex.quote(str(STORED / "trace.csv"))
    tables = {
        f"run {trace} --virtual": "the run passed",
        f"profile {trace}": "Lengths",
        f"fit {trace}": "Distribution",
        "size --peak-rps 100 --capacity-rps 10": "replicas",
    }
    plain = {"--help": "Commands:", "run --help": "Example:", "run --nope": "No such option", "run nope": "Error:"}
    lines = tables | plain
    with on_terminal([sys.executable, "-c", EACH_IN_TURN, *lines], tmp_path, NO_COLOR="1") as terminal:
        shown = terminal.read().split("COMMAND\r\n")[1:]
    for (no_color, line), text in zip(product((True, False), lines), shown, strict=True):
        assert lines[line] in text
        assert bool(re.search(r"\x1b\[[\d;]*m", text)) == (line in tables and not no_color), line


def test_a_run_needs_nothing_that_windows_lacks(tmp_path):
    trace = write_trace(tmp_path / "t.jsonl", [(20 * i, 20, 3, {"tenant": "甲乙"[i % 2]}) for i in range(10)])
    done = command("run", trace, "--out", tmp_path / "out", env=imitating("win32"))
    assert "Traceback" not in done.stderr and "\n? " in done.stdout, done.stderr + done.stdout
    assert json.loads((tmp_path / "out/result.json").read_bytes())["requests"]["ok"] == 10
