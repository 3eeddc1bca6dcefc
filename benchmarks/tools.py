"""The load generators to compare. Each peer is installed from its own package, outside our environment."""

import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.referee import Places, Tool
from tests.support.environments import CACHE, TORCH, VLLM, environment, vllm_rs

AIPERF, GUIDELLM = "0.13.0", "0.8.1"
_TOKENIZER = "openai-community/gpt2"
_UNCOMPILED = "import sys, replayer.cli; sys.modules['replayer.client._token_chunks'] = None; replayer.cli.main()"


def _read(path: Path) -> Any:
    return json.loads(path.read_text())


def _figures(holder: Any, mean: str, p99: str) -> tuple[float, float]:
    return holder[mean], holder[p99]


def saved_tokenizer(name: str = _TOKENIZER) -> Path:
    folder = CACHE / name.rpartition("/")[2]
    if not folder.exists():
        from transformers import AutoTokenizer

        AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return folder


def ours(*flags: object, compiled: bool = True) -> Tool:
    return Tool(
        "replayer" if compiled else "replayer, installed with no compiler",
        lambda p: [
            sys.executable,
            *(("-m", "replayer") if compiled else ("-c", _UNCOMPILED)),
            "run",
            p.trace_ms,
            "--time-unit",
            "ms",
            "--url",
            p.url,
            "--out",
            p.out,
            *(() if "--workers" in flags else ("--workers", 1)),  # the tables are of one process
            *(("--ca-file", p.ca_file) if p.ca_file else ()),
            *flags,
        ],
        lambda p: _figures(_read(p.out / "result.json")["ttft_ms"], "mean", "p99"),
    )


def rust(model: str | None = None) -> Tool:
    """`model` is the server's, with a tokenizer of that name. Without it the server is the metronome."""
    fixed = [vllm_rs(), "bench", "serve", "--tokenizer", saved_tokenizer(model or _TOKENIZER)]
    flags = (
        f"--backend openai --model {model or 'metronome'} --dataset-name timed_trace --timed-trace-chunk-hash-size 512"
    )
    fixed += [*flags.split(), "--ignore-eos", "--save-result"]
    return Tool(
        f"vllm-rs bench {VLLM}",
        lambda p: [
            *fixed,
            "--base-url",
            p.url,
            "--dataset-path",
            p.trace_s,
            "--num-prompts",
            p.requests,
            "--result-filename",
            f"{p.out}.json",
            *(["--insecure"] if p.ca_file else []),
        ],
        lambda p: _figures(_read(p.out.with_suffix(".json")), "mean_ttft_ms", "p99_ttft_ms"),
    )


def aiperf(model: str | None = None) -> Tool:
    # Its decoding processes take only a name in the hub's cache, not a folder.
    fixed = [environment("aiperf", f"aiperf=={AIPERF}") / "aiperf", "profile", "--tokenizer", model or _TOKENIZER]
    flags = (
        f"--model {model or 'metronome'} --endpoint-type chat --streaming --custom-dataset-type mooncake_trace "
        "--fixed-schedule --ui-type none --no-gpu-telemetry --no-server-metrics --use-server-token-count"
    )
    return Tool(
        f"AIPerf {AIPERF}",
        lambda p: [*fixed, *flags.split(), "--url", p.url, "--input-file", p.trace_ms, "--artifact-dir", p.out],
        lambda p: _figures(_read(p.out / "profile_export_aiperf.json")["time_to_first_token"], "avg", "p99"),
    )


def guidellm(model: str | None = None) -> Tool:
    def reported(places: Places) -> tuple[float, float]:
        ttft = _read(places.out.with_suffix(".json"))["benchmarks"][0]["metrics"]["time_to_first_token_ms"]
        return ttft["successful"]["mean"], ttft["successful"]["percentiles"]["p99"]

    fixed = [
        environment("guidellm", TORCH, f"guidellm=={GUIDELLM}") / "guidellm",
        "run",
        "--disable-progress",
    ]
    fixed += ["--tokenizer", f"kind=hf_auto,model={saved_tokenizer(model or _TOKENIZER)}"]
    fixed += ["--profile", "kind=replay,time_scale=1.0"]
    return Tool(
        f"GuideLLM {GUIDELLM}",
        lambda p: [
            *fixed,
            f"--backend=kind=openai_http,target={p.url},model={model or 'metronome'}",
            f"--data=kind=trace_synthetic,source.kind=json_file,source.path={p.trace_s}",
            f"--output=kind=json,path={p.out}.json",
        ],
        reported,
    )
