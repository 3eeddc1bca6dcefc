"""The text of a first scenario. Each commented-out key is one line, and valid alone or with any of the others."""

import json
import os
import re
from pathlib import Path

from replayer.core.errors import InputError, suggest
from replayer.traces.sources import public_name, stem
from replayer.workload.load import builtin_scenarios, load_scenario

_HEADER = """\
# A scenario for replayer: the traffic to send, and how to judge the answers.
# Play it once with `replayer run`, or find how much of it a server can take with `replayer capacity`.
# A flag overrides the key of the same name. To use a commented-out key, remove the "# " before it.

"""
_GENERATED = """\
format: 1
duration: 30s                  # how long the clients send

# Each client is a source of requests. These figures are made up: `replayer fit` finds yours in a trace.
clients:
  - name: chat
    rate: 4                    # mean requests a second
    # A length is a number, or a distribution: lognormal, normal, pareto-lognormal, uniform or zipf.
    input_tokens: {distribution: lognormal, median: 400, sigma: 0.5, max: 2000}
    output_tokens: {distribution: uniform, min: 20, max: 120}
    # system_prompt_tokens: 100   # every prompt opens with the same ones, which a prefix cache can keep
    # session: {turns: 3, think_time: 2s}   # each arrival opens a conversation
    # curve: {shape: ramp, start: 0.5, end: 1.5}   # times the rate; also steps and daily

  - name: documents
    rate: 1
    arrivals: gamma            # or poisson (the default), constant or weibull
    cv: 2                      # for gamma and weibull: above 1 is bursty
    input_tokens: {distribution: uniform, min: 1000, max: 3000}
    output_tokens: 60
    # stream: false
    # fixed: true              # a search grows only the other clients
    # slo: ["ttft:p95=2s"]     # its own objectives
"""
_RECORDED = """\
format: 1

# Each client is a source of requests.
clients:
  - name: {name}
    trace: {trace}   # relative to this file
    # skip_bad_rows: true      # leaves out the rows that cannot be read, and names them
    # max_gap: 30s             # shortens longer silences
    # hit_rate: 40%            # this share of each prompt is a shared prefix
"""
_OWN = """\
format: 1

# Each client is a source of requests.
clients:
  - name: {name}
    requests: {requests}   # relative to this file
"""
_SLO = """
# What counts as good enough. The metrics are ttft, itl, tpot, e2e and queue; errors=1% bounds the failures.
slo:
  - ttft:p90=800ms
  - e2e:p90=5s
"""
_OPTIONAL = {
    "seed": "1                      # the same seed gives the same requests",
    "window": "busiest:20s          # only this part; or a span, such as 5m..15m",
    "amplify": "2                   # this many times the requests in the same time",
    "peak": "{factor: 3, hold: 5s}   # multiplies only the busiest stretch",
    "search": "{effort: quick}      # for capacity: quick, standard or thorough",
    "simulator": "{model: llama-3.1-8b, gpu: h100}   # the server when no --url is given",
}


def starter_text(workload: str | Path | None, folder: Path) -> str:
    """For a file in `folder`: generated clients, a copy of a built-in scenario, or one client that replays a trace."""
    body = _GENERATED + _SLO if workload is None else _starting_from(workload, folder)
    unused = [f"# {key}: {rest}\n" for key, rest in _OPTIONAL.items() if not re.search(rf"(?m)^{key}:", body)]
    return f"{_HEADER}{body}\n{''.join(unused)}"


def _starting_from(workload: str | Path, folder: Path) -> str:
    builtin = builtin_scenarios()
    if str(workload) in builtin and not Path(workload).is_file():
        # Its schema is named by a path that holds only in the repository.
        return re.sub(r"# yaml-language-server.*\n", "", builtin[str(workload)].read_text("utf-8"))
    if not os.path.exists(workload):  # noqa: PTH110 (Path's method raises for a name too long)
        advice = suggest(str(workload), builtin)
        raise InputError(f"{public_name(workload)}: no such file or folder, nor a built-in scenario. {advice}")
    client, *others = load_scenario(workload).clients
    if others or (client.trace or client.requests) != str(Path(workload)):
        raise InputError(f"{workload} is not a trace: it describes its clients already. Use it as it is.")
    trace = Path(workload)
    if not trace.is_absolute():
        trace = Path(os.path.relpath(trace.parent.resolve() / trace.name, folder.resolve()))
    # A JSON string is also a YAML one, whatever the name holds.
    name, path = (json.dumps(text, ensure_ascii=False) for text in (stem(workload), trace.as_posix()))
    if client.requests:
        return (
            _OWN.format(name=name, requests=path)
            + ("    rate: 1   # requests a second\n" if client.rate else "")
            + _SLO
        )
    return _RECORDED.format(name=name, trace=path) + _SLO
