"""The figures of a run's tasks."""

import numpy as np

from replayer.analysis.results import CriticalPath, ServerLoad, TaskFigures
from replayer.analysis.samples import Columns, floats, tidy
from replayer.core.tables import Flags


def task_figures(columns: Columns, window_s: tuple[float, float], server: ServerLoad | None) -> TaskFigures | None:
    """Of the tasks whose first call is among `columns`."""
    if not (tasks := columns.tasks):
        return None
    rows, own = columns.run.rows, np.isin(tasks.first, columns.rows["request_id"])
    if not own.any():
        return None
    ok, began = own & tasks.ok, ~np.isnan(tasks.time_s)
    calls_s, queue_s = tasks.on_path(floats(rows, "end_s") - floats(rows, "due_s")), floats(rows, "queue_s")
    calls, queued_s = tasks.on_path(np.ones(len(rows))), None
    if not np.isnan(queue_s).all():
        queued_s = tasks.on_path(queue_s)
    elif server and server.queue_mean_ms is not None:
        queued_s = np.minimum(calls * server.queue_mean_ms / 1000, calls_s)

    def path(chosen: Flags) -> CriticalPath:
        queue_ms = None if queued_s is None else round(1000 * float(queued_s[chosen].mean()), 3)
        return CriticalPath(
            calls=round(float(calls[chosen].mean()), 3),
            model_ms=round(1000 * float(calls_s[chosen].mean()) - (queue_ms or 0), 3),
            queue_ms=queue_ms,
            tools_ms=round(1000 * max(float((tasks.time_s - calls_s)[chosen].mean()), 0), 3),
        )

    prompts, cached = tasks.total(floats(rows, "prompt_tokens"))[own].sum(), floats(rows, "cached_tokens")
    starts_s, ends_s = np.sort(tasks.start_s[began]), np.sort((tasks.start_s + tasks.time_s)[began])
    # A whole run is followed to its last answer; a step's window ends while the load is still on.
    from_s, to_s = window_s if columns.run.info.measured_s else (0.0, float(ends_s.max(initial=0)))
    open_s = float((ends_s.clip(from_s, to_s) - starts_s.clip(from_s, to_s)).sum())
    return TaskFigures(
        planned=int(own.sum()),
        ok=int(ok.sum()),
        failed=int((own & tasks.failed).sum()),
        unfinished=int((own & tasks.unfinished).sum()),
        calls=round(float(tasks.total(np.ones(len(rows)))[own].mean()), 3),
        concurrent_mean=tidy(open_s / (to_s - from_s)) if to_s > from_s else None,
        concurrent_peak=int(
            (np.arange(1, len(starts_s) + 1) - np.searchsorted(ends_s, starts_s, "right")).max(initial=0)
        ),
        cached_share=tidy(tasks.total(cached)[own].sum() / prompts) if prompts and not np.isnan(cached).all() else None,
        critical_path=path(ok) if ok.any() else None,
        slowest_critical_path=path(ok & (tasks.time_s >= np.percentile(tasks.time_s[ok], 95))) if ok.any() else None,
    )
