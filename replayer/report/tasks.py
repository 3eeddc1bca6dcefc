"""The tables of a run's tasks."""

from replayer.analysis.results import CriticalPath, Summary
from replayer.core.units import format_number
from replayer.report.document import Table
from replayer.report.wording import latency, percent


def tasks(summary: Summary, where: str = "") -> Table | None:
    if not (found := summary.tasks):
        return None
    counts = {"Planned": found.planned, "Succeeded": found.ok, "Failed": found.failed}
    counts |= {"Unfinished": found.unfinished} if found.unfinished else {}
    cells = {name: f"{count:,}" for name, count in counts.items()} | {
        "Calls each": format_number(found.calls),
        "At once": f"mean {format_number(found.concurrent_mean)}, at most {found.concurrent_peak:,}",
        "Cached": percent(found.cached_share),
    }
    return Table(f"Tasks{where}", list(cells), [list(cells.values())], words=())


def critical_path(summary: Summary, where: str = "") -> Table | None:
    if not (found := summary.tasks) or not found.critical_path or not found.slowest_critical_path:
        return None

    def cells(path: CriticalPath) -> list[str]:
        parts_ms = path.model_ms, path.queue_ms, path.tools_ms
        whole_ms = sum(ms or 0 for ms in parts_ms)
        shown = ("-" if ms is None else f"{latency(ms)} ({ms / (whole_ms or 1):.0%})" for ms in parts_ms)
        return [format_number(path.calls), *shown, latency(whole_ms)]

    rows = [["Mean", *cells(found.critical_path)], ["Slowest 5%", *cells(found.slowest_critical_path)]]
    note = "The critical path is the chain of calls and tools that a task's last answer waited for."
    if found.critical_path.queue_ms is None:
        note += " The server gave no queue times, so they count as the model's."
    elif summary.queue_ms.mean is None:
        note += " Each call is given the server's mean queue time."
    return Table(f"Critical path of a task{where}", ["", "Calls", "Model", "Queue", "Tools", "Task"], rows, note=note)
