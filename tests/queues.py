"""Runs made by hand, or by a textbook queue, whose right answers are known."""

import numpy as np
import pandas as pd

from replayer.core.tables import Gaps, Plan, Run, RunInfo, planned_rows, run_rows


def made_run(ttft_s, *, rate=10.0, gaps_s=None, ending="complete", stream=True, **columns):
    """Evenly spaced requests. `gaps_s` has a row of token gaps for each."""
    ttft_s = np.asarray(ttft_s, float)
    count = len(ttft_s)
    gaps_s = np.full((count, 4), 0.01) if gaps_s is None else np.asarray(gaps_s, float)
    due_s, tokens = np.arange(count) / rate, gaps_s.shape[1] + 1
    labels = pd.Categorical(["a"] * count)
    plan = pd.DataFrame({"due_s": due_s, "input_tokens": 20, "output_tokens": tokens, "stream": stream})
    plan = plan.assign(client=labels, tenant=labels)
    observed = {
        "sent_s": due_s + columns.pop("lag_s", 0),
        "first_token_s": np.where(stream, due_s + ttft_s, np.nan),
        "end_s": due_s + ttft_s + gaps_s.sum(axis=1),
        "prompt_tokens": 20,
        "completion_tokens": tokens,
        "chunks": tokens,
        "outcome": "ok",
        "max_gap_s": gaps_s.max(axis=1),
        **dict.fromkeys(("connect_s", "read_lag_s", "stall_s", "stalls"), 0),
    }
    rows = run_rows(planned_rows(Plan(plan, count / rate)), observed | columns)
    ids = np.flatnonzero((rows["outcome"] == "ok") & rows["stream"])
    batch = Gaps(ids, np.arange(len(ids) + 1) * (tokens - 1), np.rint(gaps_s[ids].ravel() * 1e6).astype(np.uint32))
    return Run(rows, lambda: [batch], RunInfo(count / rate, ending=ending))
