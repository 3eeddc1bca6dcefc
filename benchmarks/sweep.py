"""python -m benchmarks.sweep [engine|vllm|llama]: our engine beside vLLM's, and sweeps of real servers.

`engine` takes 20 minutes of one core, `vllm` 30 and `llama` 10. What is measured is kept in .cache/sweep.
"""

import json
import shlex
import shutil
import sys
from itertools import product

import replayer
from benchmarks.publish import publish, table
from replayer.compare.result import CompareResult, RankedCandidate
from replayer.core.units import format_duration, format_number as number
from tests.support.environments import CACHE
from tests.support.servers import TIMED_VLLM, timed_vllm_environment
from tests.support.timed_vllm import engine_rps, equal_engine, first_requests, vllm_rps

_KEPT, _REQUESTS = CACHE / "sweep", 3000
_SEQS, _BATCHES = (32, 64, 128, 256), (512, 2048, 8192)
_TTFT_MS, _TPOT_MS = 2000, 100


def both_rps(seqs: int, batch: int, kv_tokens: int = 400_000, ttft_ms: int = _TTFT_MS) -> tuple[float, float, int]:
    """vLLM's capacity, ours, and our preemptions. Ours only tells vLLM's search where to look first."""
    trace, kept = first_requests(_KEPT, _REQUESTS), _KEPT / f"truth-{seqs}-{batch}-{kv_tokens}-{ttft_ms}.json"
    ours, preemptions = engine_rps(equal_engine(seqs, batch, kv_tokens), trace, ttft_ms, _TPOT_MS)
    flags = "--max-num-seqs", seqs, "--max-num-batched-tokens", batch, "--max-model-len", 16_384
    device = "--additional-config", json.dumps({"kv_tokens": kv_tokens})
    for factor in 1.04, 1.35:
        if not kept.exists() and (
            rps := vllm_rps(trace, ttft_ms, _TPOT_MS, (ours / factor, ours * factor), *flags, *device)
        ):
            kept.write_text(json.dumps(rps))
    return json.loads(kept.read_text()), ours, preemptions


def engine() -> None:
    groups: dict[str, list[tuple[int, ...]]] = {
        "The sweep's 12 configurations": list(product(_SEQS, _BATCHES)),
        "A KV cache of 40,000 tokens": [(256, 2048, 40_000)],
        "A KV cache of 60,000 tokens": [(256, 8192, 60_000)],
        "`ttft:p99=800ms`": [(256, 8192, 400_000, 800)],
    }
    rows = []
    for title, cases in groups.items():
        truths, ours, preemptions = zip(*(both_rps(*case) for case in cases), strict=True)
        errors = [our / truth - 1 for our, truth in zip(ours, truths, strict=True)]
        sides = (
            dict.fromkeys(map(show, (min(v), max(v)))) for show, v in ((number, truths), ("{:+.1%}".format, errors))
        )
        rows.append([title, *map(" to ".join, sides), str(max(preemptions))])
    publish("engines", table(["", "vLLM's capacity", "Ours differs by", "Preemptions"], rows))


def _cells(row: RankedCandidate) -> list[str]:
    interval = f" ({' to '.join(map(number, row.interval))})" if row.interval else ""
    return [f"`{row.name}`", row.source, number(row.capacity) + interval, number(row.predicted_before)]


def _publish(name: str, found: CompareResult, rows: list[list[str]], *more: str) -> None:
    head = ["Configuration", "Figures", "Capacity", "Predicted before", *more]
    publish(name, f"{table(head, rows)}\n\nIt took {format_duration(found.server_time_s or 0)}.")


def vllm() -> None:
    shutil.rmtree(out := _KEPT / "vllm", ignore_errors=True)
    serve = shlex.join(map(str, (TIMED_VLLM / "serve", timed_vllm_environment())))
    found = replayer.compare(
        first_requests(_KEPT, _REQUESTS),
        start=f"{serve} --port {{port}} --max-num-seqs {{seqs}} --max-num-batched-tokens {{batch}}",
        vary={"seqs": _SEQS, "batch": _BATCHES},
        slo=[f"ttft:p99={_TTFT_MS}ms", f"tpot:p99={_TPOT_MS}ms"],
        budget="30m",
        out=out,
    )
    truths = {f"seqs={seqs} batch={batch}": both_rps(seqs, batch)[0] for seqs, batch in product(_SEQS, _BATCHES)}
    best = max(truths.values())
    rows = [[*_cells(row), number(truths[row.name]), f"{truths[row.name] / best - 1:+.1%}"] for row in found.candidates]
    _publish("sweep-vllm", found, rows, "Truth", "From the best")


def llama() -> None:
    shutil.rmtree(out := _KEPT / "llama", ignore_errors=True)
    serve = shlex.join(map(str, (CACHE / "llama/bin/llama-server", "-m", CACHE / "tiny.gguf")))
    lengths = {"distribution": "uniform", "min": 16, "max": 64}
    client = {"name": "a", "rate": 5, "input_tokens": lengths, "output_tokens": lengths}
    (workload := _KEPT / "llama.yaml").write_text(json.dumps({"duration": "10m", "clients": [client]}))
    found = replayer.compare(
        workload,
        start=f"{serve} --threads 1 --cache-ram 0 --metrics -c 8192 --port {{port}} --parallel {{parallel}}",
        vary={"parallel": [1, 2, 4, 8, 16]},
        slo=["ttft:p95=1s", "tpot:p95=50ms"],
        budget="10m",
        out=out,
    )
    _publish("sweep-llama", found, list(map(_cells, found.candidates)))


if __name__ == "__main__":
    _KEPT.mkdir(parents=True, exist_ok=True)
    for job in sys.argv[1:] or ["engine", "vllm", "llama"]:
        {"engine": engine, "vllm": vllm, "llama": llama}[job]()
