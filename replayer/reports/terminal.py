"""Results, as terminal tables."""

from rich.console import Console

from replayer.analysis.results import Result


def print_result(result: Result, console: Console) -> None:
    console.print(result.answer, markup=False)
