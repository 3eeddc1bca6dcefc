"""A plan only estimates own prompts, and answers that end by themselves. A twin needs what the server counted."""

from dataclasses import replace

import numpy as np
import pandas as pd

from replayer.core.tables import Outcome, Plan


def with_counts(rows: pd.DataFrame) -> pd.DataFrame:
    """A run's rows. Those that the server gave no counts for get counts like the others'."""
    if "text" not in rows:
        return rows
    like, ok = _like(rows, rows), rows["outcome"] == Outcome.OK
    for name, counted, own in (
        ("input_tokens", "prompt_tokens", rows["text"] >= 0),
        ("output_tokens", "completion_tokens", rows.get("natural_end", False)),
    ):
        like[name] = rows[counted].where(ok & own).fillna(like[name]).clip(lower=1).astype(np.int64)
    return like


def as_served(plan: Plan, seen: pd.DataFrame | None) -> Plan:
    """With lengths like those counted in the rows of earlier runs. It is only for simulating."""
    return plan if seen is None or "text" not in plan.rows else replace(plan, rows=_like(plan.rows, seen))


def _like(rows: pd.DataFrame, seen: pd.DataFrame) -> pd.DataFrame:
    inputs, outputs = (rows[name].to_numpy() for name in ("input_tokens", "output_tokens"))
    seen = seen[(seen["outcome"] == Outcome.OK) & (seen["text"] >= 0)]
    if len(prompts := seen[seen["prompt_tokens"].fillna(0) > 0]):
        ratio = prompts["prompt_tokens"].sum() / prompts["input_tokens"].sum()
        inputs = np.where(rows["text"] >= 0, np.ceil(inputs * ratio).astype(np.int64), inputs)
    if "natural_end" in rows and len(answers := seen[seen["natural_end"] & (seen["completion_tokens"].fillna(0) > 0)]):
        # Each is drawn from the answers that had the nearest limit.
        limits, counts = answers.sort_values("output_tokens")[["output_tokens", "completion_tokens"]].to_numpy(int).T
        nearest = limits[np.searchsorted(limits, outputs).clip(max=len(limits) - 1)]
        low, high = np.searchsorted(limits, nearest), np.searchsorted(limits, nearest, "right")
        drawn = counts[np.random.default_rng(0).integers(low, high)]
        outputs = np.where(rows["natural_end"], np.where(nearest > outputs, drawn.clip(max=outputs), drawn), outputs)
    return rows.assign(input_tokens=inputs, output_tokens=outputs)
