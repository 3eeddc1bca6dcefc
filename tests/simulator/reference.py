"""vLLM's step, done the slow and obvious way: every request, every step, with no sums kept."""

import math
from dataclasses import dataclass, field

import pandas as pd

from replayer.core.tables import Plan
from replayer.simulator.hardware import EngineConfig


def plan_of(due_s, input_tokens, output_tokens, stream=True, **fields) -> Plan:
    columns = {"due_s": due_s, "input_tokens": input_tokens, "output_tokens": output_tokens, "stream": stream}
    rows = pd.DataFrame(columns).astype({"due_s": float, "input_tokens": int, "output_tokens": int, "stream": bool})
    return Plan(rows, max(due_s, default=0.0), **fields)


@dataclass(eq=False)
class Job:
    arrival_s: float
    deadline_s: float
    prompt: int
    output: int
    computed: int = 0
    blocks: int = 0
    preemptions: int = 0
    scheduled_s: float | None = None
    tokens_s: list[float] = field(default_factory=list)

    @property
    def known(self) -> int:
        return self.prompt + len(self.tokens_s)


def simulate(plan: Plan, config: EngineConfig, timeout_s: float) -> list[Job]:
    jobs = [
        Job(row.due_s + config.front_end_s, row.due_s + timeout_s, row.input_tokens, row.output_tokens)
        for row in plan.rows.itertuples()
    ]
    waiting, running, now_s, start_s, ended = list(jobs), [], 0.0, 0.0, []
    while waiting or running:
        last_start_s, start_s = start_s, now_s if running else max(now_s, waiting[0].arrival_s)
        if overdue := [job for job in running + waiting if job.deadline_s <= start_s]:
            oldest = min(overdue, key=jobs.index)
            (running if oldest in running else waiting).remove(oldest)
            continue
        is_ahead = config.async_scheduling and running  # the batch was chosen as the last step began
        batch = _schedule(config, waiting, running, *((last_start_s, ended) if is_ahead else (start_s, [])))
        ended = []
        now_s = start_s + config.roofline.batch_s(sum(batch.values()), len(batch))
        now_s += sum(config.roofline.attention_s(tokens, job.computed) for job, tokens in batch.items())
        for job, tokens in batch.items():
            job.computed += tokens
            if job.computed == job.known:
                job.tokens_s.append(now_s)
            if len(job.tokens_s) == job.output:
                running.remove(job)
                ended.append(job)
    return jobs


def _schedule(
    config: EngineConfig, waiting: list[Job], running: list[Job], now_s: float, unseen: list[Job]
) -> dict[Job, int]:
    def free_blocks() -> int:
        return config.kv_blocks - sum(job.blocks for job in running)

    batch, budget, preempted = {}, config.max_num_batched_tokens, False
    for job in list(running):
        tokens = min(job.known - job.computed, budget)
        blocks = math.ceil((job.computed + tokens) / 16)
        while job in running and blocks - job.blocks > free_blocks():
            victim = running.pop()
            victim.computed = victim.blocks = 0
            victim.preemptions += 1
            waiting.insert(0, victim)
            preempted = True
        if job not in running or not tokens:
            break
        batch[job], job.blocks = tokens, blocks
        budget -= tokens
    while not preempted and budget and waiting and len(running) + len(unseen) < config.max_num_seqs:
        job = waiting[0]
        if job.arrival_s > now_s or math.ceil(job.known / 16) > free_blocks() - sum(each.blocks for each in unseen):
            break
        running.append(waiting.pop(0))
        batch[job] = min(job.known, budget)
        job.blocks = math.ceil(batch[job] / 16)
        budget -= batch[job]
        if job.scheduled_s is None:
            job.scheduled_s = now_s
    return batch
