"""A Document in the terminal."""

import os
import sys
from itertools import groupby

from rich import box
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from replayer.core.text import printable
from replayer.report.document import Document, Table, as_lines
from replayer.report.wording import labelled

_STYLES = {
    **dict.fromkeys(("pass", "stable", "found"), "green"),
    **dict.fromkeys(("fail", "unstable", "everything_failed"), "red"),
    **dict.fromkeys(("risk", "inconclusive", "invalid", "generator_limit", "unfinished"), "yellow"),
}


def standard_output() -> Console:
    return Console(
        highlight=False,
        # A log or a pipe has no edge, so tables need not fold there.
        width=None if sys.stdout.isatty() or "COLUMNS" in os.environ else 120,
        # Left to itself rich keeps dim text, which is a grey.
        color_system=None if os.environ.get("NO_COLOR") else "auto",
    )


def print_document(document: Document, console: Console) -> None:
    """The answer comes last, where the eye is when the command ends."""

    def say(text: str, style: str = "") -> None:
        # The terminal wraps these itself, so that in a pipe each stays one line.
        console.print(_text(text, console, style), soft_wrap=True)

    say(f"{document.subject}. {document.lead}" if document.lead else document.subject)
    ends_in_text = False
    for are_tables, blocks in groupby(document.shown("text"), lambda block: isinstance(block, Table)):
        if ends_in_text := not are_tables:
            console.print()
        for block in blocks:
            if isinstance(block, Table):
                _print_table(block, console, simulated=document.simulated)
            for line in as_lines(block):
                say(line)
    if not ends_in_text:
        console.print()
    for warning in document.warnings:
        say(f"Warning: {warning}", "yellow")
    say(document.answer, f"bold {_STYLES.get(document.outcome, '')}")


def _print_table(table: Table, console: Console, *, simulated: bool) -> None:
    console.print()
    console.print(_text(labelled(table.title, simulated=simulated), console, "bold"), soft_wrap=True)
    console.print(_grid(table, console))
    if table.note:
        console.print(_text(table.note, console, "dim"))


def _text(text: str, console: Console, style: str = "") -> Text:
    """A Text is never read as markup or emoji codes; and a character that the stream lacks must not cost the result."""
    return Text(printable(text).encode(console.encoding, "replace").decode(console.encoding), style)


def _grid(table: Table, console: Console) -> Grid:
    grid = Grid(
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        padding=(0, 1, 0, 0),
        header_style="",
        show_header=any(table.columns),
    )
    for i, column in enumerate(table.columns):
        # Folded, since a figure with its end cut off is a wrong figure.
        grid.add_column(_text(column, console), justify="left" if i in table.words else "right", overflow="fold")
    for row in table.rows:
        grid.add_row(*(_text(cell, console, _STYLES.get(cell, "")) for cell in row))
    return grid
