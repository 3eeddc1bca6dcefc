"""ServeGen's per-client statistics (Xiang et al., arXiv:2505.09999), and requests drawn from them."""

import ast
import csv
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import pandas as pd

from replayer.core.errors import InputError
from replayer.core.tables import Floats, Ints, Trace
from replayer.traces import read_text
from replayer.workload import draws
from replayer.workload.columns import check_size, random_stream
from replayer.workload.scenario import MAX_TOKENS, Client
from replayer.workload.window import Span, parse_window

STEP_S = 600
_SUFFIX = "-trace.csv"
_PATTERN = f"chunk-*{_SUFFIX}"
_SIDES = ("input_tokens", "output_tokens")
_TOKEN_SIDE_PX = 28  # as in Qwen2-VL
_MOST_MEDIA = 1000  # in one request
_SOME_LENGTH = re.compile(r"[{,]\s*[1-9]\d*\s*:")
Random = Callable[[str], np.random.Generator]


@dataclass(frozen=True)
class Chunk:
    """One client: for each ten minutes, its rate and how its gaps were distributed."""

    name: str
    windows: dict[int, tuple[float, float, str]]  # by start: rate, CV, distribution
    dataset: Path


def holds_clients(path: Path) -> bool:
    try:
        return any(path.glob(_PATTERN)) if path.is_dir() else path.match(_PATTERN) and path.is_file()
    except (OSError, ValueError):
        return False


def read_chunks(path: Path) -> list[Chunk]:
    files = sorted(path.glob(_PATTERN), key=lambda file: (len(file.name), file.name)) if path.is_dir() else [path]
    if not files:
        raise InputError(f"{path} holds no {_PATTERN}.")
    names = [file.name.removesuffix(_SUFFIX) for file in files]
    return [Chunk(n, _windows(f), f.with_name(f"{n}-dataset.json")) for n, f in zip(names, files, strict=True)]


def _windows(path: Path) -> dict[int, tuple[float, float, str]]:
    windows = {}
    for number, cells in enumerate(csv.reader(read_text(path).splitlines()), 1):
        try:
            if any(cells):
                rate, cv = float(cells[1]), float(cells[2] or 0)
                if not (0 <= rate < math.inf and 0 <= cv < math.inf):
                    raise ValueError
                windows[int(float(cells[0]))] = rate, cv, cells[3].strip().lower()
        except (ValueError, IndexError, OverflowError):
            raise InputError(
                f"{path}, line {number}: not a ServeGen row, which has a start, a rate, a CV and a distribution."
            ) from None
    if not windows:
        raise InputError(f"{path} is empty.")
    return windows


def rates(chunks: list[Chunk]) -> pd.DataFrame:
    """Requests/s: a row for each window's start, and a column for each client."""
    columns = {chunk.name: {start: window[0] for start, window in chunk.windows.items()} for chunk in chunks}
    return pd.DataFrame(columns).sort_index().fillna(0)


def draw(client: Client, chunks: list[Chunk], seed: int, lap: int) -> Trace:
    """The client's window, at `amplify` times the recorded rates."""
    span = _span(client, rates(chunks).sum(axis=1))
    chunks = [chunk for chunk in chunks if not (client.only and client.only.tenant) or chunk.name in client.only.tenant]
    parts = [
        (number, max(start, span.start_s), min(start + STEP_S, span.end_s), rate * client.amplify, cv, kind)
        for number, chunk in enumerate(chunks)
        for start, (rate, cv, kind) in chunk.windows.items()
        if rate and span.start_s - STEP_S < start < span.end_s
    ]
    check_size(
        sum((end_s - start_s) * rate for _, start_s, end_s, rate, _, _ in parts),
        f"Give {client.name!r} a window such as busiest:10m, or an amplify below 1.",
    )
    frames, borrowers = [], set()
    for number, start_s, end_s, rate, cv, kind in parts:
        random = partial(random_stream, seed, lap, f"{client.name}/{chunks[number].name}/{start_s}")
        due_s = draws.arrivals(kind, rate, min(max(cv, 0.01), 100) if cv else 1, end_s - start_s, random("arrivals"))
        frame = {"arrival_s": due_s + (start_s - span.start_s), "tenant": np.full(len(due_s), number)}
        for side in _SIDES:
            if spec := getattr(client, side) if not chunks[number].dataset.exists() else None:
                frame[side] = draws.lengths(spec, len(due_s), random(side))
                continue
            owner = _dataset_owner(chunks, number)
            borrowers |= {number} if owner is not chunks[number] else set()
            if side == "input_tokens" and _is_multimodal(owner.dataset):
                frame |= _multimodal_inputs(owner.dataset, start_s, len(due_s), random)
            else:
                frame[side] = _drawn(owner.dataset, side, start_s, len(due_s), random)
        frames.append(pd.DataFrame(frame))
    if not sum(map(len, frames)):
        raise InputError(f"{client.servegen} has no request in the window {client.window}. Try busiest:10m.")
    rows = pd.concat(frames).sort_values("arrival_s", kind="stable", ignore_index=True)
    rows["tenant"] = pd.Categorical.from_codes(rows["tenant"], pd.Index([chunk.name for chunk in chunks], dtype="str"))
    notes = [f"Requests are drawn from ServeGen's statistics for {span.start_s:,.0f} s to {span.end_s:,.0f} s."]
    if borrowers:
        notes.append(f"{len(borrowers)} ServeGen clients have no dataset file, so they use other clients' lengths.")
    if "images" in rows:
        rows, remarks = _with_image_sizes(rows)
        notes += remarks
    return Trace(rows, str(client.servegen), "servegen", tuple(notes))


def _drawn(dataset: Path, name: str, time_s: float, count: int, random: Random) -> Ints:
    values, chances = _nearest_lengths(dataset, name, time_s)
    return random(name).choice(values, count, p=chances)


def _multimodal_inputs(dataset: Path, time_s: float, count: int, random: Random) -> dict[str, Ints]:
    """A request has a number of images, clips and videos, and each of those has its own number of tokens."""
    numbers, tokens = {}, {}
    for medium in "image", "audio", "video":
        numbers[medium] = _drawn(dataset, f"{medium}_count", time_s, count, random)
        tokens[medium] = np.zeros(count, np.int64)
        if total := int(numbers[medium].sum()):
            each = _drawn(dataset, f"{medium}_tokens", time_s, total, random)
            np.add.at(tokens[medium], np.repeat(np.arange(count), numbers[medium]), each)
    return {
        "input_tokens": _drawn(dataset, "text_tokens", time_s, count, random) + sum(tokens.values()),
        "images": numbers["image"],
        "media_tokens": tokens["image"],
        "unsent_tokens": tokens["audio"] + tokens["video"],
    }


def _with_image_sizes(rows: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    names = ["images", "media_tokens", "unsent_tokens"]
    images, tokens, unsent = (rows[name].fillna(0).to_numpy(np.int64) for name in names)
    rows, notes = rows.drop(columns=names), []
    if images.any():
        side_px = np.rint(_TOKEN_SIDE_PX * np.sqrt(tokens / images.clip(min=1))).astype(np.int64)
        rows = rows.assign(images=images, image_width=side_px, image_height=side_px, media_tokens=tokens)
        notes.append(
            "ServeGen gives an image's tokens and not its size, so images are taken to be square, "
            f"with {_TOKEN_SIDE_PX}x{_TOKEN_SIDE_PX} pixels a token."
        )
    if count := np.count_nonzero(unsent):
        notes.append(f"Audio and video in a chat are not sent, so {count:,} requests have text for those tokens.")
    return rows, notes


def _span(client: Client, total_rps: "pd.Series[float]") -> Span:
    end_s = float(total_rps.index[-1] + STEP_S)
    window = parse_window(client.window) if client.window else Span(0, end_s)
    if isinstance(window, Span):
        return Span(window.start_s, min(window.end_s, end_s))
    steps = min(math.ceil(window.length_s / STEP_S), len(total_rps))
    start_s = float(total_rps.index[int(np.convolve(total_rps, np.ones(steps), "valid").argmax())])
    return Span(start_s, min(start_s + window.length_s, end_s))


def _dataset_owner(chunks: list[Chunk], number: int) -> Chunk:
    if chunks[number].dataset.exists():
        return chunks[number]
    owners = [chunk for chunk in chunks if chunk.dataset.exists()]
    if not owners:
        raise InputError(
            f"{chunks[number].dataset} does not exist. Add it, or give the client input_tokens and output_tokens."
        )
    return owners[number % len(owners)]


@lru_cache(maxsize=256)
def _is_multimodal(path: Path) -> bool:
    return '"text_tokens"' in read_text(path)


@lru_cache(maxsize=1024)
def _nearest_lengths(path: Path, side: str, time_s: float) -> tuple[Ints, Floats]:
    """The lengths and their chances, from the last period that began by `time_s`; if it is empty, the nearest."""
    try:
        whole = {float(start): period for start, period in json.loads(read_text(path)).items()}
        periods = {start: period[side] for start, period in whole.items()}
        filled = [start for start, text in periods.items() if re.search(r"\d", text)]
        if _is_multimodal(path):  # an idle period is all zeros there, while a busy one may have no images
            filled = [start for start in filled if _SOME_LENGTH.search(whole[start]["output_tokens"])] or filled
        current = max((start for start in periods if start <= time_s), default=0)
        table = ast.literal_eval(periods[min(filled, key=lambda start: abs(start - current))])
        values, chances = np.array(list(table), np.int64), np.array(list(table.values()), float)
        most = _MOST_MEDIA if side.endswith("_count") else MAX_TOKENS
        if not (values.min() >= 0 and values.max() <= most and chances.min() >= 0 and 0 < chances.sum() < 2):
            raise ValueError
    except (ValueError, SyntaxError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        raise InputError(f"{path} is not a ServeGen dataset with {side}.") from None
    return values, chances / chances.sum()
