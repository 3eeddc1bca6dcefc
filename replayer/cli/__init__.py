"""The command line. Each command is built from its declaration, and heavy imports wait until it is called."""

import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from replayer.capacity.options import CALIBRATE, CAPACITY, SERVE
from replayer.cli.build import callback
from replayer.cli.help import HelpLayout
from replayer.cli.streams import guard_streams
from replayer.compare.options import COMPARE
from replayer.core.errors import ReplayerError
from replayer.core.lean import skip_unused_imports
from replayer.core.options import Command
from replayer.core.text import printable
from replayer.core.version import __version__
from replayer.fleet.options import SIZE
from replayer.gate.options import GATE
from replayer.interop.options import EXPORT, IMPORT
from replayer.replay.options import REPORT, RUN, STRESS
from replayer.traffic.options import COMPOSE, DRIFT, FIT, INIT, PROFILE

COMMANDS = (
    *(CAPACITY, RUN, STRESS, COMPOSE, PROFILE, DRIFT, GATE, COMPARE, SIZE),
    *(INIT, FIT, REPORT, IMPORT, EXPORT, CALIBRATE, SERVE),
)


def _print_version(context: typer.Context, asked: bool) -> None:
    if asked and not context.resilient_parsing:  # which is a shell asking for completions
        print(f"replayer {__version__}")
        raise typer.Exit


def _replayer(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Replay real traffic at an OpenAI-compatible LLM server and find its capacity.

    Try it with no server: replayer capacity quickstart
    """


def _application(commands: Sequence[Command]) -> typer.Typer:
    built = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    built.callback()(_replayer)
    for command in commands:
        built.command(command.name, cls=HelpLayout, help=command.help)(callback(command))
    return built


app = _application(COMMANDS)


def main() -> None:
    guard_streams()
    # We multiply no matrices, and the library's idle threads spin on the cores that the load needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Memory that Arrow's own allocator has freed is of no use to NumPy, which needs it next.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    skip_unused_imports()
    # Typer prepares every flag of every command that it knows.
    named = [command for command in COMMANDS if [command.name] == sys.argv[1:2]]
    try:
        # The name is the one that completion is installed for, also under python -m.
        (_application(named) if named else app)(prog_name="replayer")
    except ReplayerError as error:
        _fail(str(error), error.exit_code)
    except OSError as error:
        _fail(f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}.", 3)
    except MemoryError:
        _fail("There is not enough memory for this. Use a smaller workload, or raise the limit (ulimit -v).", 3)
    except KeyboardInterrupt:
        sys.exit(130)


def _fail(message: str, exit_code: int) -> None:
    print(f"Error: {printable(message)}", file=sys.stderr)
    sys.exit(exit_code)
