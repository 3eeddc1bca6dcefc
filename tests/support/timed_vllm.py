"""Traces and devices for searches of vLLM with a timed device."""

import json
import math
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import replayer
from replayer.core.settings import Replica
from replayer.simulator.engine import Engine, Request
from replayer.simulator.hardware import EngineConfig, configure
from replayer.simulator.roofline import Roofline
from tests.support.servers import TIMED_VLLM, TRACES, timed_vllm_environment


@dataclass(frozen=True)
class Case:
    title: str
    ttft_ms: int
    tpot_ms: int
    between_rps: tuple[float, float]
    recorded: str | None = None
    median_tokens: tuple[int, int] = (0, 0)
    device: dict[str, Any] = field(default_factory=dict)
    context_tokens: int = 131_072

    @property
    def flags(self) -> list[object]:
        flags = ["--additional-config", json.dumps(self.device), "--max-model-len", self.context_tokens]
        # The truth is computed with no prefix cache. With one, a preempted request resumes sooner.
        return [*flags, "--no-enable-prefix-caching"] if "kv_tokens" in self.device else flags

    def trace(self, folder: Path) -> Path:
        """A generated one has bursts, and a rise and fall."""
        trace, source = folder / "trace.csv", TRACES / "azure-2023" / str(self.recorded)
        if not self.recorded:
            lengths = {
                side: {"distribution": "lognormal", "median": median, "sigma": 0.5, "max": 5 * median}
                for side, median in zip(("input_tokens", "output_tokens"), self.median_tokens, strict=True)
            }
            curve = {"shape": "daily", "peak": 1.4, "peak_at": "10m", "period": "30m"}
            client = {"name": "a", "rate": 4, "arrivals": "gamma", "cv": 1.5, "curve": curve, **lengths}
            (source := folder / "scenario.yaml").write_text(json.dumps({"duration": "30m", "clients": [client]}))
        if not trace.exists():
            replayer.compose(source, out=trace)
        return trace


CASES = {
    "conversation": Case("Azure conversation", 2000, 100, (3, 4.5), "AzureLLMInferenceTrace_conv.csv"),
    "code": Case("Azure code", 2000, 200, (0.18, 0.3), "AzureLLMInferenceTrace_code.csv"),
    "prefill": Case("Bound by prefill", 2500, 400, (0.8, 3), None, (1500, 20), {"floor_ms": 8, "token_ms": 0.12}),
    "decode": Case("Bound by decode", 2000, 50, (2, 10), None, (300, 120), {"floor_ms": 20, "context_us": 1.2}),
    "kv": Case("Bound by KV cache", 2000, 100, (2, 10), None, (600, 150), {"kv_tokens": 20_000}, 8192),
}


class _DeviceCosts(Roofline):
    """The step costs that the timed device has by default."""

    def batch_s(self, tokens: int, requests: int) -> float:
        return float((0.01**3 + (80e-6 * -(-tokens // 8) * 8) ** 3) ** (1 / 3))

    def attention_s(self, tokens: int, stored: int) -> float:
        return 80e-9 * stored + 3e-9 * tokens * (stored + tokens / 2)


def equal_engine(seqs: int, batch: int, kv_tokens: int = 400_000, *, async_scheduling: bool = True) -> EngineConfig:
    """Our engine with the timed device's costs, and as in truth.py with no front end and no prefix cache."""
    replica = Replica(max_num_seqs=seqs, max_num_batched_tokens=batch, async_scheduling=async_scheduling)
    costs = _DeviceCosts(0, 0, 0, 0, 0, 0, kv_read_s=83e-9)
    blocks = kv_tokens // 16 - 1  # vLLM keeps one empty
    return replace(configure(replica), roofline=costs, front_end_s=0, kv_blocks=blocks, prefix_caching=False)


def engine_rps(config: EngineConfig, trace: Path, ttft_ms: float, tpot_ms: float) -> tuple[float, int]:
    """The capacity as truth.py defines it, and the preemptions there."""
    rows = pd.read_csv(trace).sort_values(["timestamp_ms", "input_tokens", "output_tokens"])
    at, inputs, outputs = (rows[name].to_numpy() for name in ("timestamp_ms", "input_tokens", "output_tokens"))
    at, low, high = (at - at[0]) / (at[-1] - at[0]) * len(at), 0.2, 20.0
    while high / low > 1.002:
        rate, engine = (low * high) ** 0.5, Engine(config)
        requests = list(map(Request, (at / rate).tolist(), inputs.tolist(), outputs.tolist()))
        engine.incoming.extend(requests)
        while engine.next_step_s < math.inf:
            engine.step(math.inf)
        first_s, end_s = np.array([(each.first_token_s, each.end_s) for each in requests]).T
        p99s_s = (
            np.percentile(first_s - at / rate, 99),
            np.percentile(((end_s - first_s) / (outputs - 1).clip(min=1))[outputs > 1], 99),
        )
        low, high = (rate, high) if p99s_s[0] <= ttft_ms / 1e3 and p99s_s[1] <= tpot_ms / 1e3 else (low, rate)
    return low, engine.preemptions


def first_requests(folder: Path, count: int) -> Path:
    """Of Azure's conversation trace."""
    whole = pd.read_csv(CASES["conversation"].trace(folder))
    whole.head(count).to_csv(path := folder / f"first-{count}.csv", index=False)
    return path


def vllm_rps(trace: Path, ttft_ms: float, tpot_ms: float, between_rps: Sequence[float], *flags: object) -> float | None:
    """From vLLM's own engine on a virtual clock, to 1%. None if it is outside `between_rps`."""
    bounds = "--ttft-ms", ttft_ms, "--tpot-ms", tpot_ms, "--between", *between_rps
    words = timed_vllm_environment() / "bin/python", TIMED_VLLM / "truth.py", trace, *bounds, *flags
    found = re.findall(r"capacity ([\d.]+) requests/s", subprocess.check_output(list(map(str, words)), text=True))
    return float(found[0]) if found else None
