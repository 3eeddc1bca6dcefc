"""From a user's files to requests for embeddings or rerank."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import PurePath
from typing import Any, Literal

import msgspec
import numpy as np

from replayer.core.errors import InputError
from replayer.core.tables import Ints
from replayer.traces.cells import Skipped, shown
from replayer.traces.reading import Reading
from replayer.traces.records import Fits, Records, open_records
from replayer.traces.roles import TraceColumns, key, listing
from replayer.traces.settle import parsed
from replayer.traces.sources import Source, Sources, find_sources, is_stream, listed, one_download, public_name
from replayer.traces.text import as_text, open_bytes
from replayer.traces.tokens import load_tokenizer, prompt_tokens
from replayer.workload.messages import estimated_tokens
from replayer.workload.request_rows import BadRowError

Kind = Literal["embeddings", "rerank"]
Row = dict[str, Any]

_SAMPLED_ROWS = 100
_KINDS: dict[str, Kind] = {"embeddings": "embeddings", "rerank": "rerank"}  # by the end of a URL
# Where a row's texts start: all of them for embeddings, and the query for rerank.
_FIRST = {"embeddings": ("input", "text", "texts", "prompt", "sentence", "question"), "rerank": ("query", "question")}
_DOCUMENTS = ("documents", "texts", "passages")
# A batch line's body is sent whole. Of any other row only these are, since the rest may be a data set's labels.
_FIELDS: dict[str, Any] = {
    "dimensions": int,
    "encoding_format": str,
    "input_type": str,
    "instruction": str,
    "normalize": bool,
    "add_special_tokens": bool,
    "truncate": bool | str,
    "truncate_prompt_tokens": int,
    "top_n": int,
    "return_documents": bool,
    "max_tokens_per_doc": int,
}
_FIELD_OF_KEY = {key(name): name for name in _FIELDS}
_key = lru_cache(maxsize=1024)(key)  # every row repeats the same names


@dataclass(frozen=True, repr=False)
class Batches:
    texts: list[tuple[str, ...]]  # for rerank, the query comes first
    fields: list[Row]  # to send on; equal rows share one
    items: Ints  # texts, or documents
    input_tokens: Ints  # the query counts once for each document
    longest_tokens: Ints  # of one text, or of the query with one document
    single: bool  # every row is one text to embed
    digest: str
    notes: tuple[str, ...]


@one_download()
def read_batches(sources: Sources, reading: Reading, kind: Kind) -> Batches:
    found, notes = find_sources(sources)
    reader = _RowReader(kind, TraceColumns.of(reading).stated.get("input_text"))
    tokenizer = reading.tokenizer and load_tokenizer(reading.tokenizer)
    texts, fields, shared, digest = list[tuple[str, ...]](), list[Row](), dict[bytes, Row](), hashlib.sha256()
    for source in found:
        skipped, before = Skipped(reading.skip_bad_rows), len(texts)
        with _opened(source, reader.fits, skipped) as records:
            for number, row in records.rows:
                if not number:  # the absent header of an empty file
                    break
                try:
                    said, others = reader.request(row)
                    encoded, frame = _encoded(said), _encoded(others)
                except BadRowError as error:
                    skipped.add(source, f"{records.counted_in} {number}", f": {error}.")
                    continue
                digest.update(encoded + frame)
                texts.append(said)
                fields.append(shared.setdefault(frame, others))
        skipped.require_few(len(texts) - before)
        notes += skipped.notes(source)
    if not texts:
        raise InputError(f"{', '.join(map(public_name, listed(sources)))} holds no request.")

    def sizes(said: tuple[str, ...]) -> tuple[int, int, int]:
        tokens = [prompt_tokens(tokenizer, text) if tokenizer else estimated_tokens(text) for text in said]
        if kind == "rerank":
            tokens = [tokens[0] + document for document in tokens[1:]]
        return len(tokens), sum(tokens), max(tokens)

    items, input_tokens, longest_tokens = np.array(list(map(sizes, texts)), np.int64).T
    if reader.unsent:
        notes.append(f"These fields are not sent: {listing(list(reader.unsent))}.")
    how = f"counted with {reading.tokenizer}" if tokenizer else "estimated from their text"
    notes.append(f"The plan's lengths of your own texts are {how}. Results give the server's counts.")
    single = kind == "embeddings" and bool((items == 1).all())
    return Batches(texts, fields, items, input_tokens, longest_tokens, single, digest.hexdigest(), tuple(notes))


def holds_batches(sources: Sources) -> Kind | None:
    """What the first records say of themselves. Streams are not opened, and faults are left for the reader."""
    with suppress(InputError, OSError, ValueError):
        first = listed(sources)[0]
        if is_stream(first) or not (os.path.isfile(first) or os.path.isdir(first)):  # noqa: PTH112, PTH113
            return None
        source, fits = find_sources(first)[0][0], _RowReader("rerank", None).fits
        with open_records(source, fits, Skipped(allowed=True), sample=True) as records:
            rows = [row for _, row in islice(records.rows, _SAMPLED_ROWS) if type(row) is dict]
        if any("url" in row and _body(row) and not _kind_of_url(row) for row in rows):  # a batch file with chats
            return None
        for row in rows[:1]:
            if kind := _kind_of_url(row):
                return kind
            # A chat request may carry both as well, for retrieval.
            keys = set(map(_key, _body(row) or row))
            return "rerank" if {"query", "documents"} <= keys and "messages" not in keys else None
    return None


@contextmanager
def _opened(source: Source, fits: Fits, skipped: Skipped) -> Iterator[Records]:
    if PurePath(source.name.lower().removesuffix(".gz").removesuffix(".zst")).suffix == ".txt":
        with open_bytes(source) as file, as_text(file, source, newline=None) as text:
            if not text.read(4096).lstrip("\ufeff \t\n").startswith('{"'):  # JSON Lines are saved as .txt too
                text.seek(0)
                lines = (line.lstrip("\ufeff").strip() for line in text)
                yield Records("line", ((number, line) for number, line in enumerate(lines, 1) if line))
                return
    with open_records(source, fits, skipped) as records:
        yield records


class _RowReader:
    """`stated` is the column that the user named, of the texts or of the query."""

    def __init__(self, kind: Kind, stated: str | None) -> None:
        self._kind, self._first = kind, (stated,) if stated else _FIRST[kind]
        self.unsent: dict[str, None] = {}

    def fits(self, names: list[str]) -> bool:
        return not {"body", *map(_key, self._first)}.isdisjoint(map(_key, names))

    def request(self, row: Any) -> tuple[tuple[str, ...], Row]:
        if type(row) is not dict:
            if self._kind == "rerank":
                raise BadRowError("it is not an object with a query and documents")
            return _texts(row, "it"), {}
        body = _body(row)
        if body is not None and row.get("url") and _kind_of_url(row) != self._kind:
            raise BadRowError(f"its 'url' does not end in /{self._kind}")
        rest = dict(row if body is None else body)
        texts = _taken(rest, self._first, ". Name one with --column prompt=NAME")
        if self._kind == "rerank":
            if len(texts) > 1:
                raise BadRowError("it has more than one query")
            texts += _taken(rest, _DOCUMENTS)
        fields = {}
        for name, value in rest.items():
            if value is None:
                continue
            if body is not None and name != "model":
                fields[name] = value
            elif field := _FIELD_OF_KEY.get(_key(name)):
                fields[field] = _typed(field, value)
            else:
                self.unsent[name] = None
        return texts, fields


def _kind_of_url(row: Row) -> Kind | None:
    return _KINDS.get(str(row.get("url")).partition("?")[0].rstrip("/").rpartition("/")[2])


def _body(row: Row) -> Row | None:
    """Of a batch line. In a data set, `body` may be a text."""
    return body if type(body := parsed(row.get("body"))) is dict else None


def _taken(row: Row, choices: tuple[str, ...], advice: str = "") -> tuple[str, ...]:
    """Removes the first of these that the row has, and gives its texts."""
    names = {_key(name): name for name, value in row.items() if value is not None}
    for choice in choices:
        if (name := names.get(_key(choice))) is not None:
            return _texts(row.pop(name), shown(name))
    # The row's own names are not listed: in a file without a header, they are its text.
    raise BadRowError(f"it has no {' or '.join(map(shown, choices))}{advice}")


def _texts(value: Any, subject: str) -> tuple[str, ...]:
    items = value if type(value) is list else [value]
    texts: tuple[Any, ...] = tuple(item.get("text") if type(item) is dict else item for item in items)
    if any(type(text) is not str for text in texts):
        raise BadRowError(f"{subject} holds something other than text, such as token ids")
    if not texts or not all(texts):
        raise BadRowError(f"{subject} is empty, or has an empty text")
    return texts


def _typed(field: str, value: Any) -> Any:
    """A table's cells are all text."""
    if type(value) is str and value.strip().lower() in ("true", "false"):
        value = value.strip().lower() == "true"
    try:
        return msgspec.convert(value, _FIELDS[field], strict=False)
    except msgspec.ValidationError as error:
        raise BadRowError(f"its {shown(field)} is of the wrong type ({error})") from None


def _encoded(value: object) -> bytes:
    try:
        return msgspec.json.encode(value, order="sorted")
    except UnicodeError:
        raise BadRowError("its text has half of a surrogate pair, which is no character") from None
