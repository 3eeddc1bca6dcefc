"""One workload at one load."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from replayer.analysis.conclude import run_result
from replayer.analysis.results import RunResult
from replayer.analysis.summary import analyse
from replayer.core.errors import InputError
from replayer.core.settings import Target
from replayer.core.slo import Slo
from replayer.core.tables import Plan
from replayer.results.folder import claim
from replayer.results.manifest import Manifest
from replayer.results.store import holds_run, load_run
from replayer.runners.listener import Listener
from replayer.runners.manifest import describe_plan, describe_server, make_manifest, slos_for
from replayer.runners.session import Session, open_session
from replayer.workload.clients import Files, read_files
from replayer.workload.compose import compose
from replayer.workload.scenario import Scenario


def replay(scenario: Scenario, target: Target, folder: Path, listener: Listener) -> RunResult:
    files = read_files(scenario)
    plan = compose(scenario, files)  # before the server is touched, so that bad input is the first thing said
    slos = slos_for(scenario.slo_texts, plan.rows)
    with open_session(target, scenario, plan, folder, listener) as session:
        plan = within_limits(plan, scenario, files, session)
        manifest = claim(folder, make_manifest("run", scenario, slos, files, plan, session))
        for note in (*manifest.notes, describe_server(session), f"Plan: {describe_plan(plan)}."):
            listener.note(note)
        del files
        run = session.play(plan)
    del plan
    return run_result(manifest, slos, analyse(run, slos).summary)


def within_limits(plan: Plan, scenario: Scenario, files: Files, session: Session) -> Plan:
    limits = session.limits
    if not limits.exceeded(plan.column("input_tokens"), plan.column("output_tokens")).any():
        return plan
    return compose(scenario, files, limits.context_tokens, max_input_tokens=limits.max_input_tokens)


def reread_run(folder: Path, manifest: Manifest, slos: Sequence[Slo]) -> RunResult:
    if not holds_run(folder):
        raise InputError(f"{folder} holds no rows: its run ended before the first request, or they were removed.")
    run = load_run(folder)
    run = replace(run, info=structs.replace(run.info, imported=manifest.server.mode == "imported"))
    return run_result(manifest, slos, analyse(run, slos).summary)
