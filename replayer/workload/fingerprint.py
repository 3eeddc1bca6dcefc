"""Hashes of what a workload asks of a server. Files count by what they hold, so one may be moved or renamed."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from replayer.core import graph
from replayer.core.kinds import KINDS
from replayer.core.tables import EXTRAS, TEXT_EXTRAS, Plan, Trace
from replayer.workload.clients import Files, content_key, waits_for_answers
from replayer.workload.content import Content
from replayer.workload.scenario import Client, Scenario
from replayer.workload.texts import Texts, digest_of

_LENGTHS = "arrivals or lengths"


def fingerprint(plan: Plan) -> str:
    """A hash of the times (to a microsecond), lengths, streaming, models, priorities, sessions and sharing.

    The names of clients and tenants never reach a server, so renaming a trace file does not change it.
    """
    digest = hashlib.sha256(np.rint(plan.rows["due_s"].to_numpy() * 1e6).astype("<i8").data)
    for column in "input_tokens", "output_tokens", "stream":
        digest.update(plan.rows[column].to_numpy().astype("<i8").data)
    for label in "model", "priority":
        # Numbered afresh, since a categorical's own codes depend on categories that no row may use.
        codes, values = pd.factorize(plan.rows[label])
        digest.update(codes.astype("<i8").data)
        digest.update(json.dumps([str(value) for value in values]).encode())
    if "kind" in plan.rows:
        digest.update(pd.Index(KINDS).get_indexer(pd.Index(plan.rows["kind"])).astype("<i8").data)
    if "after" in plan.rows:
        digest.update(np.stack(graph.edges(plan.rows)).astype("<i8").data)
    for column in plan.rows.columns.intersection([name for name in EXTRAS if name not in TEXT_EXTRAS]):
        digest.update(np.rint(plan.rows[column].fillna(-1).to_numpy(float) * 1e6).astype("<f8").data)
    if plan.prefixes:
        digest.update(np.stack([plan.prefixes.parent, plan.prefixes.end]).astype("<i8").data)
    if plan.ranks:
        digest.update(plan.by_label("priority", plan.ranks).astype("<i8").data)
    if plan.concurrency or plan.retries or plan.texts:
        own = digest_of(plan.texts) if plan.texts else []
        digest.update(json.dumps([plan.concurrency, sorted(plan.retries.values()), own]).encode())
    return digest.hexdigest()[:16]


def file_traits(scenario: Scenario, files: Files) -> dict[str, str]:
    """A trait that is as with no column for it is left out, as is one that a client overrides."""
    digests: dict[str, Any] = defaultdict(hashlib.sha256)
    for number, client in enumerate(scenario.clients):
        for trait, value in _traits(scenario, scenario.shaped(client), files):
            data = value.astype("<f8").data if isinstance(value, np.ndarray) else msgspec.json.encode(value)
            digests[trait].update(f"{number}:".encode() + hashlib.sha256(data).digest())
    return {trait: digest.hexdigest()[:16] for trait, digest in digests.items()}


def _traits(scenario: Scenario, client: Client, files: Files) -> Iterator[tuple[str, object]]:
    file, content = files.get(client.name), files.get(content_key(client))
    if isinstance(content, Content):
        media = [each[1:] for each in (*content.audio, *content.images)]
        yield "media", [media, content.batches.digest if content.batches else None]
    if isinstance(file, Texts):
        yield "prompts", file.digest
        yield _LENGTHS, file.outputs(np.arange(len(file.requests)))[0]
        file = file.trace
    if isinstance(file, list):
        for chunk in file:
            yield _LENGTHS, [chunk.windows, chunk.dataset.is_file() and chunk.dataset.stat().st_size]
    elif isinstance(file, Trace):
        for name in "arrival_s", "input_tokens", "output_tokens":
            yield _LENGTHS, np.rint(file.rows[name].to_numpy(float) * 1e6)
        yield from _of_trace(scenario, client, file)


def _of_trace(scenario: Scenario, client: Client, trace: Trace) -> Iterator[tuple[str, object]]:
    rows = trace.rows
    if "stream" in rows and client.stream is None and not rows["stream"].all():
        yield "streaming", rows["stream"].to_numpy()
    if trace.prefixes and client.hit_rate is None and not client.system_prompt_tokens:
        shared = (rows[name].to_numpy() for name in ("prefix", "prefix_tokens") if name in rows)
        for column in trace.prefixes.parent, trace.prefixes.end, trace.prefixes.is_common, *shared:
            yield "prefix sharing", column
    if "session" in rows and rows["session"].notna().any():
        yield "sessions", pd.factorize(rows["session"])[0]
        if waits_for_answers(client, trace):
            if "task" in rows:
                yield "sessions", [pd.factorize(rows["task"])[0].tolist(), rows["after"].tolist()]
            for name in filter(rows.__contains__, ("think_s", "waits_for_answer", "carries_history")):
                yield "sessions", np.rint(np.nan_to_num(rows[name].to_numpy(float), nan=-1) * 1e6)
    for name in filter(rows.__contains__, ("items", "images", "image_width", "image_height", "audio_s")):
        yield "media", rows[name].to_numpy()
    if "kind" in rows:
        yield "media", pd.Index(KINDS).get_indexer(pd.Index(rows["kind"]))
    if "cancel_tokens" in rows and not client.cancel and rows["cancel_tokens"].any():
        yield "cancellations", rows["cancel_tokens"].to_numpy()
    labels = {"model": "models", "priority": "priorities"}
    labels = {label: trait for label, trait in labels.items() if getattr(client, label) is None}
    # The other labels reach no server, but may choose the rows.
    chosen = [label for label in ("tenant", "model", "scenario", "region") if getattr(client.only, label, ())]
    chosen += ["tenant"] if scenario.peak and scenario.peak.clients else []
    for label, trait in (*labels.items(), *((label, "chosen rows") for label in chosen)):
        if label in rows and rows[label].notna().any():
            codes, values = pd.factorize(rows[label])
            if trait != "models":  # whose names change with the server
                yield trait, [str(value) for value in values]
            if trait != "models" or codes.any():
                yield trait, codes
