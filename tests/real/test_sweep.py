"""Servers that replayer starts itself, and our engine beside vLLM's own."""

import json
import shlex

import pytest

import replayer
from tests.support.environments import CACHE
from tests.support.timed_vllm import engine_rps, equal_engine, first_requests, vllm_rps

pytestmark = pytest.mark.real


def test_under_preemption_our_engine_has_vllms_capacity(tmp_path, public_traces):
    trace = first_requests(tmp_path, 600)
    ours, preemptions = engine_rps(equal_engine(256, 2048, 40_000), trace, 2000, 100)
    flags = "--max-num-batched-tokens", 2048, "--max-model-len", 16_384, "--additional-config", '{"kv_tokens": 40000}'
    assert preemptions and ours == pytest.approx(
        vllm_rps(trace, 2000, 100, (ours / 1.04, ours * 1.04), *flags), rel=0.02
    )


def test_a_sweep_of_llama_servers_slots(tmp_path):
    client = {"name": "a", "rate": 5, "input_tokens": 40, "output_tokens": 16}
    (workload := tmp_path / "w.yaml").write_text(json.dumps({"duration": "5m", "clients": [client]}))
    serve = shlex.join(map(str, (CACHE / "llama/bin/llama-server", "-m", CACHE / "tiny.gguf", "--threads", 1)))
    found = replayer.compare(
        workload,
        start=f"{serve} --cache-ram 0 -c 8192 --port {{port}} --parallel {{n}}",
        vary="n=many,4",
        slo="e2e:p90=2s",
        budget="50s",
        out=tmp_path / "out",
    )
    best, broken = found.candidates
    assert (best.name, best.source, broken.source) == ("n=4", "measured", "failed") and best.capacity_rps
    assert "--parallel" in " ".join(broken.log) and found.command.endswith("--port 8000 --parallel 4")
