"""What is known of a result before its first request: its manifest and SLOs, and the sentences that state them."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from replayer.core.errors import InputError, suggest
from replayer.core.metrics import LIVE
from replayer.core.records import FORMAT
from replayer.core.slo import Slo, covered, parse_slos
from replayer.core.tables import Plan, Trace
from replayer.core.units import format_duration, format_number
from replayer.results.manifest import NOT_TRAFFIC, OUTLINE, Axis, Kind, Manifest, WorkloadFacts
from replayer.runners.session import Session
from replayer.workload.clients import Files
from replayer.workload.fingerprint import file_traits, fingerprint
from replayer.workload.scenario import Scenario
from replayer.workload.texts import Texts

_DEFAULT_SLOS = {
    "": ("ttft:p99=800ms", "e2e:p99=12s"),
    "embeddings": ("e2e:p99=500ms",),
    "rerank": ("e2e:p99=1s",),
    "transcriptions": ("e2e:p99=5s",),
    "realtime": ("final:p99=1s", "lag:p99=3s"),
}


def make_manifest(
    kind: Kind,
    scenario: Scenario,
    slos: Sequence[Slo],
    files: Files,
    plan: Plan,
    session: Session,
    notes: Sequence[str] = (),
    axis: Axis | None = None,
) -> Manifest:
    stated = msgspec.json.decode(msgspec.json.encode(scenario))
    for client in stated["clients"]:
        if "headers" in client:
            client["headers"] = dict.fromkeys(client["headers"], "***")
        if "url" in client:
            client["url"] = client["url"].partition("?")[0]
    stated.pop("candidates", None)  # their addresses may hold keys
    traits = {OUTLINE: _outline(stated, files), **file_traits(scenario, files)}
    return Manifest(
        format=FORMAT,
        kind=kind,
        simulated=session.simulated,
        scenario=stated,
        seed=scenario.seed,
        slo=[str(slo) for slo in slos],
        workload=WorkloadFacts(
            name=scenario.name,
            fingerprint=fingerprint(plan),
            traffic=hashlib.sha256(msgspec.json.encode(traits, order="sorted")).hexdigest()[:16],
            traits=traits,
            requests=len(plan.rows),
            duration_s=float(plan.duration_s),
            rate_rps=plan.rate_rps,
            speedup=plan.speedup,
            adjusted=dict(plan.adjusted),
        ),
        server=session.server,
        client=session.client,
        notes=[*plan.notes, *session.notes, *notes, *(f"Assumed: {text}" for text in scenario.assumptions)],
        axis=axis or Axis(),
        labels={key: value for key, value in session.labels.items() if value},
    )


def _outline(stated: dict[str, Any], files: Files) -> str:
    """Of the settings, times, lengths and prompts. It must not change, since older results are known by it alone."""
    aside = ("name", "slo", "headers", "trace", "servegen", "lengths_from", "prompts", "requests", "url")
    stated = _without_folders(stated)
    clients = [{key: value for key, value in client.items() if key not in aside} for client in stated["clients"]]
    keys = {key: value for key, value in stated.items() if key not in NOT_TRAFFIC and value not in (None, {}, [])}
    digest = hashlib.sha256(msgspec.json.encode(keys | {"clients": clients}, order="sorted"))
    for client in stated["clients"]:
        if (file := files.get(client["name"])) is None:
            continue
        if isinstance(file, Texts) and (file.trace or "requests" in client):
            digest.update(file.digest.encode())
        elif isinstance(file, Trace):
            for column in "arrival_s", "input_tokens", "output_tokens":
                digest.update(np.rint(file.rows[column].to_numpy(float) * 1e6).astype("<f8").data)
        elif isinstance(file, list | Texts):
            digest.update(msgspec.json.encode(len(file) if isinstance(file, list) else file.prompts))
    return digest.hexdigest()[:16]


def _without_folders(value: Any) -> Any:
    """Media count by what they hold."""
    if isinstance(value, dict):
        return {key: _without_folders(each) for key, each in value.items() if key != "folder"}
    return list(map(_without_folders, value)) if isinstance(value, list) else value


def slos_for(texts: Iterable[str], rows: pd.DataFrame) -> tuple[Slo, ...]:
    """Without the general SLOs that every client has replaced with its own."""
    slos = parse_slos(texts)
    for slo in slos:
        if slo.scope and not covered(slo, slos, rows).any():
            known = [*rows["client"].unique(), *rows["tenant"].unique()[:50]]
            advice = suggest(slo.scope, dict.fromkeys(known))
            raise InputError(f"SLO {slo}: no request is from a client or tenant {slo.scope!r}. {advice}")
        if slo.metric in LIVE and "realtime" not in set(rows.get("kind", ())):
            raise InputError(f"SLO {slo} is for live audio, and this workload has none. Add --api realtime.")
        if slo.metric in ("ttft", "tpot", "itl") and "kind" in rows and not rows["stream"].any():
            raise InputError(f"SLO {slo} is for streamed text, and this workload has none. Write e2e:p99=1s.")
        if slo.metric == "task" and "think_s" not in rows:
            raise InputError(
                f"SLO {slo} is for tasks, and this workload has none. Use a trace of agents, or a scenario whose "
                "client has 'agent', 'session' or 'wait_for_answers'."
            )
    return tuple(slo for slo in slos if covered(slo, slos, rows).any())


def default_slos(plan: Plan) -> list[str]:
    """Those of text generation where there is any, and each other client's own."""
    kinds = {str(name): set(own) for name, own in pd.Series(plan.column("kind")).groupby(plan.column("client"))}
    every = set[str]().union(*kinds.values())
    general = next(kind for kind in _DEFAULT_SLOS if kind in every)
    # A workload that streams nothing has no TTFT.
    texts = [text for text in _DEFAULT_SLOS[general] if plan.rows["stream"].any() or not text.startswith("ttft")]
    alone = {name: own.pop() for name, own in kinds.items() if len(own) == 1 and general not in own}
    return texts + [f"{text}@{name}" for name, kind in alone.items() for text in _DEFAULT_SLOS[kind]]


def slos_or_default(scenario: Scenario, plan: Plan) -> tuple[tuple[Slo, ...], str]:
    """The SLOs, and the sentence that states them."""
    if not plan.rate_rps:
        raise InputError("The workload's requests all arrive at once, so it has no rate to vary. Use a longer one.")
    slos = slos_for(scenario.slo_texts or default_slos(plan), plan.rows)
    default = "" if scenario.slo_texts else " (the default; set your own with --slo)"
    return slos, f"SLO: {', '.join(map(str, slos))}{default}."


def describe_plan(plan: Plan) -> str:
    if plan.concurrency:
        return f"{len(plan.rows):,} requests in a closed loop of {plan.concurrency:,}, so the server sets the pace"
    text = f"{len(plan.rows):,} requests over {format_duration(plan.duration_s)}"
    if "task" in plan.rows:
        count, last_s = np.count_nonzero(np.unique(plan.column("task")) >= 0), plan.rows["due_s"].max()
        start = f"that start over {format_duration(last_s)}" if last_s else "that start together"
        text = f"{len(plan.rows):,} requests in {f'{count:,} tasks {start}' if count > 1 else 'one task'}"
    elif "think_s" in plan.rows and (last_s := plan.rows["due_s"].max()) > 1.1 * plan.duration_s:
        text = f"{len(plan.rows):,} requests in sessions that start over {format_duration(plan.duration_s)}"
        text += f" and go on for {format_duration(last_s)} or more"
    elif plan.rate_rps:
        text += f", {format_number(plan.rate_rps)} requests/s"
    if plan.speedup is None:
        return f"{text}, at generated times"
    if abs(plan.speedup - 1) < 1e-3:
        return f"{text}, at the recorded speed"
    times, way = (plan.speedup, "faster") if plan.speedup > 1 else (1 / plan.speedup, "slower")
    return f"{text}, {format_number(times)}x {way} than recorded"


def describe_server(session: Session) -> str:
    server = session.server
    if server.simulator:
        how = "in virtual time" if server.mode == "virtual" else "over HTTP on loopback"
        return f"Server: simulated {server.model} on {server.simulator['gpus']} x {server.simulator['gpu']}, {how}."
    label = "simulated " if session.simulated else ""
    return f"Server: {label}{server.model} at {', '.join(server.urls)} ({server.dialect})."
