"""From files of requests to Texts, and whether some files are such."""

import re
import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
import pandas as pd

from replayer.core.errors import InputError
from replayer.traces.cells import Skipped
from replayer.traces.langfuse import split_export
from replayer.traces.logged import LogColumns
from replayer.traces.parts import TraceFile
from replayer.traces.read import joined_parts
from replayer.traces.reading import Reading
from replayer.traces.records import Records, open_records
from replayer.traces.roles import TraceColumns, listing
from replayer.traces.sources import (
    Source,
    Sources,
    find_sources,
    in_memory,
    is_stream,
    listed,
    one_download,
    public_name,
)
from replayer.traces.task_graph import after_texts
from replayer.traces.tokens import load_tokenizer, prompt_tokens
from replayer.workload.dag_jsonl import Dag, has_graph
from replayer.workload.messages import OwnRequest, estimated_tokens, has_media, packed, plain_text, unpacked
from replayer.workload.request_rows import BadRowError, NoRequestError, RowReader, Turn, flat, measuring
from replayer.workload.shared_prefixes import find_sharing
from replayer.workload.texts import UNKNOWN_OUTPUT_TOKENS, TaskLinks, Texts, at_logged_times, with_history

_SAMPLE_ROWS = 200
_TEMPLATE_TOKENS = 50
_NUMBER = re.compile(r"[\s\d.,'+eE-]*")
_WITHHELD = re.compile(rb"redacted-by-litellm|litellm_truncated")
# What a row of some unforeseen shape raises.
_MISSHAPEN = (AttributeError, LookupError, TypeError, RecursionError, OverflowError)
_OF_BODIES = ("recorded", "limit", "grammar", "stream", "model", "system", "tools")
_NUMBERS = ("conversation", "back", "think_us", "session", "after", *_OF_BODIES)
_RECORD = struct.Struct(f"{len(_NUMBERS)}q")
_NO_CELLS, _NO_LAYOUT = [None], "it is not a request in any known layout"
_Measured = tuple[OwnRequest, tuple[int, ...]]  # with its _OF_BODIES


class _File(NamedTuple):
    records: Records
    names: list[str]  # of its first rows
    reader: RowReader
    log: LogColumns | None  # if its times count


@contextmanager
def _opened(source: Source, reading: Reading, skipped: Skipped, *, timed: bool, sample: bool) -> Iterator[_File]:
    columns, folder = TraceColumns.of(reading), source.path.parent
    stated, of_requests = columns.stated, RowReader(columns.stated, folder).fits

    def fits(names: list[str]) -> bool:
        """A row of a trace is no header, even if its tenant is called `chat`."""
        return columns.fits(names) or (of_requests(names) and not any(n and _NUMBER.fullmatch(n) for n in names))

    with open_records(source, fits, skipped, sample=sample) as records:
        head = list[tuple[int, Any]]()
        with suppress(*[InputError] if sample else []):  # a sample may end in the middle of a row
            head.extend(islice(records.rows, _SAMPLE_ROWS))
        names = list(dict.fromkeys(name for _, row in head if type(row) is dict for name in flat(row)))
        log = LogColumns(source, names, reading)
        timed = timed and log.has_time
        reader = RowReader(stated, folder, is_table=records.is_table or timed)
        rows = chain(head, () if sample else records.rows)
        yield _File(records._replace(rows=rows), names, reader, log if timed else None)


def _turns(row: Any, reader: RowReader, log: LogColumns | None) -> list[Turn]:
    """No turn for a log's call that has counts, and no prompt or only the start of one."""
    try:
        turns = reader.turns(row)
    except (BadRowError, *_MISSHAPEN) as error:
        if log and type(row) is dict and (log.layout.gateway or log.input_tokens(row) is not None):
            return []
        if isinstance(error, BadRowError):
            raise
        raise BadRowError(_NO_LAYOUT) from None
    if log and type(text := turns[0].body.get("prompt")) is str and (counted := log.input_tokens(row)) is not None:
        return [] if _NUMBER.fullmatch(text) or counted > 2 * estimated_tokens(text) + _TEMPLATE_TOKENS else turns
    if log and log.layout.name == "litellm" and _WITHHELD.search(msgspec.json.encode(turns[0].body)):
        return []
    return turns


@one_download(ahead=True)
def kind_of(sources: Sources, reading: Reading) -> Literal["trace", "requests", "log"]:
    """By the first rows: counts without prompts, requests without times, or requests with times."""
    stated = TraceColumns.of(reading).stated.get("input_text")
    if stated == "-" or any(in_memory(name) is not None for name in listed(sources)):
        return "trace"
    try:
        source = split_export(find_sources(sources)[0])[0][0]
    except InputError:
        if any(map(is_stream, listed(sources))):  # a download that failed is not tried again
            raise
        return "trace"
    # A fault is for the reader to report.
    with suppress(InputError), _opened(source, reading, Skipped(allowed=True), timed=True, sample=True) as file:
        for _, row in file.records.rows:
            if has_graph(row):
                return "requests"
            with suppress(BadRowError):
                if not all(_NUMBER.fullmatch(str(t.body.get("prompt"))) for t in _turns(row, file.reader, file.log)):
                    return "log" if file.log else "requests"
        if not file.log and (stated or {"messages", "conversations", "body"}.intersection(file.names)):
            return "requests"
    return "trace"


@one_download()
def read_texts(sources: Sources, reading: Reading | None = None, *, timed: bool = False) -> Texts:
    """If `timed`, the requests are sent when the files say."""
    reading = reading or Reading()
    found, notes = find_sources(sources)
    files, identities = split_export(found)
    table, name = _Table(reading), ", ".join(map(public_name, listed(sources)))
    parts = [part for source in files if (part := table.read(source, timed=timed))]
    if not table.requests:
        raise InputError(" ".join([f"{name} holds no request.", *table.notes]))
    texts = table.texts(notes)
    return at_logged_times(texts, joined_parts(parts, identities, [], sources, reading)) if timed else texts


class _Table:
    """Grows by a row for each turn."""

    def __init__(self, reading: Reading) -> None:
        self.requests, self.notes = list[OwnRequest](), list[str]()
        self._reading, self._tokenizer = reading, reading.tokenizer and load_tokenizer(reading.tokenizer)
        self._numbers, self._conversations = bytearray(), 0
        self._frames: dict[bytes, bytes] = {}  # most are alike, and are held once
        self._models: dict[str, int] = {}
        self._unsent: dict[str, None] = {}
        self._afters, self._has_tasks = {"": 0}, False

    def read(self, source: Source, *, timed: bool) -> TraceFile | None:
        if not timed and self._read_dag(source):
            return None
        skipped, left_out, good = Skipped(self._reading.skip_bad_rows), Counter[str](), 0
        with _opened(source, self._reading, skipped, timed=timed, sample=False) as file:
            records, where, sessions = file.records, f"{source}, {file.records.counted_in}", dict[str, int]()
            if timed and file.names and not file.log:
                raise InputError(f"{source} has no times. Give its client a rate, or add --column time=NAME.")
            for number, row in records.rows:
                try:
                    self._add(row, file, sessions, where, number)
                    good += 1
                except NoRequestError as error:
                    left_out[str(error)] += 1
                except BadRowError as error:
                    skipped.add(source, f"{records.counted_in} {number}", f": {error}.")
        skipped.require_few(good)
        self._unsent |= {name: None for name in file.reader.unsent if not (file.log and file.log.uses(name))}
        self.notes += [f"Left out {count:,} rows of {source}, in which {why}." for why, count in left_out.items()]
        if file.log and good:
            if file.log.bodiless:
                self.notes.append(
                    f"{file.log.bodiless:,} rows of {source} have no whole prompt, and get generated text."
                )
            return file.log.part(records.counted_in, skipped)
        self.notes += skipped.notes(source)
        return None

    def _read_dag(self, source: Source) -> bool:
        """Whether it is dag_jsonl, which any one of its rows may show."""
        with _opened(source, self._reading, Skipped(allowed=True), timed=False, sample=False) as file:
            if {"turns", "orchestrator"}.isdisjoint(file.names) or not any(
                has_graph(row) for _, row in file.records.rows
            ):
                return False
        with _opened(source, self._reading, skipped := Skipped(allowed=True), timed=False, sample=False) as file:
            dag = Dag(file.records.rows, str(source), file.records.counted_in)
        if skipped.count:
            raise InputError(f"{skipped.first} No line of a graph can be left out, since others may depend on it.")
        where, measured = f"{source}, {file.records.counted_in}", list[_Measured]()
        for calls in dag.tasks():
            for body, carries, line in dag.requests[len(measured) :]:
                try:
                    (turn,) = file.reader.turns({"body": msgspec.json.decode(body)})
                    measured.append(self._measured(replace(turn, carries=carries), where, line))
                except (ValueError, *_MISSHAPEN) as error:
                    why = error if isinstance(error, BadRowError) else _NO_LAYOUT
                    raise InputError(f"{where} {line}: {why}.") from None
            sessions: dict[str, int] = {}
            for place, (call, after) in enumerate(zip(calls, after_texts(calls), strict=True)):
                back = place - call.parents[0] if dag.requests[call.row].carries else 0
                # A task starts with its first call, so the others that wait for none count their time from that.
                think_s = call.think_s if call.parents else max(0.0, call.think_s - calls[0].think_s)
                links = (
                    sessions.setdefault(call.session, len(sessions)),
                    self._afters.setdefault(after, len(self._afters)),
                )
                self._append(measured[call.row], self._conversations, back, think_s, *links)
            self._conversations += 1
        self._unsent |= file.reader.unsent
        self.notes += dag.notes
        self._has_tasks = True
        return True

    def _add(self, row: Any, file: _File, sessions: dict[str, int], source: str, number: int) -> None:
        log, conversation, before = file.log, self._conversations, len(self.requests)
        turns = _turns(row, file.reader, log)
        cells = log.cells(flat(row)) if log and type(row) is dict else _NO_CELLS
        session = turns[0].session if turns else None
        if follows := session is not None and session in sessions and cells[0] in (None, ""):
            conversation = sessions[str(session)]
            turns[0].carries = turns[0].is_text  # which is only the next thing said, where a body has its history
        elif log and cells[0] in (None, ""):
            raise BadRowError("it has no time, and follows no earlier turn of a session")
        try:
            for turn in turns:
                self._append(self._measured(turn, source, number), conversation, turn.carries, turn.think_s)
        except (ValueError, *_MISSHAPEN) as error:
            del self.requests[before:], self._numbers[before * _RECORD.size :]
            if isinstance(error, UnicodeError):
                raise BadRowError("its text has half of a surrogate pair, which is no character") from None
            raise error if isinstance(error, BadRowError) else BadRowError(_NO_LAYOUT) from None
        if session is not None:
            sessions[session] = conversation
        if turns and not follows:
            self._conversations += 1
        if log and not follows:
            log.add(number, cells, conversation if turns else -1)

    def _append(
        self, measured: _Measured, conversation: int, back: int, think_s: float, session: int = 0, after: int = 0
    ) -> None:
        self.requests.append(measured[0])
        self._numbers += _RECORD.pack(conversation, back, int(think_s * 1e6), session, after, *measured[1])

    def _measured(self, turn: Turn, source: str, number: int) -> _Measured:
        body, tokenizer, carries, recorded = turn.body, self._tokenizer, turn.carries, turn.output_tokens
        limit, grammar, stream = measuring(body, self._unsent)
        model = self._models.setdefault(name, len(self._models)) if type(name := body.get("model")) is str else -1
        if not recorded and turn.reply:
            recorded = prompt_tokens(tokenizer, turn.reply) if tokenizer else estimated_tokens(turn.reply)
        if 0 < limit < recorded:
            recorded = limit
        prompt, frame, system_end, tools_end = packed(body)
        frame, outputs = self._frames.setdefault(frame, frame), recorded or limit or UNKNOWN_OUTPUT_TOKENS
        text = plain_text(prompt[tools_end:] if carries else prompt)
        request = OwnRequest(prompt, frame, estimated_tokens(text), outputs, source, number)
        if tokenizer:
            tokens = prompt_tokens(tokenizer, text, None if carries else unpacked(request))
            request = msgspec.structs.replace(request, input_tokens=tokens)
        return request, (recorded, limit, grammar, stream, model, system_end, tools_end)

    def texts(self, notes: list[str]) -> Texts:
        requests, numbers = self.requests, np.frombuffer(self._numbers, np.int64).reshape(-1, len(_NUMBERS))
        if (np.diff(numbers[:, 0]) < 0).any():
            order = np.argsort(numbers[:, 0], kind="stable")
            requests, numbers = [requests[i] for i in order.data], numbers[order]
        column = dict(zip(_NUMBERS, numbers.T, strict=True))
        opens = column["back"] == 0
        alone, owner = np.flatnonzero(opens), with_history((np.cumsum(opens) - 1) * opens, column["back"])
        links = TaskLinks(column["session"], np.array(list(self._afters), object)[column["after"]])
        prompts = [requests[i].prompt for i in alone.data]
        systems, tools = column["system"][alone], column["tools"][alone]
        openings, prefixes, nodes = find_sharing(prompts, systems, np.where(tools > systems, tools, 0))
        texts = Texts(
            requests=requests,
            firsts=np.searchsorted(column["conversation"], np.arange(self._conversations + 1)),
            input_tokens=np.fromiter((each.input_tokens for each in requests), np.int64),
            recorded_tokens=column["recorded"],
            limit_tokens=column["limit"],
            has_grammar=column["grammar"] > 0,
            back=column["back"],
            think_s=column["think_us"] / 1e6,
            stream=column["stream"],
            labels=pd.DataFrame({"model": pd.Categorical.from_codes(column["model"], pd.Index(list(self._models)))}),
            opening_bytes=openings[owner],
            prefixes=prefixes,
            nodes=nodes[owner],
            links=links if self._has_tasks else None,
        )
        notes = [*notes, *self.notes]
        if self._unsent:
            notes.append(f"These fields are not sent: {listing(list(self._unsent))}.")
        how = f"counted with {self._reading.tokenizer}" if self._tokenizer else "estimated from their text"
        media = ", without images, sound or video" if any(has_media(each.prompt) for each in requests) else ""
        notes.append(f"The plan's lengths of your own prompts are {how}{media}. Results give the server's counts.")
        return replace(texts, labels=texts.labels if self._models else pd.DataFrame(), notes=tuple(notes))
