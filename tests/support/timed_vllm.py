"""Traces and devices for searches of vLLM with a timed device."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import replayer
from tests.support.servers import TRACES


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
