"""One client by itself: from its file or its draws to its requests, before the scenario's window and scaling."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from msgspec import structs

from replayer.core.errors import InputError, suggest
from replayer.core.kinds import KINDS
from replayer.core.prefixes import ENDLESS, Prefixes
from replayer.core.tables import Flags, Trace
from replayer.core.units import format_duration, parse_duration
from replayer.traces import Reading, read_lengths, read_trace
from replayer.traces.roles import TraceColumns
from replayer.traces.sources import one_download
from replayer.workload import retime, servegen, tasks
from replayer.workload.columns import ClientRequests, from_trace, random_stream, scaled
from replayer.workload.content import Content, read_content, with_content
from replayer.workload.generate import arrivals, generate
from replayer.workload.messages import OwnRequest
from replayer.workload.request_files import read_texts
from replayer.workload.scenario import READING_KEYS, Client, LabelFilter, Scenario
from replayer.workload.texts import UNKNOWN_OUTPUT_TOKENS, Texts, matched
from replayer.workload.window import cut, parse_window, placed

# By client, what its one file holds.
Files = Mapping[str, Trace | Texts | list[servegen.Chunk] | Content]


def content_key(client: Client) -> str:
    """Where `Files` has its media or its batches. No client's name is empty, or starts as this does."""
    return f"\0{client.name}"


@dataclass(frozen=True)
class ClientSource:
    client: Client
    requests: ClientRequests
    trace: Trace | None = None
    prefixes: Prefixes | None = None
    texts: Sequence[OwnRequest] = ()
    notes: tuple[str, ...] = ()
    labels: pd.DataFrame | None = None  # by `source_row`
    content: Content | None = None


@one_download()
def read_files(scenario: Scenario) -> Files:
    """A trace that clients share is read once."""
    files: dict[str, Any] = {}
    traces: dict[str, Trace] = {}
    for client in scenario.clients:
        stated = {key: value for key in READING_KEYS if (value := getattr(client, key))}
        reading = Reading(**stated, allow_strays=any(each.max_gap or each.window for each in (client, scenario)))
        reading = replace(reading, kind=client.api) if client.api in KINDS else reading
        if len(content := read_content(scenario.shaped(client), reading)):
            files[content_key(client)] = content
        if content.batches:
            continue
        if client.trace and (prompts := client.prompts or scenario.prompts):
            of_trace, of_prompts = TraceColumns.parted(reading)
            files[client.name] = matched(read_texts(prompts, of_prompts), read_trace(client.trace, of_trace))
        elif client.trace:
            if (same := repr((client.trace, reading))) not in traces:
                traces[same] = read_trace(client.trace, reading)
            files[client.name] = traces[same]
        elif client.servegen:
            files[client.name] = servegen.read_chunks(Path(client.servegen))
        elif client.lengths_from:
            files[client.name] = read_lengths(client.lengths_from, reading)
        elif own := client.prompts or client.requests:
            files[client.name] = read_texts(own, reading, timed=client.recorded)
    return files


def draws_at_random(client: Client) -> bool:
    fixed_lengths = isinstance(client.input_tokens, int) and isinstance(client.output_tokens, int)
    traced = client.recorded and not client.servegen
    steady = traced or (client.arrivals == "constant" and fixed_lengths and not (client.session or client.agent))
    by_chance = client.stream not in (None, 0, 1) or client.cancel or client.prefix_groups > 1
    has_content = client.batch or client.images or client.audio
    return bool(not steady or by_chance or has_content or client.amplify != 1 or (traced and client.spread))


def recorded_source(client: Client, file: Trace | Texts | list[servegen.Chunk], seed: int, lap: int) -> ClientSource:
    if isinstance(file, Texts):
        assert file.trace, "it was read with its times"
        return _with_texts(recorded_source(client, file.trace, seed, lap), file)
    trace = file if isinstance(file, Trace) else servegen.draw(client, file, seed, lap)
    requests, notes = from_trace(trace), []
    tick_s = retime.clock_tick_s(requests.due_s)
    if spread_s := tick_s if client.spread == "auto" else client.spread and parse_duration(client.spread):
        requests = retime.spread(requests, spread_s, random_stream(seed, lap, client.name, "spread"))
        notes.append(
            f"The arrivals of {client.name} were each delayed by a random time of up to {format_duration(spread_s)}."
        )
    elif tick_s and not ("task" in trace.rows and waits_for_answers(client, trace)):
        notes.append(
            f"The timestamps of {client.name} come from a clock that ticks every {format_duration(tick_s)}, so many "
            "requests are sent at the same instant. If the real ones were not, add --spread auto."
        )
    if waits_for_answers(client, trace):
        requests = _waiting(requests, trace, client)
    if client.only:
        requests = tasks.without(requests, ~_kept(trace, client.only, client.name))
    requests = replace(
        requests,
        input_tokens=scaled(requests.input_tokens, client.input_scale),
        output_tokens=scaled(requests.output_tokens, client.output_scale),
    )
    for name, scale in ("prefix_tokens", client.input_scale), ("cancel_tokens", client.output_scale):
        if name in requests.extras:
            requests = requests.having(**{name: scaled(requests.extras[name], scale)})
    # Tasks that all start at once can be cut only call by call. Others are kept whole, by their starts.
    if "task" in requests.extras and (whole := tasks.gathered(requests)).due_s.any():
        requests = whole
    if prefixes := trace.prefixes:
        ends = np.where(prefixes.end == ENDLESS, ENDLESS, scaled(prefixes.end, client.input_scale))
        prefixes = replace(prefixes, end=ends)
    return ClientSource(client, _timed(requests, client), trace, prefixes, notes=tuple(notes), labels=trace.rows)


def waits_for_answers(client: Client, trace: Trace) -> bool:
    stated = "waits_for_answer" in trace.rows or "task" in trace.rows
    return stated if client.wait_for_answers is None else client.wait_for_answers


def _restarted(client: Client, file: Trace | Texts, duration_s: float, seed: int, lap: int) -> ClientSource:
    """A trace's tasks, or its sessions as tasks, each started at a time of the client's own."""
    trace = file if isinstance(file, Trace) else file.trace
    assert trace and client.rate
    count, random = tasks.count_tasks(client, trace), partial(random_stream, seed, lap, client.name)
    as_recorded = structs.replace(client, rate=None, loop=None, offset=None, wait_for_answers=True)
    source, offset_s = recorded_source(as_recorded, file, seed, lap), parse_duration(client.offset or "0")
    starts_s = offset_s + arrivals(client, client.rate, max(duration_s - offset_s, 0), random("arrivals"))
    first = int(random("first").integers(count)) if lap else 0
    requests = tasks.started_at(tasks.sessions_as_tasks(source.requests), starts_s, first, duration_s)
    note = f"The tasks of {client.name} start at random times, in the order of the trace, and round again if need be."
    return replace(source, client=client, requests=requests, notes=(*source.notes, note))


def generated_source(
    client: Client, file: Trace | Texts | None, duration_s: float, seed: int, lap: int
) -> ClientSource:
    """It ends with the scenario, whatever its offset."""
    if client.trace and file is not None:
        return _restarted(client, file, duration_s, seed, lap)
    left_s = max(0.0, duration_s - parse_duration(client.offset or "0")) / (client.time_scale or 1)
    requests = _timed(generate(client, duration_s if client.window else left_s, seed, lap, file), client)
    if not isinstance(file, Texts):
        return ClientSource(client, requests)
    return _with_texts(ClientSource(client, requests, labels=file.labels), file)


def _with_texts(source: ClientSource, texts: Texts) -> ClientSource:
    client, requests = source.client, texts.sharing(source.requests)
    if client.input_scale not in (None, 1) or (client.hit_rate is not None and (client.requests or client.trace)):
        raise InputError(
            f"The client {client.name!r} sends your own prompts, whose lengths and sharing cannot be changed. "
            "Give input_scale or hit_rate only to other clients. To replay a log by its counts, add --column prompt=-."
        )
    notes, rows, natural = [*source.notes, *texts.notes], requests.extras["text"], requests.extras["natural_end"]
    if requests.extras["copy"].any():
        notes.append(
            f"The prompts of {client.name} are reused. Each reuse gets a few new words after any common prefix, "
            "so that the server has not cached it."
        )
    if natural.any():
        note = (
            f"{natural.mean():.0%} of the answers to {client.name} end where the model ends them, since the request "
            "has a grammar, tools or no recorded length."
        )
        unknown = natural & (texts.recorded_tokens[rows] + texts.limit_tokens[rows] == 0)
        guess = f", or {UNKNOWN_OUTPUT_TOKENS} tokens where it has none" if unknown.any() and not client.trace else ""
        notes.append(f"{note} The plan and --virtual count its limit{guess}.")
    else:
        requests = replace(requests, extras={k: v for k, v in requests.extras.items() if k != "natural_end"})
    return replace(source, requests=requests, prefixes=texts.prefixes or None, texts=texts.requests, notes=tuple(notes))


def follower_source(
    client: Client, file: Trace | Texts | None, first: ClientRequests, seed: int, lap: int
) -> ClientSource:
    """A request for each of its pipeline's `first` client."""
    requests = generate(client, first.duration_s, seed, lap, file, first.due_s)
    source = ClientSource(client, requests, labels=file.labels if isinstance(file, Texts) else None)
    return _with_texts(source, file) if isinstance(file, Texts) else source


def with_own_content(source: ClientSource, files: Files, seed: int, lap: int) -> ClientSource:
    client, read = source.client, files.get(content_key(source.client))
    if not len(source.requests):
        return source
    random, read = partial(random_stream, seed, lap, client.name), read if isinstance(read, Content) else Content()
    requests, content = with_content(client, source.requests, read, random, in_order=not lap)
    if requests is source.requests:
        return source
    if "history" in requests.extras:  # only a chat of text is carried on
        plain = (requests.extra("kind") == "").all() and not requests.extra("images").any()
        requests = requests.having(history=requests.extras["history"] & plain)
    notes = (*source.notes, *(content.batches.notes if content.batches else ()))
    return replace(source, requests=requests, content=content, notes=notes)


def finish(source: ClientSource, requests: ClientRequests, seed: int, lap: int) -> tuple[ClientSource, ClientRequests]:
    """What is settled last, once the client's requests and their lengths are final."""
    client, count = source.client, len(requests)
    random = partial(random_stream, seed, lap, client.name)
    if client.stream is not None:
        chosen = random("stream").random(count) < client.stream
        requests = replace(requests, stream=np.where(requests.extra("kind") == "", chosen, requests.stream))
    if client.cancel:
        leaves = (random("cancel").random(count) < client.cancel) & requests.stream & (requests.output_tokens > 1)
        tokens = random("cancel_tokens").integers(1, np.maximum(requests.output_tokens, 2))
        requests = requests.having(cancel_tokens=np.where(leaves, tokens, 0))
    elif "cancel_tokens" in requests.extras:
        tokens = requests.extras["cancel_tokens"]
        requests = requests.having(cancel_tokens=np.minimum(tokens, requests.output_tokens - 1) * requests.stream)
    if not source.texts and (client.system_prompt_tokens or client.hit_rate is not None):
        # The user stated this sharing, so it holds across copies too.
        groups = client.prefix_groups
        source = replace(
            source, prefixes=Prefixes(np.full(groups, -1), np.full(groups, ENDLESS), np.ones(groups, bool))
        )
        shared = client.system_prompt_tokens or np.rint(requests.input_tokens * (client.hit_rate or 0))
        extras = {name: column for name, column in requests.extras.items() if name != "copy"}
        requests = replace(requests, extras=extras | {"prefix": random("groups").integers(groups, size=count)})
    elif source.prefixes:
        shared = requests.extras.get("prefix_tokens", np.append(source.prefixes.end, 0)[requests.extras["prefix"]])
    else:
        return source, requests
    text_tokens = (requests.input_tokens - requests.extra("media_tokens")) * (requests.extra("items") == 0)
    return source, requests.having(prefix_tokens=np.minimum(shared, text_tokens).astype(np.int64))


def _timed(requests: ClientRequests, client: Client) -> ClientRequests:
    if client.window and not client.servegen and len(requests):
        requests = cut(requests, placed(parse_window(client.window), requests.due_s))
    if client.recorded and not len(requests):
        raise InputError(f"the client {client.name!r} has no request left. Check its 'only' and its 'window'.")
    if client.max_gap and client.recorded:
        requests = retime.cap_gaps(requests, parse_duration(client.max_gap))
    if client.time_scale:
        requests = retime.scale_time(requests, client.time_scale)
    if client.loop and client.recorded:
        if not requests.duration_s:
            raise InputError(f"the requests of {client.name!r} all arrive at once, so they cannot be looped.")
        requests = retime.loop(requests, parse_duration(client.loop))
    if offset_s := parse_duration(client.offset or "0"):
        requests = replace(requests, due_s=requests.due_s + offset_s, duration_s=requests.duration_s + offset_s)
    return requests


def _kept(trace: Trace, only: LabelFilter, name: str) -> Flags:
    kept = np.ones(len(trace.rows), bool)
    for label in LabelFilter.__struct_fields__:
        if values := getattr(only, label):
            if label not in trace.rows:
                raise InputError(f"the client {name!r} filters by {label}, but {trace.source} has no such column.")
            known = trace.rows[label].cat.categories.tolist()
            for value in set(values) - set(known):
                raise InputError(f"{trace.source} has no {label} {value!r}. {suggest(value, known[:50])}")
            kept &= trace.rows[label].isin(values).to_numpy()
    return kept


def _waiting(requests: ClientRequests, trace: Trace, client: Client) -> ClientRequests:
    """A turn thinks as long as the trace says, or else for its whole recorded gap."""
    if "session" not in requests.extras:
        raise InputError(f"{client.name!r} has wait_for_answers, but {trace.source} has no sessions.")
    sessions = requests.extras["session"]
    turns = pd.DataFrame({"due_s": requests.due_s, "total_tokens": requests.input_tokens + requests.output_tokens})
    earlier = turns.groupby(sessions).shift().where(np.broadcast_to((sessions >= 0)[:, None], turns.shape))
    think_s = turns["due_s"] - earlier["due_s"]
    if "think_s" in trace.rows:
        think_s = trace.rows["think_s"].fillna(think_s).where(think_s.notna())
    # Where the trace says what its prompts share, that stands in for the history.
    history = (requests.input_tokens > earlier["total_tokens"].to_numpy()) & (trace.prefixes is None)
    if "carries_history" in trace.rows:
        history = trace.rows["carries_history"].to_numpy(bool) & think_s.notna().to_numpy()
    if "waits_for_answer" in trace.rows and not client.wait_for_answers:
        think_s = think_s.where(trace.rows["waits_for_answer"])
        history &= think_s.notna().to_numpy()
    requests = requests.having(think_s=think_s.to_numpy(float), history=history)
    return _of_tasks(requests, trace) if "task" in trace.rows else requests


def _of_tasks(requests: ClientRequests, trace: Trace) -> ClientRequests:
    """The reader has settled what each call waits for, and for how long. Rows outside tasks stay as they are."""
    rows = trace.rows
    numbers, calls = rows["task"].cat.codes.to_numpy(np.int64), rows["call"].to_numpy(np.int64)
    if "carries_history" in rows:
        carries = rows["carries_history"].to_numpy(bool)
    else:
        totals = pd.Series(requests.input_tokens + requests.output_tokens).iloc[np.argsort(calls, kind="stable")]
        earlier = totals.groupby(requests.extras["session"][totals.index]).shift().sort_index().to_numpy()
        carries = (requests.input_tokens > earlier) & (trace.prefixes is None)
    return requests.having(
        task=numbers,
        call=calls,
        after=rows["after"].to_numpy(object),
        think_s=np.where(numbers >= 0, rows["think_s"].to_numpy(float), requests.extras["think_s"]),
        history=np.where(numbers >= 0, carries, requests.extras["history"]),
    )
