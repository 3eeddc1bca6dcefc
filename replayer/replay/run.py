"""One workload at one load."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd

from replayer.analysis.conclude import run_result
from replayer.analysis.results import RunResult
from replayer.analysis.summary import analyse
from replayer.core.errors import InputError, suggest
from replayer.core.settings import Target
from replayer.core.slo import Slo, covered, parse_slos
from replayer.core.tables import Plan
from replayer.core.units import format_duration, format_number
from replayer.results.folder import claim, make_manifest
from replayer.results.manifest import Manifest
from replayer.results.store import holds_run, load_run
from replayer.runners.listener import Listener
from replayer.runners.session import Bench, open_bench
from replayer.workload.clients import Files, read_files
from replayer.workload.compose import compose
from replayer.workload.scenario import Scenario

DEFAULT_SLOS = ("ttft:p99=800ms", "e2e:p99=12s")


def replay(scenario: Scenario, target: Target, folder: Path, listener: Listener) -> RunResult:
    files = read_files(scenario)
    plan = compose(scenario, files)  # before the server is touched, so that bad input is the first thing said
    slos = slos_for(scenario.slo_texts, plan.rows)
    with open_bench(target, scenario, plan, listener) as bench:
        plan = within_context(plan, scenario, files, bench)
        manifest = claim(folder, make_manifest("run", scenario, slos, files, plan, bench))
        for note in (*manifest.notes, describe_server(bench), f"Plan: {describe_plan(plan)}."):
            listener.note(note)
        del files
        run = bench.play(plan, folder, None)
    del plan
    return run_result(manifest, slos, analyse(run, slos).summary)


def within_context(plan: Plan, scenario: Scenario, files: Files, bench: Bench) -> Plan:
    limit = bench.server.context_tokens
    too_long = limit and (plan.rows["input_tokens"] + plan.rows["output_tokens"]).max() > limit
    return compose(scenario, files, limit) if too_long else plan


def slos_for(texts: Iterable[str], rows: pd.DataFrame) -> tuple[Slo, ...]:
    """Without the general SLOs that every client has replaced with its own."""
    slos = parse_slos(texts)
    for slo in slos:
        if slo.scope and not covered(slo, slos, rows).any():
            known = [*rows["client"].unique(), *rows["tenant"].unique()[:50]]
            advice = suggest(slo.scope, dict.fromkeys(known))
            raise InputError(f"SLO {slo}: no request is from a client or tenant {slo.scope!r}. {advice}")
    return tuple(slo for slo in slos if covered(slo, slos, rows).any())


def slos_or_default(scenario: Scenario, plan: Plan) -> tuple[tuple[Slo, ...], str]:
    """The SLOs, and the sentence that states them."""
    if not plan.rate_rps:
        raise InputError("The workload's requests all arrive at once, so it has no rate to vary. Use a longer one.")
    # A workload that streams nothing has no TTFT.
    slos = slos_for(scenario.slo_texts or DEFAULT_SLOS[not plan.rows["stream"].any() :], plan.rows)
    default = "" if scenario.slo_texts else " (the default; set your own with --slo)"
    return slos, f"SLO: {', '.join(map(str, slos))}{default}."


def reread_run(folder: Path, manifest: Manifest, slos: Sequence[Slo]) -> RunResult:
    if not holds_run(folder):
        raise InputError(f"{folder} holds no rows: its run ended before the first request, or they were removed.")
    return run_result(manifest, slos, analyse(load_run(folder), slos).summary)


def describe_plan(plan: Plan) -> str:
    if plan.concurrency:
        return f"{len(plan.rows):,} requests in a closed loop of {plan.concurrency:,}, so the server sets the pace"
    text = f"{len(plan.rows):,} requests over {format_duration(plan.duration_s)}"
    if "think_s" in plan.rows and (last_s := plan.rows["due_s"].max()) > 1.1 * plan.duration_s:
        text = f"{len(plan.rows):,} requests in sessions that start over {format_duration(plan.duration_s)}"
        text += f" and go on for {format_duration(last_s)} or more"
    elif plan.rate_rps:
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
