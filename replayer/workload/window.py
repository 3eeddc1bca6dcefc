"""Windows: a stretch of a workload, in its recorded time."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from replayer.core.errors import InputError
from replayer.core.tables import Floats
from replayer.core.units import parse_duration
from replayer.workload.columns import ClientRequests


class Span(NamedTuple):
    """The half-open range [start_s, end_s)."""

    start_s: float
    end_s: float


class Busiest(NamedTuple):
    length_s: float


def parse_window(text: str, what: str = "window") -> Span | Busiest:
    kind, colon, length = text.partition(":")
    if colon and kind.strip().lower() == "busiest":
        if (length_s := parse_duration(length, what)) < 1e-6:
            raise InputError(f"{what}: {text!r} has no length. Write it as busiest:10m.")
        return Busiest(length_s)
    start, dots, end = (part.strip() for part in text.partition(".."))
    # Three dots could end a range at 5m or at .5m.
    if not dots or "..." in text:
        raise InputError(f"{what}: {text!r} is not understood. Write 5m..15m, 5m.., ..15m or busiest:10m.")
    span = Span(parse_duration(start, what) if start else 0.0, parse_duration(end, what) if end else math.inf)
    if span.end_s <= span.start_s:
        raise InputError(f"{what}: {text!r} must end after it starts.")
    return span


def busiest(arrival_s: Floats, length_s: float) -> Span:
    """The earliest stretch that starts at an arrival and holds the most of them. `arrival_s` is sorted."""
    arrival_us = _whole_us(arrival_s)
    counts = np.searchsorted(arrival_us, arrival_us + np.rint(length_s * 1e6)) - np.arange(len(arrival_us))
    start_us = float(arrival_us[counts.argmax()])
    return Span(start_us / 1e6, (start_us + float(np.rint(length_s * 1e6))) / 1e6)


def placed(window: Span | Busiest, arrival_s: Floats) -> Span:
    return window if isinstance(window, Span) else busiest(arrival_s, window.length_s)


def within(arrival_s: Floats, span: Span) -> slice:
    return slice(*np.searchsorted(_whole_us(arrival_s), _whole_us(np.array(span))))


def cut(requests: ClientRequests, span: Span) -> ClientRequests:
    """The requests within `span`, with time counted from its start."""
    rows = within(requests.due_s, span)
    # Sessions may run on past the end.
    last = min(rows.stop, np.searchsorted(requests.due_s, requests.duration_s + 1e-6))
    inside = requests.take(slice(rows.start, last))
    duration_s = max(0.0, round(min(span.end_s, requests.duration_s) - span.start_s, 9))
    return replace(inside, due_s=(inside.due_s - span.start_s).clip(0, duration_s), duration_s=duration_s)


def trim(requests: ClientRequests) -> ClientRequests:
    """The same requests, lasting from the first of them to the last."""
    if not len(requests):
        return replace(requests, duration_s=0.0)
    due_s = requests.due_s - requests.due_s[0]
    return replace(requests, due_s=due_s, duration_s=float(due_s[-1]))


def _whole_us(times_s: Floats) -> Floats:
    # In seconds 0.1 + 0.2 exceeds 0.3, which would let an arrival on the edge into a half-open window.
    return np.rint(times_s * 1e6)
