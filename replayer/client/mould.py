"""The short cut for the commonest read: one HTTP chunk that differs from the one before only in its token's text.

The full parser has read a chunk of this shape and found one token and nothing else. Any plain text in the same place
means the same, and leaves both the HTTP parser and the reply where they were, so neither needs to see it.
"""

import re
from typing import NamedTuple

PLAIN_TEXT = re.compile(rb'[^"\\\x00-\x1f]+').fullmatch
# By the length of a whole chunk, the line that must open it.
SIZE_LINES = {len(line := b"%x\r\n" % size) + size + 2: line for size in range(16, 4096)}
_TEXT_FIELD = re.compile(rb'"(?:content|text|reasoning|reasoning_content)": ?"([^"\\]+)"')


class Mould(NamedTuple):
    """What stands around the text, after the size line."""

    before: bytes
    after: bytes


def mould_of(chunk: bytes, event: bytes, text: str) -> Mould | None:
    """`chunk` had the body `event`, whose one token was `text`."""
    fields = list(_TEXT_FIELD.finditer(event))
    if len(fields) != 1 or fields[0][1] != text.encode() or b"\\" in event:
        return None
    start, end = fields[0].span(1)
    return Mould(event[:start], event[end:] + b"\r\n") if chunk == b"%x\r\n%b\r\n" % (len(event), event) else None
