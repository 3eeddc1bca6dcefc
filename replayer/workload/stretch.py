"""The plan for one step: part of a workload, or several laps of it, at a given rate."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from replayer.core.errors import InputError
from replayer.core.tables import Floats, Plan
from replayer.workload.columns import GROUPS
from replayer.workload.retime import period_s
from replayer.workload.tasks import think_scaled

Laps = Callable[[int], Plan]

_CANDIDATES = 48
_MARGIN_RATES = 4  # the warm-up and the tail hold at most this many times the mean rate


def stretch(laps: Laps, first_row: int, requests: int, rate_rps: float, warm_up_s: float, tail_s: float) -> Plan:
    """`requests` rows from `first_row` of lap 1 on, measured at exactly `rate_rps`, between their neighbours."""
    before, after = (int(_MARGIN_RATES * rate_rps * seconds) + 64 for seconds in (warm_up_s, tail_s))
    rows = _rows(laps, first_row - before, before + requests + after)
    due_s = rows["due_s"].to_numpy()
    # Requests that share an instant stay on one side of each edge.
    start, end = (int(np.searchsorted(due_s, due_s[i])) for i in (before, before + requests))
    if end == start:
        return stretch(laps, first_row, 2 * requests, rate_rps, warm_up_s, tail_s)
    measured_s = (end - start) / rate_rps
    scale = measured_s / float(due_s[end] - due_s[start])
    due_s = warm_up_s + (due_s - due_s[start]) * scale
    end_s = float(due_s[end])
    kept = (due_s >= 0) & (due_s <= end_s + tail_s)
    rows = rows.assign(due_s=due_s)[kept].reset_index(drop=True)
    speedup = laps(1).speedup
    rows = think_scaled(rows, scale)
    speedup = speedup and speedup / scale
    return replace(laps(1), rows=rows, duration_s=end_s, speedup=speedup, measured_s=(warm_up_s, end_s), peak_s=None)


def joined_laps(laps: Laps, count: int) -> Plan:
    """Laps 1 to `count`, end to end."""
    each = [laps(lap + 1) for lap in range(count)]
    rows = _rows(lambda lap: each[lap - 1], 0, sum(len(plan.rows) for plan in each))
    return replace(each[0], rows=rows, duration_s=sum(map(_period_s, each)), peak_s=None)


def looped(plan: Plan, count: int) -> Plan:
    return joined_laps(lambda _: plan, count)


def uncached(plan: Plan) -> Plan:
    """With users' own prompts marked as copies, so that an earlier step has cached only their common openings."""
    if not plan.texts and "content" not in plan.rows:
        return plan
    own = (plan.column("text") >= 0) | ((plan.column("content") >= 0) & (plan.column("items") > 0))
    return replace(plan, rows=plan.rows.assign(copy=plan.column("copy") + own))


def _period_s(lap: Plan) -> float:
    if not lap.duration_s:
        raise InputError("The workload's requests all arrive at once, so it has no rate to vary. Use a longer one.")
    return period_s(lap.rows["due_s"].to_numpy(), lap.duration_s)


def _rows(laps: Laps, first: int, count: int) -> pd.DataFrame:
    """Rows of the laps laid end to end. `first` counts from the start of lap 1, and may be negative."""
    lap = 1
    while first < 0:
        lap -= 1
        first += len(laps(lap).rows)
    parts, offset_s = list[pd.DataFrame](), 0.0
    while count > 0:
        plan = laps(lap)
        part = plan.rows.iloc[first : first + count]
        parts.append(_apart(part.assign(due_s=part["due_s"] + offset_s), plan, len(parts) + 1))
        first, count = max(0, first - len(plan.rows)), count - len(part)
        lap, offset_s = lap + 1, offset_s + _period_s(plan)
    labels = parts[0].select_dtypes("category").columns
    rows = pd.concat(parts, ignore_index=True).astype(dict.fromkeys(labels, "category"))
    # A lap's last sessions run on into the next.
    return rows.sort_values("due_s", kind="stable", ignore_index=True) if "session" in rows else rows


def _apart(rows: pd.DataFrame, lap: Plan, number: int) -> pd.DataFrame:
    """The rows, sharing no session and no recorded text with those of another lap. Common prefixes stay shared."""
    for name in rows.columns.intersection(list(GROUPS)):
        rows[name] = np.where(rows[name] < 0, -1, rows[name] + (number << 40))
    if lap.prefixes is not None or lap.texts or "copy" in rows:
        rows["copy"] = replace(lap, rows=rows).column("copy") + (number << 24)
    return rows


def typical_starts(plan: Plan, requests: int, count: int) -> list[int]:
    """Where stretches of about `requests` rows are most like the whole in lengths and burstiness, best first."""
    size = len(plan.rows)
    inputs, outputs, due_s = (plan.rows[name].to_numpy() for name in ("input_tokens", "output_tokens", "due_s"))

    def traits(start: int, length: int) -> Floats:
        part = slice(start, start + length)
        gaps = np.diff(due_s[part])
        burstiness = gaps.std() / gaps.mean() if gaps.any() else 0.0
        return np.log1p([inputs[part].mean(), outputs[part].mean(), np.percentile(inputs[part], 99), burstiness])

    whole = traits(0, size)
    # Faster steps play longer stretches from the same start.
    lengths = [min(size, requests * times) for times in (1, 3)]
    starts = np.unique(np.linspace(0, size - lengths[0], _CANDIDATES).astype(int)).tolist()
    starts.sort(key=lambda start: sum(np.abs(traits(start, length) - whole).sum() for length in lengths))
    chosen: list[int] = []
    for start in starts:
        if all(abs(start - other) >= requests for other in chosen):
            chosen.append(start)
    return (chosen * count)[:count]
