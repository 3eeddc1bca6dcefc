"""python -m benchmarks.client [CASE...]: replayer beside its peers against the metronome.

Needs Linux, a C compiler, two idle cores and about half an hour. The cases are those of CASES; the default is all.
"""

import subprocess
import sys
import time
from collections.abc import Callable
from statistics import median

from benchmarks import tools
from benchmarks.publish import publish, table
from benchmarks.referee import Load, Score, Tool, score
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


def exactness() -> str:
    load = Load(200, 20)
    scores = alternating([tools.ours(), tools.rust()], load, 3) | alternating(
        [tools.aiperf(), tools.guidellm()], load, 1
    )
    figures = "late_p99_ms", "ttft_error_ms", "cpu_us_per_token", "first_request_s", "peak_mb"
    head = ["Client", "p99 lateness, ms", "p99 TTFT error, ms", "CPU, µs a token", "First request, s", "Memory, MB"]
    return table(head, [[name, *medians(runs, *figures)] for name, runs in scores.items()])


def cpu() -> str:
    rust = tools.rust()
    scores = alternating([tools.ours(), rust], Load(400, 60), 2)
    costs = {name: median(run.cpu_us_per_token for run in runs) for name, runs in scores.items()}
    print("CPU, µs a token:", {name: number(cost) for name, cost in costs.items()})
    rows = [[name, f"{cost / costs[rust.name]:.2f}"] for name, cost in costs.items()]
    return table(["Client", "CPU, relative to the Rust client"], rows)


def highest_rate(tool: Tool, rate: float) -> list[str]:
    """Doubling or halving from `rate`, then two bisections. A rate that fails gets a second try."""
    passed, failed = 0.0, float("inf")
    while failed > 10 and not failed < 1.25 * passed:
        if any(measure(tool, Load(rate, 8), 90).exact_within(_EXACT_MS) for _ in range(2)):
            passed = rate
        else:
            failed = rate
        rate = 2 * passed if failed == float("inf") else round((passed * failed) ** 0.5 if passed else failed / 2)
    return [tool.name, number(passed or None), number(failed)]


def ceiling() -> str:
    starts = (tools.ours(), 800), (tools.rust(), 800), (tools.aiperf(), 32), (tools.guidellm(), 32)
    return table(["Client", "Highest rate that held", "Lowest that did not"], [highest_rate(*each) for each in starts])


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


def scale() -> str:
    loads = {
        "512-token prompts, 20 a second": Load(20, 15),
        "100,000-token prompts, 20 a second": Load(20, 15, input_tokens=100_000),
        "Long streams, 22,000 tokens/s in all": Load(550, 25, output_tokens=40, itl_ms=500),
        "Long streams, 56,000 tokens/s in all": Load(700, 20, output_tokens=80, itl_ms=200),
        "2,000 requests of 64 tokens": Load(100, 20, output_tokens=64, itl_ms=4),
        "2,000 requests of 1,024 tokens": Load(100, 20, output_tokens=1024, itl_ms=4),
        "One million requests of 4 tokens, 2,000 a second": Load(2000, 500, output_tokens=4),
    }
    rows = []
    for name, load in loads.items():
        run = measure(tools.ours(), load, 900)
        valid = "yes" if run.complete and run.exit_code == 0 else "no"
        rows.append([name, valid, f"{run.most_open:,}", *medians([run], "late_p99_ms", "ttft_error_ms", "peak_mb")])
    return table(["Load", "Valid", "Most open", "p99 lateness, ms", "p99 TTFT error, ms", "Memory, MB"], rows)


CASES: dict[str, Callable[[], str]] = {case.__name__: case for case in (exactness, cpu, ceiling, start_up, scale)}

if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        publish(name, CASES[name]())
