"""Fit the simulator's step costs to measured runs, by replaying their requests against it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from msgspec import field, structs

from replayer.analysis.inside import gauge
from replayer.analysis.judge import judge
from replayer.analysis.samples import Columns, count_gaps, tidy
from replayer.core.errors import NoAnswerError
from replayer.core.records import Origin, Record
from replayer.core.settings import Replica, Timing
from replayer.core.slo import Slo
from replayer.core.tables import Floats, Plan, Run
from replayer.runners.virtual import play_virtual
from replayer.simulator.hardware import BLOCK_TOKENS, configure

_FIT_REQUESTS = 5000
_FEWEST = 20
_SECTIONS = 3
_TIMEOUT_S = 1e9


class Comparison(Record, frozen=True, kw_only=True):
    name: str
    fitted: bool
    rate_rps: float | None
    measured_ms: dict[str, float | None]  # ttft_p50, ttft_p99, e2e_p50 and e2e_p99
    simulated_ms: dict[str, float | None]


class CalibrateResult(Record, frozen=True, kw_only=True):
    format: int
    kind: str = "calibrate"
    simulated: bool = True
    answer: str
    trusted: bool
    simulator: Replica
    latency_error: float | None  # the median over the figures of the steps that were not fitted
    measured_capacity_rps: float | None
    simulated_capacity_rps: float | None
    capacity_error: float | None
    steps: list[Comparison]
    manifest: Origin = field(default_factory=Origin)


@dataclass(frozen=True)
class Recording:
    """A run's requests as the server saw them, and the ones whose latencies are to be matched."""

    name: str
    run: Run
    chosen: range

    def plan(self) -> Plan:
        sent = Columns(self.run, (self.run.rows["outcome"] != "not_sent").to_numpy())
        # What came from the cache cost nothing, and the rows do not say which prompts were alike.
        prompts = np.where(sent.ok, sent["prompt_tokens"] - np.nan_to_num(sent["cached_tokens"]), np.nan)
        lengths = {"input_tokens": prompts, "output_tokens": np.where(sent.ok, sent["completion_tokens"], np.nan)}
        rows = sent.rows[["due_s", "stream", "client", "tenant", "request_id"]].reset_index(drop=True)
        for name, counts in lengths.items():
            rows[name] = np.where(np.isnan(counts), sent[name], counts).clip(min=1).astype(np.int64)
        rows["matched"] = sent.ok & rows["request_id"].between(self.chosen.start, self.chosen.stop - 1).to_numpy()
        rows["ttft_s"], rows["e2e_s"] = sent.measured("ttft"), sent.measured("e2e")
        last_s = (rows["due_s"] + rows["e2e_s"])[rows["matched"]].max()
        info = self.run.info
        duration_s = info.duration_s if info.measured_s else float(np.fmin(info.duration_s, last_s))
        return Plan(rows[~(rows["due_s"] > last_s)].drop(columns="request_id"), duration_s, measured_s=info.measured_s)


def _latencies_s(plan: Plan, replica: Replica | None) -> tuple[Floats, Floats]:
    """TTFT and E2E of the matched requests: as measured, or with `replica` as simulated."""
    matched = plan.column("matched")
    if replica is None:
        return plan.column("ttft_s")[matched], plan.column("e2e_s")[matched]
    rows = play_virtual(plan, configure(replica), _TIMEOUT_S).rows[matched]
    return (rows["first_token_s"] - rows["due_s"]).to_numpy(), (rows["end_s"] - rows["due_s"]).to_numpy()


def _traits(plan: Plan, ttft_s: Floats, e2e_s: Floats) -> Floats:
    """Means of logarithms over groups of requests, which move smoothly where single requests jump about."""
    matched = plan.column("matched")
    prompts, size = plan.column("input_tokens")[matched], int(matched.sum())
    groups = np.arange(size) * _SECTIONS // size * 2 + (prompts > np.median(prompts))
    traits = []
    for seconds in ttft_s, e2e_s - np.nan_to_num(ttft_s):
        known = ~np.isnan(plan.column("ttft_s")[matched]) if seconds is ttft_s else np.ones(size, bool)
        logs = np.log(np.nan_to_num(seconds[known]).clip(min=0) + 1e-3)
        sums, counts = (np.bincount(groups[known], each, 2 * _SECTIONS) for each in (logs, None))
        traits.append(sums / np.sqrt(counts.clip(min=1) * size / len(counts)))
    return np.concatenate(traits)


def _limits(recordings: Sequence[Recording], replica: Replica) -> Replica:
    """The slots and the KV pool, where the server's metrics or a queue show them."""
    pools, slots, most = [], [], 1
    for run in (recording.run for recording in recordings):
        served = Columns(run, (run.rows["outcome"] == "ok").to_numpy())
        first_s, end_s = np.fmin(served["first_token_s"], served["end_s"]), served["end_s"]
        streaming = np.searchsorted(np.sort(first_s), first_s, "right") - np.searchsorted(np.sort(end_s), first_s)
        most = max(most, int(np.percentile(streaming, 99)) if len(streaming) else 1)
        running, waiting = gauge(run, "running")[1], gauge(run, "waiting")[1]
        if len(running) == len(waiting):
            slots += running[waiting > 0].tolist()
        for time_s, usage in list(zip(*gauge(run, "kv_usage"), strict=True))[:400]:
            live = (first_s <= time_s) & (end_s > time_s)
            if usage > 0.05 and live.any() and len(served.rows) == (run.rows["sent_s"] > -1).sum():
                done = (time_s - first_s[live]) / (end_s - first_s)[live]
                tokens = served["input_tokens"][live] + done * served["output_tokens"][live] + BLOCK_TOKENS / 2
                pools.append(tokens.sum() / BLOCK_TOKENS / usage)
    # With no metrics, a ceiling on the streams is taken for slots. That cannot overstate what was measured.
    pinned = len(slots) > 0 and max(slots) >= most - 1 and np.mean(np.array(slots) >= max(slots) - 1) > 0.6
    found = round(max(slots)) if pinned else None if slots or pools else most
    kv_blocks = round(float(np.median(pools))) if len(pools) > 5 else None
    return structs.replace(
        replica, max_num_seqs=replica.max_num_seqs or found, kv_blocks=replica.kv_blocks or kv_blocks
    )


def fit(recordings: Sequence[Recording], replica: Replica) -> Replica:
    """`replica` has what is known of the server already."""
    from scipy.optimize import least_squares

    each = max(_FIT_REQUESTS // len(recordings), 300)
    plans = [replace(recording, chosen=recording.chosen[:each]).plan() for recording in recordings]
    plans = [plan for plan in plans if plan.column("matched").sum() >= 2 * _SECTIONS]
    if sum(plan.column("matched").sum() for plan in plans) < _FEWEST:
        raise NoAnswerError(f"Calibration needs {_FEWEST} successful requests to fit, and others to check. Run longer.")
    replica = _limits(recordings, replica)
    wanted = np.concatenate([_traits(plan, *_latencies_s(plan, None)) for plan in plans])
    # A long queue magnifies any small difference in speed, so its waits would drown all else.
    waits_s = np.array([np.mean(np.nan_to_num(_latencies_s(plan, None)[0])) + 1e-3 for plan in plans])
    trust = np.minimum(1, 1.5 * waits_s.min() / waits_s).clip(min=0.1)
    weights = np.concatenate([np.repeat([each, 1], 2 * _SECTIONS) for each in trust])
    start, *others = _first_guesses(plans)

    def timed(logs: Floats, budget: int) -> Replica:
        costs = (float(f"{value:.5g}") for value in (start * np.exp(logs)).clip(1e-6, 1e9))
        timing = Timing(**dict(zip(Timing.__struct_fields__, costs, strict=True)))
        return structs.replace(replica, timing=timing, max_num_batched_tokens=budget)

    def misfit(logs: Floats, budget: int) -> Floats:
        found = np.concatenate([_traits(plan, *_latencies_s(plan, timed(logs, budget))) for plan in plans])
        return np.append(weights * (found - wanted), 0.003 * logs)  # what the runs cannot tell stays near the guess

    def slopes(logs: Floats, budget: int) -> Floats:
        here = misfit(logs, budget)
        return np.column_stack([(misfit(logs + step, budget) - here) / 0.05 for step in 0.05 * np.eye(len(logs))])

    def refined(logs: Floats, budget: int, rounds: int) -> tuple[float, Floats]:
        found = least_squares(misfit, logs, slopes, args=[budget], loss="soft_l1", f_scale=0.1, max_nfev=rounds)
        return found.cost, found.x

    budgets = [replica.max_num_batched_tokens] if replica.max_num_batched_tokens else [2048, 512, 8192, 16_384]
    tries = (refined(np.log(guess / start), budgets[0], 5) for guess in (start, *others))
    logs = min(tries, key=lambda each: each[0])[1]
    # A rough fit may favour the wrong budget, so its favourite must clearly beat the usual one when both are refined.
    favourite = min(budgets, key=lambda budget: round(float(np.abs(misfit(logs, budget)).mean()), 3))
    fits = {budget: refined(logs, budget, 15) for budget in dict.fromkeys((budgets[0], favourite))}
    budget = favourite if fits[favourite][0] < 0.7 * fits[budgets[0]][0] else budgets[0]
    return timed(fits[budget][1], budget)


def _first_guesses(plans: Sequence[Plan]) -> list[Floats]:
    """In the order and the units of Timing, from the quickest requests. Batching is cheap only on a GPU."""
    ttft_s, e2e_s, prompts, outputs = (
        np.concatenate([plan.column(name)[plan.column("matched")] for plan in plans])
        for name in ("ttft_s", "e2e_s", "input_tokens", "output_tokens")
    )
    ttft_s = np.where(np.isnan(ttft_s), e2e_s / outputs, ttft_s)
    step_s = max(float(np.percentile((e2e_s - ttft_s) / np.maximum(outputs - 1, 1), 10)), 1e-4)
    token_s, prompt = float(np.percentile(ttft_s / prompts, 2)) / 2, float(prompts.mean())
    attention_s = token_s / 20 / prompt, token_s / prompt
    on_gpu = ttft_s.min() / 3, step_s / 4, step_s / 2, step_s / 20, token_s, token_s / 2, *attention_s
    on_cpu = ttft_s.min() / 6, step_s / 2, step_s / 100, ttft_s.min() / 2, token_s / 2, step_s / 3, *attention_s
    return [np.multiply(costs_s, [1e3, 1e3, 1e3, 1e3, 1e6, 1e6, 1e9, 1e9]) for costs_s in (on_gpu, on_cpu)]


def compare(recording: Recording, replica: Replica, *, fitted: bool) -> Comparison:
    plan = recording.plan()

    def figures(of: Replica | None) -> dict[str, float | None]:
        named = zip(("ttft", "e2e"), _latencies_s(plan, of), strict=True)
        known = {name: seconds[~np.isnan(seconds)] for name, seconds in named}
        return {
            f"{n}_p{p}": tidy(1000 * np.percentile(s, p)) if len(s) else None
            for n, s in known.items()
            for p in (50, 99)
        }

    rate_rps = tidy(recording.plan().rate_rps)
    return Comparison(
        name=recording.name, fitted=fitted, rate_rps=rate_rps, measured_ms=figures(None), simulated_ms=figures(replica)
    )


def capacity_rps(recordings: Sequence[Recording], replica: Replica, slos: Sequence[Slo], near_rps: float) -> float:
    """The highest rate at which these runs' requests, pooled, meet the SLOs on the simulated replica."""
    plans, config = [recording.plan() for recording in recordings], configure(replica)

    def holds(rate_rps: float) -> bool:
        counts = np.zeros((len(slos), 2), int)
        for plan in plans:
            scale, window = (plan.rate_rps or rate_rps) / rate_rps, plan.measured_s
            rows = plan.rows.assign(due_s=plan.rows["due_s"] * scale)
            scaled = replace(plan, rows=rows, measured_s=window and (window[0] * scale, window[1] * scale))
            columns = Columns(play_virtual(scaled, config, _TIMEOUT_S), scaled.measured)
            gaps = count_gaps(columns, [slo.bound_s for slo in slos if slo.metric == "itl"])
            counts += [(check.misses, check.samples) for check in judge(columns, gaps, slos).checks]
        return all(
            misses <= slo.allowed_misses(samples) for slo, (misses, samples) in zip(slos, counts.tolist(), strict=True)
        )

    low, high = near_rps / 8, near_rps * 8
    while high > 1.005 * low:
        middle = (low * high) ** 0.5
        low, high = (middle, high) if holds(middle) else (low, middle)
    return float(f"{low:.4g}")
