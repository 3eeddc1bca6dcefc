"""Published measurements of real GPUs, read in place, beside the simulator. docs/benchmarks.md credits them."""

import json
import math
import re
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from replayer.capacity.fit import fit_engine
from replayer.capacity.recording import Recording
from replayer.core.errors import InputError
from replayer.core.outcome import Outcome
from replayer.core.prefixes import Prefixes
from replayer.core.settings import Replica, Router
from replayer.core.tables import Floats, Plan, Run, planned_rows, run_info, run_rows
from replayer.runners.fleet.layout import Fleet
from replayer.runners.fleet.simulate import simulate
from replayer.simulator.engine import Engine, Request
from replayer.simulator.hardware import configure
from replayer.simulator.roofline import Efficiency
from tests.support.servers import GPU_DATA

CONFIGS = GPU_DATA / "aiconfigurator" / "model_configs"
FITTED_MODELS = ("meta-llama/Llama-3.1-70B", "MiniMaxAI/MiniMax-M2.5", "Qwen/Qwen3-32B")
_CONFIG_OF = {
    "meta-llama/Llama-3.1-70B": "meta-llama/Meta-Llama-3.1-70B",
    "nvidia/Llama-3.1-8B-Instruct-FP8": "meta-llama/Meta-Llama-3.1-8B",
}


def config_path(model: str) -> str:
    return str(CONFIGS / f"{_CONFIG_OF.get(model, model).replace('/', '--')}_config.json")


class SiliconRow(NamedTuple):
    model: str
    replica: Replica
    users: int
    lengths: tuple[int, int]
    shares: tuple[float, float]  # of those, between which lengths are drawn
    ttft_ms: float
    tpot_ms: float


@cache
def silicon_rows() -> list[SiliconRow]:
    """Every distinct, aggregated row of vLLM. Expert and data parallelism count as tensor parallelism."""
    rows = pd.read_csv(GPU_DATA / "aiconfigurator" / "silicon_sample.csv").query("backend == 'vllm' and mode == 'agg'")
    found = []
    for row in rows.drop_duplicates(rows.columns.difference(["id", "silicon_data_source"])).to_dict("records"):
        model, stated = row["model_path"], re.search(r"silicon_concurrency=(\d+)", row["silicon_data_source"])
        is_inferencemax = not math.isnan(row["attention_dp_size"])  # the others are NVIDIA's own runs
        replica = Replica(
            model=config_path(model),
            gpu=row["system"].removesuffix("_sxm"),
            gpus=int(max(row["tp_size"], 1 if is_inferencemax else row["moe_tp_size"] * row["moe_ep_size"])),
            quantization=None if pd.isna(row["precision"]) else row["precision"],
            # As NVIDIA's checkpoints ask. gpt-oss has its own.
            kv_cache_dtype="fp8"
            if "nvidia/" in model or (row["precision"] == "fp4" and "oss" not in model)
            else "auto",
            gpu_memory_utilization=0.92,  # these servers are older than the default of 1
        )
        users = int(stated[1] if stated else row["batch_size"])
        figures = row["silicon_ttft_ms"], row["silicon_tpot_ms"]
        found.append(
            SiliconRow(
                model, replica, users, (row["isl"], row["osl"]), (0.8, 1) if is_inferencemax else (0.9, 1.1), *figures
            )
        )
    return found


def silicon_errors(row: SiliconRow, efficiency: Efficiency) -> tuple[float, float]:
    """Of mean TTFT and TPOT, as simulated over measured. As in InferenceMAX, each user sends ten requests in turn."""
    try:
        config = configure(row.replica, efficiency)
    except InputError:  # it is said not to fit
        return math.inf, math.inf
    lengths = np.random.default_rng(0).uniform(*row.shares, (10 * row.users, 2)) * row.lengths
    engine, sent, waiting = Engine(config), list[Request](), lengths.round().astype(int).tolist()
    free_s = [0.0] * row.users
    while True:
        for at_s in free_s[: len(waiting)]:
            sent.append(Request(at_s + config.front_end_s, *waiting.pop()))
            engine.add(sent[-1])
        if engine.next_step_s == math.inf:
            break
        engine.step(math.inf)
        free_s = [each.end_s for each in engine.finished]
    ttft_s = np.mean([each.first_token_s - each.arrival_s for each in sent]) + config.front_end_s
    tpot_s = np.mean([(each.end_s - each.first_token_s) / (each.output_tokens - 1) for each in sent])
    return float(1000 * ttft_s / row.ttft_ms), float(1000 * tpot_s / row.tpot_ms)


REAL_RUNS = (
    *("RTX4090/Llama-3.1-8B", "RTXPRO6000/Llama-3.1-8B"),
    *("RTXPRO6000/Qwen3-32B", "RTXPRO6000/Qwen3-30B-A3B-Instruct-2507"),
)


def _real_run(name: str) -> tuple[Plan, pd.DataFrame, dict[str, Any]]:
    folder = GPU_DATA / "LLMServingSim" / name / "vllm"
    rows = pd.DataFrame(map(json.loads, (folder / "requests.jsonl").read_text().splitlines()))
    rows = rows.sort_values("queued_ts", kind="stable", ignore_index=True)  # `arrival_time` is on another clock
    times = rows[["queued_ts", "first_token_ts", "last_token_ts"]] - rows["queued_ts"][0]
    planned = {"due_s": times["queued_ts"], "input_tokens": rows["input_toks"], "output_tokens": rows["output_toks"]}
    plan = Plan(pd.DataFrame(planned).assign(stream=True), float(times["queued_ts"].max()))
    return plan, times, json.loads((folder / "meta.json").read_text())


def _latencies_ms(plan: Plan, first_s: Floats, end_s: Floats, part: slice) -> dict[str, float]:
    seconds = {"TTFT": first_s - plan.column("due_s"), "TPOT": (end_s - first_s) / (plan.column("output_tokens") - 1)}
    return {f"p{p} {m}": 1000 * float(np.percentile(s[part], p)) for m, s in seconds.items() for p in (50, 99)}


def predict_second_half(name: str) -> tuple[dict[str, float], dict[str, float]]:
    """Measured and predicted, for the later 150 requests. The fit sees all arrivals, and the others' latencies."""
    plan, times, meta = _real_run(name)
    half, engine = len(times) // 2, meta["engine_kwargs"]
    seen, (due_s, first_s, end_s) = np.arange(len(times)) < half, times.to_numpy().T
    observed = {
        **dict.fromkeys(("due_s", "sent_s"), due_s),
        "first_token_s": np.where(seen, first_s, np.nan),
        "end_s": np.where(seen, end_s, end_s[seen].max()),
        "outcome": np.where(seen, Outcome.OK.value, Outcome.UNFINISHED.value),
    }
    recording = Recording(1, "case", 0, Run(run_rows(planned_rows(plan), observed), tuple, run_info(plan)))
    ranks = engine["data_parallel_size"]  # they share their experts, so they step together as one engine
    known = Replica(
        async_scheduling=True,
        max_num_seqs=ranks * engine["max_num_seqs"],
        max_num_batched_tokens=ranks * engine["max_num_batched_tokens"],
        kv_blocks=meta.get("kv_cache", {}).get("num_gpu_blocks"),
    )
    twin = fit_engine([recording], known, 1e9)
    rows, later = twin.play(plan).rows.sort_values("request_id"), slice(half, None)
    predicted = _latencies_ms(plan, rows["first_token_s"].to_numpy(), rows["end_s"].to_numpy(), later)
    return _latencies_ms(plan, first_s, end_s, later), predicted


class RoutedFleet(NamedTuple):
    replica: Replica
    replicas: int


# `default` and `estimated` remember where they sent a prefix, as our router does. `precise` is told what is cached.
POLICIES: dict[str, Router] = dict.fromkeys(("precise", "default", "estimated"), "prefix-aware")
POLICIES |= {"load": "least-loaded", "random": "random"}
# The second does not name its GPUs. Its KV pool and its idle token gap are those of two H100s.
LLM_D = {
    "37-capacity": RoutedFleet(Replica(model="llama-3.3-70b", gpus=4, kv_blocks=461_376 // 16), 4),
    "73-capacity": RoutedFleet(Replica(model=config_path("Qwen/Qwen3-32B"), gpus=2, kv_blocks=307_328 // 16), 8),
}


def llm_d_published(name: str) -> dict[str, dict[float, float]]:
    """For each policy and rate, the mean TTFT in seconds."""
    found: dict[str, dict[float, float]] = {}
    for section in (GPU_DATA / "llm-d-kv-cache" / name / "README.md").read_text().split("### QPS = ")[1:]:
        head, _, *rows = (line.split("|") for line in section.splitlines() if line.startswith("|"))
        for row in rows:
            cell = row[head.index(" TTFT mean (s) ")]
            found.setdefault(row[1].strip().removesuffix("-scheduling"), {})[float(section.split()[0])] = float(cell)
    return found


@cache
def llm_d_simulated(name: str, router: Router) -> dict[float, float]:
    """The published stages in order, each once the last has drained, and each going round the same set of prompts."""
    text = (GPU_DATA / "llm-d-kv-cache" / name / "README.md").read_text()
    stages = [(float(rate), float(s)) for rate, s in re.findall(r"- rate: (\d+).*\n +duration: (\d+)", text)]
    keys = "num_groups", "num_prompts_per_group", "system_prompt_len", "question_len", "output_len"
    groups, each, system, question, answer = (int(re.findall(rf"\n +{key}: (\d+)", text)[0]) for key in keys)
    random = np.random.default_rng(0)
    parts = [1000 * i + np.sort(random.uniform(0, s, int(rate * s))) for i, (rate, s) in enumerate(stages)]
    due_s = np.concatenate(parts)
    prompts = np.resize(random.permutation(groups * each), len(due_s))
    rows = {"due_s": due_s, "input_tokens": system + question, "output_tokens": answer, "stream": True}
    rows |= {"prefix": groups + prompts, "prefix_tokens": system + question}
    parents = np.append(np.full(groups, -1), np.arange(groups * each) // each)
    tree = Prefixes(parents, np.where(parents < 0, system, system + question))
    plan, fleet = Plan(pd.DataFrame(rows), float(due_s[-1]), prefixes=tree), LLM_D[name]
    run = simulate(plan, configure(fleet.replica), Fleet((fleet.replicas,), router, timeout_s=1e4)).run
    ttfts_s = (run.rows["first_token_s"] - run.rows["due_s"]).groupby(run.rows["due_s"] // 1000).mean()
    return {rate: float(ttft_s) for (rate, _), ttft_s in list(zip(stages, ttfts_s, strict=True))[1:]}


def breaking_rate(ttfts_s: dict[float, float]) -> float | None:
    """The first rate at which the mean TTFT is over 5 s."""
    return min((rate for rate, ttft_s in ttfts_s.items() if ttft_s > 5), default=None)
