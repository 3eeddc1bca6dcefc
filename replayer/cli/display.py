"""What a command shows while it works, on stderr, and how it ends."""

import os
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import typer
from msgspec import Struct

from replayer.analysis.results import Check, Result, RunResult, Step
from replayer.core.records import Progress
from replayer.core.tables import PLANNED_ENDINGS
from replayer.core.text import printable
from replayer.core.units import format_duration, format_number
from replayer.report.files import result_json
from replayer.report.tables import step_outcome
from replayer.report.wording import METRICS
from replayer.runners.listener import Listener

_PLAIN_EVERY_S = 10.0
_RUN_CODES = {"pass": 0, "fail": 1, "inconclusive": 3, "invalid": 3}
_CAPACITY_CODES = {"found": 0, "nothing_failed": 0, "everything_failed": 1, "generator_limit": 3, "unfinished": 3}


class Display(Listener):
    """One live line on a terminal, plain lines elsewhere. Drawn by hand, since a rich layout would stall the load."""

    def __init__(self) -> None:
        self.folder: Path | None = None
        self._live = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._label, self._headings = "", list[str]()
        self._plain_at_s = _PLAIN_EVERY_S

    def note(self, text: str) -> None:
        self._line(printable(text))

    def _line(self, text: str, end: str = "\n") -> None:
        # One write, since the terminal may be slow.
        sys.stderr.write(("\r\x1b[K" if self._live else "") + text + end)
        sys.stderr.flush()

    def progress(self, progress: Progress) -> None:
        of = f"/{progress.duration_s:,.0f}" if progress.elapsed_s <= progress.duration_s or not self._label else ""
        text = (
            f"{self._label}{progress.elapsed_s:,.0f}{of} s: {progress.sent:,} sent, "
            f"{progress.in_flight:,} open, {progress.ok:,} ok, {progress.failed:,} failed"
        )
        if progress.recent_ttft_s is not None:
            text += f", TTFT up to {format_duration(progress.recent_ttft_s)}"
        if self._live:
            self._line(text[: shutil.get_terminal_size().columns - 1], end="")
        elif progress.elapsed_s >= self._plain_at_s:
            self._plain_at_s += _PLAIN_EVERY_S * (3 if self._label else 1)
            self._line(text)

    def step_begins(self, number: int, role: str, level: float) -> None:
        self._label, self._plain_at_s = (
            f"{number:>4}  {role:<9}  {format_number(level or None):>7}  ",
            3 * _PLAIN_EVERY_S,
        )
        if self._live:
            self._line(self._label, end="")

    def step_ends(self, step: Step) -> None:
        counts = step.requests
        cells = {
            "Step": str(step.number),
            " " * 9: f"{step.case or step.role:<9}",
            "   Load": format_number(step.level or None),
        }
        cells["Requests"] = f"{counts.planned - counts.not_sent:,}"
        cells |= {f"{_heading(check):>11}": _observed(check) for check in step.checks if check.metric != "errors"}
        cells["Failed"] = f"{counts.failed:,}"
        if list(cells) != self._headings:
            self._headings = list(cells)
            self._line("")
            self._line("  ".join(cells))
        self._line("  ".join([*(cell.rjust(len(heading)) for heading, cell in cells.items()), step_outcome(step)]))

    def saved(self, folder: Path) -> None:
        self.folder, self._label, self._headings = folder, "", []

    def serving(self, url: str) -> None:
        print(url, flush=True)
        self.note(f"A simulated replica is serving at {url}. Ctrl-C stops it.")

    def conclude(self, result: Struct, show: Callable[[], None], *, as_json: bool, remarks: Sequence[str] = ()) -> None:
        """`show` prints the result for people. With JSON on stdout, they get only the `remarks`."""
        self._line("")
        if as_json:
            sys.stdout.buffer.write(result_json(result))
            sys.stdout.flush()
            for text in remarks:
                self.note(text)
        else:
            show()
        if self.folder:
            page = self.folder / "report.html"
            self.note(f"Saved in {self.folder}.{f' Open {page} for the charts.' * page.exists()}")

    def finish(self, result: Result, *, as_json: bool, rebuilt: bool = False) -> NoReturn:
        def show() -> None:
            from replayer.report.terminal import print_result, standard_output

            print_result(result, standard_output())

        reasons = result.reasons if isinstance(result, RunResult) else ()
        self.conclude(result, show, as_json=as_json, remarks=(*reasons, *result.warnings, result.answer))
        raise typer.Exit(_exit_code(result, rebuilt=rebuilt))


def _heading(check: Check) -> str:
    return f"p{check.percentile:g} {METRICS[check.metric]}{printable(''.join(check.slo.partition('@')[1:]))}"


def _observed(check: Check) -> str:
    """With too few samples for the percentile, the figure is only the largest of them."""
    if check.observed_ms is None:
        return "failures" if check.misses else "-"
    few = check.samples * (100 - check.percentile) < 100 - 1e-6
    return f"{'max ' if few else ''}{format_duration(check.observed_ms / 1000)}"


def _exit_code(result: Result, *, rebuilt: bool) -> int:
    if isinstance(result, RunResult):
        ending, code = result.ending, _RUN_CODES[result.verdict]
    else:
        ending = result.steps[-1].ending if result.steps else "complete"
        code = _CAPACITY_CODES[result.finding] if result.kind == "capacity" else _RUN_CODES[result.verdict]
        if result.kind == "capacity" and result.outage:
            ending = "server_lost"
        elif result.partial and ending in PLANNED_ENDINGS:
            ending = "interrupted"
    if ending == "interrupted" and not rebuilt:
        return 130
    return 3 if result.partial else code
