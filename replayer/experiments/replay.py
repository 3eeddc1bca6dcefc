"""One workload at one load."""

from collections.abc import Sequence
from pathlib import Path

from replayer.analysis.conclude import run_result
from replayer.analysis.results import Manifest, RunResult
from replayer.analysis.summary import analyse
from replayer.core.errors import InputError
from replayer.core.settings import Target
from replayer.core.slo import Slo, parse_slos
from replayer.core.store import holds_run, load_run
from replayer.core.tables import Plan
from replayer.core.units import format_duration, format_number
from replayer.experiments.bench import Bench, Listener, open_bench
from replayer.experiments.folder import claim
from replayer.workload.compose import compose, read_traces
from replayer.workload.scenario import Scenario


def replay(scenario: Scenario, target: Target, folder: Path, listener: Listener) -> RunResult:
    slos, traces = parse_slos(scenario.slo), read_traces(scenario)
    plan = compose(scenario, traces)  # before the server is touched, so that bad input is the first thing said
    with open_bench(target, scenario.simulator, listener) as bench:
        if (limit := bench.server.context_tokens) and (
            plan.rows["input_tokens"] + plan.rows["output_tokens"]
        ).max() > limit:
            plan = compose(scenario, traces, limit)
        manifest = claim(folder, "run", scenario, slos, plan, bench, [*plan.notes, *bench.notes])
        for note in (*manifest.notes, describe_server(bench), f"Plan: {describe_plan(plan)}."):
            listener.note(note)
        run = bench.play(plan, folder, None)
    del plan, traces
    return run_result(manifest, slos, analyse(run, slos).summary)


def reread_run(folder: Path, manifest: Manifest, slos: Sequence[Slo]) -> RunResult:
    if not holds_run(folder):
        raise InputError(f"{folder} holds no rows: its run ended before the first request, or they were removed.")
    return run_result(manifest, slos, analyse(load_run(folder), slos).summary)


def describe_plan(plan: Plan) -> str:
    text = f"{len(plan.rows):,} requests over {format_duration(plan.duration_s)}"
    if plan.rate_rps:
        text += f", {format_number(plan.rate_rps)} requests/s"
    if plan.speedup is None:
        return f"{text}, generated"
    if abs(plan.speedup - 1) < 1e-3:
        return f"{text}, at the recorded speed"
    times, way = (plan.speedup, "faster") if plan.speedup > 1 else (1 / plan.speedup, "slower")
    return f"{text}, {format_number(times)}x {way} than recorded"


def describe_server(bench: Bench) -> str:
    server = bench.server
    if server.simulator:
        how = "in virtual time" if server.mode == "virtual" else "over HTTP on loopback"
        return f"Server: simulated {server.model} on {server.simulator['gpus']} x {server.simulator['gpu']}, {how}."
    label = "simulated " if bench.simulated else ""
    return f"Server: {label}{server.model} at {', '.join(server.urls)} ({server.dialect})."
