"""Short loads that expose a server's costs and limits, before anything is known of it."""

from dataclasses import replace

import numpy as np

from replayer.core.tables import LABELS, Plan
from replayer.workload.stretch import unsent

_SHORT_PROMPT = 32
_VOLLEY_RPS = 400.0  # any faster, and the server's front end is what is measured


def one_at_a_time(workload: Plan, prompts: list[int], outputs: int, max_rps: float | None) -> Plan:
    labels = workload.rows[["client", *LABELS]].iloc[[0] * len(prompts)].reset_index(drop=True)
    rows = labels.assign(
        due_s=np.arange(len(prompts), dtype=float), input_tokens=prompts, output_tokens=outputs, stream=True
    )
    if max_rps:
        rows = rows.assign(session=0, think_s=1 / max_rps)
    return Plan(
        rows, len(prompts), concurrency=1, headers=workload.headers, models=workload.models, ranks=workload.ranks
    )


def warm_up(workload: Plan, max_rps: float | None) -> Plan:
    return one_at_a_time(
        workload, [min(int(workload.rows["input_tokens"].median()), 256)] * 6, _answer(workload), max_rps
    )


def alone(workload: Plan, max_rps: float | None) -> Plan:
    """Prefill against length, and decode against context. The longest come last, in case time runs out."""
    lengths = np.percentile(workload.column("input_tokens"), [5, 25, 50, 50, 75, 90, 97, 99.5], method="lower").tolist()
    short = min(_SHORT_PROMPT, lengths[0])
    return one_at_a_time(workload, [short, short, max(lengths[0] // 2, short), *lengths], _answer(workload), max_rps)


def _answer(workload: Plan) -> int:
    return min(int(workload.rows["output_tokens"].max()), 8)


def volley(workload: Plan, first: int, count: int, longest_answer: int, max_rps: float | None) -> Plan:
    """The workload's own requests, nearly at once: decode against batch, the token budget, seats and the KV pool."""
    gap_s = 1 / min(max_rps or _VOLLEY_RPS, _VOLLEY_RPS)
    rows = workload.rows.iloc[first : first + count].drop(columns=["think_s", "cancel_tokens"], errors="ignore")
    outputs = rows["output_tokens"].clip(upper=longest_answer)
    rows = rows.assign(due_s=gap_s * np.arange(len(rows)), output_tokens=outputs, stream=True).reset_index(drop=True)
    return unsent(replace(workload, rows=rows, duration_s=gap_s * len(rows), concurrency=None, retries={}, peak_s=None))
