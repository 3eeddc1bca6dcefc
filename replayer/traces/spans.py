"""OpenTelemetry spans: what each says of its place in a trace. Of its messages, only hashes and sizes are kept."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from replayer.traces.cells import RawTable, as_text
from replayer.traces.layouts import OF_SPANS, SPAN_TEXTS
from replayer.traces.numbers import MOST_RECORDED_TOKENS
from replayer.traces.reading import PER_SECOND
from replayer.traces.settle import parsed
from replayer.traces.times import EPOCH_S


@dataclass(slots=True)
class Span:
    trace: str
    id: str
    parent: str
    operation: str
    start_us: float | None  # from 1970
    took_us: float | None
    cached_tokens: int | None
    cache_written_tokens: int
    messages: list[tuple[bytes, int]]  # a hash and a size for each, after those of the instructions and tools
    row: int = -1  # of the trace, if it is a call of a model


def take_spans(table: RawTable) -> dict[int, Span]:
    """By position in the file, those that have a trace id. It removes the columns that only this needs."""
    cells: dict[str, list[Any]] = {}
    traced = any(slot.role == "span_trace" for slot in table.columns)
    for slot in sorted(table.columns):
        if slot.role in (*OF_SPANS, "time", "kind"):
            column = table.columns.pop(slot) if slot.role in OF_SPANS else table.columns[slot]
            if traced and not slot.inside:
                texts, positions = as_text(column.cells).to_pylist(), column.origin.positions
                cells[slot.role] = [a or b for a, b in zip(cells.get(slot.role, texts), texts, strict=True)]
    spans = {}
    for position, *row in zip(positions.tolist(), *cells.values(), strict=True) if cells else ():
        said = dict(zip(cells, row, strict=True))
        if trace := _id(said.get("span_trace")):
            start_us, end_us = _unix_us(said.get("time")), _unix_us(said.get("span_end"))
            spans[position] = Span(
                trace,
                _id(said.get("span_id")),
                _id(said.get("span_parent")),
                said.get("kind") or "",
                start_us,
                max(0, end_us - start_us) if start_us and end_us else None,
                _count(said.get("cached_tokens")),
                _count(said.get("cache_written_tokens")) or 0,
                [each for role in SPAN_TEXTS for each in _digests(said.get(role))] if said.get("span_messages") else [],
            )
    return spans


def _id(text: str | None) -> str:
    """An id of zeros is none."""
    text = (text or "").strip().removeprefix("0x")
    return "" if len(text) >= 16 and not text.strip("0") else text


def _unix_us(text: str | None) -> float | None:
    if not text:
        return None
    with suppress(ValueError):
        number = float(text)
        scale = next((each for each in PER_SECOND.values() if EPOCH_S[0] <= number / each <= EPOCH_S[1]), None)
        return scale and round(number / (scale / 1e6))
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(text.strip())
        return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1e6)
    return None


def _count(text: str | None) -> int | None:
    with suppress(ValueError):
        if text and 0 <= (count := float(text)) <= MOST_RECORDED_TOKENS:
            return int(count)
    return None


def _digests(text: str | None) -> Iterator[tuple[bytes, int]]:
    value = parsed(text)
    value = value.get("values", value) if isinstance(value, dict) else value  # OTLP's own form of a list
    for item in value if isinstance(value, list) else [value] if value else ():
        data = json.dumps(item, sort_keys=True, ensure_ascii=False).encode(errors="replace")
        yield hashlib.blake2b(data, digest_size=12).digest(), len(data)
