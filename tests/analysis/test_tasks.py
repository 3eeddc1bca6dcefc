"""Tasks' times and critical paths, from timelines worked out by hand."""

import math

import pandas as pd
import pytest

from replayer.analysis.summary import analyse
from replayer.core.slo import parse_slos
from replayer.core.tables import LABELS, Plan, Run, planned_rows, run_info, run_rows

# Call 0 starts 1 and 2. Call 3 waits for both, and then for a tool. Times count from the task's start.
DIAMOND = [
    # after, think_s, due_s, end_s, queue_s
    ("", math.nan, 0, 2, 0.5),
    ("0", 1, 3, 4, 0.9),
    ("0", 0, 2, 7, 1),
    ("1 2", 3, 10, 11, 0),
]


def summary(*tasks, slos=(), ending="complete", lag_s=0):
    """Each task is the diamond, with the outcomes given, 100 s after the last."""
    table = pd.DataFrame(DIAMOND * len(tasks), columns=["after", "think_s", "due_s", "end_s", "queue_s"])
    task, outcomes = table.index // 4, pd.Series([each for own in tasks for each in own.split()])
    rows = table[["after", "think_s"]].assign(due_s=100.0 * task, task=task, call=table.index % 4, session=table.index)
    labels = {name: pd.Categorical(["a"] * len(rows)) for name in ("client", *LABELS)}
    plan = Plan(rows.assign(input_tokens=100, output_tokens=1, stream=False, **labels), 100 * len(tasks))
    due_s, sent = table["due_s"] + 100 * task, outcomes != "not_sent"
    observed = {
        "due_s": due_s,
        "sent_s": (due_s + lag_s).where(sent),
        "end_s": (table["end_s"] + 100 * task).where(sent),
    }
    observed |= {
        "outcome": outcomes,
        "queue_s": table["queue_s"],
        "prompt_tokens": 100,
        "cached_tokens": 25,
        "connect_s": 0,
    }
    run = Run(run_rows(planned_rows(plan), observed), tuple, run_info(plan, ending=ending))
    return analyse(run, parse_slos(slos)).summary


WHOLE = "ok ok ok ok"


def test_the_critical_path_goes_through_the_parent_that_ended_last():
    found = summary(WHOLE, WHOLE)
    path = found.tasks.critical_path
    assert (found.task_ms.max, path.calls, path.queue_ms, path.model_ms, path.tools_ms) == (11_000, 3, 1500, 6500, 3000)
    assert (found.tasks.cached_share, found.tasks.calls, found.tasks.concurrent_peak) == (0.25, 4, 1)
    assert found.tasks.concurrent_mean == pytest.approx(22 / 111)


def test_a_failure_off_the_critical_path_fails_the_task_too():
    found = summary(WHOLE, "ok timeout ok ok", "ok cancelled ok ok", slos=["task:p50=12s"])
    assert (found.tasks.planned, found.tasks.ok, found.tasks.failed) == (3, 2, 1)
    assert (found.checks[0].samples, found.checks[0].misses, found.verdict) == (3, 1, "pass")


@pytest.mark.parametrize(("bound", "verdict", "attainment"), [("11s", "pass", 1), ("10.9s", "fail", 0)])
def test_an_slo_judges_the_whole_task(bound, verdict, attainment):
    found = summary(WHOLE, WHOLE, slos=[f"task:p50={bound}"])
    assert (found.verdict, found.attainment) == (verdict, attainment)


@pytest.mark.parametrize(("bound", "verdict", "samples"), [("8s", "inconclusive", 0), ("6s", "fail", 2)])
def test_a_task_that_was_cut_short_counts_only_once_it_has_missed(bound, verdict, samples):
    found = summary(*["ok ok ok not_sent"] * 2, slos=[f"task:p50={bound}"], ending="deadline")
    assert (found.checks[0].verdict, found.checks[0].samples, found.tasks.unfinished) == (verdict, samples, 2)
    assert found.task_ms.max is None


def test_a_miss_that_the_generators_lag_along_the_path_could_explain_is_invalid():
    assert summary(WHOLE, WHOLE, slos=["task:p50=10.9s"], lag_s=0.04).checks[0].verdict == "invalid"
