"""What a command shows while it works, on stderr, and how it ends."""

import os
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import typer
from msgspec import Struct

from replayer.analysis.results import Result, RunResult, Step
from replayer.core.records import Progress
from replayer.core.tables import PLANNED_ENDINGS
from replayer.core.text import printable
from replayer.core.units import format_duration, format_number
from replayer.experiments.listener import Listener
from replayer.reports.files import result_json
from replayer.reports.tables import step_outcome

_PLAIN_EVERY_S = 10.0
_RUN_CODES = {"pass": 0, "fail": 1, "inconclusive": 3, "invalid": 3}
_CAPACITY_CODES = {"found": 0, "nothing_failed": 0, "everything_failed": 1, "generator_limit": 3, "unfinished": 3}
_STEP_LINE = "{:>4}  {:<9}  {:>8}  {:>8}  {:>9}  {:>9}  {:>6}  {}"


class Display(Listener):
    """One live line on a terminal, plain lines elsewhere. Drawn by hand, since a rich layout would stall the load."""

    def __init__(self) -> None:
        self.folder: Path | None = None
        self._live = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._label = ""
        self._plain_at_s = _PLAIN_EVERY_S

    def note(self, text: str) -> None:
        self._line(printable(text))

    def _line(self, text: str, end: str = "\n") -> None:
        # One write, since the terminal may be slow; and never a failure, since the reader may have gone.
        try:
            sys.stderr.write(("\r\x1b[K" if self._live else "") + text + end)
            sys.stderr.flush()
        except OSError:
            pass

    def progress(self, progress: Progress) -> None:
        text = (
            f"{self._label}{progress.elapsed_s:,.0f}/{progress.duration_s:,.0f} s: {progress.sent:,} sent, "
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
        if not self._label:
            self._line(
                "\n" + _STEP_LINE.format("Step", "", "Load", "Requests", "p99 TTFT", "p99 E2E", "Failed", "Verdict")
            )
        self._label, self._plain_at_s = (
            f"{number:>4}  {role:<9}  {format_number(level):>8}  ",
            3 * _PLAIN_EVERY_S,
        )
        if self._live:
            self._line(self._label, end="")

    def step_ends(self, step: Step) -> None:
        ttft, e2e = ("-" if ms is None else format_duration(ms / 1000) for ms in (step.ttft_ms.p99, step.e2e_ms.p99))
        counts = step.requests
        figures = format_number(step.level), f"{counts.planned - counts.not_sent:,}", ttft, e2e, f"{counts.failed:,}"
        self._line(_STEP_LINE.format(step.number, step.case or step.role, *figures, step_outcome(step)))

    def saved(self, folder: Path) -> None:
        self.folder, self._label = folder, ""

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
            from replayer.reports.terminal import print_result, standard_output

            print_result(result, standard_output())

        reasons = result.reasons if isinstance(result, RunResult) else ()
        self.conclude(result, show, as_json=as_json, remarks=(*reasons, *result.warnings, result.answer))
        raise typer.Exit(_exit_code(result, rebuilt=rebuilt))


def _exit_code(result: Result, *, rebuilt: bool) -> int:
    if isinstance(result, RunResult):
        ending, code = result.ending, _RUN_CODES[result.verdict]
    else:
        ending = result.steps[-1].ending if result.steps else "complete"
        code = _CAPACITY_CODES[result.finding] if result.kind == "capacity" else _RUN_CODES[result.verdict]
        if result.partial and ending in PLANNED_ENDINGS:
            ending = "interrupted"
    if ending == "interrupted" and not rebuilt:
        return 130
    return 3 if result.partial else code
