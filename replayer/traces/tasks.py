"""The tasks among a trace's rows, whichever layouts its files have."""

from itertools import chain
from typing import Any

from replayer.core.prefixes import Prefixes
from replayer.traces.span_sharing import add_sharing
from replayer.traces.span_tasks import SpanTasks
from replayer.traces.spans import Span
from replayer.traces.stated_tasks import stated_tasks
from replayer.traces.task_graph import add_columns
from replayer.traces.weka import weka_tasks


def read_tasks(
    values: dict[str, Any], spans: list[Span], start_us: float, source: str, *, skip: bool
) -> tuple[Prefixes | None, list[str]]:
    """Gives `values` the columns of tasks, less the rows that are left out. Returns the spans' sharing, and notes."""
    traces = [span.trace for span in spans if span.row >= 0]
    # A server's own spans have one call to a trace id, and are a plain log of requests.
    of_spans = SpanTasks(spans, values, start_us) if len(set(traces)) < len(traces) else None
    tasks = list(
        chain(
            stated_tasks(values) if values.keys() & {"call", "after"} else (),
            weka_tasks(values) if "conversation" in values else (),
            of_spans.tasks() if of_spans else (),
        )
    )
    for role in "task", "call", "after", "conversation", "agent", "took_s":
        values.pop(role, None)
    if not tasks:
        return None, []
    prefixes, (kept, notes) = None, add_columns(values, tasks, source, skip=skip)
    if of_spans:
        notes += of_spans.notes
        if "prefix" not in values:
            prefixes, remarks = add_sharing(values, of_spans.made, spans)
            notes += remarks
            if not prefixes:
                values.pop("prefix", None)
    if not kept.all():
        values |= {role: column[kept] for role, column in values.items()}
    return prefixes, notes
