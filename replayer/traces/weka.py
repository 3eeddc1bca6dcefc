"""WEKA's agent traces: a JSON object for each conversation, which lists its requests."""

import json
import re
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa

from replayer.core.errors import InputError
from replayer.traces.cells import Column, Origin, Table

_OPENING = re.compile(r'\A\s*\{.*?"requests"\s*:\s*\[\s*\{', re.DOTALL)
_KEYS = {
    "time": "t",
    "input_tokens": "in",
    "output_tokens": "out",
    "model": "model",
    "think_s": "think_time",
    "blocks": "hash_ids",
    "stream": "stream",
    "session": "id",
    "scope": "scope",
}


def looks_like_weka(head: str) -> bool:
    return bool(_OPENING.search(head))


def read_weka(file: TextIO, path: Path) -> Table:
    text, at, requests, nested = file.read().rstrip(), 0, [], 0
    while at < len(text):
        try:
            talk, at = json.JSONDecoder().raw_decode(text, re.compile(r"\s*").match(text, at).end())  # type: ignore[union-attr]
            name = str(talk.get("id", at))
            shared = {"id": name, "scope": "all" if talk.get("hash_id_scope") == "global" else name}
            own = [request for request in talk["requests"] if "requests" not in request]
            nested += len(talk["requests"]) - len(own)
            requests += [request | shared | {"stream": request.get("type") != "n"} for request in own]
        except (ValueError, RecursionError, AttributeError, KeyError, TypeError) as error:
            raise InputError(f"{path} is not a list of conversations with 'requests': {error}.") from None
    origin = Origin(path, np.arange(1, len(requests) + 1), counted_in="request")
    columns = {role: Column(key, _cells(requests, key), origin) for role, key in _KEYS.items()}
    notes = (f"Left out {nested} sub-agent entries, whose requests have a clock of their own.",) * bool(nested)
    return Table(list(_KEYS.values()), columns, notes)


def _cells(requests: list[dict[str, Any]], key: str) -> pa.ChunkedArray:
    values = (request.get(key) for request in requests)
    texts = [value if value is None or isinstance(value, str) else json.dumps(value) for value in values]
    return pa.chunked_array([pa.array(texts, pa.string())])
