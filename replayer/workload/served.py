"""A plan only estimates own texts, images, and answers that end by themselves. A twin needs the server's counts."""

from dataclasses import replace

import numpy as np
import pandas as pd

from replayer.core.outcome import Outcome
from replayer.core.tables import Flags, Ints, Plan


def has_estimates(rows: pd.DataFrame) -> bool:
    return "text" in rows or "content" in rows


def with_counts(rows: pd.DataFrame) -> pd.DataFrame:
    """A run's rows. Those that the server gave no counts for get counts like the others'."""
    if not has_estimates(rows):
        return rows
    like, ok = _like(rows, rows), rows["outcome"] == Outcome.OK
    for name, counted, own in (
        ("input_tokens", "prompt_tokens", _own_texts(rows) | _has_images(rows)),
        ("output_tokens", "completion_tokens", rows.get("natural_end", False)),
    ):
        like[name] = rows[counted].where(ok & own).fillna(like[name]).clip(lower=1).astype(np.int64)
    return like


def as_served(plan: Plan, seen: pd.DataFrame | None) -> Plan:
    """With lengths like those counted in the rows of earlier runs. It is only for simulating."""
    return plan if seen is None or not has_estimates(plan.rows) else replace(plan, rows=_like(plan.rows, seen))


def _own_texts(rows: pd.DataFrame) -> Flags:
    batches = (rows.get("content", -1) >= 0) & (rows.get("items", 0) > 0)
    return np.full(len(rows), (rows.get("text", -1) >= 0) | batches)


def _has_images(rows: pd.DataFrame) -> Flags:
    return np.full(len(rows), rows.get("images", 0) > 0)


def _more_for_images(rows: pd.DataFrame, seen: pd.DataFrame) -> Ints:
    """Beyond the plan. An image counts as those of its size did, or else as all did."""
    each = (seen["prompt_tokens"].astype(float) - seen["input_tokens"]) / seen["images"]
    sizes, seen_sizes = (part["image_width"] * 2**16 + part["image_height"] for part in (rows, seen))
    more = sizes.map(each.groupby(seen_sizes.to_numpy()).mean()).fillna(each.mean()) * rows["images"]
    return more.round().to_numpy(np.int64)


def _like(rows: pd.DataFrame, seen: pd.DataFrame) -> pd.DataFrame:
    inputs, outputs = (rows[name].to_numpy() for name in ("input_tokens", "output_tokens"))
    seen = seen[seen["outcome"] == Outcome.OK]
    if len(pictured := seen[_has_images(seen) & (seen["prompt_tokens"].fillna(0) > 0)]):
        inputs = (inputs + _more_for_images(rows, pictured)).clip(min=1)
    seen = seen[_own_texts(seen)]
    if len(prompts := seen[seen["prompt_tokens"].fillna(0) > 0]):
        ratio = prompts["prompt_tokens"].sum() / prompts["input_tokens"].sum()
        inputs = np.where(_own_texts(rows), np.ceil(inputs * ratio).astype(np.int64), inputs)
    if "natural_end" in rows and len(answers := seen[seen["natural_end"] & (seen["completion_tokens"].fillna(0) > 0)]):
        # Each is drawn from the answers that had the nearest limit.
        limits, counts = answers.sort_values("output_tokens")[["output_tokens", "completion_tokens"]].to_numpy(int).T
        nearest = limits[np.searchsorted(limits, outputs).clip(max=len(limits) - 1)]
        low, high = np.searchsorted(limits, nearest), np.searchsorted(limits, nearest, "right")
        drawn = counts[np.random.default_rng(0).integers(low, high)]
        outputs = np.where(rows["natural_end"], np.where(nearest > outputs, drawn.clip(max=outputs), drawn), outputs)
    return rows.assign(input_tokens=inputs, output_tokens=outputs)
