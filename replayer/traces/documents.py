"""JSON whose rows lie inside something larger: an array, an envelope, a conversation or an OTLP export."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any, TextIO

from replayer.core.errors import InputError
from replayer.traces import weka
from replayer.traces.cells import Column, Picker, RawTable, RowOrigin, Skipped, shown
from replayer.traces.jsonlines import tabulate
from replayer.traces.layouts import SPAN_TEXTS
from replayer.traces.roles import first_spellings, key
from replayer.traces.sources import Source, stem
from replayer.traces.text import blocks

MAX_CHARS = 2**30
Record = dict[str, Any]
_BETWEEN = re.compile(r"[\s\ufeff]*")
_IDS = ("traceid", "spanid", "parentid", "parentspanid", "endtime", "endtimeunixnano")  # never an attribute's
_NESTS = ("resourceSpans", "resource_spans", "batches", "spans", "requests", "turns")


def is_document(file: TextIO, picker: Picker) -> bool:
    """As opposed to a row on each line."""
    lines = filter(None, map(str.strip, file))
    first = next(lines)
    if first.startswith("["):
        return True
    try:
        record = json.loads(first)
    except (ValueError, RecursionError):
        return first == "{" or (first.startswith("{") and next(lines, "{").startswith(('"', "]", "}")))
    return isinstance(record, dict) and (_is_span(record, picker) or _rows_within(record, picker) is not None)


def read_document(file: TextIO, source: Source, picker: Picker, skipped: Skipped) -> RawTable:
    # Counted first, since asking for the limit would set that much memory aside however small the file is.
    if any(chars > MAX_CHARS for chars in accumulate(map(len, blocks(file)))):
        raise InputError(f"{source} is over 1 GiB, the limit for nested JSON. Split it, or write one request per line.")
    file.seek(0)
    return read_values(_values(file.read(), source, skipped), source, picker, skipped)


def read_values(values: Iterable[Any], source: Source, picker: Picker, skipped: Skipped) -> RawTable:
    records: list[Any] = []
    try:
        for value in values:
            records += _records(value, picker, f"{stem(source.name)}-{len(records)}")
    except (AttributeError, TypeError, KeyError, RecursionError) as error:
        raise InputError(
            f"{source} does not have the JSON structure that its keys suggest ({error}). Check the export."
        ) from None
    if not records:
        raise InputError(f"{source} has no rows. Check the export.")
    names = first_spellings(name for record in records for name in record)
    if "span_id" in names and not any("token" in name.lower() for name in names):
        names += ["gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens"]  # a service that calls no model itself
    wanted = picker.pick(names, source)
    table, positions = tabulate(enumerate((each.items() for each in records), 1), "record", wanted, source, skipped)
    origin = RowOrigin(source, positions, "record")
    return RawTable(names, {slot: Column(name, table[name], origin) for slot, name in wanted.items()})


def _values(text: str, source: Source, skipped: Skipped) -> Iterator[Any]:
    def unique(pairs: list[tuple[str, Any]]) -> Record:
        if len(record := dict(pairs)) < len(pairs):
            names = [name for name, _ in pairs]
            twice = next(name for name in record if names.count(name) > 1)
            raise InputError(f"{source}: the key {shown(twice)} is a duplicate. Remove one of the two.")
        return record

    decoder, at = json.JSONDecoder(object_pairs_hook=unique), 0
    while (at := _BETWEEN.match(text, at).end()) < len(text):  # type: ignore[union-attr]  # it always matches
        try:
            value, at = decoder.raw_decode(text, at)
            yield value
        except json.JSONDecodeError as error:
            problem = f"not valid JSON ({error.msg.removesuffix(' at')} at character {error.colno}). Correct it."
            end = text.find("\n", at) + 1 or len(text)
            # Only a value that has its line to itself can be left out without taking others along.
            if not text.startswith('{"', at) or text[end : end + 1] not in ("", "{", "\n", "\r"):
                raise InputError(f"{source}, line {error.lineno}: {problem}") from None
            skipped.add(source, f"line {text.count(chr(10), 0, at) + 1}", f": {problem}")
            at = end
        except (RecursionError, ValueError):
            raise InputError(f"{source} is nested too deeply, or has a number too long. Check the export.") from None


def _records(value: Any, picker: Picker, name: str) -> Iterator[Record]:
    if isinstance(value, list):
        for place, item in enumerate(value):
            yield from _records(item, picker, f"{name}-{place}")
    elif not isinstance(value, dict):
        yield {"value": value}
    elif (rows := _rows_within(value, picker)) is None:
        yield _span(value) if _is_span(value, picker) else value
    elif weka.is_conversation(rows):
        yield from weka.conversation_rows(value, rows, name)
    elif "spans" in value and (trace := value.get("trace_id") or value.get("traceId")):
        yield from (_span(row, trace) if _is_span(row, picker) else row for row in rows)
    elif "turns" in value:
        yield from ({"session_id": value.get("session_id", name)} | row for row in rows)
    else:
        yield from _records(rows, picker, name)


def _rows_within(record: Record, picker: Picker) -> list[Record] | None:
    """None if the record is a row itself."""
    lists = {name: value for name, value in record.items() if isinstance(value, list)}
    tables = {name: value for name, value in lists.items() if all(isinstance(item, dict) for item in value)}
    if _is_span(record, picker):
        return None
    for name in filter(tables.__contains__, _NESTS):
        if name in _NESTS[:3]:
            return [span for resource in tables[name] for span in _spans_of(resource)]
        if tables[name] or not picker.fits(record):
            return tables[name]
    if lists and len(lists) == len(record) and len(set(map(len, lists.values()))) == 1 and not tables:
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    if {"columns", "data"} <= lists.keys() and all(isinstance(row, list) for row in lists["data"]):
        return [dict(zip(map(str, lists["columns"]), row, strict=False)) for row in lists["data"]]
    fitting = [rows for rows in tables.values() if rows and picker.fits(rows[0])]
    if len(fitting) == 1 and (len(fitting[0]) > 1 or not picker.fits(record)):
        return fitting[0] if "messages" not in tables else None
    return tables["data"] if tables.get("data") and not picker.fits(record) else None


def _is_span(record: Record, picker: Picker) -> bool:
    keys, attributes = set(map(key, record)), record.get("attributes")
    if keys.isdisjoint(("starttime", "starttimeunixnano")):
        return False
    if isinstance(attributes, list | dict):
        return not keys.isdisjoint(("spanid", "traceid", "context", "starttimeunixnano")) or "gen_ai." in str(
            attributes
        )
    # A span that calls no model may have no attributes.
    return {"spanid", "traceid"} <= keys and not any("." in name for name in record) and not picker.fits(record)


def _spans_of(resource: Record) -> Iterator[Record]:
    scopes = resource.get("scopeSpans") or resource.get("scope_spans") or resource.get("instrumentationLibrarySpans")
    for scope in scopes if isinstance(scopes, list) else ():
        spans = scope.get("spans") if isinstance(scope, dict) else None
        for span in spans if isinstance(spans, list) else ():
            if isinstance(span, dict):
                yield {"attributes": [], **span, "resource": resource.get("resource")}


def _span(span: Record, trace: object = None) -> Record:
    """Its times, ids and attributes, and the attributes of the service that sent it."""
    times = {name: value for name, value in span.items() if key(name).startswith(("starttime", "endtime"))}
    context = span.get("context")
    ids = {key(name): value for name, value in (span | (context if isinstance(context, dict) else {})).items()}
    attributes = _attributes(span.get("resource") or {}) | _attributes(span)
    # Long values are prompts and answers, of which only those that show what prompts share are needed.
    short = {
        name: value
        for name, value in attributes.items()
        if (not isinstance(value, str) or len(value) < 256 or name in SPAN_TEXTS.values()) and key(name) not in _IDS
    }
    # Some libraries write a count under two spellings, such as `cache_read.input_tokens` and `cache_read_input_tokens`.
    short = {name: short[name] for name in first_spellings(short)}
    parent = ids.get("parentspanid") or ids.get("parentid")
    return short | times | {"trace_id": ids.get("traceid") or trace, "span_id": ids.get("spanid"), "parent_id": parent}


def _attributes(holder: Record) -> Record:
    attributes = holder.get("attributes") or {}
    if isinstance(attributes, dict):
        return attributes
    return {str(pair["key"]): next(iter((pair.get("value") or {}).values()), None) for pair in attributes}
