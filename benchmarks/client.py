"""python -m benchmarks.client [CASE...]: replayer beside its peers against the metronome.

Needs Linux, a C compiler, OpenSSL's headers, two idle cores and about 35 minutes.
The cases are those of CASES; the default is all.
"""

import math
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from statistics import median

from benchmarks import tools
from benchmarks.beside_vllm import beside_vllm
from benchmarks.publish import publish, table
from benchmarks.referee import Load, Score, Tool, score
from benchmarks.virtual_time import virtual_time
from replayer.core.units import format_number as number

_EXACT_MS = 5


def measure(tool: Tool, load: Load, timeout_s: float = 600) -> Score:
    result = score(tool, load, timeout_s)
    print(tool.name, load, result, sep="\n  ", flush=True)
    return result


def medians(scores: list[Score], *figures: str) -> list[str]:
    return [number(median(getattr(each, figure) for each in scores)) for figure in figures]


def alternating(contenders: list[Tool], load: Load, rounds: int) -> dict[str, list[Score]]:
    """Turn by turn, so that a noisy minute falls on all of them."""
    scores: dict[str, list[Score]] = {tool.name: [] for tool in contenders}
    for _ in range(rounds):
        for tool in contenders:
            scores[tool.name].append(measure(tool, load))
    return scores


def _exactness(scores: dict[str, list[Score]]) -> str:
    figures = "late_p99_ms", "ttft_error_ms", "cpu_us_per_token", "first_request_s", "peak_mb"
    head = ["Client", "p99 lateness, ms", "p99 TTFT error, ms", "CPU, µs a token", "First request, s", "Memory, MB"]
    return table(head, [[name, *medians(runs, *figures)] for name, runs in scores.items()])


def exactness() -> str:
    load = Load(200, 20)
    scores = alternating([tools.ours(), tools.rust()], load, 3)
    over_tls = alternating([tools.ours(), tools.rust()], replace(load, tls=True), 3)
    scores |= {f"{name}, over TLS": runs for name, runs in over_tls.items()}
    return _exactness(scores | alternating([tools.aiperf(), tools.guidellm()], load, 1))


def _cpu_ratios(scores: dict[str, list[Score]], base: str) -> list[list[str]]:
    """Each round is compared within itself."""
    rows = []
    for name, runs in scores.items():
        ratios = [run.cpu_us_per_token / it.cpu_us_per_token for run, it in zip(runs, scores[base], strict=True)]
        spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if name != base else ""
        rows.append([name, *medians(runs, "cpu_us_per_token"), f"{median(ratios):.2f}{spread}"])
    return rows


def cpu() -> str:
    rust = tools.rust()
    scores = alternating([tools.ours(), tools.ours(compiled=False), rust], Load(400, 40), 3)
    return table(["Client", "CPU, µs a token", "Relative to the Rust client (range)"], _cpu_ratios(scores, rust.name))


def chunks() -> str:
    load, base = Load(300, 10), "The metronome's own"
    scores: dict[str, list[Score]] = defaultdict(list)
    for _ in range(3):
        scores[base].append(measure(tools.ours(), load))
        for api in "chat", "completions", "responses", "messages":
            scores[f"vLLM's, `--api {api}`"].append(measure(tools.ours("--api", api), replace(load, like_vllm=True)))
    # Start-up is the same for all, and would hide a difference.
    tokens = load.requests * load.output_tokens
    loaded = {
        name: [replace(run, cpu_us_per_token=run.loaded_cpu_s * 1e6 / tokens) for run in runs]
        for name, runs in scores.items()
    }
    return table(["Chunks", "CPU, µs a token", "Ratio (range)"], _cpu_ratios(loaded, base))


def _highest_rates(contenders: list[Tool], start: float, *, tls: bool = False) -> dict[str, str]:
    """Doubling or halving from `start`, then bisection, turn by turn. A rate that fails gets a second try."""
    bounds = {tool.name: [0.0, math.inf] for tool in contenders}
    while unsettled := [tool for tool in contenders if bounds[tool.name][1] > max(1.1 * bounds[tool.name][0], 10)]:
        for tool in unsettled:
            passed, failed = bounds[tool.name]
            rate = (2 * passed or start) if failed == math.inf else round((passed * failed) ** 0.5 or failed / 2)
            held = any(measure(tool, Load(rate, 8, tls=tls), 90).exact_within(_EXACT_MS) for _ in range(2))
            bounds[tool.name][not held] = rate
    return {name: f"{number(passed or None)} ({number(failed)})" for name, (passed, failed) in bounds.items()}


def ceiling() -> str:
    plain, secure = (_highest_rates([tools.ours(), tools.rust()], 600, tls=tls) for tls in (False, True))
    return table(["Client", "HTTP", "TLS"], [[name, plain[name], secure[name]] for name in plain])


def start_up() -> str:
    def help_s() -> float:
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "replayer", "--help"], check=True, capture_output=True)
        return time.perf_counter() - started

    rows = [["`replayer --help`", number(median(help_s() for _ in range(7)))]]
    for name, flags in ("with no tokenizer", []), ("with GPT-2's", ["--tokenizer", tools.saved_tokenizer()]):
        runs = [measure(tools.ours(*flags), Load(2000, 2, output_tokens=2)) for _ in range(3)]
        rows.append([f"First request of a 4,000-row trace, {name}", *medians(runs, "first_request_s")])
    return table(["", "Seconds"], rows)


def long_prompts() -> str:
    scores: dict[int, list[Score]] = defaultdict(list)
    for tokens in (512, 100_000) * 3:
        scores[tokens].append(measure(tools.ours(), Load(20, 15, input_tokens=tokens)))
    rows = [[f"{tokens:,}", *medians(runs, "late_p99_ms", "ttft_error_ms")] for tokens, runs in scores.items()]
    return table(["Prompt tokens", "p99 lateness, ms", "p99 TTFT error, ms"], rows)


def scale() -> str:
    loads = {
        "Long streams, 22,000 tokens/s in all": Load(550, 25, output_tokens=40, itl_ms=500),
        "Long streams, 56,000 tokens/s in all": Load(700, 20, output_tokens=80, itl_ms=200),
        "2,000 requests of 1,024 tokens": Load(100, 20, output_tokens=1024, itl_ms=4),
        "100,000 requests of 4 tokens, 2,000 a second": Load(2000, 50, output_tokens=4),
    }
    rows = []
    for name, load in loads.items():
        run = measure(tools.ours(), load, 900)
        valid = "yes" if run.complete and run.exit_code == 0 else "no"
        rows.append([name, valid, f"{run.most_open:,}", *medians([run], "late_p99_ms", "ttft_error_ms", "peak_mb")])
    return table(["Load", "Valid", "Most open", "p99 lateness, ms", "p99 TTFT error, ms", "Memory, MB"], rows)


_EVERY = exactness, cpu, chunks, ceiling, start_up, long_prompts, scale, beside_vllm, virtual_time
CASES: dict[str, Callable[[], str]] = {case.__name__: case for case in _EVERY}

if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        publish(name, CASES[name]())
