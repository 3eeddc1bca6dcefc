"""Each load generator's TTFT beside vLLM's own, on one trace."""

import subprocess
import tempfile
import time
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import tools
from benchmarks.publish import table
from benchmarks.referee import Load, Tool, places_in, write_traces
from tests.support.servers import TOKENIZER, timed_vllm_server

_LOAD = Load(2.5, 40, input_tokens=2048, output_tokens=128)
_TTFT = "vllm:time_to_first_token_seconds"


def _first_tokens(url: str) -> tuple[int, float]:
    """vLLM's count of them so far, and the sum of their TTFTs."""
    lines = [line for line in httpx.get(f"{url}/metrics", trust_env=False).text.splitlines() if line.startswith(_TTFT)]
    values = {
        each.name: each.value for family in text_string_to_metric_families("\n".join(lines)) for each in family.samples
    }
    return int(values[f"{_TTFT}_count"]), values[f"{_TTFT}_sum"]


def _row(tool: Tool, url: str, folder: Path) -> list[str]:
    """A tool's trial requests must not count, so the sums are noted until its load is well under way."""
    folder.mkdir()
    write_traces(folder, _LOAD)
    places, sums_s = places_in(folder, url, _LOAD), dict([_first_tokens(url)])
    with subprocess.Popen(list(map(str, tool.command(places))), cwd=folder, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and max(sums_s) < min(sums_s) + 25:
            sums_s.update([_first_tokens(url)])
            time.sleep(0.05)
    count, sum_s = _first_tokens(url)
    own_ms = 1000 * (sum_s - sums_s[count - _LOAD.requests]) / _LOAD.requests
    mean_ms, p99_ms = tool.reported_ttft_ms(places)
    return [tool.name, f"{mean_ms:.1f}", f"{own_ms:.1f}", f"{mean_ms - own_ms:+.1f}", f"{p99_ms:.0f}"]


def beside_vllm() -> str:
    # The device's answers are random words, which the check would ask for again, and vLLM would count.
    ours = tools.ours("--check-answers", 0)
    contenders = ours, tools.rust(TOKENIZER), tools.aiperf(TOKENIZER), tools.guidellm(TOKENIZER)
    with tempfile.TemporaryDirectory() as scratch, timed_vllm_server(folder := Path(scratch)) as url:
        rows = [_row(tool, url, folder / str(number)) for number, tool in enumerate(contenders)]
    return table(["Client", "Its mean TTFT, ms", "vLLM's", "Difference", "Its p99"], rows)
