"""Results, as terminal tables."""

import os
import sys
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from replayer.analysis.results import Result
from replayer.capacity.page import marks, summary_lines
from replayer.core.text import printable
from replayer.replay.stress_page import diagnoses, stress_tables
from replayer.report import tables
from replayer.report.reasons import explained, sentences, split
from replayer.report.wording import labelled, subject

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


def print_result(result: Result, console: Console) -> None:
    def say(text: str, style: str = "") -> None:
        # The terminal wraps these itself, so that in a pipe each stays one line.
        console.print(_text(text, console, style), soft_wrap=True)

    if result.kind == "capacity":
        say(subject(result.manifest) + f"; SLO {', '.join(result.slo)}")
        print_tables([marks(result)], console, simulated=result.simulated)
        console.print()
        for text in summary_lines(result):
            say(text)
        for warning in result.warnings:
            say(f"Warning: {warning}", "yellow")
        say(result.answer, f"bold {_STYLES.get(result.finding, '')}")
        return
    reasons, why = [], []
    if result.kind == "run":
        shown, reasons, outcome = tables.run_tables(result), result.reasons, str(result.verdict)
    else:
        shown, outcome = stress_tables(result), result.verdict
        why = [f"Why ({names}): {sentences(found)}" for names, found in diagnoses(result).items()]
    if (about := explained(result)) and result.kind != "stress":
        where, summary = about
        if summary.diagnosis or result.latency_budget:
            shown.append(split(summary, result.latency_budget, where))
        why = [f"Why{where}: {sentences(summary.diagnosis)}"] if summary.diagnosis else []
    say(subject(result.manifest) + (f"; SLO {', '.join(result.slo)}" if result.slo else ""))
    print_tables(shown, console, simulated=result.simulated)
    console.print()
    for reason in reasons:
        say(f"Reason: {reason}")
    for text in why:
        say(text)
    for warning in result.warnings:
        say(f"Warning: {warning}", "yellow")
    say(result.answer, f"bold {_STYLES.get(outcome, '')}")


def print_answer(
    shown: Iterable[tables.Table], remarks: Iterable[str], answer: str, *, simulated: bool = False, outcome: str = ""
) -> None:
    console = standard_output()
    print_tables(shown, console, simulated=simulated)
    console.print()
    for text, style in (*((remark, "") for remark in remarks), (answer, f"bold {_STYLES.get(outcome, '')}")):
        console.print(_text(text, console, style), soft_wrap=True)


def print_tables(shown: Iterable[tables.Table], console: Console, *, simulated: bool = False) -> None:
    for table in shown:
        if table.rows:
            console.print()
            console.print(_text(labelled(table.title, simulated=simulated), console, "bold"), soft_wrap=True)
            console.print(_grid(table, console))
            if table.note:
                console.print(_text(table.note, console, "dim"))


def _text(text: str, console: Console, style: str = "") -> Text:
    """A Text is never read as markup or emoji codes; and a character that the stream lacks must not cost the result."""
    return Text(printable(text).encode(console.encoding, "replace").decode(console.encoding), style)


def _grid(table: tables.Table, console: Console) -> Grid:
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
