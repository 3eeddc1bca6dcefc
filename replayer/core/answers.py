"""What the check of answers records."""

from typing import Literal, NamedTuple

Fault = Literal["repetition", "scrambled", "broken_text", "empty", "invalid_json", "bad_tool_call", "early_stop"]

# Each completes "The answers ...".
FAULTS: dict[Fault, str] = {
    "repetition": "repeat themselves",
    "scrambled": "are random tokens",
    "broken_text": "have broken characters",
    "empty": "are blank",
    "invalid_json": "are not the JSON asked for",
    "bad_tool_call": "lack a valid tool call",
    "early_stop": "stop early",
}


class Sampling(NamedTuple):
    answers: int  # the most that a run checks
    keep_text: bool = False
