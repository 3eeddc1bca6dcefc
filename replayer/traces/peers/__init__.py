"""The results of other load generators, recognised by what they hold."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from replayer.core.errors import InputError
from replayer.traces.peers import aiperf, guidellm, vllm
from replayer.traces.peers.record import Benchmark

Record = dict[str, Any]

_WANTED = "Name the JSON of `vllm bench serve --save-detailed` or of GuideLLM, or AIPerf's profile_export.jsonl."
_IN_A_FOLDER = ("profile_export.jsonl", "profile_export_aiperf.json", "benchmarks.json")
_WORD = re.compile(r"\S")


def read_benchmark(path: Path, number: int | None = None) -> Benchmark:
    """`number` chooses, from 1, among the benchmarks of one file."""
    if path.is_dir():
        path = next((path / name for name in _IN_A_FOLDER if (path / name).is_file()), path)
    try:
        benchmark = _read(path, number)
        if not benchmark.requests:
            raise InputError("it holds no measured request.")
    except msgspec.ValidationError as error:
        raise InputError(f"Cannot import {path}: it is damaged, or of a version that is not known: {error}.") from None
    except InputError as error:
        raise InputError(f"Cannot import {path}: {error}") from None
    return benchmark


def _read(path: Path, number: int | None) -> Benchmark:
    records = _records(path)
    first = records[0]
    if "benchmarks" in first:
        version = msgspec.convert(first.get("metadata", {}), Record).get("guidellm_version")
        chosen = _choose(msgspec.convert(first["benchmarks"], list[Record]), number, guidellm.describe)
        return guidellm.read(chosen, version and str(version))
    if {"completed", "duration"} <= first.keys():
        return vllm.read(_choose(records, number, vllm.describe))
    if {"metadata", "metrics"} <= first.keys():
        _choose([first], number, lambda _: "the only one")
        summaries = (path.with_name(path.stem + ending) for ending in ("_aiperf.json", ".json"))
        return aiperf.read(records, next((_records(s)[0] for s in summaries if s != path and s.is_file()), None))
    if "input_config" in first:
        lines = path.with_name(f"{path.stem.removesuffix('_aiperf')}.jsonl")
        if lines != path and lines.is_file():
            return _read(lines, number)
        raise InputError(f"it is only AIPerf's summary. Name its {lines.name}, which --export-level records writes.")
    raise InputError(f"it is not a result of a known tool. {_WANTED}")


def _choose(benchmarks: list[Record], number: int | None, describe: Callable[[Record], str]) -> Record:
    if not benchmarks:
        raise InputError("it holds no benchmark.")
    if number is None and len(benchmarks) == 1:
        return benchmarks[0]
    if number is not None and 1 <= number <= len(benchmarks):
        return benchmarks[number - 1]
    listed = "; ".join(f"{i} ({describe(each)})" for i, each in enumerate(benchmarks, 1))
    raise InputError(f"choose one of its benchmarks with --benchmark: {listed}.")


def _records(path: Path) -> list[Record]:
    """One JSON object or several. Python's own parser, since peers write NaN and Infinity."""
    records, end, decoder = [], 0, json.JSONDecoder()
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(4096)
            if not text.lstrip().startswith("{"):
                raise InputError(f"it is not a JSON object. {_WANTED}")
            text += file.read()
        while start := _WORD.search(text, end):
            record, end = decoder.raw_decode(text, start.start())
            records.append(record)
    except OSError as error:
        raise InputError(f"{error.strerror}. {_WANTED}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path.name} is cut short or is not JSON ({error}). {_WANTED}") from None
    return msgspec.convert(records, list[Record])
