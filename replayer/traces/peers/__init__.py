"""The results of other load generators, recognised by what they hold."""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from replayer.core.errors import InputError
from replayer.traces.peers import aiperf, guidellm, vllm
from replayer.traces.peers.guidellm_older import current_layout
from replayer.traces.peers.record import Benchmark, PeerSummary
from replayer.traces.text import as_text, open_bytes

JsonObject = dict[str, Any]

_WANTED = "Name the JSON of `vllm bench serve`, SGLang's bench_serving or GuideLLM, or AIPerf's profile_export.jsonl."
_IN_A_FOLDER = ("profile_export.jsonl", "profile_export_aiperf.json", "benchmarks.json")
_WORD = re.compile(r"[^\s\ufeff]")


class _UnreadBenchmark(NamedTuple):
    """One benchmark of a file, not yet read."""

    description: str
    read: Callable[[], Benchmark] | None  # if it lists its requests
    summary: Callable[[], PeerSummary] | None


def read_benchmark(path: Path, number: int | None = None) -> Benchmark | list[PeerSummary]:
    """`number` chooses, from 1, among the benchmarks of a file or folder. Summaries are taken together."""
    if path.is_dir():
        path = next((path / name for name in _IN_A_FOLDER if (path / name).is_file()), path)
    files = sorted(path.glob("*.json*")) if path.is_dir() else [path]
    # Read first, since these errors name their file themselves.
    contents = {file: _records(file) for file in files}
    try:
        entries = [entry for file, records in contents.items() for entry in _entries(file, records)]
        if not entries:
            raise InputError(f"it is not a result of a known tool. {_WANTED}")
        return _choose(entries, number)
    except msgspec.ValidationError as error:
        raise InputError(f"Cannot import {path}: it is damaged, or of a version that is not known: {error}.") from None
    except InputError as error:
        raise InputError(f"Cannot import {path}: {error}") from None


def _choose(entries: list[_UnreadBenchmark], number: int | None) -> Benchmark | list[PeerSummary]:
    chosen = entries if number is None else entries[number - 1 : number] if number > 0 else []
    if len(chosen) == 1 and chosen[0].read:
        if not (benchmark := chosen[0].read()).requests:
            raise InputError("it holds no measured request.")
        return benchmark
    if any(entry.read is None for entry in chosen) and all(entry.summary for entry in chosen):
        return [entry.summary() for entry in chosen if entry.summary]
    listed = "; ".join(f"{i} ({entry.description})" for i, entry in enumerate(entries, 1))
    raise InputError(f"choose one of its benchmarks with --benchmark: {listed}.")


def _entries(path: Path, records: list[JsonObject]) -> list[_UnreadBenchmark]:
    first = records[0] if records else {}
    if "benchmarks" in first:
        version = msgspec.convert(first.get("metadata", {}), JsonObject).get("guidellm_version")
        listed = [
            each for old in msgspec.convert(first["benchmarks"], list[JsonObject]) for each in current_layout(old)
        ]
        if not listed:
            raise InputError("it holds no benchmark.")
        return [
            _UnreadBenchmark(
                guidellm.describe(each),
                partial(guidellm.read, each, version and str(version)) if guidellm.has_requests(each) else None,
                partial(guidellm.summary, each),
            )
            for each in listed
        ]
    if {"completed", "duration"} <= first.keys():
        return [
            _UnreadBenchmark(
                vllm.describe(each),
                partial(vllm.read, each) if vllm.has_requests(each) else None,
                partial(vllm.summary, each),
            )
            for each in records
        ]
    if {"metadata", "metrics"} <= first.keys():
        summaries = (path.with_name(path.name.partition(".jsonl")[0] + end) for end in ("_aiperf.json", ".json"))
        beside = next((each for s in summaries if s != path and s.is_file() for each in _records(s)), None)
        return [_UnreadBenchmark(path.name, partial(aiperf.read, records, beside), None)]
    # GenAI-Perf writes the same keys, but says in other ways what its load was.
    if isinstance(config := first.get("input_config"), dict) and config.keys().isdisjoint(
        ("perf_analyzer", "subcommand")
    ):
        lines = path.with_name(f"{path.stem.removesuffix('_aiperf')}.jsonl")
        if lines != path and lines.is_file() and (requests := _records(lines)):
            return [_UnreadBenchmark(path.name, partial(aiperf.read, requests, first), None)]
        return [_UnreadBenchmark(path.name, None, partial(aiperf.summary, each)) for each in records]
    return []


def _records(path: Path) -> list[JsonObject]:
    """One JSON object or several. Python's own parser, since peers write NaN and Infinity."""
    values: list[object] = []
    end, decoder = 0, json.JSONDecoder()
    with open_bytes(path) as data, as_text(data, path) as file:
        if (head := file.read(4096).lstrip()) and not head.startswith(("{", "[")):
            raise InputError(f"Cannot import {path}: it is not a JSON object. {_WANTED}")
        file.seek(0)
        text = file.read()
        try:
            while start := _WORD.search(text, end):
                value, end = decoder.raw_decode(text, start.start())
                values += value if isinstance(value, list) else [value]
        except (ValueError, RecursionError) as error:
            raise InputError(f"Cannot import {path}: it is cut short or is not JSON ({error}). {_WANTED}") from None
    return [value for value in values if isinstance(value, dict)]
