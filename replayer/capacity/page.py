"""What a search says beside its answer: its marks, its causes, and how much of it was measured."""

from dataclasses import replace

from replayer.analysis.conclude import FORMAT_1
from replayer.analysis.results import CapacityResult
from replayer.core.units import format_duration
from replayer.report.tables import Table, findings
from replayer.report.wording import percent


def marks(result: CapacityResult) -> Table:
    """The findings, as far as they fit one screen."""
    table = findings(result)
    rows = [row for row in table.rows if not row[0].endswith("zone")] if result.capacity_rps else []
    return replace(table, rows=rows, note="")


def evidence(result: CapacityResult) -> str | None:
    if result.meaning == "format_1":
        return FORMAT_1
    if not (found := result.evidence):
        return None
    if not found.periods:
        return "Measured: only the probes, so this is the twin's prediction."
    periods = f"{found.periods} periods" if found.periods > 1 else "one period"
    text = (
        f"Measured: {found.requests:,} requests in {periods}, with "
        f"{found.slow_share:.0%} of the workload's slowest, in {format_duration(result.server_time_s or 0)}."
    )
    errors = [
        f"{name} within {percent(round(share, 3))}"
        for name, share in (("TTFT", found.ttft_error), ("E2E", found.e2e_error))
        if share is not None
    ]
    if errors:
        text += f" The twin predicted the median request's {' and '.join(errors)}."
    return text


def causes(result: CapacityResult) -> Table:
    rows = [
        [f"With {cause.change}", f"{'at least ' if cause.at_least else ''}{cause.gain:+.0%}"] for cause in result.causes
    ]
    return Table("What would raise the capacity, as the twin predicts", ["Change", "Capacity"], rows)


def summary_lines(result: CapacityResult) -> list[str]:
    lines = [evidence(result)]
    if found := result.diagnosis:
        lines += [f"Why: {' '.join([found.finding, *found.evidence[:1]])}", f"Try: {found.advice}"]
    return [line for line in lines if line]
