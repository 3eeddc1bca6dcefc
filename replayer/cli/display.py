"""What a command shows while it works, on stderr, and how it ends."""

import os
import shutil
import sys
from pathlib import Path

from replayer.analysis.results import Check, Step
from replayer.core.records import Progress, Result
from replayer.core.text import printable
from replayer.core.units import format_duration, format_number
from replayer.report.document import INTERRUPTED, Bullets, describe
from replayer.report.files import result_json
from replayer.report.tables import step_outcome
from replayer.report.wording import METRICS
from replayer.runners.listener import Listener

_PLAIN_EVERY_S = 10.0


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

    def show(self, result: Result, *, as_json: bool, is_new: bool) -> int:
        """Gives the exit code. Reading an interrupted result again is no interruption."""
        from replayer.report.terminal import print_document, standard_output

        document = describe(result)
        self._line("")
        if as_json:
            sys.stdout.buffer.write(result_json(result))
            sys.stdout.flush()
            labelled = (each for each in document.shown("text") if isinstance(each, Bullets) and each.label)
            for text in (*(item for each in labelled for item in each.items), *document.warnings, document.answer):
                self.note(text)
        else:
            print_document(document, standard_output())
        if self.folder:
            page = self.folder / "report.html"
            advice = f" Open {page} for the charts." if page.exists() else ""
            self.note(f"Saved in {self.folder}.{advice}")
        if document.closing:
            self.note(document.closing)
        return 3 if document.exit_code == INTERRUPTED and not is_new else document.exit_code


def _heading(check: Check) -> str:
    return f"p{check.percentile:g} {METRICS[check.metric]}{printable(''.join(check.slo.partition('@')[1:]))}"


def _observed(check: Check) -> str:
    """With too few samples for the percentile, the figure is only the largest of them."""
    if check.observed_ms is None:
        return "failures" if check.misses else "-"
    few = check.samples * (100 - check.percentile) < 100 - 1e-6
    return f"{'max ' if few else ''}{format_duration(check.observed_ms / 1000)}"
