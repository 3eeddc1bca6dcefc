"""What becomes of requests that cannot be sent as they are. Nothing is skipped or changed without being counted."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from replayer.core.errors import InputError
from replayer.core.tables import Flags, Ints
from replayer.workload.columns import ClientRequests
from replayer.workload.scenario import TooLong
from replayer.workload.tasks import without

_TOO_LONG = "that exceed {limits}"
_NOTES = {
    "skipped_no_output": "Skipped {count} with no output tokens.",
    "padded_no_input": "Gave the shortest prompt to {count} with no input tokens.",
    "skipped_too_long": f"Skipped {{count}} {_TOO_LONG}; --too-long clip would shorten them instead.",
    "clipped_too_long": f"Shortened {{count}} {_TOO_LONG} (--too-long clip).",
    "sent_too_long": f"Kept {{count}} {_TOO_LONG}, which the server may refuse (--too-long send).",
}
_TOO_LONG_KEYS = {"skip": "skipped_too_long", "clip": "clipped_too_long", "send": "sent_too_long"}


class TokenLimits(NamedTuple):
    context_tokens: int | None  # for input and output together
    max_input_tokens: int | None

    def __str__(self) -> str:
        names = "the context", "the server's prompt limit"
        return " or ".join(f"{name} of {limit:,} tokens" for name, limit in zip(names, self, strict=True) if limit)

    def exceeded(self, input_tokens: Ints, output_tokens: Ints) -> Flags:
        over_context = input_tokens + output_tokens > (self.context_tokens or np.inf)
        return over_context | (input_tokens > (self.max_input_tokens or np.inf))


def apply_policy(requests: ClientRequests, too_long: TooLong, limits: TokenLimits) -> ClientRequests:
    no_output, no_input, over = _faults(requests, limits)
    if no_input.any():
        requests = replace(requests, input_tokens=np.maximum(requests.input_tokens, 1))
    if too_long == "clip" and over.any() and requests.extras.keys() & {"kind", "media_tokens", "unlimited"}:
        return _clipped_texts(requests, over, limits).take(~no_output)
    if too_long == "clip" and limits.max_input_tokens and over.any():
        requests = replace(requests, input_tokens=np.minimum(requests.input_tokens, limits.max_input_tokens))
    if too_long == "clip" and (context_tokens := limits.context_tokens) and over.any():
        # The prompt gives way first, but a long answer may not squeeze it below half the context.
        room = np.maximum(context_tokens - requests.input_tokens, context_tokens // 2)
        output_tokens = np.minimum(requests.output_tokens, room)
        input_tokens = np.minimum(requests.input_tokens, context_tokens - output_tokens)
        requests = replace(requests, input_tokens=input_tokens, output_tokens=output_tokens)
    skipped = no_output | over if too_long == "skip" else no_output
    return without(requests, skipped) if skipped.any() else requests


def account(
    clients: Collection[ClientRequests], too_long: TooLong, limits: TokenLimits
) -> tuple[dict[str, int], list[str]]:
    """What `apply_policy` does to these requests: a count and a sentence for each reason."""
    counts: Counter[str] = Counter()
    keys = "skipped_no_output", "padded_no_input", _TOO_LONG_KEYS.get(too_long, "refused")
    for requests in clients:
        for key, rows in zip(keys, _faults(requests, limits), strict=True):
            counts[key] += int(rows.sum())
    total = sum(map(len, clients))
    if counts["refused"]:
        raise InputError(
            f"{counts['refused']:,} of {total:,} requests exceed {limits}. "
            "Choose --too-long skip, clip or send, or raise the server's limit."
        )
    adjusted = dict(+counts)
    notes = [_NOTES[key].format(count=f"{n:,} of {total:,} requests", limits=limits) for key, n in adjusted.items()]
    if counts["skipped_too_long"] and any("task" in requests.extras for requests in clients):
        notes.append("A task that lost calls that way takes less time than it would whole.")
    return adjusted, notes


def _limited_tokens(requests: ClientRequests) -> Ints:
    """A limit is on each text of a batch. The tokens of media are only estimated, so the server must judge those."""
    text_tokens = requests.input_tokens - requests.extra("media_tokens")
    return np.where(requests.extra("items") > 0, requests.extra("longest_tokens"), text_tokens)


def _clipped_texts(requests: ClientRequests, over: Flags, limits: TokenLimits) -> ClientRequests:
    context_tokens, tokens = limits.context_tokens or 2**40, _limited_tokens(requests)
    outputs = np.minimum(requests.output_tokens, np.maximum(context_tokens - tokens, context_tokens // 2))
    most = np.minimum(context_tokens - outputs, limits.max_input_tokens or 2**40)
    excess, items = np.where(over, tokens - most, 0).clip(min=0), requests.extra("items")
    inputs = np.where(
        over & (items > 0), np.minimum(requests.input_tokens - excess, items * most), requests.input_tokens - excess
    )
    clipped = replace(requests, input_tokens=inputs, output_tokens=np.where(over, outputs, requests.output_tokens))
    return clipped.having(longest_tokens=(tokens - excess) * (items > 0)) if items.any() else clipped


def _faults(requests: ClientRequests, limits: TokenLimits) -> tuple[Flags, Flags, Flags]:
    """The rows with no output, with no input, and too long. A row with no output counts as nothing else."""
    answered, tokens = requests.output_tokens > 0, requests.input_tokens
    if requests.extras.keys() & {"kind", "media_tokens"}:
        answered, tokens = answered | (requests.extra("kind") != ""), _limited_tokens(requests)
    over = limits.exceeded(np.maximum(tokens, 1), requests.output_tokens) & ~requests.extras.get("unlimited", np.False_)
    return ~answered, answered & (requests.input_tokens == 0), answered & over
