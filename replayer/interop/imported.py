"""Another tool's benchmark, saved as a run of our own."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from replayer.analysis.results import RunResult
from replayer.core.errors import InputError
from replayer.core.outcome import Outcome
from replayer.core.records import FORMAT
from replayer.core.tables import LABELS, Floats, Gaps, Plan, Run, planned_rows, run_info, run_rows
from replayer.core.units import format_duration
from replayer.core.version import __version__
from replayer.replay.run import reread_run
from replayer.results.folder import claim
from replayer.results.manifest import Manifest, ServerFacts, WorkloadFacts
from replayer.results.store import save_run
from replayer.runners.manifest import slos_for
from replayer.traces import write_footprints
from replayer.traces.peers.record import PEERS, Benchmark, PeerRequest

TRACE = "trace.jsonl"
_MOMENTS = ["due_s", "sent_s", "first_token_s", "first_answer_s", "end_s", "closed_s"]
_NUMBERS = [*_MOMENTS, "prompt_tokens", "completion_tokens", "cached_tokens", "chunks", "queue_s", "status"]
_GAP_BATCH = 4096


def save_imported(
    benchmark: Benchmark, name: str, folder: Path, slo: Sequence[str], labels: dict[str, str], *, from_sent: bool
) -> RunResult:
    recorded = pd.DataFrame(benchmark.requests, columns=PeerRequest._fields).astype(dict.fromkeys(_NUMBERS, float))
    ends_s = recorded[["first_token_s", "end_s"]]
    if ends_s.lt(recorded["sent_s"], axis=0).any(axis=None):
        raise InputError("This file has an answer before its request was sent. Was the clock set back during the run?")
    scheduled = bool(not from_sent and not benchmark.concurrency and recorded["due_s"].notna().all())
    if not scheduled:
        recorded["due_s"], recorded["sent_s"] = recorded["sent_s"], np.nan
    recorded = recorded.sort_values("due_s", kind="stable", ignore_index=True)
    zero_s = float(recorded["due_s"].iloc[0])
    recorded[_MOMENTS] -= zero_s
    notes = [*_notes(benchmark, recorded, scheduled=scheduled), *benchmark.notes]
    plan = _plan(recorded, benchmark)
    slos = slos_for(slo, plan.rows)
    if any(each.metric == "itl" for each in slos) and not recorded["gaps_s"].map(len).any():
        raise InputError("This file has no gaps between tokens, so an SLO on itl cannot be judged. Set one on tpot.")
    started_s = None if benchmark.unix_s is None else benchmark.unix_s + zero_s
    digest = hashlib.sha256(plan.rows[["due_s", "input_tokens", "output_tokens"]].to_numpy(float).tobytes()).hexdigest()
    window_s = benchmark.window_s and [moment_s - zero_s for moment_s in benchmark.window_s]
    manifest = Manifest(
        format=FORMAT,
        kind="run",
        simulated=False,
        versions={"replayer": __version__, PEERS[benchmark.peer]: benchmark.version or "(version not stated)"},
        scenario={"concurrency": plan.concurrency, "imported": {"peer": benchmark.peer, "window_s": window_s}},
        seed=0,
        slo=[str(each) for each in slos],
        workload=WorkloadFacts(
            name=name,
            fingerprint=digest[:16],
            traffic=digest[:16],
            requests=len(recorded),
            duration_s=plan.duration_s,
            rate_rps=plan.rate_rps,
            speedup=None,
            adjusted={},
        ),
        server=ServerFacts(mode="imported", model=benchmark.model or "an unnamed model", context_tokens=None),
        client=None,
        notes=notes,
        labels={key: value for key, value in labels.items() if value},
    )
    ending = "interrupted" if benchmark.interrupted else "complete"
    info = run_info(plan, ending=ending, timestamps="user", started_unix_s=started_s)
    claim(folder, manifest)
    save_run(folder, Run(_rows(plan, recorded), lambda: _gaps(recorded["gaps_s"].tolist()), info))
    write_footprints(plan.rows, folder / TRACE)
    return reread_run(folder, manifest, slos)


def _plan(recorded: pd.DataFrame, benchmark: Benchmark) -> Plan:
    def lengths(column: str) -> pd.Series:
        if recorded[column].isna().all():
            raise InputError(
                f"No request in this file of {PEERS[benchmark.peer]} has token counts, so its load is not known."
            )
        return recorded[column].fillna(round(recorded[column].mean())).clip(lower=1).astype(np.int64)

    if not (ok := recorded["outcome"] == Outcome.OK).any():
        raise InputError(
            f"None of the {len(recorded):,} requests in this file succeeded, so it has no lengths or timings."
        )
    rows = pd.DataFrame(
        {
            "due_s": recorded["due_s"],
            "input_tokens": lengths("prompt_tokens"),
            "output_tokens": lengths("completion_tokens"),
            "stream": recorded["first_token_s"][ok].notna().any(),
        }
    )
    for label in "client", *LABELS:
        names = pd.Index(["default"] if label in ("client", "tenant") else [], dtype="str")
        rows[label] = pd.Categorical.from_codes(np.full(len(rows), len(names) - 1), names)
    return Plan(rows, float(recorded["due_s"].iloc[-1]), concurrency=benchmark.concurrency)


def _rows(plan: Plan, recorded: pd.DataFrame) -> pd.DataFrame:
    recorded = recorded.assign(outcome=recorded["outcome"].map(str), error=recorded["error"].astype("str"))
    # Peers start their clocks before they connect, so none of their lag is a wait for a connection.
    recorded["connect_s"] = recorded["sent_s"] * 0
    rows = run_rows(planned_rows(plan), {name: recorded[name] for name in recorded.columns})
    return rows.assign(closed_s=recorded["closed_s"]) if recorded["closed_s"].notna().any() else rows


def _gaps(gaps_s: list[Sequence[float]]) -> Iterator[Gaps]:
    streamed = [i for i, gaps in enumerate(gaps_s) if len(gaps)]
    for start in range(0, len(streamed), _GAP_BATCH):
        ids = streamed[start : start + _GAP_BATCH]
        seconds: Floats = np.concatenate([gaps_s[i] for i in ids])
        gaps_us = np.rint(seconds * 1e6).clip(max=2**32 - 1).astype(np.uint32)
        yield Gaps(np.array(ids), np.cumsum([0, *(len(gaps_s[i]) for i in ids)]), gaps_us)


def _notes(benchmark: Benchmark, recorded: pd.DataFrame, *, scheduled: bool) -> Iterator[str]:
    peer = PEERS[benchmark.peer]
    yield f"Imported from {' '.join(filter(None, (peer, benchmark.version)))}."
    if scheduled:
        lag = format_duration(float((recorded["sent_s"] - recorded["due_s"]).quantile(0.99)))
        yield (
            f"TTFT and E2E count from when a request was due, so they include {peer}'s send lag ({lag} at p99). "
            "--from-sent leaves that out."
        )
    else:
        yield "Latencies count from when a request was sent. That time is due_s; sent_s and the send lag are null."
    if not recorded["gaps_s"].map(len).any():
        yield "The file has no gaps between tokens, so ITL is null. Use TPOT instead."
    yield (
        f"Planned lengths are those that {peer} counted, so planned and actual lengths always match. "
        "A request with no count is given the mean."
    )
    if untimed := int(recorded["end_s"].isna().sum()):
        yield f"The file does not say when {untimed:,} failed requests ended, so their end_s is null."
    if cancelled := int((recorded["outcome"] == Outcome.CANCELLED).sum()):
        yield f"Requests that {peer} cancelled, which count as neither successes nor failures: {cancelled:,}."
    yield "The generator's stalls, the server's metrics, tenants, sessions and shared prefixes are not imported."
